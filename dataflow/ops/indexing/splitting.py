"""Cutting a tensor into pieces, and moving blocks of an image between its axes."""

from __future__ import annotations

from itertools import accumulate, pairwise
from typing import Any

from dataflow.core import shapes
from dataflow.core.shapes import Size
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.ops.arrays import channels_first, channels_last, transpose
from dataflow.ops.composite import composite
from dataflow.ops.creation import convert_to_tensor
from dataflow.ops.sizes import as_int, as_sizes
from dataflow.primitives.movement import Reshape, Slice, sizes_of, spans_along
from dataflow.primitives.shaping import Identity, Squeeze, provided_equal


@composite("split")
def split(
    value: Any,
    num_or_size_splits: Any,
    axis: Any = 0,
    num: int | None = None,
    name: str | None = None,
) -> list[Tensor]:
    """Cut along `axis` into that many equal pieces, or into pieces of those sizes.

    One size may be -1, for whatever remains.
    """
    x = convert_to_tensor(value)
    along = shapes.normal_axis(as_int(axis), x._type.rank)
    whole = sizes_of(x)[along]
    if isinstance(num_or_size_splits, Tensor) and num is not None:
        num_or_size_splits = Identity((num,))(num_or_size_splits)
    is_listed = isinstance(num_or_size_splits, list | tuple)
    if is_listed or len(getattr(num_or_size_splits, "shape", ())):
        lengths = _lengths(list(as_sizes(num_or_size_splits)), whole)
        message = "The axis has size {}, but the pieces add up to {}."
    else:
        count = as_int(num_or_size_splits)
        if count < 1:
            raise BadValueError(f"It cannot make {count} pieces.")
        lengths = [whole // count] * count
        message = f"An axis of size {{}} does not split evenly into {count}."
    ends = list(accumulate(lengths, initial=0))
    x = provided_equal(x, whole, ends[-1], message)
    pieces = (Slice(spans_along(x._type.rank, along, *span), False)(x) for span in pairwise(ends))
    known = (shapes.replaced(x._type.shape, along, size) for size in shapes.known(lengths))
    return [Identity(shape)(piece) for shape, piece in zip(known, pieces, strict=True)]


def _lengths(sizes: list[Size], whole: Size) -> list[Size]:
    open_ended = [i for i, size in enumerate(shapes.known(sizes)) if size == -1]
    if len(open_ended) > 1:
        raise BadValueError("Only one size may be -1.")
    for position in open_ended:
        sizes[position] = whole - sum(sizes) - 1
    return sizes


@composite("unstack")
def unstack(
    value: Any, num: int | None = None, axis: int = 0, name: str | None = None
) -> list[Tensor]:
    """The slices along `axis`, without that axis. `num` is needed where its size is unknown."""
    x = convert_to_tensor(value)
    rank = x._type.rank
    along = shapes.normal_axis(as_int(axis), rank)
    count = x._type.shape[along] if num is None else as_int(num)
    if count is None:
        raise BadValueError(f"The size of axis {along} is unknown. Give it as `num`.")
    x = Identity(shapes.replaced([None] * rank, along, count))(x)
    return [Squeeze((along,))(Slice(spans_along(rank, along, i, i + 1))(x)) for i in range(count)]


def _as_images(input: Any, block_size: Any, data_format: str) -> tuple[Tensor, int]:
    x, block = Identity((None,) * 4)(convert_to_tensor(input)), as_int(block_size)
    if data_format not in ("NHWC", "NCHW"):
        raise BadValueError(f"`data_format` is 'NHWC' or 'NCHW', not {data_format!r}.")
    if block < 1:
        raise BadValueError(f"`block_size` must be positive, but it is {block}.")
    return (x if data_format == "NHWC" else channels_last(x)), block


def _regrouped(x: Tensor, parts: tuple[Size, ...], sizes: tuple[Size, ...], form: str) -> Tensor:
    y = Reshape(sizes)(transpose(Reshape(parts)(x), [0, 1, 3, 2, 4, 5]))
    return y if form == "NHWC" else channels_first(y)


def _in_multiples(x: Tensor, size: Size, unit: int, noun: str) -> Tensor:
    return provided_equal(
        x, size, size // unit * unit, f"The {noun}, {{}}, is no multiple of {unit}."
    )


@composite("DepthToSpace")
def depth_to_space(
    input: Any, block_size: int, name: str | None = None, data_format: str = "NHWC"
) -> Tensor:
    """Spread each pixel's channels over a square block of pixels."""
    x, block = _as_images(input, block_size, data_format)
    batch, height, width, channels = sizes_of(x)
    x, depth = _in_multiples(x, channels, block**2, "depth"), channels // block**2
    parts = (batch, height, width, block, block, depth)
    return _regrouped(x, parts, (batch, height * block, width * block, depth), data_format)


@composite("SpaceToDepth")
def space_to_depth(
    input: Any, block_size: int, name: str | None = None, data_format: str = "NHWC"
) -> Tensor:
    """Gather each square block of pixels into the channels of one."""
    x, block = _as_images(input, block_size, data_format)
    batch, height, width, channels = sizes_of(x)
    x = _in_multiples(_in_multiples(x, height, block, "height"), width, block, "width")
    rows, columns = height // block, width // block
    parts = (batch, rows, block, columns, block, channels)
    return _regrouped(x, parts, (batch, rows, columns, channels * block**2), data_format)
