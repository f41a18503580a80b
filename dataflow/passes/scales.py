"""Folds a batch normalisation, or any scale for each channel, into the convolution before it.

    (conv(x, w) + a) * s + b  ->  conv(x, w * s) + (a * s + b)

It applies in a run that writes no variable, where the filters are transposed and so copied anyway.
A worker keeps that copy from one run to the next.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise

from dataflow.ir.builder import Builder
from dataflow.ir.nodes import Computation, Node
from dataflow.passes.layouts import with_stand_ins
from dataflow.primitives import elementwise as each
from dataflow.primitives.boundary import Read, Write
from dataflow.primitives.convolution import Conv
from dataflow.primitives.movement import Reshape, Transpose
from dataflow.primitives.sources import Constant
from dataflow.support import switches


def fold_scales(computation: Computation) -> Computation:
    nodes = computation.nodes
    convolutions = [
        node
        for node in nodes
        if isinstance(node.primitive, Conv) and isinstance(node.inputs[1].primitive, Transpose)
    ]
    if not convolutions or not switches.enabled("fold_scales"):
        return computation
    if any(isinstance(node.primitive, Write) for node in nodes):
        return computation
    steady: set[Node] = set()
    for node in nodes:
        is_stored = isinstance(node.primitive, Read | Constant)
        if is_stored or (node.inputs and steady.issuperset(node.inputs)):
            steady.add(node)
    readers = computation.consumers()
    found = (_chain(node, readers, steady) for node in convolutions if node.inputs[1] in steady)
    chains = {x[-1]: x for x in found if any(node.primitive is each.multiply for node in x)}
    emit, new = Builder(), dict[Node, Node]()
    for node in nodes:
        if node in chains:
            new |= dict.fromkeys(chains[node], _folded(emit, chains[node], new))
        else:
            new[node] = replace(node, inputs=tuple(new[x] for x in node.inputs))
            emit.nodes.append(new[node])
    return with_stand_ins(computation, emit.nodes, new)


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


def _folded(emit: Builder, chain: list[Node], new: dict[Node, Node]) -> Node:
    images, filters = (new[x] for x in chain[0].inputs)
    shift = None
    for before, node in pairwise(chain):
        emit.origin, other = node.origin, new[_other(node, before)]
        other = Reshape((other.type.size,)).lower(emit, other)
        if node.primitive is each.multiply:
            filters = emit(each.multiply, filters, other)
        if shift is not None:
            shift = emit(node.primitive, shift, other)
        elif node.primitive is not each.multiply:
            shift = other if node.primitive is each.add else emit(each.negative, other)
    emit.origin = chain[0].origin
    result = emit(chain[0].primitive, images, filters)
    emit.origin = chain[-1].origin
    return result if shift is None else emit(each.add, result, shift)
