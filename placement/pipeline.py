"""Every stage from a graph to its Plan, in order.

Before devices are known (`Segment.computation`):
    dataflow.lowering.flatten.flatten       prune, and tie each read to its write
    dataflow.passes.simplify.simplify       on the lowered nodes: decompose, and remove work
`make_plan`:
    placement.targets.specialise.legalise   pooled gradients; autocast; halves add in float32
    placement.placer.constraints.resolve    the devices that each op may use
    placement.placer.place.Placer.place     a device for each node, unless a strategy shards
For each candidate placement, until its buffers fit, `build_schedule` and before it:
    placement.sharding.expansion.with_collectives_expanded   messages, and their order
    placement.targets.specialise.specialise           algorithms and float64, by device
    placement.schedule.blocks.with_local_control      loops and branches on each device
    placement.schedule.partition.with_local_sources   feeds and constants on each device
    placement.schedule.relays.relayed                 two devices sum in one buffer
    placement.targets.specialise.fuse_for_targets     kernels
    placement.schedule.partition.partition            a program for each device, and edges
    placement.targets.scratch.scratch_bytes           each kernel's working memory
    placement.schedule.buffers.assign_buffers         buffers, shared by liveness
    placement.schedule.slots.with_slots_reused        edges take turns in a slot
    placement.schedule.division.with_updates_divided  replicas on one host each do a part
Last:
    placement.schedule.verify.verify        each receive has its send, and nothing deadlocks

What does not fit is tried with a lean schedule, then with activations recomputed, and then with its
largest ops in slices. With no strategy it is then sharded, and under ShardedStrategy its groups
grow. Last, each large tensor is split. A computation that has only two of its equal layers gets the
others' kernels just before partitioning, from `placement.schedule.extension.with_all_layers`.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import cast

from dataflow.core.origin import Precision
from dataflow.errors import ResourceExhaustedError
from dataflow.ir.nodes import Computation
from dataflow.ir.repetition import Extension, IrregularError, extended
from dataflow.support.gc_pause import collector_paused
from dataflow.support.symbolic.example import estimating
from placement.explain.reasons import Decisions
from placement.placer.capacity import Refusal, closest, is_hopeless
from placement.placer.constraints import Colocation, resolve
from placement.placer.place import Placer, fitted
from placement.placer.residence import Residence, variables_of
from placement.placer.slices import in_slices
from placement.plan import Plan
from placement.schedule.schedule import Home
from placement.schedule.verify import verify
from placement.sharding.folding.unfold import unfolded
from placement.strategies.auto.search import AutoStrategy, fastest
from placement.strategies.base import Distributed, Rewrite, Strategy
from placement.strategies.oversized import LargeTensorsSplit
from placement.strategies.sharded import ShardedStrategy
from placement.targets.specialise import legalise
from placement.topology import Topology

_NO_SPLIT = "No way that its ops allow to split its tensors between the devices would need less."


@dataclass(frozen=True)
class Options:
    strategy: Strategy | None = None
    allow_soft_placement: bool = False
    deterministic: bool = False
    precision: Precision = "float32"
    # Where the Session's variables live now, and those of them that another plan relies on.
    homes: Mapping[str, Home] = field(default_factory=dict)
    settled: frozenset[str] = frozenset()
    # An earlier plan for the same fetches, for the search to start from.
    like: Plan | None = None
    # For AutoStrategy's choices that have run, by name: their real times over their predicted ones.
    overruns: Mapping[str, float] = field(default_factory=dict)


@collector_paused()
@estimating(False)
def make_plan(computation: Computation, topology: Topology, options: Options) -> Plan:
    try:
        plan = _fitting(_Run(computation, topology, options))
    except Refusal as refusal:
        raise ResourceExhaustedError(*refusal.args) from None
    warn_about(plan)
    return plan


def warn_about(plan: Plan) -> None:
    if plan._decided.warning:
        warnings.warn(plan._decided.warning, stacklevel=1)


@dataclass(frozen=True)
class _Run:
    """A computation, and what every way to plan it needs."""

    given: Computation
    topology: Topology
    options: Options

    @cached_property
    def computation(self) -> Computation:
        return legalise(self.given, self.options.precision)

    @cached_property
    def whole(self) -> _Run:
        """The same, with every one of its equal layers."""
        return replace(self, given=extended(self.given)[0]) if self.given.repetition else self

    @cached_property
    def _colocations(self) -> Mapping[str, Colocation]:
        return resolve(self.computation, self.topology, soft=self.options.allow_soft_placement)

    @estimating(False)
    def planned(self, rewrite: Rewrite | None) -> Plan:
        try:
            return self._once(rewrite)
        except Refusal as refusal:
            if not (again := rewrite and rewrite._after(refusal.schedule, self.topology)):
                raise
        return self.planned(again)

    def _once(self, rewrite: Rewrite | None) -> Plan:
        """From two equal layers, if they can stand for all."""
        arguments = self.computation, self.topology, self.options, self._colocations, rewrite
        if not self.given.repetition:
            return _planned(*arguments)
        if rewrite is None or rewrite._treats_layers_alike(self.topology):
            with suppress(IrregularError):
                return _planned(*arguments)
        return self.whole.planned(rewrite)


def _fitting(run: _Run) -> Plan:
    options = run.options
    if len(run.topology.devices) == 1 or not isinstance(options.strategy, ShardedStrategy | None):
        return _sliced_if_need_be(run)
    ways: list[Callable[[_Run], Plan]] = [_sliced_if_need_be]
    if isinstance(options.strategy, ShardedStrategy):
        wider = options.strategy._wider(len(run.topology.devices))
        ways += [partial(_split_as, strategy=strategy) for strategy in wider]
    else:
        # Another plan's pieces stay where they are.
        settled = (options.homes.get(x) for x in variables_of(run.given) & options.settled)
        ways.insert(0 if any(home and home.regions for home in settled) else 1, _sharded)
    refusals = {}
    for way in (*ways, _by_large_tensors):
        try:
            return way(run)
        except Refusal as refusal:
            refusals[way] = refusal
        # Each try at a large model takes long, and a second says what splitting would need.
        if len(refusals) > 1 and is_hopeless(refusals[way].schedule, run.topology):
            break
    whole, split = refusals[_sliced_if_need_be], closest(refusals.values())
    if split.overflow >= whole.overflow:
        raise ResourceExhaustedError(f"{whole}\n{_NO_SPLIT}")
    raise ResourceExhaustedError(f"{whole}\n{split.if_split}")


def _sharded(run: _Run) -> Plan:
    """For a Session with no strategy: the faster of splitting the products and the batch."""
    plans, refusals = [], []
    for lanes in (len(run.topology.devices), 1):
        try:
            plans.append(_split_as(run, ShardedStrategy(tensor_parallel=lanes)))
        except Refusal as refusal:
            refusals.append(refusal)
    if not plans:
        raise closest(refusals)
    residence = Residence(run.options.homes, run.options.settled)
    with estimating():
        return min(plans, key=lambda x: x.predicted_seconds + residence.charge(x._schedule))


def _split_as(run: _Run, strategy: ShardedStrategy) -> Plan:
    plan = replace(run, options=replace(run.options, strategy=strategy)).planned(strategy)
    return _noting(plan, f"so they are split as by {strategy}")


def _by_large_tensors(run: _Run) -> Plan:
    rewrite = LargeTensorsSplit()
    options = replace(run.options, strategy=run.options.strategy or ShardedStrategy())
    plan = replace(run, options=options).planned(rewrite)
    return _noting(plan, "so each large one is split along an axis that its ops allow")


def _noting(plan: Plan, consequence: str) -> Plan:
    remarks = f"Whole tensors do not fit on the devices, {consequence}.", *plan._decided.remarks
    return replace(plan, _decided=replace(plan._decided, remarks=remarks, warning=None))


def _sliced_if_need_be(run: _Run) -> Plan:
    try:
        return _best(run)
    except ResourceExhaustedError:
        if (smaller := in_slices(run.whole.computation)) is None:
            raise
    return _best(replace(run, given=smaller))


def _best(run: _Run) -> Plan:
    options = run.options
    if isinstance(options.strategy, AutoStrategy):
        residence = Residence(options.homes, options.settled)
        arguments = run.computation, run.topology, run._colocations, residence
        return fastest(*arguments, run.planned, options.overruns)
    return run.planned(cast(Rewrite | None, options.strategy))


def _planned(
    computation: Computation,
    topology: Topology,
    options: Options,
    colocations: Mapping[str, Colocation],
    rewrite: Rewrite | None,
) -> Plan:
    residence = Residence(options.homes, options.settled)
    if rewrite:
        distributed = rewrite._beside(residence)._distribute(computation, topology, colocations)
        folding = distributed.folding
        placed = fitted(distributed.computation, folding.symmetry.folded if folding else topology)
    else:
        like = options.like._placed if options.like else None
        placer = Placer(topology, residence, options.deterministic, like)
        placed = placer.place(computation, colocations)
        distributed = Distributed(placed.computation)
    if repetition := computation.repetition:
        # Whoever asks why an op is where it is will have these extended.
        Extension(computation.nodes, repetition)
        Extension(placed.computation.nodes, placed.computation.repetition or repetition)
    schedule = replace(placed.schedule, overlap=distributed.overlap)
    first_group = None
    groups: Sequence[Sequence[int]] = ()
    if folding := distributed.folding:
        # Every group runs these programs, so what holds for them holds for all.
        verify(replace(schedule, written=frozenset()))
        first_group, groups = (schedule, folding.symmetry.folded), folding.symmetry.groups
        schedule = unfolded(schedule, folding)
    else:
        verify(schedule)
    stayed = frozenset(
        name
        for name, home in schedule.homes.items()
        if name in options.homes and home.devices[0] in options.homes[name].devices
    )
    decisions = Decisions(
        computation,
        placed.computation,
        topology,
        colocations,
        options.allow_soft_placement,
        placed.choice,
        type(options.strategy).__name__ if options.strategy else None,
        stayed,
        placed.recomputed,
        distributed.reasons,
        distributed.notes,
        warning=distributed.warning,
        groups=groups,
    )
    return Plan(topology, schedule, decisions, distributed.rows, _first_group=first_group)
