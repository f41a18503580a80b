"""Convolutions whose sums are short, so that finding each pixel would cost as much as they do.

A work-item copies a few rows of an image into a strip, padding included. Every tap then exists, and
a tile's pixels lie at distances that the compiler knows.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from dataflow.support import switches
from dataflow.support.symbolic.arithmetic import smaller
from workers.codegen.contraction.geometry import Axis, Band, Convolution, FilterGradient, Patches
from workers.codegen.contraction.writer import StageSpec, Writer
from workers.codegen.cpu.tiles import (
    Tile,
    busy_units,
    cheapest,
    choose_tile,
    even_part,
    fitting_lanes,
    round_up,
)
from workers.codegen.launch import ceil_div
from workers.codegen.source import Stage

# A strip, and a panel of gradients, should each take half of the first-level cache at most.
_STRIP_BYTES = 16 << 10
_LARGEST_STRIP = 256 << 10
_SUMS_BYTES = 128 << 10
# Strips win on a short sum, and on a longer one if their tiles are nearly full (measured on Zen 3).
_SHORT_SUM, _LONGEST_SUM = 80, 640
_MOST_WASTE = 1.15
_NARROWEST, _WIDEST = 4, 512
_MOST_PHASES = 64


@dataclass(frozen=True)
class Strip:
    """What `band` rows of each phase read: `rows` by `width` pixels, at first from (top, left)."""

    phases_y: list[Band]
    phases_x: list[Band]
    band: int
    top: int
    left: int
    rows: int
    width: int
    # No tap meets padding, so the image itself will do.
    in_place: bool

    @property
    def lines(self) -> int:
        return self.phases_y[0].pixels


def strip_of(patches: Patches, itemsize: int, windows: tuple[int, int] | None, most: int) -> Strip:
    """The tallest of at most `most` lines that suits the cache. A pool's `windows` stay whole."""
    y, x, step = patches.y, patches.x, 2 if windows else 1
    if windows:
        y, x = replace(y, pixels=2 * windows[0]), replace(x, pixels=2 * windows[1])
    (top, height), (left, reach) = _reach(y), _reach(x)
    down, across = y.phases(), x.phases()
    width = (across[0].pixels - 1) * x.stride + reach
    fitting = (_STRIP_BYTES // (width * patches.channels * itemsize) - height) // y.stride + 1
    band = even_part(down[0].pixels, max(min(fitting, most) // step, 1) * step, step)
    in_place = y.bands() == down and x.bands() == across
    return Strip(down, across, band, top, left, (band - 1) * y.stride + height, width, in_place)


def _reach(axis: Axis) -> tuple[int, int]:
    """The first source that the phases' first pixels read, and how many they span."""
    phases = [phase for phase in axis.phases() if phase.taps]
    first = min((phase.source for phase in phases), default=0)
    ends = (phase.source + (phase.taps - 1) * axis.source_step for phase in phases)
    return first, max(ends, default=0) - first + 1


def suits(writer: Writer, geometry: Convolution | FilterGradient) -> bool:
    patches = geometry.patches
    if not switches.enabled("strips") or patches.groups > 1:
        return False
    strip = strip_of(patches, writer.dtype.size, None, 1)
    widths = [phase.pixels for phase in strip.phases_x]
    if (
        not _NARROWEST <= widths[-1] <= _WIDEST
        or len(strip.phases_y) * len(widths) > _MOST_PHASES
        or strip.rows * strip.width * patches.channels * writer.dtype.size > _LARGEST_STRIP
    ):
        return False
    if writer.columns < _NARROWEST:
        longest = _LONGEST_SUM * fitting_lanes(writer, patches.channels)
        has_channels = isinstance(geometry, Convolution) and patches.channels >= _NARROWEST
        return has_channels and patches.depth <= longest
    if patches.depth <= _SHORT_SUM:
        return True
    if isinstance(geometry, FilterGradient) or patches.depth > _LONGEST_SUM:
        return False
    # The general kernel's tiles run on from one row to the next, and so are always full.
    tile, full = _tile(writer, widths), choose_tile(writer)
    cost = tile.cost(writer.columns) * _padded(widths, tile) / sum(widths)
    return cost <= _MOST_WASTE * full.cost(writer.columns)


def convolution(writer: Writer, convolution: Convolution) -> list[Stage]:
    patches, windows = convolution.patches, writer.pooling.windows if writer.pooling else None
    strip = strip_of(patches, writer.dtype.size, windows, patches.y.pixels + 1)
    if writer.epilogue.operand_types[0].dtype.is_half:
        # The copy widens each value once.
        strip = replace(strip, in_place=False)
    widths = [phase.pixels for phase in strip.phases_x]
    if writer.columns < _NARROWEST:
        # Three columns of four pixels use every register.
        rows = 4 if writer.columns == 3 else min(*widths, 10 // writer.columns)
        template = "cpu_narrow_convolution"
        tile = Tile(rows, writer.columns, fitting_lanes(writer, patches.channels))
        names = {"tile": tile, "patches": patches, "reverse": convolution.reverse}
        packing = writer.stage(StageSpec("cpu_narrow_filters", (patches.taps, 1, 1), {}, names))
    else:
        template, tile = "cpu_strip_convolution", _tile(writer, None if windows else widths)
        packing = shifted_filters(writer, convolution, tile, transformed=False)
    bands = patches.images * ceil_div(strip.lines, strip.band)
    shares = smaller(busy_units(writer, writer.result.size * patches.depth), bands)
    spec = StageSpec(
        template,
        (shares, 1, 1),
        {"images": patches.images, "shares": shares},
        {"tile": tile, "patches": patches, "strip": strip},
    )
    return [packing, *writer.stages(spec)]


def _tile(writer: Writer, widths: list[int] | None) -> Tile:
    """One for rows of these widths, or else for a pool's window."""
    lanes, sums = fitting_lanes(writer), 24 if writer.target.vector_width >= 16 else 12
    heights = range(min(*widths, 12), 2, -1) if widths else (4,)
    tiles = [Tile(rows, n, lanes) for n in (2, 3, 4, 1) for rows in heights if rows * n <= sums]
    # Every vector of a row of the filters takes a register too.
    tiles = [tile for tile in tiles if tile.vectors < 4 or sums > 12]
    return cheapest(writer, tiles, partial(_padded, widths or [4]))


def _padded(widths: list[int], tile: Tile) -> int:
    return sum(round_up(width, tile.rows) for width in widths)


def shifted_filters(writer: Writer, convolution: Convolution, tile: Tile, **names: int) -> Stage:
    spec = StageSpec(
        "cpu_shifted_filters",
        (ceil_div(writer.columns, tile.columns) * tile.vectors, 1, 1),
        {},
        {"tile": tile, "patches": convolution.patches, "reverse": convolution.reverse, **names},
    )
    return writer.stage(spec)


def filter_gradient(writer: Writer, gradient: FilterGradient) -> list[Stage]:
    patches, itemsize = gradient.patches, writer.dtype.size
    tile = choose_tile(writer, patches.depth, fitting_lanes(writer))
    most = _STRIP_BYTES // (patches.x.pixels * tile.columns * itemsize)
    strip = strip_of(patches, itemsize, gradient.windows, most)
    all_panels = ceil_div(writer.columns, tile.columns)
    panels = even_part(all_panels, max(_SUMS_BYTES // (patches.depth * tile.columns * itemsize), 1))
    blocks = ceil_div(all_panels, panels)
    units = busy_units(writer, writer.result.size * patches.pixels)
    splits = writer.splits(patches.pixels, ceil_div(units, blocks))
    names = {"tile": tile, "patches": patches, "strip": strip, "panels": panels}
    spec = StageSpec(
        "cpu_strip_filter_gradient",
        (blocks, splits, 1),
        {"images": patches.images, "splits": splits},
        names | {"windows": gradient.windows},
    )
    return writer.stages(spec)
