"""A stage of the model on each device, with micro-batches passing through them.

    stage 0   F0 F1 F2       B0 F3 B1    B2    B3
    stage 1      F0 F1    B0 F2 B1 F3 B2    B3
    stage 2         F0 B0 F1 B1 F2 B2 F3 B3

Once its first gradient can be on the way, a stage takes one forward and one backward pass
alternately. It so holds the activations of no more micro-batches than there are stages from it on.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from dataflow.core.origin import Phase
from dataflow.ir.nodes import Computation, Node
from placement.fusion.kernel import PRODUCTS
from placement.placer.constraints import Colocation
from placement.placer.residence import Residence
from placement.sharding.layouts import Split
from placement.sharding.shard import Replicas, shard
from placement.strategies.base import Distributed, Rewrite, whole_number
from placement.strategies.batch import batch_feeds
from placement.strategies.stages import balanced
from placement.topology import Topology


class PipelineStrategy(Rewrite):
    """Cuts the model into stages of equal cost, one for each device, in the devices' order.

    The batch passes through them in `microbatches` pieces, so that the stages work at once. Each
    variable lives on one device. The result is that of one device, batch statistics included.
    """

    def __init__(self, *, microbatches: int = 4) -> None:
        self._microbatches = whole_number("microbatches", microbatches, least=1)
        self._residence = Residence()

    def __repr__(self) -> str:
        return f"PipelineStrategy(microbatches={self._microbatches})"

    def _beside(self, residence: Residence) -> PipelineStrategy:
        knowing = copy.copy(self)
        knowing._residence = residence
        return knowing

    def _distribute(
        self, computation: Computation, topology: Topology, colocations: Mapping[str, Colocation]
    ) -> Distributed:
        stages = balanced(computation, topology, colocations, self._microbatches, self._residence)
        count = len(stages.seconds)
        feeds = {
            feed: Split.by_weights(0, computation.feed_types[feed].shape[0], [1]).in_microbatches(
                self._microbatches
            )
            for feed in batch_feeds(computation, {})
        }
        pieces = shard(computation, Replicas(Topology(topology.devices[:1]), feeds))
        placed = pieces.on_devices(lambda node: stages.device_of[node.origin.name])
        stage_of = [min(device, count - 1) for device in range(len(topology.devices))]
        placed, notes = in_pipeline_order(placed, stage_of)
        return Distributed(placed, reasons=stages.reasons(), notes=notes if feeds else (_NO_BATCH,))


def in_pipeline_order(
    placed: Computation, stage_of: Sequence[int]
) -> tuple[Computation, tuple[str, ...]]:
    """The same nodes, and any note on what holds them up. `stage_of` goes by the device."""
    planned = _ticks(placed, stage_of)
    tick = _as_needed(placed, planned)
    nodes = tuple(sorted(placed.nodes, key=tick.__getitem__))
    return replace(placed, nodes=nodes), _notes(placed, planned, tick)


_NO_BATCH = "No batch is fed that could be split, so the stages work one after another."


def _ticks(computation: Computation, stage_of: Sequence[int]) -> dict[Node, float]:
    """The tick of each node, if every pass of a stage took one. Shared work has none."""
    backward, stages = set[Node](), max(stage_of) + 1
    ticks: dict[Node, float] = {}
    for node in computation.nodes:
        stage, microbatch = stage_of[node.device or 0], node.microbatch
        if node.origin.phase is not Phase.FORWARD or not backward.isdisjoint(node.inputs):
            backward.add(node)
        if microbatch is None:
            ticks[node] = math.inf
        elif node in backward:
            ticks[node] = 2 * stages - 1 - stage + 2 * microbatch
        else:
            ticks[node] = stage + microbatch * (1 if microbatch < stages - stage else 2)
    return ticks


def _as_needed(computation: Computation, planned: Mapping[Node, float]) -> dict[Node, float]:
    """The same, with each node brought forward to the tick of its first reader."""
    ticks = dict(planned)
    for node in reversed(computation.nodes):
        for operand in node.inputs:
            ticks[operand] = min(ticks[operand], ticks[node])
    return ticks


def _notes(
    computation: Computation, planned: Mapping[Node, float], ticks: Mapping[Node, float]
) -> tuple[str, ...]:
    """Names the first op that makes real work leave its tick."""
    moved_up: set[Node] = set()
    for node in computation.nodes:
        is_early = ticks[node] < planned[node]
        if node.microbatch is None:
            if is_early and not moved_up.isdisjoint(node.inputs):
                return (
                    f"{node.origin} needs every row of the batch, so each micro-batch waits there "
                    "for the others. The result is exact, but the stages overlap less, and keep "
                    "more activations.",
                )
        elif is_early and (
            isinstance(node.primitive, PRODUCTS) or not moved_up.isdisjoint(node.inputs)
        ):
            moved_up.add(node)
    return ()
