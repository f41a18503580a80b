"""Nests a program's bound steps in its loops and arms, so that the worker runs them by itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from dataflow.ir.control import arm_of
from placement.schedule.program import End, Repeat, Select, Step, When

Action: TypeAlias = Callable[[], object]


# However little they do, no more iterations than this pass between two pauses.
_MOST_UNPAUSED = 256


class Decider:
    """Holds what a program's control steps have read, in the host's memory, by their numbers."""

    def __init__(self, drain: Action, pause: Action) -> None:
        """`pause` lets other Sessions use the device, and gives up if the run has been stopped."""
        self._drain, self._pause = drain, pause
        self._limits: dict[int, np.ndarray] = {}
        self._arms: dict[int, int] = {}
        # An iteration of each loop, and all since the last pause, as parts of the work between two.
        self.costs: dict[int, float] = {}
        self._spent = 0.0

    def add_loop(self, step: Repeat, limit: np.ndarray) -> None:
        self._limits[step.number], self.costs[step.number] = limit, 1 / _MOST_UNPAUSED

    def select(self, step: Select, selector: np.ndarray) -> None:
        self._arms[step.number] = arm_of(selector, step.count)

    def nested(self, steps: Sequence[Step], bound: Sequence[Sequence[Action]]) -> list[Action]:
        """`bound` has each step's actions. Those of `Repeat` and `When` come before the block."""
        blocks: list[list[Action]] = [[]]
        for step, actions in zip(steps, bound, strict=True):
            blocks[-1] += actions
            if isinstance(step, Repeat | When):
                body: list[Action] = []
                if isinstance(step, Repeat):
                    blocks[-1].append(partial(self._repeat, step, body))
                else:
                    blocks[-1].append(partial(self._when, step, body))
                blocks.append(body)
            elif isinstance(step, End):
                blocks.pop()
        return blocks[0]

    def _when(self, step: When, body: Sequence[Action]) -> None:
        if self._arms[step.block.number] == step.block.arm:
            for action in body:
                action()

    def _repeat(self, step: Repeat, body: Sequence[Action]) -> None:
        number, arms, cost = step.number, self._arms, self.costs[step.number]
        arms[number] = 1
        for _ in range(self._limits[number].item()):
            for action in body:
                action()
            if not arms[number]:
                return
            self._spent += cost
            if self._spent >= 1:
                self._spent = 0.0
                self._drain()
                self._pause()
