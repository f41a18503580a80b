"""The blocks in which a GPU takes attention: the cheapest that its registers and local memory hold.

Only the sizes and the device's limits choose them, since they decide the order of the sums.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from itertools import product as every
from math import inf

from dataflow import dtypes
from dataflow.dtypes import DType
from workers.codegen.gpu import tiles
from workers.codegen.gpu.instructions import Instruction
from workers.codegen.gpu.ir import reserved_bytes
from workers.codegen.gpu.layouts import COLUMN, INNER, LINE, ROW, LocalTile
from workers.codegen.gpu.render import exchange_bytes
from workers.codegen.gpu.streams import Ring, minor_axis, run_of
from workers.codegen.gpu.tiling import Tiling, least_bytes_to_store, tiling
from workers.codegen.launch import ceil_div, power_of_two
from workers.codegen.source import Target

_SIDES = (128, 64, 32, 16, 8)
# Of a work-item. Dropout keeps a bit for each in one word.
_MOST_SCORES = 64
# Of one row's scores. Each reads what all the others found.
_MOST_HOLDERS = 16
# Beyond a product's, by `make gpu-compile`: for the steps' operands, and for each row's statistics.
_SPARE_REGISTERS = {"amd": 72}
_USUAL_SPARE_REGISTERS = 24
_SPARE_BESIDE_INSTRUCTION = {"intel": 8}
_REGISTERS_A_ROW = 4
# With more local memory for each work-item, too few are resident to hide latencies.
_LOCAL_BYTES_AN_ITEM = {"nvidia": 384}
_USUAL_LOCAL_BYTES_AN_ITEM = 128
# In instructions of a work-item.
_SCORE_COST, _ROUND_COST, _LOAD_COST, _READ_COST = 16, 48, 12, 3


@dataclass(frozen=True)
class Work:
    """One launch. Each of its own rows meets every other row."""

    instruction: Instruction
    held: DType  # the type of the operands in local memory
    owns: int
    others: int
    depths: tuple[int, ...]  # of the products that give a number for each pair
    widths: tuple[int, ...]  # of the weighted sums of the other rows
    run: int  # the shortest in which an operand is loaded
    arrays: int  # of numbers for each pair, at once
    bounds: int  # words of local memory, for the blocks to visit


@dataclass(frozen=True)
class Blocks:
    own: int
    other: int
    # A work-group has this much of each weighted sum's width. Wider ones repeat the scores.
    width: int
    items: int
    by_pair: Tiling
    by_row: Tiling
    depth: int = 0  # of a round
    is_resident: bool = False  # its own rows stay in local memory

    @property
    def holders(self) -> int:
        """How many work-items share a row."""
        return 1 << sum(bit.axis == COLUMN for bit in self.by_pair.c.items)

    def slices(self, work: Work) -> int:
        return ceil_div(max(work.widths, default=1), self.width)

    def ring(self, work: Work, length: int) -> Ring:
        depth = min(padded(work, length), self.depth)
        return Ring(work.held, depth, 1 if length <= depth else 2, length % depth == 0)

    def weights(self, work: Work) -> LocalTile:
        minor = minor_axis(work.instruction, self.by_row.a, INNER)
        return LocalTile("weights", work.held, (self.own, self.other), minor)

    def partials(self) -> LocalTile:
        return LocalTile("partials", dtypes.float32, (self.own, self.holders), COLUMN)


def bounds_tile(work: Work) -> LocalTile:
    return LocalTile("bounds", dtypes.uint32, (1, work.bounds), COLUMN)


def padded(work: Work, length: int) -> int:
    return max(1 << (length - 1).bit_length(), work.instruction.depth, 8)


def with_rows_in_lanes(instruction: Instruction) -> Instruction:
    """Then few work-items share a row, whose largest score they must agree on."""
    axes = [bit.axis for bit in instruction.c.items]
    return instruction.transposed() if axes.count(COLUMN) > axes.count(ROW) else instruction


@lru_cache(256)
def chosen(target: Target, work: Work) -> Blocks | None:
    """Where nothing is within the limits on speed, it passes them by as little as it can."""
    registers, shapes = tiles.registers(target, work.instruction), list(_shapes(target, work))
    vendor = work.instruction.vendor or target.vendor
    registers -= _SPARE_BESIDE_INSTRUCTION.get(work.instruction.vendor, 0)
    share, extras = _LOCAL_BYTES_AN_ITEM.get(vendor, _USUAL_LOCAL_BYTES_AN_ITEM), range(0, 40, 8)
    for nbytes, more in (*every((share, 2 * share), extras), *every([inf], (0, 64, inf))):
        limits = nbytes, registers - _SPARE_REGISTERS.get(vendor, _USUAL_SPARE_REGISTERS) + more
        if found := [y for x in shapes for y in islice(_fitting(target, work, x, *limits), 1)]:
            return min(found, key=lambda x: _cost(work, x))
    return None


def _shapes(target: Target, work: Work) -> Iterator[Blocks]:
    instruction, most = work.instruction, target.max_work_group_size
    sizes = [x for x in (128, 256, 64) if x <= most] or [power_of_two(most, 32)]
    widest = max(padded(work, max(work.widths, default=1)), 32)
    for own, other, items in every(_SIDES, _SIDES[1:], sizes):
        if own * other > _MOST_SCORES * items or other < instruction.depth:
            continue
        downs = (1 << power for power in range((items // instruction.lanes).bit_length()))
        for down, width in every(downs, (x for x in _SIDES if x <= widest)):
            by_pair, by_row = (tiling(instruction, own, x, items, down) for x in (other, width))
            if by_pair and by_row:
                blocks = Blocks(own, other, width, items, by_pair, by_row)
                yield from [blocks] * (blocks.holders <= _MOST_HOLDERS)


def _fitting(
    target: Target, work: Work, shape: Blocks, nbytes: float, registers: float
) -> Iterator[Blocks]:
    """Within these limits for each work-item. The deepest rounds come first."""
    instruction = work.instruction
    exchanged = exchange_bytes(instruction, target, shape.items)
    room = min(tiles.local_memory(target) - exchanged, shape.items * nbytes)
    registers -= _registers(work, shape)
    depths = (x for x in _SIDES if instruction.depth <= x <= (128 if work.held.is_half else 16))
    for depth, is_resident in every(depths, (True, False)) if registers >= 0 else ():
        blocks = replace(shape, depth=depth, is_resident=is_resident)
        rounds = list(_rounds(work, blocks))
        if (
            all(x * ring.depth >= shape.items for ring, lines, _ in rounds for x in lines)
            and max(_fetched(work, shape, ring, lines) for ring, lines, _ in rounds) <= registers
            and _local_bytes(work, blocks) <= room
        ):
            yield blocks


def _rounds(work: Work, blocks: Blocks) -> Iterator[tuple[Ring, tuple[int, ...], int]]:
    """For each product, its ring, the lines of each operand that streams, and the sum's length."""
    streamed = (blocks.other,) if blocks.is_resident else (blocks.other, blocks.own)
    yield from ((blocks.ring(work, x), streamed, x) for x in work.depths)
    yield from [(blocks.ring(work, blocks.other), (blocks.width,), blocks.other)] * len(work.widths)


def _registers(work: Work, blocks: Blocks) -> int:
    scores, sums = (blocks.own * x // blocks.items for x in (blocks.other, blocks.width))
    operands = max(
        blocks.by_pair.registers(work.held, dtypes.float32) - scores,
        blocks.by_row.registers(work.held, dtypes.float32) - sums,
    )
    rows = blocks.own * blocks.holders // blocks.items
    # The forward pass, which has one array, reads what each holder of its rows found.
    operands = max(operands, rows * blocks.holders if work.arrays == 1 else 0)
    return work.arrays * scores + len(work.widths) * sums + operands + _REGISTERS_A_ROW * rows


def _fetched(work: Work, blocks: Blocks, ring: Ring, lines: tuple[int, ...]) -> int:
    """The registers that a round's loads take."""
    total = 0
    for count in lines:
        run = run_of(work.run, (count, ring.depth), blocks.items)
        words = 0 if work.instruction.staged and run == 8 else ceil_div(run * work.held.size, 4)
        total += count * ring.depth // blocks.items // run * (1 + words)
    return total


def _local_bytes(work: Work, blocks: Blocks) -> int:
    def nbytes(lines: int, depth: int, stages: int = 1) -> int:
        shaped = (LocalTile("", work.held, (lines, depth), minor) for minor in (LINE, INNER))
        return max(reserved_bytes(tile, stages) for tile in shaped)

    kept = sum(map(reserved_bytes, (blocks.weights(work), blocks.partials(), bounds_tile(work))))
    kept += sum(nbytes(blocks.own, padded(work, x)) for x in work.depths) * blocks.is_resident
    rings = (sum(nbytes(n, x.depth, x.stages) for n in ns) for x, ns, _ in _rounds(work, blocks))
    return max(kept + max(rings), least_bytes_to_store(blocks.by_row, dtypes.float32))


def _cost(work: Work, blocks: Blocks) -> float:
    """The instructions of all work-items, for one head."""
    instruction, items = work.instruction, blocks.items
    speed = tiles.MATRIX_SPEED if instruction.name else 1
    each: float = blocks.own * (blocks.other * _SCORE_COST + blocks.holders**2) / items
    layouts = [blocks.by_pair] * len(work.depths) + [blocks.by_row] * len(work.widths)
    for (ring, lines, length), x in zip(_rounds(work, blocks), layouts, strict=True):
        read = sum(y.width * y.length for y in (x.a, x.b)) / instruction.depth
        step = x.c.width * x.c.length / speed + _READ_COST * read * work.held.size / 16
        step += _LOAD_COST * sum(lines) / items / work.run
        each += ceil_div(length, ring.depth) * (ring.depth * step + _ROUND_COST)
    visits = ceil_div(work.owns, blocks.own) * ceil_div(work.others, blocks.other)
    return each * max(items, 64) * visits * blocks.slices(work)
