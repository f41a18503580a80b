"""The CPU schedule: chooses register tiles, cache blocks and work-items.

Sizes that follow the batch choose only arguments, and a few coarse cases such as "fewer rows than a
tile", so a new batch size seldom needs new source. The constants were measured on Zen 3, beside
OpenBLAS, with benchmarks/matmul.py and benchmarks/convolution.py.
"""

from __future__ import annotations

from dataclasses import dataclass

from placement.scratch import most_packed_columns
from workers.kernels.contraction.geometry import Convolution, FilterGradient, Patches, Product
from workers.kernels.contraction.writer import Writer, parts
from workers.kernels.source import Stage

# Packed panels, and sums that wait for the next pass, each take at most half of a small
# second-level cache. Together they also bound a work-item's stack.
_PANEL_BYTES = 256 << 10
_KEPT_BYTES = 256 << 10
_PRODUCT_DEPTH = 512
_GRADIENT_DEPTH = 128
_WIDEST_BLOCK = 256
_STRIPS = 8
# A convolution's work-item visits each region of its pixels in turn, so they should stay cached.
_SHARE_BYTES = 256 << 10
_LONG_SUM = 4096
# Less work than this costs more to hand to another core than to do.
_LEAST_MULTIPLIES = 1 << 19
_ONE_ITEM = (1, 1, 1)
_UNROLL = 4
_GRADIENT_COLUMNS = 128


@dataclass(frozen=True)
class Tile:
    """The sums that stay in registers: `rows` by `vectors` of `lanes`."""

    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @property
    def short_rows(self) -> int:
        """The height of a second tile, for the last rows, or 0."""
        return {4: 2, 6: 4, 8: 4}.get(self.rows, 0)

    def seconds(self, columns: int) -> float:
        """The relative time for a row of the result.

        A core starts two multiply-adds and two loads a cycle, and each sum is ready four cycles on.
        """
        slots = max(self.rows * self.vectors, self.rows + self.vectors + 1, 10)
        return parts(columns, self.columns) * slots / self.rows


def choose_tile(writer: Writer, most_rows: int = 8) -> Tile:
    lanes = min(max(writer.target.lanes(writer.dtype), 2), 16)
    # AVX2 has 16 registers and AVX-512 has 32. So has NEON, but SSE is as wide and has 16.
    shapes = [(6, 4), (8, 3), (8, 2)] if writer.target.vector_width >= 16 else [(6, 2), (4, 3)]
    tiles = [Tile(min(rows, most_rows), vectors, lanes) for rows, vectors in (*shapes, (8, 1))]
    columns = writer.columns
    fitting = [t for t in tiles if _round_up(columns, t.columns) <= most_packed_columns(columns)]
    best = min(tile.seconds(columns) for tile in fitting)
    # Earlier tiles load less, which is worth a little padding.
    return next(tile for tile in fitting if tile.seconds(columns) <= 1.03 * best)


def product(writer: Writer, product: Product) -> list[Stage]:
    rows, inner, itemsize = product.rows, product.inner, writer.dtype.size
    tile = choose_tile(writer, rows if rows < 4 else 8)
    depth = _PRODUCT_DEPTH if product.transpose_a else _even_part(inner, _PRODUCT_DEPTH, 4)
    panels = _panels(writer, tile, _PANEL_BYTES // (depth * itemsize))
    kept_rows = _KEPT_BYTES // (panels * tile.columns * itemsize) // tile.rows * tile.rows
    if not product.transpose_a and inner <= depth:
        kept_rows = tile.rows
    tallest = kept_rows if inner > depth else rows
    grid = _cut(writer, tile, product.count, rows, inner, tallest, panels)
    varying = {"inner": inner} if product.transpose_a else {"rows": rows}
    return writer.stages(
        "cpu_product",
        (grid.across, grid.down, product.count * grid.pieces),
        _ONE_ITEM,
        {**varying, **grid.sizes, "pieces": grid.pieces},
        pieces=grid.pieces,
        product=product,
        tile=tile,
        depth=depth,
        panels=panels,
        kept_rows=kept_rows,
        strips=_STRIPS,
        unroll=_UNROLL,
    )


def convolution(writer: Writer, convolution: Convolution) -> list[Stage]:
    patches, columns, itemsize = convolution.patches, writer.columns, writer.dtype.size
    tile = choose_tile(writer)
    panels = _panels(writer, tile, _PANEL_BYTES // (patches.depth * itemsize))
    grid = _cut(writer, tile, 1, patches.pixels, patches.depth, patches.pixels, panels, False)
    touched = patches.pixels * (patches.channels + grid.block_columns) * itemsize
    shares = min(_round_up(parts(touched, _SHARE_BYTES), grid.down), patches.pixels)
    names = {"tile": tile, **_patch_names(patches)}
    taps = patches.y.taps * patches.x.taps
    packing = writer.stage(
        "cpu_pack_filters",
        (taps, parts(columns, tile.columns), 1),
        _ONE_ITEM,
        {},
        reverse=convolution.reverse,
        **names,
    )
    return [
        packing,
        *writer.stages(
            "cpu_convolution",
            (shares, grid.across, 1),
            _ONE_ITEM,
            {"images": patches.images, "block_columns": grid.block_columns},
            panels=panels,
            long_sum=patches.depth > _LONG_SUM,
            unroll=_UNROLL if patches.channels % _UNROLL == 0 else 1,
            **names,
        ),
    ]


def filter_gradient(writer: Writer, gradient: FilterGradient) -> list[Stage]:
    patches, itemsize = gradient.patches, writer.dtype.size
    rows = patches.depth
    tile = choose_tile(writer, rows if rows < 4 else 8)
    panels = _panels(writer, tile, _GRADIENT_COLUMNS)
    room = _KEPT_BYTES // (max(panels * tile.columns, 64) * itemsize)
    kept_rows = _even_part(rows, room // tile.rows * tile.rows, tile.rows)
    grid = _cut(writer, tile, 1, rows, patches.pixels, kept_rows, panels)
    return writer.stages(
        "cpu_filter_gradient",
        (grid.across, grid.down, grid.pieces),
        _ONE_ITEM,
        {"images": patches.images, **grid.sizes},
        pieces=grid.pieces,
        tile=tile,
        depth=_GRADIENT_DEPTH,
        panels=panels,
        kept_rows=kept_rows,
        unroll=_UNROLL,
        **_patch_names(patches),
    )


@dataclass(frozen=True)
class _Grid:
    """`down` by `across` blocks of the result, each summed in `pieces`."""

    down: int
    across: int
    block_rows: int
    block_columns: int
    pieces: int

    @property
    def sizes(self) -> dict[str, int]:
        return {"block_rows": self.block_rows, "block_columns": self.block_columns}


def _cut(
    writer: Writer,
    tile: Tile,
    count: int,
    rows: int,
    inner: int,
    tallest: int,
    panels: int,
    may_split: bool = True,
) -> _Grid:
    """The largest blocks that fit the caches and give every core an equal share."""
    columns, units = writer.columns, writer.target.compute_units
    units = max(1, min(units, count * rows * inner * columns // _LEAST_MULTIPLIES))
    height = _even_part(rows, _round_up(tallest, tile.rows), tile.rows)
    width = _even_part(columns, panels * tile.columns, tile.columns)

    def blocks() -> int:
        return count * parts(rows, height) * parts(columns, width)

    pieces = 1
    if may_split:
        # Cutting the longest side repeats the least packing.
        wanted = parts(units, blocks()) if inner > 4 * max(height, width) else 1
        pieces = writer.pieces(inner, wanted)
    while _idle_share(blocks() * pieces, units) > 0.1:
        if width > tile.columns and (2 * width >= height or height == tile.rows):
            width = _even_part(columns, width - tile.columns, tile.columns)
        elif height > tile.rows:
            height = _even_part(rows, height - tile.rows, tile.rows)
        else:
            break
    return _Grid(parts(rows, height), parts(columns, width), height, width, pieces)


def _idle_share(items: int, units: int) -> float:
    return 1 - items / _round_up(items, units)


def _panels(writer: Writer, tile: Tile, most_columns: int) -> int:
    """How many panels a block has, at most."""
    fitting = max(min(most_columns, _WIDEST_BLOCK) // tile.columns, 1)
    return _even_part(parts(writer.columns, tile.columns), fitting, 1)


def _even_part(size: int, largest: int, step: int) -> int:
    """The least multiple of `step` that cuts `size` into as few parts as `largest` does."""
    return _round_up(parts(size, parts(size, largest)), step)


def _round_up(size: int, step: int) -> int:
    return parts(size, step) * step


def _patch_names(patches: Patches) -> dict[str, object]:
    return {"patches": patches, "bands_y": patches.y.bands(), "bands_x": patches.x.bands()}
