"""ONNX's types, tensors and attributes in our terms."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from dataflow import dtypes
from dataflow.core.shapes import Shape, TensorType
from dataflow.dtypes import DType

_DTYPES: dict[int, DType] = {helper.np_dtype_to_tensor_dtype(x.dtype): x for x in dtypes.ALL}
FLOATS = {code for code, dtype in _DTYPES.items() if dtype.is_floating}


class UnsupportedError(Exception):
    """Something in a model that we cannot run. Its text is one item of the refusal."""


def dtype_of(code: int) -> DType:
    if code not in _DTYPES:
        is_named = code in TensorProto.DataType.values()
        name = TensorProto.DataType.Name(code).lower() if is_named else f"number {code}"
        raise UnsupportedError(f"type {name}")
    return _DTYPES[code]


def code_of(dtype: DType) -> int:
    return helper.np_dtype_to_tensor_dtype(dtype.dtype)


def shape_of(declared: onnx.TypeProto) -> Shape:
    """A size that has a name, or none, may vary. So may a negative one, as some exporters write."""
    if not declared.tensor_type.HasField("shape"):
        return None
    return tuple(
        size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else None
        for size in declared.tensor_type.shape.dim
    )


def type_of(declared: onnx.TypeProto) -> TensorType:
    if not declared.HasField("tensor_type"):
        kind = (declared.WhichOneof("value") or "undefined").removesuffix("_type")
        raise UnsupportedError(f"type {kind}, as an input or an output")
    return TensorType(dtype_of(declared.tensor_type.elem_type), shape_of(declared))


def declaration_of(type: TensorType) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(code_of(type.dtype), type.shape)


def array_of(tensor: TensorProto | onnx.SparseTensorProto) -> np.ndarray:
    if isinstance(tensor, TensorProto):
        dtype_of(tensor.data_type)
        # The onnx package would look for the file in the working folder.
        if tensor.data_location == TensorProto.EXTERNAL:
            raise UnsupportedError(f"external data that was not loaded, for {tensor.name!r}")
        return numpy_helper.to_array(tensor)
    values, positions = array_of(tensor.values), array_of(tensor.indices)
    dense = np.zeros(tuple(tensor.dims), values.dtype)
    if positions.ndim == 1:
        dense.flat[positions] = values
    else:
        dense[tuple(positions.T)] = values
    return dense


class Arrays:
    """`array_of`, done once for each tensor. It keeps the whole model alive."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[object, np.ndarray]] = {}

    def __call__(self, tensor: TensorProto | onnx.SparseTensorProto) -> np.ndarray:
        if id(tensor) not in self._known:
            self._known[id(tensor)] = tensor, array_of(tensor)
        return self._known[id(tensor)][1]


def value_of_attribute(attribute: AttributeProto) -> Any:
    """Text as str, a tensor as an array, and a list as a tuple."""

    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(plain, value))
        if isinstance(value, TensorProto | onnx.SparseTensorProto):
            return array_of(value)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    return plain(helper.get_attribute_value(attribute))
