"""What a saved model's file holds, with the bounds that a reader checks. See docs/formats.md.

The file is a checkpoint, and so is written atomically and checksummed. One of its tensors is the
graph, as JSON. Ops and bodies refer to one another by their positions in their lists.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta, Struct

from dataflow import dtypes
from dataflow.core.shapes import TensorType
from dataflow.errors import DataLossError, NotFoundError
from dataflow.primitives.lists import ListType
from dataflow.support import limits, stored
from dataflow.support.file_arrays import FileArray, as_numpy
from dataflow.support.stored import Count
from dataflow.train import checkpoints
from dataflow.train.saver import HoldsVariables
from dataflow.train.tensor_files import Layout

VERSION = 1
FILE = "saved_model.safetensors"
_GRAPH = ":graph"

Positive = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Name = Annotated[str, Meta(pattern=r"\A[^:]+\Z")]
# For a list with an item for each axis.
RANKED = Meta(max_length=limits.RANK.most)
Shape = tuple[Count | None, ...] | None


class Record(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class Type(Record, frozen=True):
    dtype: str
    shape: Shape
    # How many lists deep its tensors lie.
    depth: Annotated[int, Meta(ge=0, le=4 * limits.CONTROL_FLOW.most)] = 0

    @classmethod
    def of(cls, type: TensorType) -> Type:
        return cls(type.dtype.name, type.shape, getattr(type, "depth", 0))

    def restored(self) -> TensorType:
        dtype = dtype_named(self.dtype)
        type = TensorType(dtype, self.shape)
        limits.check_type(type)
        return ListType(dtype, self.shape, self.depth) if self.depth else type


class Op(Record, frozen=True):
    name: Name
    op: str
    # What messages call it: the public function that made it.
    label: str
    type: Type | None = None
    inputs: tuple[Count, ...] = ()
    after: tuple[Count, ...] = ()
    attributes: dict[str, msgspec.Raw] = msgspec.field(default_factory=dict)
    body: Count | None = None
    gradient_of: str | None = None
    # Others were built around its value, so it cannot be fed.
    is_fixed: bool = False


class Body(Record, frozen=True):
    parent: Count | None = None
    parameters: tuple[Count, ...] = ()
    results: tuple[Count, ...] = ()
    effects: tuple[Count, ...] = ()


class Model(Record, frozen=True):
    inputs: dict[str, Count]
    outputs: dict[str, Count]
    ops: tuple[Op, ...]
    bodies: tuple[Body, ...] = ()


class _Metadata(Struct):
    saved_model: stored.Version


def dtype_named(name: str) -> dtypes.DType:
    return {dtype.name: dtype for dtype in dtypes.ALL + dtypes.HOST_ONLY}[name]


def key_of(name: str) -> str:
    """The tensor that holds an op's value."""
    return f"{name}:value"


def tensors_for(name: str, value: np.ndarray) -> dict[str, np.ndarray]:
    """An op's value, in the types that safetensors has."""
    if value.dtype.kind == "O":
        lengths = np.array([len(item) for item in value.flat], np.int64).reshape(value.shape)
        joined = np.frombuffer(b"".join(value.flat), np.uint8)
        return {key_of(name): joined, f"{name}:lengths": lengths}
    if value.dtype.kind == "c":
        value = np.stack([value.real, value.imag], -1)
    return {key_of(name): np.asarray(value, order="C")}


def value_from(tensors: Mapping[str, np.ndarray], name: str, type: TensorType) -> np.ndarray:
    value = tensors[key_of(name)]
    if type.dtype is dtypes.string:
        lengths, joined = tensors[f"{name}:lengths"], value.tobytes()
        sizes = lengths.ravel().tolist()
        if min(sizes, default=0) < 0 or sum(sizes) != len(joined):
            raise ValueError("its strings' lengths do not add up")
        pieces = (
            joined[end - size : end] for size, end in zip(sizes, lengths.cumsum(), strict=True)
        )
        value = np.array(list(pieces), object).reshape(lengths.shape)
    elif type.dtype.is_complex:
        value = value.view(type.dtype.dtype).squeeze(-1)
    if (value.dtype, value.shape) != (type.dtype.dtype, type.shape):
        raise ValueError(f"its value is {value.dtype}{list(value.shape)}, not {type}")
    value.flags.writeable = False
    return value


def write(
    folder: Path,
    model: Model,
    tensors: Mapping[str, np.ndarray],
    variables: Sequence[str],
    sess: HoldsVariables,
) -> None:
    """The values of `variables` go from `sess` straight into the file."""

    def fill(arrays: Mapping[str, FileArray]) -> None:
        sess._copy_from_variables({name: arrays[key_of(name)] for name in variables})

    graph = np.frombuffer(msgspec.json.encode(model), np.uint8)
    limits.JSON_BYTES.check(graph.size, "The model's graph")
    layouts = {x: Layout(tensors[x].shape, tensors[x].dtype) for x in map(key_of, variables)}
    contents = checkpoints.Contents(
        {_GRAPH: graph, **tensors, **layouts}, metadata={"saved_model": VERSION}, fill=fill
    )
    checkpoints.write_alone(folder / FILE, contents)


def file_at(path: Path) -> Path:
    with stored.reading(path):
        file = path if path.is_file() else path / FILE
        if not file.is_file():
            theirs = (path / "saved_model.pb").is_file()
            advice = " TensorFlow's own files are not read: convert the model to ONNX." * theirs
            raise NotFoundError(f"There is no saved model at {path}.{advice}")
    return file


def read(file: Path) -> tuple[Model, Mapping[str, np.ndarray]]:
    """Large variables' values map a temporary file, from which the devices will get them."""
    with checkpoints.opened(file, "one of our saved models") as checkpoint:
        if _GRAPH not in checkpoint.names:
            raise DataLossError(f"{file} is a checkpoint, and holds no graph. Use df.train.Saver.")
        with stored.decoding(file):
            version = msgspec.convert(checkpoint.metadata, _Metadata).saved_model
            stored.require_version(version, VERSION, file)
            graph = checkpoint.tensor(_GRAPH)
            limits.JSON_BYTES.check(graph.nbytes, f"The graph of {file}")
            model = msgspec.json.decode(graph.tobytes(), type=Model)
        limits.OPS.check(len(model.ops), file)
        values = checkpoint.values(key_of(op.name) for op in model.ops if op.op == "variable")
        others = {x: checkpoint.tensor(x) for x in checkpoint.names - {_GRAPH, *values}}
        return model, others | {name: as_numpy(value) for name, value in values.items()}
