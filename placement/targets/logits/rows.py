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
from dataflow.primitives import elementwise as each
from dataflow.primitives.elementwise import Elementwise
from dataflow.primitives.matmul import MatMul
from dataflow.primitives.movement import WHOLE, Broadcast, Pad, Reshape, Slice
from dataflow.primitives.reduction import ArgReduce, Reduce
from dataflow.support.symbolic.arithmetic import surely_equal


def is_matrix_product(node: Node) -> bool:
    return isinstance(node.primitive, MatMul) and node.type.rank == 2


def reduces_rows(node: Node) -> bool:
    """Whether it gives one number for each row."""
    primitive, last = node.primitive, node.type.rank - 1
    if isinstance(primitive, ArgReduce):
        return primitive.axis in (last, -1)
    return isinstance(primitive, Reduce) and primitive.axes == (last,)


def width_of(node: Node, rows: Size) -> Size | None:
    """The length of each row, if it has so many."""
    if surely_equal(node.type.size, rows):
        return 1
    *leading, width = node.type.shape or (1,)
    return width if surely_equal(math.prod(leading), rows) else None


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
        width = width_of(node, rows)
        if isinstance(primitive, Elementwise | Broadcast):
            fits = width is not None and all(_lines_up(x, node, rows) for x in inside)
        elif isinstance(primitive, Reshape):
            fits = width is not None and width == width_of(first, rows)
        elif not is_wide:
            return False
        elif isinstance(primitive, Slice) and set(primitive.spans[:-1]) == {WHOLE}:
            fits = True
        elif isinstance(primitive, Slice):
            fits, cut = cut is None and primitive.spans[-1] == WHOLE, node
        elif isinstance(primitive, Pad):
            fits, cut = cut is not None and _undoes(node, cut), None
        elif not (fits := reduces_rows(node)):
            return cut is None and len(inside) == 1 and self._ends_with(node, first)
        if fits:
            self.nodes[node] = cut
        return fits

    def _ends_with(self, node: Node, wide: Node) -> bool:
        primitive = node.primitive
        if isinstance(primitive, MatMul) and is_matrix_product(node):
            is_first = node.inputs[0] is wide
            sums_rows = primitive.transpose_a if is_first else not primitive.transpose_b
            if sums_rows or is_first:
                (self.sums if sums_rows else self.narrowed).append(node)
            return sums_rows or is_first
        adds = isinstance(primitive, Reduce) and primitive.combine is each.add
        if adds and surely_equal(math.prod(node.type.shape[:-1]), 1):
            self.sums.append(node)
            return True
        return False

    def _drop_tails(self, readers: Mapping[Node, Sequence[Node]]) -> None:
        """Work on one number a row stays whole, unless something wide comes of it."""
        for node in reversed(list(self.nodes)):
            is_near_wide = any(x in self.nodes and self.is_wide(x) for x in (node, *node.inputs))
            if not is_near_wide and not any(x in self.nodes for x in readers[node]):
                del self.nodes[node]


def _lines_up(operand: Node, reader: Node, rows: Size) -> bool:
    """Whether broadcasting leaves each of its rows in that row of the reader."""
    if surely_equal(reader.type.size, rows):
        return True
    return width_of(operand, rows) == (operand.type.shape or (1,))[-1]


def _undoes(pad: Node, cut: Node) -> bool:
    assert isinstance(pad.primitive, Pad) and isinstance(cut.primitive, Slice)
    is_alike = pad.type.shape[:-1] == cut.inputs[0].type.shape[:-1]
    return is_alike and pad.primitive.spans == cut.primitive.spans
