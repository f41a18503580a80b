"""3 x 3 convolutions by Winograd's method, with 16 multiplications for every 36.

Along one axis, two outputs of three taps g over four inputs d are

    m0 + m1 + m2  and  m1 - m2 - m3,  where
    m = (d0 - d2, d1 + d2, d2 - d1, d1 - d3) * (g0, (g0 + g1 + g2) / 2, (g0 - g1 + g2) / 2, g2).

Doing so along both axes turns a convolution into sixteen matrix products over the channels. The
filters' gradient is the same sums, transposed. Larger squares would save more, but this one needs
only halves, so it rounds about as the plain sum does and small whole numbers stay exact.

But each pixel is multiplied by its neighbours' weights too, and those products must cancel. Where
they dwarf the true terms, or are not finite, the kernels take the plain sum instead:

- A convolution can go wrong only if its filters' taps are uneven, which packing finds out. Then
  each square compares its products m with the plain sum's terms, a channel at a time, until those
  prove large enough (usually within two channels) or the plain sum is done.
- The filters' gradient compares its sixteen sums with the least of the nine that they give.
"""

from __future__ import annotations

from typing import Any

from dataflow.support.symbolic.arithmetic import smaller
from workers.codegen.contraction.geometry import Convolution, FilterGradient, Patches
from workers.codegen.contraction.writer import StageSpec, Writer
from workers.codegen.cpu.strips import shifted_filters
from workers.codegen.cpu.tiles import busy_units, choose_tile, even_part, fitting_lanes, round_up
from workers.codegen.launch import ceil_div
from workers.codegen.source import Stage

# The larger a batch of patches, the less often the filters are read. It should fit the L2 cache.
_PATCH_BYTES = 384 << 10
_BATCH = 24
_CACHE_LINE = 64
_GRADIENT_BATCH = 48
# The bytes of channels, and of columns, in a block of the filters' gradient.
_BLOCK_SIDE = 256
# The mean, in a vector's filters, of the largest tap over the least. Normal weights give about 100.
_MOST_SPREAD = 512
# The sizes of an output's nine products, added, over its terms'. Normal data gives less than 1.
_MOST_CANCELLATION = 128
# The sizes of the sixteen sums, added, over the least tap's. Normal data gives about 200.
_MOST_GRADIENT_CANCELLATION = 4096


def convolution(writer: Writer, convolution: Convolution) -> list[Stage]:
    patches, tile = convolution.patches, choose_tile(writer, lanes=fitting_lanes(writer))
    fitting = _PATCH_BYTES // (16 * patches.channels * writer.dtype.size)
    batch = max(min(fitting, _BATCH) // tile.rows, 1) * tile.rows
    units = busy_units(writer, 4 * writer.result.size * patches.channels)
    shares = smaller(units, ceil_div(patches.pixels, 4 * tile.rows))
    names = {"tile": tile, "batch": batch, "most_cancellation": _MOST_CANCELLATION}
    names |= {"reverse": convolution.reverse, "is_whole": True, "most_batch": batch}
    layout = _names(writer, patches, patches.channels, batch)
    if writer.target.sizes_vary:
        largest = _PATCH_BYTES // (16 * writer.dtype.size) + _BATCH * tile.lanes + 2 * _CACHE_LINE
        names |= {"most_batch": _BATCH, "room": max(layout["matrix"], largest)}
    spec = StageSpec(
        "cpu_winograd_convolution",
        (shares, 1, 1),
        {"images": patches.images, "shares": shares},
        layout | names,
    )
    packing = shifted_filters(writer, convolution, tile, transformed=True, most_spread=_MOST_SPREAD)
    return [packing, *writer.stages(spec)]


def filter_gradient(writer: Writer, gradient: FilterGradient) -> list[Stage]:
    patches, tile = gradient.patches, choose_tile(writer, lanes=fitting_lanes(writer))
    side, all_panels = _BLOCK_SIDE // writer.dtype.size, ceil_div(writer.columns, tile.columns)
    channels = even_part(patches.channels, side)
    panels = even_part(all_panels, round_up(side, tile.columns) // tile.columns)
    blocks = ceil_div(all_panels, panels), ceil_div(patches.channels, channels)
    units = busy_units(writer, 4 * patches.pixels * patches.channels * writer.columns)
    splits = writer.splits(patches.pixels, ceil_div(units, blocks[0] * blocks[1]))
    names = {"tile": tile, "batch": _GRADIENT_BATCH, "panels": panels, "block_channels": channels}
    spec = StageSpec(
        "cpu_winograd_filter_gradient",
        (*blocks, splits),
        {"images": patches.images, "splits": splits},
        _names(writer, patches, channels, _GRADIENT_BATCH)
        | names
        | {"most_cancellation": _MOST_GRADIENT_CANCELLATION, "is_whole": False},
    )
    return writer.stages(spec)


def _names(writer: Writer, patches: Patches, channels: int, batch: int) -> dict[str, Any]:
    squares = ceil_div(patches.y.pixels, 2), ceil_div(patches.x.pixels, 2)
    lanes, line = fitting_lanes(writer, channels), _CACHE_LINE // writer.dtype.size
    pitch = round_up(channels, lanes)
    # An odd count of cache lines keeps the sixteen matrices from competing for the same places.
    matrix = round_up(batch * pitch, line) | line
    return {
        "patches": patches,
        "squares": writer.pooling.windows if writer.pooling else squares,
        "source_lanes": lanes,
        "pitch": pitch,
        "matrix": matrix,
        "room": matrix,
    }
