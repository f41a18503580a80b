"""If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import onnx

import dataflow as df
from dataflow.core.shapes import Shape, Size, either_shape
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.flow.bodies import LoopBuilder, for_user, passed_out
from dataflow.flow.functional import iterate
from dataflow.onnx.known import entry, value_of
from dataflow.onnx.node import Node
from dataflow.onnx.ops.axes import moveaxis
from dataflow.onnx.ops.sequences import Series
from dataflow.onnx.ops.windows import Ints, per_axis
from dataflow.onnx.registry import converts
from dataflow.onnx.types import UnsupportedError
from dataflow.ops.indexing.positions import as_position
from dataflow.ops.sizes import larger
from dataflow.primitives import lists
from dataflow.primitives.movement import Reshape

Value = Tensor | Series
# A tensor's shape, or the shapes of a sequence's elements.
Outline = Shape | frozenset[Shape]


def _parts(values: Sequence[Value]) -> list[Tensor]:
    """The tensors by which values pass in and out of a body."""
    groups = (
        [x] if isinstance(x, Tensor) else [x.as_list(), as_position(x.length)] for x in values
    )
    return [part for group in groups for part in group]


def _rebuilt(like: Value, outline: Outline, parts: Iterator[Tensor]) -> Value:
    if isinstance(like, Tensor):
        return next(parts)
    return replace(like, items=next(parts), length=next(parts), shapes=outline)


def _outline(value: Value) -> Outline:
    return value._type.shape if isinstance(value, Tensor) else value.shapes


def _allowing(outline: Outline, value: Value) -> Outline:
    if isinstance(value, Tensor):
        return either_shape(outline, value._type.shape)
    shapes = outline | value.shapes
    return frozenset([replace(value, shapes=shapes).element.shape]) if shapes else shapes


@converts("If")
def if_(
    condition: Tensor, *, then_branch: onnx.GraphProto, else_branch: onnx.GraphProto, node: Node
) -> list[Value]:
    condition = Reshape(())(condition)
    if (known := value_of(condition)) is not None:
        return node.inline(then_branch if known else else_branch, [])
    given = []

    def branch(body: onnx.GraphProto) -> list[Tensor]:
        given.append(node.inline(body, []))
        return _parts(given[-1])

    parts = iter(df.cond(condition, lambda: branch(then_branch), lambda: branch(else_branch), True))
    return [_rebuilt(a, _allowing(_outline(a), b), parts) for a, b in zip(*given, strict=True)]


@converts("Loop")
def loop(
    most: Tensor | None = None,
    condition: Tensor | None = None,
    *firsts: Value,
    body: onnx.GraphProto,
    node: Node,
) -> list[Value]:
    """What is carried may change its shape, so the body is built until the shapes allow for it."""
    graph, count = df.get_default_graph(), len(firsts)
    starts = df.constant(True) if condition is None else Reshape(())(condition)
    outlines = [_allowing(_outline(x), x) for x in firsts]
    while True:
        builder = LoopBuilder(graph)
        goes_on, done = builder.carry(starts), builder.carry(as_position(0))
        carried = [_carried(builder, *pair) for pair in zip(firsts, outlines, strict=True)]
        with for_user(graph, builder.body):
            test = passed_out(goes_on)
            again, *given = node.inline(body, [builder.counter, goes_on, *carried])
            results = [Reshape(())(again), done + 1, *_parts(given[:count])]
            builder.body.results += map(passed_out, results)
        allowed = [_allowing(*pair) for pair in zip(outlines, given, strict=False)]
        if allowed == outlines:
            break
        outlines = allowed
    for row in given[count:]:
        rows = builder.carry(lists.empty(graph, row._type))
        with for_user(graph, builder.body):
            builder.body.results.append(lists.Put()(rows, builder.counter, row))
    limit = int(df.int64.max) if most is None else entry(most)
    # With no `cond` input the specification ignores the body's, but exporters write `break` so.
    is_counted = value_of(starts) and (again is goes_on or value_of(again))
    if is_counted and most is None and condition is None:
        raise BadValueError("It has neither a count nor a condition, so it would never end.")
    _, iterations, *rest = builder.close(limit, None if is_counted else test)
    length: Size = larger(limit, 0) if is_counted else iterations
    parts = iter(rest)
    lasts = [_rebuilt(*pair, parts) for pair in zip(firsts, outlines, strict=True)]
    return lasts + [lists.Stack(length, row._type)(next(parts)) for row in given[count:]]


def _carried(builder: LoopBuilder, first: Value, outline: Outline) -> Value:
    if isinstance(first, Tensor):
        return builder.carry(first, first._type.with_shape(outline))
    items, length = _parts([first])
    parts = builder.carry(items, items._type.with_shape(None)), builder.carry(length)
    return _rebuilt(first, outline, iter(parts))


@converts("Scan", since=9)
def scan(
    *inputs: Tensor,
    body: onnx.GraphProto,
    num_scan_inputs: int,
    scan_input_axes: Ints = None,
    scan_input_directions: Ints = None,
    scan_output_axes: Ints = None,
    scan_output_directions: Ints = None,
    node: Node,
) -> list[Tensor]:
    def step(state: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        given = node.inline(body, [*state, *rows])
        return given[:count], given[count:]

    def options(tensors: Sequence[Tensor], axes: Ints, directions: Ints) -> Iterator[Any]:
        columns = (per_axis(x, len(tensors), 0, "axes and directions") for x in (axes, directions))
        return zip(tensors, *columns, strict=True)

    count = len(inputs) - num_scan_inputs
    elements = [
        moveaxis(df.reverse(x, [axis]) if backwards else x, axis, 0)
        for x, axis, backwards in options(inputs[count:], scan_input_axes, scan_input_directions)
    ]
    lasts, stacks = iterate(step, list(inputs[:count]), elements)
    return lasts + [
        moveaxis(df.reverse(x, [0]) if backwards else x, 0, axis)
        for x, axis, backwards in options(stacks, scan_output_axes, scan_output_directions)
    ]


@converts("Scan", until=8)
def scan_each_of_a_batch(
    lengths: Tensor | None,
    *inputs: Tensor,
    body: onnx.GraphProto,
    num_scan_inputs: int,
    directions: Ints = None,
    node: Node,
) -> list[Tensor]:
    if lengths is not None:
        raise UnsupportedError("the input sequence_lens")
    how: dict[str, Any] = {"num_scan_inputs": num_scan_inputs, "scan_input_directions": directions}
    _, ys = iterate(lambda _, row: ((), scan(*row, body=body, node=node, **how)), (), list(inputs))
    return ys
