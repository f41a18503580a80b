"""Reverse-mode gradients. They are built from ops, so they can be differentiated in turn."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

from dataflow import dtypes
from dataflow.core.sparse import IndexedSlices
from dataflow.core.tensor import Operation, Tensor
from dataflow.ops import arrays
from dataflow.ops.creation import convert_to_tensor
from dataflow.primitives import elementwise
from dataflow.primitives.flow import Body, Compound, Output
from dataflow.primitives.indexing import Gather
from dataflow.primitives.lists import AddLists, ListType
from dataflow.primitives.movement import Reshape, SizeOf, sizes_of
from dataflow.primitives.reduction import SumLike
from dataflow.primitives.shaping import Identity, SameShape
from dataflow.primitives.state import ReadAfter
from dataflow.support.traversal import reachable

Gradient = Tensor | IndexedSlices
# Given an op with several results, its wanted operands and its results' gradients, theirs.
CompoundRule = Callable[[Operation, list[int], dict[Tensor, Any]], dict[int, Any]]


def backpropagate(
    seeds: Sequence[tuple[Tensor, Callable[[], Gradient]]],
    sources: set[Tensor],
    through_compound: CompoundRule,
    prefix: str,
    colocate: bool,
    stopped: Collection[Tensor] = (),
    within: Body | None = None,
) -> dict[Tensor, Gradient]:
    """The gradients of the sources that have one, given a way to build each output's.

    `within` a body, it goes no further than the tensors that the body takes from outside.
    """
    path = _path([y for y, _ in seeds], sources, stopped, within)
    on_path = set(path)
    parts: dict[Tensor, list[Gradient]] = {}
    # For each op with several results, their gradients.
    of_results: dict[Tensor, dict[Tensor, Gradient]] = {}
    totals: dict[Tensor, Gradient] = {}
    for y, build in seeds:
        with _beside(y.op, prefix, colocate):
            if y in on_path:
                parts.setdefault(y, []).append(build())
    for tensor in reversed(path):
        if tensor not in parts and tensor not in of_results:
            continue
        op, primitive = tensor.op, tensor.op._primitive
        operands = () if tensor in stopped else _operands(tensor, within)
        wanted = [index for index, operand in enumerate(operands) if operand in on_path]
        with _beside(op, prefix, colocate):
            if isinstance(primitive, Compound):
                found = list(through_compound(op, wanted, of_results.pop(tensor)).items())
            else:
                total = totals[tensor] = _sum(parts.pop(tensor))
                if wanted and isinstance(primitive, Output):
                    of_results.setdefault(operands[0], {})[tensor] = total
                    continue
                found = list(_backward(tensor, wanted, total)) if wanted else []
        for index, part in found:
            parts.setdefault(operands[index], []).append(part)
    return {x: total for x, total in totals.items() if x in sources}


def is_differentiable(tensor: Tensor) -> bool:
    return tensor.dtype.is_floating or tensor.dtype.is_complex


def upstream(outputs: Sequence[Tensor], within: Body | None) -> set[Tensor]:
    return reachable(outputs, lambda tensor: _operands(tensor, within))


def _operands(tensor: Tensor, within: Body | None) -> Sequence[Tensor]:
    return tensor.op.inputs if within is None or tensor.op._body is within else ()


def _path(
    outputs: Sequence[Tensor],
    sources: set[Tensor],
    stopped: Collection[Tensor],
    within: Body | None,
) -> list[Tensor]:
    """The float tensors that lie between a source and an output, in building order."""
    path: dict[Tensor, None] = {}
    behind = reachable(outputs, lambda x: () if x in stopped else _operands(x, within))
    for tensor in sorted(behind, key=lambda tensor: tensor.op._index):
        reached = tensor in sources or any(x in path for x in _operands(tensor, within))
        if reached and is_differentiable(tensor):
            path[tensor] = None
    return list(path)


@contextmanager
def _beside(op: Operation, prefix: str, colocate: bool) -> Iterator[None]:
    """The scope of one op's gradient."""
    changes: dict[str, Any] = {"colocated_with": (op,), "request": None} if colocate else {}
    changes["precision"] = op._origin.precision
    with op.graph._within(prefix=f"{prefix}{op.name}_grad/", forward=op.name, **changes):
        yield


def _sum(parts: list[Gradient]) -> Gradient:
    sparse = [part for part in parts if isinstance(part, IndexedSlices)]
    if len(parts) == 1:
        return parts[0]
    if len(sparse) < len(parts):
        dense = [convert_to_tensor(part) for part in parts]
        return reduce(
            AddLists() if isinstance(dense[0]._type, ListType) else elementwise.add, dense
        )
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
                fits |= isinstance(part._type, ListType)
                yield index, part if fits else fit(part, operands[index])


def _rows_touched(grad: Tensor, table: Tensor, indices: Tensor) -> IndexedSlices:
    count = indices._type.size if indices._type.is_fixed else SizeOf()(indices)
    values = Reshape((count, *sizes_of(table)[1:]))(grad)
    rows = elementwise.Cast(dtypes.int64)(Reshape((count,))(indices))
    return IndexedSlices(values, rows, arrays.shape(table, out_type=dtypes.int64))
