"""Loads a model into the default graph, to run or to train further."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import onnx

from dataflow import dtypes
from dataflow.core import shapes
from dataflow.core.graph import get_default_graph
from dataflow.core.shapes import TensorType
from dataflow.core.tensor import Tensor
from dataflow.core.variables import Variable
from dataflow.dtypes import kind_of
from dataflow.errors import BadTypeError, BadValueError, UnknownNameError
from dataflow.onnx import files, sharing, types
from dataflow.onnx.batch import DynamicBatch, fixed_batch
from dataflow.onnx.cache import Cache, Caching
from dataflow.onnx.context import Conversion, op_name
from dataflow.onnx.protos import stored_names, within
from dataflow.onnx.pytorch_heuristics import evident_buffers, retie
from dataflow.onnx.pytorch_metadata import Provenance
from dataflow.onnx.weights import Loaded, checked, counterparts, readers_of
from dataflow.ops.composite import graph_of
from dataflow.ops.control import ensure_shape
from dataflow.ops.creation import constant, convert_to_tensor, placeholder
from dataflow.ops.math import cast
from dataflow.primitives.sources import Constant
from dataflow.support.gc_pause import collector_paused
from dataflow.support.progress import stage

Choice = bool | Collection[str] | Callable[[str], bool]


class Model:
    """A loaded model. `inputs` and `outputs` map ONNX names to tensors, in the model's order.

    `weights` maps ONNX names to its weights and running statistics, trainable or not, in their ONNX
    shapes. `variables` lists those that are variables.
    """

    def __init__(self, conversion: Conversion, given: Mapping[str, Tensor], made: _Weights) -> None:
        self._conversion = conversion
        self._loaded = Loaded(made.tensors, made.readers, made.replaced)
        self.weights, self.variables = made.tensors, made.variables
        self.inputs, self.outputs = conversion.run(given)
        conversion.release()

    @property
    def tensor_names(self) -> list[str]:
        """All that `tensor` takes: the weights, the inputs, and the nodes' outputs in order."""
        return self._conversion.names()

    @property
    def trainable_variables(self) -> list[Variable]:
        """Those of `variables` that an optimiser updates."""
        return [variable for variable in self.variables if variable.trainable]

    def tensor(self, name: str) -> Tensor:
        """The value that has this name in the model: an input, a weight, or a node's output."""
        return self._conversion.tensor(name)


@stage("tracing")
@collector_paused()
def load(
    path_or_proto: str | os.PathLike[str] | onnx.ModelProto,
    trainable: Choice = True,
    *,
    inputs: Mapping[str, Any] | None = None,
    weights: Mapping[str, Any] | Model | None = None,
    cache: Cache | None = None,
    dynamic_batch: bool = False,
    training: bool | Tensor = False,
    name: str | None = None,
) -> Model:
    """Add a model's ops to the default graph.

    `trainable` chooses the weights that an optimiser updates: all, none, a list of ONNX names, or a
    function of the name. `inputs` maps input names to tensors that take the placeholders' place.
    `weights` maps weights' names to tensors to share or arrays to start from; or it is a loaded
    model, whose weights are shared. `cache` takes the place of a decoder's past and present.
    `dynamic_batch` frees a fixed batch size. `training`, a bool or a scalar tensor, puts batch
    normalisation and dropout into training mode. `name` is a scope for all the ops.
    """
    if not isinstance(inputs, Mapping | None):
        raise BadTypeError(f"`inputs` is a dict from ONNX names to tensors, not {inputs!r:.80}.")
    if not isinstance(weights, Mapping | Model | None):
        raise BadTypeError(
            f"`weights` is a dict by ONNX name or a loaded model, not {weights!r:.80}."
        )
    if not isinstance(cache, Cache | None):
        raise BadTypeError(f"`cache` is a df.onnx.Cache, not {cache!r:.80}.")
    if not isinstance(training, bool | Tensor):
        raise BadTypeError(f"`training` is a bool or a scalar tensor, not {training!r:.80}.")
    model = files.read(path_or_proto)
    sharing.separate(model)
    array_of, provenance = types.Arrays(), Provenance(model.graph)
    provenance.separate()
    shared = weights.weights if isinstance(weights, Model) else weights or {}
    graph = graph_of([*(inputs or {}).values(), *shared.values(), training])
    stored = stored_names(model.graph)
    declared = [x for x in model.graph.input if x.name not in stored]
    batch = fixed_batch(declared) if dynamic_batch else None
    if batch and cache:
        raise BadValueError("A cache holds a fixed number of sequences, so drop `dynamic_batch`.")
    with graph.as_default(), graph.name_scope(name) if name else nullcontext():
        if isinstance(weights, Model):
            shared = counterparts(model, weights._loaded)
        replaced = checked(model, shared)
        made = _Weights(
            model, trainable, provenance.buffers() | evident_buffers(model, array_of), replaced
        )
        for copy in retie(model, {*made.chosen, *replaced}, {*made.listed, *replaced}, array_of):
            graph._tied_weights[f"{graph.get_name_scope()}/{op_name(copy)}".lstrip("/")] = copy
        given = _inputs(declared, inputs or {}, batch)
        if isinstance(training, Tensor):
            training = ensure_shape(cast(training, dtypes.bool), ())
        kind: Callable[..., Conversion] = partial(Caching, cache=cache) if cache else Conversion
        kind = partial(DynamicBatch, batch=batch) if batch else kind
        conversion = kind(
            model, weight=made, replaced=replaced, array_of=array_of, training=training
        )
        try:
            return Model(conversion, given, made)
        except BaseException:
            made.disown()
            raise


class _Weights:
    """Frozen weights are variables too, so that all of a Session's plans share one copy."""

    def __init__(
        self,
        model: onnx.ModelProto,
        trainable: Choice,
        buffers: set[str],
        replaced: Mapping[str, Tensor | np.ndarray],
    ) -> None:
        self.readers, self.replaced = readers_of(model), set(replaced)
        self.tensors = {name: x for name, x in replaced.items() if isinstance(x, Tensor)}
        self._shared = {id(x): x for x in self.tensors.values() if isinstance(x, Variable)}
        self.variables = list(self._shared.values())
        graphs = within(model, onnx.GraphProto)
        names = [name for graph in graphs for name in stored_names(graph)]
        self.listed: set[str] = set()
        if isinstance(trainable, bool):
            chosen = [name for name in names if trainable and name not in buffers]
        elif callable(trainable):
            chosen = [name for name in names if name not in buffers and trainable(name)]
            if names and not chosen:
                warnings.warn(
                    f"`trainable` chose none of the model's weights, which have names such as "
                    f"{', '.join(map(repr, names[-3:]))}. To freeze them all, pass False.",
                    stacklevel=4,
                )
        elif isinstance(trainable, Collection) and not isinstance(trainable, str):
            chosen = list(trainable)
            if unknown := [name for name in chosen if name not in names]:
                raise UnknownNameError(
                    f"The model has no weight named {unknown[0]!r}. `tensor_names` lists them."
                )
            self.listed = set(chosen)
        else:
            raise BadTypeError(
                f"`trainable` is a bool, a list of names or a function, not {trainable!r:.80}."
            )
        self.chosen = set(chosen) - sharing.statistics(model)

    def __call__(self, name: str, value: np.ndarray, is_statistic: bool) -> Tensor:
        # A scalar is far more often a constant of a formula than a weight.
        if kind_of(value.dtype) != "f" or not (value.ndim or name in self.listed) or not value.size:
            return constant(value, name=op_name(name))
        is_trained = name in self.chosen and not is_statistic
        # The array is ours alone, so the graph needs no copy of its own.
        value.flags.writeable = False
        first = partial(
            get_default_graph()._add, Constant(np.require(value, requirements=["C", "A"]))
        )
        self.variables.append(Variable(first, is_trained, name=op_name(name)))
        self.tensors[name] = self.variables[-1]
        return self.variables[-1]

    def disown(self) -> None:
        """Keep the weights of a model that was refused out of checkpoints and optimisers."""
        ours = set(map(id, self.variables)) - self._shared.keys()
        for listed in get_default_graph()._collections.values():
            listed[:] = [x for x in listed if id(x) not in ours]


def _inputs(
    declared: list[onnx.ValueInfoProto], given: Mapping[str, Any], batch: int | None
) -> dict[str, Tensor]:
    names, tensors = [x.name for x in declared], {}
    if unknown := [name for name in given if name not in names]:
        raise UnknownNameError(f"The model has no input named {unknown[0]!r}. It has {names}.")
    for x in declared:
        try:
            type = types.type_of(x.type)
        except types.UnsupportedError:
            continue  # The conversion lists it with the rest.
        if batch and type.shape and type.shape[0] == batch:
            type = type.with_shape((None, *type.shape[1:]))
        if x.name in given:
            tensors[x.name] = _fitted(x.name, type, given[x.name])
        elif batch:
            tensors[x.name] = placeholder(type.dtype, type.shape, op_name(x.name))
    return tensors


def _fitted(name: str, type: TensorType, value: Any) -> Tensor:
    try:
        tensor = convert_to_tensor(value, type.dtype)
        shape = shapes.merge(type.shape, tensor._type.shape)
    except (BadValueError, BadTypeError) as error:
        is_fixed = isinstance(error, BadValueError) and type.shape and type.shape[0]
        advice = " For another batch size, pass dynamic_batch=True." if is_fixed else ""
        raise error.__class__(f"The model's input {name!r} is {type}. {error}{advice}") from None
    return tensor if shape == tensor._type.shape else ensure_shape(tensor, shape)
