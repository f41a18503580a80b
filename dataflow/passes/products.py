"""Tells each matrix product, and each convolution's gradient, what its neighbours imply.

- A product reads an operand, or writes its result, through a transpose that leaves rows whole, as
  attention's split into heads does.
- It learns which operand comes from a ReLU, and so has many zeros.
- A convolution's gradient reads that of the max-pool after it, where it would read an `Unpool`.
"""

from __future__ import annotations

from dataclasses import replace

from dataflow import dtypes
from dataflow.ir.nodes import Computation, Node
from dataflow.primitives import elementwise as each
from dataflow.primitives.convolution import ConvFilterGrad, ConvInputGrad
from dataflow.primitives.matmul import MatMul, moved
from dataflow.primitives.movement import Reshape, Transpose
from dataflow.primitives.pooled import PooledFilterGrad, PooledInputGrad, can_share_a_kernel
from dataflow.primitives.pooling import Unpool
from dataflow.primitives.sources import Constant
from dataflow.support import switches

_ARRANGED = (MatMul, ConvInputGrad, ConvFilterGrad)
_LONGEST_SEARCH = 4


def arrange_products(computation: Computation) -> Computation:
    if not any(isinstance(node.primitive, _ARRANGED) for node in computation.nodes):
        return computation
    readers = computation.consumers()
    new: dict[Node, Node] = {}
    absorbed: dict[str, str] = {}
    nodes = []
    for node in computation.nodes:
        if node in new:
            continue
        inputs = tuple(new[operand] for operand in node.inputs)
        new[node] = Node(node.primitive, inputs, node.type, node.origin, node.device)
        if isinstance(node.primitive, MatMul):
            product = new[node] = _hinted(new[node])
            if switches.enabled("product_views") and node.type.rank > 2:
                product = new[node] = _reading_in_place(product)
                if written := _writing_in_place(product, readers[node]):
                    product = new[node] = new[readers[node][0]] = written
        elif type(node.primitive) in _ARRANGED and switches.enabled("pooled_convolutions"):
            new[node] = _reading_winners(new[node])
        if isinstance(node.primitive, _ARRANGED):
            for other in (*node.inputs, *readers[node]):
                absorbed[other.origin.name] = node.origin.name
        nodes.append(new[node])
    arranged = computation.with_nodes(nodes)
    kept = {node.origin.name for node in arranged.nodes}
    lost = {name: product for name, product in absorbed.items() if name not in kept}
    return replace(arranged, aliases={**computation.aliases, **lost})


def _hinted(node: Node) -> Node:
    assert isinstance(node.primitive, MatMul)
    if node.type.rank > 2 or not node.type.dtype.is_floating or not switches.enabled("skip_zeros"):
        return node
    found = [number for number, operand in enumerate(node.inputs) if _has_many_zeros(operand)]
    return replace(node, primitive=replace(node.primitive, sparse=found[0])) if found else node


def _has_many_zeros(node: Node, steps: int = _LONGEST_SEARCH) -> bool:
    """Dropout alone may keep nearly everything, so only a ReLU, or its gradient, counts."""
    primitive, inputs = node.primitive, node.inputs
    if primitive is each.relu:
        return True
    keeping_zeros: tuple[Node, ...] = ()
    if primitive is each.maximum:
        return any(map(_is_zero, inputs))
    if isinstance(primitive, each.Select):
        mask, chosen, other = inputs
        if _is_zero(other) and mask.primitive is each.less and _is_zero(mask.inputs[0]):
            return True
        keeping_zeros = (chosen,) if _is_zero(other) else ()
    elif primitive is each.multiply:
        keeping_zeros = inputs
    elif primitive is each.divide or isinstance(primitive, Reshape | Transpose | each.Cast):
        keeping_zeros = inputs[:1]
    return steps > 0 and any(_has_many_zeros(x, steps - 1) for x in keeping_zeros)


def _is_zero(node: Node) -> bool:
    is_scalar = isinstance(node.primitive, Constant) and node.type.size == 1
    return is_scalar and not node.primitive.evaluate().any()


def _reading_in_place(node: Node) -> Node:
    product, inputs = node.primitive, list(node.inputs)
    assert isinstance(product, MatMul)
    axes, flips = list(product.row_axes), [product.transpose_a, product.transpose_b]
    for number, operand in enumerate(inputs):
        if axes[number] == -2 and (order := _permutation(operand, node)):
            for flip, wanted in ((False, order), (True, moved(order, -1, -2))):
                axis = wanted[-2] - len(order)
                if axis < -1 and wanted == moved(range(len(order)), axis, -2):
                    axes[number], inputs[number] = axis, operand.inputs[0]
                    flips[number] ^= flip
    arranged = MatMul(flips[0], flips[1], (axes[0], axes[1], axes[2]))
    return replace(node, primitive=arranged, inputs=tuple(inputs))


def _writing_in_place(node: Node, readers: list[Node]) -> Node | None:
    """The product that gives what its only reader does, if that is a suitable transpose."""
    product = node.primitive
    assert isinstance(product, MatMul)
    order = _permutation(readers[0], node) if len(readers) == 1 else None
    if order is None or product.row_axes[2] != -2:
        return None
    rank, (a, b), (a_axis, b_axis, _) = len(order), node.inputs, product.row_axes
    axis = order.index(rank - 2) - rank
    if axis < -1 and order == moved(range(rank), -2, axis):
        product = replace(product, row_axes=(a_axis, b_axis, axis))
        return replace(node, primitive=product, type=readers[0].type)
    # The transpose of a product is the product of the transposes, in the other order.
    axis = order.index(rank - 1) - rank
    if axis < -1 and order == moved(moved(range(rank), -1, -2), -2, axis):
        product = MatMul(not product.transpose_b, not product.transpose_a, (b_axis, a_axis, axis))
        return replace(node, primitive=product, inputs=(b, a), type=readers[0].type)
    return None


def _reading_winners(node: Node) -> Node:
    gradient, (first, second) = node.primitive, node.inputs
    pooled: ConvInputGrad | ConvFilterGrad
    if isinstance(gradient, ConvInputGrad):
        unpool, images, filters = first, node.type, second.type
        pooled = PooledInputGrad(gradient.window, gradient.image)
    else:
        assert isinstance(gradient, ConvFilterGrad)
        unpool, images, filters = second, first.type, node.type
        pooled = PooledFilterGrad(gradient.window, gradient.taps)
    if (
        not isinstance(unpool.primitive, Unpool)
        or [x.type.dtype for x in unpool.inputs[1:]] != [dtypes.uint8]
        or _is_held(unpool, node)
    ):
        return node
    if not can_share_a_kernel(unpool.primitive, gradient.window, images, filters.shape):
        return node
    small, winners = unpool.inputs
    operands = (small, second) if isinstance(pooled, ConvInputGrad) else (first, small)
    return replace(node, primitive=pooled, inputs=(*operands, winners))


def _permutation(node: Node, product: Node) -> tuple[int, ...] | None:
    if isinstance(node.primitive, Transpose) and not _is_held(node, product):
        return node.primitive.permutation
    return None


def _is_held(node: Node, beside: Node) -> bool:
    """Whether it asks for a device of its own, and so must stay a node."""
    return node.origin.is_constrained and node.origin.constraints != beside.origin.constraints
