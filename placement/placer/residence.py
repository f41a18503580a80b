"""Where variables live between runs, and what it costs a plan to want them elsewhere.

A variable is moved by way of the driver, which takes as long as many steps. The plan with most
work pays that once, so for it the cost is spread over many runs. Any other plan would have its
move undone by the next run, so it is charged in full, and mostly reads the variable where it is.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field

from dataflow.ir.nodes import Computation
from dataflow.ir.repetition import Repetition
from dataflow.primitives.boundary import Read, Write
from dataflow.support.symbolic.size import estimate
from placement.schedule.schedule import Home, Schedule

# Two Ray calls, and the object store's speed.
_MOVE_SECONDS = 3e-3
_MOVE_BYTES_PER_SECOND = 300e6
_RUNS_TO_REPAY = 1000
# A training step is run far more often than an evaluation.
_TRAINING_WEIGHT = 100
_TAKEOVER_RATIO = 2


@dataclass(frozen=True)
class Residence:
    homes: Mapping[str, Home] = field(default_factory=dict)
    # The variables whose homes another plan relies on.
    settled: frozenset[str] = frozenset()

    def move_seconds(self, variable: str, device: int) -> float:
        """What each run is charged for having the variable on that device."""
        home = self.homes.get(variable)
        if home is None or device in home.devices:
            return 0.0
        return self._seconds(variable)

    def charge(self, schedule: Schedule) -> float:
        """The same for all its copies, and for those of another plan that its writes outdate."""
        seconds = 0.0
        for name in (name for name in schedule.homes if name in self.homes):
            wanted, present = set(schedule.homes[name].copies), set(self.homes[name].copies)
            outdates = name in schedule.written and name in self.settled
            moved = wanted ^ present if outdates else wanted - present
            seconds += len({copy.device for copy in moved}) * self._seconds(name)
        return seconds

    def spread_of(self, variables: Collection[str]) -> tuple[tuple[int, int] | None, float]:
        """Of those that another plan relies on: how the largest lies, and the charge otherwise.

        The first is on how many devices, and in how many pieces.
        """
        names = [name for name in variables if name in self.settled and name in self.homes]
        if not names:
            return None, 0.0
        home = self.homes[max(names, key=lambda name: (self.homes[name].type.nbytes, name))]
        # A device's several regions count as one piece.
        copies = home.copies
        pieces = len({frozenset(x for d, x in copies if d == device) for device in home.devices})
        return (len(set(home.devices)), pieces), sum(map(self._seconds, names))

    def is_alike_for(self, repetition: Repetition) -> bool:
        """Whether each layer's variables live where the first layer's do."""
        homes = (map(self.homes.get, names) for names in repetition.variables.values())
        return not self.homes or all(len({x and x.devices for x in each}) == 1 for each in homes)

    def _seconds(self, variable: str) -> float:
        seconds = _MOVE_SECONDS + self.homes[variable].type.nbytes / _MOVE_BYTES_PER_SECOND
        return seconds if variable in self.settled else seconds / _RUNS_TO_REPAY

    def bytes_of_others(self, used: Collection[str], devices: int) -> list[int]:
        held = [0] * devices
        for name, home in self.homes.items():
            for device in () if name in used else set(home.devices):
                held[device] += home.bytes_on(device)
        return held


@dataclass(frozen=True)
class Claims:
    """Which plan decides each variable's home. A claim only ever passes to a far costlier plan."""

    holders: Mapping[str, tuple[float, Hashable]] = field(default_factory=dict)

    def entered(self, plan: Hashable, computation: Computation) -> Claims:
        """The claims once a plan has taken those that it outweighs."""
        nodes = computation.nodes
        read, written = variables_of(computation, Read), variables_of(computation, Write)
        repetition = computation.repetition
        work = sum(
            estimate(x.primitive.flops(x.type, *x.operand_types) + x.type.size)
            * (repetition.layers - 1 if repetition and repetition.end_of(x) else 1)
            for x in nodes
        )
        holders = dict(self.holders)
        for name in read | written:
            weight = work * (_TRAINING_WEIGHT if name in read and name in written else 1)
            if name not in holders or weight > _TAKEOVER_RATIO * holders[name][0]:
                holders[name] = weight, plan
        return Claims(holders)

    def kept_from(self, plan: Hashable) -> frozenset[str]:
        return frozenset(name for name, (_, holder) in self.holders.items() if holder != plan)

    def passed_on(self, before: Claims) -> bool:
        return any(self.holders[name] is not claim for name, claim in before.holders.items())


def variables_of(computation: Computation, *kinds: type[Read | Write]) -> set[str]:
    """Those that it reads or writes, or only one of those, in all its layers."""
    primitives = (node.primitive for node in computation.nodes)
    names = {each.variable for each in primitives if isinstance(each, kinds or (Read, Write))}
    return computation.repetition.with_all_layers(names) if computation.repetition else names
