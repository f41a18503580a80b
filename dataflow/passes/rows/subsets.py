"""Computes only some of a node's rows. A row is the last axis, or else one number."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from dataflow.core.shapes import Size
from dataflow.ir.nodes import Node
from dataflow.primitives import elementwise as each
from dataflow.primitives.elementwise import Elementwise
from dataflow.primitives.matmul import MatMul
from dataflow.primitives.movement import WHOLE, Broadcast, Reshape, Slice
from dataflow.primitives.reduction import ArgReduce, Reduce
from dataflow.support.symbolic.arithmetic import surely_equal


def width_of(node: Node, rows: Size) -> Size | None:
    """The length of each row, if it has so many."""
    if surely_equal(node.type.size, rows):
        return 1
    *leading, width = node.type.shape or (1,)
    return width if surely_equal(math.prod(leading), rows) else None


def is_matrix_product(node: Node) -> bool:
    return isinstance(node.primitive, MatMul) and node.type.rank == 2


def reduces_rows(node: Node) -> bool:
    """Whether it gives one number for each row."""
    primitive, last = node.primitive, node.type.rank - 1
    if isinstance(primitive, ArgReduce):
        return primitive.axis in (last, -1)
    return isinstance(primitive, Reduce) and primitive.axes == (last,)


def maps_rows(node: Node, operand: Node, rows: Size) -> bool:
    """Whether each of its rows reads only that row of the operand."""
    primitive, width, given = node.primitive, width_of(node, rows), width_of(operand, rows)
    if width is None or given is None:
        return False
    if isinstance(primitive, Reshape):
        return width == given
    is_aligned = given == (operand.type.shape or (1,))[-1]
    if isinstance(primitive, Elementwise | Broadcast):
        return is_aligned or width == 1
    if isinstance(primitive, MatMul):
        is_first = operand is not node.inputs[1] and not primitive.transpose_a
        return is_aligned and is_first and is_matrix_product(node)
    is_part = isinstance(primitive, Slice) and set(primitive.spans[:-1]) == {WHOLE}
    return is_aligned and (is_part or reduces_rows(node))


def sums_rows(node: Node, operand: Node, rows: Size) -> bool:
    """Whether it adds up a term for each row of the operand, which is zero where that row is."""
    primitive = node.primitive
    if width_of(operand, rows) != (operand.type.shape or (1,))[-1]:
        return False
    if isinstance(primitive, MatMul) and is_matrix_product(node):
        return primitive.transpose_a and not primitive.transpose_b
    adds = isinstance(primitive, Reduce) and primitive.combine is each.add
    return adds and surely_equal(math.prod(node.type.shape[:-1]), 1)


@dataclass(frozen=True)
class Subset:
    """`height` of so many `rows`. Each value of them is a matrix."""

    rows: Size
    height: Size
    emit: Callable[..., Node]  # a primitive on operands
    of: Callable[[Node], Node]  # the subset of an operand
    whole: Callable[[Node], Node] = lambda node: node

    def computed(self, node: Node) -> Node:
        """For a node that `maps_rows`."""
        emit, primitive = self.emit, node.primitive
        if isinstance(primitive, Elementwise | Broadcast):
            operands = [self._spread(x, node) for x in node.inputs]
            x = emit(primitive, *operands) if isinstance(primitive, Elementwise) else operands[0]
            return emit(Broadcast((self.height, width_of(node, self.rows) or 1)), x)
        x = self.of(node.inputs[0])
        if isinstance(primitive, MatMul):
            return emit(primitive, x, self.whole(node.inputs[1]))
        if isinstance(primitive, Reduce):
            return emit(Reduce(primitive.combine, (1,)), x)
        if isinstance(primitive, ArgReduce):
            return emit(ArgReduce(primitive.largest, 1), x)
        return emit(Slice((WHOLE, primitive.spans[-1])), x) if isinstance(primitive, Slice) else x

    def term(self, node: Node) -> Node:
        """Their share of a node that `sums_rows`, as a matrix."""
        primitive = node.primitive
        if isinstance(primitive, Reduce):
            primitive = Reduce(each.add, (0, 1) if surely_equal(node.type.size, 1) else (0,))
        return self.emit(primitive, *map(self.of, node.inputs))

    def _spread(self, x: Node, reader: Node) -> Node:
        """An operand that the reader broadcasts. One that all rows share has a single row."""
        is_column = surely_equal(reader.type.size, self.rows)
        width = 1 if is_column or not x.type.rank else x.type.shape[-1]
        if surely_equal(x.type.size, width):
            return self.emit(Reshape((1, width) if x.type.rank else ()), self.whole(x))
        shape = reader.type.shape if is_column else (*reader.type.shape[:-1], width)
        is_whole = surely_equal(x.type.size, math.prod(shape))
        return self.of(x if is_whole else self.emit(Broadcast(shape), self.whole(x)))
