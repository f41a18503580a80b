"""Data, sharded, tensor and pipeline parallelism together.

                 stage 0          stage 1
        group 0   0  1             4  5         a group is one replica of the whole pipeline
        group 1   2  3             6  7         each stage of it splits products among its lanes

A stage's devices are consecutive, so its lanes and then its groups share a host where they can.
What crosses between stages is only activations.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from dataflow.ir.nodes import Computation
from placement.explain.shardings import folded_reasons, sharding_reasons
from placement.placer.constraints import Colocation
from placement.placer.residence import Residence, variables_of
from placement.schedule.schedule import Copy, Home
from placement.sharding.folding.fold import folded
from placement.sharding.folding.symmetry import Symmetry
from placement.sharding.layouts import Split
from placement.sharding.mesh import Mesh, across_groups, across_lanes, stored_by_groups
from placement.strategies.base import Distributed, Rewrite
from placement.strategies.batch import batch_feeds, confined_ops
from placement.strategies.pipelined import in_pipeline_order
from placement.strategies.stages import balanced
from placement.topology import Device, Topology


@dataclass(frozen=True)
class Layout:
    groups: int = 1  # that share the batch
    stages: int = 1
    lanes: int = 1  # that split each large product
    microbatches: int = 1
    shards: bool = False  # whether the groups divide the variables, or each has them all

    def device(self, group: int, stage: int, lane: int) -> int:
        return (stage * self.groups + group) * self.lanes + lane

    def devices_of(self, group: int) -> list[int]:
        return [self.device(group, x, y) for x in range(self.stages) for y in range(self.lanes)]

    def __str__(self) -> str:
        parts = [f"{self.stages} stages"] * (self.stages > 1)
        if self.groups > 1:
            parts.append(f"{'sharded' if self.shards else 'mirrored'} {self.groups} ways")
        parts += [f"tensors split {self.lanes} ways"] * (self.lanes > 1)
        pieces = f" in {self.microbatches} micro-batches" * (self.microbatches > 1)
        return " + ".join(parts) + pieces


class Combined(Rewrite):
    """No op may be confined to some of the devices. Unlike devices must shard, and not mirror."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self._residence = layout, Residence()

    def _beside(self, residence: Residence) -> Self:
        knowing = copy.copy(self)
        knowing._residence = residence
        return knowing

    def _treats_layers_alike(self, topology: Topology) -> bool:
        return self._layout.stages == 1

    def _distribute(
        self, computation: Computation, topology: Topology, colocations: Mapping[str, Colocation]
    ) -> Distributed:
        layout = self._layout
        assert not confined_ops(colocations, len(topology.devices))
        groups = [layout.devices_of(group) for group in range(layout.groups)]
        order = [device for group in groups for device in group]
        mesh = Mesh(topology.among(order), layout.stages * layout.lanes)
        settled = self._residence.settled & set(variables_of(computation))
        homes = {x: _renumbered(self._residence.homes[x], order) for x in settled}
        by_lanes = self._by_lanes(computation, topology, settled)
        in_lanes, reasons = self._staged(computation, by_lanes, topology, colocations)
        lengths = {x: computation.feed_types[x].shape[0] for x in batch_feeds(computation, {})}
        weights = [1.0] * layout.groups
        symmetry, shards = Symmetry(topology, groups), layout.shards
        first = folded(in_lanes, symmetry, lengths, layout.microbatches, homes, shards=shards)
        if first:
            placed, folding = first
        else:
            weights = [self._speed(topology, group) for group in range(layout.groups)]
            feeds = {x: Split.by_weights(0, rows, weights) for x, rows in lengths.items()}
            if layout.microbatches > 1:
                feeds = {x: y.in_microbatches(layout.microbatches) for x, y in feeds.items()}
            stored = stored_by_groups(in_lanes, mesh, homes) if shards else {}
            placed, folding = across_groups(in_lanes, mesh, feeds, {}, stored), None
        notes: tuple[str, ...] = ()
        if layout.stages > 1:
            stage_of = [lane // layout.lanes for _ in groups for lane in range(mesh.lanes)]
            placed, notes = in_pipeline_order(placed, stage_of)
        if folding:
            cuts = folded_reasons(computation, by_lanes, placed, layout.groups)
        else:
            placed = placed.on_devices(lambda node: order[node.device or 0])
            cuts = sharding_reasons(computation, by_lanes, placed, topology)
        reasons |= {op: f"{reasons.get(op, '')} {text}".lstrip() for op, text in cuts.items()}
        split = Split.by_weights(0, next(iter(lengths.values()), 0), weights)
        rows = [split.length(order.index(x) // mesh.lanes) for x in range(len(order))]
        return Distributed(placed, tuple(rows) if lengths else (), reasons, notes, folding=folding)

    def _by_lanes(
        self, computation: Computation, topology: Topology, settled: frozenset[str]
    ) -> Computation:
        if self._layout.lanes == 1:
            return computation
        homes = {name: self._residence.homes[name] for name in settled}
        return (
            across_lanes(computation, Mesh(topology, self._layout.lanes), {}, homes) or computation
        )

    def _staged(
        self,
        computation: Computation,
        by_lanes: Computation,
        topology: Topology,
        colocations: Mapping[str, Colocation],
    ) -> tuple[Computation, dict[str, str]]:
        """One group's run, each node's device being its place in the group."""
        layout = self._layout
        if layout.stages == 1:
            return by_lanes, {}
        width = layout.groups * layout.lanes
        firsts = topology.among(range(0, len(topology.devices), width))
        pooled = (self._pooled(topology, stage) for stage in range(layout.stages))
        homes = {
            name: Home(home.type, tuple({device // width for device in home.devices}))
            for name, home in self._residence.homes.items()
        }
        stages = balanced(
            computation,
            replace(firsts, devices=tuple(pooled)),
            colocations,
            layout.microbatches,
            replace(self._residence, homes=homes),
            width=width,
            copies=1 if layout.shards else layout.groups,
        )
        placed = by_lanes.on_devices(
            lambda node: stages.device_of[node.origin.name] * layout.lanes + (node.device or 0)
        )
        return placed, stages.reasons()

    def _pooled(self, topology: Topology, stage: int) -> Device:
        """A stage's devices as one. Groups share rows by speed, and lanes wait for each other."""
        layout = self._layout
        width = layout.groups * layout.lanes
        devices = topology.devices[stage * width : (stage + 1) * width]
        slowest = min(devices, key=lambda device: device.rates.flops)
        memories = [device.memory for device in devices]
        memory = sum(memories) if layout.shards else min(memories) * width
        return replace(slowest, rates=slowest.rates.times(width), memory=memory)

    def _speed(self, topology: Topology, group: int) -> float:
        """Each stage's slowest device sets its pace, and the stages were cut for that."""
        layout, devices = self._layout, topology.devices
        speeds = []
        for stage in range(layout.stages):
            own = (layout.device(group, stage, lane) for lane in range(layout.lanes))
            pace = self._pooled(topology, stage).rates.flops
            speeds.append(min(devices[device].rates.flops for device in own) / pace)
        return min(speeds)


def _renumbered(home: Home, order: list[int]) -> Home:
    return Home.of(home.type, (Copy(order.index(x), region) for x, region in home.copies))
