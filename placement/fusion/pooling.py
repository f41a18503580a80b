"""Joins a convolution's kernel with the max-pool that alone reads it, so only the pool is stored.

This is for CPUs. On a GPU each work-item's sums are of pixels that lie in different windows.
"""

from __future__ import annotations

from collections import defaultdict

from dataflow.ir.nodes import Computation, Node
from dataflow.primitives.convolution import Conv
from dataflow.primitives.elementwise import Elementwise, maximum
from dataflow.primitives.movement import Broadcast, Reshape
from dataflow.primitives.pooled import can_share_a_kernel
from dataflow.primitives.pooling import Pool, Pooling, PoolWinner
from dataflow.primitives.sources import Constant
from dataflow.support import switches
from placement.fusion.kernel import Group
from placement.topology import Topology

# With its sizes, a kernel must stay within the 128 parameters that every OpenCL device allows.
_MOST_NODES = 64


def join_pools(groups: list[Group], computation: Computation, topology: Topology) -> list[Group]:
    """The joined group takes the pool's place in the order."""
    if not (switches.enabled("fusion") and switches.enabled("pooled_convolutions")):
        return groups
    makers = {
        group.outputs[0]: group
        for group in groups
        if len(group.outputs) == 1 and any(isinstance(x.primitive, Conv) for x in group.nodes)
    }
    if not makers:
        return groups
    consumers, holders = computation.consumers(), defaultdict(list)
    for group in groups:
        for node in group.nodes:
            holders[node].append(group)
    replaced: dict[Group, Group | None] = {}
    for value, first in makers.items():
        readers = {group for node in consumers[value] for group in holders[node] or [first]}
        second = readers.pop()
        if readers or first is second or second in replaced or first in replaced:
            continue
        on_cpu = first.device == second.device and topology.devices[first.device].kind == "CPU"
        if on_cpu and (joined := _joined(first, second)):
            replaced[first], replaced[second] = None, joined
    return [kept for group in groups if (kept := replaced.get(group, group))]


def _joined(first: Group, second: Group) -> Group | None:
    nodes = tuple(dict.fromkeys(first.nodes + second.nodes))
    pools = [node for node in second.nodes if isinstance(node.primitive, Pooling)]
    convolution = next(node for node in first.nodes if isinstance(node.primitive, Conv))
    if len(nodes) > _MOST_NODES or not pools or not all(_suits(x, convolution) for x in pools):
        return None
    if len({(node.inputs, node.type.shape) for node in pools}) > 1:
        return None
    # Whatever depends on the convolution is wanted at one pixel, before the pool or after it.
    before, after = {convolution}, set(pools)
    for node in nodes:
        sides = [side for side in (before, after) if not side.isdisjoint(node.inputs)]
        if node in pools:
            fits = sides == [before]
        elif sides:
            same = all(x.type.shape == node.type.shape for x in node.inputs if x in sides[0])
            fits = len(sides) == 1 and isinstance(node.primitive, Elementwise) and same
            sides[0].add(node)
        else:
            simple = isinstance(node.primitive, Elementwise | Broadcast | Reshape | Constant)
            fits = simple or node in first.nodes
        if not fits:
            return None
    if not after.issuperset(second.outputs):
        return None
    inputs = dict.fromkeys(x for x in first.inputs + second.inputs if x not in nodes)
    return Group(first.device, tuple(inputs), nodes, second.outputs)


def _suits(pool: Node, convolution: Node) -> bool:
    pooling, conv, (images, filters) = pool.primitive, convolution.primitive, convolution.inputs
    assert isinstance(pooling, Pooling) and isinstance(conv, Conv)
    is_maximum = isinstance(pooling, Pool) and pooling.combine is maximum
    return (
        (is_maximum or isinstance(pooling, PoolWinner))
        and pool.inputs[0].type == convolution.type
        and can_share_a_kernel(pooling, conv.window, images.type, filters.type.shape)
    )
