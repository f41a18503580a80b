"""Reads a model, with its external data, and checks it."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError, Message
from onnx import TensorProto, helper, numpy_helper

from dataflow.errors import (
    BadTypeError,
    DataLossError,
    InvalidArgumentError,
    UnimplementedError,
)
from dataflow.onnx import inlining
from dataflow.onnx.protos import DamageError, opset_of, put_in_order, within
from dataflow.support import file_kinds, limits
from dataflow.support.stored import reading

# A message holds less than 2 GiB.
_LARGEST_FILE = 1 << 31
# The checker takes a C int for it.
_NEWEST_OPSET = 1 << 30
_CHECKERS_ERRORS = onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError


def read(source: Any) -> onnx.ModelProto:
    """A valid model of our own, with all its data inside, and its local functions inlined."""
    if isinstance(source, onnx.ModelProto):
        try:
            return _completed(deepcopy(source), None)
        except DamageError as error:
            raise InvalidArgumentError(f"The model is not valid ONNX: {error}") from None
    if not isinstance(source, str | os.PathLike):
        raise BadTypeError(f"A model is a path or an onnx.ModelProto, not {source!r:.80}.")
    path = Path(source)
    try:
        return _completed(_parsed(path), path)
    except (DecodeError, DamageError) as error:
        with reading(path):
            file_kinds.refuse_other(path, file_kinds.ONNX, "an ONNX model")
        raise DataLossError(f"{path} is damaged, or is no ONNX model: {error}") from None


def _parsed(path: Path) -> onnx.ModelProto:
    with reading(path):
        size = path.stat().st_size
    if size >= _LARGEST_FILE:
        raise DamageError("It is past ONNX's limit of 2 GB.")
    return onnx.ModelProto.FromString(_bytes_of(path, 0, size))


def _completed(model: onnx.ModelProto, path: Path | None) -> onnx.ModelProto:
    """External data comes last, since ONNX's own tools take no model of over 2 GB."""
    if not all(isinstance(name, str) for name in _names(model)):
        raise DamageError("A name in it is not text.")
    imports = (x for holder in (model, *model.functions) for x in holder.opset_import)
    if not all(0 <= x.version < _NEWEST_OPSET for x in imports):
        raise DamageError("An opset's number is out of range.")
    if not opset_of(model) and (opset := max(map(opset_of, model.functions), default=0)):
        model.opset_import.add(domain="", version=opset)
    for graph in reversed(list(within(model, onnx.GraphProto))):
        put_in_order(graph)
    levels = inlining.levels_of(model)
    _check(model)
    model = inlining.inlined(model, levels)
    for tensor in within(model, TensorProto):
        try:
            if tensor.data_location == TensorProto.EXTERNAL:
                _fill(tensor, path)
            numpy_helper.to_array(tensor)
        except (ValueError, TypeError, KeyError, OverflowError):
            raise DamageError(f"The data of {tensor.name!r} does not fit its type.") from None
    dense = sum(_size_of(x.values, x.dims) for x in within(model, onnx.SparseTensorProto))
    limits.ONNX_SPARSE_BYTES.check(dense, "The model")
    return model


def _names(model: onnx.ModelProto) -> Iterator[str | bytes]:
    """Protocol buffers give bytes for a name that is not UTF-8."""
    for node in within(model, onnx.NodeProto):
        yield from (node.name, node.op_type, node.domain, *node.input, *node.output)
        yield from (x.name for x in node.attribute)
    for graph in within(model, onnx.GraphProto):
        sparse = (x.values for x in graph.sparse_initializer)
        yield from (x.name for x in (*graph.input, *graph.output, *graph.initializer, *sparse))
    for function in model.functions:
        yield from (function.domain, function.name, *function.input, *function.output)


def _size_of(tensor: TensorProto, sizes: Any) -> int:
    """In bytes, or for a packed type somewhat more."""
    return math.prod(sizes) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize


def _check(model: onnx.ModelProto) -> None:
    """Leaves unknown operators for the conversion to list, and tensors' data for later."""
    if model.HasField("graph") and model.ir_version > onnx.IR_VERSION:
        raise UnimplementedError(
            f"The model has IR version {model.ir_version}, but the onnx package here reads up to "
            f"{onnx.IR_VERSION}. Upgrade it."
        )
    if any(size < 0 for tensor in within(model, TensorProto) for size in tensor.dims):
        raise DamageError("A tensor has a negative size.")
    opset, model = opset_of(model), _without_weights(model)
    for tensor in [
        x for x in within(model, TensorProto) if x.data_location == TensorProto.EXTERNAL
    ]:
        tensor.CopyFrom(_emptied(tensor))
    for holder in (model, *model.functions) if opset else ():
        holder.opset_import.add(domain="unknown", version=1)
    for node in within(model, onnx.NodeProto) if opset else ():
        if node.op_type and not node.domain and not _is_defined(node.op_type, opset):
            node.domain = "unknown"
    try:
        onnx.checker.check_model(model)
    except _CHECKERS_ERRORS as error:
        raise DamageError(str(error).strip()) from None


def _without_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy, made without copying the data of the main graph's initializers."""

    def copy(source: Message, target: Message, but: str) -> None:
        for field, value in source.ListFields():
            if field.name == but:
                continue
            if isinstance(value, str | bytes | int):
                # Text that is not UTF-8 cannot be set, and does not concern the checker.
                setattr(target, field.name, "?" if isinstance(value, bytes) else value)
            else:
                getattr(target, field.name).MergeFrom(value)

    light = onnx.ModelProto()
    copy(model, light, "graph")
    copy(model.graph, light.graph, "initializer")
    if model.graph.initializer:
        light.graph.initializer.extend(map(_emptied, model.graph.initializer))
    return light


def _emptied(tensor: TensorProto) -> TensorProto:
    return TensorProto(name=tensor.name, data_type=tensor.data_type, dims=[0])


def _is_defined(operator: str, opset: int) -> bool:
    return onnx.defs.has(operator, opset) and not onnx.defs.get_schema(operator, opset).deprecated


def _fill(tensor: TensorProto, model: Path | None) -> None:
    if model is None:
        raise InvalidArgumentError(
            f"The data of {tensor.name!r} is in another file. Give the model's path, not its proto."
        )
    entries = {entry.key: entry.value for entry in tensor.external_data}
    try:
        offset, length = int(entries.get("offset", 0)), int(entries.get("length", -1))
        file = _beside(model, entries["location"])
    except (KeyError, ValueError, TypeError, RuntimeError):
        raise DamageError(f"It does not say where the data of {tensor.name!r} is.") from None
    # With no length, the data need not reach the end of a file that other tensors share.
    size = _size_of(tensor, tensor.dims)
    if offset < 0 or length > size:
        raise DamageError(f"The offset or the length of {tensor.name!r} is impossible.")
    tensor.raw_data = _bytes_of(file, offset, size if length < 0 else length)
    if len(tensor.raw_data) < length:
        raise DamageError(f"{file} ends before the data of {tensor.name!r} does.")
    tensor.data_location = TensorProto.DEFAULT
    del tensor.external_data[:]


def _beside(model: Path, location: str) -> Path:
    """A model that is itself a link, as in Hugging Face's cache, also has its target's folder."""
    file = (model.parent / location).resolve()
    folders = model.parent.resolve(), model.resolve().parent
    climbs = Path(location).is_absolute() or os.path.normpath(location).split(os.sep)[0] == ".."
    if climbs or not any(file.is_relative_to(folder) for folder in folders):
        raise InvalidArgumentError(
            f"{model} names the external data {location!r}, which is outside its folder."
        )
    return file


def _bytes_of(path: Path, offset: int, length: int) -> bytes:
    with reading(path):
        # Opening a pipe would wait for its writer.
        if path.exists() and not path.is_file():
            raise InvalidArgumentError(f"{path} is not a file.")
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            file.seek(min(offset, size))
            return file.read(min(length, size))
