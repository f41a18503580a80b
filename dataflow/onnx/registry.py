"""The converters, by operator and opset.

A converter's signature says all that it supports, so a model can be refused before anything is
built, and no attribute can go unread:

    @converts("Gelu", since=20)
    def gelu(x: Tensor, *, approximate: Literal["none", "tanh"]) -> Tensor: ...

Positional parameters take the inputs, with None for one that is left out. Keyword parameters take
the attributes, with the schema's defaults. A `Literal` lists the values allowed, a `DType` is an
element type, and the keyword `node` takes the `Node` being converted.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal, TypeAlias, TypeVar, get_args, get_origin

import onnx

from dataflow.dtypes import DType
from dataflow.onnx.types import UnsupportedError, dtype_of, value_of_attribute

F = TypeVar("F", bound=Callable[..., Any])
# An `onnx.defs.OpSchema`, whose type stubs lack its function bodies.
Schema: TypeAlias = Any

# The opsets whose definitions the converters follow.
OLDEST, NEWEST = 7, 29
# ONNX's own cases hold it to NumPy's draws, so its definition would give what they call wrong.
_REFUSED = {"Bernoulli"}


@dataclass(frozen=True)
class Converter:
    build: Callable[..., Any]
    opsets: range
    # The inputs that steer the operator, such as scales and limits. They are never weights.
    settings: Collection[int] = ()
    # The inputs that are weights, but are not learnt by gradient.
    statistics: Collection[int] = ()
    # Under `dynamic_batch` it takes the whole batch as its first input, since it draws numbers or
    # takes statistics, and these outputs have that input's rows. Other converters are vmapped.
    whole_batch: Collection[int] = ()
    # Its inputs' values decide the size of an output.
    sized_by_data: bool = False
    # Another converter, to which it passes its attributes on.
    attributes_of: Callable[..., Any] | None = None

    @cached_property
    def keywords(self) -> Mapping[str, Any]:
        """Each keyword parameter's annotation."""
        signature = inspect.signature(self.attributes_of or self.build, eval_str=True)
        parameters = signature.parameters.values()
        return {x.name: x.annotation for x in parameters if x.kind is x.KEYWORD_ONLY}

    def argument(self, op_type: str, attribute: onnx.AttributeProto) -> Any:
        name = attribute.name
        if name not in self.keywords or name == "node":
            raise UnsupportedError(f"attribute {name} of {op_type}")
        value, annotation = value_of_attribute(attribute), self.keywords[name]
        if get_origin(annotation) is Literal and value not in get_args(annotation):
            raise UnsupportedError(f"attribute {name}={value!r} of {op_type}")
        if DType in (annotation, *get_args(annotation)):
            return dtype_of(value) if value else None
        return value


CONVERTERS: dict[str, list[Converter]] = {}


def converts(
    *op_types: str, since: int = OLDEST, until: int = NEWEST, **traits: Any
) -> Callable[[F], F]:
    """Declare the converter of some operators, for the opsets from `since` to `until` inclusive."""

    def declare(build: F) -> F:
        converter = Converter(build, range(since, until + 1), **traits)
        for op_type in op_types:
            CONVERTERS.setdefault(op_type, []).append(converter)
        return build

    return declare


def _schema(op_type: str, opset: int) -> Schema:
    return onnx.defs.get_schema(op_type, opset) if onnx.defs.has(op_type, opset) else None


@cache
def find(op_type: str, opset: int) -> tuple[Schema, Converter | None]:
    """An operator's definition, and its converter unless the definition's own body is to serve.

    An opset outside ours will do for an operator that is the same there as in the nearest of ours.
    """
    nearest = min(max(opset, OLDEST), NEWEST)
    if op_type in _REFUSED or not onnx.defs.has(op_type):
        raise UnsupportedError(f"operator {op_type}")
    if opset > onnx.defs.onnx_opset_version():
        raise UnsupportedError(f"opset {opset}, which is newer than the installed onnx package")
    schema, ours = _schema(op_type, opset), _schema(op_type, nearest)
    if schema is None or ours is None or schema.since_version != ours.since_version:
        raise UnsupportedError(f"operator {op_type} as of opset {opset}")
    converter = next((x for x in CONVERTERS.get(op_type, ()) if nearest in x.opsets), None)
    if not (converter or schema.has_function or schema.has_context_dependent_function):
        raise UnsupportedError(f"operator {op_type}")
    return schema, converter
