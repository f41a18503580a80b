"""Computes convolutions with large filters a slice of their output channels at a time.

A device copies the filters to pack them, and once more if they are stored in another layout. With
little memory those copies can outweigh all else, so a run that does not fit is tried again so.
"""

from __future__ import annotations

from dataflow.ir.nodes import Computation, Node
from dataflow.ir.patterns import op, rule
from dataflow.ir.rewriter import Rewriter, rewrite
from dataflow.primitives.convolution import Conv
from dataflow.primitives.elementwise import Elementwise
from dataflow.primitives.movement import Concat, Slice, spans_along

_SLICE_BYTES = 1 << 20
# A CPU packs filters into panels this wide.
_COLUMNS = 64
# How many elementwise ops before the convolution, such as a folded scale, are sliced with it.
_DEEPEST = 4


def in_slices(computation: Computation) -> Computation | None:
    """None if it has no such convolution."""
    sliced = rewrite(computation, _slice_filters)
    return None if sliced is computation else sliced


@rule(op(Conv, "images", "filters"), switch="filter_slices")
def _slice_filters(emit: Rewriter, node: Node, images: Node, filters: Node) -> Node | None:
    if not (width := _width(node)):
        return None
    parts = []
    for start in range(0, node.type.shape[3], width):
        part = _columns(emit, filters, start, start + width, _DEEPEST)
        parts.append(emit.like(node)(node.primitive, images, part))
    return emit(Concat(3), *parts)


def _width(node: Node) -> int:
    """The output channels in each slice, or 0 for a node that stays whole."""
    images, filters = node.operand_types
    columns = filters.shape[3]
    width = max(_SLICE_BYTES * columns // filters.nbytes // _COLUMNS, 1) * _COLUMNS
    return width if width < columns and images.shape[3] == filters.shape[2] else 0


def _columns(emit: Rewriter, x: Node, start: int, stop: int, depth: int) -> Node:
    if x.type.shape[-1:] in ((), (1,)):
        return x
    if isinstance(x.primitive, Elementwise) and x.type.rank > 1 and depth:
        operands = [_columns(emit, operand, start, stop, depth - 1) for operand in x.inputs]
        return emit.like(x)(x.primitive, *operands)
    return emit.like(x)(Slice(spans_along(x.type.rank, x.type.rank - 1, start, stop)), x)
