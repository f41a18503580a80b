"""A batch's mean and variance in one exchange, where the plain way takes one for each.

Each piece `i` of the batch, of `n_i` elements, sends its sum and its squares about its own mean
`m_i`. The squares about any other centre `c` then need no second look at the batch (Chan, Golub and
LeVeque, 1979), and nothing cancels:

    sum((x - c)²) = sum_i(squares_i + n_i * (m_i - c)²)
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from dataflow import dtypes
from dataflow.core.shapes import TensorType
from dataflow.ir.builder import Builder
from dataflow.ir.nodes import Computation, Node
from dataflow.ir.patterns import op, rule
from dataflow.ir.rewriter import Rewriter, rewrite
from dataflow.primitives.base import Primitive, Sharding
from dataflow.primitives.elementwise import Cast, Elementwise, add, divide, multiply, subtract
from dataflow.primitives.movement import Concat, Pad, Reshape, Slice, spans_along
from dataflow.primitives.reduction import Reduce
from dataflow.support import switches
from dataflow.support.symbolic.size import varies
from placement.sharding.layouts import WHOLE, Split
from placement.sharding.propagation import Propagation

# The message grows with their number, and so does the kernel that merges them.
_MOST_PIECES = 8


@dataclass(frozen=True)
class Moments(Primitive):
    """Along the split's axis: the sum of each piece, and last the total of their squares.

    It only ever runs in pieces, each of which gives a `term` that is zero in the others' places.
    """

    axes: tuple[int, ...]
    split: Split

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        shape = [1 if axis in self.axes else size for axis, size in enumerate(x.shape)]
        shape[self.split.axis] = len(self.split.places) + 1
        return x.with_shape(shape)

    def flops(self, result: TensorType, *operands: TensorType) -> int:
        return 4 * operands[0].size

    def shardings(self, result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
        yield Sharding((self.split.axis,), add)

    def term(self, emit: Builder, x: Node, piece: int) -> Node:
        total, axis = Reduce(add, self.axes), self.split.axis
        place = list(self.split.places).index(piece)
        own = total.lower(emit, x)
        centred = emit(subtract, x, emit(divide, own, self._count(emit, x.type, piece)))
        squares = total.lower(emit, emit(multiply, centred, centred))
        shape = list(own.type.shape)
        shape[axis] = len(self.split.places)
        sums = emit(Pad(spans_along(x.type.rank, axis, place, place + 1), tuple(shape)), own)
        return emit(Concat(axis), sums, squares)

    def total(self, emit: Builder, moments: Node) -> Node:
        sums = (self._row(emit, moments, place) for place in range(len(self.split.places)))
        return reduce(partial(emit, add), sums)

    def squares_about(self, emit: Builder, moments: Node, centre: Node) -> Node:
        squares = self._row(emit, moments, len(self.split.places))
        for place, piece in enumerate(self.split.places):
            count = self._count(emit, moments.inputs[0].type, piece)
            apart = emit(subtract, emit(divide, self._row(emit, moments, place), count), centre)
            squares = emit(add, squares, emit(multiply, count, emit(multiply, apart, apart)))
        return squares

    def _row(self, emit: Builder, moments: Node, place: int) -> Node:
        spans = spans_along(moments.type.rank, self.split.axis, place, place + 1)
        return emit(Slice(spans), moments)

    def _count(self, emit: Builder, x: TensorType, piece: int) -> Node:
        others = math.prod(x.shape[axis] for axis in self.axes if axis != self.split.axis)
        if varies(count := self.split.length(piece) * others):
            return emit(Cast(x.dtype), emit.scalar_of(count))
        return emit.constant(np.array(count, x.dtype.dtype))


def with_merged_moments(computation: Computation, shardings: Propagation) -> Computation:
    """`shardings` are the computation's. If the result is another, it needs its own."""
    nodes = computation.nodes if switches.enabled("merged_moments") else ()
    sum_behind = {node: found for node in nodes if (found := _sum_behind(node, shardings))}
    if not sum_behind:
        return computation
    sums, moments = set(sum_behind.values()), dict[Node, tuple[Moments, Node]]()

    @rule(op(Reduce))
    def merge(emit: Rewriter, node: Node) -> Node | None:
        old, (operand,) = emit.original, node.inputs
        if old in sums:
            split = shardings.layout(old.inputs[0])
            assert isinstance(node.primitive, Reduce) and isinstance(split, Split)
            primitive = Moments(node.primitive.axes, split)
            moments[old] = primitive, emit(primitive, operand)
            return primitive.total(emit, moments[old][1])
        if old in sum_behind:
            primitive, merged = moments[sum_behind[old]]
            return primitive.squares_about(emit, merged, operand.inputs[0].inputs[1])
        return None

    return rewrite(computation, merge)


def _sum_behind(node: Node, shardings: Propagation) -> Node | None:
    """If the node sums a split tensor's squares about its mean, the sum that gave that mean."""
    total = node.primitive
    if not isinstance(total, Reduce) or total.combine is not add:
        return None
    (square,) = node.inputs
    if square.primitive is not multiply or square.inputs[0] is not square.inputs[1]:
        return None
    if (centred := square.inputs[0]).primitive is not subtract:
        return None
    x, centre = centred.inputs
    split, found = shardings.layout(x), centre
    while isinstance(found.primitive, Elementwise | Reshape):
        found = found.inputs[0]
    is_match = (
        (found.primitive, found.inputs, centre.type) == (total, (x,), node.type)
        and x.type.dtype in (dtypes.float32, dtypes.float64)
        and isinstance(split, Split)
        and split.axis in total.axes
        and 1 < len(split.places) <= _MOST_PIECES
        and shardings.layout(centre) == WHOLE
        and all(shardings.of[each].cut == split for each in (found, node))
        and not any(each.origin.is_constrained for each in (found, centred, square, node))
    )
    return found if is_match else None
