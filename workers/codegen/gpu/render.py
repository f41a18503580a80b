"""Writes the tile IR as OpenCL C.

Fragments are arrays that only constants index, so they stay in registers. Half floats are held two
to a word, as the instructions take them. `_Portable` serves any device, `_Staged` adds NVIDIA's
copies and fragment loads, and `_StandIn` replaces whatever is a vendor's own with plain C.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from operator import xor

from dataflow import dtypes
from dataflow.dtypes import DType
from workers.codegen.gpu import ir
from workers.codegen.gpu.instructions import Instruction
from workers.codegen.gpu.ir import GROUP, ITEM, Fragments, Program
from workers.codegen.gpu.layouts import (
    COLUMN,
    INNER,
    LINE,
    ROW,
    Bit,
    Bits,
    Layout,
    LocalTile,
    Point,
    along,
    coordinate,
    point,
)
from workers.codegen.gpu.scalars import Scalar, Value, choose
from workers.codegen.source import Stage, Target, c_type, render

_DIGITS = "0123456789abcdef"


@dataclass(frozen=True)
class Rendered:
    """The fields of a Stage that depend on the instruction."""

    body: str
    helpers: tuple[str, ...]
    attributes: str
    features: tuple[str, ...]

    def into(self, stage: Stage) -> Stage:
        """The stage, whose body is this one, with all that it needs."""
        helpers = self.helpers + stage.helpers
        return replace(stage, helpers=helpers, attributes=self.attributes, features=self.features)


def rendered(program: Program, target: Target, index: DType) -> Rendered:
    instruction = program.instruction
    kind = _Staged if instruction.staged else _Portable
    renderer = (_StandIn if instruction.is_stand_in(target) else kind)(program, target, index)
    is_intel = instruction.vendor == target.vendor == "intel"
    return Rendered(
        renderer.text(),
        tuple(renderer.helpers),
        f"intel_reqd_sub_group_size({instruction.lanes})" if is_intel else "",
        (instruction.name,) if instruction.name else (),
    )


def exchange_bytes(instruction: Instruction, target: Target, items: int) -> int:
    """The local memory that a stand-in needs beside the program's."""
    widths = instruction.a.width + instruction.b.width
    return 2 * widths * items if instruction.is_stand_in(target) else 0


def vector_type(dtype: DType, width: int) -> str:
    return (
        c_type(dtypes.uint32, width // 2) if dtype.is_half and width > 1 else c_type(dtype, width)
    )


def components(vector: str, places: list[int], width: int) -> str:
    if places == list(range(width)):
        return vector
    return f"{vector}.s{''.join(_DIGITS[place] for place in places)}"


class _Portable:
    def __init__(self, program: Program, target: Target, index: DType) -> None:
        self.helpers = dict(program.helpers)
        self._program, self._target, self._instruction = program, target, program.instruction
        self._index = f"u{c_type(index)}"
        self._lines: list[str] = []
        self._tables: list[str] = []
        self._named: ChainMap[str, Scalar] = ChainMap()

    def text(self) -> str:
        program = self._program
        self._block(program.body)
        # Not of vectors: Mesa 22.3 takes a constant index into a tile for a vector's component.
        words = -(-program.local_bytes // 4)
        heading = [*self._tables, f"local uint pool[{words}] __attribute__((aligned(128)));"]
        for name, (dtype, start) in program.tiles.items():
            scalar = c_type(dtype)
            heading.append(f"local {scalar} *{name} = (local {scalar} *)(pool + {start // 4});")
        heading += [
            f"const uint {ITEM} = (uint)get_local_id(0) % {program.items};",
            f"const {self._index} {GROUP} = get_group_id(0);",
        ]
        return "\n".join(heading + self._lines)

    def _block(self, body: list[ir.Statement], opening: str = "") -> None:
        self._named = self._named.new_child()
        self._lines += [f"{opening} {{"] * bool(opening)
        for statement in body:
            self._emit(statement)
        self._lines += ["}"] * bool(opening)
        self._named = self._named.parents

    def _emit(self, statement: ir.Statement) -> None:
        """Working out a statement's lines first declares the names that they need."""
        self._lines.extend(self._lines_of(statement))

    def _lines_of(self, statement: ir.Statement) -> list[str]:
        match statement:
            case ir.Let(name, value):
                return [f"const {self._index} {name} = {value};"]
            case ir.Table(name, values):
                self._tables.append(f"constant int {name}[] = {{{', '.join(map(str, values))}}};")
            case ir.Declare(x):
                return [f"{vector_type(x.dtype, x.layout.width)} {x.name}[{x.layout.length}];"]
            case ir.Zero(x):
                return [f"{x.name}[{number}] = 0;" for number in range(x.layout.length)]
            case ir.Loop(counter, start, stop, step, unroll, body):
                # A CPU that stands in for a GPU builds a loop much sooner than its unrolled text.
                self._lines.append(f"#pragma unroll {unroll if self._unrolls() else 1}")
                steps = f"{counter} = {start}; {counter} < {stop}; {counter} += {step}"
                self._block(body, f"for ({self._index} {steps})")
            case ir.When(condition, body):
                self._block(body, f"if ({condition})")
            case ir.Barrier():
                return ["barrier(CLK_LOCAL_MEM_FENCE);"]
            case ir.Text(text):
                return [text]
            case ir.Load():
                return list(self._load(statement))
            case ir.Write():
                return list(self._write(statement))
            case ir.Read():
                return list(self._read(statement))
            case ir.MultiplyAdd():
                return list(self._multiply_add(statement))
            case _:
                return list(self._copying(statement))
        return []

    def _unrolls(self) -> bool:
        return not self._target.driver

    def _let(self, name: str, value: Value, type: str = "") -> Value:
        if isinstance(value, int) or value.text.isidentifier():
            return value
        if value.text not in self._named:
            named = self._named[value.text] = Scalar(self._program.fresh(name))
            self._lines.append(f"const {type or self._index} {named} = {value};")
        return self._named[value.text]

    def _own(self, bits: Bits, item: Value = ITEM) -> Point:
        down, across = point(bits, item)
        return self._let("down", down, "uint"), self._let("across", across, "uint")

    def _address(self, tile: LocalTile, *points: Point) -> str:
        """A pointer to the element at the sum of points that share no bit."""
        swizzles, offsets = zip(*map(tile.terms, points), strict=True)
        swizzle = reduce(xor, (self._let("swizzle", x, "uint") for x in swizzles))
        varying = sum(x for x in (tile.start, *offsets) if isinstance(x, Scalar))
        constant = sum(x for x in (tile.start, *offsets) if isinstance(x, int))
        return str(Scalar(tile.name) + self._let("spot", varying, "uint") + swizzle + constant)

    def _located(self, source: ir.Matrix, origin: Point, layout: Layout) -> list[Point]:
        """The offset of each of the item's runs, and whether it exists."""
        own, found = self._own(layout.items), []
        for number in range(layout.length):
            sums = zip(origin, own, point(layout.array, number), strict=True)
            line, k = (self._let(name, sum(x)) for name, x in zip(("line", "k"), sums, strict=True))
            found.append(source.locate(self._let, line, k))
        return found

    def _load(self, load: ir.Load) -> Iterator[str]:
        into, source = load.into, load.source
        type = vector_type(into.dtype, into.layout.width)
        for number, (at, exists) in enumerate(self._located(source, load.origin, into.layout)):
            run = Scalar(f"*(global const {type} *)({Scalar(source.buffer) + at})")
            yield f"{into.name}[{number}] = {choose(exists, run, Scalar(f'({type})0'))};"

    def _runs(self, tile: LocalTile, layout: Layout) -> list[list[int]]:
        """A fragment's places, in lists whose elements are adjacent in the tile."""
        weights = []
        for bit in along(tile.minor, 1, tile.run):
            if bit not in layout.fragment:
                break
            weights.append(1 << layout.fragment.index(bit))
        run = reduce(lambda places, x: places + [place + x for place in places], weights, [0])
        firsts = (x for x in range(layout.width) if not x & sum(weights))
        return [[first + place for place in run] for first in firsts]

    def _run_address(
        self, tile: LocalTile, layout: Layout, number: int, run: list[int], *origin: Point
    ) -> str:
        within = point(layout.fragment + layout.array, number * layout.width + run[0])
        address = self._address(tile, self._own(layout.items), within, *origin)
        return f"*(local {vector_type(tile.dtype, len(run))} *)({address})"

    def _write(self, write: ir.Write) -> Iterator[str]:
        tile, source = write.into, write.source
        layout, width = source.layout, source.layout.width
        for number in range(layout.length):
            fragment = f"{source.name}[{number}]"
            for run in self._runs(tile, layout):
                value = fragment
                if source.dtype.is_half and (len(run) < width or not tile.dtype.is_half):
                    value = f"as_{c_type(source.dtype, width)}({fragment})"
                value = self._converted(components(value, run, width), source.dtype, tile, len(run))
                yield f"{self._run_address(tile, layout, number, run)} = {value};"

    def _converted(self, value: str, source: DType, tile: LocalTile, width: int) -> str:
        n, half = str(width) if width > 1 else "", source if source.is_half else tile.dtype
        if source.is_half != tile.dtype.is_half:
            if half is dtypes.float16:
                self.helpers[render("float16_bits.cl", n=n)] = None
            if source.is_half:
                return f"float_of_{'half' if half is dtypes.float16 else 'bfloat'}{n}({value})"
            is_float16 = half is dtypes.float16
            if width == 2 and self._instruction.vendor == self._target.vendor == "nvidia":
                name = f"round_to_{(kind := 'f16' if is_float16 else 'bf16')}"
                self.helpers[render("rounding_nvidia.cl", name=name, half=kind)] = None
                return f"{name}({value})"
            value = (
                f"half_bits{n}({value})"
                if is_float16
                else f"bfloat_bits{n}(round_bfloat{n}({value}))"
            )
        return f"as_{vector_type(half, width)}({value})" if half.is_half and width > 1 else value

    def _read(self, read: ir.Read) -> Iterator[str]:
        into, tile, layout = read.into, read.source, read.into.layout
        runs = self._runs(tile, layout)
        if tile.dtype.is_half and runs[0] != list(range(len(runs[0]))):
            runs = [[place] for place in range(layout.width)]
        for number in range(layout.length):
            fragment = f"{into.name}[{number}]"
            loads = [self._run_address(tile, layout, number, run, read.origin) for run in runs]
            if not tile.dtype.is_half:
                for run, load in zip(runs, loads, strict=True):
                    yield f"{components(fragment, run, layout.width)} = {load};"
                continue
            words = vector_type(tile.dtype, layout.width)
            joined = words if len(runs[0]) > 1 else c_type(tile.dtype, layout.width)
            yield f"{fragment} = as_{words}(({joined})({', '.join(loads)}));"

    def _multiply_add(self, step: ir.MultiplyAdd) -> Iterator[str]:
        across = step.b.layout.length
        for i in range(step.a.layout.length):
            for j in range(across):
                a, b = f"{step.a.name}[{i}]", f"{step.b.name}[{j}]"
                c = f"{step.c.name}[{i * across + j}]"
                if self._instruction.template:
                    yield f"{c} = {self._call(self._instruction.template, step.a.dtype, a, b, c)};"
                else:
                    yield from self._outer_products(step.c, a, b, c)

    def _outer_products(self, sums: Fragments, a: str, b: str, c: str) -> Iterator[str]:
        operand, width = self._instruction.a, sums.layout.width
        for k in range(self._instruction.depth):
            places = {point(operand.fragment, place): place for place in range(operand.width)}
            x, y = (
                components(
                    name,
                    [places[coordinate(sums.layout.fragment, n, axis), k] for n in range(width)],
                    operand.width,
                )
                for name, axis in ((a, ROW), (b, COLUMN))
            )
            yield f"{c} = fma({x}, {y}, {c});" if sums.dtype.is_floating else f"{c} += {x} * {y};"

    def _call(self, template: str, dtype: DType, a: str, b: str, *others: str) -> str:
        instruction, half = self._instruction, "f16" if dtype is dtypes.float16 else "bf16"
        if instruction.is_transposed:
            instruction, a, b = instruction.transposed(), b, a
        name = f"{instruction.name}_{half}"

        def place(layout: Layout, axis: int) -> Value:
            lane = coordinate(layout.items, Scalar("lane"), axis)
            return lane + coordinate(layout.fragment, Scalar("i"), axis)

        helper = render(
            template,
            name=name,
            instruction=instruction,
            half=half,
            a=vector_type(dtype, instruction.a.width),
            b=vector_type(dtype, instruction.b.width),
            c=c_type(dtypes.float32, instruction.c.width),
            place=place,
        )
        self.helpers[helper] = None
        return f"{name}({', '.join((a, b, *others))})"

    def _copying(self, statement: ir.Copy | ir.Commit | ir.Await) -> Iterator[str]:
        """Here a copy ends at once."""
        if isinstance(statement, ir.Copy):
            runs = Fragments(self._program.fresh("runs"), statement.source.dtype, statement.layout)
            load = ir.Load(runs, statement.source, statement.origin)
            for step in (ir.Declare(runs), load, ir.Write(statement.into, runs)):
                self._emit(step)
        return iter(())


class _Staged(_Portable):
    def _copying(self, statement: ir.Copy | ir.Commit | ir.Await) -> Iterator[str]:
        if not isinstance(statement, ir.Copy):
            is_wait = isinstance(statement, ir.Await)
            what = f"wait_group {statement.pending}" if is_wait else "commit_group"  # type: ignore[union-attr]
            yield f'__asm__ volatile("cp.async.{what};" : : : "memory");'
            return
        self.helpers[render("staging_nvidia.cl")] = None
        source, layout = statement.source, statement.layout
        for number, (at, exists) in enumerate(self._located(source, statement.origin, layout)):
            points = self._own(layout.items), point(layout.array, number)
            into = self._address(statement.into, *points)
            # Even an address that is not read must be valid.
            start = Scalar(source.buffer) + choose(
                exists := self._let("exists", exists, "bool"), at, 0
            )
            yield f"start_copy({into}, {start}, {exists});"

    def _read(self, read: ir.Read) -> Iterator[str]:
        """Each word of a fragment is a lane's share of an 8 x 8 matrix."""
        into, tile, layout = read.into, read.source, read.into.layout
        if not (self._instruction.staged and tile.dtype.is_half):
            yield from super()._read(read)
            return
        words = layout.fragment[1:] + layout.array
        rows = along(1 - tile.minor, 1, 8) + words[:2] + layout.items[5:]
        for number in range(1 << len(words) - 2):
            loaded = self._four_matrices(tile, rows, point(words[2:], number), read.origin)
            if layout.width == 8:
                yield f"{into.name}[{number}] = {loaded};"
            else:
                yield f"const uint4 {(pair := self._program.fresh('pair'))} = {loaded};"
                for half, side in enumerate(("lo", "hi")):
                    yield f"{into.name}[{2 * number + half}] = {pair}.{side};"

    def _four_matrices(self, tile: LocalTile, rows: tuple[Bit, ...], *points: Point) -> str:
        self.helpers[render("staging_nvidia.cl")] = None
        function = "load_transposed_matrices" if tile.minor == LINE else "load_matrices"
        return f"{function}({self._address(tile, self._own(rows), *points)})"


class _StandIn(_Staged):
    """Its loops are not unrolled, since a CPU's compiler is slow over each barrier."""

    def text(self) -> str:
        nbytes = exchange_bytes(self._instruction, self._target, self._program.items)
        return f"local ushort exchange[{nbytes // 2}] ALIGNED;\n{super().text()}"

    def _unrolls(self) -> bool:
        return False

    def _copying(self, statement: ir.Copy | ir.Commit | ir.Await) -> Iterator[str]:
        return _Portable._copying(self, statement)

    def _four_matrices(self, tile: LocalTile, rows: tuple[Bit, ...], *points: Point) -> str:
        """Lanes 8j to 8j + 7 name the rows of matrix j. Of that, or of its transpose, a lane gets
        two neighbours in row `lane / 4`."""
        halves = []
        for matrix in range(4):
            for half in range(2):
                row, column = ITEM % 32 // 4, ITEM % 4 * 2 + half
                row, column = (row, column) if tile.minor == INNER else (column, row)
                namer = self._let("namer", ITEM // 32 * 32 + 8 * matrix + row, "uint")
                halves.append(f"({self._address(tile, self._own(rows, namer), *points)})[{column}]")
        return f"as_uint4((ushort8)({', '.join(halves)}))"

    def _multiply_add(self, step: ir.MultiplyAdd) -> Iterator[str]:
        across = step.b.layout.length
        a, b, c = (
            f"{step.a.name}[n / {across}]",
            f"{step.b.name}[n % {across}]",
            f"{step.c.name}[n]",
        )
        yield "#pragma unroll 1"
        yield f"for (uint n = 0; n < {step.c.layout.length}; n++) {{"
        yield f"{c} = {self._call('matrix_stand_in.cl', step.a.dtype, a, b, c, 'exchange')};"
        yield "}"
