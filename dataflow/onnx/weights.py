"""Puts the user's tensors and arrays, or another model's weights, in the place of a file's own."""

from __future__ import annotations

import difflib
import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from dataflow.core import shapes
from dataflow.core.shapes import TensorType
from dataflow.core.tensor import Tensor
from dataflow.core.variables import Variable
from dataflow.dtypes import to_array
from dataflow.errors import BadTypeError, BadValueError, UnknownNameError
from dataflow.onnx import types
from dataflow.onnx.protos import within
from dataflow.onnx.pytorch_heuristics import is_numbered, sample
from dataflow.onnx.types import FLOATS
from dataflow.ops.arrays import transpose
from dataflow.ops.control import ensure_shape
from dataflow.primitives.sources import Constant

Stored = onnx.TensorProto | onnx.SparseTensorProto

# Unrelated weights do not have so many values in common.
_PROBES = 32


@dataclass(frozen=True)
class Loaded:
    """The weights of a model that has been loaded, and the first node that reads each."""

    tensors: Mapping[str, Tensor]
    readers: Mapping[str, str]
    replaced: Collection[str]  # those that do not start from its file's values


def readers_of(model: onnx.ModelProto) -> dict[str, str]:
    nodes = reversed(list(within(model, onnx.NodeProto)))
    return {name: node.name for node in nodes for name in node.input}


def checked(model: onnx.ModelProto, given: Mapping[str, Any]) -> dict[str, Tensor | np.ndarray]:
    """Each value as a tensor or an array, of the type that the file has under its name."""
    stored = _stored(model)
    for name in given:
        if name not in stored:
            near = " or ".join(map(repr, difflib.get_close_matches(str(name), stored)))
            advice = f"Did you mean {near}? " if near else ""
            raise UnknownNameError(
                f"The model has no weight named {name!r}. {advice}A loaded model's `weights` has "
                "their names."
            )
    return {name: _fitted(name, _type_of(stored[name]), value) for name, value in given.items()}


def counterparts(model: onnx.ModelProto, other: Loaded) -> dict[str, Tensor]:
    """For each of the file's weights that `other` has too, the tensor to use.

    An exporter numbers the weights that it transposes, differently in each file, so those are
    known by their stored values instead.
    """
    stored, readers = _stored(model), readers_of(model)
    sources = {x: x for x in stored if x in other.tensors and not is_numbered(x)}
    found = {name: other.tensors[name] for name in sources}
    by_sample: defaultdict[object, list[tuple[str, np.ndarray, bool]]] = defaultdict(list)
    for name, tensor in other.tensors.items():
        if isinstance(tensor, Variable) and (value := _first_value(tensor)) is not None:
            by_sample[sample(value)].append((name, value, False))
            if value.ndim == 2:
                by_sample[sample(value.T)].append((name, value.T, True))
    for name in (x for x in stored if x not in found and _is_weight(stored[x])):
        value = types.array_of(stored[name])
        equal = [
            (source, is_transposed)
            for source, theirs, is_transposed in by_sample.get(sample(value), ())
            if (is_numbered(name) or is_numbered(source)) and np.array_equal(value, theirs)
        ]
        # Layers that are cloned or not yet trained are equal, but their nodes' names differ.
        alike = [x for x in equal if other.readers.get(x[0]) == readers.get(name)]
        if len(dict(candidates := alike or equal)) == 1:
            sources[name], is_transposed = candidates[0]
            tensor = other.tensors[sources[name]]
            found[name] = transpose(tensor) if is_transposed else tensor
    _require_complete(stored, sources, other)
    return found


def _require_complete(
    stored: Mapping[str, Stored], sources: Mapping[str, str], other: Loaded
) -> None:
    """A weight that went unmatched would silently keep its value from before the training."""
    advice = "Pass a dict from this file's names to the tensors that are to be shared."
    if not sources:
        raise BadValueError(f"The two models have no weight in common. {advice}")
    used = set(sources.values())
    changed = {
        name: x
        for name, x in other.tensors.items()
        if name not in used
        and (name in other.replaced or (isinstance(x, Variable) and x.trainable))
    }
    for name in (x for x in stored if x not in sources and _is_weight(stored[x])):
        twins = (twin for twin, x in changed.items() if _may_be_made_of(stored[name], x))
        if (twin := next(twins, None)) is not None:
            raise BadValueError(
                f"Neither names nor stored values tell whether the weight {name!r} is the other "
                f"model's {twin!r}. {advice}"
            )


def _may_be_made_of(stored: Stored, weight: Tensor) -> bool:
    """An exporter also folds a weight's equal parts, or joins several, as for queries and keys."""
    small, large = sorted((math.prod(stored.dims), weight._type.size))
    if small == large:
        return True
    if not (small and large % small == 0 and isinstance(weight, Variable)):
        return False
    if (first := _first_value(weight)) is None or not isinstance(stored, onnx.TensorProto):
        return False
    part, whole = sorted((types.array_of(stored), first), key=np.size)
    probes = np.unique(part.flat[:_PROBES])
    # Zeros and ones are what unrelated weights start from.
    return len(probes) > 2 and all((whole == x).any() for x in probes)


def _stored(model: onnx.ModelProto) -> dict[str, Stored]:
    stored: dict[str, Stored] = {}
    for graph in within(model, onnx.GraphProto):
        stored |= {x.name: x for x in graph.initializer}
        stored |= {x.values.name: x for x in graph.sparse_initializer}
    return stored


def _type_of(stored: Stored) -> TensorType:
    values = stored.values if isinstance(stored, onnx.SparseTensorProto) else stored
    try:
        return TensorType(types.dtype_of(values.data_type), tuple(stored.dims))
    except types.UnsupportedError as error:
        raise BadTypeError(
            f"The weight {values.name!r} has {error}, which is unsupported."
        ) from None


def _is_weight(stored: Stored) -> bool:
    return isinstance(stored, onnx.TensorProto) and stored.data_type in FLOATS and bool(stored.dims)


def _first_value(variable: Variable) -> np.ndarray | None:
    primitive = variable.initial_value.op._primitive
    return primitive.value if isinstance(primitive, Constant) else None


def _fitted(name: str, type: TensorType, value: Any) -> Tensor | np.ndarray:
    given: Tensor | np.ndarray
    try:
        if not isinstance(value, Tensor):
            given = np.array(to_array(value, type.dtype))
        elif (given := value).dtype is not type.dtype:
            raise BadTypeError(f"It cannot be {value._type}. Convert that with df.cast.")
    except (BadValueError, BadTypeError) as error:
        raise error.__class__(f"The weight {name!r} is {type}. {error}") from None
    shape = given._type.shape if isinstance(given, Tensor) else given.shape
    try:
        shapes.merge(type.shape, shape)
    except BadValueError:
        advice = " The file stores it transposed." * (shape[::-1] == type.shape)
        raise BadValueError(
            f"The weight {name!r} is {type}, so it cannot have the shape "
            f"{shapes.describe(shape)}.{advice}"
        ) from None
    return given if shape == type.shape else ensure_shape(given, type.shape)
