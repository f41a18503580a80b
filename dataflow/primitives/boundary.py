"""Where a lowered run meets the world: feeds, fetches, variables and checks that can fail."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from dataflow import dtypes
from dataflow.core.shapes import Size, TensorType, replaced
from dataflow.errors import InvalidArgumentError
from dataflow.primitives.base import DeclaredType, Primitive, SameType, Sharding, require_kinds
from dataflow.primitives.elementwise import logical_and

if TYPE_CHECKING:
    from dataflow.primitives.batching import Batch, Operand


@dataclass(frozen=True)
class Slab:
    """The part of a fed or fetched array that one device handles."""

    axis: int
    start: int
    stop: int

    @property
    def index(self) -> tuple[slice, ...]:
        return (*[slice(None)] * self.axis, slice(self.start, self.stop))


@dataclass(frozen=True)
class Piece(Slab):
    """The part of a variable that one device holds. The whole is `length` long on `axis`."""

    length: int

    def of(self, whole: TensorType) -> TensorType:
        return whole.with_shape(replaced(whole.shape, self.axis, self.stop - self.start))

    def whole(self, piece: TensorType) -> TensorType:
        return piece.with_shape(replaced(piece.shape, self.axis, self.length))


@dataclass(frozen=True)
class Feed(DeclaredType):
    """The run's feed number `index`, or a region of it. `type` is that of the region."""

    index: int
    type: TensorType
    region: Slab | None = None


@dataclass(frozen=True)
class Fetch(SameType):
    """Gives its operand to the caller, as fetch number `index` or as a region of it."""

    index: int
    region: Slab | None = None

    effect = True


@dataclass(frozen=True)
class Read(DeclaredType):
    """A variable as it was when the run began, or a region of it. `type` is that of the region."""

    variable: str
    type: TensorType
    region: Piece | None = None


@dataclass(frozen=True)
class Write(SameType):
    """Makes its operand the value of the variable, or of a region of it, if the run commits.

    A run that writes a variable writes all of it, and every copy that it reads.
    """

    variable: str
    region: Piece | None = None

    effect = True


@dataclass(frozen=True)
class FirstOf(Primitive):
    """For each of `workers`, whether it is among the first `count` to compute its operands.

    Its operands are all that the workers give to other devices. Those of a worker that is not
    among the first hold anything, so whatever reads one must select by this result.
    """

    workers: tuple[int, ...]
    count: int

    host_only = True

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(dtypes.bool, (len(self.workers),))

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return np.arange(len(self.workers)) < self.count


class Check(Primitive):
    """Fails the run, before it commits, when an element of its operand is not allowed.

    Kernels never trap: given such an element they compute something harmless, which no one sees.
    """

    effect = True
    host_only = True

    def infer(self, *operands: TensorType) -> TensorType:
        require_kinds("iu", *operands)
        return TensorType(dtypes.bool, ())

    def shardings(self, result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
        return (Sharding((axis,), logical_and) for axis in range(operands[0].rank))

    def vmap(self, batch: Batch, *operands: Any) -> Operand | None:
        """One that may be sharded by rows checks them all at once."""
        (x, *others), passed = operands, TensorType(dtypes.bool, ())
        if others or not any(s.operands == (0,) for s in self.shardings(passed, x.rows._type)):
            return None
        return self(x.rows)


class UnshardedCheck(Check):
    """One that must see the whole of its operands."""

    def shardings(self, result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
        return iter(())


@dataclass(frozen=True)
class CheckRange(Check):
    noun: str
    bound: Size

    has_sizes = True

    def evaluate(self, *operands: np.ndarray) -> bool:
        (values,) = operands
        outside = (values < 0) | (values >= self.bound)
        if outside.any():
            raise InvalidArgumentError(
                f"{self.noun} {values[outside].flat[0]} is outside the range [0, {self.bound})."
            )
        return True


@dataclass(frozen=True)
class CheckDivisor(Check):
    def evaluate(self, *operands: np.ndarray) -> bool:
        if not operands[0].all():
            raise InvalidArgumentError("Integer division by zero.")
        return True
