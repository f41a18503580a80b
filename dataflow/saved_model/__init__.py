"""Saves a graph with its weights, and loads it in a process that lacks the code that built it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dataflow.api.namespaces import publish
from dataflow.core import shapes
from dataflow.core.graph import Graph
from dataflow.core.tensor import Operation, Tensor
from dataflow.core.variables import Variable
from dataflow.errors import BadTypeError, BadValueError, UnknownNameError
from dataflow.ops.composite import graph_of
from dataflow.ops.creation import convert_to_tensor
from dataflow.primitives.lists import ListType
from dataflow.support.progress import charged
from dataflow.support.stored import reading

__all__ = ["LoadedModel", "load", "save", "simple_save"]


@dataclass(frozen=True, eq=False)
class LoadedModel:
    """What `load` gives. `inputs` and `outputs` are dicts of tensors, in the order of saving."""

    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    variables: list[Variable]
    _ops: Mapping[str, Operation] = field(repr=False)

    def tensor(self, name: str) -> Tensor:
        """A tensor by the name that it had when it was saved: "dense/Relu" or "dense/Relu:0"."""
        op = self._ops.get(name.removesuffix(":0"))
        if op is None or not op.outputs:
            raise UnknownNameError(
                f"The model has no tensor {name!r}. Only what its outputs need was saved."
            )
        return op.outputs[0]


@charged("saving")
def save(
    sess: Any,
    path: str | os.PathLike[str],
    inputs: Mapping[str, Tensor],
    outputs: Mapping[str, Tensor],
    *,
    frozen: bool = False,
) -> None:
    """Write to the folder `path` what `outputs` need, with the variables' values in `sess`.

    `inputs` and `outputs` are dicts from names to tensors. Any tensor may be an input, and what
    lies behind it is left out. With `frozen`, variables become constants, unless the outputs
    write them. A model that is there already is replaced, atomically.
    """
    # The table of ops takes a while to build, and most programs never need it.
    from dataflow.saved_model import records
    from dataflow.saved_model.reader import Reader
    from dataflow.saved_model.writer import Writer
    from dataflow.support.writing import saving

    for argument, tensors in (("inputs", inputs), ("outputs", outputs)):
        _check_signature(sess.graph, argument, tensors)
    if not outputs or len(set(inputs.values())) < len(inputs):
        raise BadValueError("A model has at least one output, and no input under two names.")
    for x in inputs.values():
        if x.op._was_folded:
            raise BadValueError(f"{x.op._origin} cannot be an input: its value was relied on.")
    with saving(path):
        written = Writer(sess.graph, inputs, outputs, frozen)
        # What could not be loaded should fail now, while the code is still at hand.
        with Graph().as_default() as trial:
            Reader(Path(path), written.model, written.tensors, trial, {})
        sess._define_variables(written.unread)
        records.write(Path(path), written.model, written.tensors, written.unread, sess)


def simple_save(
    session: Any,
    export_dir: str | os.PathLike[str],
    inputs: Mapping[str, Tensor],
    outputs: Mapping[str, Tensor],
) -> None:
    """`save`, by TensorFlow's name. The format is not TensorFlow's."""
    save(session, export_dir, inputs, outputs)


def load(
    path: str | os.PathLike[str],
    inputs: Mapping[str, Any] | None = None,
    *,
    name: str | None = None,
    trusted: bool = False,
) -> LoadedModel:
    """Add a saved model to the default graph, where it is like any other ops.

    `inputs` gives tensors of your own for some of its inputs. Its ops keep their names, under the
    scope `name` if there is one. Its variables start with the saved values. A model that holds a
    custom kernel, or reads or writes files, loads only if it is `trusted`.
    """
    from dataflow.saved_model import records
    from dataflow.saved_model.reader import Reader
    from dataflow.saved_model.table import ROWS

    if not isinstance(path, str | os.PathLike) or not isinstance(inputs, Mapping | None):
        raise BadTypeError("It takes a path, and perhaps a dict of inputs; no Session or tags.")
    file = records.file_at(Path(path))
    model, tensors = records.read(file)
    for op in () if trusted else model.ops:
        if op.op in ROWS and ROWS[op.op].power:
            raise BadValueError(
                f"{file} holds the {op.op} {op.name!r:.200}, which {ROWS[op.op].power}. If you "
                "trust whoever made it, pass trusted=True."
            )
    # A graph only grows, so a file must prove sound before it touches the user's.
    with reading(file), Graph().as_default() as trial:
        expected = Reader(file, model, tensors, trial, {}).inputs
    graph = graph_of((inputs or {}).values())
    with reading(file), graph.as_default():
        wired = {key: _wired(key, x, expected) for key, x in (inputs or {}).items()}
        with graph.name_scope(name) if name else nullcontext():
            built = Reader(file, model, tensors, graph, {model.inputs[k]: wired[k] for k in wired})
    found = (x for op in built.ops for x in op.outputs if isinstance(x, Variable))
    ops = {record.name: op for record, op in zip(model.ops, built.ops, strict=True)}
    return LoadedModel(built.inputs, built.outputs, [x for x in found if not x._counts_runs], ops)


def _check_signature(graph: Graph, argument: str, tensors: Any) -> None:
    if not isinstance(tensors, Mapping):
        raise BadTypeError(f"`{argument}` is a dict from names to tensors, not {tensors!r:.80}.")
    for name, x in tensors.items():
        if not isinstance(name, str) or not isinstance(x, Tensor) or isinstance(x._type, ListType):
            raise BadTypeError(f"`{argument}` maps names to tensors, not {name!r} to {x!r:.80}.")
        if graph._operation(x)._body is not None:
            raise BadValueError(
                f"{x.op._origin} is inside a branch or a loop. Return it from there."
            )


def _wired(name: str, value: Any, expected: Mapping[str, Tensor]) -> Tensor:
    if name not in expected:
        raise UnknownNameError(f"The model has no input {name!r}. It has {list(expected)}.")
    wanted = expected[name]._type
    try:
        tensor = convert_to_tensor(value, wanted.dtype)
        shapes.merge(wanted.shape, tensor._type.shape)
    except (BadValueError, BadTypeError) as error:
        raise type(error)(f"The input {name!r} takes {wanted}. {error}") from None
    return tensor.graph._visible(tensor)


publish(__name__)
