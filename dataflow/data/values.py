"""Turns what users give into elements, and finds their types."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dataflow.core import shapes
from dataflow.core.shapes import TensorType
from dataflow.core.tensor import Tensor
from dataflow.data.pipe import Element
from dataflow.dtypes import as_dtype, kind_of, to_array
from dataflow.errors import BadTypeError, BadValueError
from dataflow.support import nest

# How many elements are looked at where no types are declared.
SAMPLED = 8


def components(value: Any) -> Any:
    """Tuples and dicts hold components. So does a list of arrays, as a DataLoader gives."""
    if isinstance(value, list) and value and all(map(_is_component, value)):
        value = tuple(value)
    return nested(value)


def nested(value: Any, depth: int = 0) -> Any:
    """Tuples and dicts hold components, and each of those becomes an array or stays a tensor."""
    if isinstance(value, Mapping):
        return {key: nested(item, nest.deeper(depth)) for key, item in value.items()}
    if isinstance(value, tuple):
        items = [nested(item, nest.deeper(depth)) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return value if isinstance(value, Tensor) else to_array(value)


def _is_component(value: Any) -> bool:
    return isinstance(value, Mapping) or (
        hasattr(value, "shape") and not isinstance(value, np.generic)
    )


def type_of(value: np.ndarray | Tensor) -> TensorType:
    return (
        value._type if isinstance(value, Tensor) else TensorType(as_dtype(value.dtype), value.shape)
    )


def common_types(samples: Sequence[Any], source: str) -> Any:
    """The types of some values from `components`, with None for each size that varies."""
    if not samples:
        raise BadValueError(f"{source} gave no element, so the types of its elements are unknown.")
    if len(set(map(nest.outline, samples))) > 1:
        raise BadValueError(f"The elements of {source} are not all nested alike.")
    types = []
    for arrays in zip(*map(nest.flatten, samples), strict=True):
        kinds = {array.dtype for array in arrays if array.size} or {arrays[0].dtype}
        # Python writes some floats as ints, which says nothing about the rest.
        floats = [kind for kind in kinds if kind_of(kind) == "f"]
        dtype = as_dtype(np.result_type(*(floats or kinds)))
        sizes = [set(each) for each in zip(*(array.shape for array in arrays), strict=False)]
        shape = tuple(each.pop() if len(each) == 1 else None for each in sizes)
        types.append(TensorType(dtype, shape if len({x.ndim for x in arrays}) == 1 else None))
    return nest.pack_as(samples[0], types)


def covering(one: TensorType, other: TensorType) -> TensorType:
    return one.with_shape(shapes.either_shape(one.shape, other.shape))


def element(value: Any, types: Any, source: str, *, check_shapes: bool) -> Element:
    """A user's value as an element of these types."""
    try:
        pairs = nest.paired(types, value, lambda part: BadValueError(f"It is {part!r:.80}."))
        arrays = [to_array(x, type.dtype) for type, x in pairs]
        for array, type in zip(arrays, nest.flatten(types), strict=True) if check_shapes else ():
            shapes.merge(type.shape, array.shape)
    except (BadValueError, BadTypeError) as error:
        described = nest.map_leaves(str, types)
        raise error.__class__(f"An element of {source} is not {described}. {error}") from None
    return arrays
