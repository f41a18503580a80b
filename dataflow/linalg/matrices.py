"""Diagonals and bands. A tensor's last two axes are its matrices, and the others a batch."""

from __future__ import annotations

import math
from typing import Any

from dataflow import dtypes
from dataflow.core.graph import get_default_graph
from dataflow.core.shapes import Size
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.ops.arrays import concat, pad, transpose
from dataflow.ops.composite import composite
from dataflow.ops.creation import convert_to_tensor, convert_together
from dataflow.ops.precision import as_type
from dataflow.ops.reductions import reduce_sum
from dataflow.ops.sizes import as_int, as_size, as_sizes, larger, smaller
from dataflow.primitives import elementwise as each
from dataflow.primitives.elementwise import select
from dataflow.primitives.indexing import Gather
from dataflow.primitives.movement import Broadcast, Reshape, sizes_of
from dataflow.primitives.shaping import ExpandDims, Identity, provided_equal
from dataflow.primitives.sources import Iota


def as_matrices(value: Any) -> Tensor:
    """A tensor with two axes or more. One of unknown rank is taken to be a matrix."""
    x = convert_to_tensor(value)
    if x._type.shape is None:
        return Identity((None, None))(x)
    if x._type.rank < 2:
        raise BadValueError(f"It takes matrices, with at least two axes, not {x._type}.")
    return x


def _offsets(rows: Size, columns: Size) -> Tensor:
    """Which diagonal each element lies on: its column less its row."""
    return get_default_graph()._add(Iota(dtypes.int64, (rows, columns), (-1, 1)))


def _on_diagonal(rows: Size, columns: Size, k: int = 0) -> Tensor:
    offsets = _offsets(rows, columns)
    return each.equal(offsets, offsets._like(k))


@composite("eye")
def eye(
    num_rows: Any,
    num_columns: Any = None,
    batch_shape: Any = None,
    dtype: Any = dtypes.float32,
    name: str | None = None,
) -> Tensor:
    """Ones on the diagonal and zeros elsewhere, repeated over `batch_shape`."""
    sizes = as_size(num_rows), as_size(num_rows if num_columns is None else num_columns)
    one = as_type(_on_diagonal(*sizes), dtypes.as_dtype(dtype))
    return one if batch_shape is None else Broadcast((*as_sizes(batch_shape), *sizes))(one)


@composite("matrix_transpose")
def matrix_transpose(a: Any, name: str | None = None, conjugate: bool = False) -> Tensor:
    """Swap the last two axes. With `conjugate`, complex elements become their conjugates."""
    x = as_matrices(a)
    return transpose(x, [*range(x._type.rank - 2), -1, -2], conjugate=conjugate)


@composite("adjoint")
def adjoint(matrix: Any, name: str | None = None) -> Tensor:
    """The conjugate transpose of each matrix."""
    return matrix_transpose(matrix, conjugate=True)


@composite("MatrixBandPart")
def band_part(input: Any, num_lower: Any, num_upper: Any, name: str | None = None) -> Tensor:
    """Keep so many diagonals below and above the main one, and zero the rest. -1 keeps them all."""
    x = as_matrices(input)
    offsets = _offsets(*sizes_of(x)[-2:])
    for distance, limit in (-offsets, as_size(num_lower)), (offsets, as_size(num_upper)):
        if isinstance(limit, Tensor):
            x = select((limit < 0) | (distance <= limit), x, 0)
        elif limit >= 0:
            x = select(distance <= limit, x, 0)
    return x


def _diagonal_length(x: Tensor, k: int) -> Size:
    rows, columns = sizes_of(x)[-2:]
    return larger(smaller(rows + min(k, 0), columns - max(k, 0)), 0)


@composite("diag_part")
def diag_part(input: Any, name: str | None = None, k: int = 0) -> Tensor:
    """Each matrix's diagonal, or the one `k` above it."""
    x, k = as_matrices(input), as_int(k)
    *batch, rows, columns = sizes_of(x)
    first = k if k >= 0 else -k * columns
    positions = x.graph._add(Iota(dtypes.int64, (_diagonal_length(x, k),), (columns + 1,), first))
    return Gather(len(batch))(Reshape((*batch, rows * columns))(x), positions)


def _placed(diagonal: Tensor, rows: Size, columns: Size, k: int, elsewhere: Tensor) -> Tensor:
    """Above the main diagonal, an element's place along its own is its row; below, its column."""
    *batch, length = sizes_of(diagonal)
    padded = pad(diagonal, [*[(0, 0)] * len(batch), (0, (rows if k >= 0 else columns) - length)])
    return select(_on_diagonal(rows, columns, k), ExpandDims(-1 - (k < 0))(padded), elsewhere)


@composite("diag")
def diag(diagonal: Any, name: str | None = None, k: int = 0, *, padding_value: Any = 0) -> Tensor:
    """Square matrices that have the last axis as their diagonal, or as the one `k` above it."""
    x, k = convert_to_tensor(diagonal), as_int(k)
    if x._type.rank < 1:
        raise BadValueError("A diagonal has at least one axis.")
    size = sizes_of(x)[-1] + abs(k)
    return _placed(x, size, size, k, convert_to_tensor(padding_value, x.dtype))


@composite("set_diag")
def set_diag(input: Any, diagonal: Any, name: str | None = None, k: int = 0) -> Tensor:
    """The matrices with their diagonal, or the one `k` above it, replaced."""
    x, values = convert_together(input, diagonal)
    x, k = as_matrices(x), as_int(k)
    values = Identity((*x._type.shape[:-2], None))(values)
    message = "The diagonal has {} elements, but {} were given."
    values = provided_equal(values, _diagonal_length(x, k), sizes_of(values)[-1], message)
    rows, columns = sizes_of(x)[-2:]
    return _placed(values, rows, columns, k, x)


@composite("Diag")
def tensor_diag(diagonal: Any, name: str | None = None) -> Tensor:
    """Zeros with each axis twice, but for `diagonal[i, j, ...]` at `[i, j, ..., i, j, ...]`."""
    x = convert_to_tensor(diagonal)
    sizes = sizes_of(x)
    return Reshape(sizes * 2)(diag(Reshape((math.prod(sizes),))(x)))


@composite("DiagPart")
def tensor_diag_part(input: Any, name: str | None = None) -> Tensor:
    """The reverse of `tensor_diag`."""
    x = convert_to_tensor(input)
    sizes, half = sizes_of(x), x._type.rank // 2
    if not half or len(sizes) % 2:
        raise BadValueError(f"It takes an even number of axes, not {len(sizes)}.")
    for first, second in zip(sizes[:half], sizes[half:], strict=True):
        x = provided_equal(x, first, second, "Two axes that pair up have the sizes {} and {}.")
    return Reshape(sizes[:half])(diag_part(Reshape((math.prod(sizes[:half]),) * 2)(x)))


@composite("Trace")
def trace(x: Any, name: str | None = None) -> Tensor:
    """The sum of each matrix's diagonal."""
    return reduce_sum(diag_part(x), -1)


@composite("Cross")
def cross(a: Any, b: Any, name: str | None = None) -> Tensor:
    """The cross product of vectors of three, along the last axis."""
    u, v = (Identity((*[None] * (x._type.rank - 1), 3))(x) for x in convert_together(a, b))

    def turned(x: Tensor, by: int) -> Tensor:
        return concat([x[..., by:], x[..., :by]], -1)

    return turned(u, 1) * turned(v, 2) - turned(u, 2) * turned(v, 1)
