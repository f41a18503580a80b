"""The rules that size a CPU kernel's register tile and its work-items' blocks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from dataflow.support.symbolic.arithmetic import deferred_tuple, larger, smaller
from dataflow.support.symbolic.size import varies
from placement.targets.scratch import most_packed_columns
from workers.codegen.contraction.packing import Operand, Packing
from workers.codegen.contraction.writer import Writer, split_count
from workers.codegen.launch import ceil_div

# Less work than this costs more to hand to another core than to do.
_LEAST_MULTIPLIES = 1 << 19
_MOST_IDLE = 0.1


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

    def cost(self, columns: int) -> float:
        """Half-cycles for one term of one row of the result.

        A core starts two multiply-adds and two loads a cycle, and a sum takes about five to finish.
        """
        slots = max(self.rows * self.vectors, self.rows + self.vectors + 1, 10)
        return ceil_div(columns, self.columns) * slots / self.rows


def lanes_of(writer: Writer) -> int:
    return min(max(writer.target.lanes(writer.dtype), 2), 16)


def operands_of(writer: Writer, may_pair: bool = True) -> tuple[Operand, Operand]:
    a, b = (x.dtype for x in writer.epilogue.operand_types[:2])
    packing = Packing.of(writer.target, a, b) if may_pair else Packing(a.is_floating)
    return Operand(packing, a), Operand(packing, b)


def usual_tile(writer: Writer) -> Tile:
    return Tile(6, 4 if writer.target.vector_width >= 16 else 2, lanes_of(writer))


def shared_tile(writer: Writer) -> Tile:
    """The tile of a function for many sizes: the usual one, unless it would mostly be padding."""
    usual, columns = usual_tile(writer), writer.group_columns
    is_padded = not varies(columns) and round_up(columns, usual.columns) > 1.3 * columns
    return choose_tile(writer) if is_padded else usual


def fitting_lanes(writer: Writer, size: int | None = None) -> int:
    """The widest vector that is no wider than `size`, or else than the result."""
    widest = min(lanes_of(writer), size or writer.columns)
    return 1 << (widest.bit_length() - 1)


def choose_tile(writer: Writer, rows: int | None = None, lanes: int | None = None) -> Tile:
    """`rows` is the result's height, which matters only if it is less than any tile's."""
    # AVX2 has 16 registers and AVX-512 has 32. So has NEON, but SSE is as wide and has 16.
    shapes = [(6, 4), (8, 3), (8, 2)] if writer.target.vector_width >= 16 else [(6, 2), (4, 3)]
    shapes.append((8, 1))
    if rows is not None and not varies(rows) and rows < 4:
        shapes = [(rows, vectors) for vectors in (4, 3, 2, 1)]
    return cheapest(writer, [Tile(*shape, lanes or lanes_of(writer)) for shape in shapes])


def cheapest(
    writer: Writer, tiles: list[Tile], rows: Callable[[Tile], int] = lambda tile: 1
) -> Tile:
    """`rows` says how many rows a tile would compute, with those that pad it."""
    columns = writer.group_columns
    fitting = [t for t in tiles if round_up(columns, t.columns) <= most_packed_columns(columns)]
    best = min(tile.cost(columns) * rows(tile) for tile in fitting)
    # Earlier tiles load less, which is worth a little padding.
    return next(tile for tile in fitting if tile.cost(columns) * rows(tile) <= 1.03 * best)


@dataclass(frozen=True)
class Grid:
    """`down` by `across` blocks of the result, each summed in `splits`."""

    down: int
    across: int
    block_rows: int
    block_columns: int
    splits: int

    @property
    def sizes(self) -> dict[str, int]:
        return {
            "block_rows": self.block_rows,
            "block_columns": self.block_columns,
            "splits": self.splits,
        }


def busy_units(writer: Writer, multiplies: int) -> int:
    """How many cores this much work is worth."""
    units = writer.target.compute_units
    return 1 if units == 1 else larger(1, smaller(units, multiplies // _LEAST_MULTIPLIES))


def choose_grid(
    writer: Writer,
    tile: Tile,
    extent: tuple[int, int, int],
    largest: tuple[int, int],
    may_split: bool = True,
) -> Grid:
    """The largest blocks, within `largest` rows and columns, that keep every core busy.

    `extent` is the number of products, and the rows and the inner size of each.
    """
    (count, rows, inner), columns = extent, writer.group_columns
    units = busy_units(writer, count * rows * inner * columns)
    allowed = writer.most_splits(inner) if may_split else 1
    sizes = tile, extent, columns, largest, units, allowed
    return Grid(*deferred_tuple(_grid, len(Grid.__match_args__), *sizes, least=1))


def _grid(
    tile: Tile,
    extent: tuple[int, int, int],
    columns: int,
    largest: tuple[int, int],
    units: int,
    allowed_splits: int,
) -> tuple[int, ...]:
    count, rows, inner = extent
    height = even_part(rows, round_up(largest[0], tile.rows), tile.rows)
    width = even_part(columns, largest[1], tile.columns)

    def blocks() -> int:
        return count * ceil_div(rows, height) * ceil_div(columns, width)

    # Cutting the longest side repeats the least packing.
    wanted = ceil_div(units, blocks()) if units > 1 and inner > 4 * max(height, width) else 1
    splits = split_count(allowed_splits, inner, wanted)
    while units > 1 and blocks() * splits < (1 - _MOST_IDLE) * round_up(blocks() * splits, units):
        if width > tile.columns and (2 * width >= height or height == tile.rows):
            width = even_part(columns, width - tile.columns, tile.columns)
        elif height > tile.rows:
            height = even_part(rows, height - tile.rows, tile.rows)
        else:
            break
    return ceil_div(rows, height), ceil_div(columns, width), height, width, splits


def even_part(size: int, largest: int, step: int = 1) -> int:
    """The least multiple of `step` that cuts `size` into as few parts as `largest` does."""
    return round_up(ceil_div(size, ceil_div(size, largest)), step)


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step
