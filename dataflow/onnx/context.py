"""Turns a model's nodes into ops, one by one, and gathers every reason why it cannot.

A node that is refused leaves its outputs missing. Those that follow are then not built, but their
operators, attributes and types are still examined, so one error lists them all.
"""

from __future__ import annotations

import difflib
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import onnx

import dataflow.onnx.ops  # noqa: F401
from dataflow.core.graph import get_default_graph
from dataflow.core.tensor import Tensor
from dataflow.errors import (
    BadTypeError,
    BadValueError,
    DataflowError,
    UnimplementedError,
    UnknownNameError,
)
from dataflow.onnx import types
from dataflow.onnx.expected import expect
from dataflow.onnx.functions import attributes_of, body_of
from dataflow.onnx.node import Node
from dataflow.onnx.protos import opset_of
from dataflow.onnx.registry import Converter, Schema, find
from dataflow.onnx.types import UnsupportedError
from dataflow.ops.creation import constant, placeholder
from dataflow.primitives.shaping import Identity

# Makes the tensor for an initializer, from its name, its value, and whether it is a statistic.
Weight = Callable[[str, np.ndarray, bool], Tensor]

_MISSING = object()
# What a converter may raise on inputs or attributes that no valid model has, such as a size of zero
# to divide by. ONNX's checker looks at neither types nor values.
_MISUSE = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
_ADVICE = {
    "com.microsoft": "The com.microsoft operators are onnxruntime's own. Use the model from before "
    "it was optimised, or quantise it in the QDQ format.",
    "ai.onnx.ml": "The ai.onnx.ml operators are for classical models, such as scikit-learn's. "
    "Only tensor graphs run here.",
}


class _IncompleteError(Exception):
    """A node cannot be built, for a reason that is already on the list."""


@dataclass
class _Initializer:
    """It becomes a tensor when first used, since its use tells whether it is a weight."""

    name: str
    stored: onnx.TensorProto | onnx.SparseTensorProto | np.ndarray
    is_statistic: bool = False
    tensors: dict[bool, Tensor] = field(default_factory=dict)  # by whether it is a setting


@dataclass(frozen=True)
class Scope:
    values: ChainMap[str, Any]
    opset: int
    declared: Mapping[str, onnx.TypeProto] = field(default_factory=dict)
    # Inside an operator's definition, the model's node that it stands for.
    caller: onnx.NodeProto | None = None


def op_name(name: str) -> str:
    """An ONNX name as the name of an op. Its slashes make scopes."""
    return "/".join(filter(None, name.replace(":", "_").split("/"))) or "unnamed"


class Conversion:
    """Adds a checked model, whose local functions are inlined, to the default graph."""

    def __init__(
        self,
        model: onnx.ModelProto,
        *,
        weight: Weight,
        replaced: Mapping[str, Tensor | np.ndarray] | None = None,
        array_of: types.Arrays | None = None,
        training: bool | Tensor = False,
    ) -> None:
        """`replaced` has what stands for some initializers."""
        self._replaced, self._array_of = replaced or {}, array_of or types.Arrays()
        self._model, self._weight, self._training = model, weight, training
        self._graph = get_default_graph()
        self._outermost = self._graph._scope
        self._scope = Scope(ChainMap(), opset_of(model))
        self._first_outputs = {x.name: x.output[0] for x in model.graph.node if x.output}
        # Each thing that is not supported, with the names of the places that have it.
        self._refusals: dict[str, dict[str, None]] = {}

    def run(
        self, given: Mapping[str, Tensor] | None = None
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The model's inputs and outputs. Inputs that are not `given` become placeholders."""
        graph = self._model.graph
        self._scope = scope = self._entered(graph, self._scope)
        inputs = dict(given or {})
        for x in graph.input:
            if x.name not in inputs and x.name not in scope.values:
                scope.values[x.name] = _MISSING
                with self._noting(x.name):
                    type = types.type_of(x.type)
                    inputs[x.name] = placeholder(type.dtype, type.shape, op_name(x.name))
        scope.values.update(self._admitted(inputs))
        for x in graph.output:
            with self._noting(x.name):
                types.type_of(x.type)
        for node in graph.node:
            self._convert(node, scope)
        if self._refusals:
            raise UnimplementedError(_report(self._refusals))
        ordered = {x.name: inputs[x.name] for x in graph.input if x.name in inputs}
        return ordered, {x.name: self.tensor(x.name) for x in graph.output}

    def release(self) -> None:
        """Let go of the proto, any part of which keeps a second copy of every weight in memory."""
        for value in self._scope.values.values():
            if isinstance(value, _Initializer):
                is_shared = isinstance(self._replaced.get(value.name), Tensor)
                value.stored = np.empty(0) if is_shared else self._array(value)
        self._scope = replace(self._scope, declared={})
        del self._model, self._array_of

    def _array(self, value: _Initializer) -> np.ndarray:
        given = self._replaced.get(value.name, value.stored)
        assert not isinstance(given, Tensor)
        return given if isinstance(given, np.ndarray) else self._array_of(given)

    def tensor(self, name: str) -> Tensor:
        """A value of the model's main graph."""
        if name not in self._scope.values:
            made = [self._first_outputs[name]] if name in self._first_outputs else []
            near = made or difflib.get_close_matches(str(name), self.names())
            advice = f"Did you mean {' or '.join(map(repr, near))}? " if near else ""
            raise UnknownNameError(
                f"The model has no tensor named {name!r}. {advice}`tensor_names` lists them all."
            )
        if not isinstance(value := self._resolved(self._scope.values[name]), Tensor):
            raise UnimplementedError(f"{name!r} is not a tensor of a type that is supported.")
        return value

    def names(self) -> list[str]:
        """Of the main graph's weights, inputs and nodes' outputs, in that order."""
        values = self._scope.values.items()
        return [name for name, value in values if isinstance(value, Tensor | _Initializer)]

    def _admitted(self, inputs: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """The inputs as the nodes see them."""
        return inputs

    def _entered(self, graph: onnx.GraphProto, outer: Scope) -> Scope:
        declared = {x.name: x.type for x in (*graph.value_info, *graph.output)}
        scope = replace(outer, values=outer.values.new_child(), declared=declared)
        stored: list[tuple[onnx.TensorProto, Any]] = [(x, x) for x in graph.initializer]
        for tensor, proto in stored + [(x.values, x) for x in graph.sparse_initializer]:
            scope.values[tensor.name] = _MISSING
            with self._noting(tensor.name):
                types.dtype_of(tensor.data_type)
                scope.values[tensor.name] = _Initializer(tensor.name, proto)
        return scope

    @contextmanager
    def _noting(self, place: str) -> Iterator[None]:
        try:
            yield
        except UnsupportedError as error:
            self._refusals.setdefault(str(error), {})[place] = None
        except _IncompleteError:
            pass

    def _resolved(self, value: Any, is_setting: bool = False) -> Any:
        if value is _MISSING:
            raise _IncompleteError
        if not isinstance(value, _Initializer):
            return value
        if isinstance(given := self._replaced.get(value.name), Tensor):
            return given
        if is_setting not in value.tensors:
            array = self._array(value)
            with self._graph.as_default(), self._graph._scopes.holding(self._outermost):
                value.tensors[is_setting] = (
                    constant(array, name=op_name(value.name))
                    if is_setting
                    else self._weight(value.name, array, value.is_statistic)
                )
        return value.tensors[is_setting]

    def _convert(self, node: onnx.NodeProto, scope: Scope) -> None:
        place = _label(scope.caller or node)
        results: Sequence[Any] | None = None
        with self._noting(place):
            if node.domain not in ("", "ai.onnx"):
                raise UnsupportedError(f"operator {node.domain}.{node.op_type}")
            schema, converter = find(node.op_type, scope.opset)
            if converter:
                results = self._by_converter(node, scope, schema, converter)
            else:
                results = self._by_definition(node, scope, schema)
        if results is None:
            self._examine_bodies(node, scope)
            results = [_MISSING] * len(node.output)
        for name, result in zip(node.output, results, strict=False):
            if name:
                scope.values[name] = _ranked(result, scope.declared.get(name))

    def _examine_bodies(self, node: onnx.NodeProto, scope: Scope) -> None:
        """Find what else is unsupported in the graphs of a node that was not built."""
        for body in (x.g for x in node.attribute if x.HasField("g")):
            inner = self._entered(body, scope)
            inner.values.update(
                dict.fromkeys([*inner.values, *(x.name for x in body.input)], _MISSING)
            )
            for each in body.node:
                self._convert(each, inner)

    def _by_converter(
        self, node: onnx.NodeProto, scope: Scope, schema: Schema, converter: Converter
    ) -> Sequence[Any]:
        attributes, keywords = attributes_of(node, schema), {}
        for name, attribute in attributes.items():
            with self._noting(_label(scope.caller or node)):
                keywords[name] = converter.argument(node.op_type, attribute)
        if len(keywords) < len(attributes):
            raise _IncompleteError
        if "node" in converter.keywords:
            keywords["node"] = Node(node, scope.opset, self._training, partial(self._inline, scope))
        inputs = []
        for number, name in enumerate(node.input):
            value = scope.values[name] if name else None
            if isinstance(value, _Initializer):
                value.is_statistic |= number in converter.statistics
            inputs.append(self._resolved(value, number in converter.settings))
        build = partial(self._built, node, scope, converter, inputs, keywords)
        return self._as_one_op(node, inputs, build)

    def _built(
        self,
        node: onnx.NodeProto,
        scope: Scope,
        converter: Converter,
        inputs: Sequence[Any],
        keywords: Mapping[str, Any],
    ) -> Any:
        return converter.build(*inputs, **keywords)

    def _by_definition(self, node: onnx.NodeProto, scope: Scope, schema: Schema) -> Sequence[Any]:
        inputs = [self._resolved(scope.values[name]) if name else None for name in node.input]

        def build() -> list[Any]:
            body = body_of(node, schema, inputs)
            values = dict.fromkeys(body.input) | dict(zip(body.input, inputs, strict=False))
            inner = Scope(ChainMap(values), opset_of(body), caller=scope.caller or node)
            for each in body.node:
                self._convert(each, inner)
            return [self._resolved(inner.values.get(name)) for name in body.output]

        return self._as_one_op(node, inputs, build)

    def _inline(self, outer: Scope, body: onnx.GraphProto, inputs: Sequence[Any]) -> list[Any]:
        if len(inputs) > len(body.input):
            raise BadValueError(f"Its body takes {len(body.input)} inputs, not {len(inputs)}.")
        scope = self._entered(body, outer)
        scope.values.update(zip((x.name for x in body.input), inputs, strict=False))
        for node in body.node:
            self._convert(node, scope)
        return [self._resolved(scope.values[x.name]) for x in body.output]

    def _as_one_op(
        self, node: onnx.NodeProto, inputs: Sequence[Any], build: Callable[[], Any]
    ) -> Sequence[Any]:
        """Build in a scope that has the node's name, which the op of its first output takes."""
        graph, kind = self._graph, node.op_type
        name, first = graph._unique_name(op_name(node.name or kind)), len(graph._operations)
        operands = [x._type for x in inputs if isinstance(x, Tensor)]
        try:
            with graph._within(prefix=name + "/", function=kind):
                built = build()
        except UnsupportedError as error:
            raise UnsupportedError(f"{kind} with {error}") from None
        except _MISUSE as error:
            heading = f"{kind} '{_label(node)}': {', '.join(map(str, operands))}"
            if not isinstance(error, DataflowError):
                problem = f"Its inputs or attributes do not suit the operator: {error!r}"
                raise BadValueError(f"{heading}\n{problem}") from error
            if not isinstance(error, BadValueError | BadTypeError):
                raise
            if any(x.shape is None for x in operands):
                raise UnsupportedError(f"{kind} with an input whose rank varies") from None
            raise type(error)(f"{heading}\n{error}") from None
        results = built if isinstance(built, list) else [built]
        for number, output in enumerate(node.output):
            if output and (number >= len(results) or results[number] is None):
                raise UnsupportedError(f"{kind} with output number {number}")
        main = results[0]
        is_new = type(main) is Tensor and main.op._index >= first
        if is_new and main.op.name.startswith(name + "/"):
            graph._rename(main.op, name, kind)
        return results


def _label(node: onnx.NodeProto) -> str:
    return node.name or next(filter(None, node.output), node.op_type)


def _ranked(value: Any, declared: onnx.TypeProto | None) -> Any:
    """Take a rank from the model where we found none. Declared sizes are too often stale, so they
    are only expected."""
    shape = None if declared is None else types.shape_of(declared)
    if shape is None or not isinstance(value, Tensor):
        return value
    if value._type.shape is None:
        value = Identity((None,) * len(shape))(value)
    expect(value, shape)
    return value


def _report(refusals: Mapping[str, Mapping[str, None]]) -> str:
    lines = ["The model uses what is not supported:"]
    for reason, (first, *others) in sorted(refusals.items()):
        lines.append(f"  {reason} (at {first!r}{f' and {len(others)} more' * bool(others)})")
    for domain, advice in _ADVICE.items():
        lines += [advice] * any(x.startswith(f"operator {domain}.") for x in refusals)
    return "\n".join(lines)
