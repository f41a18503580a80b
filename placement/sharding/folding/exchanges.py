"""Collectives between like groups, as one group sees them.

Each goes level by level. What arrives is in the order of the shifts, which begins with the group's
own, so a lookup by its `order` in that level turns it into the order of the groups, or back.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from dataflow.core.shapes import TensorType, replaced
from dataflow.ir.builder import Builder
from dataflow.ir.nodes import Node
from dataflow.primitives import elementwise
from dataflow.primitives.base import Primitive
from dataflow.primitives.boundary import Read
from dataflow.primitives.indexing import Gather
from dataflow.primitives.movement import Concat, Reshape, Slice, spans_along
from placement.sharding.collectives import combining
from placement.sharding.communication import AllGather, Exchange
from placement.sharding.folding.symmetry import Level, shifts_of


@dataclass(frozen=True)
class _ByLevels(Exchange):
    """Its operands are this group's value, and its order in each level."""

    levels: tuple[Level, ...]
    lanes: int

    @property
    def _groups(self) -> int:
        return math.prod(level.radix for level in self.levels)

    def _shifted(self, emit: Builder, value: Node, level: Level, by: int) -> Node:
        """What the group that far before this one has in the value's place."""
        if not by % level.radix:
            return value
        lane, microbatch = emit.device or 0, emit.microbatch
        number = 1 + shifts_of(self.levels).index((level, by % level.radix))
        arrived = emit.on(number * self.lanes + lane, microbatch)(elementwise.copy, value)
        emit.on(lane, microbatch)
        return arrived

    def _stacked(self, emit: Builder, value: Node, level: Level, order: Node, axis: int) -> Node:
        """The values of all the groups in a level, in their order along an axis of one element."""
        if not value.inputs and not isinstance(value.primitive, Read):
            # A stand-in would get its own copy of a constant.
            value = emit(elementwise.copy, value)
        arrived = [self._shifted(emit, value, level, by) for by in range(level.radix)]
        return emit(Gather(axis), emit(Concat(axis), *arrived), order)


@dataclass(frozen=True)
class JoinGroups(_ByLevels):
    """Every group's piece, joined along `axis`."""

    axis: int

    def infer(self, *operands: TensorType) -> TensorType:
        shape = operands[0].shape
        return operands[0].with_shape(replaced(shape, self.axis, shape[self.axis] * self._groups))

    def written_out(self, emit: Builder, *operands: Node) -> Node:
        (value, *orders), shape = operands, operands[0].type.shape
        whole = self.infer(value.type).shape
        spread = (math.prod(shape[: self.axis]), *[1] * len(orders), math.prod(shape[self.axis :]))
        value = Reshape(spread).lower(emit, value)
        # The network carries it while it is smallest.
        for axis, (level, order) in enumerate(zip(self.levels[::-1], orders[::-1], strict=True), 1):
            value = self._stacked(emit, value, level, order, axis)
        return Reshape(whole).lower(emit, value)


@dataclass(frozen=True)
class GatherVariable(JoinGroups, AllGather):
    """The same for a variable, which no device keeps from one pass to the next.

    A further operand is its remainder, which every group has.
    """

    def infer(self, *operands: TensorType) -> TensorType:
        return Concat(self.axis).infer(super().infer(*operands), *operands[1 + len(self.levels) :])

    def written_out(self, emit: Builder, *operands: Node) -> Node:
        joined = JoinGroups(self.levels, self.lanes, self.axis)
        even = joined.written_out(emit, *operands[: 1 + len(self.levels)])
        cast = elementwise.Cast(even.type.dtype)
        remainder = (cast.lower(emit, x) for x in operands[1 + len(self.levels) :])
        return Concat(self.axis).lower(emit, even, *remainder)


@dataclass(frozen=True)
class ScatterToGroups(_ByLevels):
    """This group's piece, along `axis`, of all the groups' terms combined."""

    axis: int
    combine: Primitive

    def infer(self, *operands: TensorType) -> TensorType:
        shape = operands[0].shape
        return operands[0].with_shape(replaced(shape, self.axis, shape[self.axis] // self._groups))

    def written_out(self, emit: Builder, *operands: Node) -> Node:
        value, *orders = operands
        piece, radices = self.infer(value.type).shape, [x.radix for x in self.levels[::-1]]
        spread = (math.prod(piece[: self.axis]), *radices, math.prod(piece[self.axis :]))
        value = Reshape(spread).lower(emit, value)
        for at, (level, order) in enumerate(zip(self.levels, orders, strict=True)):
            axis = len(orders) - at
            parts = _unstacked(emit, emit(Gather(axis), value, order), axis)
            *terms, last = (self._shifted(emit, x, level, -by) for by, x in enumerate(parts))
            # The scheduler puts off a running sum, so the last level's messages overlap with work.
            is_running = self.combine is elementwise.add and axis == 1
            combine = elementwise.accumulate if is_running else self.combine
            value = emit(combine, combining(self.combine)(emit, terms), last)
        return Reshape(piece).lower(emit, value)


@dataclass(frozen=True)
class CombineGroups(_ByLevels):
    """All the groups' terms combined, in the same order in each, so that they get the same bits."""

    combine: Primitive

    def infer(self, *operands: TensorType) -> TensorType:
        return operands[0]

    def written_out(self, emit: Builder, *operands: Node) -> Node:
        term, *orders = operands
        value = Reshape((1, term.type.size)).lower(emit, term)
        for level, order in zip(self.levels, orders, strict=True):
            terms = _unstacked(emit, self._stacked(emit, value, level, order, 0), 0)
            value = combining(self.combine)(emit, terms)
        return Reshape(term.type.shape).lower(emit, value)


def _unstacked(emit: Builder, stack: Node, axis: int) -> list[Node]:
    rank, count = stack.type.rank, stack.type.shape[axis]
    return [emit(Slice(spans_along(rank, axis, at, at + 1)), stack) for at in range(count)]
