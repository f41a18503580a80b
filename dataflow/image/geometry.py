"""Crops, padding, flips and turns, of [height, width, channels] or a batch of such."""

from __future__ import annotations

from typing import Any

from dataflow import dtypes
from dataflow.core.shapes import Size
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.flow.branches import switch_case
from dataflow.ops import arrays, math
from dataflow.ops.composite import composite
from dataflow.ops.control import ensure_shape
from dataflow.ops.creation import convert_to_tensor
from dataflow.ops.indexing import slicing
from dataflow.ops.precision import as_type
from dataflow.ops.random import in_step_by_seed, random_uniform
from dataflow.ops.sizes import as_size, as_sizes, larger, smaller
from dataflow.primitives.elementwise import select
from dataflow.primitives.movement import WHOLE, Pad, sizes_of
from dataflow.primitives.shaping import provided_equal


def as_images(value: Any) -> Tensor:
    """A tensor of unknown rank, as `decode_image` gives, is taken for one image."""
    x = convert_to_tensor(value)
    if x.ndim not in (3, 4, None):
        raise BadValueError("It takes [height, width, channels], or a batch of such.")
    return x if x.ndim else ensure_shape(x, [None] * 3)


def _at_most(x: Tensor, small: Size, large: Size, message: str) -> Tensor:
    """`message` is formatted with the two sizes."""
    return provided_equal(x, larger(small, large), large, message)


def _cropped(x: Tensor, top: Size, left: Size, height: Size, width: Size) -> Tensor:
    batch = x._type.rank - 3
    return slicing.slice(x, [0] * batch + [top, left, 0], [-1] * batch + [height, width, -1])


def _padded(x: Tensor, top: Size, left: Size, height: Size, width: Size) -> Tensor:
    *batch, rows, columns, channels = sizes_of(x)
    spans = *[WHOLE] * len(batch), (top, top + rows, 1), (left, left + columns, 1), WHOLE
    return Pad(spans, (*batch, height, width, channels))(x)


def _box(*values: Any) -> list[Size]:
    top, left, height, width = box = [as_size(value) for value in values]
    for sizes, least, nouns in (((top, left), 0, "offsets"), ((height, width), 1, "target sizes")):
        if any(isinstance(size, int) and size < least for size in sizes):
            raise BadValueError(f"The {nouns} are at least {least}, not {sizes}.")
    return box


@composite("crop_to_bounding_box")
def crop_to_bounding_box(
    image: Any,
    offset_height: Any,
    offset_width: Any,
    target_height: Any,
    target_width: Any,
    *,
    name: str | None = None,
) -> Tensor:
    """The part of that size whose top left corner is at the offsets. It must lie inside."""
    box = _box(offset_height, offset_width, target_height, target_width)
    return _cropped(as_images(image), *box)


@composite("pad_to_bounding_box")
def pad_to_bounding_box(
    image: Any,
    offset_height: Any,
    offset_width: Any,
    target_height: Any,
    target_width: Any,
    *,
    name: str | None = None,
) -> Tensor:
    """Zeros of the target size, with the image's top left corner at the offsets."""
    x = as_images(image)
    top, left, height, width = box = _box(offset_height, offset_width, target_height, target_width)
    rows, columns = sizes_of(x)[-3:-1]
    x = _at_most(x, top + rows, height, "The image would reach row {}, of only {}.")
    x = _at_most(x, left + columns, width, "The image would reach column {}, of only {}.")
    return _padded(x, *box)


@composite("central_crop")
def central_crop(image: Any, central_fraction: float, *, name: str | None = None) -> Tensor:
    """The middle, with about that fraction of the height and of the width."""
    if not 0 < central_fraction <= 1:
        raise BadValueError(f"`central_fraction` is in (0, 1], not {central_fraction}.")

    def margin(size: Size) -> Size:
        if isinstance(size, int):
            return int((size - size * central_fraction) / 2)
        exact = as_type(size, dtypes.float64)
        return as_type((exact - exact * central_fraction) / 2, dtypes.int64)

    x = as_images(image)
    rows, columns = sizes_of(x)[-3:-1]
    top, left = margin(rows), margin(columns)
    return x[..., top : rows - top, left : columns - left, :]


@composite("resize_with_crop_or_pad")
def resize_with_crop_or_pad(
    image: Any, target_height: Any, target_width: Any, *, name: str | None = None
) -> Tensor:
    """The image at the target size, by cutting or adding zeros evenly on each side."""
    x, targets = as_images(image), _box(0, 0, target_height, target_width)[2:]
    kept = [smaller(size, target) for size, target in zip(sizes_of(x)[-3:-1], targets, strict=True)]
    cut = [(size - part) // 2 for size, part in zip(sizes_of(x)[-3:-1], kept, strict=True)]
    added = [(target - part) // 2 for target, part in zip(targets, kept, strict=True)]
    middle = x[..., cut[0] : cut[0] + kept[0], cut[1] : cut[1] + kept[1], :]
    return _padded(middle, *added, *targets)


@composite("random_crop")
def random_crop(value: Any, size: Any, seed: int | None = None, name: str | None = None) -> Tensor:
    """A part of that shape, from a uniformly random place. `size` has a number for each axis."""
    lengths = as_sizes(size)
    x = ensure_shape(value, [None] * len(lengths))
    with in_step_by_seed(seed):
        draws = random_uniform([len(lengths)], 0, 2**62, dtypes.int64, seed)
    starts: list[Size] = []
    for axis, (whole, length) in enumerate(zip(sizes_of(x), lengths, strict=True)):
        x = _at_most(x, length, whole, f"It cannot take {{}} from axis {axis}, which has {{}}.")
        room = whole - length
        starts.append(0 if room == 0 else draws[axis] % (larger(room, 0) + 1))
    return slicing.slice(x, starts, lengths)


@composite("flip_left_right")
def flip_left_right(image: Any, *, name: str | None = None) -> Tensor:
    """The image with its columns reversed."""
    return arrays.reverse(as_images(image), [-2])


@composite("flip_up_down")
def flip_up_down(image: Any, *, name: str | None = None) -> Tensor:
    """The image with its rows reversed."""
    return arrays.reverse(as_images(image), [-3])


def _flipped_by_chance(image: Any, axis: int, seed: int | None) -> Tensor:
    x = as_images(image)
    with in_step_by_seed(seed):
        flips = random_uniform([*sizes_of(x)[:-3], 1, 1, 1], seed=seed) < 0.5
    return select(flips, arrays.reverse(x, [axis]), x)


@composite("random_flip_left_right")
def random_flip_left_right(
    image: Any, seed: int | None = None, *, name: str | None = None
) -> Tensor:
    """`flip_left_right` half of the time, for each image of a batch on its own."""
    return _flipped_by_chance(image, -2, seed)


@composite("random_flip_up_down")
def random_flip_up_down(image: Any, seed: int | None = None, *, name: str | None = None) -> Tensor:
    """`flip_up_down` half of the time, for each image of a batch on its own."""
    return _flipped_by_chance(image, -3, seed)


@composite("transpose")
def transpose(image: Any, name: str | None = None) -> Tensor:
    """The image with its rows as columns."""
    x = as_images(image)
    return arrays.transpose(x, [1, 0, 2] if x.ndim == 3 else [0, 2, 1, 3])


@composite("rot90")
def rot90(image: Any, k: Any = 1, name: str | None = None) -> Tensor:
    """The image turned anticlockwise by `k` right angles."""
    x, turns = as_images(image), as_size(k)
    ways = [
        lambda: x,
        lambda: transpose(flip_left_right(x)),
        lambda: arrays.reverse(x, [-3, -2]),
        lambda: flip_left_right(transpose(x)),
    ]
    return (
        ways[turns % 4]() if isinstance(turns, int) else switch_case(math.floormod(turns, 4), ways)
    )
