"""How a work-group shares a product: a grid of warps, each with a grid of instructions.

Warps are interleaved, so the highest bits of a row or a column number a work-item's fragments. A
part of each item's sums is then a rectangle of the result, and can leave through local memory.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache

from dataflow.dtypes import DType
from workers.codegen.gpu import ir
from workers.codegen.gpu.instructions import Instruction
from workers.codegen.gpu.ir import ITEM, Fragments, Program
from workers.codegen.gpu.layouts import (
    COLUMN,
    COPY,
    LINE,
    ROW,
    Bit,
    Layout,
    LocalTile,
    along,
    point,
)
from workers.codegen.gpu.scalars import Scalar, Value


@dataclass(frozen=True)
class Tiling:
    """The layouts of one step along the sum."""

    a: Layout
    b: Layout
    c: Layout

    def registers(self, operand: DType, summed: DType) -> int:
        """Of 32 bits, for the fragments of one step."""
        a, b, c = (x.width * x.length for x in (self.a, self.b, self.c))
        return ((a + b) * max(operand.size, 2) + c * max(summed.size, 4)) // 4


@cache
def tiling(
    instruction: Instruction, height: int, width: int, items: int, warps_down: int | None = None
) -> Tiling | None:
    """Each warp's share is as square as can be, unless `warps_down` is given. None if it is less
    than one instruction's."""
    step = [instruction.c.extent(ROW), instruction.c.extent(COLUMN)]
    # NVIDIA's fragments are read in fours of 8 x 8.
    smallest = [max(x, 16) if instruction.staged else x for x in step]
    warps, down = items // instruction.lanes, warps_down
    shares = {
        n: (height // n, width * n // warps)
        for n in (1 << power for power in range(warps.bit_length()))
        if down in (None, n) and height // n >= smallest[0] and width * n // warps >= smallest[1]
    }
    if not shares:
        return None
    down = min(shares, key=lambda n: (sum(shares[n]), -n))
    rows = along(ROW, step[0], step[0] * down)
    columns = along(COLUMN, step[1], step[1] * warps // down)
    # For outer products, 32 neighbours cover 4 x 8 squares, so a read is one pass over the banks.
    grid = columns[:3] + rows + columns[3:]
    repeats = along(COLUMN, step[1] * warps // down, width) + along(ROW, step[0] * down, height)

    def operand(layout: Layout, axis: int) -> Layout:
        warp = (Bit(LINE if x.axis == axis else COPY, x.step) for x in grid)
        array = (Bit(LINE, x.step) for x in repeats if x.axis == axis)
        return Layout((*layout.items, *warp), layout.fragment, tuple(array))

    sums = Layout(instruction.c.items + grid, instruction.c.fragment, repeats)
    return Tiling(operand(instruction.a, ROW), operand(instruction.b, COLUMN), sums)


@contextmanager
def each_run(
    program: Program, sums: Fragments, width: int
) -> Iterator[tuple[Value, Value, Scalar]]:
    """Within it, the row, the first column and the value of a run of the sums.

    They pass through local memory that the operands have left, a rectangle at a time. So neighbours
    store neighbouring runs whatever the instruction's layout, and the epilogue is written once.
    """
    layout, room = sums.layout, program.spare_bytes
    kept = len(layout.array)
    while _rectangle(sums, kept).nbytes > room and kept:
        kept -= 1
    with program.borrowing():
        tile, part = program.allocate(_rectangle(sums, kept)), _first(sums, kept)
    with program.loop("part", 0, layout.length >> kept) as number:
        program.add(ir.Barrier(), ir.Write(tile, part), ir.Barrier())
        # Moving the others up keeps every index of the array a constant.
        moves = range(part.layout.length, layout.length)
        name, count = sums.name, part.layout.length
        program.add(*(ir.Text(f"{name}[{n - count}] = {name}[{n}];") for n in moves))
        (height, across), (top, left) = tile.shape, point(layout.array[kept:], number)
        with program.loop("element", ITEM * width, height * across, program.items * width, 4) as at:
            row, column = program.let("down", at // across), program.let("across", at % across)
            value = program.fragments("run", sums.dtype, Layout((), along(COLUMN, 1, width)))
            program.add(ir.Read(value, tile, (row, column)))
            yield top + row, left + column, Scalar(f"{value.name}[0]")


def least_bytes_to_store(tiling: Tiling, summed: DType) -> int:
    """The local memory that `each_run` needs."""
    return ir.reserved_bytes(_rectangle(Fragments("", summed, tiling.c), 0))


def _first(sums: Fragments, bits: int) -> Fragments:
    return replace(sums, layout=replace(sums.layout, array=sums.layout.array[:bits]))


def _rectangle(sums: Fragments, bits: int) -> LocalTile:
    layout = _first(sums, bits).layout
    return LocalTile("results", sums.dtype, (layout.extent(ROW), layout.extent(COLUMN)), COLUMN)
