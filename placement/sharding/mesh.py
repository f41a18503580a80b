"""Sharding on a mesh of devices, one axis after the other.

                 lane 0   lane 1
        group 0    0        1        along a row:    the pieces of each large product
        group 1    2        3        down a column:  the batch, and each lane's variables

`across_lanes` shards a run for one group, and gives each node a lane as its device.
`across_groups` shards that in turn, and each node keeps its lane. Both are the one `shard`, so a
value has a layout for each axis, and pieces may be uneven along both. Any other way to give nodes
lanes, such as a pipeline's stages, can take the place of the first step.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from dataflow.ir.nodes import Computation
from dataflow.primitives.boundary import Read, Write
from placement.schedule.schedule import Home
from placement.sharding.layouts import Split
from placement.sharding.moments import with_merged_moments
from placement.sharding.oversized.choice import oversized_shardings
from placement.sharding.propagation import Owner, Propagation, Stored
from placement.sharding.shard import Replicas, shard
from placement.sharding.storage import Holders, divided
from placement.sharding.tensor_parallel import tensor_splits
from placement.topology import Topology


@dataclass(frozen=True)
class Mesh:
    """Each run of `lanes` consecutive devices is a group."""

    topology: Topology
    lanes: int = 1
    # What variables are divided by: a number for each device, if not its memory.
    room: Sequence[float] = ()

    @cached_property
    def groups(self) -> list[range]:
        starts = range(0, len(self.topology.devices), self.lanes)
        return [range(start, start + self.lanes) for start in starts]

    def lane(self, number: int) -> range:
        return range(number, len(self.topology.devices), self.lanes)

    @property
    def memories(self) -> list[float]:
        """Of each lane."""
        return [sum(map(self.room_on, self.lane(number))) for number in range(self.lanes)]

    def room_on(self, device: int) -> float:
        return self.room[device] if self.room else self.topology.devices[device].memory


def across_lanes(
    computation: Computation, mesh: Mesh, confined: Mapping[str, int], homes: Mapping[str, Home]
) -> Computation | None:
    """The run of one group, with a lane for each node's device. None if no product can be split."""
    largest = min(min(x.memory / 2, x.largest_allocation) for x in mesh.topology.devices)
    if not (splits := tensor_splits(computation, mesh.memories, confined, largest)):
        return None
    within = {op: device % mesh.lanes for op, device in confined.items()}
    shardings = Propagation(computation, {}, within, splits)
    return _in_lanes(computation, mesh, within, homes, shardings)


def by_large_tensors(
    computation: Computation, mesh: Mesh, confined: Mapping[str, int], homes: Mapping[str, Home]
) -> Computation:
    """The same for a mesh of one group, with every large tensor split, and not just products."""
    computation, fixed = oversized_shardings(computation, mesh.memories, confined)
    shardings = Propagation(computation, {}, confined, fixed=fixed)
    return _in_lanes(computation, mesh, confined, homes, shardings)


def _in_lanes(
    computation: Computation,
    mesh: Mesh,
    confined: Mapping[str, int],
    homes: Mapping[str, Home],
    shardings: Propagation,
) -> Computation:
    splits = shardings.given
    stored: dict[Stored, Owner] = {}
    for node in computation.nodes:
        if isinstance(node.primitive, Read | Write) and node in splits:
            stored.setdefault(node.primitive.variable, splits[node])
    holders = Holders(mesh.memories, {d: d % mesh.lanes for d in range(len(mesh.topology.devices))})
    alike = mesh.topology.are_alike
    stored |= divided(computation, computation.nodes, holders, homes, replicates=alike, but=stored)
    replicas = Replicas(mesh.topology.among(mesh.groups[0]), {}, confined, stored, gathers=True)
    return shard(computation, replicas, shardings)


def across_groups(
    computation: Computation,
    mesh: Mesh,
    feeds: Mapping[int, Split],
    confined: Mapping[str, int],
    stored: Mapping[Stored, Owner],
) -> Computation:
    """For a run whose nodes have lanes as their devices, or none. `feeds` are split by group."""
    among = {op: device // mesh.lanes for op, device in confined.items()}
    shardings = Propagation(computation, feeds, among)
    if (merged := with_merged_moments(computation, shardings)) is not computation:
        shardings = Propagation(merged, feeds, among)
    shardings.look_up_in_place(stored)
    topology = mesh.topology.among(mesh.lane(0))
    replicas = Replicas(topology, feeds, among, stored, gathers=True, lanes=mesh.lanes)
    return shard(merged, replicas, shardings)


def stored_by_groups(
    computation: Computation, mesh: Mesh, homes: Mapping[str, Home]
) -> dict[Stored, Owner]:
    """How the groups divide each lane's variables, or pieces of them."""
    stored: dict[Stored, Owner] = {}
    for number in range(mesh.lanes if len(mesh.groups) > 1 else 0):
        lane = mesh.lane(number)
        holders = Holders([*map(mesh.room_on, lane)], {d: at for at, d in enumerate(lane)})
        nodes = [node for node in computation.nodes if (node.device or 0) == number]
        alike = mesh.topology.are_alike
        stored |= divided(computation, nodes, holders, homes, replicates=alike, but=stored)
    return stored
