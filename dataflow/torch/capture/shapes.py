"""The shapes of operators' results, by PyTorch's own rules on fake tensors.

Those are slow on symbolic sizes, and a model repeats its layers. So each is worked out once for its
kind of operands.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from dataflow.errors import UnimplementedError
from dataflow.torch import internals
from dataflow.torch.capture.refusals import refusal
from dataflow.torch.capture.traced import Meta, Value, key_of, mapped, simplified

_NO_RULE = "PyTorch cannot tell the shape of {} without running it. Call it outside the function."


def kind_of(item: Any) -> Any:
    """Equal for two operators, or operands, that give results of the same shape."""
    if isinstance(item, Value):
        return item.meta
    if isinstance(item, list | tuple):
        return tuple(map(kind_of, item))
    if isinstance(item, dict):
        return tuple((name, kind_of(x)) for name, x in item.items())
    # 1, 1.0 and True are equal, as are 0.0 and -0.0.
    return type(item), item.hex() if isinstance(item, float) else key_of(item)


class Shapes:
    def __init__(self, environment: Any) -> None:
        self._fake_mode = internals.fake_mode(environment)
        self._metas: dict[Hashable, Meta] = {}
        self._results: dict[Hashable, Any] = {}
        # How many results have had a size that only the data can tell.
        self.unknown = 0

    def empty(self, dtype: torch.dtype, shape: Sequence[Any], strides: Any) -> Meta:
        aten, options = torch.ops.aten, {"dtype": dtype, "device": torch.device("cpu")}
        if strides is None:
            return self.of(aten.empty.memory_format, (shape,), options)
        return self.of(aten.empty_strided.default, (shape, strides), options)

    def of(self, operator: Any, args: Any, kwargs: dict[str, Any], is_needed: bool = True) -> Any:
        """Its results, with a Meta for each tensor. None if there is no rule, and no need."""
        key = kind_of((operator, args, kwargs))
        if key in self._results:
            return self._results[key]
        with internals.no_modes(), self._fake_mode:
            try:
                fakes = operator(*mapped(_example, args), **mapped(_example, kwargs))
            except internals.NO_SHAPE_RULE:
                if not is_needed:
                    return None
                raise UnimplementedError(str(refusal(_NO_RULE.format(operator)))) from None
            metas = mapped(lambda x: self.meta(x) if isinstance(x, torch.Tensor) else x, fakes)
        if internals.made_symbols(self._fake_mode):
            self.unknown += 1
        else:
            self._results[key] = metas
        return metas

    def meta(self, fake: torch.Tensor) -> Meta:
        if fake.layout is not torch.strided:
            raise refusal(f"No device holds a {fake.layout} tensor. Leave out `sparse=True`.")
        shape, strides = tuple(map(simplified, fake.shape)), tuple(map(simplified, fake.stride()))
        offset = simplified(fake.storage_offset())
        key = fake.dtype, fake.is_conj(), *map(key_of, (*shape, *strides, offset))
        if key not in self._metas:
            self._metas[key] = Meta(fake, fake.dtype, shape, strides, offset)
        return self._metas[key]


def _example(item: Any) -> Any:
    if isinstance(item, Value):
        return item.meta.fake
    # No shape depends on it, and the rules would fix it in the trace.
    return 1.0 if isinstance(item, torch.SymFloat) else item
