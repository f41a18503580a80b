"""The CPU schedule: work-items that each own a block of the result, and never meet.

Sizes that follow the batch choose only arguments, and a few coarse cases such as "fewer rows than a
tile", so a new batch size seldom needs new source. The constants were measured on Zen 3, beside
OpenBLAS, on the shapes of benchmarks/kernels.py.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from dataflow.support import switches
from dataflow.support.symbolic.arithmetic import (
    deferred,
    deferred_tuple,
    divides,
    smaller,
    surely_less,
)
from dataflow.support.symbolic.size import estimate, varies
from placement.targets.scratch import most_row_splits
from workers.codegen.contraction.geometry import Convolution, FilterGradient, Patches, Product
from workers.codegen.contraction.packing import Operand
from workers.codegen.contraction.writer import StageSpec, Writer, split_count
from workers.codegen.cpu.tiles import (
    Tile,
    busy_units,
    choose_grid,
    choose_tile,
    even_part,
    lanes_of,
    operands_of,
    round_up,
    shared_tile,
    usual_tile,
)
from workers.codegen.launch import ceil_div
from workers.codegen.source import Stage

# Packed panels take half of a small second-level cache. The more sums wait for the next pass, the
# less often a panel is packed again. The two keep a work-item's stack under 1 MiB at any size.
_PANEL_BYTES = 256 << 10
_KEPT_BYTES = 512 << 10
_WIDEST_BLOCK = 256
# What is fetched early must share the second-level cache with what is in use.
_AHEAD_BYTES = 128 << 10
# The steps that one pass takes. A transposed `a` is packed too, and so needs room of its own.
_DEPTH = 512
_TRANSPOSED_DEPTH = 256
# Packing it costs most of one panel's work, so for a narrow result it is read in place, in passes
# short enough for the first-level cache.
_NARROW_COLUMNS = 32
_NARROW_DEPTH = 128
# A filter gradient's passes are short, to keep a panel and its pixels in the first-level cache.
_GRADIENT_DEPTH = 128
_GRADIENT_BYTES = 256 << 10
_GRADIENT_COLUMNS = 128
# A convolution's work-item visits each region of its pixels in turn, so they should stay cached.
_SHARE_BYTES = 256 << 10
# A convolution with more terms than this adds each row of taps apart.
_LONG_SUM = 4096
# Two rows of this many sums fit the first-level cache.
_MATVEC_BLOCK = 2048
# From memory, a core reads a shorter part of each row at half the speed of whole rows, on Zen 5.
_SHORTEST_STREAM = 1024


def product(writer: Writer, product: Product) -> list[Stage]:
    rows, inner, itemsize = product.rows, product.inner, writer.dtype.size
    if 1 in (rows, product.columns) and all(count == 1 for count in product.heads):
        return _matvec(writer, product)
    left, right = operands_of(writer)
    packing, steps = left.packing, left.packing.steps(inner)
    tile = usual_tile(writer) if varies(product.columns) else choose_tile(writer, rows)
    if product.transpose_a:
        depth = deferred(_transposed_depth, product.columns, left.dtype.is_half, least=1)
        usual = room = _TRANSPOSED_DEPTH if varies(depth) else depth
    else:
        depth = even_part(steps, _DEPTH, 4)
        usual = _DEPTH if varies(depth) else depth
        room = _DEPTH if writer.target.sizes_vary else usual
    # Only the splits and the passes decide the order of a sum, so they come from the sizes alone.
    width = _panels(writer, tile, _PANEL_BYTES // (usual * itemsize)) * tile.columns
    largest = deferred(_most_rows, rows, _kept_rows(writer, tile, width), steps - depth, least=1)
    splits = choose_grid(writer, tile, (product.count, rows, inner), (largest, width)).splits

    most_columns = _PANEL_BYTES // (room * itemsize)
    if writer.target.sizes_vary:
        tile = usual_tile(writer) if estimate(product.count) > 1 else shared_tile(writer)
        panels = max(min(most_columns, _WIDEST_BLOCK) // tile.columns, 1)
    else:
        panels = _panels(writer, tile, most_columns)
    width = panels * tile.columns
    kept_rows = _kept_rows(writer, tile, width)
    largest = deferred(_most_rows, rows, kept_rows, steps - depth, least=1)
    extent = (product.count * splits, rows, ceil_div(inner, splits))
    grid = replace(choose_grid(writer, tile, extent, (largest, width), False), splits=splits)

    knows_inner = not (product.transpose_a or writer.target.sizes_vary)
    may_be_odd = packing.terms > 1 and not (knows_inner and divides(2, inner))
    packs_a = may_be_odd or left.is_widened or (product.transpose_a and room > _NARROW_DEPTH)
    spec = StageSpec(
        "cpu_product",
        (grid.across, grid.down, product.count * splits),
        grid.sizes | ({"inner": inner} if product.transpose_a else {"rows": rows}),
        {
            "product": product,
            "tile": tile,
            "ahead": _ahead(writer, product, room * width * itemsize),
            "pass": depth,
            "depth": room,
            "panels": panels,
            "kept_rows": tile.rows if knows_inner and surely_less(steps - 1, depth) else kept_rows,
            "left": left,
            "right": right,
            "multiply_add": packing.multiply_add,
            "may_be_odd": may_be_odd,
            "packs_a": packs_a,
        },
    )
    summing, *others = writer.stages(spec)
    return [packing.used_by(summing), *others]


def _transposed_depth(columns: int, is_half: bool) -> int:
    return _NARROW_DEPTH if columns <= _NARROW_COLUMNS and not is_half else _TRANSPOSED_DEPTH


def _kept_rows(writer: Writer, tile: Tile, width: int) -> int:
    return _KEPT_BYTES // (width * writer.dtype.size) // tile.rows * tile.rows


def _most_rows(rows: int, kept_rows: int, steps_left: int) -> int:
    """Sums that one pass leaves unfinished need a place until the next."""
    return kept_rows if steps_left > 0 else rows


def _ahead(writer: Writer, product: Product, panel_bytes: int) -> str:
    """Which operands a work-item fetches early: the next matrix's, the next pass's, or none."""
    operands = (product.rows + product.columns) * product.inner * writer.dtype.size
    if writer.target.sizes_vary or not switches.enabled("fetch_ahead"):
        return ""
    if estimate(product.count) > 1 and estimate(operands) <= _AHEAD_BYTES // 2:
        return "matrix"
    return "pass" if not product.transpose_b and panel_bytes <= _AHEAD_BYTES else ""


def _matvec(writer: Writer, product: Product) -> list[Stage]:
    inner, length, lanes = product.inner, product.rows * product.columns, lanes_of(writer)
    along_inner = not product.transpose_a if product.columns == 1 else product.transpose_b
    along_inner |= length == 1
    # Each multiplication here waits for memory, and so is worth several.
    units = ceil_div(busy_units(writer, 8 * product.count * length * inner), product.count)
    allowed, by_rows = writer.most_splits(inner), 1
    if not along_inner and switches.enabled("split_sums"):
        by_rows = most_row_splits(writer.result, inner)
    sizes = inner, length, lanes, along_inner, units, allowed, by_rows
    splits, block = deferred_tuple(_matvec_blocks, 2, *sizes, least=1)
    left, right = operands_of(writer, may_pair=False)
    any_length = writer.target.sizes_vary or varies(length)
    spec = StageSpec(
        "cpu_matvec",
        (ceil_div(length, block), product.count, splits),
        {"block": block, "splits": splits}
        | ({"length": length} if along_inner else {"inner": inner}),
        {
            "left": left,
            "right": right,
            "along_inner": along_inner,
            "inner": inner,
            "length": length,
            "lanes": lanes,
            "any_length": any_length,
            "vectors": ceil_div(_MATVEC_BLOCK if any_length else min(length, _MATVEC_BLOCK), lanes),
            "depth": _TRANSPOSED_DEPTH,
        },
    )
    return writer.stages(spec)


def _matvec_blocks(
    inner: int, length: int, lanes: int, along_inner: bool, units: int, allowed: int, by_rows: int
) -> tuple[int, int]:
    """The split-K factor, and the results that a work-item owns."""
    splits = split_count(allowed, inner, units if inner > 4 * length else 1)
    if length < units * _SHORTEST_STREAM:
        most = min(by_rows, units)
        splits = max(splits, next(x for x in range(most, 0, -1) if units % x == 0))
    largest = ceil_div(length, ceil_div(units, splits))
    return splits, even_part(length, largest if along_inner else min(largest, _MATVEC_BLOCK), lanes)


def convolution(writer: Writer, convolution: Convolution) -> list[Stage]:
    patches, itemsize, tile = convolution.patches, writer.dtype.size, choose_tile(writer)
    left, right = _operands(writer, convolution)
    panels = _panels(writer, tile, _PANEL_BYTES // (left.packing.steps(patches.depth) * itemsize))
    extent = (patches.groups, patches.pixels, patches.depth)
    largest = (patches.pixels, panels * tile.columns)
    grid = choose_grid(writer, tile, extent, largest, may_split=False)
    touched = patches.pixels * (patches.channels + grid.block_columns) * itemsize
    shares = round_up(
        smaller(ceil_div(touched, _SHARE_BYTES), ceil_div(patches.pixels, 64)), grid.down
    )
    if writer.target.sizes_vary:
        panels = max(panels, _WIDEST_BLOCK // tile.columns)
    packing = StageSpec(
        "cpu_pack_filters",
        (ceil_div(writer.group_columns, tile.columns), patches.taps, patches.groups),
        {},
        {"tile": tile, "patches": patches, "reverse": convolution.reverse, "in_scratch": True}
        | {"from_b": right},
    )
    spec = StageSpec(
        "cpu_convolution",
        (shares, grid.across, patches.groups),
        {"images": patches.images, "shares": shares, "block_columns": grid.block_columns},
        {"tile": tile, "panels": panels, "long_sum": patches.depth > _LONG_SUM}
        | _names(patches, left, right),
    )
    return [writer.stage(packing), *map(left.packing.used_by, writer.stages(spec))]


def filter_gradient(writer: Writer, gradient: FilterGradient) -> list[Stage]:
    patches, rows = gradient.patches, gradient.patches.depth
    tile, (left, right) = choose_tile(writer, rows), _operands(writer, gradient)
    panels = _panels(writer, tile, _GRADIENT_COLUMNS)
    width = panels * tile.columns
    # Each kept row also has an entry in two tables, so narrow ones are not much cheaper.
    room = _GRADIENT_BYTES // (max(width, 64) * writer.dtype.size)
    kept_rows = even_part(rows, room // tile.rows * tile.rows, tile.rows)
    grid = choose_grid(writer, tile, (patches.groups, rows, patches.pixels), (kept_rows, width))
    if writer.target.sizes_vary:
        kept_rows = room // tile.rows * tile.rows
    spec = StageSpec(
        "cpu_filter_gradient",
        (grid.across, grid.down, patches.groups * grid.splits),
        grid.sizes | {"images": patches.images},
        {"tile": tile, "depth": _GRADIENT_DEPTH, "panels": panels, "kept_rows": kept_rows}
        | _names(patches, left, right),
    )
    summing, *others = writer.stages(spec)
    return [left.packing.used_by(summing), *others]


def _panels(writer: Writer, tile: Tile, most_columns: int) -> int:
    """How many panels a block has, at most."""
    fitting = max(min(most_columns, _WIDEST_BLOCK) // tile.columns, 1)
    needed = ceil_div(writer.group_columns, tile.columns)
    return fitting if varies(needed) else even_part(needed, fitting)


def multiplies_pairs(writer: Writer, geometry: Convolution | FilterGradient) -> bool:
    """A convolution pairs neighbouring channels, and a filter gradient successive pixels."""
    may_pair = isinstance(geometry, FilterGradient) or geometry.patches.channels % 2 == 0
    return operands_of(writer, may_pair)[0].packing.terms > 1


def _operands(writer: Writer, geometry: Convolution | FilterGradient) -> tuple[Operand, Operand]:
    return operands_of(writer, multiplies_pairs(writer, geometry))


def _names(patches: Patches, left: Operand, right: Operand) -> dict[str, Any]:
    names = {"from_a": left, "from_b": right, "multiply_add": left.packing.multiply_add}
    return names | {"patches": patches, "bands_y": patches.y.bands(), "bands_x": patches.x.bands()}
