"""Which tile of the result a GPU's work-group owns, and the split-K factor.

A tile has a rate: how fast it multiplies on a full device. `dataflow tune` measures those, and
until it has, they are estimated by counting instructions. For each product a small model then
weighs the rate against the padding, the idle compute units and the cost of split-K. So a few
measurements serve every shape. No GPU has checked the constants, which describe a typical GPU.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from workers.codegen.launch import ceil_div
from workers.codegen.source import Target

# Splits start at multiples of this, which every tile's depth divides.
SPLIT_STEP = 16
# A second launch, and storing and loading one partial sum, in multiply-adds of one compute unit.
_LAUNCH_COST = 1 << 20
_PARTIAL_SUM_COST = 32
# A compute unit hides its latencies once its work-items hold this many sums, or number this many.
_ENOUGH_SUMS = 16384
_ENOUGH_ITEMS = 512


@dataclass(frozen=True)
class Tile:
    """A work-group's items, the 4 x 4 squares of sums that each keeps, and the depth along K."""

    items_y: int
    items_x: int
    quads_y: int
    quads_x: int
    depth: int

    @property
    def items(self) -> int:
        return self.items_y * self.items_x

    @property
    def height(self) -> int:
        return 4 * self.quads_y * self.items_y

    @property
    def width(self) -> int:
        return 4 * self.quads_x * self.items_x

    @property
    def name(self) -> str:
        return f"{self.height}x{self.width}x{self.depth}/{self.items}"

    @property
    def sums(self) -> int:
        return 16 * self.quads_y * self.quads_x

    @property
    def estimated_rate(self) -> float:
        """The share of a work-item's issue slots that multiply, and of a warp's lanes that work."""
        from_local = 3 * (self.quads_y + self.quads_x)
        from_global = 8 * (self.height + self.width) / self.items
        rate = self.sums / (self.sums + from_local + from_global + 32 / self.depth)
        return rate * min(self.items / 64, 1)

    def groups(self, rows: int, columns: int) -> int:
        return ceil_div(rows, self.height) * ceil_div(columns, self.width)

    def fits(self, target: Target, itemsize: int) -> bool:
        """Two tiles of each operand fit local memory, and the sums half of 128 registers."""
        local = 2 * self.depth * (self.height + self.width + 8) * itemsize
        return (
            self.items <= target.max_work_group_size
            and local <= target.local_memory
            and self.sums * itemsize <= 256
        )


TILES = (
    Tile(16, 16, 2, 2, 16),
    Tile(16, 16, 2, 2, 8),
    Tile(16, 8, 2, 2, 8),
    Tile(8, 16, 2, 2, 8),
    Tile(16, 16, 2, 1, 16),
    Tile(8, 8, 2, 2, 8),
    Tile(16, 16, 1, 1, 16),
    Tile(16, 8, 2, 1, 8),
    Tile(32, 4, 1, 1, 8),
    Tile(8, 16, 1, 2, 8),
    Tile(4, 32, 1, 1, 8),
    Tile(8, 8, 1, 1, 16),
)
# For devices that allow none of those.
_SMALL_TILES = (Tile(4, 4, 1, 1, 8), Tile(2, 2, 1, 1, 8), Tile(1, 1, 1, 1, 8))


@dataclass(frozen=True)
class Extent:
    """`count` products of these sizes."""

    count: int
    rows: int
    inner: int
    columns: int


def fitting_tiles(target: Target, itemsize: int) -> list[Tile]:
    usual = [tile for tile in TILES if tile.fits(target, itemsize)]
    return usual or [tile for tile in _SMALL_TILES if tile.fits(target, itemsize)][:1]


def choose_splits(
    target: Target, itemsize: int, extent: Extent, allowed: Callable[[int], int]
) -> int:
    """`allowed` turns a number that is wanted into one that may be used.

    This alone decides the order of a sum. It ignores measured rates, so tuning changes no result.
    """
    tiles = fitting_tiles(target, itemsize)
    return min(
        sorted({allowed(1 << power) for power in range(9)}),
        key=lambda n: min(_work(target, x, extent, n) / x.estimated_rate for x in tiles),
    )


def choose_tile(target: Target, itemsize: int, kind: str, extent: Extent, splits: int) -> Tile:
    """A tile that tuning could not run has no rate, and is not chosen."""
    tiles = fitting_tiles(target, itemsize)
    measured = {name: rate for of, name, rate in target.rates if of == kind and itemsize == 4}
    rates = {tile: measured[tile.name] for tile in tiles if tile.name in measured}
    rates = rates or {tile: tile.estimated_rate for tile in tiles}
    return min(rates, key=lambda tile: _work(target, tile, extent, splits) / rates[tile])


def _work(target: Target, tile: Tile, extent: Extent, splits: int) -> float:
    """The multiply-adds of the busiest compute unit, with all else that it waits for."""
    area, units = tile.height * tile.width, target.compute_units
    groups = ceil_div(extent.count * tile.groups(extent.rows, extent.columns) * splits, units)
    # Too few groups take nearly as long as enough would.
    enough = min(_ENOUGH_SUMS / area, _ENOUGH_ITEMS / tile.items)
    steps = ceil_div(ceil_div(extent.inner, splits), tile.depth) + 1
    work = max(groups, (groups + enough) / 2) * area * steps * tile.depth
    if splits == 1:
        return work
    partial_sums = splits * extent.count * extent.rows * extent.columns
    return work + _LAUNCH_COST + _PARTIAL_SUM_COST * partial_sums / units
