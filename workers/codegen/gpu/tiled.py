"""The GPU schedule of products and convolutions: one tiled product, told where its operands lie."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from dataflow import dtypes
from dataflow.support.symbolic.arithmetic import deferred, divides, surely_equal
from dataflow.support.symbolic.size import estimate, varies
from workers.codegen.contraction.geometry import Convolution, FilterGradient, Product
from workers.codegen.contraction.writer import StageSpec, Writer, split_count
from workers.codegen.gpu import ir, matrices, tiles
from workers.codegen.gpu.ir import GROUP, Fragments, Program
from workers.codegen.gpu.layouts import Point
from workers.codegen.gpu.matrices import Layer, Problem
from workers.codegen.gpu.render import Rendered, rendered
from workers.codegen.gpu.scalars import Scalar, Value, all_of, below, least, parts
from workers.codegen.gpu.streams import Ring, Source, accumulate, widest_run
from workers.codegen.gpu.tiles import SPLIT_STEP, Extent, Method, Tile
from workers.codegen.gpu.tiling import each_run
from workers.codegen.launch import ceil_div
from workers.codegen.source import Stage, Target, c_type

# What a function that serves any sizes is suited to.
_USUAL = Extent(count=64, rows=192, inner=128, columns=192)
# Groups go down bands of this many tiles, so that those which run together share their operands.
_BAND = 8


def product(writer: Writer, product: Product) -> list[Stage]:
    return _stages(writer, matrices.of_product(writer.target, product))


def convolution(writer: Writer, convolution: Convolution) -> list[Stage]:
    return _stages(writer, matrices.of_convolution(convolution))


def filter_gradient(writer: Writer, gradient: FilterGradient) -> list[Stage]:
    return _stages(writer, matrices.of_filter_gradient(gradient))


def _stages(writer: Writer, problem: Problem) -> list[Stage]:
    target, extent, types = writer.target, problem.extent, writer.epilogue.operand_types
    method = tiles.method_for(target, writer.summed, *(x.dtype for x in types))
    facts = replace(target, rates=()), method, problem.batch, writer.most_splits(extent.inner)
    splits = deferred(_splits, *facts, *_sides(extent), least=1)
    operands = zip((problem.a, problem.b), types, strict=True)
    runs = [1 if target.sizes_vary else widest_run(y.dtype, x.adjacent) for x, y in operands]
    addresses = problem.a.address, problem.b.address
    method = replace(method.of(extent.inner, splits), runs=(runs[0], runs[1]), addresses=addresses)
    # The tile affects only speed, and a symbolic size may grow far past its example.
    pairs = zip(_sides(extent), _sides(_USUAL), strict=True)
    typical = Extent(*(max(estimate(x), usual) if varies(x) else x for x, usual in pairs))
    suited = (
        (_USUAL, 1) if target.sizes_vary else (_rough(typical, problem.batch), estimate(splits))
    )
    kind = method.kind(problem.kind)
    tile, *_ = ranked = tiles.ranked_tiles(target, method, kind, *suited)

    written: list[Rendered] = []

    def write(store: Callable[[str, int], str]) -> str:
        program = _Kernel(writer, problem, method, tile).program(store)
        written.append(rendered(program, target, dtypes.as_dtype(writer.index)))
        return written[0].body

    groups = extent.count * tile.groups(extent.rows, extent.columns) * splits
    sizes = {**problem.arguments, "tiles_y": ceil_div(extent.rows, tile.height), "splits": splits}
    spec = StageSpec(problem.label, (groups * tile.items,), sizes, {}, (tile.items,), write)
    main, *others = writer.stages(spec)
    if method.summed is dtypes.float32:
        main = replace(main, kind=kind, tiles=tuple(x.name for x in ranked))
    return [written[0].into(main), *others]


def _sides(extent: Extent) -> tuple[int, ...]:
    return extent.count, extent.rows, extent.inner, extent.columns


def _rough(extent: Extent, batch: str) -> Extent:
    """Batches of about the same size should share a function."""
    return replace(extent, **{batch: 1 << (getattr(extent, batch) - 1).bit_length()})


def _splits(target: Target, method: Method, batch: str, allowed: int, *sides: int) -> int:
    if allowed == 1:
        return 1
    extent = Extent(*sides)
    counts = partial(split_count, allowed, extent.inner)
    return tiles.choose_splits(target, method, _rough(extent, batch), counts)


class _Kernel:
    def __init__(self, writer: Writer, problem: Problem, method: Method, tile: Tile) -> None:
        self._writer, self._problem, self._method, self._tile = writer, problem, method, tile
        self._program = Program(method.instruction, tile.items)
        self._sizes_vary = writer.target.sizes_vary
        self._columns = matrices.sized(writer.group_columns, "columns", self._sizes_vary)

    def program(self, store: Callable[[str, int], str]) -> Program:
        program, writer, let = self._program, self._writer, self._program.let
        for name in ("row", "column", "columns", "size"):
            program.fresh(name)
        corner, split, layer = self._share()
        span = let("span", parts(parts(layer.inner, SPLIT_STEP), Scalar("splits")) * SPLIT_STEP)
        first = let("first_k", split * span)
        end = let("end_k", least(first + span, layer.inner))
        sums = self._sums(layer, corner, (first, end))
        width = 1 if writer.is_ragged(4) else 4
        with each_run(program, sums, width) as (down, across, value):
            m, n = let("m", corner[0] + down), let("n", corner[1] + across)
            row, exists = layer.row(m)
            with program.when(all_of(below(m, layer.rows), below(n, self._columns), exists)):
                columns = matrices.sized(writer.columns, "columns", self._sizes_vary)
                place = f"row = {row}, column = {layer.first_column + n}, columns = {columns}"
                program.add(
                    ir.Text(f"typedef {c_type(writer.summed)} scalar;"),
                    ir.Text(f"const {c_type(dtypes.as_dtype(writer.index))} {place};"),
                    ir.Text(store(value.text, width)),
                )
        return program

    def _share(self) -> tuple[Point, Value, Layer]:
        """The corner of the group's tile, its part of the sum, and its product.

        Groups are counted along one dimension only, since GPUs allow few along the others.
        """
        program, tile, let = self._program, self._tile, self._program.let
        down, splits = Scalar("tiles_y"), Scalar("splits")
        across = let("tiles_x", parts(self._columns, tile.width))
        count = let("tiles", down * across)
        number = let("tile", GROUP % count)
        band = let("band", number // (_BAND * across) * _BAND)
        within, height = (
            let("within", number % (_BAND * across)),
            let("height", least(down - band, _BAND)),
        )
        top = let("top", (band + within % height) * tile.height)
        left = let("left", within // height * tile.width)
        split = let("split", GROUP // count % splits)
        is_alone = surely_equal(self._problem.extent.count, 1) and not self._sizes_vary
        layer = 0 if is_alone else let("layer", GROUP // count // splits)
        return (top, left), split, self._problem.layer(program, layer)

    def _sums(self, layer: Layer, corner: Point, span: Point) -> Fragments:
        program, method, epilogue = self._program, self._method, self._writer.epilogue
        summed, layouts = method.summed, method.tiling(self._tile)
        assert layouts is not None
        types = [x.dtype if x.dtype.is_half else summed for x in epilogue.operand_types]
        left, right = (
            ir.Matrix(f"in{number}", dtype, locate)
            for number, dtype, locate in zip(
                epilogue.operands, types, (layer.a, layer.b), strict=True
            )
        )
        a = Source(left, self._problem.a.axis, method.runs[0], corner[0], layer.rows)
        b = Source(right, self._problem.b.axis, method.runs[1], corner[1], self._columns)
        held = types[0] if method.matrix_instruction else summed
        depth, stages = self._tile.depth, tiles.stages(self._writer.target, method, self._tile)
        is_whole = divides(depth, self._problem.inner_factor) and not self._sizes_vary
        ring = Ring(held, depth, stages, is_whole)
        sums = program.zeros("sums", summed, layouts.c)
        totals = program.zeros("totals", summed, layouts.c) if method.is_long else None
        accumulate(program, layouts, ring, sums, (a, b), span, totals)
        return totals or sums
