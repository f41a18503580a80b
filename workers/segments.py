"""Carries out the segments of a Session's runs on its workers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent import futures
from time import monotonic
from typing import Any

import cloudpickle
import numpy as np

from dataflow.carried import Held
from dataflow.errors import BadTypeError, DeadlineExceededError, UnavailableError
from dataflow.passes.segment import Segment
from dataflow.primitives.flow import Call
from dataflow.tensor import Operation
from placement.plan import Plan
from workers.crew import Crew
from workers.launch import LocalHandle
from workers.plans import Plans
from workers.runner import Runner
from workers.watch import TICK_SECONDS, WorkerDied

# Making a hidden variable takes a call to the workers, so those that earlier runs used are kept,
# up to this many bytes.
_IDLE_BYTES = 64 << 20

# Runs a segment's plan on its feeds.
RunPlan = Callable[[Plan, Segment, Sequence[np.ndarray]], Sequence[np.ndarray]]


class Segments:
    """A Session's `Executor`. `begin` starts each run."""

    def __init__(self, runner: Runner, timeout: float | None) -> None:
        self._runner, self._timeout = runner, timeout
        # Each hidden variable, with the number of the run that wrote it last. The oldest is first.
        self._hidden: dict[Held, int] = {}
        self._runs = 0
        self._shipped: set[tuple[int, int, str]] = set()
        # The workers' last run was not the end of the user's, so its fetches are not the results.
        self.is_midway = False

    def begin(self, plans: Plans, run_plan: RunPlan) -> None:
        self._plans, self._run_plan = plans, run_plan
        self._began = monotonic()
        self._drop_idle()
        self._runs += 1

    def execute(self, segment: Segment, feeds: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        self._check("a loop was still going")
        if not segment.lowered.nodes:
            return [np.empty(x.shape, x.dtype.dtype) for x in segment.lowered.fetch_types]
        for held in segment.held:
            if self._hidden.get(held) != self._runs:
                self._hidden.pop(held, None)
                self._hidden[held] = self._runs
        self.is_midway = segment.end is not None
        return self._run_plan(self._plans.of(segment), segment, feeds)

    def call(self, op: Operation, operands: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        self._check(f"{op._origin} was still to run")
        if isinstance(op._primitive, Call) and op._primitive.in_driver:
            return op._primitive.function(*operands)
        crew, device = self._runner.crew, self._plans.device_for(op)
        key = crew.session, device, op.name
        shipped = None if key in self._shipped else _shipped(op, crew, device)
        answer = crew.handles[device].call(
            crew.session, "call_function", op.name, shipped, operands
        )
        while not futures.wait([answer], min(self._timeout or TICK_SECONDS, TICK_SECONDS)).done:
            crew.look()
            self._check(f"{op._origin} was still running")
        if isinstance(error := answer.exception(), WorkerDied):
            raise crew.died(device) from error
        results: list[np.ndarray] = answer.result()
        self._shipped.add(key)
        return results

    def _check(self, state: str) -> None:
        if self._runner.crew.fault:
            raise UnavailableError(self._runner.crew.fault)
        if self._timeout is not None and monotonic() - self._began > self._timeout:
            raise DeadlineExceededError(
                f"The run had not ended after the timeout of {self._timeout:g} s: {state}."
            )

    def _drop_idle(self) -> None:
        idle = [held for held, run in self._hidden.items() if run != self._runs]
        excess = sum(held.type.nbytes for held in idle) - _IDLE_BYTES
        dropped: list[Held] = []
        while excess > 0:
            dropped.append(idle[len(dropped)])
            excess -= dropped[-1].type.nbytes
        if dropped:
            self._runner.variables.drop([held.name for held in dropped])
            for held in dropped:
                del self._hidden[held]


def _shipped(op: Operation, crew: Crew, device: int) -> Any:
    assert isinstance(op._primitive, Call)
    if isinstance(crew.handles[device], LocalHandle):
        return op._primitive.function
    try:
        return cloudpickle.dumps(op._primitive.function)
    except Exception as error:
        raise BadTypeError(
            f"The function of {op._origin} cannot be sent to a worker: {error}. It may not refer "
            "to a tensor, a Session, an open file or a lock."
        ) from None
