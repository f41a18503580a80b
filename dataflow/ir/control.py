"""The nodes that bound a loop or a branch in the IR, which stays one flat graph.

    Limit(count)   first -> Carried -> the body -> Last(carried, next) -> what follows
    Choose(selector)        the arms' nodes -> Merge(a value from each arm) -> what follows

They are opaque to every pass, and all that lies between them is ordinary nodes. A loop that data
may end has a `Choose` of its own number, and its body is that choice's arm 1. Which block an
ordinary node is in follows from what it reads and who reads it (`dataflow/ir/regions.py`).
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dataflow import dtypes
from dataflow.core.shapes import Shape, TensorType
from dataflow.primitives.base import DeclaredType, Primitive, SameType, Sharding, axis_by_axis
from dataflow.primitives.boundary import UnshardedCheck, Write
from dataflow.primitives.custom import CustomKernel


class Block(NamedTuple):
    """An iteration of the loop of this number or, given an `arm`, one way of that choice.

    Loops and choices are numbered from 1, in the order in which they begin.
    """

    number: int
    arm: int | None = None


# The blocks around a node, from the outermost.
Region: TypeAlias = tuple[Block, ...]

_NOTHING = TensorType(dtypes.bool, ())


@dataclass(frozen=True)
class Control(Primitive):
    """Part of the loop or the branch `number`, which as a whole lies in `region`."""

    region: Region
    number: int

    host_only = True

    @property
    def home(self) -> Region:
        """Where its value is."""
        return self.region

    def reads_in(self, operand: int) -> Region:
        """Where it needs an operand."""
        return self.region


@dataclass(frozen=True)
class OfLoop(Control):
    @property
    def inside(self) -> Region:
        return (*self.region, Block(self.number))


@dataclass(frozen=True)
class Limit(OfLoop):
    """(count) is the most iterations. Costs assume `trips`, which is a guess unless `is_exact`."""

    trips: int
    is_exact: bool
    # Whether a `Choose` may end it sooner.
    is_tested: bool

    effect = True

    def infer(self, *operands: TensorType) -> TensorType:
        return _NOTHING


@dataclass(frozen=True)
class Carried(OfLoop, DeclaredType):
    """([first]) -> a value as an iteration begins. With no operand, it starts as anything."""

    index: int
    type: TensorType

    @property
    def home(self) -> Region:
        return self.inside

    def piece(self, shape: Shape, axis: int, start: int) -> Primitive:
        return replace(self, type=self.type.with_shape(shape))


@dataclass(frozen=True)
class Last(OfLoop, SameType):
    """(carried, next) -> its value after the loop. Each iteration ends by making it `next`."""

    is_tested: bool

    closes_cycle = True

    def reads_in(self, operand: int) -> Region:
        return (*self.inside, Block(self.number, 1)) if self.is_tested else self.inside


@dataclass(frozen=True)
class Choose(Control):
    """(selector) takes the arm of that number, or the last of `count` if there is none such."""

    count: int

    effect = True

    def infer(self, *operands: TensorType) -> TensorType:
        return _NOTHING


def arm_of(selector: np.ndarray, count: int) -> int:
    number = int(selector.item())
    return number if 0 <= number < count else count - 1


@dataclass(frozen=True)
class Merge(Control, SameType):
    """(a value for each arm) -> that of the arm that was taken."""

    def reads_in(self, operand: int) -> Region:
        return (*self.region, Block(self.number, operand))

    def shardings(self, result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
        return axis_by_axis(result, len(operands))


@dataclass(frozen=True)
class Confined(Primitive):
    """A host op that may raise, so that it must run just where it was built."""

    within: Region
    primitive: Primitive

    host_only = True

    def infer(self, *operands: TensorType) -> TensorType:
        return self.primitive.infer(*operands)

    def evaluate(self, *operands: np.ndarray) -> Any:
        return self.primitive.evaluate(*operands)

    def flops(self, result: TensorType, *operands: TensorType) -> int:
        return self.primitive.flops(result, *operands)

    def shardings(self, result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
        return self.primitive.shardings(result, *operands)

    def piece(self, shape: Shape, axis: int, start: int) -> Primitive:
        return replace(self, primitive=self.primitive.piece(shape, axis, start))

    def over_nothing(self, result: TensorType) -> Any:
        return self.primitive.over_nothing(result)


@dataclass(frozen=True)
class ConfinedCheck(Confined):
    effect = True


@dataclass(frozen=True)
class ConfinedWrite(Write):
    """A write that is left out unless these arms are taken. Only scheduling makes one."""

    within: Region = ()


def confined(region: Region, primitive: Primitive) -> Primitive:
    """The form of a primitive that is never moved out of this region, if that matters."""
    if region and isinstance(primitive, CustomKernel):
        return replace(primitive, within=region)
    if not (region and primitive.host_only) or isinstance(primitive, Control):
        return primitive
    return (ConfinedCheck if primitive.effect else Confined)(region, primitive)


class StackOverflowError(Exception):
    """(stack, rows): the stack needs that many. The driver gives it more, and tries again."""


@dataclass(frozen=True)
class CheckRoom(UnshardedCheck):
    """(count) is no more than the `rows` that were guessed for a stack."""

    stack: str
    rows: int

    def evaluate(self, *operands: np.ndarray) -> bool:
        if (needed := int(operands[0])) > self.rows:
            raise StackOverflowError(self.stack, needed)
        return True
