"""Which tile of the result a GPU's work-group owns, and the split-K factor.

A tile has a rate: how fast it multiplies on a full device. Tuning measures those, and until it has,
they are estimated by counting instructions. For each product a small model then weighs the rate
against the padding, the idle multiprocessors and the cost of split-K. So a few measurements serve
every shape. No GPU has checked the constants, which describe a typical GPU.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

from dataflow import dtypes
from dataflow.dtypes import DType
from dataflow.errors import UnimplementedError
from workers.codegen.gpu.instructions import (
    MATRIX_INSTRUCTIONS,
    Instruction,
    matrix_instructions,
    outer_product,
)
from workers.codegen.gpu.ir import reserved_bytes
from workers.codegen.gpu.layouts import LINE, LocalTile
from workers.codegen.gpu.render import exchange_bytes
from workers.codegen.gpu.streams import run_of
from workers.codegen.gpu.tiling import Tiling, least_bytes_to_store, tiling
from workers.codegen.launch import ceil_div
from workers.codegen.source import Target

# It ends the name of a kind of product that runs on a matrix instruction.
HALF = "_half"
# Splits start at multiples of this, which every tile's depth divides.
SPLIT_STEP = 32
# A work-item that adds more float32 terms than this keeps a second set of sums, for accuracy. Half
# floats are far coarser than any sum of them.
LONG_SUM = 4096
# A second launch, and storing and loading one partial sum, in multiply-adds of one multiprocessor.
_LAUNCH_COST = 1 << 20
_PARTIAL_SUM_COST = 32
# How many times faster a matrix instruction multiplies.
MATRIX_SPEED = 8
# A multiprocessor hides its latencies once its work-items hold this many sums, or number this many.
_ENOUGH_SUMS = 16384
_ENOUGH_ITEMS = 512
_SPLITS = (*range(1, 8), *(n << power for power in range(1, 6) for n in range(4, 8)), 256)
# Of a work-item, and how many of them go to addresses and counters, by `make gpu-compile`.
_REGISTERS = {"nvidia": 255, "amd": 255, "intel": 116}
_USUAL_REGISTERS = 128
_SPARE_REGISTERS = 28
# With Intel's matrix instruction, a warp spills unless this much more is left free.
_SLACK_BYTES = {"intel": 512}
# With more local memory for each work-item than this, too few are resident to hide latencies.
_LOCAL_BYTES_AN_ITEM = {"nvidia": 288}
_USUAL_LOCAL_BYTES_AN_ITEM = 160
# NVIDIA's driver takes a few bytes of a work-group's local memory for itself.
_SPARE_LOCAL_BYTES = {"nvidia": 16}


@dataclass(frozen=True)
class Tile:
    """A work-group's sums, its depth along K, and its work-items."""

    height: int
    width: int
    depth: int
    items: int

    @property
    def name(self) -> str:
        return f"{self.height}x{self.width}x{self.depth}/{self.items}"

    @property
    def sums(self) -> int:
        """Of each work-item."""
        return self.height * self.width // self.items

    def groups(self, rows: int, columns: int) -> int:
        return ceil_div(rows, self.height) * ceil_div(columns, self.width)


TILES = (
    Tile(128, 128, 8, 128),
    Tile(128, 128, 8, 256),
    Tile(128, 64, 16, 128),
    Tile(128, 64, 8, 128),
    Tile(64, 128, 8, 128),
    Tile(128, 64, 16, 256),
    Tile(64, 64, 16, 64),
    Tile(64, 64, 8, 64),
    Tile(64, 64, 16, 256),
    Tile(128, 32, 8, 128),
    Tile(128, 16, 8, 128),
    Tile(32, 128, 8, 128),
    Tile(16, 128, 8, 128),
    Tile(32, 32, 16, 64),
)
MATRIX_TILES = (
    Tile(128, 128, 32, 128),
    Tile(128, 128, 32, 256),
    Tile(128, 128, 16, 256),
    Tile(128, 64, 32, 128),
    Tile(64, 128, 32, 128),
    Tile(128, 64, 32, 256),
    Tile(64, 64, 32, 128),
    Tile(64, 64, 16, 256),
    Tile(128, 16, 32, 128),
    Tile(16, 128, 32, 128),
    Tile(32, 32, 32, 64),
    Tile(32, 32, 16, 64),
)
# For devices that allow none of those.
_SMALL_TILES = (Tile(16, 16, 8, 16), Tile(8, 8, 8, 4), Tile(4, 4, 8, 1))


@dataclass(frozen=True)
class Extent:
    """`count` products of these sizes."""

    count: int
    rows: int
    inner: int
    columns: int


@dataclass(frozen=True)
class Method:
    """How a product is worked out, but for its tile."""

    matrix_instruction: str = ""
    summed: DType = dtypes.float32
    # For each operand: the aligned run in which it can be loaded, and the registers of an address.
    runs: tuple[int, int] = (8, 8)
    addresses: tuple[int, int] = (1, 1)
    is_long: bool = False

    @property
    def instruction(self) -> Instruction:
        return MATRIX_INSTRUCTIONS.get(self.matrix_instruction) or outer_product()

    @property
    def held(self) -> DType:
        """A type as large as the operands are in local memory."""
        return dtypes.float16 if self.matrix_instruction else self.summed

    def of(self, terms: int, splits: int) -> Method:
        is_plain_float = self.summed.is_floating and not self.matrix_instruction
        return replace(self, is_long=is_plain_float and terms > LONG_SUM * splits)

    def tiling(self, tile: Tile) -> Tiling | None:
        return tiling(self.instruction, tile.height, tile.width, tile.items)

    def kind(self, kind: str) -> str:
        """The name under which tuning keeps its rates."""
        return kind + HALF if self.matrix_instruction else kind


def method_for(target: Target, summed: DType, *operands: DType) -> Method:
    """The first instruction for which even the most demanding product has a tile."""
    for name in (*(x.name for x in matrix_instructions(target, *operands)), ""):
        method = Method(name, summed)
        if fitting_tiles(target, replace(method, runs=(1, 1), addresses=(3, 1))):
            return method
    raise UnimplementedError(
        f"A product needs more local memory than the device's {target.local_memory} "
        "bytes. Set DATAFLOW_SCHEDULE=cpu."
    )


def local_memory(target: Target) -> int:
    return target.local_memory - _SPARE_LOCAL_BYTES.get(target.vendor, 0)


def registers(target: Target, instruction: Instruction) -> int:
    """What a work-item can give to tiles. Intel's lanes share their thread's registers."""
    if instruction.vendor == "intel":
        return 1024 // instruction.lanes - _SPARE_REGISTERS * 8 // instruction.lanes
    vendor = instruction.vendor or target.vendor
    return _REGISTERS.get(vendor, _USUAL_REGISTERS) - _SPARE_REGISTERS


def stages(target: Target, method: Method, tile: Tile) -> int:
    """How many tiles of each operand local memory holds: 0 if two do not fit."""
    each = _stage_bytes(method, tile)
    room = local_memory(target) - exchange_bytes(method.instruction, target, tile.items)
    layouts = method.tiling(tile)
    if layouts is None or max(2 * each, least_bytes_to_store(layouts, method.summed)) > room:
        return 0
    return min(room // each, 4 if method.instruction.staged else 2)


def _stage_bytes(method: Method, tile: Tile) -> int:
    edges = (LocalTile("", method.held, (x, tile.depth), LINE) for x in (tile.height, tile.width))
    return sum(map(reserved_bytes, edges))


def _fits(target: Target, method: Method, tile: Tile) -> bool:
    if tile.items > target.max_work_group_size or not stages(target, method, tile):
        return False
    layouts = method.tiling(tile)
    assert layouts is not None
    needed = layouts.registers(method.held, method.summed)
    needed += _SLACK_BYTES.get(method.instruction.vendor, 0) // 4 // method.instruction.lanes
    needed += method.is_long * tile.sums * method.summed.size // 4
    for loads, run, address in zip(*_loads(method, tile), method.addresses, strict=True):
        is_direct = method.instruction.staged and run == 8
        needed += loads * (address + (0 if is_direct else ceil_div(run * method.held.size, 4)))
    vendor = method.instruction.vendor or target.vendor
    share = _LOCAL_BYTES_AN_ITEM.get(vendor, _USUAL_LOCAL_BYTES_AN_ITEM)
    is_lean = 2 * _stage_bytes(method, tile) <= share * tile.items * max(method.held.size // 4, 1)
    return tile.sums <= 16 or (is_lean and needed <= registers(target, method.instruction))


def _loads(method: Method, tile: Tile) -> tuple[list[int], list[int]]:
    """For each operand, a work-item's loads in a round, and their runs."""
    shapes = (tile.height, tile.depth), (tile.width, tile.depth)
    widest = 8 if method.matrix_instruction else 4
    runs = [run_of(min(n, widest), x, tile.items) for n, x in zip(method.runs, shapes, strict=True)]
    return [x * y // tile.items // n for (x, y), n in zip(shapes, runs, strict=True)], runs


def fitting_tiles(target: Target, method: Method) -> list[Tile]:
    if method.matrix_instruction:
        return [tile for tile in MATRIX_TILES if _fits(target, method, tile)]
    usual = [tile for tile in TILES if _fits(target, method, tile)]
    return usual or [tile for tile in _SMALL_TILES if _fits(target, method, tile)][:1]


@cache
def estimated_rate(method: Method, tile: Tile) -> float:
    """The share of a work-item's time in which it multiplies, and of a warp's lanes that work."""
    layouts = method.tiling(tile)
    assert layouts is not None
    multiplying = tile.sums / (MATRIX_SPEED if method.matrix_instruction else 1)
    elements = sum(x.width * x.length for x in (layouts.a, layouts.b)) / method.instruction.depth
    from_local = 3 * elements * method.held.size / 16
    from_global = 32 * sum(_loads(method, tile)[0]) / tile.depth / (4 if method.held.is_half else 2)
    rate = multiplying / (multiplying + from_local + from_global + 32 / tile.depth)
    return rate * min(tile.items / 64, 1)


def choose_splits(
    target: Target, method: Method, extent: Extent, allowed: Callable[[int], int]
) -> int:
    """`allowed` turns a number that is wanted into one that may be used.

    This alone decides the order of a sum. It ignores measured rates, so tuning changes no result.
    """
    tiles = cache(lambda each: fitting_tiles(target, each))

    def cost(splits: int) -> float:
        each = method.of(extent.inner, splits)
        return min(
            _work(target, each, x, extent, splits) / estimated_rate(each, x) for x in tiles(each)
        )

    return min(sorted(set(map(allowed, _SPLITS))), key=cost)


def ranked_tiles(
    target: Target, method: Method, kind: str, extent: Extent, splits: int
) -> list[Tile]:
    """The best comes first. A tile that tuning could not run has no rate, and is left out."""
    tiles = fitting_tiles(target, method)
    is_tuned = method.summed is dtypes.float32
    measured = {name: rate for of, name, rate in target.rates if is_tuned and of == kind}
    rates = {tile: measured[tile.name] for tile in tiles if tile.name in measured}
    rates = rates or {tile: estimated_rate(method, tile) for tile in tiles}
    return sorted(rates, key=lambda x: _work(target, method, x, extent, splits) / rates[x])


def _work(target: Target, method: Method, tile: Tile, extent: Extent, splits: int) -> float:
    """The multiply-adds of the busiest multiprocessor, with all else that it waits for."""
    area, units = tile.height * tile.width, target.compute_units
    groups = ceil_div(extent.count * tile.groups(extent.rows, extent.columns) * splits, units)
    # Too few groups take nearly as long as enough would.
    enough = max(min(_ENOUGH_SUMS / area, _ENOUGH_ITEMS / tile.items), 256 / tile.items)
    steps = ceil_div(ceil_div(extent.inner, splits), tile.depth) + 1
    work = max(groups, (groups + enough) / 2) * area * steps * tile.depth
    if splits == 1:
        return work
    partial_sums = splits * extent.count * extent.rows * extent.columns
    adding = _LAUNCH_COST + _PARTIAL_SUM_COST * partial_sums / units
    return work + adding * (MATRIX_SPEED / 2 if method.matrix_instruction else 1)
