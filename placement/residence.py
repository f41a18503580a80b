"""Where variables live between runs, and what it costs a plan to want them elsewhere.

A variable is moved by way of the driver, which takes as long as many steps. The plan with most at
stake pays that once, so for it the cost is spread over many runs. Any other plan would have its
move undone at the next turn, so it is charged in full, and mostly reads the variable where it is.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from dataflow.ir import Computation
from dataflow.primitives.boundary import Read, Write

if TYPE_CHECKING:
    from placement.plan import Home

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

    def move_seconds(self, variable: str, devices: int) -> tuple[float, ...] | None:
        """What each run is charged for having the variable on each device."""
        if (home := self.homes.get(variable)) is None:
            return None
        seconds = _MOVE_SECONDS + home.type.nbytes / _MOVE_BYTES_PER_SECOND
        seconds /= 1 if variable in self.settled else _RUNS_TO_REPAY
        return tuple(0.0 if device in home.devices else seconds for device in range(devices))

    def bytes_of_others(self, used: Collection[str], devices: int) -> list[int]:
        held = [0] * devices
        for name, home in self.homes.items():
            for device in () if name in used else home.devices:
                held[device] += home.type.nbytes
        return held


class Claims:
    """Which plan decides each variable's home. A claim only ever passes to a far weightier plan."""

    def __init__(self) -> None:
        self._claims: dict[str, tuple[float, Hashable]] = {}
        # Changes whenever a claim passes from one plan to another.
        self.version = 0

    def enter(self, plan: Hashable, computation: Computation) -> frozenset[str]:
        """Give a plan the claims that it outweighs. Returns its variables that others keep."""
        nodes = computation.nodes
        read = {node.primitive.variable for node in nodes if isinstance(node.primitive, Read)}
        written = {node.primitive.variable for node in nodes if isinstance(node.primitive, Write)}
        work = sum(x.primitive.flops(x.type, *x.operand_types) + x.type.size for x in nodes)
        settled = set()
        for name in read | written:
            stake = work * (_TRAINING_WEIGHT if name in read and name in written else 1)
            if name not in self._claims:
                self._claims[name] = stake, plan
            elif stake > _TAKEOVER_RATIO * self._claims[name][0]:
                self._claims[name] = stake, plan
                self.version += 1
            elif self._claims[name][1] != plan:
                settled.add(name)
        return frozenset(settled)


def variables_of(computation: Computation) -> set[str]:
    primitives = (node.primitive for node in computation.nodes)
    return {each.variable for each in primitives if isinstance(each, Read | Write)}
