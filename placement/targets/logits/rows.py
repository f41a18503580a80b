"""Finds the work that each row of a product's logits undergoes by itself.

    hidden @ weights -> bias, softmax, loss, and their gradients -> products and sums over the rows

It looks for no formula, so any loss will do that treats the rows apart.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from dataflow.core.shapes import Size
from dataflow.ir.nodes import Node
from dataflow.passes.rows.subsets import is_matrix_product, maps_rows, sums_rows
from dataflow.primitives import elementwise as each
from dataflow.primitives.movement import WHOLE, Pad, Slice
from dataflow.support.symbolic.arithmetic import surely_equal


@dataclass
class Rows:
    """The nodes that follow from `product`, row by row."""

    product: Node
    # Each, with the Slice by which it has only some of the rows, as when labels are shifted.
    nodes: dict[Node, Node | None] = field(default_factory=dict)
    # The products that end it with a short row for each of its own, and the sums over its rows.
    narrowed: list[Node] = field(default_factory=list)
    sums: list[Node] = field(default_factory=list)

    def count(self, cut: Node | None = None) -> Size:
        return math.prod((cut or self.product).type.shape[:-1])

    def is_wide(self, node: Node) -> bool:
        return not surely_equal(node.type.size, self.count(self.nodes[node]))

    def follow(self, readers: Mapping[Node, Sequence[Node]], position: Mapping[Node, int]) -> bool:
        """Whether nothing needs the logits, or anything as wide, whole."""
        self.nodes[self.product] = None
        pending = sorted((position[x], x) for x in readers[self.product])
        seen = set(readers[self.product])
        while pending:
            _, node = heapq.heappop(pending)
            inside = [x for x in node.inputs if x in self.nodes]
            is_beside = all(x.device == node.device for x in inside)
            if not (is_beside and self._takes(node, inside)) and any(map(self.is_wide, inside)):
                return False
            for reader in readers[node] if node in self.nodes else ():
                if reader not in seen:
                    seen.add(reader)
                    heapq.heappush(pending, (position[reader], reader))
        self._drop_tails(readers)
        return any(x.primitive is each.exp and self.is_wide(x) for x in self.nodes)

    def _takes(self, node: Node, inside: Sequence[Node]) -> bool:
        primitive, first, cut = node.primitive, inside[0], self.nodes[inside[0]]
        if any(self.nodes[x] is not cut for x in inside):
            return False
        rows, is_wide = self.count(cut), self.is_wide(first)
        if all(maps_rows(node, x, rows) for x in inside):
            if not is_matrix_product(node):
                self.nodes[node] = cut
            elif is_wide and cut is None:
                self.narrowed.append(node)
            else:
                return False
        elif not is_wide:
            return False
        elif isinstance(primitive, Slice) and cut is None and primitive.spans[-1] == WHOLE:
            self.nodes[node] = node
        elif isinstance(primitive, Pad) and cut and _undoes(node, cut):
            self.nodes[node] = None
        elif cut is None and sums_rows(node, first, rows):
            self.sums.append(node)
        else:
            return False
        return True

    def _drop_tails(self, readers: Mapping[Node, Sequence[Node]]) -> None:
        """Work on one number a row stays whole, unless something wide comes of it."""
        for node in reversed(list(self.nodes)):
            is_near_wide = any(x in self.nodes and self.is_wide(x) for x in (node, *node.inputs))
            if not is_near_wide and not any(x in self.nodes for x in readers[node]):
                del self.nodes[node]


def _undoes(pad: Node, cut: Node) -> bool:
    assert isinstance(pad.primitive, Pad) and isinstance(cut.primitive, Slice)
    is_alike = pad.type.shape[:-1] == cut.inputs[0].type.shape[:-1]
    return is_alike and pad.primitive.spans == cut.primitive.spans
