"""A convolution's gradients that visit only the pixels which a max-pool kept.

As in `sparse`, each non-zero gradient scales a run of vectors. Here the run is one row of taps,
with all their channels, which is contiguous both in the filters and in an image.
"""

from __future__ import annotations

from dataclasses import replace

from dataflow.support.symbolic.arithmetic import smaller
from placement.targets.pooled import MOST_RUN_VECTORS
from workers.codegen.contraction.geometry import Convolution, FilterGradient
from workers.codegen.contraction.writer import StageSpec, Writer
from workers.codegen.cpu import strips
from workers.codegen.cpu.sparse import PANEL_BYTES, list_eight
from workers.codegen.cpu.tiles import Tile, busy_units, even_part, fitting_lanes, round_up
from workers.codegen.launch import ceil_div
from workers.codegen.source import Stage

# Enough windows to use each row of a panel many times, and few enough for their lists to be small.
_CHUNK = 64
_ROWS_BYTES = 48 << 10
_SUMS_BYTES = 192 << 10
_WIDEST_BLOCK = 128
# With fewer channels a run is too short to hide a multiply-add's latency.
_FEWEST_CHANNELS = 8


def convolution(writer: Writer, convolution: Convolution) -> list[Stage]:
    patches, windows, itemsize = convolution.patches, convolution.windows, writer.dtype.size
    assert windows is not None
    run = patches.x.taps * writer.columns
    tile, panels = _run(max(fitting_lanes(writer, run), 2), run)
    deepest = min(PANEL_BYTES // (tile.columns * itemsize), 128) // 8 * 8
    # A row holds every pixel of the padded image, and the whole of the last window's last panel.
    padded = patches.x.taps - 1 - patches.x.before + patches.x.pixels
    reached = (2 * windows[1] - 1) * writer.columns + panels * tile.columns
    line = round_up(max(padded * writer.columns, reached), 16)
    fitting = (_ROWS_BYTES // (line * itemsize) - patches.y.taps + 1) // 2
    band = even_part(windows[0] + 1, max(fitting, 1))
    names = {"tile": tile, "panels": panels, "patches": patches}
    packing = StageSpec("cpu_pooled_filters", (panels, patches.y.taps, 1), {}, names)
    shares = smaller(busy_units(writer, writer.result.size * patches.depth // 4), patches.images)
    spec = StageSpec(
        "cpu_pooled_input_gradient",
        (shares, 1, 1),
        {"images": patches.images, "shares": shares},
        {
            **names,
            "windows": windows,
            "band": band,
            "line": line,
            "chunk": even_part(min(band, windows[0]) * windows[1], _CHUNK),
            "depth": even_part(patches.channels, deepest, 8),
            "store_lanes": fitting_lanes(writer),
        },
    )
    (stage,) = writer.stages(spec)
    stage = replace(stage, helpers=(list_eight(writer, "private"), *stage.helpers))
    return [writer.stage(packing), stage]


def filter_gradient(writer: Writer, gradient: FilterGradient) -> list[Stage]:
    patches, windows, itemsize = gradient.patches, gradient.windows, writer.dtype.size
    assert windows is not None
    if patches.channels < _FEWEST_CHANNELS:
        return strips.filter_gradient(writer, gradient)
    lanes = fitting_lanes(writer, patches.channels)
    pixel = round_up(patches.channels, lanes)
    tile, panels = _run(lanes, patches.x.taps * pixel)
    # A panel reads this many windows' pixels from the first-level cache.
    most = min(PANEL_BYTES // (4 * min(pixel, tile.columns) * itemsize), _CHUNK)
    band = even_part(windows[0], max(round(most / windows[1]), 1))
    fitting = _SUMS_BYTES // (patches.y.taps * panels * tile.columns * itemsize)
    block = even_part(writer.columns, max(min(fitting, _WIDEST_BLOCK) // 8, 1) * 8, 8)
    blocks = ceil_div(writer.columns, block)
    units = busy_units(writer, writer.result.size * patches.pixels // 4)
    splits = writer.splits(patches.pixels, ceil_div(units, blocks))
    spec = StageSpec(
        "cpu_pooled_filter_gradient",
        (blocks, splits, 1),
        {"images": patches.images, "splits": splits},
        {
            "tile": tile,
            "panels": panels,
            "patches": patches,
            "windows": windows,
            "band": band,
            "block": block,
            "chunk": even_part(band * windows[1], most + most // 4),
        },
    )
    return writer.stages(spec)


def _run(lanes: int, length: int) -> tuple[Tile, int]:
    """The panel for a run of this length, and how many of them cover it."""
    vectors = even_part(ceil_div(length, lanes), MOST_RUN_VECTORS)
    return Tile(1, vectors, lanes), ceil_div(length, vectors * lanes)
