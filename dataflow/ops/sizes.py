"""Shape and axis arguments, which may be ints, tensors or a mixture."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from dataflow import dtypes
from dataflow.core import shapes
from dataflow.core.shapes import Dimension, Size
from dataflow.core.tensor import Tensor
from dataflow.errors import BadTypeError, BadValueError
from dataflow.ir.evaluator import evaluate_primitive
from dataflow.primitives.elementwise import Cast, Elementwise, Function, maximum, minimum
from dataflow.primitives.movement import Concat, Reshape, SizeOf, Slice
from dataflow.primitives.shaping import ExpandDims, ShapeOf, Squeeze
from dataflow.primitives.sources import Constant, Iota

# Shape arithmetic is a few ops on short vectors. The rest is worked out once the feeds are known.
_DEEPEST = 10
_LONGEST = 64


def as_size(value: Any) -> Size:
    """An int where the value is known now, and otherwise an int64 scalar tensor."""
    if not isinstance(value, Tensor):
        return as_int(value)
    if not value.dtype.is_integer or value._type.shape not in ((), None):
        raise BadTypeError(f"A size is one integer, but '{value.name}' is {value._type}.")
    values, is_known = partly_known(value) or (None, False)
    return int(values) if values is not None and is_known else Cast(dtypes.int64)(value)


def as_sizes(value: Any) -> tuple[Size, ...]:
    if isinstance(value, Tensor) and value._type.shape != ():
        if value._type.rank != 1 or not value._type.is_fixed:
            raise BadValueError(
                f"A shape needs a known length, but '{value.name}' is {value._type}."
            )
        return tuple(as_size(size) for size in value)
    value = shapes.plain_sizes(value)
    listed = isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0
    return tuple(map(as_size, value if listed else [value]))


class VaryingValueError(BadValueError):
    """A number that must be known while building is known only in a run."""


def as_int(value: Any) -> int:
    if isinstance(value, Tensor):
        size = as_size(value)
        if isinstance(size, Tensor):
            raise VaryingValueError(f"The value of '{value.name}' must be known while building.")
        return size
    try:
        return operator.index(value)
    except TypeError:
        is_unknown = value is None or value is Dimension(None)
        advice = " Use df.shape(x)[axis] for a size that varies." if is_unknown else ""
        raise BadTypeError(f"Expected a whole number, but got {value!r:.80}.{advice}") from None


def as_axes(value: Any) -> tuple[int, ...] | None:
    return None if value is None else tuple(map(as_int, as_sizes(value)))


def positions_fit(x: Tensor, axis: int, dtype: dtypes.DType) -> list[Tensor]:
    """Refuse an axis whose positions would wrap in `dtype`: now, or by these ops in a run."""
    shape = x._type.shape
    size = shape[shapes.normal_axis(axis, len(shape))] if shape else None
    if size is None:
        return [] if dtype.size == 8 else [SizeOf((axis,), dtype)(x)]
    shapes.require_held(size - 1, dtype)
    return []


def larger(a: Size, b: Size) -> Size:
    return _either(maximum, a, b)


def smaller(a: Size, b: Size) -> Size:
    return _either(minimum, a, b)


def _either(choose: Function, a: Size, b: Size) -> Size:
    like = a if isinstance(a, Tensor) else b
    if not isinstance(like, Tensor):
        return int(choose.numpy(a, b))
    return choose(*(size if isinstance(size, Tensor) else like._like(size) for size in (a, b)))


def partly_known(
    tensor: Tensor, depth: int = _DEEPEST, *, folds: bool = True
) -> tuple[np.ndarray, np.ndarray] | None:
    """The elements of a piece of shape arithmetic, and which of them can be told now.

    With `folds` the caller builds on them, so those tensors can no longer be fed.
    """
    found = _evaluated(tensor, depth, folds)
    if folds and found and found[1].any():
        tensor.op._was_folded = True
    return found


def _evaluated(tensor: Tensor, depth: int, folds: bool) -> tuple[np.ndarray, np.ndarray] | None:
    primitive, type = tensor.op._primitive, tensor._type
    if isinstance(primitive, Constant):
        return primitive.value, np.ones(type.shape, bool)
    if not (depth and type.is_fixed and type.rank <= 1 and type.size <= _LONGEST):
        return None
    if isinstance(primitive, Iota) and isinstance(primitive.start, int):
        return primitive.evaluate(), np.ones(type.shape, bool)
    if isinstance(primitive, ShapeOf | SizeOf):
        x = tensor.op.inputs[0]._type
        sizes = np.array(primitive.value(x) if isinstance(primitive, SizeOf) else x.shape, object)
        is_known = np.not_equal(sizes, np.array(None))
        return np.where(is_known, sizes, 1).astype(np.int64), np.asarray(is_known)
    if isinstance(primitive, Squeeze | ExpandDims | Reshape):
        primitive = Reshape(type.shape)
    elif not isinstance(primitive, Slice | Concat | Elementwise):
        return None
    if not all(x._type.is_fixed and x._type.size <= _LONGEST for x in tensor.op.inputs):
        return None
    parts = [
        partly_known(x, depth - 1, folds=folds)
        or (np.ones(x._type.shape, x.dtype), np.zeros(x._type.shape, bool))
        for x in tensor.op.inputs
    ]
    operands, masks = zip(*parts, strict=True)
    if isinstance(primitive, Elementwise):
        mask = np.all(np.broadcast_arrays(*masks), axis=0)
    else:
        mask = primitive.evaluate(*masks)
    return evaluate_primitive(primitive, type, operands), np.asarray(mask)
