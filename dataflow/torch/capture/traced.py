"""The tensors that a function sees while it is traced. They have no elements."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch.fx import Node

from dataflow.errors import UnimplementedError
from dataflow.torch import internals
from dataflow.torch.symbols import SYMBOLIC, fixed

if TYPE_CHECKING:
    from dataflow.torch.capture.recorder import Recorder


def simplified(number: Any) -> Any:
    """A Python number in place of a symbolic one that is known not to vary."""
    return number if (known := fixed(number)) is None else known


def key_of(number: Any) -> Hashable:
    return number.node.expr if isinstance(number, SYMBOLIC) else number


@dataclass(frozen=True, eq=False, slots=True)
class Meta:
    """A tensor's type and layout. Equal ones are one object, so they make cheap keys."""

    fake: torch.Tensor
    dtype: torch.dtype
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any


@dataclass(eq=False, slots=True)
class Memory:
    """What a tensor and its views share."""

    writes: int = 0
    # An argument is traced as contiguous, which matters only to an operator that takes strides.
    is_strided_read: bool = False


@dataclass(frozen=True, slots=True)
class View:
    """How one value is seen in another."""

    parent: Value
    operator: Any
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


@dataclass(eq=False, slots=True)
class Value:
    """A tensor's contents. A view's node is made again once its memory has been written."""

    meta: Meta
    memory: Memory
    node: Node | None = None
    view: View | None = None
    as_of: int = 0

    @property
    def root(self) -> Value:
        value = self
        while value.view is not None:
            value = value.view.parent
        return value


class Traced(torch.Tensor):
    value: Value
    recorder: Recorder
    __torch_function__ = internals.no_torch_function  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: type[Traced], value: Value, recorder: Recorder) -> Traced:
        meta = value.meta
        self = internals.wrapper_tensor(cls, meta.shape, meta.strides, meta.offset, meta.dtype)
        self.value, self.recorder = value, recorder
        return self

    def __init__(self, *_: Any) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> NoReturn:
        raise UnimplementedError(
            "This tensor was made inside a df.torch.function and has no value here, outside it or "
            "on another thread. Return it from the function."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        if not self.recorder.is_explaining:
            self.recorder.refuse("A tensor has no text until the step has run. Return the tensor.")
        return f"tensor(..., size={tuple(self.shape)})"

    def __format__(self, _: str) -> str:
        return repr(self)

    def data_ptr(self) -> NoReturn:
        self.recorder.refuse("A tensor has no address until the step has run. Use operators.")

    def __reduce_ex__(self, _: Any) -> NoReturn:
        self.recorder.refuse("A tensor cannot be stored until the step has run. Return it.")


def mapped(change: Callable[[Any], Any], nested: Any) -> Any:
    """An operator's arguments or results, with each item changed."""
    if isinstance(nested, list | tuple):
        items = [
            mapped(change, x) if isinstance(x, list | tuple | dict) else change(x) for x in nested
        ]
        return items if isinstance(nested, list) else tuple(items)
    if isinstance(nested, dict):
        return {key: mapped(change, item) for key, item in nested.items()}
    return change(nested)
