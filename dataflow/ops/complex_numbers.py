"""Complex numbers, carried as pairs of real tensors.

No device holds a complex type. So each op here takes its operand apart, computes on the parts, and
joins them again. Taking apart undoes a join, so the joins in between are never run, and values and
gradients stay on the devices.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from dataflow import dtypes
from dataflow.core import shapes
from dataflow.core.shapes import TensorType
from dataflow.core.tensor import Tensor
from dataflow.dtypes import DType
from dataflow.errors import BadTypeError
from dataflow.ops.composite import composite
from dataflow.ops.creation import constant, convert_to_tensor, convert_together, zeros_like
from dataflow.ops.precision import as_type
from dataflow.primitives import elementwise as each
from dataflow.primitives.base import Emit, Primitive, require_kinds
from dataflow.primitives.elementwise import Cast, select
from dataflow.primitives.indexing import Gather
from dataflow.primitives.shaping import ExpandDims, Identity, Squeeze
from dataflow.primitives.sources import Constant

if TYPE_CHECKING:
    from dataflow.ir.nodes import Node

Pair = tuple[Tensor, Tensor]

_COMPLEX = {dtypes.float32: dtypes.complex64, dtypes.float64: dtypes.complex128}
_REAL = {whole: part for part, whole in _COMPLEX.items()}
# How many rearranging ops are looked through for a join. Beyond that the driver does the work.
_DEEPEST = 12


@dataclass(frozen=True)
class Complex(Primitive):
    """(real part, imaginary part) -> complex numbers. The parts have one shape."""

    def infer(self, *operands: TensorType) -> TensorType:
        require_kinds("f", *operands)
        real, imaginary = operands
        if real.dtype not in _COMPLEX:
            raise BadTypeError(f"It takes float32 or float64, not {real.dtype}.")
        return TensorType(_COMPLEX[real.dtype], shapes.merge(real.shape, imaginary.shape))

    def evaluate(self, *operands: np.ndarray) -> Any:
        result = np.array(operands[0], np.result_type(operands[0], np.complex64))
        result.imag = operands[1]
        return result

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        return parts(grad)[index]


@dataclass(frozen=True)
class Part(Primitive):
    imaginary: bool

    def infer(self, *operands: TensorType) -> TensorType:
        require_kinds("c", *operands)
        return TensorType(_REAL[operands[0].dtype], operands[0].shape)

    def evaluate(self, *operands: np.ndarray) -> Any:
        return np.array(operands[0].imag if self.imaginary else operands[0].real, order="C")

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        zeros = zeros_like(grad)
        return Complex()(zeros, grad) if self.imaginary else Complex()(grad, zeros)

    def lower(self, emit: Emit, *operands: Node) -> Node:
        (z,) = operands
        return z.inputs[self.imaginary] if isinstance(z.primitive, Complex) else emit(self, z)


def parts(z: Tensor, depth: int = _DEEPEST) -> Pair:
    """The real and the imaginary part of any numbers."""
    if not z.dtype.is_complex:
        return z, zeros_like(z)
    found = _from_operands(z, depth) if depth and not z.op.control_inputs else None
    z.op._was_folded |= found is not None
    return found or (Part(False)(z), Part(True)(z))


def _from_operands(z: Tensor, depth: int) -> Pair | None:
    primitive, operands = z.op._primitive, z.op.inputs
    if isinstance(primitive, Complex):
        real, imaginary = (Identity(z._type.shape)(x) for x in operands)
    elif isinstance(primitive, Constant):
        real, imaginary = constant(primitive.value.real), constant(primitive.value.imag)
    elif isinstance(primitive, Cast):
        real, imaginary = (as_type(x, _REAL[z.dtype]) for x in parts(operands[0], depth - 1))
    elif primitive.moves_only or isinstance(primitive, Gather | Squeeze | ExpandDims):
        pairs = [parts(x, depth - 1) if x.dtype.is_complex else (x, x) for x in operands]
        real, imaginary = (primitive(*each) for each in zip(*pairs, strict=True))
    elif type(primitive) is Identity and z.op._origin.kind != "placeholder_with_default":
        real, imaginary = map(primitive, parts(operands[0], depth - 1))
    else:
        return None
    return real, imaginary


def real_type(dtype: DType) -> DType:
    return _REAL.get(dtype, dtype)


@composite("Complex")
def complex(real: Any, imag: Any, name: str | None = None) -> Tensor:
    """Complex numbers from their two parts, which are float32 or float64 and broadcast."""
    x, y = convert_together(real, imag)
    require_kinds("f", x._type, y._type)
    if x._type.is_fixed and x._type == y._type:
        return Complex()(x, y)
    return Complex()(x - zeros_like(y), y - zeros_like(x))


@composite("Real")
def real(input: Any, name: str | None = None) -> Tensor:
    """The real part of each element."""
    return parts(convert_to_tensor(input))[0]


@composite("Imag")
def imag(input: Any, name: str | None = None) -> Tensor:
    """The imaginary part of each element, which for a real one is zero."""
    return parts(convert_to_tensor(input))[1]


@composite("Conj")
def conj(x: Any, name: str | None = None) -> Tensor:
    """The complex conjugate of each element."""
    z = convert_to_tensor(x)
    if not z.dtype.is_complex:
        return z
    a, b = parts(z)
    return Complex()(a, -b)


@composite("Angle")
def angle(input: Any, name: str | None = None) -> Tensor:
    """The argument of each element, in [-pi, pi]. At zero it is zero, and so is its gradient."""
    a, b = parts(convert_to_tensor(input))
    is_zero = _is_zero(a) & _is_zero(b)
    return each.atan2(select(is_zero, 0, b), select(is_zero, 1, a))


def _is_zero(x: Tensor) -> Tensor:
    return each.equal(x, x._like(0))


def _scaled(z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A factor, and the parts divided by it, so that their squares neither overflow nor vanish."""
    a, b = parts(z)
    largest = Identity(differentiable=False)(each.maximum(abs(a), abs(b)))
    factor = select((largest > 0) & (largest < np.inf), largest, 1)
    return factor, a / factor, b / factor


def _magnitude(z: Tensor) -> Tensor:
    """Its gradient at zero is zero, so that silence in a spectrogram does no harm."""
    factor, a, b = _scaled(z)
    squares = a * a + b * b
    is_zero = _is_zero(squares)
    return select(is_zero, 0, factor * each.sqrt(select(is_zero, 1, squares)))


def _part_by_part(function: Primitive) -> Callable[..., Tensor]:
    def build(*operands: Tensor) -> Tensor:
        require_kinds("c", *(x._type for x in operands))
        return Complex()(*(function(*x) for x in zip(*map(parts, operands), strict=True)))

    return build


def _multiply(x: Tensor, y: Tensor) -> Tensor:
    require_kinds("c", x._type, y._type)
    (a, b), (c, d) = parts(x), parts(y)
    return Complex()(a * c - b * d, a * d + b * c)


def _divide(x: Tensor, y: Tensor) -> Tensor:
    require_kinds("c", x._type, y._type)
    (a, b), (factor, c, d) = parts(x), _scaled(y)
    divisor = (c * c + d * d) * factor
    return Complex()((a * c + b * d) / divisor, (b * c - a * d) / divisor)


def _exp(z: Tensor) -> Tensor:
    a, b = parts(z)
    size = each.exp(a)
    return Complex()(size * each.cos(b), size * each.sin(b))


# The elementwise ops that take complex operands, by their public names.
ARITHMETIC: dict[str, Callable[..., Tensor]] = {
    "abs": _magnitude,
    "add": _part_by_part(each.add),
    "divide": _divide,
    "exp": _exp,
    "multiply": _multiply,
    "negative": _part_by_part(each.negative),
    "realdiv": _divide,
    "square": lambda z: _multiply(z, z),
    "subtract": _part_by_part(each.subtract),
}
