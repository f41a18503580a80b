"""Primitives that select and rearrange elements and do no arithmetic."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dataflow import dtypes
from dataflow.core import shapes
from dataflow.core.shapes import Shape, Size, TensorType, describe
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.primitives.base import (
    Emit,
    Primitive,
    Sharding,
    axis_by_axis,
    broadcast_shardings,
    require_kinds,
)
from dataflow.support.symbolic.arithmetic import surely_equal
from dataflow.support.symbolic.size import varies

if TYPE_CHECKING:
    from dataflow.ir.nodes import Node
    from dataflow.primitives.batching import Batch, Operand

# The start, stop and step of a Python slice; start and stop may be None.
Span = tuple[Size, Size, int]
WHOLE: Span = (None, None, 1)


class Positions(NamedTuple):
    """What a span selects of an axis. It is a `range` whose ends may be symbolic."""

    start: Size
    length: Size
    step: int

    @classmethod
    def of(cls, span: Span, size: Size) -> Positions:
        if not any(map(varies, (*span, size))):
            selected = range(size)[slice(*span)]
            return cls(selected.start, len(selected), selected.step)
        step = int(span[2])
        low, high = (0, size) if step > 0 else (-1, size - 1)

        def clamped(end: Size, default: Size) -> Size:
            if end is None:
                return default
            return max(end + size, low) if end < 0 else min(end, high)

        start, stop = map(clamped, span, (low, high) if step > 0 else (high, low))
        distance = stop - start if step > 0 else start - stop
        return cls(start, -(-distance // abs(step)) if distance > 0 else 0, step)

    @property
    def stop(self) -> Size:
        return self.start + self.length * self.step

    def is_all_of(self, size: Size) -> bool:
        """At every value of any symbols."""
        return surely_equal(self.length, size) and (self.step == 1 or size < 2)


def checked_shape(sizes: Sequence[Size]) -> Shape:
    shape = shapes.known(sizes)
    if any(size is not None and size < 0 for size in shape):
        raise BadValueError(f"The shape {describe(shape)} has a negative size.")
    return shape


def sizes_of(x: Tensor) -> tuple[Size, ...]:
    """Each size of `x`: an int where it is known, and otherwise a scalar tensor."""
    shape = x._type.shape
    return tuple(
        SizeOf((axis,))(x) if shape[axis] is None else shape[axis] for axis in range(x._type.rank)
    )


class Movement(Primitive):
    moves_only = True


class Reshaping(Primitive):
    """Its first operand's elements, in the shape that `infer` gives. It lowers to `Reshape`."""

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        return ReshapeLike()(grad, operands[0]) if index == 0 else None

    def vmap(self, batch: Batch, *operands: Any) -> Operand | None:
        x, *others = operands
        return x.reshaped(sizes_of(self(x.zeros(), *others)))

    def lower(self, emit: Emit, *operands: Node) -> Node:
        x, shape = operands[0], self.infer(*(operand.type for operand in operands)).shape
        return x if shape == x.type.shape else emit(Reshape(shape), x)


@dataclass(frozen=True)
class Reshape(Movement, Reshaping):
    """The same elements in row-major order. Until it is lowered, one size may be -1."""

    shape: tuple[Size, ...]

    has_sizes = True

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        shape = shapes.known(self.shape)
        if shape.count(-1) > 1:
            raise BadValueError(f"Only one size of {describe(shape)} may be -1.")
        given = checked_shape([size for size in shape if size != -1])
        rest = None
        if x.is_fixed and None not in given:
            count = math.prod(given)
            rest = x.size // count if count and -1 in shape else 1
            if count * rest != x.size or (count == 0 and -1 in shape):
                raise BadValueError(f"{x.size} elements cannot take the shape {describe(shape)}.")
        return x.with_shape(rest if size == -1 else size for size in shape)

    def evaluate(self, *operands: np.ndarray) -> Any:
        return operands[0].reshape(self.shape)

    def shardings(self, result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
        # Two axes cut the elements alike when equally many positions lie before each.
        before = operands[0].shape
        for source in range(len(before)):
            for target in range(result.rank):
                if math.prod(before[:source]) == math.prod(result.shape[:target]):
                    yield Sharding((source,), target)

    def piece(self, shape: Shape, axis: int, start: int) -> Primitive:
        return Reshape(shape)


@dataclass(frozen=True)
class Broadcast(Movement):
    shape: tuple[Size, ...]

    has_sizes = True
    broadcasts = True

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        shape = checked_shape(self.shape)
        pairs = zip(reversed(x.shape or ()), reversed(shape), strict=False)
        if len(x.shape or ()) > len(shape) or any(
            new is not None and old not in (None, 1, new) for old, new in pairs
        ):
            raise BadValueError(f"{describe(x.shape)} does not broadcast to {describe(shape)}.")
        return x.with_shape(shape)

    def evaluate(self, *operands: np.ndarray) -> Any:
        return np.broadcast_to(operands[0], self.shape)

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        return grad

    def shardings(self, result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
        return broadcast_shardings(result, *operands)

    def piece(self, shape: Shape, axis: int, start: int) -> Primitive:
        return Broadcast(shape)

    def vmap(self, batch: Batch, *operands: Any) -> Operand | None:
        (x,) = operands
        if x._type.rank == len(self.shape) > 0 and x.has_first(self.shape[0]):
            return x.with_rows(Broadcast((sizes_of(x.rows)[0], *self.shape[1:]))(x.rows))
        stacked = x.stacked(len(self.shape))
        return batch.from_stacked(Broadcast((sizes_of(stacked)[0], *self.shape))(stacked))

    def lower(self, emit: Emit, *operands: Node) -> Node:
        (x,) = operands
        return x if self.shape == x.type.shape else emit(self, x)


@dataclass(frozen=True)
class Transpose(Movement):
    """Axis `i` of the result is axis `permutation[i]` of the operand."""

    permutation: tuple[int, ...]

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        if sorted(self.permutation) != list(range(x.rank)):
            raise BadValueError(f"{list(self.permutation)} is not an order of {x.rank} axes.")
        return x.with_shape(x.shape[axis] for axis in self.permutation)

    def evaluate(self, *operands: np.ndarray) -> Any:
        return operands[0].transpose(self.permutation)

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        return Transpose(tuple(np.argsort(self.permutation).tolist()))(grad)

    def shardings(self, result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
        return (Sharding((source,), axis) for axis, source in enumerate(self.permutation))

    def vmap(self, batch: Batch, *operands: Any) -> Operand | None:
        if self.permutation[:1] == (0,):
            return batch.on_rows(self, operands)
        return batch.on_stacked(Transpose((0, *(a + 1 for a in self.permutation))), operands)


@dataclass(frozen=True)
class _Spanned(Movement):
    """A primitive between a large tensor and the part of it that one span per axis selects."""

    spans: tuple[Span, ...]

    has_sizes = True

    @property
    def index(self) -> tuple[slice, ...]:
        return tuple(slice(*span) for span in self.spans)

    def ranges(self, large: Shape) -> tuple[Positions, ...]:
        """The positions selected along each axis of the large tensor."""
        return tuple(Positions.of(*pair) for pair in zip(self.spans, large, strict=True))

    def shardings(self, result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
        return axis_by_axis(result, 1, but=[a for a, s in enumerate(self.spans) if s != WHOLE])

    def _spans_rows(self, large: Sequence[Size]) -> bool:
        """Whether it is known to select all of the large tensor's first axis."""
        if not large:
            return False
        start, stop, step = self.spans[0]
        ends = (None, large[0])
        return step == 1 and start in (None, 0) and stop in ends

    def _plain_spans(self, large: Shape) -> tuple[Span, ...]:
        """The same spans, with every one that selects a whole axis spelt as such."""
        return tuple(
            WHOLE if selected.is_all_of(size) else span
            for span, selected, size in zip(self.spans, self.ranges(large), large, strict=True)
        )


@dataclass(frozen=True)
class Slice(_Spanned):
    """`x[start:stop:step, ...]`, as in Python. Unless it `clamps`, spans must lie inside `x`."""

    clamps: bool = True

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        for size, span in () if self.clamps else zip(x.shape, self.spans, strict=True):
            ends = [end for end in (0, *span[:2], size) if shapes.is_known(end)]
            if any(before > after for before, after in pairwise(ends)):
                raise BadValueError(f"{span[0]}:{span[1]} is not inside an axis of size {size}.")
        return x.with_shape(
            None
            if size is None or any(isinstance(end, Tensor) for end in span)
            else Positions.of(span, size).length
            for size, span in zip(x.shape, self.spans, strict=True)
        )

    def evaluate(self, *operands: np.ndarray) -> Any:
        return operands[0][self.index]

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        return Pad(self.spans, sizes_of(operands[0]))(grad)

    def vmap(self, batch: Batch, *operands: Any) -> Operand | None:
        if self._spans_rows(operands[0]._type.shape):
            return batch.on_rows(replace(self, spans=(WHOLE, *self.spans[1:])), operands)
        return batch.on_stacked(replace(self, spans=(WHOLE, *self.spans)), operands)

    def lower(self, emit: Emit, *operands: Node) -> Node:
        (x,) = operands
        spans = self._plain_spans(x.type.shape)
        return x if set(spans) <= {WHOLE} else emit(Slice(spans), x)


@dataclass(frozen=True)
class Pad(_Spanned):
    """The reverse of `Slice`: zeros of `shape`, with the operand at the positions selected."""

    shape: tuple[Size, ...]

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        result = x.with_shape(checked_shape(self.shape))
        shapes.merge(x.shape, Slice(self.spans).infer(result).shape)
        return result

    def evaluate(self, *operands: np.ndarray) -> Any:
        result = np.zeros(self.shape, operands[0].dtype)
        result[self.index] = operands[0]
        return result

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        return Slice(self.spans)(grad)

    def piece(self, shape: Shape, axis: int, start: int) -> Primitive:
        return replace(self, shape=shape)

    def vmap(self, batch: Batch, *operands: Any) -> Operand | None:
        (x,) = operands
        is_by_rows = self._spans_rows(self.shape)
        y, kept = (x.rows, slice(1, None)) if is_by_rows else (x.stacked(), slice(None))
        padded = Pad((WHOLE, *self.spans[kept]), (sizes_of(y)[0], *self.shape[kept]))(y)
        return x.with_rows(padded) if is_by_rows else batch.from_stacked(padded)

    def lower(self, emit: Emit, *operands: Node) -> Node:
        spans = self._plain_spans(self.shape)
        return operands[0] if set(spans) <= {WHOLE} else emit(Pad(spans, self.shape), *operands)


def spans_along(rank: int, axis: int, start: Size, stop: Size) -> tuple[Span, ...]:
    return shapes.replaced([WHOLE] * rank, axis, (start, stop, 1))


@dataclass(frozen=True)
class Concat(Movement):
    axis: int

    def infer(self, *operands: TensorType) -> TensorType:
        require_kinds("biufOc", *operands)
        shape = None
        for operand in operands:
            shapes.normal_axis(self.axis, operand.rank)
            shape = shapes.merge(shape, shapes.replaced(operand.shape, self.axis, None))
        lengths = [operand.shape[self.axis] for operand in operands]
        total = None if None in lengths else sum(lengths)
        return operands[0].with_shape(shapes.replaced(shape or (), self.axis, total))

    def evaluate(self, *operands: np.ndarray) -> Any:
        return np.concatenate(operands, self.axis)

    def gradients(
        self, wanted: Sequence[int], grad: Tensor, result: Tensor, *operands: Tensor
    ) -> list[Tensor | None]:
        lengths = (sizes_of(x)[self.axis] for x in operands)
        ends, rank = list(accumulate(lengths, initial=0)), result._type.rank
        return [Slice(spans_along(rank, self.axis, *ends[i : i + 2]))(grad) for i in wanted]

    def shardings(self, result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
        return axis_by_axis(result, len(operands), but=[self.axis])

    def vmap(self, batch: Batch, *operands: Any) -> Operand | None:
        return batch.along_axis(self, operands)

    def lower(self, emit: Emit, *operands: Node) -> Node:
        filled = [x for x in operands if x.type.shape[self.axis]] or [operands[0]]
        return filled[0] if len(filled) == 1 else emit(self, *filled)


@dataclass(frozen=True)
class ReshapeLike(Reshaping):
    """Its first operand in the shape of its second."""

    shape_operands = (1,)

    def infer(self, *operands: TensorType) -> TensorType:
        return operands[0].with_shape(operands[1].shape)


@dataclass(frozen=True)
class SizeOf(Primitive):
    """The product of some sizes of its operand, or of them all. No node is left of it."""

    axes: tuple[int, ...] | None = None
    # The type that its result is cast to, and must not wrap in.
    fits: dtypes.DType = dtypes.int64

    shape_operands = (0,)

    def infer(self, *operands: TensorType) -> TensorType:
        shapes.require_held(self.value(operands[0]) or 0, self.fits)
        return TensorType(dtypes.int64, ())

    def value(self, x: TensorType) -> Any:
        """The product, or None while it is unknown."""
        if x.shape is None:
            return None
        axes = range(x.rank) if self.axes is None else self.axes
        sizes = [x.shape[shapes.normal_axis(axis, x.rank)] for axis in axes]
        return None if None in sizes else math.prod(sizes)

    def lower(self, emit: Emit, *operands: Node) -> Node:
        return emit.scalar_of(self.value(operands[0].type))
