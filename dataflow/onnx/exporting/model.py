"""A graph's inputs and outputs, and the values of its variables, as an ONNX file."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from dataflow.core.tensor import Tensor
from dataflow.errors import (
    BadTypeError,
    BadValueError,
    InvalidArgumentError,
    ResourceExhaustedError,
    UnimplementedError,
)
from dataflow.onnx.exporting.walk import Walk
from dataflow.onnx.exporting.writer import OPSET, Value, Writer, element_type
from dataflow.primitives.lists import ListType
from dataflow.support.writing import replacing

# A protocol buffer holds less than 2 GiB. The rest is room for the nodes.
_MOST_INSIDE = (2 << 30) - (64 << 20)
_SMALLEST_OUTSIDE = 1024
# Runtimes can map a tensor that begins at such a boundary, on any system.
_ALIGNMENT = 1 << 16


def export(
    sess: Any,
    inputs: Mapping[str, Tensor],
    outputs: Mapping[str, Tensor],
    path: str | os.PathLike[str],
) -> None:
    """Write what computes `outputs` from `inputs`, with the variables as they are in `sess`.

    Both map ONNX names to tensors. Sizes that are None stay dynamic, and a placeholder that is
    not among `inputs` takes its default. Past 2 GB the weights go to `path` + ".data".
    """
    _check(sess, inputs, outputs)
    try:
        _save(*_converted(sess, inputs, outputs), Path(path))
    except OSError as error:
        raise InvalidArgumentError(f"Cannot write {path}: {error.strerror}.") from None
    except MemoryError:
        raise ResourceExhaustedError(f"There is too little memory to save {path}.") from None


def _converted(
    sess: Any, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]
) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """The model, and the initialisers that it has yet to be given."""
    w = Writer([*inputs, *outputs])
    given = {x: Value(w, name, x.dtype.dtype, x._type.shape) for name, x in inputs.items()}
    walk = Walk(w, given, outputs.values(), sess._read_variables)
    w.stem = "dataflow"
    results = [
        replace(w.named(walk.values[x], name), shape=x._type.shape) for name, x in outputs.items()
    ]
    graph = w.close([replace(x, shape=_symbolic(x)) for x in given.values()], results)
    reached = graph.reads
    problems = [*walk.writes, *(why for name, why in w.problems.items() if name in reached)]
    problems += [
        f"{x.op._origin}: The rank of {name!r} is unknown. State it with df.ensure_shape."
        for name, x in (*inputs.items(), *outputs.items())
        if x._type.shape is None
    ]
    problems += [f"The input {k!r} is {x.dtype}." for k, x in inputs.items() if x.dtype.host_only]
    if problems:
        listed = "".join(f"\n- {problem}" for problem in dict.fromkeys(problems))
        raise UnimplementedError(f"The graph cannot be exported to ONNX:{listed}")
    model = helper.make_model_gen_version(
        graph.proto,
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="dataflow-cl",
        producer_version=metadata.version("dataflow-cl"),
    )
    return model, {k: x for k, x in w.initialisers.items() if k in reached}


def _check(sess: Any, inputs: Any, outputs: Any) -> None:
    if not hasattr(sess, "_read_variables"):
        raise BadTypeError(f"`sess` is a Session, not {sess!r:.80}.")
    for argument, named in (("inputs", inputs), ("outputs", outputs)):
        if not isinstance(named, Mapping):
            raise BadTypeError(f"`{argument}` is a dict from names to tensors, not {named!r:.80}.")
        for name, x in named.items():
            is_tensor = isinstance(x, Tensor) and not isinstance(x._type, ListType)
            if not (name and isinstance(name, str) and is_tensor):
                raise BadTypeError(f"`{argument}` maps names to tensors: got {name!r}: {x!r:.80}.")
            if sess.graph._operation(x)._body is not None:
                raise BadValueError(f"{x.op._origin} is inside a branch or a loop.")
    if not outputs:
        raise BadValueError("`outputs` is empty.")
    if shared := sorted(inputs.keys() & outputs.keys()):
        raise BadValueError(f"{shared[0]!r} names both an input and an output.")
    if len(set(inputs.values())) < len(inputs):
        raise BadValueError("`inputs` has one tensor under two names.")


def _symbolic(x: Value) -> tuple[int | str, ...] | None:
    """Each unknown size has a name of its own: a shared one would promise that they are equal."""
    return x.shape and tuple(
        f"{x.name}_{axis or 'batch'}" if size is None else size for axis, size in enumerate(x.shape)
    )


def _save(model: onnx.ModelProto, arrays: Mapping[str, np.ndarray], path: Path) -> None:
    is_large = sum(x.nbytes for x in arrays.values()) > _MOST_INSIDE
    target = Path(os.path.realpath(path))
    beside = target.with_name(target.name + ".data")
    # A reader looks beside the path that it is given, which may be the link or its target.
    if is_large and os.path.realpath(path.with_name(beside.name)) != os.path.realpath(beside):
        raise BadValueError(
            f"{path} links to another folder, and weights of over 2 GB go in a file beside the "
            f"model. Export to {target}."
        )
    with ExitStack() as files:
        draft, data = files.enter_context(replacing(path)), None
        if is_large:
            data = files.enter_context(files.enter_context(replacing(beside)).open("wb"))
        for name, array in arrays.items():
            if data is None or array.nbytes < _SMALLEST_OUTSIDE:
                model.graph.initializer.append(numpy_helper.from_array(array, name))
                continue
            offset = data.seek(-data.tell() % _ALIGNMENT, os.SEEK_CUR)
            stored = np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
            data.write(stored.reshape(-1).view(np.uint8).data)
            tensor = model.graph.initializer.add(
                name=name,
                dims=array.shape,
                data_type=element_type(array.dtype),
                data_location=onnx.TensorProto.EXTERNAL,
            )
            where = {"location": beside.name, "offset": offset, "length": array.nbytes}
            for key, value in where.items():
                tensor.external_data.add(key=key, value=str(value))
        draft.write_bytes(model.SerializeToString())
