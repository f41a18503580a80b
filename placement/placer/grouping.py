"""The search's tasks: the kernels that fusion would make if one device ran everything.

A kernel is cut where its nodes have different constraints, after a contraction whose epilogue would
make it wait, and between compute-bound branches. A node that several kernels compute belongs to the
first. Feeds and constants that any device can have for itself, and fetches, are in no task: they
follow the nodes that they serve.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from dataflow.ir.nodes import Computation, Node
from dataflow.primitives.boundary import Feed, Fetch, Read, Write
from dataflow.primitives.movement import Movement
from dataflow.primitives.sources import Constant, Iota, SizeConstant
from dataflow.support import switches
from dataflow.support.traversal import topological_order
from placement.fusion.fuse import fused_groups
from placement.fusion.kernel import CONTRACTIONS, Group
from placement.placer.constraints import Colocation
from placement.work import WRITE_WEIGHT, Work, bytes_read

# Additions for each element read or written. A core does about this many in a load and a store.
_COMPUTE_BOUND = 10


@dataclass(eq=False)
class Subgraph:
    """The nodes of one task."""

    colocation: Colocation  # or one with the same devices
    work: Work
    nodes: list[Node] = field(default_factory=list)  # in order
    inputs: list[Node] = field(default_factory=list)
    # The values that need buffers of their own.
    outputs: list[Node] = field(default_factory=list)
    # Bytes that come from the driver or go to it.
    driver_bytes: int = 0


@dataclass(frozen=True)
class Grouping:
    computation: Computation
    colocations: Mapping[str, Colocation]
    subgraphs: tuple[Subgraph, ...]  # each after those that it reads
    task_of: Mapping[Node, int]  # for every node, followers included

    def placed(self, devices: Sequence[int], order: Sequence[int] | None) -> Computation:
        """The computation on these devices, in the tasks' `order` or else in its own."""
        computation = self.computation
        if order is not None:
            listed: dict[Node, None] = {}
            for subgraph in map(self.subgraphs.__getitem__, order):
                listed.update(dict.fromkeys((*subgraph.inputs, *subgraph.nodes)))
            computation = replace(computation, nodes=tuple(listed | dict.fromkeys(self.task_of)))
        return computation.on_devices(lambda node: devices[self.task_of[node]])


def is_local(node: Node) -> bool:
    """Whether each device that reads the node gets its own copy, with no edge between devices."""
    return (
        isinstance(node.primitive, Feed | Constant | Iota | SizeConstant)
        and not node.origin.is_constrained
    )


def group(computation: Computation, colocations: Mapping[str, Colocation]) -> Grouping:
    nodes = [x for x in computation.nodes if not isinstance(x.primitive, Fetch)]
    follows = {
        x: node
        for node in reversed(nodes)
        for x in node.inputs
        if is_local(x) and len(colocations[x.origin.name].members) == 1
    }
    kernels = fused_groups(computation, switches.enabled("grouping"))
    stored = {x for kernel in kernels for x in kernel.outputs}
    subgraph_of = _assign([x for x in nodes if x not in follows], kernels, stored, colocations)
    subgraphs = list(dict.fromkeys(subgraph_of[x] for x in reversed(nodes) if x not in follows))
    for subgraph in subgraphs:
        _measure(subgraph, stored)
    number = {x: task for task, x in enumerate(_in_order(subgraphs[::-1], subgraph_of))}
    for node in computation.nodes:
        if isinstance(node.primitive, Fetch):
            follows[node] = follows.get(node.inputs[0], node.inputs[0])
            subgraph_of[follows[node]].driver_bytes += node.type.nbytes
    task_of = {x: number[subgraph_of[follows.get(x, x)]] for x in computation.nodes}
    return Grouping(computation, colocations, tuple(number), task_of)


def _assign(
    nodes: list[Node],
    kernels: list[Group],
    stored: set[Node],
    colocations: Mapping[str, Colocation],
) -> dict[Node, Subgraph]:
    constraints = {x: _constraints(x, colocations[x.origin.name]) for x in nodes}
    copies = Counter(x for kernel in kernels for x in kernel.nodes if x in constraints)
    # Views that no one kernel owns lie beside their operands, so that no reader awaits another.
    views: set[Node] = set()
    for node in nodes:
        if isinstance(node.primitive, Movement) and len(node.inputs) == 1 and copies[node] != 1:
            (x,) = node.inputs
            joins = (x in views or x in stored) and constraints.get(x) == constraints[node]
            if joins or not (copies[node] and copies[x]):
                views.add(node)
    subgraph_of: dict[Node, Subgraph] = {}
    depth = _depths(nodes)
    for kernel in kernels:
        own = [x for x in kernel.nodes if x in copies and x not in subgraph_of and x not in views]
        rank, part = _ranks(kernel.nodes, _cuts(kernel, depth)), None
        for node in sorted(own, key=rank.__getitem__):
            if part != (rank[node], constraints[node]):
                part = rank[node], constraints[node]
                subgraph = Subgraph(colocations[node.origin.name], Work())
            subgraph_of[node] = subgraph
    for node in nodes:
        if node in views or isinstance(node.primitive, Write):
            (x,) = node.inputs
            if constraints.get(x) == constraints[node] and not x.primitive.host_only:
                subgraph_of[node] = subgraph_of[x]
        if node not in subgraph_of:
            work = Work(launches=int(node.primitive.host_only))
            subgraph_of[node] = Subgraph(colocations[node.origin.name], work)
        subgraph_of[node].nodes.append(node)
    return subgraph_of


def _constraints(node: Node, colocation: Colocation) -> Hashable:
    """Nodes may share a task if these are equal."""
    # A variable is a task of its own, so that it may stay while its readers go elsewhere.
    is_tied = len(colocation.members) > 1 or isinstance(node.primitive, Read | Write)
    return colocation if is_tied else (colocation.allowed, colocation.preferred)


def _ranks(nodes: Sequence[Node], cuts: set[Node]) -> dict[Node, int]:
    """Each node goes with the first cut that needs it, so a kernel's parts form no cycle."""
    rank: dict[Node, int] = {}
    for index, node in reversed(list(enumerate(nodes))):
        own = rank[node] = index if node in cuts else rank.get(node, len(nodes))
        for x in node.inputs if cuts else ():
            rank[x] = min(rank.get(x, own), own)
    return rank


def _cuts(kernel: Group, depth: Mapping[Node, int]) -> set[Node]:
    """The nodes after which another device could usefully take over."""
    for node in kernel.nodes:
        if isinstance(node.primitive, CONTRACTIONS):
            begins = max(map(depth.__getitem__, node.inputs))
            waits = any(depth[x] - begins > (depth[node] - begins) / 10 for x in kernel.inputs)
            return {node} if waits else set()
    if len(kernel.outputs) > 1:
        flops = sum(x.primitive.flops(x.type, *x.operand_types) for x in kernel.nodes)
        if flops > _COMPUTE_BOUND * sum(x.type.size for x in kernel.inputs + kernel.outputs):
            readers = Counter(x for node in kernel.nodes for x in set(node.inputs))
            return {x for x in kernel.nodes if readers[x] != 1}
    return set()


def _depths(nodes: list[Node]) -> Counter[Node]:
    """The arithmetic on the longest path to each node's result."""
    depth = Counter[Node]()
    for node in nodes:
        before = max(map(depth.__getitem__, node.inputs), default=0)
        depth[node] = before + node.primitive.flops(node.type, *node.operand_types)
    return depth


def _in_order(subgraphs: list[Subgraph], subgraph_of: Mapping[Node, Subgraph]) -> list[Subgraph]:
    """Each after those that it reads, and otherwise as they are."""
    number = {subgraph: index for index, subgraph in enumerate(subgraphs)}
    needs = [{number[subgraph_of[x]] for x in s.inputs if x in subgraph_of} for s in subgraphs]
    order = topological_order(needs)
    assert len(order) == len(subgraphs), "grouping made a cycle"
    return [subgraphs[index] for index in order]


def _measure(subgraph: Subgraph, stored: set[Node]) -> None:
    inside, work = set(subgraph.nodes), subgraph.work
    read: dict[Node, int] = {}
    in_place: set[Node] = set()
    for node in subgraph.nodes:
        work.add(node.primitive, node.type, *node.operand_types)
        if isinstance(node.primitive, Write):
            in_place.update(node.inputs)
        for operand in node.inputs:
            if operand not in inside:
                nbytes = bytes_read(node.primitive, node.type, operand.type)
                read[operand] = max(read.get(operand, 0), nbytes)
    subgraph.inputs = list(read)
    made = (x for x in subgraph.nodes if x in stored or x.primitive.host_only)
    subgraph.outputs = [x for x in made if x not in in_place]
    fed = (x for x in (*subgraph.inputs, *subgraph.nodes) if isinstance(x.primitive, Feed))
    subgraph.driver_bytes = sum(node.type.nbytes for node in fed)
    if work.launches:
        written = sum(x.type.nbytes for x in subgraph.outputs)
        work.nbytes = sum(read.values()) + WRITE_WEIGHT * written
