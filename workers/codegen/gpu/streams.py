"""The main loop of a product: its operands stream through a ring of tiles in local memory.

A work-group fetches a later pair of tiles while it multiplies the present one, so each round needs
one barrier.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from dataflow.dtypes import DType
from dataflow.support.symbolic.arithmetic import divides
from workers.codegen.gpu import ir
from workers.codegen.gpu.instructions import Instruction
from workers.codegen.gpu.ir import Fragments, Namer, Program
from workers.codegen.gpu.layouts import LINE, Layout, LocalTile, Point, copying
from workers.codegen.gpu.scalars import Value, all_of, below, choose, least
from workers.codegen.gpu.tiling import Tiling

# A long sum is made of short ones of this many terms, which round less.
_SHORT_SUM = 512


@dataclass(frozen=True)
class Source:
    """The lines of an operand that a work-group takes, from a multiple of their count on."""

    matrix: ir.Matrix
    axis: int  # along which it is contiguous
    adjacent: int  # the aligned runs in which it can be loaded
    first: Value
    lines: Value  # how many it has in all


@dataclass(frozen=True)
class Ring:
    held: DType  # the type of the operands in local memory
    depth: int
    stages: int  # with one, the whole sum is one round
    is_whole: bool = False  # the span is a multiple of the depth


def widest_run(dtype: DType, *sizes: int) -> int:
    """How many elements to load at once, where offsets are made of these sizes."""
    runs = (1, 2, 4, 8) if dtype.is_half else (1, 2, 4)
    return max(run for run in runs if all(divides(run, size) for size in sizes))


def run_of(adjacent: int, shape: tuple[int, int], items: int) -> int:
    return min(adjacent, shape[0] * shape[1] // items, *shape)


def accumulate(
    program: Program,
    tiling: Tiling,
    ring: Ring,
    sums: Fragments,
    operands: tuple[Source | LocalTile, Source],
    span: tuple[Value, Value],
    totals: Fragments | None = None,
    meanwhile: Callable[[], object] = lambda: None,
) -> None:
    """sums += a @ b.T over a span of the inner axis. `a` may lie whole in local memory already.

    With `totals`, it is those that gain. `meanwhile` adds work to do while the first tiles come. A
    barrier must precede it if the ring's memory was in use.
    """
    (first, end), depth, stages, a = span, ring.depth, ring.stages, operands[0]
    with program.borrowing():
        streams = {
            number: _stream(program, ring, x, layout, "ab"[number])
            for number, (x, layout) in enumerate(zip(operands, (tiling.a, tiling.b), strict=True))
            if isinstance(x, Source)
        }
    is_staged = any(x.is_direct for x in streams.values())

    def slots(k: Value) -> dict[int, LocalTile]:
        slot = program.let("slot", k // depth % stages)
        return {number: x.tiles.slot(slot) for number, x in streams.items()}

    def fetch(k: Value, instead: Value | None = None) -> list[ir.Statement]:
        """Past the end it takes zeros, or a round that exists, which spares each load a test."""
        start = k if instead is None else program.let("fetched", choose(below(k, end), k, instead))
        limit = end if instead is None else None
        rest = [y for n, x in slots(k).items() for y in streams[n].start(program, x, start, limit)]
        program.add(*[ir.Commit()] * is_staged)
        return rest

    def multiply(k: Value) -> None:
        held = slots(k)
        if isinstance(a, LocalTile):
            _multiply(program, tiling, sums, a, k, held[1])
        else:
            _multiply(program, tiling, sums, held[0], 0, held[1])

    def rounds(start: Value, stop: Value) -> None:
        with program.loop("k0", start, stop, depth) as k:
            program.add(*[ir.Await(stages - 2)] * is_staged, ir.Barrier())
            ahead = program.let("ahead", k + (stages - 1) * depth)
            rest = fetch(ahead, k if ring.is_whole and not is_staged else None)
            multiply(k)
            program.add(*rest)

    if stages == 1:
        rest = fetch(first, first if ring.is_whole else None)
        meanwhile()
        program.add(*rest, *[ir.Await(0)] * is_staged, ir.Barrier())
        multiply(first)
        return
    with program.loop("k0", first, first + (stages - 1) * depth, depth) as k:
        program.add(*fetch(k))
    meanwhile()
    if totals is None:
        rounds(first, end)
    else:
        with program.loop("start", first, end, _SHORT_SUM) as start:
            rounds(start, program.let("stop", least(start + _SHORT_SUM, end)))
            adds = (f"{totals.name}[{n}] += {sums.name}[{n}];" for n in range(tiling.c.length))
            program.add(*map(ir.Text, adds), ir.Zero(sums))
    program.add(*[ir.Await(0)] * is_staged)


def resident(
    program: Program, held: DType, source: Source, read: Layout, depth: int, end: int
) -> LocalTile:
    """The whole of an operand, in local memory and padded to `depth`. A barrier must follow."""
    stream = _stream(program, Ring(held, depth, 1), source, read, "resident")
    program.add(*stream.start(program, stream.tiles, 0, end))
    if stream.is_direct:
        program.add(ir.Commit(), ir.Await(0))
    return stream.tiles


def minor_axis(instruction: Instruction, read: Layout, given: int) -> int:
    """Of a local tile that is read in this layout, and filled in runs along `given`."""
    return given if instruction.staged else read.fragment[0].axis


def _multiply(
    program: Program, tiling: Tiling, sums: Fragments, a: LocalTile, skipped: Value, b: LocalTile
) -> None:
    depth, step = b.shape[1], program.instruction.depth
    with program.loop("step", 0, depth, step, depth // step) as k:
        x, y = program.fragments("a", a.dtype, tiling.a), program.fragments("b", b.dtype, tiling.b)
        program.add(ir.Read(x, a, (0, skipped + k)), ir.Read(y, b, (0, k)))
        program.add(ir.MultiplyAdd(sums, x, y))


@dataclass(frozen=True)
class _Stream:
    matrix: ir.Matrix
    first_line: Value
    tiles: LocalTile
    layout: Layout
    is_direct: bool  # it does not pass through registers

    def start(
        self, program: Program, into: LocalTile, k: Value, end: Value | None
    ) -> list[ir.Statement]:
        """Starts to fill a tile, with zeros from `end` on, and gives the statements that finish."""

        def locate(let: Namer, line: Value, place: Value) -> Point:
            at, exists = self.matrix.locate(let, line, place)
            return at, all_of(1 if end is None else below(place, end), exists)

        matrix = replace(self.matrix, locate=locate)
        if self.is_direct:
            program.add(ir.Copy(into, matrix, (self.first_line, k), self.layout))
            return []
        runs = program.fragments(f"next_{into.name}", matrix.dtype, self.layout)
        program.add(ir.Load(runs, matrix, (self.first_line, k)))
        return [ir.Write(into, runs)]


def _stream(program: Program, ring: Ring, source: Source, read: Layout, name: str) -> _Stream:
    axis, items, staged = source.axis, program.items, program.instruction.staged
    shape, minor = (read.extent(LINE), ring.depth), minor_axis(program.instruction, read, axis)
    tiles = program.allocate(LocalTile(f"{name}_tile", ring.held, shape, minor), ring.stages)
    run = run_of(source.adjacent, shape, items)
    if minor != axis:
        sector = 32 // source.matrix.dtype.size
    else:
        sector = run * max(items // ring.depth, 8) if axis == LINE else ring.depth
    last = source.lines - (run if axis == LINE else 1)
    is_full = isinstance(source.lines, int) and source.lines % shape[0] == 0

    def locate(let: Namer, line: Value, k: Value) -> Point:
        # Lines past the last repeat an earlier run, and their sums are never used.
        return source.matrix.locate(let, line if is_full else let("kept", least(line, last)), k)

    layout = copying(shape, items, axis, run, max(sector, run))
    bounded = replace(source.matrix, locate=locate)
    return _Stream(bounded, source.first, tiles, layout, staged and run == 8)
