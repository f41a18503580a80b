"""The shapes of operators' results, by PyTorch's own rules on fake tensors.

Those are slow on symbolic sizes, and a model repeats its layers. So each is worked out once for its
kind of operands, and a pointwise operator's once for all shapes.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import accumulate
from operator import mul
from typing import Any

import torch

from dataflow.errors import UnimplementedError
from dataflow.support import switches
from dataflow.torch import internals
from dataflow.torch.capture.traced import Meta, Value, key_of, mapped, simplified
from dataflow.torch.refusals import refusal

aten = torch.ops.aten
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
        self._has_shortcuts = switches.enabled("trace_memos")
        # For a kind of pointwise call, the operand whose Meta its result has.
        self._like_operand: dict[Hashable, int] = {}
        # How many results have had a size that only the data can tell.
        self.unknown = 0

    def empty(self, dtype: torch.dtype, shape: Sequence[Any], strides: Any) -> Meta:
        options = {"dtype": dtype, "device": torch.device("cpu")}
        if strides is None:
            return self.of(aten.empty.memory_format, (shape,), options)
        return self.of(aten.empty_strided.default, (shape, strides), options)

    def of(self, operator: Any, args: Any, kwargs: dict[str, Any], is_needed: bool = True) -> Any:
        """Its results, with a Meta for each tensor. None if there is no rule, and no need."""
        key = kind_of((operator, args, kwargs))
        if key in self._results:
            return self._results[key]
        if self._has_shortcuts and (known := _batch_normalised(operator, args)):
            return known
        pointwise = _pointwise_kind(operator, args, kwargs) if self._has_shortcuts else None
        if pointwise in self._like_operand:
            return args[self._like_operand[pointwise]].meta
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
        if pointwise and metas in (operands := list(map(kind_of, args))):
            self._like_operand[pointwise] = operands.index(metas)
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


def _pointwise_kind(operator: Any, args: Any, kwargs: dict[str, Any]) -> Hashable:
    """Equal for calls that differ only in the one shape of their contiguous operands, or None."""
    if torch.Tag.pointwise not in operator.tags or "memory_format" in kwargs:
        return None
    if any(isinstance(x, Value) for x in kwargs.values()):
        return None
    metas = {x.meta for x in args if isinstance(x, Value) and x.meta.shape}
    if len(set(map(_shape_key, metas))) != 1:
        return None
    if not all(_is_contiguous(x) and not x.dtype.is_complex for x in metas):
        return None
    kinds = (x.dtype if x in metas else x for x in map(kind_of, args))
    return operator, *kinds, kind_of(kwargs)


def _batch_normalised(operator: Any, args: Any) -> tuple[Meta, ...] | None:
    """The results of its usual case, in training. PyTorch's rule traces its whole formula."""
    if operator is aten._native_batch_norm_legit_functional.default and args[5]:
        images, vectors, count = args[:1], args[1:5], 4
    elif operator is aten.native_batch_norm_backward.default and args[7] and all(args[9]):
        images, vectors, count = args[:2], args[2:7], 2
    else:
        return None
    if not all(x and x.meta.dtype is torch.float32 for x in (*images, *vectors)):
        return None
    image, vector = images[0].meta, vectors[0].meta
    is_usual = (
        all(_is_contiguous(x.meta) for x in (*images, *vectors))
        and {_shape_key(x.meta) for x in images} == {_shape_key(image)}
        and {_shape_key(x.meta) for x in vectors} == {_shape_key(image)[1:2]}
    )
    return (image, *[vector] * count) if is_usual else None


def _shape_key(meta: Meta) -> tuple[Hashable, ...]:
    return tuple(map(key_of, meta.shape))


def _is_contiguous(meta: Meta) -> bool:
    """With the very strides that a new tensor has. Asking adds no guard."""
    strides = [*accumulate(map(key_of, meta.shape[:0:-1]), mul, initial=1)][::-1]
    return key_of(meta.offset) == 0 and list(map(key_of, meta.strides)) == strides


def _example(item: Any) -> Any:
    if isinstance(item, Value):
        return item.meta.fake
    # No shape depends on it, and the rules would fix it in the trace.
    return 1.0 if isinstance(item, torch.SymFloat) else item
