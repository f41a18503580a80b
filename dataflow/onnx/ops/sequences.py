"""Sequences and optional values, inside a model. Its inputs and outputs are tensors.

A sequence is a tuple of tensors for as long as its length is known while converting. Where a loop,
a branch or a position decides that later, it becomes a list that lowering follows.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import dataflow as df
from dataflow.core.shapes import Shape, Size, TensorType, either_shape, normal_axis
from dataflow.core.tensor import Tensor
from dataflow.dtypes import DType
from dataflow.errors import BadValueError
from dataflow.flow.bodies import LoopBuilder, for_user
from dataflow.onnx.known import entries, entry, unrolled
from dataflow.onnx.ops.axes import choose, moveaxis
from dataflow.onnx.ops.shapes import pieces
from dataflow.onnx.registry import converts
from dataflow.onnx.types import UnsupportedError
from dataflow.ops.indexing.positions import as_position, swapped
from dataflow.primitives import lists
from dataflow.primitives.movement import sizes_of


@dataclass(frozen=True)
class Series:
    dtype: DType
    items: tuple[Tensor, ...] | Tensor
    length: Size
    # The shapes that an element may have.
    shapes: frozenset[Shape]

    @classmethod
    def of(cls, dtype: DType, items: Any) -> Series:
        return cls(dtype, tuple(items), len(items), frozenset(x._type.shape for x in items))

    @property
    def element(self) -> TensorType:
        return TensorType(self.dtype, reduce(either_shape, self.shapes) if self.shapes else None)

    def as_list(self) -> Tensor:
        if isinstance(self.items, Tensor):
            return self.items
        items = lists.empty(df.get_default_graph(), TensorType(self.dtype, None))
        for number, item in enumerate(self.items):
            items = lists.Put()(items, as_position(number), item)
        return items

    def position(self, given: Tensor | None, default: Size, room: int = 0) -> Size:
        """Checked, and counted from the start. It may lie `room` places past the last element."""
        at = default if given is None else entry(given)
        at = choose(at < 0, at + self.length, at)
        if isinstance(at, Tensor) or isinstance(self.length, Tensor):
            return lists.Bounded()(as_position(at), as_position(self.length + room))
        if not 0 <= at < self.length + room:
            raise BadValueError(f"The position is outside a sequence of {self.length}.")
        return at

    def shifted(self, start: Size, by: int) -> Tensor:
        """The list, with the elements from `start` on copied `by` places along."""
        old, loop = self.as_list(), LoopBuilder(df.get_default_graph())
        new = loop.carry(old)
        with for_user(old.graph, loop.body):
            item = lists.Take(self.element)(old, loop.counter + start)
            loop.body.results.append(lists.Put()(new, loop.counter + start + by, item))
        return loop.close(as_position(self.length - start))[0]


@converts("SequenceEmpty")
def empty(*, dtype: DType | None = None) -> Series:
    return Series.of(dtype or df.float32, ())


@converts("SequenceConstruct")
def construct(*items: Tensor) -> Series:
    return Series.of(items[0].dtype, items)


@converts("SequenceLength")
def length(series: Series) -> Tensor:
    return as_position(series.length)


@converts("SequenceAt")
def element_at(series: Series, position: Tensor) -> Tensor:
    at = series.position(position, 0)
    if isinstance(series.items, tuple) and isinstance(at, int):
        return series.items[at]
    return lists.Take(series.element)(series.as_list(), as_position(at))


@converts("SequenceInsert")
def insert(series: Series, item: Tensor, position: Tensor | None = None) -> Series:
    at = series.length if position is None else series.position(position, 0, room=1)
    if isinstance(series.items, tuple) and isinstance(at, int):
        return Series.of(item.dtype, (*series.items[:at], item, *series.items[at:]))
    items = series.as_list() if position is None else series.shifted(at, 1)
    items = lists.Put()(items, as_position(at), item)
    return Series(series.dtype, items, series.length + 1, series.shapes | {item._type.shape})


@converts("SequenceErase")
def erase(series: Series, position: Tensor | None = None) -> Series:
    at = series.position(position, -1)
    if isinstance(series.items, tuple) and isinstance(at, int):
        return Series.of(series.dtype, series.items[:at] + series.items[at + 1 :])
    items = lists.Put()(series.shifted(at + 1, -1), as_position(series.length - 1))
    return replace(series, items=items, length=series.length - 1)


@converts("SplitToSequence")
def split(x: Tensor, lengths: Tensor | None = None, *, axis: int, keepdims: int) -> Series:
    axis = normal_axis(axis, x._type.rank)
    if lengths is not None and lengths._type.rank:
        return Series.of(x.dtype, pieces(x, axis, entries(lengths)))
    total, each = sizes_of(x)[axis], 1 if lengths is None else entry(lengths)
    drops = lengths is None and not keepdims
    if isinstance(each, Tensor) or (isinstance(total, Tensor) and each != 1):
        raise UnsupportedError("one length for parts whose number varies")
    if each < 1:
        raise BadValueError(f"A part cannot have the length {each}.")
    if isinstance(total, int):
        starts = range(0, unrolled(-(-total // each)) * each, each)
        parts = pieces(x, axis, [min(each, total - start) for start in starts])
        return Series.of(x.dtype, [df.squeeze(part, axis) if drops else part for part in parts])
    rows = moveaxis(x, axis, 0)
    rows = rows if drops else df.expand_dims(rows, axis + 1)
    items = lists.Unstack()(rows)
    return Series(x.dtype, items, total, frozenset([items._type.shape]))


@converts("ConcatFromSequence")
def concatenate(series: Series, *, axis: int, new_axis: int) -> Tensor:
    if isinstance(series.items, tuple):
        return (df.stack if new_axis else df.concat)(series.items, axis)
    element = series.element
    axis = normal_axis(axis, element.rank + new_axis)
    if new_axis:
        return moveaxis(lists.Stack(series.length, element)(series.items), 0, axis)
    if not axis:
        return lists.Join(series.length, element)(series.items)
    loop = LoopBuilder(series.items.graph)
    turned = loop.carry(lists.empty(series.items.graph, element.with_shape(None)))
    with for_user(series.items.graph, loop.body):
        item = swapped(lists.Take(element)(series.items, loop.counter), 0, axis)
        loop.body.results.append(lists.Put()(turned, loop.counter, item))
    return swapped(lists.Join(series.length, item._type)(*loop.close(series.length)), 0, axis)


@converts("OptionalHasElement")
def has_element(value: Any = None) -> Tensor:
    return df.constant(value is not None)


@converts("Optional", "OptionalGetElement")
def optional(value: Any = None, *, type: Any = None) -> Any:
    if value is None:
        raise UnsupportedError("no element")
    return value
