"""A Session's plans, made once for each segment and kept in a bounded cache."""

from __future__ import annotations

import sys
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass

from dataflow import dtypes
from dataflow.core.shapes import TensorType
from dataflow.core.tensor import Operation
from dataflow.ir.nodes import Computation, Node
from dataflow.lowering.segment import Segment
from dataflow.lowering.segment_cache import are_too_many
from dataflow.support import switches
from placement.placer.constraints import resolve
from placement.plan import Plan
from workers.planning.planner import Homes, Planner, Sample

# More than the workers keep loaded, since a plan holds no device memory.
CACHED_PLANS = 128


@dataclass(eq=False)
class _Entry:
    computation: Computation
    plan: Plan
    checked_at: int  # the version of the variables' homes that it last suited
    remade_at: int | None = None  # the planner's version, if it has had a second look


class Plans:
    def __init__(
        self, planner: Planner, variables: Homes, *, log_placement: bool, soft: bool
    ) -> None:
        self._planner, self._variables = planner, variables
        self._log_placement, self._soft = log_placement, soft
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._callers: dict[Operation, int] = {}

    def cached(self, key: Hashable) -> Plan | None:
        entry = self._entries.get(key)
        if entry is None:
            return None
        if self._outdated(entry):
            entry = self._entries[key] = self._make(key, entry.computation)
            entry.remade_at = self._planner.version
        self._entries.move_to_end(key)
        return entry.plan

    def of(self, segment: Segment, key: Hashable = None) -> Plan:
        """A segment's plan. One that is a whole run is kept under its request's `key`."""
        key = key or segment
        if plan := self.cached(key):
            return plan
        self._entries[key] = self._make(key, segment.computation)
        while are_too_many([x.computation for x in self._entries.values()], CACHED_PLANS):
            self._entries.popitem(last=False)
        return self._entries[key].plan

    def device_for(self, call: Operation) -> int:
        """The device whose worker makes a host call: the first that the op's requests allow."""
        if call not in self._callers:
            node = Node(call._primitive, (), TensorType(dtypes.bool, ()), call._origin)
            colocations = resolve(Computation((node,)), self._planner.topology, soft=self._soft)
            self._callers[call] = colocations[call.name].preferred[0]
        return self._callers[call]

    def review(self, sample: Sample) -> None:
        """Learn from a timed step, and change its plan for a clearly faster one."""
        if better := self._planner.review(sample):
            self._log(better)
            for entry in self._entries.values():
                if entry.plan is sample.plan:
                    entry.plan, entry.remade_at = better, self._planner.version

    def _log(self, plan: Plan) -> None:
        if self._log_placement or switches.debugging("plan"):
            print(plan._placement_log(), file=sys.stderr)

    def _outdated(self, entry: _Entry) -> bool:
        """Another plan has since put a variable elsewhere, so the placer gets a second look.

        Only one for each lasting move: plans that are pinned to disagree would otherwise be made
        again at every run.
        """
        if entry.checked_at == self._variables.version or entry.remade_at == self._planner.version:
            return False
        moved = self._variables.would_move(entry.plan._schedule)
        entry.checked_at = self._variables.version
        return moved

    def _make(self, key: Hashable, computation: Computation) -> _Entry:
        plan = self._planner.plan(key, computation)
        self._log(plan)
        return _Entry(computation, plan, self._variables.version)
