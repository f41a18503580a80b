"""Rewrites of the sums that gradients are made of."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from dataflow import dtypes
from dataflow.core import shapes
from dataflow.ir.nodes import Computation, Node
from dataflow.ir.patterns import op, rule
from dataflow.ir.rewriter import Rewriter
from dataflow.primitives import elementwise as each
from dataflow.primitives.base import Emit
from dataflow.primitives.elementwise import Elementwise
from dataflow.primitives.movement import WHOLE, Broadcast, Concat, Movement, Pad, Positions, Reshape
from dataflow.primitives.reduction import Reduce

_DEEPEST_FACTOR = 5
# A float16 sum could overflow without its factor.
_WIDE = (dtypes.float32, dtypes.float64)

# Finishes a sum that a factor was left out of.
_Factor = Callable[[Node], Node]


@rule(op(each.add), switch="join_pads")
def join_pads(emit: Rewriter, node: Node) -> Node | None:
    terms = emit.analysis(_sums_of_pads).pop(emit.original, None)
    return _added_up(emit, terms, emit.new) if terms else None


@rule(op(Reduce, "x", where=lambda node: node.type.dtype in _WIDE), switch="factoring")
def factor_sum(emit: Rewriter, node: Node, x: Node) -> Node | None:
    """Only in gradients: a user may have scaled the terms so that their sum cannot overflow."""
    assert isinstance(node.primitive, Reduce)
    if not node.origin.is_backward or node.primitive.combine is not each.add:
        return None
    stored = emit.analysis(_always_stored)
    return _factored(emit, node.primitive, x, lambda y: not stored.isdisjoint(emit.originals(y)))


def _sums_of_pads(computation: Computation) -> dict[Node, list[Node]]:
    """The terms of each whole tree of additions that has several pads among them."""
    if not any(isinstance(node.primitive, Pad) for node in computation.nodes):
        return {}
    readers = computation.consumers()

    def is_sum(node: Node) -> bool:
        plain = node.primitive is each.add and not node.origin.is_constrained
        return plain and node.operand_types == (node.type, node.type) and len(set(node.inputs)) > 1

    def is_inner(node: Node) -> bool:
        return is_sum(node) and len(readers[node]) == 1 and is_sum(readers[node][0])

    found = {}
    for root in (node for node in computation.nodes if is_sum(node) and not is_inner(node)):
        terms, pending = [], list(root.inputs)
        while pending:
            node = pending.pop()
            if is_inner(node):
                pending += node.inputs
            else:
                terms.append(node)
        axes = [_padded_run(term)[0] for term in terms if _is_run(term)]
        if len(axes) > len(set(axes)):
            found[root] = terms
    return found


def _added_up(emit: Emit, terms: Sequence[Node], new: Mapping[Node, Node]) -> Node:
    """Their sum, with pads that do not overlap as one concatenation. `new` has their operands.

    The gradient of n slices of a tensor then costs one pass over it, not n.
    """
    layers: defaultdict[int, list[list[Node]]] = defaultdict(list)
    for pad in sorted(filter(_is_run, terms), key=lambda pad: _padded_run(pad)[1].start):
        axis, run = _padded_run(pad)
        free = (layer for layer in layers[axis] if _padded_run(layer[-1])[1].stop <= run.start)
        if layer := next(free, None):
            layer.append(pad)
        else:
            layers[axis].append([pad])
    total, *others = (
        *(_joined(emit, layer, axis, new) for axis in layers for layer in layers[axis]),
        *(new[term] for term in terms if not _is_run(term)),
    )
    for other in others:
        total = emit(each.add, total, other)
    return total


def _joined(emit: Emit, pads: list[Node], axis: int, new: Mapping[Node, Node]) -> Node:
    if len(pads) == 1:
        return new[pads[0]]
    type, pieces, end = pads[0].type, [], 0

    def zeros(length: int) -> Node:
        zero = emit.constant(np.zeros((), type.dtype.dtype))
        return emit(Broadcast(shapes.replaced(type.shape, axis, length)), zero)

    for pad in pads:
        _, run = _padded_run(pad)
        pieces += [zeros(run.start - end), new[pad.inputs[0]]]
        end = run.stop
    return Concat(axis).lower(emit, *pieces, zeros(type.shape[axis] - end))


def _is_run(node: Node) -> bool:
    """Whether it pads one axis only, around neighbouring positions."""
    pad = node.primitive
    if not isinstance(pad, Pad) or node.origin.is_constrained:
        return False
    return [span[2] for span in pad.spans if span != WHOLE] == [1]


def _padded_run(node: Node) -> tuple[int, Positions]:
    pad = node.primitive
    assert isinstance(pad, Pad)
    axis = next(axis for axis, span in enumerate(pad.spans) if span != WHOLE)
    return axis, pad.ranges(node.type.shape)[axis]


def _always_stored(computation: Computation) -> set[Node]:
    """Values that something reads from memory, however the rest is fused."""
    stored: set[Node] = set()
    for node in reversed(computation.nodes):
        is_view = isinstance(node.primitive, Reshape) and node in stored
        if is_view or not isinstance(node.primitive, (Elementwise, Movement, Reduce)):
            stored.update(node.inputs)
    return stored


def _factored(
    emit: Emit, reduce: Reduce, x: Node, is_closed: Callable[[Node], bool]
) -> Node | None:
    """A sum with the factors that are the same in all its terms applied after it, if it has any.

    A normalisation's gradient has five sums, some needing others. This leaves three that need none.
    It looks inside no node that `is_closed`.
    """

    def is_common(node: Node) -> bool:
        sizes = (1,) * (x.type.rank - node.type.rank) + node.type.shape
        return all(sizes[axis] == 1 for axis in reduce.axes)

    def split(node: Node, depth: int) -> tuple[Node, list[_Factor]]:
        primitive = node.primitive
        if not depth or is_closed(node) or node.origin.is_constrained:
            return node, []
        if primitive is each.negative:
            core, factors = split(node.inputs[0], depth - 1)
            return core, [*factors, lambda total: emit(primitive, total)]
        if primitive not in (each.add, each.multiply, each.divide):
            return node, []
        a, b = node.inputs
        if primitive is each.multiply and is_common(a):
            a, b = b, a
        if a.type != x.type:
            return node, []
        if primitive is each.add:
            core, factors = split(a, depth - 1) if a is b else (node, [])
            return core, [*factors, lambda total: emit(primitive, total, total)] if a is b else []
        if is_common(b):
            core, factors = split(a, depth - 1)
            return core, [*factors, lambda total: emit(primitive, total, b)]
        core, factors = split(a, depth - 1)
        if primitive is each.multiply and b.type == x.type:
            other, more = split(b, depth - 1)
            return emit(primitive, core, other) if factors or more else node, factors + more
        return emit(primitive, core, b) if factors else node, factors

    core, factors = split(x, _DEEPEST_FACTOR)
    if not factors:
        return None
    total = emit(reduce, core)
    for factor in factors:
        total = factor(total)
    return total
