"""Matrix products."""

from __future__ import annotations

from typing import Any

from dataflow.core.tensor import Tensor
from dataflow.dtypes import DType
from dataflow.ops.precision import as_type, working_type
from dataflow.primitives import elementwise as each
from dataflow.primitives.elementwise import Cast
from dataflow.primitives.matmul import MatMul
from dataflow.primitives.movement import Reshape, Transpose
from dataflow.primitives.reduction import Reduce
from dataflow.primitives.shaping import ExpandDims, Squeeze
from dataflow.torch.ops.elementwise import is_number, scaled
from dataflow.torch.registry import Call, converts


def _unflipped(x: Tensor) -> tuple[Tensor, bool]:
    """The matrices that `x` is the transpose of, and True, or else itself."""
    if isinstance(x.op._primitive, Cast) and x.op.inputs[0].dtype.is_half:
        source, is_flipped = _unflipped(x.op.inputs[0])
        return as_type(source, x.dtype) if is_flipped else x, is_flipped
    rank = x._type.rank
    is_flipped = x.op._primitive == Transpose((*range(rank - 2), rank - 1, rank - 2))
    return (x.op.inputs[0], True) if is_flipped else (x, False)


@converts("mm", "bmm", "_int_mm")
def mm(call: Call, a: Tensor, b: Tensor, out_dtype: Any = None) -> Tensor:
    return _product(a, b, call.dtype)


def _product(a: Tensor, b: Tensor, dtype: DType) -> Tensor:
    (left, flips_left), (right, flips_right) = _unflipped(a), _unflipped(b)
    return MatMul(flips_left, flips_right)(as_type(left, dtype), as_type(right, dtype))


@converts("mv")
def mv(call: Call, a: Tensor, b: Tensor) -> Tensor:
    return Squeeze((1,))(mm(call, a, ExpandDims(1)(b)))


@converts("dot", "vdot")
def dot(call: Call, a: Tensor, b: Tensor) -> Tensor:
    return Reshape(())(Reduce(each.add, (0,))(each.multiply(*call.operands(a, b))))


def _plus(call: Call, product: Tensor, alpha: Any, bias: Tensor, beta: Any) -> Tensor:
    """With a `beta` of zero the bias is not read, so its NaNs do not spread."""
    result = scaled(call, product, alpha)
    return result if is_number(beta, 0) else each.add(result, scaled(call, bias, beta))


@converts("addmm.default", "baddbmm.default")
def addmm(
    call: Call, bias: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1
) -> Tensor:
    return _plus(call, _product(a, b, working_type(call.dtype)), alpha, bias, beta)


@converts("addmv")
def addmv(
    call: Call, bias: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1
) -> Tensor:
    return _plus(call, mv(call, a, b), alpha, bias, beta)


@converts("addbmm")
def addbmm(
    call: Call, bias: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1
) -> Tensor:
    total = Squeeze((0,))(Reduce(each.add, (0,))(call.operand(mm(call, a, b))))
    return _plus(call, total, alpha, bias, beta)
