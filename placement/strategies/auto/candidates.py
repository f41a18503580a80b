"""Every way to spread a run that AutoStrategy knows, with its estimate. The simplest come first."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product

from dataflow.ir.nodes import Computation
from placement.placer.constraints import Colocation, resolve
from placement.sharding.folding.fold import are_like, is_worth_folding
from placement.strategies.auto.estimates import Estimate, Estimator
from placement.strategies.auto.summary import Summary
from placement.strategies.base import Distributed, Rewrite
from placement.strategies.combined import Combined, Layout
from placement.strategies.mirrored import MirroredStrategy
from placement.strategies.oversized import LargeTensorsSplit
from placement.strategies.pipelined import PipelineStrategy
from placement.strategies.sharded import ShardedStrategy
from placement.topology import Topology

_MICROBATCHES = (1, 2, 4, 8, 16, 32, 64)
_MOST_LANES = 16
# The placer's search takes about as long as planning this many times the nodes, on two devices.
_SEARCHING = 3
# A run that does not fit is scheduled about this often, with ever more recomputation.
_REFITTING = 6


@dataclass(frozen=True, eq=False)
class Candidate:
    name: str
    rewrite: Rewrite | None  # None leaves the run to the placer
    estimate: Estimate
    # Those that differ only in their micro-batches share this.
    family: str
    effort: float  # about how many nodes planning it takes
    # On how many devices a large variable lies, and in how many pieces. None if that varies.
    spread: tuple[int, int] | None = (1, 1)


def candidates(summary: Summary, topology: Topology, *, is_free: bool) -> Iterator[Candidate]:
    """It `is_free` if every op may run on every device."""
    estimator, count = Estimator(summary, topology), len(topology.devices)
    alone = [estimator.one_device(device) for device in topology.devices]
    best = min(
        range(count),
        key=lambda x: (alone[x].loads.state > 1, alone[x].seconds, -topology.devices[x].memory),
    )
    yield Candidate("one device", _OneDevice(best), alone[best], "one device", summary.nodes)
    if count > 1:
        effort: float = summary.nodes * _SEARCHING * count
        yield Candidate("placement", None, estimator.placement(), "placement", effort)
    for name, devices in _subsets(topology).items() if is_free and summary.rows else ():
        layout = Layout(len(devices))
        if guess := Estimator(summary, topology.among(devices)).layout(layout):
            effort = _effort(summary, layout, shards_optimizer=False, folds=False)
            yield Candidate(name, _MirroredOn(devices), guess, name, effort, _spread(layout))
    for layout, shards_optimizer in _layouts(summary, topology, is_free):
        family = _named(layout, shards_optimizer)
        for microbatches in _microbatches(summary, layout):
            each = replace(layout, microbatches=microbatches)
            if estimate := estimator.layout(each, shards_optimizer=shards_optimizer):
                nodes = summary.nodes * each.lanes * microbatches
                folds = (
                    is_free
                    and not (shards_optimizer or summary.is_rough)
                    and is_worth_folding(nodes, each.groups)
                    and are_like(topology)
                    and summary.rows > 0
                )
                yield Candidate(
                    family + f" in {microbatches} micro-batches" * (microbatches > 1),
                    _rewrite(each, shards_optimizer, folds),
                    estimate,
                    family,
                    _effort(summary, each, shards_optimizer, folds)
                    * (_REFITTING if estimate.loads.usual > 1 else 1),
                    None if shards_optimizer else _spread(each),
                )


def last_resorts(summary: Summary, topology: Topology) -> Iterator[Candidate]:
    """For the tensors that estimates do not see: any but weights and the batch's products."""
    count = len(topology.devices)
    guess = Estimator(summary, topology).placement()
    rewrites = {
        "large weights and constants split": ShardedStrategy(tensor_parallel=count),
        "every large tensor split": LargeTensorsSplit(),
    }
    for name, rewrite in rewrites.items() if count > 1 else ():
        yield Candidate(name, rewrite, guess, name, summary.nodes * count, None)


def _subsets(topology: Topology) -> dict[str, list[int]]:
    """The fastest host's devices, and the fastest kind's, where those are some but not all."""
    devices, found = topology.devices, dict[str, list[int]]()
    for labels in ([f"task {x.name.task or 0}" for x in devices], [f"{x.kind}s" for x in devices]):
        groups = {x: [at for at, label in enumerate(labels) if label == x] for x in labels}
        best = max(groups, key=lambda x: sum(devices[at].rates.flops for at in groups[x]))
        if 1 < len(groups[best]) < len(devices) and groups[best] not in found.values():
            found[f"mirrored on {best} alone"] = groups[best]
    return found


def _layouts(summary: Summary, topology: Topology, is_free: bool) -> Iterator[tuple[Layout, bool]]:
    """Each with whether it shards the optimiser alone."""
    count = len(topology.devices)
    yield Layout(count), False
    if count == 1:
        return
    if summary.writes:
        yield Layout(count), True
    yield Layout(stages=count), False
    yield Layout(count, shards=True), False
    divisors = [x for x in range(1, count + 1) if count % x == 0]
    for stages, lanes in product(divisors, divisors):
        groups, rest = divmod(count, stages * lanes)
        if rest or lanes > _MOST_LANES or count in (stages, groups) or summary.is_rough:
            continue
        if stages > summary.products.count or (groups > 1 and summary.rows < groups):
            continue
        # Unlike devices round differently, so replicas on them would drift apart.
        if is_free and groups > 1 and topology.are_alike:
            yield Layout(groups, stages, lanes), False
        if is_free or stages == 1:
            yield Layout(groups, stages, lanes, shards=True), False


def _microbatches(summary: Summary, layout: Layout) -> list[int]:
    most = min(max(-(-summary.rows // layout.groups), 1), _MICROBATCHES[-1])
    counts = [*(x for x in _MICROBATCHES if x < most), most]
    # On one device, a single micro-batch is the candidate "one device".
    return counts[1:] if layout == Layout() else counts


def _named(layout: Layout, shards_optimizer: bool) -> str:
    if shards_optimizer:
        return "mirrored with a sharded optimiser"
    if layout.stages == layout.lanes == 1:
        return "one device" if layout.groups == 1 else "sharded" if layout.shards else "mirrored"
    return "pipelined" if layout.groups == layout.lanes == 1 else str(layout)


def _rewrite(layout: Layout, shards_optimizer: bool, folds: bool) -> Rewrite:
    count = layout.microbatches
    if layout.stages == 1 and layout.shards:
        return ShardedStrategy(tensor_parallel=layout.lanes, microbatches=count)
    if layout.stages == layout.lanes == 1 and not folds:
        return MirroredStrategy(shares="auto", microbatches=count, shard_optimizer=shards_optimizer)
    if layout.groups == layout.lanes == 1:
        return PipelineStrategy(microbatches=count)
    return Combined(layout)


def _spread(layout: Layout) -> tuple[int, int]:
    return layout.groups * layout.lanes, layout.lanes * (layout.groups if layout.shards else 1)


def _effort(summary: Summary, layout: Layout, shards_optimizer: bool, folds: bool) -> float:
    groups, pieces = layout.groups, layout.microbatches
    if folds and summary.rows % groups:
        pieces = min(pieces, summary.rows // groups) + 1
    each = layout.lanes * pieces
    exchanges = summary.weights.count * (3 * each if layout.shards else 2 * layout.lanes)
    peers = groups - 1 if layout.shards or shards_optimizer else min(groups - 1, 4)
    one_group = summary.nodes * each + 2 * exchanges * (min(peers, 16) if folds else peers)
    return one_group * (1 if folds else groups)


class _MirroredOn(Rewrite):
    """Mirrored on some of the devices, which leaves out a slow link or a slow kind."""

    def __init__(self, devices: list[int]) -> None:
        self._devices, self._mirrored = devices, MirroredStrategy(shares="auto")

    def _treats_layers_alike(self, topology: Topology) -> bool:
        return self._mirrored._treats_layers_alike(topology.among(self._devices))

    def _distribute(
        self, computation: Computation, topology: Topology, colocations: Mapping[str, Colocation]
    ) -> Distributed:
        among = topology.among(self._devices)
        inner = self._mirrored._distribute(
            computation, among, resolve(computation, among, soft=True)
        )
        rows = dict(zip(self._devices, inner.rows, strict=True))
        return replace(
            inner,
            computation=inner.computation.on_devices(lambda x: self._devices[x.device or 0]),
            rows=tuple(rows.get(device, 0) for device in range(len(topology.devices))),
        )


class _OneDevice(Rewrite):
    """Everything on one device, but for what may not run there."""

    def __init__(self, device: int) -> None:
        self._device = device

    def _treats_layers_alike(self, topology: Topology) -> bool:
        return True

    def _distribute(
        self, computation: Computation, topology: Topology, colocations: Mapping[str, Colocation]
    ) -> Distributed:
        chosen = {
            op: self._device if self._device in each.preferred else each.preferred[0]
            for op, each in colocations.items()
        }
        reasons = dict.fromkeys(chosen, "Spreading the run is not predicted to make it faster.")
        placed = computation.on_devices(lambda node: chosen[node.origin.name])
        return Distributed(placed, reasons=reasons)
