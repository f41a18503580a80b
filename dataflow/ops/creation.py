"""Ops that make tensors: constants, placeholders, fills and ranges."""

from __future__ import annotations

from typing import Any

import numpy as np

from dataflow import dtypes
from dataflow.core.graph import get_default_graph
from dataflow.core.shapes import TensorShape, TensorType, as_shape, describe
from dataflow.core.sparse import IndexedSlices
from dataflow.core.tensor import Tensor
from dataflow.dtypes import as_dtype, to_array
from dataflow.errors import BadTypeError, BadValueError
from dataflow.ops.composite import composite, graph_of
from dataflow.ops.sizes import as_sizes
from dataflow.primitives.movement import Broadcast, Concat
from dataflow.primitives.shaping import BroadcastLike, ExpandDims, Identity
from dataflow.primitives.sources import Constant
from dataflow.primitives.state import Placeholder


@composite("Const")
def constant(value: Any, dtype: Any = None, shape: Any = None, name: str | None = None) -> Tensor:
    """A tensor that holds a copy of `value`. With `shape`, it is reshaped, or one number fills."""
    if isinstance(value, TensorShape):
        value = np.array(value.as_list(), np.int32 if value.is_fully_defined() else object)
    # Scripts write -1e9 for the infinity of a mask, in float16 too.
    array = np.array(to_array(value, None if dtype is None else as_dtype(dtype), overflows=True))
    sizes = array.shape if shape is None else as_sizes(shape)
    if array.size == 1 and sizes != array.shape:
        return fill(sizes, array.reshape(()))
    if array.size != np.prod(sizes):
        raise BadValueError(f"{array.size} values cannot take the shape {describe(sizes)}.")
    array = array.reshape(sizes)
    array.flags.writeable = False
    return get_default_graph()._add(Constant(array))


def convert_to_tensor(value: Any, dtype: Any = None, name: str | None = None) -> Tensor:
    """A tensor as it is; a list that holds tensors, stacked; anything else as a constant."""
    if isinstance(value, IndexedSlices):
        value = value._dense()
    if isinstance(value, Tensor):
        if dtype is not None and value.dtype is not as_dtype(dtype):
            raise BadTypeError(
                f"The element types differ: expected {as_dtype(dtype)}, but '{value.name}' is "
                f"{value.dtype}. Convert it with df.cast."
            )
        return value
    inner = _first_tensor(value)
    if inner is None:
        return constant(value, dtype, name=name)
    with inner.graph.as_default():
        rows = (convert_to_tensor(row, dtype or inner.dtype) for row in value)
        return Concat(0)(*map(ExpandDims(0), rows))


def convert_together(*values: Any) -> list[Tensor]:
    """Convert the operands of one op. Plain values take the type of the tensors among them."""
    typed = [v for v in values if isinstance(v, Tensor | IndexedSlices)]
    with graph_of(values).as_default():
        first = typed[0] if typed else convert_to_tensor(values[0])
        if not typed:
            values = (first, *values[1:])
        return [
            value if isinstance(value, Tensor) else convert_to_tensor(value, first.dtype)
            for value in values
        ]


def of_rank(x: Tensor, rank: int) -> Tensor:
    """`x`, which a run checks to have that many axes, if its rank is unknown."""
    return Identity((None,) * rank)(x) if x._type.shape is None else x


def _first_tensor(value: Any) -> Tensor | None:
    if isinstance(value, list | tuple):
        return next((found for item in value if (found := _first_tensor(item)) is not None), None)
    return value if isinstance(value, Tensor) else None


@composite("Placeholder")
def placeholder(dtype: Any, shape: Any = None, name: str | None = None) -> Tensor:
    """A tensor that is fed in each run. A size of None may vary; with no shape, so may the rank."""
    return get_default_graph()._add(Placeholder(TensorType(as_dtype(dtype), as_shape(shape))))


@composite("PlaceholderWithDefault")
def placeholder_with_default(input: Any, shape: Any, name: str | None = None) -> Tensor:
    """A placeholder that has the value `input` when it is not fed."""
    result = Identity(as_shape(shape))(convert_to_tensor(input))
    result._type = result._type.with_shape(as_shape(shape))
    return result


@composite("Fill")
def fill(dims: Any, value: Any, name: str | None = None) -> Tensor:
    """A tensor of shape `dims` that holds one value."""
    return Broadcast(as_sizes(dims))(Identity(())(convert_to_tensor(value)))


@composite("zeros")
def zeros(shape: Any, dtype: Any = dtypes.float32, name: str | None = None) -> Tensor:
    """A tensor of zeros."""
    return Broadcast(as_sizes(shape))(constant(0, dtype))


@composite("ones")
def ones(shape: Any, dtype: Any = dtypes.float32, name: str | None = None) -> Tensor:
    """A tensor of ones."""
    return Broadcast(as_sizes(shape))(constant(1, dtype))


@composite("zeros_like", optimize=None, input="tensor")
def zeros_like(tensor: Any, dtype: Any = None, name: str | None = None) -> Tensor:
    """Zeros in the shape of `tensor`."""
    return _filled_like(convert_to_tensor(tensor), 0, dtype)


@composite("ones_like", optimize=None, input="tensor")
def ones_like(tensor: Any, dtype: Any = None, name: str | None = None) -> Tensor:
    """Ones in the shape of `tensor`."""
    return _filled_like(convert_to_tensor(tensor), 1, dtype)


def _filled_like(like: Tensor, value: int, dtype: Any) -> Tensor:
    element = constant(value, like.dtype if dtype is None else dtype)
    if like._type.is_fixed:
        return Broadcast(like._type.shape)(element)
    return BroadcastLike()(element, like)
