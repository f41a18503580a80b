"""Keeps the batch outermost among a matrix's rows, so that it can still be split among devices.

PyTorch's attention layers put time first, and then merge it with the batch:

    x[batch, time, n] -> transpose -> reshape[time * batch, n] -> product -> reshape -> transpose

No cut of those rows parts the examples. An op that treats all rows alike is therefore given them in
the other order, and its result is put back. The rules of `algebra.py` then cancel the transposes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from dataflow.core import shapes
from dataflow.ir.nodes import Computation, Node
from dataflow.ir.patterns import op, rule
from dataflow.ir.rewriter import Rewriter, rewrite
from dataflow.primitives.base import Sharding
from dataflow.primitives.boundary import Feed
from dataflow.primitives.elementwise import Elementwise
from dataflow.primitives.matmul import MatMul
from dataflow.primitives.movement import Broadcast, Reshape, Transpose
from dataflow.primitives.reduction import Reduce

# Along any axis that these can be cut, reordering the operands only reorders the result.
_INDIFFERENT = (Elementwise, MatMul, Reduce, Transpose, Broadcast)


@dataclass(frozen=True)
class _Batch:
    """Where the batch lies: on an axis, or second of two that were merged into that axis."""

    axis: int
    merged: tuple[int, int] | None = None


def keep_batch_outermost(computation: Computation) -> Computation:
    return rewrite(computation, _reorder) if _moves_a_batch(computation) else computation


def _moves_a_batch(computation: Computation) -> bool:
    """A quick test, which spares most graphs the search."""
    fed: set[Node] = set()
    for node in computation.nodes:
        primitive = node.primitive
        if isinstance(primitive, Feed) or not fed.isdisjoint(node.inputs):
            fed.add(node)
            is_moved = isinstance(primitive, Transpose) and primitive.permutation[0] > 0
            if is_moved and node.type.rank > 2 and not node.origin.is_backward:
                return True
    return False


def _merged_operands(computation: Computation) -> dict[Node, tuple[Sharding, tuple[int, int]]]:
    """The ops to reorder, each with its axes that hold the merged rows, and their two sizes."""
    batches: dict[Node, _Batch] = {}
    found = {}
    for node in computation.nodes:
        primitive = node.primitive
        if isinstance(primitive, Feed) and node.type.rank:
            batches[node] = _Batch(0)
        elif isinstance(primitive, Reshape) and (batch := batches.get(node.inputs[0])):
            if reshaped := next(_after_reshape(node, batch), None):
                batches[node] = reshaped
        elif followed := next(_cuts(node, batches), None):
            sharding, batch = followed
            if batch.merged and not isinstance(primitive, _INDIFFERENT):
                continue
            if batch.merged:
                found[node] = sharding, batch.merged
            if isinstance(sharding.result, int):
                batches[node] = replace(batch, axis=sharding.result)
    return found


def _cuts(node: Node, batches: dict[Node, _Batch]) -> Iterator[tuple[Sharding, _Batch]]:
    """Its ways to be computed in pieces that follow an operand's batch, merged ones first."""
    known = [(at, batches[x]) for at, x in enumerate(node.inputs) if x in batches]
    for at, batch in sorted(known, key=lambda pair: not pair[1].merged):
        for sharding in node.primitive.shardings(node.type, *node.operand_types):
            if sharding.operands[at] == batch.axis:
                yield sharding, batch


def _after_reshape(node: Node, batch: _Batch) -> Iterator[_Batch]:
    old, new, axis = node.inputs[0].type.shape, node.type.shape, batch.axis
    if batch.merged:
        old, axis = shapes.replaced(old, axis, *batch.merged), axis + 1
    for target in reversed(range(len(new))):
        before, through = math.prod(new[:target]), math.prod(new[: target + 1])
        if before == math.prod(old[:axis]):
            yield _Batch(target)
        for first in (x for x in range(axis) if math.prod(old[:x]) == before):
            for stop in range(axis + 1, len(old) + 1):
                if math.prod(old[:stop]) == through:
                    yield _Batch(target, (math.prod(old[first:axis]), math.prod(old[axis:stop])))


@rule(op(_INDIFFERENT), switch="batch_major")
def _reorder(emit: Rewriter, node: Node) -> Node | None:
    if not (found := emit.analysis(_merged_operands).get(emit.original)):
        return None
    sharding, (outer, inner) = found
    pairs = zip(node.inputs, sharding.operands, strict=True)
    operands = [x if axis is None else _swapped(emit, x, axis, outer, inner) for x, axis in pairs]
    result, axis = emit(node.primitive, *operands), sharding.result
    return _swapped(emit, result, axis, inner, outer) if isinstance(axis, int) else result


def _swapped(emit: Rewriter, x: Node, axis: int, outer: int, inner: int) -> Node:
    """`x`, with the two parts of one axis in the other order."""
    shape = x.type.shape
    apart = emit(Reshape(shapes.replaced(shape, axis, outer, inner)), x)
    order = (*range(axis), axis + 1, axis, *range(axis + 2, len(shape) + 1))
    return emit(Reshape(shape), emit(Transpose(order), apart))
