"""What the strategies that give each device a share of the batch have in common."""

from __future__ import annotations

import copy
import math
import numbers
from abc import ABC
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import NamedTuple, Self, cast

from dataflow.errors import BadValueError
from dataflow.ir.nodes import Computation
from dataflow.support.symbolic.size import estimate
from placement.sharding.communication import Reduction
from placement.strategies.base import Rewrite, whole_number
from placement.strategies.batch import is_training
from placement.topology import Topology


class DataParallel(Rewrite, ABC):
    def __init__(self, shares: str | Sequence[float], microbatches: int) -> None:
        self._shares = _checked(shares)
        self._adapts = self._shares == "auto"
        self._microbatches = whole_number("microbatches", microbatches, least=1)

    def _among(self, kept: Sequence[int]) -> Self:
        if isinstance(self._shares, str) or max(kept) >= len(self._shares):
            return self
        weights = [self._shares[device] for device in kept]
        left = copy.copy(self)
        left._shares = weights if any(weights) else "even"
        return left

    def _require(self, count: int) -> None:
        if not isinstance(self._shares, str) and len(self._shares) != count:
            raise BadValueError(
                f"`shares` has {len(self._shares)} weights, but there are {count} devices."
            )

    def _needs_rates(self, topology: Topology) -> bool:
        return self._adapts or not topology.are_alike

    def _no_batch(self, computation: Computation, replicas: int) -> str | None:
        """The warning, if one is due, for a run in which no batch was found."""
        if not is_training(computation) or (replicas == 1 and self._microbatches == 1):
            return None
        return (
            f"{type(self).__name__} found no batch to split, so every device does all the work. "
            "Feed it through placeholders that are not pinned, with None as their first size."
        )

    def _notes(
        self, topology: Topology, shares: Sequence[int], placed: Computation
    ) -> tuple[object, ...]:
        notes: list[object] = []
        if self._adapts and len(set(map(estimate, shares))) > 1:
            notes.append(_SharesNote(tuple(shares), topology.basis))
        sums = (x.primitive for x in placed.nodes if isinstance(x.primitive, Reduction))
        if schemes := dict.fromkeys(str(x.scheme) for x in sums if x.scheme):
            notes.append(f"Sums over the batch are reduced by {', or by '.join(schemes)}.")
        return tuple(notes)


class _SharesNote(NamedTuple):
    """It is put into words only once its rows are ints."""

    rows: tuple[int, ...]
    basis: str

    def __str__(self) -> str:
        rows = ", ".join(map(str, self.rows))
        return f"The devices take {rows} rows, by their {self.basis} speeds and their memory."


def _checked(shares: object) -> str | list[float]:
    if isinstance(shares, str) and shares in ("even", "auto"):
        return shares
    is_ordered = isinstance(shares, Iterable) and not isinstance(shares, Mapping | Set | bytes)
    weights = list(cast(Iterable[object], shares)) if is_ordered else []
    numeric = [float(weight) for weight in weights if isinstance(weight, numbers.Real)]
    if (
        len(numeric) < len(weights)
        or not any(numeric)
        or not all(0 <= w < math.inf for w in numeric)
    ):
        raise BadValueError(
            '`shares` is "even", "auto", or a list of weights, none negative and not all zero; '
            f"got {shares!r}."
        )
    return numeric
