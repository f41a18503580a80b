"""What a GPU's work-item does to its share of a block of attention's scores, one by one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from dataflow import dtypes
from dataflow.dtypes import DType
from dataflow.ir.attention import UNIFORM_BITS, Change, Dropout, Operands, Step
from dataflow.ir.strides import Strides
from dataflow.primitives import elementwise
from dataflow.support.symbolic.arithmetic import surely_equal
from workers.codegen import arithmetic
from workers.codegen.attention.operands import final_steps
from workers.codegen.contraction.packing import widened
from workers.codegen.gpu import ir
from workers.codegen.gpu.ir import ITEM, Fragments, Program
from workers.codegen.gpu.layouts import COLUMN, ROW, Layout, LocalTile, point
from workers.codegen.gpu.matrices import sized
from workers.codegen.gpu.render import components
from workers.codegen.gpu.scalars import Scalar, Value, all_of, below, least, parts
from workers.codegen.source import render


@dataclass(frozen=True)
class View:
    """An operand or a result."""

    buffer: str
    dtype: DType
    strides: Strides
    sizes_vary: bool

    def varies(self, axis: int) -> bool:
        return any(not surely_equal(run.stride, 0) for run in self.strides.axes[axis])

    def offset(self, *indices: Value) -> Value:
        total = self._sized(self.strides.offset, "start")
        for axis, (index, runs) in enumerate(zip(indices, self.strides.axes, strict=False)):
            for number, run in reversed(list(enumerate(runs))):
                length = self._sized(run.length, f"length {axis} {number}")
                stride = self._sized(run.stride, f"stride {axis} {number}")
                total += (index % length if number else index) * stride
                index //= length
        return total

    def at(self, *indices: Value) -> str:
        """C for an element, which is a float if it is of half precision."""
        return widened(self.dtype, str(Scalar(self.buffer) + self.offset(*indices)), 1)

    def _sized(self, value: int, meaning: str) -> Value:
        may_vary = self.sizes_vary and not surely_equal(value, 0)
        return sized(value, f"{self.buffer} {meaning}", may_vary)


class Side(NamedTuple):
    """A block of a work-group's own rows, or of the others."""

    first: Value
    size: int
    length: Value  # of all of them

    @property
    def is_full(self) -> bool:
        return isinstance(self.length, int) and self.length % self.size == 0

    def kept(self, number: Value) -> Value:
        """One past the end repeats the last."""
        return self.first + number if self.is_full else least(self.first + number, self.length - 1)


class Element(NamedTuple):
    number: int
    place: str  # the C that follows an array's name
    row: int  # from the work-item's first
    column: int


def elements(layout: Layout) -> Iterator[Element]:
    for number in range(layout.length * layout.width):
        row, column = point(layout.fragment + layout.array, number)
        assert isinstance(row, int) and isinstance(column, int)
        place = components(f"[{number // layout.width}]", [number % layout.width], layout.width)
        yield Element(number, place, row, column)


@dataclass(frozen=True)
class Head:
    """The pairs of one head, as a work-group sees them."""

    program: Program
    given: Operands[View]
    example: Value
    head: Value
    own: Side
    by_sources: bool

    def indices(self, own: Value, other: Value) -> tuple[Value, ...]:
        return self.example, self.head, *((other, own) if self.by_sources else (own, other))

    def hides(self, step: Step, operands: tuple[View, ...], own: Value, other: Value) -> str:
        values = [x.at(*self.indices(own, other)) for x in operands]
        if step.change is Change.ORDER:
            return f"{values[0]} {'>' if step.keeps else '<='} {values[1]}"
        return f"{values[0]} {'==' if step.keeps else '!='} 0"

    def survey(self, bounds: LocalTile, others: Side, may_skip: bool) -> tuple[Value, Value]:
        """The span of the other blocks that have any weight.

        After that span it leaves in `bounds`, for each step, that of the blocks where it hides any.
        """
        program, steps = self.program, self.given.steps
        finals = final_steps([step for step, _ in steps])
        skips = range(len(steps) - finals * may_skip, len(steps))
        orders = [n for n, (step, _) in enumerate(steps) if step.change is Change.ORDER]
        masks = [n for n in skips if steps[n][0].change is Change.MASK]
        if not orders and not masks:
            return 0, parts(others.length, others.size)
        spans = [0, *(n + 1 for n in orders)]
        program.add(ir.Barrier())
        with program.when(below(ITEM, 1)):
            for n in spans:
                program.text(f"{bounds.name}[{2 * n}] = ~0u, {bounds.name}[{2 * n + 1}] = 0;")
        program.add(ir.Barrier())
        program.text(*(f"uint earliest{n} = ~0u, latest{n} = 0;" for n in spans))
        for n in orders:
            self._extremes(n)
        with program.loop("other", ITEM, others.length, program.items) as other:
            tests = {n: self._order_tests(n, other) for n in orders}
            seen = [tests[n][0] for n in orders if n in skips]
            seen += [self._lets_any_through(n, other) for n in masks]
            block = f"(uint)({other // others.size})"
            tested = all_of(*seen), *(tests[n][1] for n in orders)
            for n, test in zip(spans, tested, strict=True):
                widening = f"earliest{n} = min(earliest{n}, {block}), latest{n} = {block} + 1"
                program.text(f"if ({test}) {widening};")
        for n in spans:
            program.text(
                f"atomic_min({bounds.name} + {2 * n}, earliest{n});",
                f"atomic_max({bounds.name} + {2 * n + 1}, latest{n});",
            )
        program.add(ir.Barrier())
        first, end = (program.unsigned("seen", f"{bounds.name}[{n}]") for n in range(2))
        return first, end

    def _extremes(self, n: int) -> None:
        """Of an order's operand, over its own rows."""
        operand = self.given.steps[n][1][not self.by_sources]
        self.program.text(f"long least{n} = LONG_MAX, most{n} = LONG_MIN;")
        with self.program.loop("own", 0, self.own.size) as row:
            x = operand.at(*self.indices(self.own.kept(row), 0))
            self.program.text(f"least{n} = min(least{n}, {x}), most{n} = max(most{n}, {x});")

    def _order_tests(self, n: int, other: Value) -> tuple[Scalar, Scalar]:
        """Whether the order shows this row to any of its own, and whether it hides it from any."""
        step, operands = self.given.steps[n]
        x = operands[self.by_sources].at(*self.indices(0, other))
        if self.by_sources:
            holds, fails = Scalar(f"(least{n} <= {x})"), Scalar(f"(most{n} > {x})")
        else:
            holds, fails = Scalar(f"({x} <= most{n})"), Scalar(f"({x} > least{n})")
        return (holds, fails) if step.keeps else (fails, holds)

    def _lets_any_through(self, n: int, other: Value) -> Scalar:
        step, operands = self.given.steps[n]
        rows = self.own.size if operands[0].varies(3 if self.by_sources else 2) else 1
        self.program.text(f"bool shows{n} = false;")
        with self.program.loop("own", 0, rows) as row:
            hides = self.hides(step, operands, self.own.kept(row), other)
            self.program.text(f"shows{n} |= !({hides});")
        return Scalar(f"shows{n}")


class Scores:
    """A work-item's, in one block."""

    def __init__(self, head: Head, other: Side, layout: Layout) -> None:
        self._head, self._other, self._layout = head, other, layout
        self._program = program = head.program
        self.values = program.zeros("scores", dtypes.float32, layout)
        self.elements = list(elements(layout))
        down, across = point(layout.items, ITEM)
        self._down, self._across = program.let("down", down), program.let("across", across)
        self._slopes: Fragments | None = None
        self._slope = "1.0f"
        self._kept: dict[int, str] = {}

    def __getitem__(self, x: Element) -> str:
        return self.values.name + x.place

    def indices(self, x: Element) -> tuple[Value, ...]:
        return self._head.indices(*self._pair(x.row, x.column))

    def _pair(self, row: Value, column: Value) -> tuple[Value, Value]:
        return self._head.own.kept(self._down + row), self._other.kept(self._across + column)

    def exists(self, x: Element) -> Value:
        own, other = self._head.own, self._other
        return all_of(
            below(own.first + self._down + x.row, own.length),
            below(other.first + self._across + x.column, other.length),
        )

    def slope(self, x: Element) -> str:
        """Its derivative by the product."""
        return f"{self._slope} * {self._slopes.name}{x.place}" if self._slopes else self._slope

    def apply_steps(self, bounds: LocalTile, block: Value, keeps_slopes: bool) -> None:
        program, other = self._program, self._other
        if keeps_slopes:
            self._slopes = slopes = program.fragments("slopes", dtypes.float32, self._layout)
            program.text(*(f"{slopes.name}[{n}] = 1;" for n in range(self._layout.length)))
        for n, (step, operands) in enumerate(self._head.given.steps):
            if step.change is Change.SCALE:
                scale = program.number("scale", operands[0].at(*self._head.indices(0, 0)))
                program.text(*(f"{self[x]} *= {scale};" for x in self.elements))
                self._slope += f" * {scale}"
            elif step.change is Change.ORDER:
                first, end = (Scalar(f"{bounds.name}[{2 * n + at}]") for at in (2, 3))
                with program.when(all_of(below(first, block + 1), below(block, end))):
                    program.text(*(self._changed(x, step, operands) for x in self.elements))
            else:
                program.text(*(self._changed(x, step, operands) for x in self.elements))
        if not other.is_full:
            left = program.let("left", other.length - other.first)
            with program.when(below(left, other.size)):
                for x in self.elements:
                    program.text(f"if ({self._across + x.column} >= {left}) {self[x]} = -INFINITY;")

    def _changed(self, x: Element, step: Step, operands: tuple[View, ...]) -> str:
        score, slope = self[x], self._slopes and self._slopes.name + x.place
        if step.change is Change.BIAS:
            return f"{score} += {operands[0].at(*self.indices(x))};"
        if step.change is Change.TANH:
            helpers = self._program.helpers
            tanh = arithmetic.apply(elementwise.tanh, (score,), dtypes.float32, 1, helpers)
            return f"{score} = {tanh}" + (
                f", {slope} *= 1.0f - {score} * {score};" if slope else ";"
            )
        hides = self._head.hides(step, operands, *self._pair(x.row, x.column))
        fill = arithmetic.literal(step.fill, dtypes.float32)
        return f"if ({hides}) {score} = {fill}" + (f", {slope} = 0;" if slope else ";")

    def draw(self, dropout: Dropout[View]) -> None:
        """A bit for each weight that is kept. Neighbouring sources share a call of Philox."""
        program, layout = self._program, self._layout
        program.helpers[render("philox_words.cl", n="")] = None
        sources = ROW if self._head.by_sources else COLUMN
        bits = sorted(layout.fragment + layout.array, key=lambda x: (x.axis != sources, x.step))
        word = "uint" if len(self.elements) <= 32 else "ulong"
        program.text(f"{word} drawn = 0;", "ulong counter = ~0UL;", "uint words[4] = {0};")
        with program.loop("n", 0, len(self.elements)) as n:
            at = self._head.indices(*self._pair(*point(bits, n)))
            seed = f"{dropout.runs.at()}, {dropout.key.at()}"
            limit = f"{dropout.share.at()} * {1 << UNIFORM_BITS}.0f"
            program.text(
                f"const ulong place = {dropout.starts.at(*at)} + ({at[3]});",
                f"if (place >> 2 != counter) philox_words(counter = place >> 2, {seed}, words);",
                "const uint even = place & 2 ? words[2] : words[0];",
                "const uint word = place & 1 ? (place & 2 ? words[3] : words[1]) : even;",
                f"drawn |= ({word})((float)(word >> {32 - UNIFORM_BITS}) < {limit}) << {n};",
            )
        gain = program.number("gain", dropout.gain.at())
        order = {point(bits, number): number for number in range(len(self.elements))}
        for x in self.elements:
            self._kept[x.number] = f" * (drawn >> {order[x.row, x.column]} & 1 ? {gain} : 0.0f)"

    def dropped(self, value: str, x: Element) -> str:
        return value + self._kept.get(x.number, "")
