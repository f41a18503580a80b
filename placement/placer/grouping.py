"""Joins nodes that would fuse and have the same constraints, so that the search sees few tasks.

A node joins the task that holds all its readers. Every task then has one way out, through its last
node, so tasks form no cycle. Feeds and constants that any device can have for itself, and fetches,
are in no task: they follow the nodes that they serve.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from dataflow.ir.nodes import Computation, Node
from dataflow.primitives.boundary import Feed, Fetch, Read, Write
from dataflow.primitives.movement import Reshape
from dataflow.primitives.reduction import ArgReduce, Reduce
from dataflow.primitives.sources import Constant, Iota
from dataflow.support import switches
from placement.fusion.kernel import CONTRACTIONS
from placement.placer.constraints import Colocation
from placement.work import WRITE_WEIGHT, Work, bytes_read

# About the most that one kernel holds.
_MOST_NODES = 48
# A kernel has at most one of these, with the rest as its epilogue.
_ANCHORS = (*CONTRACTIONS, Reduce, ArgReduce)
_STORED = (Feed, Constant, Read, Write, Reshape)


@dataclass(eq=False)
class Subgraph:
    """The nodes of one task."""

    colocation: Colocation  # or one with the same devices
    nodes: list[Node] = field(default_factory=list)  # in order
    inputs: list[Node] = field(default_factory=list)
    work: Work = field(default_factory=Work)
    # Bytes that come from the driver or go to it.
    driver_bytes: int = 0
    anchored: bool = False

    @property
    def result(self) -> Node:
        return self.nodes[-1]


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
    return isinstance(node.primitive, Feed | Constant | Iota) and not node.origin.is_constrained


def group(computation: Computation, colocations: Mapping[str, Colocation]) -> Grouping:
    joining, consumers = switches.enabled("grouping"), computation.consumers()
    depth = _depths(computation)
    subgraph_of: dict[Node, Subgraph] = {}
    subgraphs: list[Subgraph] = []
    for node in reversed(computation.nodes):
        if isinstance(node.primitive, Fetch):
            continue
        colocation = colocations[node.origin.name]
        readers = [subgraph_of[x] for x in consumers[node] if x in subgraph_of]
        if readers and is_local(node) and len(colocation.members) == 1:
            subgraph_of[node] = readers[0]
            continue
        joins = joining and len(set(readers)) == 1 and _joins(node, colocation, readers[0])
        if not joins or _would_wait(node, readers[0], depth):
            subgraphs.append(Subgraph(colocation))
            readers = subgraphs[-1:]
        subgraph = subgraph_of[node] = readers[0]
        subgraph.nodes.append(node)
        subgraph.anchored |= node.primitive.host_only or isinstance(node.primitive, _ANCHORS)
    subgraphs.reverse()
    for subgraph in subgraphs:
        subgraph.nodes.reverse()
        _measure(subgraph)
    for node in computation.nodes:
        if isinstance(node.primitive, Fetch):
            subgraph_of[node] = subgraph_of[node.inputs[0]]
            subgraph_of[node].driver_bytes += node.type.nbytes
    number = {subgraph: task for task, subgraph in enumerate(subgraphs)}
    task_of = {node: number[subgraph_of[node]] for node in computation.nodes}
    return Grouping(computation, colocations, tuple(subgraphs), task_of)


def _joins(node: Node, ours: Colocation, subgraph: Subgraph) -> bool:
    if subgraph.anchored or node.primitive.host_only or len(subgraph.nodes) >= _MOST_NODES:
        return False
    theirs = subgraph.colocation
    # A variable is a task of its own, so that it may stay at home while its readers go elsewhere.
    if ours is theirs or isinstance(node.primitive, Read):
        return ours is theirs
    alone = len(ours.members) == len(theirs.members) == 1
    stores = isinstance(subgraph.nodes[0].primitive, Write)
    same = (ours.allowed, ours.preferred) == (theirs.allowed, theirs.preferred)
    return alone and same and not stores


def _depths(computation: Computation) -> dict[Node, int]:
    """The arithmetic on the longest way to each node's result."""
    depth: dict[Node, int] = {}
    for node in computation.nodes:
        before = max(map(depth.__getitem__, node.inputs), default=0)
        depth[node] = before + node.primitive.flops(node.type, *node.operand_types)
    return depth


def _would_wait(node: Node, epilogue: Subgraph, depth: Mapping[Node, int]) -> bool:
    """Whether the epilogue reads something that could be computed alongside this heavy node."""
    if not isinstance(node.primitive, _ANCHORS):
        return False
    inside = {node, *epilogue.nodes}
    others = (x for reader in epilogue.nodes for x in reader.inputs if x not in inside)
    begins = max(map(depth.__getitem__, node.inputs))
    return any(depth[x] - begins > (depth[node] - begins) / 10 for x in others)


def _measure(subgraph: Subgraph) -> None:
    inside, work = set(subgraph.nodes), subgraph.work
    read: dict[Node, int] = {}
    for node in subgraph.nodes:
        work.add(node.primitive, node.type, *node.operand_types)
        for operand in node.inputs:
            if operand not in inside or isinstance(operand.primitive, Read):
                nbytes = bytes_read(node.primitive, node.type, operand.type)
                read[operand] = max(read.get(operand, 0), nbytes)
    subgraph.inputs = [node for node in read if node not in inside]
    fed = (x for x in (*subgraph.inputs, *subgraph.nodes) if isinstance(x.primitive, Feed))
    subgraph.driver_bytes = sum(node.type.nbytes for node in fed)
    if all(isinstance(node.primitive, _STORED) for node in subgraph.nodes):
        work.launches = 0
    else:
        written = 0 if isinstance(subgraph.result.primitive, Write) else subgraph.result.type.nbytes
        work.nbytes = sum(read.values()) + WRITE_WEIGHT * written
