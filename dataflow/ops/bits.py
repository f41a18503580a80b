"""The bits of integers, and conversions between element types."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from dataflow import dtypes
from dataflow.core.shapes import TensorType
from dataflow.core.tensor import Tensor
from dataflow.dtypes import DType
from dataflow.errors import BadTypeError
from dataflow.ops.composite import composite
from dataflow.ops.creation import convert_to_tensor
from dataflow.ops.indexing.positions import counted
from dataflow.ops.math import binary, cast, maximum, minimum, unary
from dataflow.ops.precision import as_type
from dataflow.ops.reductions import reduce_sum
from dataflow.primitives import elementwise as each
from dataflow.primitives.base import Primitive
from dataflow.primitives.elementwise import Bitcast
from dataflow.primitives.movement import sizes_of
from dataflow.primitives.shaping import ExpandDims, provided_equal


def _amount(y: Tensor) -> Tensor:
    return minimum(maximum(y, 0), 8 * y.dtype.size - 1)


bitwise_and = binary("bitwise_and", "BitwiseAnd", each.bitwise_and)
bitwise_or = binary("bitwise_or", "BitwiseOr", each.bitwise_or)
bitwise_xor = binary("bitwise_xor", "BitwiseXor", each.bitwise_xor)
invert = unary(
    "invert",
    "Invert",
    lambda x: each.bitwise_xor(x, x._like(x.dtype.max if x.dtype.is_unsigned else -1)),
    "Flip every bit.",
)
left_shift = binary(
    "left_shift",
    "LeftShift",
    lambda x, y: each.shift_left(x, _amount(y)),
    "`x << y`, with `y` held between 0 and one less than the type's width.",
)
right_shift = binary(
    "right_shift",
    "RightShift",
    lambda x, y: each.shift_right(x, _amount(y)),
    "`x >> y`, keeping the sign, with `y` held between 0 and one less than the type's width.",
)


@dataclass(frozen=True)
class HalfBits(Primitive):
    """`Bitcast` between a half float and uint16. A kernel holds the first as a float, not bits."""

    dtype: DType

    host_only = True

    def infer(self, *operands: TensorType) -> TensorType:
        pair = operands[0].dtype, self.dtype
        if dtypes.uint16 not in pair or not any(dtype.is_half for dtype in pair):
            raise BadTypeError("It converts between float16 or bfloat16, and uint16.")
        return TensorType(self.dtype, operands[0].shape)

    def evaluate(self, *operands: np.ndarray) -> Any:
        return np.asarray(operands[0]).view(self.dtype.dtype)


def _same_bits(x: Tensor, dtype: DType) -> Tensor:
    if x.dtype is dtype or not (x.dtype.is_floating or dtype.is_floating):
        return as_type(x, dtype)
    return HalfBits(dtype)(x) if dtype.size == 2 else Bitcast(dtype)(x)


@composite("Bitcast")
def bitcast(input: Any, type: Any, name: str | None = None) -> Tensor:
    """The same bytes as another type, lowest first.

    A narrower type adds a last axis for the pieces, and a wider one takes such an axis away.
    """
    x, target = convert_to_tensor(input), dtypes.as_dtype(type)
    if target.is_bool or target.host_only or x.dtype.host_only:
        raise BadTypeError(f"The bytes of {x.dtype} cannot be read as {target}.")
    old, new = (dtypes.as_dtype(f"uint{8 * dtype.size}") for dtype in (x.dtype, target))
    bits = _same_bits(x, old)
    if old is not new:
        narrow, wide = sorted((old, new), key=lambda dtype: dtype.size)
        pieces = wide.size // narrow.size
        offsets = as_type(counted(pieces), wide) * (8 * narrow.size)
        if old is wide:
            bits = as_type(each.shift_right(ExpandDims(-1)(bits), offsets), narrow)
        else:
            message = f"The last axis has size {{}}, but a {target} takes {{}}."
            bits = provided_equal(bits, (1, *sizes_of(bits))[-1], pieces, message)
            bits = reduce_sum(each.shift_left(as_type(bits, wide), offsets), -1)
    return _same_bits(bits, target)


@composite("saturate_cast")
def saturate_cast(value: Any, dtype: Any, name: str | None = None) -> Tensor:
    """`cast`, with each element first brought into the new type's range."""
    x, target = convert_to_tensor(value), dtypes.as_dtype(dtype)
    if x.dtype.is_bool or target.is_bool or (x.dtype.is_floating and target.is_integer):
        return cast(x, target)
    number = float if x.dtype.is_floating else int
    if float(x.dtype.min) < float(target.min):
        x = maximum(x, number(target.min))
    if float(x.dtype.max) > float(target.max):
        x = minimum(x, number(target.max))
    return cast(x, target)


def _conversion(public: str, dtype: DType) -> Any:
    default_name = public.title().replace("_", "")
    return unary(public, default_name, lambda x: cast(x, dtype), f"`cast(x, {dtype})`.")


to_float, to_double = (
    _conversion("to_float", dtypes.float32),
    _conversion("to_double", dtypes.float64),
)
to_int32, to_int64 = _conversion("to_int32", dtypes.int32), _conversion("to_int64", dtypes.int64)
