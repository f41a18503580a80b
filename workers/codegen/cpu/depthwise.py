"""Depthwise convolutions with one filter for each channel, and their gradients, on a CPU.

An image is cut into cells of pixels. For one block of channels at a time, a work-item copies what a
cell reads into a strip, with the padding at its sides. The taps then lie in the first-level cache,
at distances that the compiler knows, whatever the image's sizes are.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from dataflow.support import switches
from dataflow.support.symbolic.arithmetic import smaller
from workers.codegen.contraction.geometry import Axis, Convolution, FilterGradient, Patches
from workers.codegen.contraction.writer import StageSpec, Writer
from workers.codegen.cpu.tiles import Tile, busy_units, even_part, fitting_lanes, round_up
from workers.codegen.launch import ceil_div
from workers.codegen.source import Stage

# A block of channels. With less, each page of an image is visited too often (measured on Zen 3).
_BLOCK_BYTES = 128
# A strip should fit the first-level cache. Wide filters may need the second.
_STRIP_BYTES, _LARGEST_STRIP = 20 << 10, 64 << 10
_WIDEST_CELL = 16
_MOST_TAPS = 256
# A value that fewer taps use is not worth copying.
_FEWEST_USES = 4
# Eight sums hide a multiply-add's latency. Twelve leave enough of sixteen registers.
_SUMS, _MOST_SUMS = 8, 12
_TOTALS_BYTES = 256 << 10
# Each multiplication here waits for memory, and so is worth several of a product's.
_COST = 4


@dataclass(frozen=True)
class Cell:
    """Pixels of the result, which read a strip of the source that is `pitch` pixels wide."""

    height: int
    width: int
    pitch: int


def suits(writer: Writer, geometry: Convolution | FilterGradient) -> bool:
    patches = geometry.patches
    y, x = patches.y, patches.x
    apart = y.stride * y.spacing * x.stride * x.spacing
    return (
        switches.enabled("strips")
        and writer.columns == patches.pitch
        and (isinstance(geometry, FilterGradient) or patches.taps >= _FEWEST_USES * apart)
        and patches.taps <= _MOST_TAPS
        and x.spacing <= _SUMS
        and _reach(y, 1) * _reach(x, 2 * _WIDEST_CELL) * _BLOCK_BYTES <= _LARGEST_STRIP
    )


def convolution(writer: Writer, convolution: Convolution) -> list[Stage]:
    patches, (lanes, block) = convolution.patches, _block(writer)
    x = patches.x
    pixels = _SUMS // 2 if writer.target.sizes_vary else even_part(x.pixels, _SUMS)
    pixels = round_up(pixels, x.spacing)
    tile = Tile(pixels, 2 if 2 * pixels < _MOST_SUMS and block % 2 == 0 else 1, lanes)
    cell = _cell(patches, pixels)
    units = busy_units(writer, _COST * writer.result.size * patches.taps)
    shares = smaller(units, _cells(patches, cell))
    names = {"tile": tile, "reads": _reads(x, pixels), "reverse": convolution.reverse}
    spec = StageSpec(
        "cpu_depthwise_convolution",
        (shares, 1, 1),
        {"images": patches.images, "shares": shares},
        names | _names(patches, cell, block),
    )
    return writer.stages(spec)


def filter_gradient(writer: Writer, gradient: FilterGradient) -> list[Stage]:
    patches, (lanes, block) = gradient.patches, _block(writer)
    taps = even_part(patches.x.taps, _MOST_SUMS)
    vectors = max(n for n in (1, 2, 4) if block % n == 0 and n * taps <= _MOST_SUMS)
    cell = _cell(patches, 1)
    units = busy_units(writer, _COST * writer.result.size * patches.pixels)
    splits = writer.splits(patches.pixels, units)
    # A work-item's last block may be followed by a ragged one.
    room = max(_TOTALS_BYTES // (patches.taps * _BLOCK_BYTES), 2)
    whole = max(writer.columns // (block * lanes), 1)
    shares = smaller(round_up(ceil_div(whole, room - 1), ceil_div(units, splits)), whole)
    spec = StageSpec(
        "cpu_depthwise_filter_gradient",
        (shares, splits, 1),
        {"images": patches.images, "shares": shares, "splits": splits},
        {"tile": Tile(taps, vectors, lanes), "most_blocks": room} | _names(patches, cell, block),
    )
    return writer.stages(spec)


def _block(writer: Writer) -> tuple[int, int]:
    """The lanes of a vector, and the vectors of a block."""
    lanes = fitting_lanes(writer)
    return lanes, min(_BLOCK_BYTES // (lanes * writer.dtype.size), ceil_div(writer.columns, lanes))


def _reach(axis: Axis, pixels: int) -> int:
    """The most sources that a run of pixels spans, from the one at or before its first tap."""
    last = (pixels - 1) * axis.stride + (axis.taps - 1) * axis.dilation
    return ceil_div(last, axis.spacing) + 1


def _cell(patches: Patches, step: int) -> Cell:
    """The tallest that suits the cache, with a width that is a multiple of `step`."""
    y, x = patches.y, patches.x
    width = even_part(x.pixels, max(_WIDEST_CELL // step, 1) * step, step)
    pitch = _reach(x, width)
    rows = max(_STRIP_BYTES // (pitch * _BLOCK_BYTES), 2 * _reach(y, 1))
    rows = min(rows, _LARGEST_STRIP // (pitch * _BLOCK_BYTES))
    height = max(n for n in range(1, rows * y.spacing + 1) if _reach(y, n) <= rows)
    return Cell(even_part(y.pixels, height), width, pitch)


def _cells(patches: Patches, cell: Cell) -> int:
    down, across = ceil_div(patches.y.pixels, cell.height), ceil_div(patches.x.pixels, cell.width)
    return patches.images * down * across


def _reads(axis: Axis, pixels: int) -> list[tuple[int, list[tuple[int, int]]]]:
    """Each column of the strip that a tile reads, with the pixels and the taps that meet there."""
    found = defaultdict(list)
    for pixel in range(pixels):
        for tap in range(axis.taps):
            place = pixel * axis.stride + tap * axis.dilation + -axis.before % axis.spacing
            if place % axis.spacing == 0:
                found[place // axis.spacing].append((pixel, tap))
    return sorted(found.items())


def _names(patches: Patches, cell: Cell, block: int) -> dict[str, object]:
    room = _LARGEST_STRIP // _BLOCK_BYTES
    return {"patches": patches, "cell": cell, "block": block, "room": room}
