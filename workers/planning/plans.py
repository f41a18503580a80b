"""The plans for a set of devices, made once for each computation and kept in a bounded cache."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from time import monotonic

from cachetools import LRUCache

from dataflow import dtypes
from dataflow.core.shapes import TensorType
from dataflow.core.tensor import Operation
from dataflow.errors import BadValueError, UnimplementedError
from dataflow.ir.nodes import Computation, Node
from dataflow.support.symbolic.example import Example, SpecialisationError, estimating
from placement.placer.constraints import resolve
from placement.plan import Plan
from placement.topology import Topology
from workers.planning.planner import SAMPLES_PER_REVIEW, Planner, Sample
from workers.planning.predictions import Predictions
from workers.planning.size_range import SizeRange

# More than the workers keep loaded, since a plan holds no device memory.
CACHED_PLANS = 128
_SAMPLED_SIZES = 64


@dataclass(eq=False)
class _Entry:
    computation: Computation
    plan: Plan
    size_range: SizeRange | None  # if it has symbolic sizes
    checked_at: int  # the version of the variables' homes that it last suited
    remade_at: int | None = None  # the planner's version, if it has had a second look
    # Timed steps that await others of their sizes.
    samples: LRUCache[Sequence[int], list[Sample]] = field(
        default_factory=lambda: LRUCache(_SAMPLED_SIZES)
    )


class Plans:
    def __init__(
        self, planner: Planner, predictions: Predictions, on_plan: Callable[[Plan], None]
    ) -> None:
        self._planner, self._variables, self._on_plan = planner, planner.variables, on_plan
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._callers: dict[Operation, int] = {}
        # For users, who are shown the figures at their own sizes.
        self.described = predictions.described
        # The time spent on planning, which is no part of a run's.
        self.seconds = 0.0

    @property
    def topology(self) -> Topology:
        return self._planner.topology

    def cached(self, key: Hashable) -> Plan | None:
        entry = self._entries.get(key)
        return None if entry is None else self._used(key, entry, ()).plan

    def of(self, key: Hashable, computation: Computation, sizes: Sequence[int] = ()) -> Plan:
        """The plan that is cached under `key`, which must always stand for this computation.

        If that has symbolic sizes, it is one that serves these values of them.
        """
        if sizes:
            return self._shared(key, computation, sizes).plan
        return self.cached(key) or self._add(key, computation, ()).plan

    def source_of(self, plan: Plan) -> tuple[Hashable, Computation]:
        """What `of` takes, to give the like of a plan that was just given."""
        key, entry = next(x for x in reversed(self._entries.items()) if x[1].plan is plan)
        return key[0] if entry.size_range else key, entry.computation  # type: ignore[index]

    def is_steady(self, key: Hashable, computation: Computation, sizes: Sequence[int]) -> bool:
        """Count a run at symbolic sizes, and tell whether they have earned a plan of their own."""
        size_range = self._shared(key, computation, sizes).size_range
        return bool(size_range and size_range.is_steady())

    def again(self, key: Hashable, sizes: Sequence[int]) -> Plan | None:
        """The plan for such a run, which is counted, unless there is something to decide."""
        found, entry = self._find(key, sizes)
        if (
            not (entry and entry.size_range)
            or self._outdated(entry)
            or entry.size_range.is_steady()
        ):
            return None
        self._entries.move_to_end(found)
        return entry.plan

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
        entries = [entry for entry in self._entries.values() if entry.plan is sample.plan]
        better, size_range = None, None
        if not sample.sizes:
            better = self._planner.review(sample)
        elif entries:
            with suppress(SpecialisationError, BadValueError):
                better, size_range = self._reviewed(entries[0], sample)
        if better:
            with Example(sample.sizes), estimating():
                self._on_plan(better)
            for entry in entries:
                entry.plan, entry.size_range = better, size_range
                entry.remade_at = self._planner.version

    def _reviewed(self, entry: _Entry, sample: Sample) -> tuple[Plan | None, SizeRange | None]:
        """Only steps of one size can be compared, so they reach the planner together."""
        samples = entry.samples.setdefault(sample.sizes, [])
        samples.append(sample)
        if len(samples) < SAMPLES_PER_REVIEW:
            return None, None
        assert entry.size_range
        with Example(sample.sizes) as example, estimating():
            # A rival starts from the plan's legalised computation, and so inherits its guards.
            example.conditions.update(dict.fromkeys(entry.size_range.conditions))
            *_, better = map(self._planner.review, entry.samples.pop(sample.sizes))
        return better, self._range(better, example) if better else None

    def _shared(self, key: Hashable, computation: Computation, sizes: Sequence[int]) -> _Entry:
        found, entry = self._find(key, sizes)
        return self._used(found, entry, sizes) if entry else self._add(found, computation, sizes)

    def _find(self, key: Hashable, sizes: Sequence[int]) -> tuple[Hashable, _Entry | None]:
        """Of a computation's plans, the one that serves these sizes, or else the key for it."""
        number = 0
        while entry := self._entries.get((key, number)):
            if entry.size_range and entry.size_range.holds(sizes):
                break
            number += 1
        return (key, number), entry

    def _used(self, key: Hashable, entry: _Entry, sizes: Sequence[int]) -> _Entry:
        if self._outdated(entry):
            entry = self._entries[key] = self._make(key, entry.computation, sizes)
            entry.remade_at = self._planner.version
        self._entries.move_to_end(key)
        return entry

    def _add(self, key: Hashable, computation: Computation, sizes: Sequence[int]) -> _Entry:
        entry = self._entries[key] = self._make(key, computation, sizes)
        while len(self._entries) > CACHED_PLANS:
            self._entries.popitem(last=False)
        return entry

    def _outdated(self, entry: _Entry) -> bool:
        """Another plan has since put a variable elsewhere, so the placer gets a second look.

        Only one for each lasting move: plans that are pinned to disagree would otherwise be made
        again at every run.
        """
        if entry.checked_at == self._variables.version or entry.remade_at == self._planner.version:
            return False
        if self._variables.would_move(entry.plan._schedule):
            return True
        entry.checked_at = self._variables.version
        return False

    def _make(self, key: Hashable, computation: Computation, sizes: Sequence[int]) -> _Entry:
        began = monotonic()
        with Example(sizes) if sizes else nullcontext() as example:
            plan = self._planner.plan(key, computation)
        self.seconds += monotonic() - began
        if sizes and plan._schedule.overlap:
            raise UnimplementedError("Asynchronous steps in progress at once have one size.")
        size_range = self._range(plan, example) if example else None
        with Example(sizes), estimating():
            self._on_plan(plan)
        return _Entry(computation, plan, size_range, self._variables.version)

    def _range(self, plan: Plan, example: Example) -> SizeRange:
        strategy, is_alone = self._planner.options.strategy, len(plan._topology.devices) == 1
        is_searched = not is_alone and (strategy is None or strategy._adapts)
        return SizeRange(plan, example.sizes, example.conditions, is_searched)
