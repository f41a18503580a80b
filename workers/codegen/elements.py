"""Follows one element of a kernel's value back to the loads that it needs.

An element is named by its row-major offset. So a reshape costs nothing, and any other view is a
change of offset, with bounds where it pads or joins.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dataflow import dtypes
from dataflow.core.shapes import Shape, Size, TensorType
from dataflow.errors import UnimplementedError
from dataflow.primitives import elementwise as each
from dataflow.primitives.base import Primitive
from dataflow.primitives.indexing import Gather
from dataflow.primitives.movement import Broadcast, Concat, Pad, Reshape, Slice, Transpose
from dataflow.primitives.pooling import Pool, Pooling, PoolTake, PoolWinner, Unpool
from dataflow.primitives.reduction import ArgReduce, identity_of
from dataflow.primitives.sources import Constant, Iota, SizeConstant
from dataflow.support.symbolic.arithmetic import surely_equal
from dataflow.support.symbolic.size import varies
from placement.fusion.kernel import Instruction, Kernel
from workers.codegen.arithmetic import computed_as
from workers.codegen.expression import (
    Apply,
    Count,
    Expression,
    Fold,
    Given,
    Inside,
    Literal,
    Load,
    Lookup,
    LoopVariable,
)
from workers.codegen.index import Bound, Counter, Index, ravel, unravel, within
from workers.codegen.source import Argument, SymbolicScalar, count

Bounds = tuple[Bound, ...]

_ONLY_PASS_OFFSETS = each.Elementwise, Reshape, Broadcast, Transpose, Slice


def scalar_of(array: np.ndarray) -> np.generic:
    """A constant of one element, as a kernel takes it."""
    return array.astype(computed_as(dtypes.as_dtype(array.dtype)).dtype).flat[0]


class Elements:
    def __init__(self, kernel: Kernel, given: dict[int, Expression] | None = None) -> None:
        """`given` holds values that the caller computes; each is wanted at one offset only."""
        self.kernel = kernel
        self.arguments: list[Argument] = []
        self._given = dict(given or {})
        self._found: dict[tuple[int, Index, Bounds], Expression] = {}
        # Counters that stand for coordinates which bounds keep inside a tensor.
        self._coordinates: dict[Counter, Index] = {}
        self._counters: dict[tuple[Index, Size], Counter] = {}

    def at(self, value: int, offset: Index, bounds: Bounds = ()) -> Expression:
        """An element of a value. Where a bound fails, the offset and the result mean nothing."""
        if value in self._given:
            return self._given[value]
        key = value, offset, bounds
        if key not in self._found:
            self._found[key] = self._element(value, offset, bounds)
        return self._found[key]

    def _buffer_of(self, value: int) -> str | None:
        return f"in{value}" if value < len(self.kernel.inputs) else None

    def _element(self, value: int, offset: Index, bounds: Bounds) -> Expression:
        if buffer := self._buffer_of(value):
            offset = offset.substituted(self._coordinates)
            return Load(self.kernel.type_of(value).dtype, buffer, offset, bounds)
        step = self.kernel.body[value - len(self.kernel.inputs)]
        types = [self.kernel.type_of(operand) for operand in step.operands]
        where = unravel(offset, step.type.shape)
        if not isinstance(step.primitive, _ONLY_PASS_OFFSETS):
            where = [x.substituted(self._coordinates) for x in where]

        def broadcast(operand: int, type: TensorType) -> Expression:
            if surely_equal(type.size, step.type.size):
                return self.at(operand, offset, bounds)
            return self.at(operand, ravel(where[len(where) - type.rank :], type.shape), bounds)

        match step.primitive:
            case each.Elementwise():
                operands = tuple(map(broadcast, step.operands, types))
                return Apply(step.type.dtype, step.primitive, operands)
            case Reshape() | Broadcast():
                return broadcast(step.operands[0], types[0])
            case Constant(value=array) if array.size == 1:
                self._given[value] = self._argument(value, array)
                return self._given[value]
            case SizeConstant(bits=bits):
                self._given[value] = self._size_argument(bits)
                return self._given[value]
            case Iota() as iota:
                return self._iota(iota, where)
            case Transpose(permutation=order):
                source = [where[order.index(axis)] for axis in range(len(order))]
                return self.at(step.operands[0], ravel(source, types[0].shape), bounds)
            case Slice() as part:
                spans = zip(where, part.ranges(types[0].shape), strict=True)
                source = [coordinate * span.step + span.start for coordinate, span in spans]
                return self.at(step.operands[0], ravel(source, types[0].shape), bounds)
            case Pad() as pad:
                return self._pad(pad, step, where, bounds)
            case Concat(axis=axis):
                return self._concat(axis, step, where, bounds)
            case Gather(axis=axis, batch=batch):
                stop = axis + types[1].rank - batch
                asked = ravel([*where[:batch], *where[axis:stop]], types[1].shape)
                position = self.at(step.operands[1], asked, bounds)
                source = [
                    *where[:axis],
                    Lookup(types[0].shape[axis], position).index,
                    *where[stop:],
                ]
                return self.at(step.operands[0], ravel(source, types[0].shape), bounds)
            case ArgReduce(axis=axis, largest=largest):
                place = Counter(types[0].shape[axis])
                source = [*where[:axis], place.index, *where[axis + 1 :]]
                candidate = self.at(step.operands[0], ravel(source, types[0].shape), bounds)
                return _first_best(candidate, (place,), where, largest, dtypes.int64)
            case Unpool() as unpool:
                return self._unpool(unpool, step, where, bounds)
            case Pooling() as pooling:
                return self._pool(pooling, step, where, bounds)
        raise UnimplementedError(f"There is no OpenCL kernel for {step.primitive.kind} here.")

    def _argument(self, value: int, array: np.ndarray) -> Given:
        name = f"constant{len(self.arguments)}"
        self.arguments.append(Argument(name, scalar_of(array), value))
        return Given(dtypes.as_dtype(array.dtype), name)

    def _size_argument(self, bits: Size) -> Given:
        name, dtype = f"constant{len(self.arguments)}", dtypes.float32
        scalar = (
            SymbolicScalar(bits, dtype.dtype) if varies(bits) else np.uint32(bits).view(np.float32)
        )
        self.arguments.append(Argument(name, scalar))
        return Given(dtype, name)

    def _iota(self, iota: Iota, where: list[Index]) -> Expression:
        steps = zip(where, iota.steps, strict=True)
        counted = sum((coordinate * step for coordinate, step in steps), Index())
        # Each replica's piece starts elsewhere, and should not need a kernel of its own.
        start = Given(dtypes.int64, f"start{len(self.arguments)}")
        self.arguments.append(count(start.name, iota.start, np.int64))
        total = _apply(each.add, Count(dtypes.int64, counted), start)
        return Apply(iota.dtype, each.Cast(iota.dtype), (total,))

    def _pad(self, pad: Pad, step: Instruction, where: list[Index], outer: Bounds) -> Expression:
        source = []
        bounds: Bounds = ()
        for coordinate, span, size in zip(where, pad.ranges(pad.shape), pad.shape, strict=True):
            if not span.is_all_of(size):
                distance = (coordinate - span.start) * (1 if span.step > 0 else -1)
                coordinate, gap = divmod(distance, abs(span.step))
                bounds += within(coordinate, 0, span.length) + within(gap, 0, 1)
            source.append(coordinate)
        return self._filled(step.operands[0], source, outer, bounds, 0)

    def _concat(
        self, axis: int, step: Instruction, where: list[Index], outer: Bounds
    ) -> Expression:
        result, start = None, 0
        for operand in step.operands:
            shape = self.kernel.type_of(operand).shape
            bounds = within(where[axis], start, start + shape[axis])
            if not any(bound.never_holds for bound in bounds):
                source = [*where[:axis], where[axis] - start, *where[axis + 1 :]]
                piece = self.at(operand, self._inside(source, shape), outer + bounds)
                result = piece if result is None else _choose(bounds, piece, result)
            start += shape[axis]
        return result or Literal(step.type.dtype, 0)

    def _inside(self, where: Sequence[Index], shape: Shape) -> Index:
        """An offset that matters only where each coordinate is in range.

        Knowing so, a view can take it apart again with no division, and its loads stay vectors.
        """

        def in_range(coordinate: Index, size: Size) -> Index:
            if not within(coordinate, 0, size):
                return coordinate
            counter = self._counters.setdefault((coordinate, size), Counter(size))
            self._coordinates[counter] = coordinate
            return counter.index

        return ravel(list(map(in_range, where, shape)), shape)

    def _filled(
        self, value: int, where: Sequence[Index], outer: Bounds, bounds: Bounds, fill: float
    ) -> Expression:
        """An element where the bounds hold, and elsewhere `fill`."""
        if any(bound.never_holds for bound in bounds):
            return Literal(self.kernel.type_of(value).dtype, fill)
        offset = self._inside(where, self.kernel.type_of(value).shape)
        element = self.at(value, offset, outer + bounds)
        if fill == 0 and isinstance(element, Load):
            return element
        return _choose(bounds, element, Literal(element.dtype, fill))

    def _pool(
        self, pooling: Pooling, step: Instruction, where: list[Index], outer: Bounds
    ) -> Expression:
        images = self.kernel.type_of(step.operands[0])
        window, taps = pooling.window, tuple(map(Counter, pooling.taps))
        source = list(where)
        bounds: Bounds = ()
        for axis, (before, _) in enumerate(window.pads(images.shape[1:3], pooling.taps)):
            first = where[1 + axis] * window.strides[axis] - before
            source[1 + axis] = first + taps[axis].index * window.dilations[axis]
            bounds += within(source[1 + axis], 0, images.shape[1 + axis])
        number = ravel([tap.index for tap in taps], pooling.taps)
        changes = (*where, number)

        def tap(fill: float) -> Expression:
            return self._filled(step.operands[0], source, outer, bounds, fill)

        def fold(variable: Given, initial: float, update: Expression) -> Fold:
            carried = LoopVariable(variable, Literal(variable.dtype, initial), update)
            return Fold(variable.dtype, taps, (carried,))

        if isinstance(pooling, Pool):
            pooled = Given(images.dtype, "pooled", changes)
            identity = identity_of(pooling.combine, images.dtype)
            return fold(pooled, identity, _apply(pooling.combine, pooled, tap(identity)))
        if isinstance(pooling, PoolTake):
            taken = Given(images.dtype, "taken", changes)
            winner = self.at(step.operands[1], ravel(where, step.type.shape), outer)
            return fold(taken, 0, _select(_is(winner, number), tap(0), taken))
        assert isinstance(pooling, PoolWinner)
        won = _first_best(tap(-np.inf), taps, where, True, dtypes.int32)
        return Apply(step.type.dtype, each.Cast(step.type.dtype), (won,))

    def _unpool(
        self, unpool: Unpool, step: Instruction, where: list[Index], outer: Bounds
    ) -> Expression:
        """Each pixel collects from the windows that cover it, so no two writers meet."""
        shape: Shape = self.kernel.type_of(step.operands[0]).shape
        window, source, loops, tap = unpool.window, list(where), [], []
        bounds: Bounds = ()
        for axis, (before, _) in enumerate(window.pads(unpool.image, unpool.taps)):
            pixel, stride, taps = where[1 + axis] + before, window.strides[axis], unpool.taps[axis]
            if window.dilations[axis] == 1:
                loop = Counter(-(-taps // stride))
                last, phase = divmod(pixel, stride)
                source[1 + axis] = last - loop.index
                tap.append(phase + loop.index * stride)
                bounds += within(tap[axis], 0, taps)
            else:
                loop = Counter(taps)
                source[1 + axis], gap = divmod(pixel - loop.index * window.dilations[axis], stride)
                tap.append(loop.index)
                bounds += within(gap, 0, 1)
            bounds += within(source[1 + axis], 0, shape[1 + axis])
            loops.append(loop)
        share = self._filled(step.operands[0], source, outer, bounds, 0)
        zero = Literal(share.dtype, 0)
        if len(step.operands) == 2:
            winner = self.at(step.operands[1], ravel(source, shape), outer + bounds)
            share = _select(_is(winner, ravel(tap, unpool.taps)), share, zero)
        if all(loop.size == 1 for loop in loops):
            return share
        total = Given(share.dtype, "total", (*where, *(loop.index for loop in loops)))
        return Fold(
            share.dtype, tuple(loops), (LoopVariable(total, zero, _apply(each.add, total, share)),)
        )


def _first_best(
    candidate: Expression,
    loops: tuple[Counter, ...],
    where: list[Index],
    largest: bool,
    dtype: dtypes.DType,
) -> Fold:
    """The row-major number of the first largest, or smallest, candidate. NaN beats any number."""
    number = ravel([loop.index for loop in loops], [loop.size for loop in loops])
    winner = Given(dtype, "winner", (*where, number))
    best = Given(candidate.dtype, "best", winner.at)
    loses = _apply(each.less_equal, *((candidate, best) if largest else (best, candidate)))
    wins = _apply(each.logical_not, loses)
    if best.dtype.is_floating:
        wins = _apply(each.logical_and, wins, _apply(each.equal, best, best))
    worst = Literal(best.dtype, identity_of(each.maximum if largest else each.minimum, best.dtype))
    carried = (
        LoopVariable(winner, Literal(dtype, 0), _select(wins, Count(dtype, number), winner)),
        LoopVariable(best, worst, _select(wins, candidate, best)),
    )
    return Fold(dtype, loops, carried)


def _apply(primitive: Primitive, *operands: Expression) -> Apply:
    dtype = primitive.infer(*(TensorType(operand.dtype, ()) for operand in operands)).dtype
    return Apply(dtype, primitive, operands)


def _select(condition: Expression, a: Expression, b: Expression) -> Expression:
    return _apply(each.Select(), condition, a, b)


def _choose(bounds: Bounds, inside: Expression, outside: Expression) -> Expression:
    return _select(Inside(dtypes.bool, bounds), inside, outside) if bounds else inside


def _is(winner: Expression, tap: Index) -> Expression:
    return _apply(each.equal, _apply(each.Cast(dtypes.int32), winner), Count(dtypes.int32, tap))
