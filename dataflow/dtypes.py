"""Element types, and conversions to them."""

from __future__ import annotations

import builtins
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import ml_dtypes
import numpy as np

from dataflow.api.namespaces import publish
from dataflow.errors import BadTypeError, BadValueError
from dataflow.support.conversion import as_numpy

if TYPE_CHECKING:
    from dataflow.ops.bits import saturate_cast
    from dataflow.ops.complex_numbers import complex
    from dataflow.ops.math import cast

__all__ = [
    "DType",
    "as_dtype",
    "bfloat16",
    "bool",
    "cast",
    "complex",
    "complex64",
    "complex128",
    "double",
    "float16",
    "float32",
    "float64",
    "half",
    "int8",
    "int16",
    "int32",
    "int64",
    "saturate_cast",
    "string",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
]


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """The type of a tensor's elements. It equals its NumPy type and its name."""

    dtype: np.dtype[Any]  # NumPy reads this attribute, so a DType serves wherever it takes a dtype.

    @cached_property
    def name(self) -> str:
        """Such as "float32"."""
        return "string" if self.dtype.kind == "O" else self.dtype.name

    @cached_property
    def size(self) -> int:
        """The bytes of one element."""
        return self.dtype.itemsize

    @property
    def as_numpy_dtype(self) -> type:
        """NumPy's scalar type."""
        return self.dtype.type

    @property
    def base_dtype(self) -> DType:
        """The type itself: no type is a reference."""
        return self

    @cached_property
    def is_floating(self) -> builtins.bool:
        """Whether it is a real floating-point type."""
        return kind_of(self.dtype) == "f"

    @cached_property
    def is_half(self) -> builtins.bool:
        """Whether it is float16 or bfloat16, which are stored as such and summed in float32."""
        return self.is_floating and self.size == 2

    @property
    def is_integer(self) -> builtins.bool:
        """Whether it is an integer type, signed or not."""
        return self.dtype.kind in "iu"

    @property
    def is_unsigned(self) -> builtins.bool:
        """Whether it is an unsigned integer type."""
        return self.dtype.kind == "u"

    @property
    def is_bool(self) -> builtins.bool:
        """Whether it is `bool`."""
        return self.dtype.kind == "b"

    @property
    def is_complex(self) -> builtins.bool:
        """Whether it is a complex type."""
        return self.dtype.kind == "c"

    @cached_property
    def host_only(self) -> builtins.bool:
        """No device holds such elements: they stay in the driver, and in host ops."""
        return self.dtype.kind in "cO"

    @property
    def min(self) -> Any:
        """The lowest finite value."""
        return (finfo(self) if self.is_floating else np.iinfo(self.dtype)).min

    @property
    def max(self) -> Any:
        """The highest finite value."""
        return (finfo(self) if self.is_floating else np.iinfo(self.dtype)).max

    def __eq__(self, other: object) -> builtins.bool:
        try:
            return self is as_dtype(other)
        except TypeError:
            return False

    def __hash__(self) -> int:
        return self.dtype.num

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)

    def __repr__(self) -> str:
        return self.name


bool = DType(np.dtype("bool"))
int8, int16, int32, int64 = (DType(np.dtype(f"int{bits}")) for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (DType(np.dtype(f"uint{bits}")) for bits in (8, 16, 32, 64))
float16, float32, float64 = (DType(np.dtype(f"float{bits}")) for bits in (16, 32, 64))
half, double = float16, float64
bfloat16 = DType(np.dtype(ml_dtypes.bfloat16))

_INTEGERS = (int8, int16, int32, int64, uint8, uint16, uint32, uint64)
ALL = (bool, *_INTEGERS, float16, bfloat16, float32, float64)

# Each element of a string tensor is a `bytes`.
string = DType(np.dtype(object))
complex64, complex128 = DType(np.dtype("complex64")), DType(np.dtype("complex128"))
HOST_ONLY = (string, complex64, complex128)

_BY_NUMPY = {dtype.dtype: dtype for dtype in ALL + HOST_ONLY}
_BY_NAME = {dtype.name: dtype for dtype in ALL + HOST_ONLY}
_BY_NAME |= {"float": float32, "half": float16, "object": string, "str": string, "bytes": string}


def as_dtype(type_value: Any) -> DType:
    """Return the DType for a DType, a NumPy type or a name. `float` and "float" mean float32."""
    if isinstance(type_value, DType):
        return type_value
    if isinstance(type_value, np.dtype) and type_value in _BY_NUMPY:
        return _BY_NUMPY[type_value]
    if type_value is float:
        return float32
    try:
        named = isinstance(type_value, str) and type_value in _BY_NAME
        return _BY_NAME[type_value if named or type_value is None else np.dtype(type_value).name]
    except (KeyError, TypeError, ValueError):
        raise BadTypeError(
            f"{type_value!s:.80} is not an element type. The types are "
            f"{', '.join(map(str, ALL + HOST_ONLY))}."
        ) from None


def kind_of(dtype: DType | np.dtype[Any]) -> str:
    """NumPy's letter for the kind of type, but "f" for bfloat16, which NumPy calls opaque."""
    numpy = dtype.dtype if isinstance(dtype, DType) else dtype
    return "f" if numpy.type is ml_dtypes.bfloat16 else numpy.kind


def finfo(dtype: DType | np.dtype[Any]) -> Any:
    """`np.finfo`, for bfloat16 too."""
    return ml_dtypes.finfo(np.dtype(dtype))


def to_array(
    value: Any, dtype: DType | None = None, *, overflows: builtins.bool = False
) -> np.ndarray:
    """Convert a user's value to a row-major array, refusing to change what a number means.

    Without `dtype`, arrays keep their type, and Python's numbers become float32 or, where they
    fit, int32. Floats may lose precision, but no fraction is cut off and no integer wraps. A finite
    number becomes infinite only with `overflows`.
    """
    try:
        array = as_numpy(value)
    except BadValueError:
        raise
    except ValueError as error:
        raise BadValueError(f"The value is not a rectangular array: {error}") from None
    if dtype is string or (dtype is None and array.dtype.kind in "SUO"):
        return _strings(value, "strings" if dtype else "numbers or strings")
    if array.dtype.kind == "c" and (dtype is None or dtype.is_complex):
        return _rounded(array, dtype.dtype if dtype else array.dtype, overflows)
    if kind_of(array.dtype) not in "biuf":
        raise BadTypeError(f"Expected numbers, but got {value!r:.80}.")
    if dtype is None:
        dtype = as_dtype(array.dtype) if hasattr(value, "dtype") else _python_default(array)
    if array.dtype == dtype.dtype:
        return np.asarray(array, order="C")
    if array.dtype == bfloat16.dtype:
        array = array.astype(np.float32)
    if dtype.is_floating or dtype.is_complex:
        return _rounded(array, dtype.dtype, overflows)
    with np.errstate(invalid="ignore"):
        converted = np.asarray(array, dtype.dtype, order="C")
    changed = converted != array
    if changed.any():
        raise BadTypeError(
            f"The {array.dtype} value {array[changed].flat[0]} cannot be held by {dtype}."
        )
    return converted


def _rounded(array: np.ndarray, dtype: np.dtype, overflows: builtins.bool) -> np.ndarray:
    try:
        with np.errstate(over=None if overflows else "raise"):
            rounded = np.asarray(array, dtype, order="C")
        # Rounding to bfloat16 does not always raise the processor's flag.
        may_have_overflowed = dtype == bfloat16.dtype and not overflows
        if may_have_overflowed and (np.isinf(rounded) & np.isfinite(array)).any():
            raise FloatingPointError
        return rounded
    except FloatingPointError:
        finite = array[np.isfinite(array)]
        raise BadTypeError(
            f"The value {finite[np.abs(finite).argmax()]} cannot be held by {dtype}, whose largest "
            f"is {float(finfo(dtype).max):.5g}. Scale or clip it, or use a wider type."
        ) from None


def _strings(value: Any, expected: str) -> np.ndarray:
    """Text is encoded as UTF-8. NumPy's own string types would drop trailing zero bytes."""
    array = np.array(value, object, order="C")
    flat = array.reshape(-1)
    for position, item in enumerate(flat):
        if not isinstance(item, str | bytes):
            raise BadTypeError(f"Expected {expected}, but got {value!r:.80}.")
        flat[position] = item.encode() if isinstance(item, str) else bytes(item)
    return array


def _python_default(array: np.ndarray) -> DType:
    if kind_of(array.dtype) == "f":
        return float32
    if array.dtype.kind == "i" and int32.min <= array.min() and array.max() <= int32.max:
        return int32
    return as_dtype(array.dtype)


publish(
    __name__,
    cast="dataflow.ops.math",
    complex="dataflow.ops.complex_numbers",
    saturate_cast="dataflow.ops.bits",
)
