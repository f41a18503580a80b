"""Attention on a GPU, on the tile IR.

A work-group owns a block of targets and takes it through the blocks of sources. Scores stay in
registers, and weights pass through local memory to become the next product's operand. For the
gradients of keys and values the targets and the sources change places, so nothing is atomic.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, reduce
from itertools import count

from dataflow import dtypes
from dataflow.errors import UnimplementedError
from dataflow.ir.attention import AttentionOp, FlashAttentionGrad
from dataflow.ir.strides import Strides
from dataflow.support import switches
from dataflow.support.symbolic.size import varies
from workers.codegen import arithmetic
from workers.codegen.attention import blocks
from workers.codegen.attention.blocks import Blocks, Work
from workers.codegen.attention.operands import has_slopes, template_names
from workers.codegen.attention.scores import Head, Scores, Side, View, elements
from workers.codegen.contraction.packing import Packing
from workers.codegen.gpu import ir
from workers.codegen.gpu.instructions import matrix_instructions, outer_product
from workers.codegen.gpu.ir import GROUP, ITEM, Fragments, Namer, Program
from workers.codegen.gpu.layouts import (
    COLUMN,
    COPY,
    INNER,
    LINE,
    ROW,
    Bit,
    Layout,
    LocalTile,
    Point,
    along,
    point,
)
from workers.codegen.gpu.matrices import sized
from workers.codegen.gpu.render import components, rendered
from workers.codegen.gpu.scalars import Value, all_of, below, equal, least, parts
from workers.codegen.gpu.streams import Source, accumulate, resident, widest_run
from workers.codegen.gpu.tiling import each_run
from workers.codegen.jobs import Jobs
from workers.codegen.launch import ceil_div
from workers.codegen.source import Stage, index_type, render

# What the blocks are suited to, where a length is symbolic.
_USUAL_LENGTH = 1024
# The name of the check that a device must pass before it runs these with no matrix instruction.
PLAIN = "attention"


def generate(jobs: Jobs) -> tuple[Stage, ...]:
    op, wanted = jobs.step.primitive, set(jobs.outputs)
    if not isinstance(op, FlashAttentionGrad):
        return (_Launch(jobs, False, wanted).stage(),)
    passes = (False, wanted & {0, 3}), (True, wanted & {1, 2})
    launches = [_Launch(jobs, *x) for x in passes if x[1]]
    stages = tuple(x.stage() for x in launches)
    if launches[0].finds_means:
        return stages
    sizes, names = op.sizes(*jobs.operand_types), template_names(jobs, Packing(), 1, {})
    rows = math.prod(sizes.scores[:3])
    means = jobs.stage("attention_means", names, rows, 0, heads=sizes.heads, targets=sizes.targets)
    return means, *stages


def _run(view: View) -> int:
    """In which its rows can be loaded."""
    strides = (run.stride for axis in view.strides.axes[:3] for run in axis)
    return widest_run(view.dtype, _depth(view), view.strides.offset, *strides)


def _depth(view: View) -> int:
    return view.strides.shape[3]


class _Launch:
    def __init__(self, jobs: Jobs, by_sources: bool, wanted: set[int]) -> None:
        op, types = jobs.step.primitive, jobs.operand_types
        assert isinstance(op, AttentionOp)
        self._jobs, self._op, self._by_sources = jobs, op, by_sources
        self._sizes = sizes = op.sizes(*types)
        view = partial(View, sizes_vary=jobs.target.sizes_vary)
        operands = enumerate(zip(types, op.strides(*types), strict=True))
        self._given = given = op.named([view(f"in{n}", x.dtype, y) for n, (x, y) in operands])
        made = op.result_types(*types)
        self._results = {
            n: view(jobs.outputs[n], made[n].dtype, Strides.dense(made[n].shape)) for n in wanted
        }
        # Each has an operand with its own rows and one with the others'.
        pairs = [(given.query, given.key)]
        # For each result, the operand whose rows it sums.
        summed = {0: given.value}
        if given.saved:
            pairs += [(given.saved[0], given.value)] * (wanted != {2})
            summed = {0: given.key, 1: given.query, 2: given.saved[0]}
        self._pairs = [(y, x) if by_sources else (x, y) for x, y in pairs]
        # For each sum, the results that take it.
        self._takers = {n: [n] for n in summed} if given.saved else {0: [0, 3]}
        self._summed = {n: x for n, x in summed.items() if wanted.intersection(self._takers[n])}
        self._lengths = (sizes.targets, sizes.sources)[:: -1 if by_sources else 1]
        self._keeps_slopes = len(pairs) == 2 and has_slopes(op.steps)
        self._work, self._blocks = self._choose()
        self._program = Program(self._work.instruction, self._blocks.items)
        # Where one work-group alone has each target, it needs no earlier launch for their means.
        is_alone = not by_sources and self._blocks.slices(self._work) == 1
        self.finds_means = bool(given.saved) and is_alone and switches.enabled("horizontal_fusion")

    def _choose(self) -> tuple[Work, Blocks]:
        target, types = self._jobs.target, self._jobs.operand_types
        kinds = [types[n].dtype for n in self._op.multiplicands]
        loaded = *(x for pair in self._pairs for x in pair), *self._summed.values()
        owns, others = (_USUAL_LENGTH if varies(x) else x for x in self._lengths)
        for instruction in (*matrix_instructions(target, *kinds), outer_product()):
            work = Work(
                blocks.with_rows_in_lanes(instruction),
                kinds[0] if instruction.name else dtypes.float32,
                owns,
                others,
                depths=tuple(_depth(x) for x, _ in self._pairs),
                widths=tuple(map(_depth, self._summed.values())),
                run=min(map(_run, loaded)),
                arrays=len(self._pairs) + self._keeps_slopes,
                bounds=2 * len(self._op.steps) + 2,
            )
            if found := blocks.chosen(replace(target, rates=(), sizes_vary=False), work):
                return work, found
        raise UnimplementedError(
            f"Attention needs more local memory than the device's {target.local_memory} bytes. "
            "Set DATAFLOW_DISABLE=attention."
        )

    def stage(self) -> Stage:
        jobs, sizes, shape = self._jobs, self._sizes, self._blocks
        self._write()
        index = dtypes.as_dtype(index_type(jobs.kernel, jobs.target))
        text = rendered(self._program, jobs.target, index)
        heads = sizes.batch * (sizes.groups if self._by_sources else sizes.heads)
        groups = heads * ceil_div(self._lengths[0], shape.own) * shape.slices(self._work)
        label = "attention_by_sources" if self._by_sources else "attention_by_targets"
        text = replace(text, features=text.features or (PLAIN,))
        sized_as = (groups * shape.items,), (shape.items,)
        return text.into(Stage(label, text.body, *sized_as, inputs=jobs.inputs))

    def _size(self, name: str) -> Value:
        return sized(getattr(self._sizes, name), name, self._jobs.target.sizes_vary)

    def _write(self) -> None:
        program, shape, let = self._program, self._blocks, self._program.let
        names = ("sources", "targets") if self._by_sources else ("targets", "sources")
        owns, self._others = map(self._size, names)
        heads = self._size("groups" if self._by_sources else "heads")
        slices, count = shape.slices(self._work), let("blocks", parts(owns, shape.own))
        self._slice, block = let("slice", GROUP % slices), GROUP // slices % count
        # Under a causal order the last targets take longest, so they start first.
        block = block if self._by_sources else count - 1 - block
        self._own = Side(let("first_own", block * shape.own), shape.own, owns)
        self._head = let("own_head", GROUP // slices // count % heads)
        self._example = let("example", GROUP // slices // count // heads)
        is_nvidia = self._work.instruction.vendor == self._jobs.target.vendor == "nvidia"
        if not self._work.instruction.name:
            program.helpers[render("own_math.cl", name="exp", n="")] = None
        self._exp = "quick_exp" if self._work.instruction.name else "exact_exp"
        program.helpers[render("attention_exp.cl", name=self._exp, is_nvidia=is_nvidia)] = None
        if self.finds_means:
            self._find_means()
        self._sums = {
            n: program.zeros("sums", dtypes.float32, shape.by_row.c) for n in self._summed
        }
        with program.borrowing():
            self._weights = program.allocate(shape.weights(self._work))
            self._bounds = program.allocate(blocks.bounds_tile(self._work))
            self._mine = [self._own_operand(x) for x, _ in self._pairs]
            (self._gradient if self._given.saved else self._forward)()
        for n, sums in self._sums.items():
            self._store([self._results[x] for x in self._takers[n] if x in self._results], sums)

    def _find_means(self) -> None:
        program, own = self._program, self._own
        end = program.let("end_own", least(own.first + own.size, own.length))
        with program.loop("target", own.first + ITEM, end, program.items) as target:
            where = [str(x) for x in (self._example, target, self._head)]
            place = self._means().offset(self._example, self._head, target)
            names = template_names(self._jobs, Packing(), 1, {})
            program.text(render("attention_mean.cl", where=where, place=place, **names))
        program.text("barrier(CLK_GLOBAL_MEM_FENCE);")

    def _means(self) -> View:
        largest = self._given.saved[2]
        dense = Strides.dense(largest.strides.shape)
        return View("(global const float *)scratch", dtypes.float32, dense, largest.sizes_vary)

    def _rows(self, view: View, head: Value, block: Side) -> Source:
        def locate(let: Namer, row: Value, k: Value) -> Point:
            return let("at", view.offset(self._example, row, head)) + k, 1

        matrix = ir.Matrix(view.buffer, view.dtype, locate)
        return Source(matrix, INNER, _run(view), block.first, block.length)

    def _columns(self, view: View, head: Value, block: Side) -> Source:
        def locate(let: Namer, column: Value, k: Value) -> Point:
            row = block.first + k
            exists = 1 if block.is_full else below(row, block.length)
            return let("at", view.offset(self._example, row, head)) + column, exists

        width = self._blocks.width
        # A result that is narrower than the other repeats a slice, and does not store it.
        first = self._slice % ceil_div(_depth(view), width) * width
        return Source(
            ir.Matrix(view.buffer, view.dtype, locate), LINE, _run(view), first, _depth(view)
        )

    def _own_operand(self, view: View) -> Source | LocalTile:
        source, work = self._rows(view, self._head, self._own), self._work
        if not self._blocks.is_resident:
            return source
        depths = blocks.padded(work, _depth(view)), _depth(view)
        return resident(self._program, work.held, source, self._blocks.by_pair.a, *depths)

    @contextmanager
    def _each_block(self) -> Iterator[tuple[Scores, Callable[[], None]]]:
        """Within it, the products of the query and the key, and what applies the steps to them.

        Sources meet the targets of every head in their group.
        """
        program, size, own = self._program, self._blocks.other, self._head
        sharers = program.let("sharers", self._size("heads") // self._size("groups"))
        with program.loop("sharer", 0, sharers if self._by_sources else 1) as sharer:
            theirs = own * sharers + sharer if self._by_sources else own // sharers
            self._their_head = theirs = program.let("their_head", theirs)
            which = self._example, theirs if self._by_sources else own
            head = Head(program, self._given, *which, self._own, self._by_sources)
            # Every one of the scores' gradients is stored, hidden or not.
            stores_all = self._given.saved and 3 in self._results
            span = head.survey(self._bounds, Side(0, size, self._others), not stores_all)
            with program.loop("block", *span) as block:
                self._other = Side(program.let("first_other", block * size), size, self._others)
                scores = Scores(head, self._other, self._blocks.by_pair.c)
                program.add(ir.Barrier())
                self._by_pair(0, scores.values)
                yield scores, partial(scores.apply_steps, self._bounds, block, self._keeps_slopes)

    def _by_pair(
        self, number: int, into: Fragments, meanwhile: Callable[[], object] = lambda: None
    ) -> None:
        theirs = self._pairs[number][1]
        operands = self._mine[number], self._rows(theirs, self._their_head, self._other)
        ring, span = self._blocks.ring(self._work, _depth(theirs)), (0, _depth(theirs))
        accumulate(self._program, self._blocks.by_pair, ring, into, operands, span, None, meanwhile)

    def _add_weighted(self, weights: Mapping[int, Fragments], weigh: Callable[[], object]) -> None:
        """`weigh` finishes the weights of each result, while the first one's operand is fetched."""
        program, shape = self._program, self._blocks
        pending = [weigh]

        def write(values: Fragments) -> None:
            while pending:
                pending.pop()()
            program.add(ir.Write(self._weights, values))

        for n, view in self._summed.items():
            operands = self._weights, self._columns(view, self._their_head, self._other)
            ring, span = shape.ring(self._work, shape.other), (0, shape.other)
            program.add(ir.Barrier())
            writing = partial(write, weights[n])
            accumulate(program, shape.by_row, ring, self._sums[n], operands, span, None, writing)
        if pending:
            program.add(ir.Barrier())
            weigh()

    def _forward(self) -> None:
        program, shape = self._program, self._blocks
        rows = _Rows(program, shape.by_pair.c, program.allocate(shape.partials()))
        largest, totals = rows.declared("largest", "-FLT_MAX"), rows.declared("totals", "0")

        def rescale(row: int, factor: str) -> None:
            for sums in self._sums.values():
                mine = (x for x in elements(sums.layout) if x.row == row)
                program.text(*(f"{sums.name}{x.place} *= {factor};" for x in mine))

        def weigh() -> None:
            for row, most in rows.combined("fmax({}, {})").items():
                shrink = program.number("shrink", f"{self._exp}({largest[row]} - {most})")
                program.text(f"{largest[row]} = {most}, {totals[row]} *= {shrink};")
                rescale(row, shrink)
            if self._given.dropout:
                scores.draw(self._given.dropout)
            for x in scores.elements:
                weight = program.number("weight", f"{self._exp}({scores[x]} - {largest[x.row]})")
                kept = scores.dropped(weight, x)
                program.text(f"{totals[x.row]} += {weight}, {scores[x]} = {kept};")

        with self._each_block() as (scores, apply_steps):
            apply_steps()
            highest = dict(largest)
            for x in scores.elements:
                highest[x.row] = f"fmax({highest[x.row]}, {scores[x]})"
            rows.share(highest)
            self._add_weighted({0: scores.values}, weigh)
        program.add(ir.Barrier())
        rows.share(totals)
        program.add(ir.Barrier())
        down, across = point(shape.by_pair.c.items, ITEM)
        for row, total in rows.combined("({} + {})").items():
            divisor = f"({total} < 0.5f ? 0.5f : {total})" if self._op.is_safe else total
            rescale(row, inverse := program.number("inverse", f"1.0f / {divisor}"))
            target = program.let("target", self._own.first + down + row)
            is_first = all_of(equal(across, 0), equal(self._slice, 0))
            with program.when(all_of(is_first, below(target, self._own.length))):
                for n, value in ((1, largest[row]), (2, inverse)):
                    if result := self._results.get(n):
                        program.text(f"{result.at(self._example, self._head, target)} = {value};")

    def _gradient(self) -> None:
        program, given = self._program, self._given
        (largest, inverse), means = given.saved[2:], self._means()

        def weigh() -> None:
            apply_steps()
            for x in scores.elements:
                at = scores.indices(x)[:3]
                unscaled = f"{self._exp}({scores[x]} - {largest.at(*at)})"
                program.text(f"{scores[x]} = {unscaled} * {inverse.at(*at)};")
            if given.dropout:
                scores.draw(given.dropout)

        def differentiate() -> None:
            for x in scores.elements:
                if len(self._pairs) == 2:
                    at, own = scores.indices(x), changes.name + x.place
                    centred = f"{scores.dropped(own, x)} - {means.at(*at[:3])}"
                    change = program.number("change", f"{scores[x]} * ({centred})")
                    program.text(f"{own} = {change} * ({scores.slope(x)});")
                    if result := self._results.get(3):
                        is_due = all_of(scores.exists(x), equal(self._slice, 0))
                        program.text(f"if ({is_due}) {result.at(*at)} = {change};")
                if given.dropout:
                    program.text(f"{scores[x]} = {scores.dropped(scores[x], x)};")

        with self._each_block() as (scores, apply_steps):
            changes = program.zeros("changes", dtypes.float32, scores.values.layout)
            if len(self._pairs) == 2:
                program.add(ir.Barrier())
                self._by_pair(1, changes, weigh)
            else:
                weigh()
            self._add_weighted({0: changes, 1: changes, 2: scores.values}, differentiate)

    def _store(self, results: Sequence[View], sums: Fragments) -> None:
        program, depth = self._program, _depth(results[0])
        width = 1 if depth % 4 else 4
        with each_run(program, sums, width) as (down, across, value):
            row = program.let("row", self._own.first + down)
            column = program.let("column", self._slice * self._blocks.width + across)
            with program.when(all_of(below(row, self._own.length), below(column, depth))):
                for result in results:
                    at = result.offset(self._example, row, self._head) + column
                    rounding = f"round_bfloat{width if width > 1 else ''}" * result.dtype.is_half
                    stored = f"{rounding}({value})", result.buffer, f"({at})", result.dtype
                    program.text(arithmetic.store(*stored, width, is_aligned=True))


class _Rows:
    """A number for each of a work-item's rows, which the row's holders combine in local memory."""

    def __init__(self, program: Program, scores: Layout, tile: LocalTile) -> None:
        self._program, self._tile, steps = program, tile, (1 << n for n in count())
        bits = tuple(x for x in scores.fragment + scores.array if x.axis == ROW)
        holders = tuple(x if x.axis == ROW else Bit(COLUMN, next(steps)) for x in scores.items)
        copies = tuple(x if x.axis == ROW else Bit(COPY, x.step) for x in scores.items)
        self._own = Layout(holders, (), bits)
        self._all = Layout(copies, along(COLUMN, 1, tile.shape[1]), bits)
        self._rows = [x.row for x in elements(self._own)]

    def declared(self, name: str, value: str) -> dict[int, str]:
        made = self._program.fragments(name, dtypes.float32, self._own)
        found = {row: f"{made.name}[{n}]" for n, row in enumerate(self._rows)}
        self._program.text(*(f"{x} = {value};" for x in found.values()))
        return found

    def share(self, values: Mapping[int, str]) -> None:
        made = self._program.fragments("shared", dtypes.float32, self._own)
        self._program.text(*(f"{made.name}[{n}] = {values[x]};" for n, x in enumerate(self._rows)))
        self._program.add(ir.Write(self._tile, made))

    def combined(self, form: str) -> dict[int, str]:
        """Of what was shared before the last barrier."""
        program, width, found = self._program, self._all.width, {}
        program.add(
            ir.Read(read := program.fragments("parts", dtypes.float32, self._all), self._tile)
        )
        for n, row in enumerate(self._rows):
            terms = (components(f"{read.name}[{n}]", [place], width) for place in range(width))
            found[row] = program.number("combined", reduce(form.format, terms))
        return found
