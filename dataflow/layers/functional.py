"""Keras's functional API: replays the graph from a Model's inputs to its outputs on new inputs."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from dataflow.core import shapes
from dataflow.core.tensor import Operation, Tensor
from dataflow.core.variables import Variable
from dataflow.errors import BadTypeError, BadValueError, UnimplementedError
from dataflow.layers.base import Layer
from dataflow.layers.masks import mask_of, with_mask
from dataflow.layers.records import Call, Calls
from dataflow.ops.arrays import expand_dims
from dataflow.ops.control import ensure_shape
from dataflow.ops.creation import convert_to_tensor
from dataflow.ops.math import cast
from dataflow.primitives.flow import Compound
from dataflow.primitives.state import Placeholder
from dataflow.support import nest


class FunctionalGraph:
    """A layer's call is made again, so it sees the `training` flag. Any other op is copied."""

    def __init__(self, inputs: Any, outputs: Any) -> None:
        self._inputs, self._outputs = nest.flatten(inputs), outputs
        for x in (*self._inputs, *nest.flatten(outputs)):
            if not isinstance(x, Tensor):
                raise BadTypeError(f"A Model's inputs and outputs are tensors, not {x!r:.80}.")
        calls = self._inputs[0].graph._attached(Calls)
        self._nested_inputs = inputs
        makers = [calls[x].layer.name for x in nest.flatten(outputs) if x in calls]
        is_list = isinstance(outputs, list | tuple) and len(set(makers)) == len(outputs)
        #: The layer that gives each of a list of outputs, if each has one of its own.
        self.output_names = makers if is_list and len(makers) == len(outputs) else []
        given = {x.op for x in self._inputs}
        made_by: dict[Operation, Call | None] = {}
        pending = [x.op for x in nest.flatten(outputs)]
        while pending:
            if (op := pending.pop()) not in given and op not in made_by:
                call = made_by[op] = calls.get(op.outputs[0]) if op.outputs else None
                pending += _sources(op, call)
        self._steps: list[Call | Operation] = []
        self.variables: list[Variable] = []
        fresh = set(given)
        for op in sorted(made_by, key=lambda op: op._index):
            call = made_by[op]
            if isinstance(op._primitive, Placeholder):
                raise BadValueError(f"The outputs depend on {op._origin}, which is not an input.")
            self.variables += [x for x in op.outputs if isinstance(x, Variable) and x.trainable]
            if call or not fresh.isdisjoint(_sources(op, None)):
                fresh.add(op)
                self._steps.append(call or _copyable(op))
        self._steps = list(dict.fromkeys(self._steps))

    @property
    def layers(self) -> list[Layer]:
        return list(dict.fromkeys(step.layer for step in self._steps if isinstance(step, Call)))

    def __call__(self, inputs: Any) -> Any:
        new: dict[Operation, Operation] = {}

        def replaced(x: Any) -> Any:
            return new[x.op].outputs[0] if isinstance(x, Tensor) and x.op in new else x

        def note(old: Any, made: Any) -> None:
            pairs = zip(nest.flatten(old), nest.flatten(made), strict=True)
            new.update((x.op, y.op) for x, y in pairs if isinstance(x, Tensor))

        note(self._inputs, fitted(inputs, self._nested_inputs))
        for step in self._steps:
            if isinstance(step, Call):
                args, kwargs = nest.map_leaves(replaced, (step.args, step.kwargs))
                note(step.outputs, step.layer(*args, **kwargs))
                continue
            with step.graph.control_dependencies([new.get(x, x) for x in step.control_inputs]):
                primitive = step._primitive.map_sizes(replaced)
                new[step] = step.graph._add(primitive, [replaced(x) for x in step.inputs]).op
        return nest.map_leaves(replaced, self._outputs)


def fitted(given: Any, own: Any) -> list[Tensor]:
    """Inputs in the order, types and shapes of a model's own. A dict may go by their names."""
    declared, tensors = nest.flatten(own), nest.flatten(given)
    if isinstance(given, Mapping) and len(tensors) == len(declared) > 1:
        tensors = _by_name(given, own, declared)
    if len(tensors) != len(declared):
        raise BadValueError(f"The model takes {len(declared)} inputs, not {len(tensors)}.")
    pairs = zip(tensors, declared, strict=True)
    return [with_mask(_like(convert_to_tensor(x), like), mask_of(x)) for x, like in pairs]


def _by_name(given: Mapping[Any, Any], own: Any, declared: list[Tensor]) -> list[Any]:
    if isinstance(own, Mapping) and given.keys() == own.keys():
        return nest.flatten(given)
    names = [x.op.name.rpartition("/")[2] for x in declared]
    # An Input whose name was taken, as when a notebook's cell is run again, has a number after it.
    names = [name if name in given else re.sub(r"_\d+$", "", name) for name in names]
    if given.keys() == set(names):
        return [given[name] for name in names]
    if set(names) == {"input"} and not isinstance(own, Mapping):
        return nest.flatten(given)
    wanted = list(own) if isinstance(own, Mapping) else names
    raise BadValueError(f"The model's inputs are named {wanted}, but it was given {list(given)}.")


def _like(x: Tensor, declared: Tensor) -> Tensor:
    shape = declared._type.shape and (None, *declared._type.shape[1:])
    if shape and shape[-1] == 1 and x.shape.rank == len(shape) - 1:
        x = expand_dims(x, -1)
    try:
        shapes.merge(shape, x._type.shape)
    except BadValueError:
        raise BadValueError(f"The model takes {declared._type}, but was given {x._type}.") from None
    return ensure_shape(x if x.dtype is declared.dtype else cast(x, declared.dtype), shape)


def _sources(op: Operation, call: Call | None) -> list[Operation]:
    if call:
        tensors = nest.flatten((call.args, call.kwargs))
        return [x.op for x in tensors if isinstance(x, Tensor)]
    tensors = list(op.inputs)
    op._primitive.map_sizes(tensors.append)
    return [*(x.op for x in tensors), *op.control_inputs]


def _copyable(op: Operation) -> Operation:
    if not op.outputs or isinstance(op._primitive, Compound):
        raise UnimplementedError(
            f"{op._origin} cannot stand between layers. Put it in a df.layers.Lambda."
        )
    return op
