"""Joins each device's nodes into kernels.

    nodes -> regions, each with one stored result -> clusters of regions that share one loop

Regions join where one reads another's result at the very position that it writes. That gives
kernels with several outputs, and epilogues. Each cluster has a time, later than that of all it
reads; a join is made only if such a time exists, which rules out cycles without a search.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

from dataflow import switches
from dataflow.ir import Computation, Node
from dataflow.primitives.indexing import Gather
from dataflow.primitives.pooling import Pool, Pooling, PoolWinner
from dataflow.primitives.reduction import ArgReduce, Reduce
from dataflow.primitives.standalone import Standalone
from placement.kernel import CONTRACTIONS, Group
from placement.regions import (
    MOST_OPERANDS,
    Region,
    find_regions,
    is_given,
    runs_on_host,
    storage_of,
)
from placement.topology import Topology

_MOST_OUTPUTS = 16
# A value with more readers than this is not delayed, which keeps the pass linear.
_MOST_READERS = 64


def fuse(computation: Computation, topology: Topology) -> list[Group]:
    """Group the nodes of a placed computation.

    - Every value that a group, an effect, a host op or another device reads is in memory: it is a
      Feed, a Read, a Constant, a host op's result, the output of exactly one group, or a Reshape
      of such a value, which shares its buffer.
    - Groups keep the order of the nodes where they can, and make no cycle, across devices either.
    - A variable's update is kept apart from whatever else the run needs, so that it can run in
      place after the commit.
    """
    fusing = switches.enabled("fusion")
    storage = storage_of(computation.nodes)
    regions = find_regions(computation.nodes, storage, fusing)
    clusters = _Clusters(computation.nodes, storage, regions)
    if fusing:
        pools: dict[object, Node] = {}
        for region in regions:
            # A pool and its winners read the same windows, though neither reads the other.
            twins = [pools.setdefault(key, region.root) for key in _pool_keys(region)]
            for other in (*region.reads, *twins):
                clusters.join(other, region.root)
    return clusters.groups()


def _pool_keys(region: Region) -> list[object]:
    return [
        (node.device, node.inputs, node.primitive.window, node.primitive.taps)
        for node in region.nodes
        if isinstance(node.primitive, Pool | PoolWinner)
    ]


@dataclass(eq=False)
class _Cluster:
    regions: list[Region]
    time: float
    reads: dict[Node, bool]  # as in a Region, less its own roots

    @property
    def anchor(self) -> Node | None:
        return next((region.root for region in self.regions if region.anchored), None)


class _Clusters:
    def __init__(
        self, nodes: tuple[Node, ...], storage: dict[Node, Node], regions: list[Region]
    ) -> None:
        self._order = {node: number for number, node in enumerate(nodes)}
        self._storage = storage
        self._of = {r.root: _Cluster([r], self._order[r.root], r.reads) for r in regions}
        # For each stored value, the roots of the regions and the host's nodes that read it.
        self._readers: defaultdict[Node, list[Node]] = defaultdict(list)
        for region in regions:
            for value in region.reads:
                self._readers[value].append(region.root)
        for node in filter(runs_on_host, nodes):
            for operand in node.inputs:
                self._readers[storage[operand]].append(node)

    def join(self, earlier: Node, later: Node) -> None:
        """Put two roots in one cluster, if that is allowed."""
        first, second = self._of.get(earlier), self._of[later]
        if first is None or first is second or not _compatible(first, second):
            return
        regions = first.regions + second.regions
        roots = {region.root for region in regions}
        reads = {
            value: first.reads.get(value, True) and second.reads.get(value, True)
            for value in first.reads | second.reads
        }
        if not all(reads.pop(root, True) for root in roots):
            return
        ready = max(map(self._time, reads), default=-1)
        time = min(first.time, second.time)
        if time <= ready:
            deadline = self._deadline(roots)
            time = (ready + min(deadline, ready + 1)) / 2
            if not ready < time < deadline:
                return
        self._of.update(dict.fromkeys(roots, _Cluster(regions, time, reads)))

    def _time(self, node: Node) -> float:
        if node in self._of:
            return self._of[node].time
        return -1 if is_given(node) else self._order[node]

    def _deadline(self, roots: set[Node]) -> float:
        """The time of the first outside reader that has readers of its own."""
        if any(len(self._readers[root]) > _MOST_READERS for root in roots):
            return -math.inf
        readers = (reader for root in roots for reader in self._readers[root])
        outside = (r for r in readers if r not in roots and not r.primitive.effect)
        return min(map(self._time, outside), default=math.inf)

    def groups(self) -> list[Group]:
        clusters = sorted(dict.fromkeys(self._of.values()), key=lambda cluster: cluster.time)
        return [self._group(cluster) for cluster in clusters]

    def _group(self, cluster: _Cluster) -> Group:
        members = {node for region in cluster.regions for node in region.nodes}
        nodes = sorted(members, key=self._order.__getitem__)
        inputs = dict.fromkeys(x for node in nodes for x in node.inputs if x not in members)
        roots = {region.root for region in cluster.regions}
        outputs = [x for x in nodes if x in roots and not roots.issuperset(self._readers[x])]
        sharing = Counter(self._storage[x] for x in inputs)
        overwritable = (
            x for x in inputs if cluster.anchor is None and cluster.reads.get(x) and sharing[x] == 1
        )
        anchor = cluster.anchor
        if anchor and isinstance(anchor.primitive, Standalone):
            held = [self._storage[x] for x in anchor.inputs]
            table = (
                None if anchor.primitive.overwrites is None else held[anchor.primitive.overwrites]
            )
            overwritable = (
                x for x in inputs if self._storage[x] is table and held.count(table) == 1
            )
        device = nodes[0].device or 0
        return Group(device, tuple(inputs), tuple(nodes), tuple(outputs), frozenset(overwritable))


def _compatible(first: _Cluster, second: _Cluster) -> bool:
    regions = first.regions + second.regions
    if len({(r.root.device, r.root.type.size, r.updates) for r in regions}) > 1:
        return False
    if len(regions) > _MOST_OUTPUTS or sum(r.operands for r in regions) > MOST_OPERANDS:
        return False
    if first.anchor is None and second.anchor is None:
        return True
    anchor, epilogue = (first.anchor, second) if first.anchor else (second.anchor, first)
    assert anchor is not None
    if epilogue.anchor or not isinstance(anchor.primitive, (*CONTRACTIONS, Reduce, ArgReduce)):
        return False
    # Waiting for another device's value would hold up work that can overlap with computing it.
    if any(value.device != anchor.device and not is_given(value) for value in epilogue.reads):
        return False
    nodes = (node for region in epilogue.regions for node in region.nodes)
    return not any(isinstance(node.primitive, Gather | Pooling) for node in nodes)
