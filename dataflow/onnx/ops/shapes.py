"""Operators that make, measure, reshape and join tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise, zip_longest
from typing import Any, Literal

import numpy as np

import dataflow as df
from dataflow.core.shapes import Size, normal_axis
from dataflow.core.tensor import Tensor
from dataflow.dtypes import DType
from dataflow.errors import BadValueError
from dataflow.onnx.known import entries, entry
from dataflow.onnx.node import Node
from dataflow.onnx.ops.axes import choose, listed, same
from dataflow.onnx.registry import converts
from dataflow.ops.indexing.positions import counted
from dataflow.ops.precision import as_type, widened
from dataflow.ops.sizes import smaller
from dataflow.primitives.axes import AxesLast, are_known, normal_axes
from dataflow.primitives.elementwise import Select
from dataflow.primitives.movement import (
    Broadcast,
    Concat,
    Reshape,
    SizeOf,
    Slice,
    Transpose,
    sizes_of,
    spans_along,
)
from dataflow.primitives.shaping import ExpandDims, ShapeOf, Squeeze, provided_equal


@converts("Identity")
def identity(x: Any) -> Any:
    return x


@converts("Constant")
def constant(
    *,
    value: np.ndarray | None = None,
    sparse_value: np.ndarray | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
) -> Tensor:
    forms: list[tuple[Any, Any]] = [(value, None), (sparse_value, None)]
    forms += [(value_int, np.int64), (value_ints, np.int64)]
    forms += [(value_float, np.float32), (value_floats, np.float32)]
    given = [np.asarray(form, dtype) for form, dtype in forms if form is not None]
    if len(given) != 1:
        raise BadValueError(f"It takes one value, not {len(given)}.")
    return df.constant(given[0])


@converts("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: np.ndarray | None = None) -> Tensor:
    return Broadcast(entries(shape))(df.constant(0.0 if value is None else value.reshape(())))


@converts("Range", settings=[0, 1, 2])
def range_(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: Literal[1] = 1) -> Tensor:
    first, last, step = (widened(Reshape(())(x)) for x in (start, limit, delta))
    return as_type(df.range(first, last, step), start.dtype)


@converts("EyeLike", settings=[0])
def eye_like(x: Tensor, *, k: int, dtype: DType | None = None) -> Tensor:
    return as_type(df.equal(_diagonals(x), k), dtype or x.dtype)


@converts("Trilu")
def triangle(x: Tensor, k: Tensor | None = None, *, upper: int) -> Tensor:
    diagonals, edge = _diagonals(x), 0 if k is None else Reshape(())(k)
    return Select()(diagonals >= edge if upper else diagonals <= edge, x, x._like(0))


def _diagonals(x: Tensor) -> Tensor:
    """How far right of the main diagonal each element of a matrix lies."""
    if x._type.rank < 2:
        raise BadValueError("It takes matrices.")
    rows, columns = map(counted, sizes_of(x)[-2:])
    return columns - ExpandDims(1)(rows)


@converts("Shape")
def shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    sizes = ShapeOf()(x)
    return sizes if (start, end) == (0, None) else Slice(((start, end, 1),))(sizes)


@converts("Size")
def size(x: Tensor) -> Tensor:
    return SizeOf()(x)


@converts("Reshape")
def reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    sizes = list(entries(shape))
    if allowzero or (are_known(sizes) and 0 not in sizes):
        return Reshape(tuple(sizes))(x)
    rank = len(sizes) if x._type.shape is None else x._type.rank
    copied = [axis for axis, size in enumerate(sizes[:rank]) if same(size, 0) is True]
    for axis, size in enumerate(sizes[:rank]):
        if axis in copied or (isinstance(size, Tensor) and x._type.shape is not None):
            own = x._type.shape and x._type.shape[axis]
            sizes[axis] = choose(same(size, 0), SizeOf((axis,))(x) if own is None else own, size)
    if x._type.shape is not None:
        # Sizes that are copied cancel, so the -1 of [0, -1] is known though the batch is not.
        old, new = ([n for a, n in enumerate(s) if a not in copied] for s in (x._type.shape, sizes))
        if None not in old and are_known(new) and new.count(-1) == 1 and 0 not in new:
            rest = math.prod(old) // -math.prod(new)
            sizes = [rest if same(size, -1) is True else size for size in sizes]
    return Reshape(tuple(sizes))(x)


@converts("Flatten")
def flatten(x: Tensor, *, axis: int) -> Tensor:
    sizes = sizes_of(x)
    if not -len(sizes) <= axis <= len(sizes):
        raise BadValueError(f"Axis {axis} is out of range for rank {len(sizes)}.")
    return Reshape((math.prod(sizes[:axis]), math.prod(sizes[axis:])))(x)


@converts("Squeeze")
def squeeze(x: Tensor, given: Tensor | None = None, *, axes: Any = None) -> Tensor:
    dropped = listed(given, axes)
    if not dropped or are_known(dropped):
        return Squeeze(dropped or None)(x)
    return Squeeze(tuple(range(-len(dropped), 0)))(AxesLast(dropped)(x))


@converts("Unsqueeze")
def unsqueeze(x: Tensor, given: Tensor | None = None, *, axes: Any = None) -> Tensor:
    added = listed(given, axes) or ()
    if not are_known(added):
        return AxesLast(added, back=True)(Reshape(sizes_of(x) + (1,) * len(added))(x))
    if len(added) > 1:
        added = tuple(sorted(normal_axes(added, x._type.rank + len(added))))
    for axis in added:
        x = ExpandDims(axis)(x)
    return x


@converts("Transpose")
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return df.transpose(x, perm)


@converts("Expand")
def expand(x: Tensor, shape: Tensor) -> Tensor:
    def joint(own: Size, asked: Size) -> Size:
        if isinstance(own, int) and isinstance(asked, Tensor):
            return asked if own == 1 else own
        return choose(same(asked, 1), own, asked)

    pairs = zip_longest(reversed(sizes_of(x)), reversed(entries(shape)), fillvalue=1)
    return Broadcast(tuple(joint(*pair) for pair in pairs)[::-1])(x)


@converts("Tile")
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    return df.tile(x, entries(repeats, None if x._type.shape is None else x._type.rank))


@converts("Concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    return Concat(normal_axis(axis, parts[0]._type.rank))(*parts)


@converts("Split")
def split_(
    x: Tensor,
    given: Tensor | None = None,
    *,
    axis: int,
    split: Any = None,
    num_outputs: int | None = None,
    node: Node,
) -> list[Tensor]:
    count = len(node.proto.output)
    lengths = listed(given, split, length=count)
    if not lengths:
        total = sizes_of(x)[normal_axis(axis, x._type.rank)]
        each = -(-total // count) if node.opset >= 18 else total // count
        ends = [smaller(each * number, total) for number in range(count + 1)]
        lengths = tuple(stop - start for start, stop in pairwise(ends))
    if {len(lengths), num_outputs or count} != {count}:
        raise BadValueError(f"It has {count} outputs, but is asked for another number of parts.")
    return pieces(x, axis, lengths)


def pieces(x: Tensor, axis: int, lengths: Sequence[Size]) -> list[Tensor]:
    rank, ends = x._type.rank, list(accumulate(lengths, initial=0))
    axis = normal_axis(axis, rank)
    x = provided_equal(x, ends[-1], sizes_of(x)[axis], "The parts add up to {}, not to {}.")
    spans = (spans_along(rank, axis, *ends[at : at + 2]) for at in range(len(lengths)))
    return [Slice(span, clamps=False)(x) for span in spans]


@converts("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    (batch, depth, height, width), n = sizes_of(df.ensure_shape(x, [None] * 4)), blocksize
    channels = depth // (n * n)
    parts, order = (n, n, channels), (0, 3, 4, 1, 5, 2)
    if mode == "CRD":
        parts, order = (channels, n, n), (0, 1, 4, 2, 5, 3)
    blocks = Transpose(order)(Reshape((batch, *parts, height, width))(x))
    return Reshape((batch, channels, height * n, width * n))(blocks)


@converts("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    (batch, channels, height, width), n = sizes_of(df.ensure_shape(x, [None] * 4)), blocksize
    blocks = Reshape((batch, channels, height // n, n, width // n, n))(x)
    blocks = Transpose((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))(blocks)
    return Reshape((batch, channels * n * n, height // n, width // n))(blocks)


@converts("OneHot", settings=[1, 2])
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int, node: Node) -> Tensor:
    count, positions = entry(depth), as_type(indices, df.int64)
    if node.opset >= 11:
        positions = Select()(positions < 0, positions + count, positions)
    return df.one_hot(positions, count, values[1], values[0], axis)
