"""Takes a checked Request to its fetches: find its plan or its segments, and have them run."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from dataflow.core.graph import Graph
from dataflow.lowering.request import Request
from dataflow.lowering.segment import Crossing, Segment
from dataflow.lowering.segment_cache import Run, SegmentCache
from dataflow.support import switches
from placement.plan import Plan
from placement.strategies.base import Strategy
from placement.strategies.mirrored import MirroredStrategy
from workers.driver import recovery
from workers.driver.device_set import DeviceSet
from workers.driver.initialiser import Initialiser
from workers.driver.recorder import Recorder
from workers.driver.segments import Segments
from workers.planning.outline import outline


class Dispatcher:
    def __init__(
        self,
        graph: Graph,
        strategy: Strategy | None,
        device_set: DeviceSet,
        initialiser: Initialiser,
        recorder: Recorder | None,
    ) -> None:
        self._device_set, self._initialiser, self._recorder = device_set, initialiser, recorder
        self._graph = graph
        self._runner, self._sampler = device_set.runner, device_set.sampler
        self.segment_cache = SegmentCache(graph, _crossing(strategy, len(device_set.devices)))
        self._segments = Segments(device_set)
        # The run in progress, if the driver has a part in it.
        self._run: Run | None = None
        # The plan that ends the latest run, once it is reached, and the Runner's count before it.
        self._last: tuple[Plan, int] | None = None

    def run(self, request: Request) -> Any:
        self._last = None
        step, committed = partial(self._step, request), partial(self._committed, request)
        try:
            return recovery.attempt(self._device_set, step, committed, bool(request.initializes))
        finally:
            self._run = None

    def settle(self) -> None:
        recovery.attempt(self._device_set, self._runner.settle)

    def has_updated(self) -> bool:
        """Whether the last run, which did not return, is known to have updated users' variables."""
        if self._last is None:
            return False
        plan, before = self._last
        written = (self._graph._variables.get(name) for name in plan._schedule.written)
        is_update = any(variable is not None and not variable._counts_runs for variable in written)
        return is_update and self._runner.last_finished > before

    def plan(self, request: Request) -> Plan:
        plans, found = self._device_set.plans, self._plan_or_run(request)
        parts: Sequence[tuple[Segment | None, Plan]]
        if isinstance(found, Plan):
            plan, parts = found, [(None, found)]
        elif found.segment.end is None:
            plan = plans.of(found.segment)
            parts = [(found.segment, plan)]
        else:
            plan, parts = outline(found, plans)
        if self._recorder:
            for segment, part in parts:
                self._recorder.add_plan(part, request, segment)
        return plan

    def _step(self, request: Request) -> Any:
        self._run = None
        self._runner.settle()
        if request.initializes:
            self._initialiser.run(request, self._runner.variables)
            return request.pack(())
        found = self._plan_or_run(request)
        if isinstance(found, Plan):
            arrays = self._run_plan(request, found, None, request.feeds)
            return self._finish(request, arrays, bool(found._schedule.written))
        self._run = found
        arrays = self._segments.complete(found, partial(self._run_plan, request))
        return self._finish(request, arrays, found.segment.writes)

    def _plan_or_run(self, request: Request) -> Plan | Run:
        """The one plan that is all of the run, or else the Run, at its first segment."""
        plans = self._device_set.plans
        if plan := plans.cached(request.key):
            return plan
        run = request.start(self.segment_cache)
        return plans.of(run.segment, request.key) if run.segment.is_plain else run

    def _run_plan(
        self, request: Request, plan: Plan, segment: Segment | None, feeds: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        self._initialiser.before_writing(plan._schedule.written, self._runner.variables)
        if segment is None or segment.end is None:
            self._last = plan, self._runner.runs
        if self._recorder:
            return self._recorder.run(request, plan, segment, feeds)
        return self._sampler.run(plan, feeds)

    def _finish(self, request: Request, arrays: Sequence[np.ndarray], updates: bool) -> Any:
        if self._recorder:
            return self._recorder.finish(request, arrays, updates)
        return request.pack(arrays)

    def _committed(self, request: Request, fetches: list[np.ndarray]) -> Any:
        """The workers finished a plan, though one of them died."""
        if self._run is None:
            return self._finish(request, fetches, updates=True)
        if self._run.segment.end is not None:
            # What its earlier segments left on the devices has gone.
            return recovery.AGAIN
        return self._finish(request, self._run.results(fetches), updates=True)


def _crossing(strategy: Strategy | None, devices: int) -> Crossing:
    # Other strategies would take a hidden variable for a part of the model.
    holds = strategy is None or isinstance(strategy, MirroredStrategy)
    return Crossing(holds and switches.enabled("held_values"), bool(strategy) and devices > 1)
