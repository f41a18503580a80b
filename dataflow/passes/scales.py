"""Folds a batch normalisation, or any scale for each channel, into the convolution before it.

    (conv(x, w) + a) * s + b  ->  conv(x, w * s) + (a * s + b)

It applies in a run that writes no variable, where the filters are transposed and so copied anyway.
A worker keeps that copy from one run to the next.
"""

from __future__ import annotations

from itertools import pairwise

from dataflow.ir.nodes import Computation, Node
from dataflow.ir.patterns import op, rule
from dataflow.ir.rewriter import Rewriter, rewrite
from dataflow.primitives import elementwise as each
from dataflow.primitives.boundary import Read, Write
from dataflow.primitives.convolution import Conv
from dataflow.primitives.movement import Reshape, Transpose
from dataflow.primitives.sources import Constant


def fold_scales(computation: Computation) -> Computation:
    return (
        rewrite(computation, _fold)
        if any(map(_transposes_filters, computation.nodes))
        else computation
    )


def _transposes_filters(node: Node) -> bool:
    """Half-precision filters are left alone: scaled ones would be rounded, and could overflow."""
    is_wide = isinstance(node.primitive, Conv) and not node.type.dtype.is_half
    return is_wide and isinstance(node.inputs[1].primitive, Transpose)


def _chains(computation: Computation) -> dict[Node, list[Node]]:
    """Each convolution and the ops that fold into it, under the last of them."""
    nodes = computation.nodes
    if any(isinstance(node.primitive, Write) for node in nodes):
        return {}
    steady: set[Node] = set()
    for node in nodes:
        is_stored = isinstance(node.primitive, Read | Constant)
        if is_stored or (node.inputs and steady.issuperset(node.inputs)):
            steady.add(node)
    readers = computation.consumers()
    convolutions = (x for x in nodes if _transposes_filters(x) and x.inputs[1] in steady)
    found = (_chain(node, readers, steady) for node in convolutions)
    return {x[-1]: x for x in found if any(node.primitive is each.multiply for node in x)}


def _chain(conv: Node, readers: dict[Node, list[Node]], steady: set[Node]) -> list[Node]:
    """It, and the ops for each channel that follow, of which only the last has other readers."""
    chain = [conv]
    while len(readers[chain[-1]]) == 1:
        (node,) = readers[chain[-1]]
        if node.primitive not in (each.add, each.subtract, each.multiply) or node.type != conv.type:
            break
        other = _other(node, chain[-1])
        is_reversed = node.primitive is each.subtract and other is node.inputs[0]
        is_per_channel = set(other.type.shape[:-1]) <= {1} and other in steady and other is not conv
        if is_reversed or not is_per_channel or node.origin.constraints != conv.origin.constraints:
            break
        chain.append(node)
    return chain


def _other(node: Node, operand: Node) -> Node:
    return node.inputs[node.inputs[0] is operand]


@rule(op((each.add, each.subtract, each.multiply)), switch="fold_scales")
def _fold(emit: Rewriter, last: Node) -> Node | None:
    if not (chain := emit.analysis(_chains).get(emit.original)):
        return None
    images, filters = emit.new[chain[0]].inputs
    shift = None
    for before, node in pairwise(chain):
        other = emit.new[_other(node, before)]
        other = Reshape((other.type.size,)).lower(emit.like(node), other)
        if node.primitive is each.multiply:
            filters = emit(each.multiply, filters, other)
        if shift is not None:
            shift = emit(node.primitive, shift, other)
        elif node.primitive is not each.multiply:
            shift = other if node.primitive is each.add else emit(each.negative, other)
    result = emit.like(chain[0])(chain[0].primitive, images, filters)
    return result if shift is None else emit.like(last)(each.add, result, shift)
