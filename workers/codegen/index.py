"""Integer arithmetic on loop counters, kept as sums so that strides can be read off.

Division rounds down. It is left to the device only where the counters' ranges cannot settle it.
Sizes and steps may be symbolic. What cannot be shown for every size is then left to the device.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from dataflow.support.symbolic.arithmetic import common_factor, divides, surely_equal, surely_less
from dataflow.support.symbolic.size import estimate, varies
from workers.codegen.source import size as sized


@dataclass(frozen=True, eq=False)
class Counter:
    """An integer from 0 to `size - 1`."""

    size: int

    @property
    def index(self) -> Index:
        return Index(((self, 1),)) if self.size > 1 else Index()


@dataclass(frozen=True)
class Division:
    dividend: Index  # never negative, so C's operators are right
    operator: str  # "/" or "%"
    divisor: int

    @property
    def size(self) -> int:
        return self.divisor if self.operator == "%" else self.dividend.high // self.divisor + 1


Term = tuple[Counter | Division, int]


@dataclass(frozen=True)
class Index:
    terms: tuple[Term, ...] = ()
    constant: int = 0

    def __add__(self, other: Index | int) -> Index:
        if not isinstance(other, Index):
            return Index(self.terms, self.constant + other)
        return _sum((*self.terms, *other.terms), self.constant + other.constant)

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __mul__(self, factor: int) -> Index:
        return _sum(((atom, step * factor) for atom, step in self.terms), self.constant * factor)

    def __divmod__(self, divisor: int) -> tuple[Index, Index]:
        whole, rest = self._split(divisor)
        shift = rest.low // divisor
        whole, rest = whole + shift, rest - shift * divisor
        if surely_less(rest.high, divisor):
            return whole, rest
        # In (32*i + j) / 64 with j below 32, only i needs dividing.
        factors = dict.fromkeys(common_factor(abs(step), divisor) for _, step in rest.terms)
        for factor in sorted((x for x in factors if x != 1), key=estimate, reverse=True):
            coarse, fine = rest._split(factor)
            if surely_less(-1, fine.low) and surely_less(fine.high, factor):
                quotient, remainder = divmod(coarse, divisor // factor)
                return whole + quotient, remainder * factor + fine
        quotient, remainder = (Index(((Division(rest, sign, divisor), 1),)) for sign in "/%")
        return whole + quotient, remainder

    def _split(self, divisor: int) -> tuple[Index, Index]:
        """(a, b) such that this is a*divisor + b."""
        whole = tuple(
            (atom, step // divisor) for atom, step in self.terms if divides(divisor, step)
        )
        rest = tuple(term for term in self.terms if not divides(divisor, term[1]))
        return Index(whole, self.constant // divisor), Index(rest, self.constant % divisor)

    @property
    def low(self) -> int:
        return self.constant + sum(min(step, 0) * (atom.size - 1) for atom, step in self.terms)

    @property
    def high(self) -> int:
        return self.constant + sum(max(step, 0) * (atom.size - 1) for atom, step in self.terms)

    @cached_property
    def counters(self) -> tuple[Counter, ...]:
        atoms = (atom for each in self.sums() for atom, _ in each.terms)
        return tuple(dict.fromkeys(atom for atom in atoms if isinstance(atom, Counter)))

    def sums(self) -> Iterator[Index]:
        """Itself and every dividend within it."""
        yield self
        for atom, _ in self.terms:
            if isinstance(atom, Division):
                yield from atom.dividend.sums()

    def substituted(self, values: Mapping[Counter, Index]) -> Index:
        if values.keys().isdisjoint(self.counters):
            return self
        total = Index((), self.constant)
        for atom, step in self.terms:
            if isinstance(atom, Division):
                both = divmod(atom.dividend.substituted(values), atom.divisor)
                total += both[atom.operator == "%"] * step
            else:
                total += values.get(atom, Index(((atom, 1),))) * step
        return total

    def step(self, counter: Counter) -> int:
        return next((step for atom, step in self.terms if atom is counter), 0)

    def stride(self, counter: Counter) -> int | None:
        """How far it moves when the counter does by one, or None if that varies."""
        divided = any(each.step(counter) for each in list(self.sums())[1:])
        return None if divided else self.step(counter)

    def c(self, names: Mapping[Counter, str]) -> str:
        """The C expression. A counter whose name is empty counts as zero."""
        parts = []
        for atom, step in self.terms:
            if isinstance(atom, Division):
                dividend = atom.dividend.c(names)
                is_whole = surely_equal(atom.dividend.constant, 0) and [
                    surely_equal(n, 1) for _, n in atom.dividend.terms
                ] == [True]
                dividend = dividend if is_whole or dividend.isidentifier() else f"({dividend})"
                text = f"({dividend} {atom.operator} {sized(atom.divisor, 'divisor')})"
            elif not (text := names[atom]):
                continue
            stride = sized(abs(step), text if isinstance(atom, Counter) else "stride")
            parts.append((step, text if surely_equal(abs(step), 1) else f"{text} * {stride}"))
        if varies(self.constant):
            parts.append((1, sized(self.constant, "offset")))
        elif self.constant:
            parts.append((self.constant, sized(abs(self.constant), "offset")))
        text = "".join(f" {'-' if step < 0 else '+'} {part}" for step, part in parts)
        return text.removeprefix(" + ").strip() or "0"


def _sum(terms: Iterable[Term], constant: int) -> Index:
    steps: dict[Counter | Division, int] = {}
    for atom, step in terms:
        steps[atom] = steps.get(atom, 0) + step
    for atom, step in steps.items():
        if step and isinstance(atom, Division) and atom.operator == "%":
            quotient = Division(atom.dividend, "/", atom.divisor)
            if steps.get(quotient) == step * atom.divisor:
                others = (term for term in steps.items() if term[0] not in (atom, quotient))
                return Index(tuple(others), constant) + atom.dividend * step
    kept = (term for term in steps.items() if term[1])
    return Index(tuple(sorted(kept, key=lambda term: -abs(estimate(term[1])))), constant)


def ravel(coordinates: Sequence[Index], shape: Sequence[int]) -> Index:
    """The row-major offset of an element. An axis of size one is broadcast."""
    offset = Index()
    for coordinate, size in zip(coordinates, shape, strict=True):
        if size > 1:
            offset = offset * size + coordinate
    return offset


def unravel(offset: Index, shape: Sequence[int]) -> list[Index]:
    """The coordinates of an element. The outermost size plays no part."""
    coordinates = [Index()] * len(shape)
    long_axes = [axis for axis, size in enumerate(shape) if size > 1]
    for axis in reversed(long_axes[1:]):
        offset, coordinates[axis] = divmod(offset, shape[axis])
    if long_axes:
        coordinates[long_axes[0]] = offset
    return coordinates


@dataclass(frozen=True)
class Bound:
    """The condition `index < limit`, or with `below` false, `index >= limit`."""

    index: Index
    below: bool
    limit: int

    @property
    def never_holds(self) -> bool:
        if self.below:
            return surely_less(self.limit - 1, self.index.low)
        return surely_less(self.index.high, self.limit)

    def c(self, names: Mapping[Counter, str]) -> str:
        return f"{self.index.c(names)} {'<' if self.below else '>='} {sized(self.limit, 'limit')}"


def within(index: Index, start: int, stop: int) -> tuple[Bound, ...]:
    """What must be tested to know that start <= index < stop."""
    lower = () if surely_less(start - 1, index.low) else (Bound(index, False, start),)
    return lower + (() if surely_less(index.high, stop) else (Bound(index, True, stop),))
