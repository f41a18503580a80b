"""The arithmetic for one element, as a graph of scalars over loop counters.

Every expression is safe to evaluate for any value of its counters, since a load carries its own
bounds. So it may be moved out of a loop, or computed on both sides of a choice.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from dataflow.dtypes import DType
from dataflow.primitives.base import Primitive
from workers.codegen.index import Bound, Counter, Index


@dataclass(frozen=True, eq=False)
class Expression:
    dtype: DType

    @property
    def indices(self) -> tuple[Index, ...]:
        return ()

    @property
    def parts(self) -> tuple[Expression, ...]:
        counters = (counter for index in self.indices for counter in index.counters)
        return tuple(counter.position for counter in counters if isinstance(counter, Lookup))

    @cached_property
    def counters(self) -> frozenset[Counter]:
        """Those that its value depends on."""
        own = frozenset(counter for index in self.indices for counter in index.counters)
        return own.union(*(part.counters for part in self.parts))


@dataclass(frozen=True, eq=False)
class Lookup(Counter):
    """A position read from a tensor, and moved to the nearest valid one."""

    position: Expression


@dataclass(frozen=True, eq=False)
class Literal(Expression):
    value: Any


@dataclass(frozen=True, eq=False)
class Given(Expression):
    """A C variable that the surrounding code declares. It changes along with `at`."""

    name: str
    at: tuple[Index, ...] = ()

    @property
    def indices(self) -> tuple[Index, ...]:
        return self.at


@dataclass(frozen=True, eq=False)
class Load(Expression):
    """An element of a buffer, or zero where a bound fails."""

    buffer: str
    offset: Index
    bounds: tuple[Bound, ...] = ()

    @property
    def indices(self) -> tuple[Index, ...]:
        return self.offset, *(bound.index for bound in self.bounds)


@dataclass(frozen=True, eq=False)
class Count(Expression):
    """An index as a value."""

    index: Index

    @property
    def indices(self) -> tuple[Index, ...]:
        return (self.index,)


@dataclass(frozen=True, eq=False)
class Inside(Expression):
    """Whether all the bounds hold."""

    bounds: tuple[Bound, ...]

    @property
    def indices(self) -> tuple[Index, ...]:
        return tuple(bound.index for bound in self.bounds)


@dataclass(frozen=True, eq=False)
class Apply(Expression):
    primitive: Primitive  # an elementwise one
    operands: tuple[Expression, ...]

    @property
    def parts(self) -> tuple[Expression, ...]:
        return self.operands


@dataclass(frozen=True, eq=False)
class LoopVariable:
    """A variable of a `Fold`. `update` may read any of the fold's variables."""

    variable: Given
    initial: Literal
    update: Expression


@dataclass(frozen=True, eq=False)
class Fold(Expression):
    """The last value of the first carried variable, after nested loops."""

    loops: tuple[Counter, ...]
    carried: tuple[LoopVariable, ...]

    @property
    def parts(self) -> tuple[Expression, ...]:
        return tuple(each.update for each in self.carried)

    @cached_property
    def counters(self) -> frozenset[Counter]:
        return frozenset().union(*(part.counters for part in self.parts)) - set(self.loops)


def walk(roots: Iterable[Expression]) -> list[Expression]:
    """Each expression once, after its parts."""
    seen: dict[Expression, None] = {}

    def visit(expression: Expression) -> None:
        if expression not in seen:
            for part in expression.parts:
                visit(part)
            seen[expression] = None

    for root in roots:
        visit(root)
    return list(seen)
