"""What the pipeline needs from a strategy."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral

import numpy as np

from dataflow.errors import BadTypeError, BadValueError
from dataflow.ir.nodes import Computation
from placement.placer.constraints import Colocation
from placement.placer.residence import Residence
from placement.schedule.schedule import Overlap, Schedule
from placement.sharding.folding.fold import Folding
from placement.topology import Topology


@dataclass(frozen=True)
class Distributed:
    computation: Computation  # with every node on a device, in the order to run them
    rows: tuple[int, ...] = ()  # each device's rows of the batch, if one was split
    # Why an op is where it is, by its name, where the strategy has more to say than the usual.
    reasons: Mapping[str, str] = field(default_factory=dict)
    # Their `str` is a sentence about the plan as a whole, for `explain` and the dashboard.
    notes: tuple[object, ...] = ()
    overlap: Overlap | None = None
    # For a user who asked for this strategy by name.
    warning: str | None = None
    # If the computation is only that of the first of some like groups, whose devices are lanes.
    folding: Folding | None = None


class Strategy:
    """The base of the strategies in `df.distribute`."""

    # Whether its plans follow the devices' speeds, so that a slow-down is worth planning again.
    _adapts = False

    def _among(self, kept: Sequence[int]) -> Strategy:
        """The same strategy, when only these of its devices are left."""
        return self

    def _needs_rates(self, topology: Topology) -> bool:
        """Whether the devices' speeds can much change its plans."""
        return True

    def _require(self, count: int) -> None:
        """Raises BadValueError if it cannot work on this many devices."""


class Rewrite(Strategy, ABC):
    """A strategy that is one way to give every node a device."""

    def _beside(self, residence: Residence) -> Rewrite:
        """The same strategy, knowing where the Session's variables live now."""
        return self

    def _treats_layers_alike(self, topology: Topology) -> bool:
        """Whether it does to each of the equal layers what it does to any other."""
        return False

    def _after(self, closest: Schedule, topology: Topology) -> Rewrite | None:
        """What to try next, if anything, given the schedule that came closest to fitting."""
        return None

    @abstractmethod
    def _distribute(
        self, computation: Computation, topology: Topology, colocations: Mapping[str, Colocation]
    ) -> Distributed: ...


def whole_number(name: str, value: object, *, least: int) -> int:
    """A strategy's argument, checked."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise BadTypeError(f"`{name}` is a whole number; got {value!r}.")
    if int(value) < least:
        raise BadValueError(f"`{name}` is at least {least}; got {value}.")
    return int(value)


def true_or_false(name: str, value: object) -> bool:
    """A strategy's argument, checked."""
    if not isinstance(value, bool | np.bool_):
        raise BadTypeError(f"`{name}` is True or False; got {value!r}.")
    return bool(value)
