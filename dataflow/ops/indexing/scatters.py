"""Ops that write at computed positions: into a variable, a copy of a tensor, or zeros."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from dataflow import dtypes
from dataflow.core.shapes import known
from dataflow.core.tensor import Tensor
from dataflow.core.variables import Variable, assign
from dataflow.errors import BadTypeError, BadValueError
from dataflow.ops.arrays import broadcast_to, concat, reshape
from dataflow.ops.composite import composite, declared
from dataflow.ops.control import checked
from dataflow.ops.creation import convert_to_tensor, convert_together, fill, zeros
from dataflow.ops.indexing.positions import as_indices, coordinates_in, merged
from dataflow.ops.precision import as_type
from dataflow.ops.reductions import reduce_max
from dataflow.ops.sizes import as_sizes, larger
from dataflow.primitives import elementwise as each
from dataflow.primitives.boundary import CheckRange
from dataflow.primitives.bounds import CheckPermutation
from dataflow.primitives.elementwise import Cast, Function
from dataflow.primitives.indexing import Scatter, ScatterAdd
from dataflow.primitives.movement import Broadcast, Reshape, sizes_of
from dataflow.primitives.shaping import Identity
from dataflow.primitives.sorting import ArgSort


def write_rows(
    ref: Variable, scatter: Scatter, depth: int, updates: Tensor, indices: Tensor
) -> Tensor:
    """Scatter into a variable, with `depth` axes from `scatter.axis` merged, and give its value.

    It builds on the run's earlier writes, and runs where the variable lives.
    """
    # A read that asked for a device would be a copy, and the scatter could not be in place.
    with ref.graph._within(request=None, colocated_with=()):
        table = merged(ref._running_value(), scatter.axis, scatter.axis + depth)
    with ref.graph._within(request=None, colocated_with=(ref.op,)):
        return assign(ref, Reshape(ref._type.shape)(scatter(table, updates, indices)))


def _updates_for(ref: Any, updates: Any) -> Tensor:
    if not isinstance(ref, Variable):
        raise BadTypeError(
            f"It writes to a Variable, not {ref!r:.80}. For a tensor, use "
            "df.tensor_scatter_nd_update and its like."
        )
    return convert_to_tensor(updates, ref.dtype)


_IN_PLACE = """An index may repeat, and its updates then apply in order. One out of range is an
error, and changes nothing. It gives the variable's new value; where nothing reads that, as when the
result's `op` is run, it costs only the rows that it writes."""


def _on_rows(name: str, combine: Function | None, summary: str) -> Callable[..., Tensor]:
    def op(
        ref: Variable,
        indices: Any,
        updates: Any,
        use_locking: bool = False,
        name: str | None = None,
    ) -> Tensor:
        values, rows = _updates_for(ref, updates), as_indices(indices)
        if not ref._type.shape:
            raise BadTypeError(f"'{ref.name}' is a scalar, and has no rows.")
        if values._type.shape == ():
            values = Broadcast((*sizes_of(rows), *ref._type.shape[1:]))(values)
        rows = checked(rows, CheckRange("Index", ref._type.shape[0]))
        return write_rows(ref, Scatter(combine), 1, values, rows)

    return declared(op, name, f"{summary}\n\n`updates` may be one number.\n{_IN_PLACE}")


def _at_coordinates(name: str, combine: Function | None, summary: str) -> Callable[..., Tensor]:
    def op(
        ref: Variable,
        indices: Any,
        updates: Any,
        use_locking: bool = False,
        name: str | None = None,
    ) -> Tensor:
        values = _updates_for(ref, updates)
        offsets, depth = coordinates_in(as_indices(indices), ref._type.shape)
        return write_rows(ref, Scatter(combine), depth, values, offsets)

    return declared(op, name, f"{summary}\n\n`indices` is as for `gather_nd`.\n{_IN_PLACE}")


def _on_a_copy(name: str, combine: Function | None, summary: str) -> Callable[..., Tensor]:
    def op(tensor: Any, indices: Any, updates: Any, name: str | None = None) -> Tensor:
        table, values = convert_together(tensor, updates)
        sizes = sizes_of(table)
        offsets, depth = coordinates_in(as_indices(indices), sizes)
        return Reshape(sizes)(Scatter(combine)(merged(table, 0, depth), values, offsets))

    repeats = "The updates of an index that repeats apply in order."
    return declared(op, name, f"{summary}\n\n`indices` is as for `gather_nd`. {repeats}")


# fmt: off
scatter_update = _on_rows("scatter_update", None, "Replace the rows `indices` of a variable.")
scatter_add = _on_rows("scatter_add", each.add, "Add to the rows `indices` of a variable.")
scatter_sub = _on_rows("scatter_sub", each.subtract, "Subtract from rows of a variable.")
scatter_mul = _on_rows("scatter_mul", each.multiply, "Multiply rows of a variable.")
scatter_div = _on_rows("scatter_div", each.divide, "Divide rows of a variable of floats.")
scatter_min = _on_rows("scatter_min", each.minimum, "Lower rows of a variable to `updates`.")
scatter_max = _on_rows("scatter_max", each.maximum, "Raise rows of a variable to `updates`.")

scatter_nd_update = _at_coordinates(
    "scatter_nd_update", None, "Replace elements or slices of a variable.")
scatter_nd_add = _at_coordinates(
    "scatter_nd_add", each.add, "Add to elements or slices of a variable.")
scatter_nd_sub = _at_coordinates(
    "scatter_nd_sub", each.subtract, "Subtract from elements or slices of a variable.")

tensor_scatter_nd_update = _on_a_copy(
    "tensor_scatter_nd_update", None, "`tensor`, with some elements or slices replaced.")
tensor_scatter_nd_add = _on_a_copy(
    "tensor_scatter_nd_add", each.add, "`tensor`, with `updates` added at `indices`.")
tensor_scatter_nd_sub = _on_a_copy(
    "tensor_scatter_nd_sub", each.subtract, "`tensor`, with `updates` subtracted at `indices`.")
tensor_scatter_nd_min = _on_a_copy(
    "tensor_scatter_nd_min", each.minimum, "`tensor`, lowered to `updates` at `indices`.")
tensor_scatter_nd_max = _on_a_copy(
    "tensor_scatter_nd_max", each.maximum, "`tensor`, raised to `updates` at `indices`.")
# fmt: on


@composite("ScatterNd")
def scatter_nd(indices: Any, updates: Any, shape: Any, name: str | None = None) -> Tensor:
    """Zeros of `shape`, with `updates` added at `indices`: the reverse of `gather_nd`."""
    values, sizes = convert_to_tensor(updates), as_sizes(shape)
    offsets, depth = coordinates_in(as_indices(indices), sizes)
    values = Identity((*offsets._type.shape, *known(sizes[depth:])))(values)
    add = ScatterAdd(0, math.prod(sizes[:depth]))
    if values.dtype.is_bool:
        return Reshape(sizes)(add(Cast(dtypes.int32)(values), offsets) > 0)
    return Reshape(sizes)(add(values, offsets))


@composite("InvertPermutation")
def invert_permutation(x: Any, name: str | None = None) -> Tensor:
    """The `y` with `y[x[i]] == i`, for a vector that holds each of 0, 1, 2 ... once."""
    order = checked(Identity((None,))(as_indices(x)), CheckPermutation())
    return Cast(order.dtype)(ArgSort()(order))


@composite("SparseToDense")
def sparse_to_dense(
    sparse_indices: Any,
    output_shape: Any,
    sparse_values: Any,
    default_value: Any = 0,
    validate_indices: bool = True,
    name: str | None = None,
) -> Tensor:
    """`default_value` in `output_shape`, but for `sparse_values` at `sparse_indices`.

    Those are rows of coordinates, in any order, or plain positions in a vector.
    """
    values, default = convert_together(sparse_values, default_value)
    indices = convert_to_tensor(sparse_indices)
    indices = indices if indices._type.rank > 1 else reshape(indices, [-1, 1])
    spread = broadcast_to(values, sizes_of(indices)[:1])
    return tensor_scatter_nd_update(fill(output_shape, default), indices, spread)


@composite("DynamicStitch")
def dynamic_stitch(indices: Sequence[Any], data: Sequence[Any], name: str | None = None) -> Tensor:
    """The rows of each of `data`, at its `indices`: the reverse of `dynamic_partition`.

    The last row for a position wins, and one that gets none is zeros.
    """
    if len(indices) != len(data) or not len(data):
        raise BadValueError(f"There are {len(indices)} lists of indices for {len(data)} of data.")
    places, parts = [as_type(convert_to_tensor(x), dtypes.int64) for x in indices], []
    for at, part in zip(places, convert_together(*data), strict=True):
        rows = sizes_of(reshape(at, [-1]))[0]
        parts.append(reshape(part, [rows, *sizes_of(part)[at._type.rank :]]))
    flat, values = concat([reshape(at, [-1]) for at in places], 0), concat(parts, 0)
    empty = zeros([larger(reduce_max(flat), -1) + 1, *sizes_of(values)[1:]], values.dtype)
    return tensor_scatter_nd_update(empty, flat[:, None], values)
