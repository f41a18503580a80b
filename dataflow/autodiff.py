"""Reverse-mode gradients. They are built from ops, so they can be differentiated in turn."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

from dataflow import dtypes
from dataflow.errors import BadTypeError, BadValueError
from dataflow.graph import Graph
from dataflow.ops import arrays
from dataflow.ops.creation import convert_to_tensor
from dataflow.primitives import elementwise
from dataflow.primitives.indexing import Gather
from dataflow.primitives.movement import Reshape, SizeOf, sizes_of
from dataflow.primitives.reduction import SumLike
from dataflow.primitives.shaping import BroadcastLike, Identity, SameShape
from dataflow.primitives.state import ReadAfter
from dataflow.sparse import IndexedSlices
from dataflow.tensor import Operation, Tensor

Gradient = Tensor | IndexedSlices


def gradients(
    ys: Any,
    xs: Any,
    grad_ys: Any = None,
    name: str = "gradients",
    colocate_gradients_with_ops: bool = False,
    *,
    stop_gradients: Any = None,
) -> list[Gradient | None]:
    """The gradient of the sum of `ys` for each of `xs`, or None where `ys` do not depend on it.

    `grad_ys` weighs the elements of `ys`. The gradient of a table that is only looked up in is an
    IndexedSlices. With `colocate_gradients_with_ops`, each op's gradient runs where the op does.
    """
    outputs, sources = _tensors(ys, "ys"), _tensors(xs, "xs")
    weights = [None] * len(outputs) if grad_ys is None else _listed(grad_ys)
    if not outputs or len(weights) != len(outputs):
        raise BadValueError(f"There are {len(outputs)} `ys` and {len(weights)} `grad_ys`.")
    graph = outputs[0].graph
    for tensor in outputs + sources:
        graph._operation(tensor)
    stopped = set(_tensors(stop_gradients, "stop_gradients") if stop_gradients is not None else [])
    path = _path(outputs, set(sources))
    on_path = set(path)

    with graph.as_default(), graph.name_scope(name) as prefix:
        parts: dict[Tensor, list[Gradient]] = {}
        totals: dict[Tensor, Gradient] = {}
        for y, weight in zip(outputs, weights, strict=True):
            with _beside(graph, y.op, prefix, colocate_gradients_with_ops):
                if y in on_path:
                    parts.setdefault(y, []).append(_seed(y, weight))
        for tensor in reversed(path):
            if tensor not in parts:
                continue
            with _beside(graph, tensor.op, prefix, colocate_gradients_with_ops):
                total = totals[tensor] = _sum(parts.pop(tensor))
                operands = () if tensor in stopped else tensor.op.inputs
                wanted = [index for index, operand in enumerate(operands) if operand in on_path]
                for index, part in _backward(tensor, wanted, total) if wanted else ():
                    parts.setdefault(operands[index], []).append(part)
    return [totals.get(x) for x in sources]


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _tensors(value: Any, argument: str) -> list[Tensor]:
    items = [x._dense() if isinstance(x, IndexedSlices) else x for x in _listed(value)]
    for item in items:
        if not isinstance(item, Tensor):
            raise BadTypeError(f"`{argument}` takes tensors, not {item!r:.80}.")
    return items


def _path(outputs: Sequence[Tensor], sources: set[Tensor]) -> list[Tensor]:
    """The float tensors that lie between a source and an output, in building order."""
    upstream, pending = set(outputs), list(outputs)
    while pending:
        fresh = set(pending.pop().op.inputs) - upstream
        upstream |= fresh
        pending += fresh
    path: dict[Tensor, None] = {}
    for tensor in sorted(upstream, key=lambda tensor: tensor.op._index):
        reached = tensor in sources or any(operand in path for operand in tensor.op.inputs)
        if reached and tensor.dtype.is_floating:
            path[tensor] = None
    return list(path)


@contextmanager
def _beside(graph: Graph, op: Operation, prefix: str, colocate: bool) -> Iterator[None]:
    """The scope of one op's gradient."""
    changes = {"colocated_with": (op,), "request": None} if colocate else {}
    with graph._within(prefix=f"{prefix}{op.name}_grad/", forward=op.name, **changes):
        yield


def _seed(y: Tensor, weight: Any) -> Tensor:
    if weight is None:
        return BroadcastLike()(y._like(1), y)
    return BroadcastLike()(convert_to_tensor(weight, y.dtype), y)


def _sum(parts: list[Gradient]) -> Gradient:
    sparse = [part for part in parts if isinstance(part, IndexedSlices)]
    if len(parts) == 1:
        return parts[0]
    if len(sparse) < len(parts):
        return reduce(elementwise.add, map(convert_to_tensor, parts))
    values = arrays.concat([part.values for part in sparse], 0)
    indices = arrays.concat([part.indices for part in sparse], 0)
    return IndexedSlices(values, indices, sparse[0].dense_shape)


def _backward(result: Tensor, wanted: list[int], grad: Gradient) -> Iterator[tuple[int, Gradient]]:
    """The gradient of each wanted operand that has one."""
    primitive, operands = result.op._primitive, result.op.inputs
    if isinstance(grad, IndexedSlices) and isinstance(primitive, ReadAfter | Identity):
        passed = (i for i in wanted if primitive.gradient(i, grad.values, result) is not None)
        yield from ((index, grad) for index in passed)
    elif isinstance(primitive, Gather) and primitive.axis == 0:
        yield 0, _rows_touched(convert_to_tensor(grad), *operands)
    else:
        parts = primitive.gradients(wanted, convert_to_tensor(grad), result, *operands)
        fit = SumLike() if primitive.broadcasts else SameShape()
        for index, part in zip(wanted, parts, strict=True):
            if part is not None:
                fits = part._type == operands[index]._type and part._type.is_fixed
                yield index, part if fits else fit(part, operands[index])


def _rows_touched(grad: Tensor, table: Tensor, indices: Tensor) -> IndexedSlices:
    count = indices._type.size if indices._type.is_fixed else SizeOf()(indices)
    values = Reshape((count, *sizes_of(table)[1:]))(grad)
    rows = elementwise.Cast(dtypes.int64)(Reshape((count,))(indices))
    return IndexedSlices(values, rows, arrays.shape(table, out_type=dtypes.int64))
