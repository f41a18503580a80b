"""Marks the products of which one operand comes from a ReLU, so that a CPU can skip its zeros.

`workers/codegen/cpu/sparse.py` writes the kernels, for those that are large enough to gain.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from dataflow.core.shapes import TensorType
from dataflow.ir.nodes import Node
from dataflow.ir.patterns import is_scalar, op, rule
from dataflow.ir.rewriter import Rewriter
from dataflow.primitives import elementwise as each
from dataflow.primitives.matmul import MatMul
from dataflow.primitives.movement import Concat, Reshape, Slice, Transpose
from dataflow.support.symbolic.arithmetic import smaller

_LONGEST_SEARCH = 4
# The elements of a sparse operand that are searched for non-zeros at a time.
MOST_LISTED = 1 << 20


@dataclass(frozen=True)
class SparseMatMul(MatMul):
    # The operand that is likely to be half zeros or more. It affects only the speed.
    sparse: int = 0

    kind = "matmul"

    def list_bytes(self, *operands: TensorType) -> int:
        """A non-zero has its value and a byte for its place, and a list a byte for its length."""
        listed = operands[self.sparse]
        return smaller(listed.size, MOST_LISTED) * (max(listed.dtype.size, 4) + 2)


@rule(
    op(MatMul, where=lambda x: x.type.rank <= 2 and x.type.dtype.is_floating), switch="skip_zeros"
)
def skip_zeros(emit: Rewriter, node: Node) -> Node | None:
    product = node.primitive
    assert isinstance(product, MatMul)
    for number, operand in enumerate(node.inputs):
        if _has_many_zeros(operand):
            return emit(replace(SparseMatMul(**vars(product)), sparse=number), *node.inputs)
    return None


def _has_many_zeros(node: Node, steps: int = _LONGEST_SEARCH) -> bool:
    """Dropout alone may keep nearly everything, so only a ReLU, or its gradient, counts."""
    primitive, inputs = node.primitive, node.inputs
    if primitive is each.relu:
        return not _is_residual(inputs[0])
    if isinstance(primitive, Concat):  # Sharding slices and gathers operands.
        return steps > 0 and all(_has_many_zeros(x, steps - 1) for x in inputs)
    keeping_zeros: tuple[Node, ...] = ()
    if primitive is each.maximum:
        return any(is_scalar(x, 0) for x in inputs) and not any(map(_is_residual, inputs))
    if isinstance(primitive, each.Select):
        mask, chosen, other = inputs
        if is_scalar(other, 0) and mask.primitive is each.less and is_scalar(mask.inputs[0], 0):
            return not _is_residual(mask.inputs[1])
        if (
            is_scalar(chosen, 0)
            and mask.primitive is each.less_equal
            and is_scalar(mask.inputs[1], 0)
        ):
            return not _is_residual(mask.inputs[0])
        keeping_zeros = (chosen,) if is_scalar(other, 0) else ()
    elif primitive is each.multiply:
        keeping_zeros = inputs
    elif primitive is each.divide or isinstance(primitive, Reshape | Transpose | Slice | each.Cast):
        keeping_zeros = inputs[:1]
    return steps > 0 and any(_has_many_zeros(x, steps - 1) for x in keeping_zeros)


def _is_residual(node: Node) -> bool:
    """Whether it adds the result of another ReLU, or is a ReLU of such a sum.

    That is so seldom negative that skipping its zeros would be slower, as in a ResNet.
    """
    node = _behind_views(node)
    total = _behind_views(node.inputs[0]) if node.primitive is each.relu else node
    return total.primitive is each.add and any(
        _behind_views(x).primitive is each.relu for x in total.inputs
    )


def _behind_views(node: Node) -> Node:
    while isinstance(node.primitive, Reshape | Transpose | each.Cast):
        node = node.inputs[0]
    return node
