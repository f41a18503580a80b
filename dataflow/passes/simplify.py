"""Removes work that need not be done, changing no result beyond the order of a sum.

It merges equal nodes, folds arithmetic on single constants, and looks through reshapes, transposes
and broadcasts where their reader can do without them. It moves work on a max-pool's gradient to the
small side of the pool. It tidies the sums in gradients (`sums.py`), which may also
move a rounding. It never looks through a placement request.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dataflow.core import shapes
from dataflow.ir.builder import Builder
from dataflow.ir.evaluator import evaluate_primitive
from dataflow.ir.nodes import Computation, Node
from dataflow.passes import sums
from dataflow.passes.layouts import sink_transposes
from dataflow.passes.products import arrange_products
from dataflow.passes.scales import fold_scales
from dataflow.passes.scatters import separate_scatters
from dataflow.passes.widen import widen
from dataflow.primitives import elementwise
from dataflow.primitives.base import Primitive
from dataflow.primitives.elementwise import Elementwise, Select
from dataflow.primitives.matmul import MatMul
from dataflow.primitives.movement import Broadcast, Reshape, Transpose
from dataflow.primitives.pooling import Pool, PoolWinner, Unpool
from dataflow.primitives.reduction import Reduce
from dataflow.primitives.sources import Constant
from dataflow.primitives.standalone import needs_opencl
from dataflow.support import switches
from dataflow.support.gc_pause import collector_paused


@collector_paused()
def simplify(computation: Computation) -> Computation:
    computation = widen(computation)
    if not switches.enabled("simplify"):
        return computation
    computation = fold_scales(sink_transposes(computation))
    emit = _Simplifier()
    new: dict[Node, Node] = {}
    padded = sums.sums_of_pads(computation) if switches.enabled("join_pads") else {}
    stored = sums.always_stored(computation)
    for node in computation.nodes:
        emit.origin = node.origin
        if node in padded:
            new[node] = sums.added_up(emit, padded[node], new)
        else:
            new[node] = emit(node.primitive, *map(new.__getitem__, node.inputs))
        if node in stored:
            emit.stored.add(new[node])
    simplified = computation.with_nodes(emit.nodes)
    aliases = {**computation.aliases, **_stand_ins(new, simplified)}
    return separate_scatters(arrange_products(replace(simplified, aliases=aliases)))


def _stand_ins(new: dict[Node, Node], simplified: Computation) -> dict[str, str]:
    """For each op that lost its nodes, the op that it merged with or was folded into."""
    live = set(simplified.nodes)
    names = {node.origin.name for node in live}
    stand_in: dict[Node, str] = {}
    for old in reversed(new):
        if new[old] in live:
            stand_in[old] = new[old].origin.name
        for operand in old.inputs if old in stand_in else ():
            stand_in.setdefault(operand, stand_in[old])
    return {old.origin.name: name for old, name in stand_in.items() if old.origin.name not in names}


def _folds(primitive: Primitive) -> bool:
    return not (primitive.host_only or needs_opencl(primitive))


class _Simplifier(Builder):
    def __init__(self) -> None:
        super().__init__()
        self._emitted: dict[tuple[object, ...], Node] = {}
        self.stored: set[Node] = set()

    def __call__(self, primitive: Primitive, *inputs: Node) -> Node:
        key = (primitive, inputs, self.origin.constraints)
        if (node := self._emitted.get(key)) is None:
            node = self._simpler(primitive, inputs) if inputs and not primitive.effect else None
            # An op that asked for a device keeps a node of its own, to be placed there.
            if node is None or not self._asks_the_same(node):
                node = super().__call__(primitive, *inputs)
            self._emitted[key] = node
        return node

    def _asks_the_same(self, node: Node) -> bool:
        return not self.origin.is_constrained or node.origin.constraints == self.origin.constraints

    def _is_open(self, node: Node, kind: type[Primitive]) -> bool:
        """Whether the node is of this kind, and may be left out."""
        return isinstance(node.primitive, kind) and (
            not node.origin.is_constrained or node.origin.constraints == self.origin.constraints
        )

    def _scalar(self, node: Node) -> np.ndarray | None:
        if isinstance(node.primitive, Constant) and node.type.size == 1:
            return node.primitive.value if self._is_open(node, Constant) else None
        return None

    def _simpler(self, primitive: Primitive, inputs: tuple[Node, ...]) -> Node | None:
        result = self.infer(primitive, inputs)
        if result.size == 1 and _folds(primitive):
            scalars = [value for x in inputs if (value := self._scalar(x)) is not None]
            if len(scalars) == len(inputs):
                return self.constant(evaluate_primitive(primitive, result, scalars))
        if isinstance(primitive, Reshape):
            return self._reshape(primitive, inputs[0])
        if isinstance(primitive, Broadcast) and self._is_open(inputs[0], Broadcast):
            return self(primitive, *inputs[0].inputs)
        if isinstance(primitive, MatMul):
            return self._product(primitive, *inputs)
        if isinstance(primitive, Select) and (masked := self._masked_before_unpooling(*inputs)):
            return masked
        if isinstance(primitive, Reduce):
            (x,) = inputs
            return self._summed_before_unpooling(primitive, x) or self._factored(primitive, x)
        if isinstance(primitive, Elementwise) and primitive is not elementwise.copy:
            return self._elementwise(primitive, inputs, result.shape)
        return None

    def _reshape(self, reshape: Reshape, x: Node) -> Node | None:
        if self._is_open(x, Reshape):
            return reshape.lower(self, *x.inputs)
        if self._is_open(x, Broadcast) and x.inputs[0].type.size == 1:
            return Broadcast(reshape.shape).lower(self, Reshape(()).lower(self, *x.inputs))
        return None

    def _product(self, product: MatMul, a: Node, b: Node) -> Node | None:
        rank = a.type.rank
        flip = Transpose((*range(rank - 2), rank - 1, rank - 2))
        if a.primitive == flip and self._is_open(a, Transpose):
            return self(replace(product, transpose_a=not product.transpose_a), *a.inputs, b)
        if b.primitive == flip and self._is_open(b, Transpose):
            return self(replace(product, transpose_b=not product.transpose_b), a, *b.inputs)
        return None

    def _elementwise(
        self, primitive: Elementwise, inputs: tuple[Node, ...], shape: shapes.Shape
    ) -> Node | None:
        small = tuple(x.inputs[0] if self._is_open(x, Broadcast) else x for x in inputs)
        if small != inputs:
            return Broadcast(shape).lower(self, self(primitive, *small))
        if primitive is elementwise.multiply:
            for factor, other in (inputs, inputs[::-1]):
                if self._scalar(factor) == 1 and other.type.shape == shape:
                    return other
        if primitive is elementwise.power and self._scalar(inputs[1]) in (1, 2):
            base = inputs[0]
            squared = self._scalar(inputs[1]) == 2
            return Broadcast(shape).lower(
                self, self(elementwise.multiply, base, base) if squared else base
            )
        return None

    def _factored(self, reduce: Reduce, x: Node) -> Node | None:
        """Only in gradients: a user may have scaled the terms so that their sum cannot overflow."""
        is_ours = self.origin.forward is not None and switches.enabled("factoring")
        if is_ours and reduce.combine is elementwise.add and x.type.dtype.is_floating:
            return sums.factored(self, reduce, x, self.stored)
        return None

    def _masked_before_unpooling(self, mask: Node, grad: Node, zero: Node) -> Node | None:
        """ReLU's gradient under a max-pool's. A winner is positive just when its maximum is."""
        if mask.primitive is not elementwise.less or not self._is_open(mask, Elementwise):
            return None
        (floor, images), unpool = mask.inputs, grad.primitive
        if not isinstance(unpool, Unpool) or not self._is_open(grad, Unpool):
            return None
        pooled, winners = grad.inputs[0], grad.inputs[-1]
        if (winners.primitive, winners.inputs) != (
            PoolWinner(unpool.window, unpool.taps),
            (images,),
        ):
            return None
        if (
            self._scalar(floor) is None
            or self._scalar(zero) != 0
            or floor.type.rank
            or zero.type.rank
        ):
            return None
        maxima = self(Pool(unpool.window, unpool.taps, elementwise.maximum), images)
        return self(
            unpool, self(Select(), self(mask.primitive, floor, maxima), pooled, zero), winners
        )

    def _summed_before_unpooling(self, reduce: Reduce, grad: Node) -> Node | None:
        """A bias's gradient under a max-pool's. Unpadded, each element lands on one pixel."""
        unpool = grad.primitive
        if not isinstance(unpool, Unpool) or not self._is_open(grad, Unpool):
            return None
        has_padding = unpool.window.pads(unpool.image, unpool.taps) != ((0, 0), (0, 0))
        sums_pixels = reduce.combine is elementwise.add and {1, 2} <= set(reduce.axes)
        if has_padding or not sums_pixels or len(grad.inputs) == 1:
            return None
        return reduce.lower(self, grad.inputs[0])
