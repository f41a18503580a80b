"""Reads a model, with its external data, and checks it."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError, Message
from onnx import TensorProto, numpy_helper

from dataflow.errors import (
    BadTypeError,
    DataLossError,
    InvalidArgumentError,
    NotFoundError,
    UnimplementedError,
)

M = TypeVar("M", bound=Message)

_HOLDERS = (
    onnx.GraphProto,
    onnx.FunctionProto,
    onnx.NodeProto,
    onnx.AttributeProto,
    onnx.SparseTensorProto,
    TensorProto,
)


class _DamageError(Exception):
    """What is wrong with the model."""


def read(source: Any) -> onnx.ModelProto:
    """A valid model with all its data inside, and its local functions inlined."""
    if isinstance(source, onnx.ModelProto):
        try:
            return _completed(source, None)
        except _DamageError as error:
            raise InvalidArgumentError(f"The model is not valid ONNX: {error}") from None
    if not isinstance(source, str | os.PathLike):
        raise BadTypeError(f"A model is a path or an onnx.ModelProto, not {source!r:.80}.")
    path = Path(source)
    try:
        return _completed(onnx.ModelProto.FromString(_bytes_of(path)), path)
    except (DecodeError, _DamageError) as error:
        raise DataLossError(f"{path} is damaged, or is no ONNX model: {error}") from None


def within(message: Message, kind: type[M]) -> Iterator[M]:
    """Every part of that kind, at any depth."""
    for field in message.DESCRIPTOR.fields:
        if field.message_type is None:
            continue
        held = getattr(message, field.name)
        if isinstance(held, Message):
            held = [held] if message.HasField(field.name) else []
        for part in held:
            if isinstance(part, kind):
                yield part
            if isinstance(part, _HOLDERS):
                yield from within(part, kind)


def copy_of(message: M) -> M:
    copy = type(message)()
    copy.CopyFrom(message)
    return copy


def _completed(model: onnx.ModelProto, path: Path | None) -> onnx.ModelProto:
    """External data comes last, since ONNX's own tools take no model of over 2 GB."""
    _check(model)
    if model.functions:
        try:
            model = onnx.inliner.inline_local_functions(model)
        except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
            raise _DamageError(error) from None
    for tensor in within(model, TensorProto):
        if tensor.data_location == TensorProto.EXTERNAL:
            _fill(tensor, path)
        try:
            numpy_helper.to_array(tensor)
        except (ValueError, TypeError, KeyError):
            raise _DamageError(f"The data of {tensor.name!r} does not fit its type.") from None
    return model


def _check(model: onnx.ModelProto) -> None:
    """Leaves unknown operators for the conversion to list, and external data for `_fill`."""
    if model.HasField("graph") and model.ir_version > onnx.IR_VERSION:
        raise UnimplementedError(
            f"The model has IR version {model.ir_version}, but the onnx package here reads up to "
            f"{onnx.IR_VERSION}. Upgrade it."
        )
    opset = next((x.version for x in model.opset_import if x.domain in ("", "ai.onnx")), None)
    model = copy_of(model)
    for tensor in within(model, TensorProto):
        if tensor.data_location == TensorProto.EXTERNAL:
            tensor.CopyFrom(TensorProto(name=tensor.name, data_type=tensor.data_type, dims=[0]))
    for holder in (model, *model.functions) if opset else ():
        holder.opset_import.add(domain="unknown", version=1)
    for node in within(model, onnx.NodeProto) if opset else ():
        if not isinstance(node.op_type, str):
            raise _DamageError("An operator's name is not text.")
        if node.op_type and not node.domain and not _is_defined(node.op_type, opset or 0):
            node.domain = "unknown"
    try:
        onnx.checker.check_model(model)
    except (onnx.checker.ValidationError, ValueError) as error:
        raise _DamageError(str(error).strip()) from None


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
        raise _DamageError(f"It does not say where the data of {tensor.name!r} is.") from None
    if offset < 0 or math.prod(tensor.dims) < 0:
        raise _DamageError(f"{tensor.name!r} has a negative offset or size.")
    tensor.raw_data = _bytes_of(file, offset, length)
    if len(tensor.raw_data) < length:
        raise _DamageError(f"{file} ends before the data of {tensor.name!r} does.")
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


def _bytes_of(path: Path, offset: int = 0, length: int = -1) -> bytes:
    try:
        if path.exists() and not path.is_file():
            raise InvalidArgumentError(f"{path} is not a file.")
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            file.seek(min(offset, size))
            return file.read(min(length, size) if length >= 0 else -1)
    except (FileNotFoundError, NotADirectoryError):
        raise NotFoundError(f"There is no file {path}.") from None
    except OSError as error:
        raise InvalidArgumentError(f"Cannot read {path}: {error.strerror}.") from None
