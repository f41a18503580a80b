"""How one tensor is spread over the replicas."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate

from dataflow.primitives.base import Primitive


@dataclass(frozen=True)
class Whole:
    """Every replica has all of it."""


@dataclass(frozen=True)
class Single:
    """One device has all of it."""

    device: int


@dataclass(frozen=True)
class Split:
    """Replica `i` has positions `bounds[i]` up to `bounds[i + 1]` along `axis`: perhaps none."""

    axis: int
    bounds: tuple[int, ...]

    @classmethod
    def by_weights(cls, axis: int, length: int, weights: Sequence[float]) -> Split:
        """The nearest split to these proportions. A tie goes to the earlier replica."""
        total = sum(map(Fraction, weights))
        exact = [length * Fraction(weight) / total for weight in weights]
        sizes = [int(share) for share in exact]
        shortest = sorted(range(len(sizes)), key=lambda replica: sizes[replica] - exact[replica])
        for replica in shortest[: length - sum(sizes)]:
            sizes[replica] += 1
        return cls(axis, (0, *accumulate(sizes)))

    def length(self, replica: int) -> int:
        return self.bounds[replica + 1] - self.bounds[replica]

    def carried_to(self, axis: int, length: int) -> Split | None:
        """The split of another axis at the same fractions, if they fall between elements."""
        total = self.bounds[-1]
        if any(bound * length % total for bound in self.bounds):
            return None
        return Split(axis, tuple(bound * length // total for bound in self.bounds))


@dataclass(frozen=True)
class Partial:
    """Some replicas each have a tensor of its shape, and `combine` makes it from those."""

    combine: Primitive


Layout = Whole | Single | Split | Partial
