"""The kinds of attribute that a saved op may have, and how each is written and read."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta

from dataflow.core.tensor import Tensor
from dataflow.primitives.window import Window
from dataflow.saved_model import records
from dataflow.saved_model.formulas import Formula
from dataflow.saved_model.records import RANKED, Positive, Record
from dataflow.support import limits
from dataflow.support.stored import Count, Int


@dataclass(frozen=True)
class Kind:
    """`stored` is the type that a file's value must have. The functions also take the op lists."""

    stored: Any
    dump: Callable[[Any, Any], Any] = lambda writer, value: value
    load: Callable[[Any, Any], Any] = lambda reader, value: value


class _Computed(Record, frozen=True):
    """A size that an earlier op gives."""

    op: Count


def _dump_sizes(writer: Any, value: Any) -> Any:
    if isinstance(value, tuple):
        return [_dump_sizes(writer, item) for item in value]
    return _Computed(writer.number[value.op]) if isinstance(value, Tensor) else value


def _load_sizes(reader: Any, value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(_load_sizes(reader, item) for item in value)
    if not isinstance(value, _Computed):
        return value
    if not (size := reader.tensor(value.op)).dtype.is_integer:
        raise ValueError(f"a size is {size.dtype}")
    return size


def _load_spans(reader: Any, spans: Any) -> Any:
    if not all(step for _, _, step in spans):
        raise ValueError("a step is zero")
    return _load_sizes(reader, spans)


def optional(kind: Kind) -> Kind:
    return Kind(
        kind.stored | None,
        lambda writer, value: None if value is None else kind.dump(writer, value),
        lambda reader, value: None if value is None else kind.load(reader, value),
    )


def one_of(*words: str) -> Kind:
    return Kind(Literal[words])


_Axis = Annotated[int, Meta(ge=-limits.RANK.most, le=limits.RANK.most)]
_Size = Int | _Computed
_Pads = tuple[Count, Count]


class _Window(Record, frozen=True):
    strides: tuple[Positive, Positive]
    padding: Literal["SAME", "VALID"] | tuple[_Pads, _Pads]
    dilations: tuple[Positive, Positive]


FLAG, INT, COUNT, FLOAT, TEXT = Kind(bool), Kind(Int), Kind(Count), Kind(float), Kind(str)
AXIS, AXES = Kind(_Axis), Kind(Annotated[tuple[_Axis, ...], RANKED])
PAIR = Kind(tuple[Positive, Positive])
SHAPE = Kind(records.Shape)
SIZE = Kind(_Size, _dump_sizes, _load_sizes)
SIZES = Kind(Annotated[tuple[_Size, ...], RANKED], _dump_sizes, _load_sizes)
SPANS = Kind(
    Annotated[tuple[tuple[_Size | None, _Size | None, Int], ...], RANKED], _dump_sizes, _load_spans
)
TEMPLATE = Kind(tuple[str | None, ...])
# It goes to `str.format`, whose fields could otherwise reach attributes, or ask for a vast width.
COMPLAINT = Kind(Annotated[str, Meta(max_length=1000, pattern=r"\A(?:[^{}]|\{[01]?\})*\Z")])
IDENTIFIER = Kind(Annotated[str, Meta(pattern=r"\A[A-Za-z_][A-Za-z0-9_]*\Z")])
FORMULA = Kind(Formula)
DTYPE = Kind(str, lambda writer, x: x.name, lambda reader, x: records.dtype_named(x))
TYPE = Kind(records.Type, lambda writer, x: records.Type.of(x), lambda reader, x: x.restored())
WINDOW = Kind(
    _Window,
    lambda writer, x: _Window(x.strides, x.padding, x.dilations),
    lambda reader, x: Window(x.strides, x.padding, x.dilations),
)
TENSOR = Kind(Count, lambda writer, x: writer.number[x.op], lambda reader, x: reader.tensor(x))
# Those that were not saved do not run, and so order nothing.
OPS = Kind(
    tuple[Count, ...],
    lambda writer, ops: [writer.number[op] for op in ops if op in writer.number],
    lambda reader, numbers: tuple(reader.ops[x] for x in numbers),
)
VARIABLE = Kind(
    Count,
    lambda writer, name: writer.number[writer.graph._variables[name].op],
    lambda reader, x: reader.variable(x).op.name,
)
BODY = Kind(Count, lambda writer, x: writer.body(x), lambda reader, x: reader.finished_body(x))
BODIES = Kind(
    Annotated[tuple[Count, ...], Meta(min_length=1)],
    lambda writer, bodies: [writer.body(x) for x in bodies],
    lambda reader, numbers: tuple(map(reader.finished_body, numbers)),
)
