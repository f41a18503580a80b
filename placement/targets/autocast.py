"""Mixed precision: products take bfloat16 operands, and everything else stays float32.

    x --> matmul --> y        x --> cast --> matmul, adding in float32 --> y

A primitive's `multiplicands` say which operands those are, so a convolution or a fused op needs no
rule here. An op's own `precision` goes before the Session's. The forward and backward products of
a value share one cast, and fusion puts that in the kernel that makes the value.
"""

from __future__ import annotations

from dataflow import dtypes
from dataflow.core.origin import Precision
from dataflow.ir.nodes import Computation, Node
from dataflow.ir.patterns import Rule, op
from dataflow.ir.rewriter import Rewriter, rewrite
from dataflow.primitives.base import Primitive
from dataflow.primitives.elementwise import Cast
from dataflow.primitives.matmul import MatMul
from dataflow.primitives.movement import Reshape
from dataflow.support.symbolic.arithmetic import surely_equal
from placement.targets.half import unwidened

_HALF = dtypes.bfloat16


def autocast(computation: Computation, precision: Precision) -> Computation:
    def is_lowered(node: Node) -> bool:
        types = (node.inputs[at].type.dtype for at in node.primitive.multiplicands)
        is_asked = (node.origin.precision or precision) == "bfloat16"
        return is_asked and any(dtype is dtypes.float32 for dtype in types) and not _is_outer(node)

    if not any(map(is_lowered, computation.nodes)):
        return computation
    return rewrite(computation, Rule(op(Primitive, where=is_lowered), _Casts().take_halves))


def _is_outer(node: Node) -> bool:
    """With one term to each sum, rounding would save nothing. Rotary embeddings multiply positions
    by frequencies so, and bfloat16 cannot tell position 256 from 257."""
    return isinstance(node.primitive, MatMul) and surely_equal(
        node.primitive.flops(node.type, *node.operand_types), 2 * node.type.size
    )


class _Casts:
    def __init__(self) -> None:
        self._made: dict[tuple[object, ...], Node] = {}

    def take_halves(self, emit: Rewriter, node: Node) -> Node:
        cast = node.primitive.multiplicands
        operands = [self._of(emit, x) if at in cast else x for at, x in enumerate(node.inputs)]
        return emit.like(node)(node.primitive.mixed(_HALF), *operands)

    def _of(self, emit: Rewriter, x: Node) -> Node:
        key = x, emit.origin.constraints, emit.device, emit.microbatch
        if key not in self._made:
            self._made[key] = self._narrowed(emit, x)
        return self._made[key]

    def _narrowed(self, emit: Rewriter, x: Node) -> Node:
        # A kernel can store the cast beside its result only if no reshape comes between them.
        if isinstance(x.primitive, Reshape) and emit.may_absorb(x):
            return emit(x.primitive, self._of(emit, x.inputs[0]))
        return Cast(_HALF).lower(emit, unwidened(emit, x) or x)
