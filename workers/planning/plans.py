"""The plans for a set of devices, made once for each computation and kept in a bounded cache."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from dataflow import dtypes
from dataflow.core.shapes import TensorType
from dataflow.core.tensor import Operation
from dataflow.ir.nodes import Computation, Node
from dataflow.lowering.segment_cache import are_too_many
from placement.placer.constraints import resolve
from placement.plan import Plan
from placement.topology import Topology
from workers.planning.planner import Planner, Sample

# More than the workers keep loaded, since a plan holds no device memory.
CACHED_PLANS = 128


@dataclass(eq=False)
class _Entry:
    computation: Computation
    plan: Plan
    checked_at: int  # the version of the variables' homes that it last suited
    remade_at: int | None = None  # the planner's version, if it has had a second look


class Plans:
    def __init__(self, planner: Planner, on_plan: Callable[[Plan], None]) -> None:
        self._planner, self._variables, self._on_plan = planner, planner.variables, on_plan
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._callers: dict[Operation, int] = {}

    @property
    def topology(self) -> Topology:
        return self._planner.topology

    def cached(self, key: Hashable) -> Plan | None:
        entry = self._entries.get(key)
        if entry is None:
            return None
        if self._outdated(entry):
            entry = self._entries[key] = self._make(key, entry.computation)
            entry.remade_at = self._planner.version
        self._entries.move_to_end(key)
        return entry.plan

    def of(self, key: Hashable, computation: Computation) -> Plan:
        """The plan that is cached under `key`, which must always stand for this computation."""
        if plan := self.cached(key):
            return plan
        self._entries[key] = self._make(key, computation)
        while are_too_many([x.computation for x in self._entries.values()], CACHED_PLANS):
            self._entries.popitem(last=False)
        return self._entries[key].plan

    def device_for(self, call: Operation) -> int:
        """The device whose worker makes a host call: the first that the op's requests allow."""
        if call not in self._callers:
            node = Node(call._primitive, (), TensorType(dtypes.bool, ()), call._origin)
            soft = self._planner.options.allow_soft_placement
            colocations = resolve(Computation((node,)), self._planner.topology, soft=soft)
            self._callers[call] = colocations[call.name].preferred[0]
        return self._callers[call]

    def review(self, sample: Sample) -> None:
        """Learn from a timed step, and change its plan for a clearly faster one."""
        if better := self._planner.review(sample):
            self._on_plan(better)
            for entry in self._entries.values():
                if entry.plan is sample.plan:
                    entry.plan, entry.remade_at = better, self._planner.version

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
        self._on_plan(plan)
        return _Entry(computation, plan, self._variables.version)
