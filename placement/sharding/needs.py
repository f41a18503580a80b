"""Where each value of a sharded computation is needed, so that it is made and sent only there."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from dataflow.ir.nodes import Node
from dataflow.primitives.boundary import Fetch, Write
from dataflow.primitives.movement import Broadcast
from dataflow.primitives.sources import Iota
from placement.sharding.layouts import WHOLE, Layout, Partial, Single, Split, Whole
from placement.sharding.propagation import NodeSharding, Owner, Propagation, Stored


class Needs:
    """On which devices each node is needed whole, and in which splits."""

    def __init__(self, shardings: Propagation, updated: Mapping[Stored, Owner], count: int) -> None:
        self.whole: defaultdict[Node, set[int]] = defaultdict(set)
        # With the sharding that makes the pieces, for a node that is neither stored nor sliced.
        self.splits: defaultdict[Node, dict[Split, NodeSharding | None]] = defaultdict(dict)
        # For a Write, the one device whose value all copies take, though others could compute it.
        self.deciders: dict[Node, int] = {}
        self._shardings, self._updated = shardings, updated
        generated = _generated(shardings)
        for node in reversed(shardings.nodes):
            layout = shardings.layout(node)
            if isinstance(node.primitive, Fetch):
                self._fetch(node, node.primitive)
                continue
            if (node.primitive.effect or node.primitive.closes_cycle) and layout == WHOLE:
                self.whole[node].update(range(count))
            if isinstance(node.primitive, Write):
                self._write(node, node.primitive, layout)
                continue
            for split in [x for x in self.splits[node] if x != layout]:
                if node in generated and (sharding := NodeSharding.giving(node, split)):
                    self.splits[node][split] = sharding
                    self._operands(node, sharding)
                elif not (
                    isinstance(layout, Single)
                    or shardings.is_fed(node)
                    or shardings.is_resharded(node)
                ):
                    self.whole[node] |= split.holders
            self._operands(node, shardings.of[node])
            if isinstance(layout, Split) and node in shardings.redone:
                self._operands(node, NodeSharding.unsplit(node, WHOLE))

    def _fetch(self, node: Node, fetch: Fetch) -> None:
        (value,) = node.inputs
        layout = self._shardings.layout(value)
        # A region has one axis.
        if (
            isinstance(layout, Split)
            and (not fetch.region or fetch.region.axis == layout.axis)
            and node not in self._shardings.apart
        ):
            self.splits[value].setdefault(layout)
        else:
            device = layout.device if isinstance(layout, Single) else self._shardings.first
            self.whole[node].add(device)
            self.whole[value].add(device)

    def _write(self, node: Node, write: Write, layout: Layout) -> None:
        (value,) = node.inputs
        owner = None if node in self._shardings.by_rows else self._updated.get(write.variable)
        if isinstance(layout, Split):
            self.splits[value].setdefault(layout)
        elif isinstance(layout, Single):
            self.whole[node].add(layout.device)
            self.whole[value].add(layout.device)
        elif owner and isinstance(self._shardings.layout(value), Whole | Partial):
            self.deciders[node] = owner.device if isinstance(owner, Single) else owner.devices[0]
            self.whole[value].add(self.deciders[node])
        else:
            self.whole[value] |= self.whole[node]

    def _operands(self, node: Node, sharding: NodeSharding) -> None:
        devices = sharding.cut.holders if sharding.cut else self.whole[node]
        if isinstance(sharding.result, Single):
            devices = {sharding.result.device}
        for operand, layout in zip(node.inputs, sharding.operands, strict=True):
            if isinstance(layout, Split):
                self.splits[operand].setdefault(layout)
            elif layout == WHOLE:
                self.whole[operand] |= devices


def _generated(shardings: Propagation) -> set[Node]:
    """The whole nodes that come from no stored data, such as random bits."""
    generated: set[Node] = set()
    for node in shardings.nodes:
        large = [operand for operand in node.inputs if operand.type.size > 1]
        is_source = isinstance(node.primitive, Iota | Broadcast)
        is_derived = large and generated.issuperset(large)
        if shardings.layout(node) == WHOLE and (is_source or is_derived):
            generated.add(node)
    return generated
