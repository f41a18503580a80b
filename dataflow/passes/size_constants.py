"""Folds float arithmetic on symbolic sizes, as `fold_constants` does where they are ints."""

from __future__ import annotations

import numpy as np

from dataflow import dtypes
from dataflow.core.shapes import Size, TensorType
from dataflow.ir.evaluator import evaluate_primitive
from dataflow.ir.nodes import Node
from dataflow.ir.patterns import is_scalar, op, rule
from dataflow.ir.rewriter import Rewriter
from dataflow.primitives.base import Primitive
from dataflow.primitives.elementwise import Elementwise
from dataflow.primitives.movement import Broadcast, Reshape
from dataflow.primitives.sources import Iota, SizeConstant
from dataflow.support.symbolic.arithmetic import deferred, surely_equal
from dataflow.support.symbolic.size import varies

_SCALAR = TensorType(dtypes.float32, ())


def _is_one_float(node: Node) -> bool:
    return node.type.dtype is dtypes.float32 and surely_equal(node.type.size, 1)


@rule(op((Elementwise, Reshape, Broadcast), where=_is_one_float))
def fold_sizes(emit: Rewriter, node: Node) -> Node | None:
    numbers = [_as_integer(x) if emit.may_absorb(x) else None for x in node.inputs]
    if any(x is None for x in numbers) or not any(map(varies, numbers)):
        return None
    if not isinstance(node.primitive, Elementwise):
        return emit(SizeConstant(numbers[0], node.type))
    operands = zip((x.type.dtype.name for x in node.inputs), numbers, strict=True)
    return emit(SizeConstant(deferred(_bits, node.primitive, *operands), node.type))


def _as_integer(node: Node) -> Size | None:
    """A float32's bits, or an integer's value."""
    primitive = node.primitive
    if isinstance(primitive, SizeConstant):
        return primitive.bits
    if isinstance(primitive, Iota) and surely_equal(node.type.size, 1):
        return primitive.start
    if not (is_scalar(node) and node.type.dtype is dtypes.float32):
        return None
    return primitive.evaluate().view(np.uint32).item()


def _bits(primitive: Primitive, *operands: tuple[str, int]) -> int:
    values = [
        np.array(x, np.uint32).view(dtype) if dtype == "float32" else np.array(x).astype(dtype)
        for dtype, x in operands
    ]
    return int(evaluate_primitive(primitive, _SCALAR, values).view(np.uint32))
