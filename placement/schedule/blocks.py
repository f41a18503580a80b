"""Prepares the loops and branches of a placed computation for partitioning.

One device computes a count or a selector and the others are sent it, so that they all go the same
way, even where their drivers round differently.
"""

from __future__ import annotations

import math
import sys
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from dataflow.ir.control import Choose, ConfinedWrite, Control, Last, Limit, Merge, Region
from dataflow.ir.nodes import Computation, Node
from dataflow.ir.patterns import op, rule
from dataflow.ir.regions import has_blocks, loops_in, regions_of
from dataflow.ir.rewriter import Rewriter, rewrite
from dataflow.primitives.boundary import Read, Write
from dataflow.primitives.standalone import Standalone
from placement.fusion.kernel import Group


def with_local_control(placed: Computation) -> Computation:
    """Each device gets a `Limit` or a `Choose` for every block that it has work in."""
    if not has_blocks(placed.nodes):
        return placed
    placed = rewrite(placed, _write_in_arm)
    placed = placed.on_devices(
        lambda x: (x.inputs[0] if isinstance(x.primitive, Last) else x).device or 0
    )
    regions = regions_of(placed.nodes)
    devices: defaultdict[int, set[int]] = defaultdict(set)

    def take_part(node: Node) -> None:
        own = [node.primitive.number] if isinstance(node.primitive, Control) else []
        for number in (*(block.number for block in regions.get(node, ())), *own):
            devices[number].add(node.device or 0)

    for node in placed.nodes:
        if not isinstance(node.primitive, Limit | Choose):
            take_part(node)
    for node in placed.nodes:
        # A loop that is left with no work still ends only when its test says so.
        if isinstance(node.primitive, Limit) and not devices[node.primitive.number]:
            take_part(node)
    nodes: list[Node] = []
    for node in placed.nodes:
        if isinstance(primitive := node.primitive, Limit | Choose):
            nodes += (replace(node, device=x) for x in sorted(devices[primitive.number]))
        else:
            nodes.append(node)
    return placed.with_nodes(nodes)


@rule(op(Write, op(Merge)), switch="in_place")
def _write_in_arm(emit: Rewriter, node: Node) -> Node | None:
    """A variable that one arm changes is updated there, in place, and otherwise left alone."""
    write, within, value = node.primitive, None, emit.original.inputs[0]
    assert isinstance(write, Write)
    unchanged = Read(write.variable, node.type, write.region), node.device
    while isinstance(merge := value.primitive, Merge) and len(emit.readers(value)) == 1:
        arms = [at for at, x in enumerate(value.inputs) if (x.primitive, x.device) != unchanged]
        if len(arms) != 1 or value.device != node.device:
            break
        within, value = merge.reads_in(arms[0]), value.inputs[arms[0]]
    if within is None:
        return None
    return emit(ConfinedWrite(write.variable, write.region, within), emit.new[value])


def ranks_in_loops(
    work: Sequence[Group | Node], storage: Mapping[Node, Node], regions: Mapping[Node, Region]
) -> dict[int, float]:
    """When some kernels should run so as to work in place, by their places in `work`.

    A scatter waits for the other readers of its table. With none, it runs as soon as it can, which
    frees the value that it stores. What only the next iteration reads comes last of all.
    """
    reading = (
        x for x in work if regions and (isinstance(x, Group) or not x.primitive.closes_cycle)
    )
    readers = Counter(storage[x] for item in reading for x in item.inputs)
    ranks: dict[int, float] = {}
    for at, item in enumerate(work if regions else ()):
        if not (isinstance(item, Group) and item.overwritable):
            continue
        if not loops_in(regions.get(item.outputs[0], ())):
            continue
        if any(isinstance(node.primitive, Standalone) for node in item.nodes):
            is_shared = any(readers[storage[x]] > 1 for x in item.overwritable)
            ranks[at] = sys.maxsize if is_shared else -1
        elif not any(readers[x] for x in item.outputs):
            ranks[at] = math.inf
    return ranks
