"""Scatters that build a new tensor: sparse_to_dense and dynamic_stitch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dataflow import dtypes
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.ops.arrays import broadcast_to, concat, reshape
from dataflow.ops.composite import composite
from dataflow.ops.creation import convert_to_tensor, convert_together, fill, zeros
from dataflow.ops.indexing.scatters import tensor_scatter_nd_update
from dataflow.ops.precision import as_type
from dataflow.ops.reductions import reduce_max
from dataflow.ops.sizes import larger
from dataflow.primitives.movement import sizes_of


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
