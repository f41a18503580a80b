"""Runs a Graph's Requests on a Client: each is lowered to one computation, or to segments."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np

from dataflow.core.graph import Graph
from dataflow.errors import ResourceExhaustedError
from dataflow.lowering.request import Request
from dataflow.lowering.segment import BoundaryPolicy, Segment
from dataflow.lowering.segment_cache import Run, SegmentCache
from dataflow.support import switches
from placement.plan import Plan
from placement.strategies.base import Strategy
from placement.strategies.mirrored import MirroredStrategy
from placement.topology import Topology
from workers.driver import recovery
from workers.driver.client import Client
from workers.driver.initialiser import Initialiser
from workers.driver.segments import Segments
from workers.planning.outline import outline
from workers.transport.feed_ring import ForeseenFeeds

# A stack may take this part of a device for rows that perhaps no run fills.
_SPARE_PART = 256
# The feeds' shapes, over all the requests whose sizes are remembered.
_KEPT_SHAPES = 1 << 13


class Dispatcher:
    def __init__(
        self, graph: Graph, strategy: Strategy | None, client: Client, initialiser: Initialiser
    ) -> None:
        self._graph, self._client, self._initialiser = graph, client, initialiser
        self._device_set, self._runner = client.device_set, client.runner
        policy = _policy(strategy, self._device_set.memories)
        self.segment_cache = SegmentCache(graph, policy, self._prepare)
        # For the latest requests that are one segment with symbolic sizes, it and their values.
        self._bindings: dict[Hashable, tuple[Segment, tuple[int, ...]]] = {}
        self._segments = Segments(self._device_set)
        # The plan that ends the latest run, once it is reached, and the Runner's count before it.
        self._last: tuple[Plan, int] | None = None

    def begin(self) -> None:
        self._last = None

    def run(self, request: Request) -> Any:
        step, committed = partial(self._step, request), partial(self._finish, request)
        return recovery.attempt(self._device_set, step, committed, bool(request.initializes))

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
        self._device_set.want_predictions()
        found = self._plan_or_run(request)
        parts: Sequence[tuple[Segment | None, Plan]]
        if not isinstance(found, Run):
            plan = self._device_set.plans.described(*found)
            parts = [(None, plan)]
        else:
            plan, parts = outline(found, self._device_set.plans)
        if recorder := self._client.recorder:
            for segment, part in parts:
                recorder.add_plan(part, partial(_label, request, segment))
        return plan

    def _step(self, request: Request) -> Any:
        self._runner.settle()
        if request.initializes:
            self._initialiser.run(request, self._runner.variables)
            return request.pack(())
        found = self._plan_or_run(request)
        if not isinstance(found, Run):
            plan, sizes = found
            arrays = self._run_plan(request, plan, None, _feeds_of(request, plan._topology), sizes)
            return self._finish(request, arrays, bool(plan._schedule.written))
        # The timeout's clock is about to start.
        self._runner.connect()
        arrays = self._segments.complete(found, partial(self._run_plan, request))
        return self._finish(request, arrays, found.segment.writes)

    def _plan_or_run(self, request: Request) -> tuple[Plan, tuple[int, ...]] | Run:
        """The one plan that is all of the run, with its sizes, or else the Run."""
        plans, key = self._device_set.plans, request.key
        if plan := plans.cached(key):
            return plan, ()
        if binding := self._bindings.get(key):
            if plan := plans.again(*binding):
                return plan, binding[1]
            del self._bindings[key]
        run = request.start(self.segment_cache)
        segment, sizes = run.segment, run.sizes
        if not segment.is_plain:
            return run
        if sizes:
            if len(self._bindings) * len(request.feeds) >= _KEPT_SHAPES:
                self._bindings.clear()
            self._bindings[key] = segment, sizes
        try:
            return plans.of(segment if sizes else key, segment.computation, sizes), sizes
        except ResourceExhaustedError:
            if not run.gives_up_blocks():
                raise
        return run

    def _prepare(self, segment: Segment, sizes: Sequence[int]) -> bool:
        if not segment.lowered.nodes and segment.lowered.is_segment:
            return False
        return self._device_set.plans.is_steady(segment, segment.computation, sizes)

    def _run_plan(
        self,
        request: Request,
        plan: Plan,
        segment: Segment | None,
        feeds: Sequence[np.ndarray],
        sizes: tuple[int, ...],
    ) -> list[np.ndarray]:
        self._initialiser.before_writing(plan._schedule.written, self._runner.variables)
        if segment is None or segment.end is None:
            self._last = plan, self._runner.runs
        label = request.label if segment is None else partial(_label, request, segment)
        return self._client.execute(plan, feeds, label, sizes)

    def _finish(self, request: Request, arrays: Sequence[np.ndarray], updates: bool = True) -> Any:
        result = request.pack(arrays)
        if recorder := self._client.recorder:
            if request.summaries:
                # Messages that are joined read as one that has all their values.
                joined = b"".join(request.summaries.values())
                recorder.add_summary(joined, request.global_step(arrays), updates)
            recorder.count_run(updates)
        return result


def _label(request: Request, segment: Segment | None) -> str:
    if segment is None or not segment.lowered.is_segment:
        return request.label()
    return f"{request.label()}, {segment.place}".encode(errors="replace").decode()


def _policy(strategy: Strategy | None, memories: Sequence[int]) -> BoundaryPolicy:
    # Other strategies would take a hidden variable for a part of the model.
    holds = strategy is None or isinstance(strategy, MirroredStrategy)
    return BoundaryPolicy(
        holds and switches.enabled("held_values"),
        splits=bool(strategy) and len(memories) > 1,
        on_workers=switches.enabled("worker_control"),
        spare_bytes=min(BoundaryPolicy.spare_bytes, min(memories) // _SPARE_PART),
        shortens=True,
    )


def _feeds_of(request: Request, topology: Topology) -> Sequence[np.ndarray]:
    if not (request.forecasts and switches.enabled("feeds_ahead")):
        return request.feeds

    def forecast() -> dict[int, np.ndarray]:
        found = {tensor: x for each in request.forecasts for tensor, x in each().items()}
        return {at: found[tensor] for at, tensor in enumerate(request.fed) if tensor in found}

    gpus = [at for at, device in enumerate(topology.devices) if not device.uses_host_memory]
    return ForeseenFeeds(request.feeds, forecast, gpus) if gpus else request.feeds
