"""Joins each device's nodes into kernels."""

from __future__ import annotations

from dataflow.ir import Computation, Node
from dataflow.primitives.boundary import Feed, Read
from dataflow.primitives.movement import Reshape
from dataflow.primitives.sources import Constant
from placement.kernel import Group
from placement.topology import Topology


def fuse(computation: Computation, topology: Topology) -> list[Group]:
    """Group the nodes of a placed computation.

    - Every value that a group, an effect, a host op or another device reads is in memory: it is a
      Feed, a Read, a Constant, a host op's result, the output of exactly one group, or a Reshape
      of such a value, which shares its buffer.
    - Groups keep the order of the nodes where they can, and make no cycle, across devices either.
    - A variable's update is kept apart from whatever else the run needs, so that it can run in
      place after the commit.
    """
    return [
        Group(node.device or 0, tuple(dict.fromkeys(node.inputs)), (node,), (node,))
        for node in computation.nodes
        if _needs_kernel(node)
    ]


def _needs_kernel(node: Node) -> bool:
    primitive = node.primitive
    stored = isinstance(primitive, Feed | Read | Constant | Reshape)
    return not (stored or primitive.effect or primitive.host_only)
