"""Runs the segments and the host calls of a graph that has control flow.

After a death the run goes on from the segment that it had reached, so no call is made twice. It
starts again only if a value that an earlier segment left on the devices has gone for good.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import wait
from functools import partial
from time import monotonic
from typing import Any, TypeVar

import cloudpickle
import numpy as np

from dataflow.core.tensor import Operation
from dataflow.errors import BadTypeError, DeadlineExceededError, UnavailableError
from dataflow.flow.closures import immutable_closure, names_a_host
from dataflow.lowering.live_values import Resident
from dataflow.lowering.segment import Segment
from dataflow.lowering.segment_cache import Run
from dataflow.primitives.flow import Call
from dataflow.support.progress import charged
from dataflow.support.symbolic.size import bound
from placement.plan import Plan
from workers.driver import recovery
from workers.driver.device_set import DeviceSet
from workers.driver.launch import LocalHandle
from workers.driver.worker_group import WorkerGroup
from workers.support.threads import in_thread

T = TypeVar("T")

# Making a hidden variable takes a call to the workers, so those that earlier runs used are kept,
# up to this many bytes.
_IDLE_BYTES = 64 << 20

# Runs a segment's plan on its feeds.
RunPlan = Callable[[Plan, Segment, Sequence[np.ndarray], tuple[int, ...]], Sequence[np.ndarray]]


class Segments:
    """A Session's `SegmentRunner`."""

    _run_plan: RunPlan

    def __init__(self, device_set: DeviceSet) -> None:
        self._device_set, self._runner = device_set, device_set.runner
        # Each hidden variable, with the number of the run that wrote it last. The oldest is first.
        self._hidden: dict[Resident, int] = {}
        self._runs = 0
        # The hidden variables that this run's segments have written so far.
        self._written: set[str] = set()
        self._shipped: set[tuple[int, int, str]] = set()
        # What each function that names no host referred to at its first call.
        self._closures: dict[Operation, tuple[object, ...] | None] = {}
        # When the run began, put later by all that the timeout does not count.
        self._began = self._planning = 0.0

    def complete(self, run: Run, run_plan: RunPlan) -> list[np.ndarray]:
        self._drop_idle()
        self._runs += 1
        self._written.clear()
        self._run_plan, self._began = run_plan, monotonic()
        self._planning = self._device_set.plans.seconds
        try:
            return run.complete(self)
        finally:
            # It holds the feeds.
            del self._run_plan

    def execute(self, segment: Segment, feeds: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        fetches = self._attempt(partial(self._execute, segment, feeds), lambda fetches: fetches)
        self._written.update(held.name for held in segment.held)
        return fetches

    def call(self, op: Operation, operands: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        call = op._primitive
        assert isinstance(call, Call)
        if not call.in_driver and (names_a_host(op._origin) or not self._shares_state(op, call)):
            return self._attempt(partial(self._call_there, op, operands))
        self._check(f"{op._origin} was still to run")
        function = partial(call.function, *operands)
        with charged("python"):
            return function() if call.in_driver else self._call_here(op, function)

    def _attempt(
        self, action: Callable[[], T], committed: Callable[[list[np.ndarray]], T] | None = None
    ) -> T:
        worker_group, began = self._runner.worker_group, monotonic()
        lapsed = self._runner.variables.lapsed

        def resumed() -> tuple[T] | None:
            nonlocal worker_group, began
            if worker_group is not self._runner.worker_group:
                # The timeout does not count a recovery.
                self._began += monotonic() - began
                worker_group, began = self._runner.worker_group, monotonic()
                self._planning = self._device_set.plans.seconds
            if not lapsed.isdisjoint(self._written):
                return None
            lapsed.clear()
            return (action(),)

        def finished(fetches: list[np.ndarray]) -> tuple[T]:
            assert committed
            self._began += monotonic() - began
            self._planning = self._device_set.plans.seconds
            return (committed(fetches),)

        try:
            found = recovery.attempt(self._device_set, resumed, committed and finished)
        except UnavailableError as error:
            raise recovery.GivenUp(error) from None
        if found is None:
            raise recovery.Restart("Its workers keep dying.")
        return found[0]

    def _execute(self, segment: Segment, feeds: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        self._check("a loop was still going")
        if not segment.lowered.nodes:
            types = bound(segment.lowered.fetch_types, segment.sizes)
            return [np.empty(x.shape, x.dtype.dtype) for x in types]
        for held in segment.held:
            if self._hidden.get(held) != self._runs:
                self._hidden.pop(held, None)
                self._hidden[held] = self._runs
        loader, journal = self._runner.loader, self._device_set.journal
        loading = loader.seconds + journal.seconds
        plan = self._device_set.plans.of(segment, segment.computation, segment.sizes)
        fetches = self._run_plan(plan, segment, feeds, segment.sizes)
        self._began += loader.seconds + journal.seconds - loading
        return fetches

    @charged("python")
    def _call_there(self, op: Operation, operands: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        self._check(f"{op._origin} was still to run")
        worker_group, device = self._runner.worker_group, self._device_set.plans.device_for(op)
        key = worker_group.session, device, op.name
        shipped = None if key in self._shipped else _serialised(op, worker_group, device)
        results: list[np.ndarray] = worker_group.call_in_run(
            device,
            "call_function",
            (op.name, shipped, operands),
            f"The call of {op._origin}",
            spent=monotonic() - self._began,
        )
        self._shipped.add(key)
        return results

    def _shares_state(self, op: Operation, call: Call) -> bool:
        """Whether a worker's copy of the function could miss a change, or hide one."""
        now = immutable_closure(call.wrapped)
        first = self._closures.setdefault(op, now)
        return now is None or first is None or [*map(id, now)] != [*map(id, first)]

    def _call_here(self, op: Operation, call: Callable[[], T]) -> T:
        """Under a timeout it gets a thread, which the run can abandon."""
        if (timeout := self._runner.worker_group.timeout) is None:
            return call()
        outcome = in_thread(call)
        while not outcome.done():
            wait([outcome], self._began + timeout - monotonic())
            self._check(f"{op._origin} was still running")
        return outcome.result()

    def _check(self, state: str) -> None:
        worker_group, planning = self._runner.worker_group, self._device_set.plans.seconds
        self._began, self._planning = self._began + planning - self._planning, planning
        if worker_group.fault:
            raise UnavailableError(worker_group.fault)
        if worker_group.timeout is not None and monotonic() - self._began > worker_group.timeout:
            raise DeadlineExceededError(
                f"The run had not ended after the timeout of {worker_group.timeout:g} s: {state}."
            )

    def _drop_idle(self) -> None:
        idle = [held for held, run in self._hidden.items() if run != self._runs]
        excess = sum(held.type.nbytes for held in idle) - _IDLE_BYTES
        dropped: list[Resident] = []
        while excess > 0:
            dropped.append(idle[len(dropped)])
            excess -= dropped[-1].type.nbytes
        if dropped:
            self._runner.variables.drop([held.name for held in dropped])
            for held in dropped:
                del self._hidden[held]


def _serialised(op: Operation, worker_group: WorkerGroup, device: int) -> Any:
    assert isinstance(op._primitive, Call)
    if isinstance(worker_group.handles[device], LocalHandle):
        return op._primitive.function
    try:
        return cloudpickle.dumps(op._primitive.function)
    except Exception as error:
        raise BadTypeError(
            f"The function of {op._origin} cannot be sent to a worker: {error}. It may not refer "
            "to a tensor, a Session, an open file or a lock."
        ) from None
