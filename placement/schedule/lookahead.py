"""Overlaps a sharded step's messages with its work, as FSDP's prefetching does.

A piece of a weight is sent some products before it is needed, and a piece of a gradient is awaited
only some products after it is made. It comes after equal layers are extended, since it moves work
from one layer into another.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Sequence

from dataflow.ir.nodes import Node
from dataflow.primitives import elementwise
from dataflow.primitives.boundary import Read
from dataflow.primitives.movement import Reshape
from dataflow.support import switches
from placement.fusion.kernel import PRODUCTS, Group

# About one layer of a transformer.
_PRODUCTS_AHEAD = 6
# A whole gradient is kept until its own piece is summed, so this costs memory.
_PRODUCTS_BEHIND, _LEAN_PRODUCTS_BEHIND = 3, 1


def ranks_with_lookahead(
    work: Sequence[Group | Node], ranks: Sequence[float], sent: Collection[Node], lean: bool
) -> dict[int, float]:
    """New ranks for some kernels, by their places in `work`. `sent` are the values that travel."""
    if not sent or not switches.enabled("lookahead"):
        return {}
    groups = {at: item for at, item in enumerate(work) if isinstance(item, Group)}
    sends = [at for at, group in groups.items() if _sends_weights(group, sent)]
    sums = [at for at, group in groups.items() if _sums_gradients(group)]
    products: defaultdict[int, list[float]] = defaultdict(list)
    for at in sorted(groups, key=ranks.__getitem__) if sends or sums else ():
        if any(isinstance(node.primitive, PRODUCTS) for node in groups[at].nodes):
            products[groups[at].device].append(ranks[at])
    moved = {}
    behind = _LEAN_PRODUCTS_BEHIND if lean else _PRODUCTS_BEHIND
    for chosen, shift in ((sends, -_PRODUCTS_AHEAD), (sums, behind - 1)):
        for at in chosen:
            if own := products[groups[at].device]:
                place = min(bisect_left(own, ranks[at]) + shift, len(own) - 1)
                rank = own[place] if place >= 0 else 0
                moved[at] = min(rank - 0.5, ranks[at]) if shift < 0 else max(rank + 0.5, ranks[at])
    # A device with no work of its own passes messages on in the order in which they come.
    sent_at = {groups[at].outputs[0]: moved[at] for at in sends if at in moved}
    for at, group in groups.items() if sent_at else ():
        if len(group.inputs) == 1 and not products[group.device]:
            (value,) = group.inputs
            while isinstance(value.primitive, Reshape):
                (value,) = value.inputs
            moved |= {at: sent_at[value]} if value in sent_at else {}
    return moved


def _sends_weights(group: Group, sent: Collection[Node]) -> bool:
    return (
        len(group.nodes) == len(group.inputs) == 1
        and isinstance(group.inputs[0].primitive, Read)
        and isinstance(group.nodes[0].primitive, elementwise.Elementwise)
        and group.outputs[0] in sent
    )


def _sums_gradients(group: Group) -> bool:
    awaits = any(x.device != group.device for x in group.inputs)
    return awaits and any(node.primitive is elementwise.accumulate for node in group.nodes)
