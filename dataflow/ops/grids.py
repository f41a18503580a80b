"""linspace, meshgrid and sequence_mask."""

from __future__ import annotations

from typing import Any

from dataflow import dtypes
from dataflow.core import shapes
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.ops.composite import composite
from dataflow.ops.creation import convert_to_tensor, convert_together
from dataflow.ops.indexing.positions import counted
from dataflow.ops.precision import as_type, working_type
from dataflow.ops.reductions import reduce_max
from dataflow.ops.sizes import as_int, as_size, larger
from dataflow.primitives import elementwise as each
from dataflow.primitives.elementwise import select
from dataflow.primitives.movement import Broadcast, Reshape, sizes_of
from dataflow.primitives.shaping import ExpandDims


@composite("linspace")
def linspace(start: Any, stop: Any, num: Any, name: str | None = None, axis: int = 0) -> Tensor:
    """`num` evenly spaced numbers along a new axis, from exactly `start` to exactly `stop`."""
    ends = convert_together(start, stop)
    dtype = ends[0].dtype if ends[0].dtype.is_floating else dtypes.float64
    first, last = (as_type(end, working_type(dtype)) for end in ends)
    count, span = as_size(num), last - first
    along = shapes.normal_axis(as_int(axis), span._type.rank + 1) - span._type.rank - 1
    # The new axis is counted from the end, which operands that broadcast agree on.
    first, last, span = (
        ExpandDims(along)(Broadcast(sizes_of(span))(x)) for x in (first, last, span)
    )
    position = Reshape((count, *[1] * (-along - 1)))(counted(count))
    gaps = as_type(larger(count - 1, 1), dtypes.int64)
    inner = first + as_type(position, span.dtype) * (span / as_type(gaps, span.dtype))
    return as_type(select(each.equal(position, gaps), last, inner), dtype)


@composite("meshgrid")
def meshgrid(*args: Any, indexing: str = "xy", name: str | None = None) -> list[Tensor]:
    """Each vector, repeated over the grid that they span. "xy" swaps the first two axes."""
    if indexing not in ("xy", "ij"):
        raise BadValueError(f"`indexing` is 'xy' or 'ij', not {indexing!r}.")
    vectors = [Reshape((-1,))(convert_to_tensor(x)) for x in args]
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    grid = Broadcast(tuple(sizes_of(vectors[axis])[0] for axis in axes))
    return [
        grid(Reshape(shapes.replaced([1] * len(axes), axis, sizes_of(x)[0]))(x))
        for x, axis in zip(vectors, axes, strict=True)
    ]


@composite("SequenceMask")
def sequence_mask(
    lengths: Any, maxlen: Any = None, dtype: Any = dtypes.bool, name: str | None = None
) -> Tensor:
    """A new last axis that is true before each length. It is `maxlen` long, or the longest."""
    ends = as_type(convert_to_tensor(lengths), dtypes.int64)
    width = as_size(larger(reduce_max(ends), 0) if maxlen is None else maxlen)
    return as_type(counted(width) < ExpandDims(-1)(ends), dtypes.as_dtype(dtype))
