"""Ops that read a tensor at computed positions."""

from __future__ import annotations

from typing import Any

import numpy as np

from dataflow.core import shapes
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.ops.composite import composite
from dataflow.ops.control import checked
from dataflow.ops.creation import convert_to_tensor
from dataflow.ops.indexing.positions import (
    as_indices,
    as_position,
    coordinates_in,
    counted,
    merged,
    swapped,
    wide,
)
from dataflow.ops.sizes import as_axes, as_int, as_size, as_sizes
from dataflow.primitives import elementwise as each
from dataflow.primitives.boundary import CheckRange
from dataflow.primitives.bounds import CheckWithin
from dataflow.primitives.elementwise import select
from dataflow.primitives.indexing import Gather
from dataflow.primitives.movement import Broadcast, Concat, Reshape, Slice, sizes_of, spans_along
from dataflow.primitives.reduction import Reduce
from dataflow.primitives.scan import Scan
from dataflow.primitives.shaping import ExpandDims, Identity
from dataflow.primitives.sorting import Search


@composite("GatherV2")
def gather(
    params: Any,
    indices: Any,
    validate_indices: Any = None,
    name: str | None = None,
    axis: Any = None,
    batch_dims: int = 0,
) -> Tensor:
    """Look up `indices` along `axis`, which their axes replace.

    The first `batch_dims` axes of the two are shared, and `axis` is by default the next. An index
    out of range is an error on every device, whatever `validate_indices` says. The gradient of a
    lookup along axis 0 is an IndexedSlices.
    """
    table, rows, batch = convert_to_tensor(params), as_indices(indices), as_int(batch_dims)
    if batch and not -rows._type.rank <= batch <= rows._type.rank:
        raise BadValueError(f"`batch_dims` is {batch}, but the indices are {rows._type}.")
    if batch < 0:
        batch += rows._type.rank
    along = shapes.normal_axis(batch if axis is None else as_int(axis), table._type.rank)
    if along < batch:
        raise BadValueError(f"Axis {along} is one of the {batch} shared by `batch_dims`.")
    return Gather(along, batch)(table, checked(rows, CheckRange("Index", sizes_of(table)[along])))


@composite("BatchGather")
def batch_gather(params: Any, indices: Any, name: str | None = None) -> Tensor:
    """`gather`, with every axis of `indices` but the last shared with `params`."""
    return gather(params, indices, batch_dims=-1)


@composite("GatherNd")
def gather_nd(params: Any, indices: Any, name: str | None = None, batch_dims: int = 0) -> Tensor:
    """Look up the element or slice at each row of coordinates along the last axis of `indices`.

    The first `batch_dims` axes of the two are shared, and the coordinates are for those after.
    """
    table, rows, batch = convert_to_tensor(params), as_indices(indices), as_int(batch_dims)
    if batch and not 0 < batch < min(rows._type.rank, table._type.rank + 1):
        raise BadValueError(f"`batch_dims` cannot be {batch} for these operands.")
    offsets, depth = coordinates_in(rows, sizes_of(table)[batch:])
    return Gather(batch, batch)(merged(table, batch, batch + depth), offsets)


@composite("ReverseSequence", seq_dim="seq_axis", batch_dim="batch_axis")
def reverse_sequence(
    input: Any, seq_lengths: Any, seq_axis: Any, batch_axis: Any = None, name: str | None = None
) -> Tensor:
    """Reverse the first `seq_lengths[i]` steps of each sequence `i`, and leave the rest.

    `batch_axis` is by default 0.
    """
    x, lengths = convert_to_tensor(input), Identity((None,))(as_indices(seq_lengths))
    axes = seq_axis, 0 if batch_axis is None else batch_axis
    along, across = (shapes.normal_axis(as_int(axis), x._type.rank) for axis in axes)
    if along == across:
        raise BadValueError(f"`seq_axis` and `batch_axis` are both {along}.")
    size = sizes_of(x)[along]
    ends = ExpandDims(1)(wide(checked(lengths, CheckRange("Sequence length", size + 1))))
    steps = counted(size)
    sources = select(steps < ends, ends - 1 - steps, steps)
    return swapped(Gather(along or across, 1)(swapped(x, 0, across), sources), 0, across)


@composite("Roll")
def roll(input: Any, shift: Any, axis: Any, name: str | None = None) -> Tensor:
    """Move the elements `shift` places along `axis`; those that pass one end come in at the other.

    Both may be lists, of one length.
    """
    x, shifts, axes = convert_to_tensor(input), as_sizes(shift), as_axes(axis) or ()
    if len(shifts) != len(axes):
        raise BadValueError(f"There are {len(shifts)} shifts for {len(axes)} axes.")
    rank = x._type.rank
    for places, along in zip(shifts, (shapes.normal_axis(a, rank) for a in axes), strict=True):
        size = sizes_of(x)[along]
        if isinstance(places, Tensor) or isinstance(size, Tensor):
            x = Gather(along).densely(
                x, each.floor_modulo(counted(size, -places), as_position(size))
            )
        elif size and (cut := -places % size):
            ends = (cut, None), (None, cut)
            x = Concat(along)(*(Slice(spans_along(rank, along, *end))(x) for end in ends))
    return x


@composite("Repeat")
def repeat(input: Any, repeats: Any, axis: Any = None, name: str | None = None) -> Tensor:
    """Repeat each slice along `axis`, or with no `axis` each element of the flattened input.

    `repeats` is one count for them all, or a vector with a count for each.
    """
    x, counts = convert_to_tensor(input), wide(as_indices(repeats))
    if axis is None or x._type.shape == ():
        x = Reshape((x._type.size if x._type.is_fixed else -1,))(x)
    along = shapes.normal_axis(0 if axis is None else as_int(axis), x._type.rank)
    sizes = sizes_of(x)
    if counts._type.rank > 1:
        raise BadValueError(f"`repeats` is a number or a vector, not {counts._type}.")
    if counts._type.shape in ((), (1,)):
        times = as_size(Reshape(())(counts))
        spread = Broadcast(shapes.replaced(sizes, along, sizes[along], times))
        return merged(spread(ExpandDims(along + 1)(x)), along, along + 2)
    counts = Broadcast((sizes[along],))(checked(counts, CheckWithin("Count", 0, None)))
    if isinstance(repeats, np.ndarray) or all(map(np.isscalar, _listed(repeats))):
        total: shapes.Size = int(np.maximum(repeats, 0).sum())
    else:
        total = Reshape(())(Reduce(each.add, None)(each.relu(counts)))
    sources = Search(inclusive=True)(Scan("sum", 0)(counts), counted(total))
    return Gather(along).densely(x, sources)


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple | range) else [value]
