"""From a functional graph of ATen operators to ops of the default graph.

Each node has `meta["val"]`, which is its result as fake tensors or a symbolic number. It may have
`meta["source"]`, which names its ops. A random one may have `meta["draw"]`, an int below 2**55:
nodes with the same draw take the same random bits, and by default each has its own. Its
`generator` may be an integer, or a node that gives one, to take the place of the graph's seed.

Under autocast, PyTorch rounds an operator's operands and its result to bfloat16. We hold those
values, and all that is made from them, *wide*: in float32, until they leave the graph. Their ops
have the precision "bfloat16", so only the operands of products are rounded, as in a Session with
that option. The graph is then a float32 step's, and every rewrite of one applies.
"""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch.fx.node import Node, map_arg

import dataflow.torch.ops  # noqa: F401 (it declares the converters)
from dataflow import dtypes
from dataflow.core import shapes
from dataflow.core.graph import get_default_graph
from dataflow.core.origin import Origin, Phase, users_line
from dataflow.core.tensor import Tensor
from dataflow.errors import BadTypeError, BadValueError, UnimplementedError
from dataflow.ops.complex_numbers import Complex, parts, real_type
from dataflow.ops.creation import constant, placeholder
from dataflow.ops.precision import as_type, widened
from dataflow.ops.sizes import VaryingValueError
from dataflow.primitives.shaping import Identity
from dataflow.support.gc_pause import collector_paused
from dataflow.torch import internals
from dataflow.torch.registry import (
    CONVERTERS,
    DECOMPOSITIONS,
    NO_GENERATOR,
    ON_COMPLEX,
    Call,
    Converter,
    Shared,
    find,
)
from dataflow.torch.source import Source
from dataflow.torch.symbols import SYMBOLIC, fixed
from dataflow.torch.types import array_of, dtype_of

# They change no value, or the result's type says what they do.
_UNREAD = {"device", "dtype", "layout", "memory_format", "non_blocking", "pin_memory"}
_UNREAD |= {"requires_grad"}
_NUMBERS = {
    torch.SymInt: dtypes.int64,
    torch.SymFloat: dtypes.float64,
    torch.SymBool: dtypes.bool,
}
_MOST_LINES = 3
_NEEDS_FIXED = "It needs a plain number where it has one that depends on the data."
_CAST = torch.ops.aten._to_copy.default


def decompositions() -> dict[Any, Callable[..., Any]]:
    """The table to trace with: ours and PyTorch's, less the operators that are converted whole."""
    return dict(_decompositions())


@cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    table = {
        overload: function
        for overload, function in internals.decomposition_table.items()
        if not any(find(kept, overload) for kept in (CONVERTERS, ON_COMPLEX))
        and not internals.is_composite(overload)
    }
    for name, function in DECOMPOSITIONS.items():
        table |= dict.fromkeys(_overloads(name), function)
    return {x: table[x] for x in table if hasattr(x, "_schema") and not x._schema.is_mutable}


def _overloads(name: str) -> list[Any]:
    """Those that this version of PyTorch has."""
    namespace, _, rest = name.partition("::")
    base, _, overload = rest.partition(".")
    packet = getattr(getattr(torch.ops, namespace), base, None)
    names = packet.overloads() if packet else []
    return [getattr(packet, each) for each in names if overload in ("", each)]


@collector_paused()
def convert(
    graph: torch.fx.Graph, inputs: Sequence[Any], seed: Tensor | None = None
) -> list[Tensor | Any]:
    """The graph's outputs, in a flat list, for one input to each of its placeholders.

    An output that is a fixed number, or None, stays one. `seed` is an int64 scalar, which a graph
    that draws random numbers needs.
    """
    return _Conversion(graph, seed).outputs(inputs)


@cache
def _defaults(target: Any) -> tuple[Any, ...]:
    arguments = target._schema.arguments if hasattr(target, "_schema") else ()
    return tuple(x.default_value for x in arguments if not x.kwarg_only)


@cache
def _converter(target: Any, on_complex: bool = False) -> Converter | None:
    return find(ON_COMPLEX if on_complex else CONVERTERS, target)


def _is_check(node: Node) -> bool:
    """Whether it matters though nothing reads it. One that has no result can only be that."""
    if node.op != "call_function":
        return False
    if converter := _converter(node.target):
        return converter.is_check
    schema = getattr(node.target, "_schema", None)
    return schema is not None and (schema.is_mutable or not schema.returns)


def _needed(graph: torch.fx.Graph) -> list[Node]:
    wanted: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in wanted or node.op == "output" or _is_check(node):
            wanted.add(node)
            wanted.update(node.all_input_nodes)
    return [node for node in graph.nodes if node in wanted and node.op != "placeholder"]


def _is_complex(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_complex, value))
    return isinstance(value, Tensor | torch.Tensor) and value.dtype.is_complex


def _has_bfloat16(example: Any) -> bool:
    if isinstance(example, list | tuple):
        return any(map(_has_bfloat16, example))
    return isinstance(example, torch.Tensor) and example.dtype is torch.bfloat16


class _Conversion:
    def __init__(self, graph: torch.fx.Graph, seed: Tensor | None) -> None:
        self._traced, self._graph, self._shared = graph, get_default_graph(), Shared(seed)
        self._values: dict[Node, Any] = {}
        self._names: dict[str | None, str] = {}
        self._wide: set[Node] = set()
        # For each thing that is lacking, the lines that need it.
        self._lacking: dict[str, dict[str, None]] = {}
        self._line = users_line()

    def outputs(self, inputs: Sequence[Any]) -> list[Any]:
        for node, given in zip(self._traced.find_nodes(op="placeholder"), inputs, strict=True):
            self._values[node] = given
            self._note(node.meta.get("val"), given)
        *body, output = _needed(self._traced)
        for node in body:
            self._values[node] = self._value(node)
        if self._lacking:
            raise UnimplementedError(self._report())
        results = internals.tree_leaves(map_arg(output.args[0], self._rounded))
        if not self._shared.checks:
            return results
        with self._graph.control_dependencies(self._shared.checks):
            return [Identity()(x) if isinstance(x, Tensor) else x for x in results]

    def _rounded(self, node: Node) -> Any:
        value = self._values[node]
        return as_type(value, dtypes.bfloat16) if node in self._wide else value

    def _widened(self, node: Node) -> Any:
        value = self._values[node]
        return widened(value) if getattr(value, "dtype", None) is dtypes.bfloat16 else value

    def _starts_wide(self, node: Node, source: Source) -> bool:
        """Whether it is one of autocast's casts, or the gradient of a cast that undoes one."""
        is_gradient = source.phase is Phase.BACKWARD and bool(self._wide)
        if node.target is not _CAST or not (source.is_autocast or is_gradient):
            return False
        return node.all_input_nodes[0].meta["val"].dtype is torch.float32

    def _value(self, node: Node) -> Any:
        source = node.meta.get("source") or Source()
        if _has_bfloat16(node.meta.get("val")) and (
            self._starts_wide(node, source) or not self._wide.isdisjoint(node.all_input_nodes)
        ):
            self._wide.add(node)
        if node.target is operator.getitem:
            operands: Any = map_arg(node.args, self._values.__getitem__)
            return operator.getitem(*operands)
        kind = _kind(node)
        path = source.module_path.replace(".", "/").replace(":", "_").strip("/")
        name = self._names[node.name] = self._graph._unique_name(f"{path}/{kind}" if path else kind)
        line = (source.file, source.line) if source.file else self._line
        first = len(self._graph._operations)
        is_half = _has_bfloat16([x.meta.get("val") for x in (node, *node.all_input_nodes)])
        with self._graph._within(
            prefix=name + "/",
            function=kind,
            line=line,
            phase=source.phase,
            forward=self._names.get(source.gradient_of),
            precision="bfloat16" if is_half else "float32" if source.is_exact else None,
        ):
            try:
                result = self._built(node)
            except UnimplementedError as error:
                return self._lacks(node, str(error), line)
            except VaryingValueError:
                # The function is then traced again with plain numbers, which mostly settles it.
                return self._lacks(node, _NEEDS_FIXED, line)
            except (BadValueError, BadTypeError) as error:
                # A stand-in may be the cause, and what is lacking comes first in any case.
                if self._lacking:
                    return self._stand_in(node.meta.get("val"))
                raise type(error)(f"{Origin(name, kind, *line)}: {error}") from None
        principal = result[0] if isinstance(result, list) and result else result
        if isinstance(principal, Tensor) and principal.op._index >= first:
            self._graph._rename(principal.op, name, kind)
        return result

    def _built(self, node: Node) -> Any:
        if node.op == "get_attr":
            return _constant(operator.attrgetter(str(node.target))(self._traced.owning_module))
        example = node.meta.get("val")
        if (
            isinstance(example, SYMBOLIC)
            and (known := self._shared.symbols.find(example)) is not None
        ):
            return known
        is_wide = node in self._wide
        value_of = self._widened if is_wide else self._values.__getitem__
        arguments = map_arg(node.args, value_of)
        arguments = (*arguments, *_defaults(node.target)[len(arguments) :])
        keywords = {
            key: map_arg(value, value_of)
            for key, value in node.kwargs.items()
            if key not in _UNREAD
        }
        if isinstance(seed := keywords.pop("generator", None), torch.Generator):
            raise UnimplementedError(NO_GENERATOR)
        call = Call(node, example, self._shared, seed=seed, is_wide=is_wide)
        for operand in node.all_input_nodes:
            _require_supported(operand.meta.get("val"))
        _require_supported(example)
        converter = _converter(node.target)
        if _is_complex(example) or _is_complex(arguments):
            result = _on_complex(call, arguments, keywords)
        elif converter:
            result = converter.build(call, *arguments, **keywords)
        else:
            raise UnimplementedError("It has no converter.")
        return self._fitted(call, result, example)

    def _fitted(self, call: Call, value: Any, example: Any) -> Any:
        """A converter's result in PyTorch's type, with all that PyTorch knows of its shape."""
        if isinstance(example, list | tuple):
            return [self._fitted(call, *pair) for pair in zip(value, example, strict=True)]
        if isinstance(example, torch.Tensor) and value is not None:
            value = call.operand(value, call.held_as(example.dtype))
            shape = tuple(map(fixed, example.shape))
            if shape != value._type.shape:
                value._type = value._type.with_shape(shapes.merge(value._type.shape, shape))
        elif isinstance(example, SYMBOLIC) and isinstance(value, Tensor):
            is_kept = isinstance(example, torch.SymFloat) and value.dtype is dtypes.float32
            value = value if is_kept else call.operand(value, _NUMBERS[type(example)])
        self._note(example, value)
        return value

    def _note(self, example: Any, value: Any) -> None:
        if not isinstance(value, Tensor):
            return
        if isinstance(example, SYMBOLIC):
            self._shared.symbols.note_number(example, value)
        elif isinstance(example, torch.Tensor):
            for axis, size in enumerate(example.shape):
                if isinstance(size, torch.SymInt):
                    self._shared.symbols.note_size(size, value, axis)

    def _lacks(self, node: Node, cause: str, line: tuple[str, int]) -> Any:
        what = f"{node.target if node.op == 'call_function' else _kind(node)}: {cause}"
        self._lacking.setdefault(what, {})[f"{os.path.basename(line[0])}:{line[1]}"] = None
        return self._stand_in(node.meta.get("val"))

    def _stand_in(self, example: Any) -> Any:
        """A result to go on with, so as to find whatever else is lacking."""
        if isinstance(example, list | tuple):
            return list(map(self._stand_in, example))
        if isinstance(example, SYMBOLIC):
            value = placeholder(_NUMBERS[type(example)], ())
        elif isinstance(example, torch.Tensor):
            try:
                dtype = dtype_of(example.dtype)
            except UnimplementedError:
                dtype = dtypes.float32
            value = placeholder(dtype, tuple(map(fixed, example.shape)))
        else:
            return example
        self._note(example, value)
        return value

    def _report(self) -> str:
        rows = []
        for what, lines in self._lacking.items():
            shown = ", ".join(list(lines)[:_MOST_LINES]) + (" ..." * (len(lines) > _MOST_LINES))
            rows.append(f"  {what} ({shown})")
        advice = "Write those lines with other operators, or move them out of the function."
        return "\n".join(["The function needs what no device can run:", *rows, advice])


def _kind(node: Node) -> str:
    if node.op == "get_attr":
        return "constant"
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def _require_supported(example: Any) -> None:
    if isinstance(example, list | tuple):
        for each in example:
            _require_supported(each)
    elif isinstance(example, torch.Tensor):
        dtype_of(example.dtype)
        if example.layout is not torch.strided:
            raise UnimplementedError(f"No device holds a {example.layout} tensor. Make it dense.")


def _constant(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    _require_supported(value)
    return constant(array_of(value))


def _on_complex(call: Call, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    if converter := _converter(call.node.target, True):
        return converter.build(call, *arguments, **keywords)
    converter = _converter(call.node.target)
    if not (converter and converter.is_linear) or complex in map(type, keywords.values()):
        raise UnimplementedError(
            "It takes no complex numbers. Use their parts." if converter else "It has no converter."
        )

    def part(value: Any, which: int, kinds: str) -> Any:
        if isinstance(value, list | tuple):
            return [part(each, which, kinds) for each in value]
        is_summand = isinstance(value, Tensor) and dtypes.kind_of(value.dtype) in kinds
        return parts(value)[which] if is_summand else value

    # After the first argument, integers and bools are positions and masks.
    of_parts, (first, *rest) = replace(call, is_part=True), arguments
    real, imaginary = (
        converter.build(of_parts, part(first, x, "biufc"), *part(rest, x, "fc"), **keywords)
        for x in (0, 1)
    )

    def joined(*pair: Tensor) -> Tensor:
        return Complex()(*(call.operand(x, real_type(call.dtype)) for x in pair))

    return (
        joined(real, imaginary) if isinstance(real, Tensor) else list(map(joined, real, imaginary))
    )
