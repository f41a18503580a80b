"""Kernels whose outputs are computed element by element: arithmetic, views, gathers and pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from dataflow.support import switches
from dataflow.support.symbolic.arithmetic import divides, larger, surely_equal
from dataflow.support.symbolic.size import varies
from placement.fusion.kernel import Kernel
from workers.codegen import launch, loops
from workers.codegen.arithmetic import register_type
from workers.codegen.elements import Elements
from workers.codegen.expression import Fold, Load, Lookup, walk
from workers.codegen.index import Counter
from workers.codegen.launch import ceil_div
from workers.codegen.loops import Axis
from workers.codegen.scope import Store
from workers.codegen.source import ALONE, Stage, Target, render

# A transpose works in tiles. A CPU's fills the lines that it writes, and uses up those that it
# reads while they are in its first cache.
TILE_ROWS, TILE_COLUMNS = 128, 16
_SHORTEST_TILED_SIDE = 16
_MOST_TILES = 4
# Past this, each work-item takes several elements, since drivers number them in 32 bits.
_MOST_GPU_ITEMS = 1 << 30
# A GPU's widest load is of 16 bytes.
_GPU_WIDTH = 4


def generate(kernel: Kernel, target: Target) -> tuple[Stage, ...]:
    shape, elements = kernel.type_of(kernel.outputs[0]).shape, Elements(kernel)
    counters, stores = stores_of(kernel, elements)
    axes, across = loops.merged(counters, stores), list[Load]()
    # A GPU's squares take up to four work-items for each element.
    if target.schedule == "cpu" or math.prod(shape) <= _MOST_GPU_ITEMS // 4:
        axes, across = with_transposed_axis_inside(axes, stores)
    if target.schedule == "cpu":
        stage = _on_cpu(kernel, target, axes, stores, tiled=bool(across))
    elif across:
        stage = _in_squares(kernel, target, axes, stores, across)
    else:
        stage = _on_gpu(kernel, target, axes, stores)
    return (replace(stage, arguments=(*stage.arguments, *elements.arguments), in_place=True),)


def stores_of(kernel: Kernel, elements: Elements) -> tuple[list[Counter], list[Store]]:
    shape = kernel.type_of(kernel.outputs[0]).shape
    counters = [counter for axis in loops.counters_for(shape, kernel) for counter in axis]
    offset = loops.offset_of(counters)
    return counters, [
        Store(f"out{number}", offset, elements.at(output, offset))
        for number, output in enumerate(kernel.outputs)
    ]


def with_transposed_axis_inside(
    axes: list[Axis], stores: list[Store]
) -> tuple[list[Axis], list[Load]]:
    """The axes in a good order, and the loads that run along the last but one, across the last."""
    *outer, inner = axes
    parts = walk(store.value for store in stores)
    is_plain = not any(isinstance(part, Fold) for part in parts)
    if is_plain and _is_long(inner.size) and switches.enabled("tiled_transposes"):
        loads = [
            part
            for part in parts
            if isinstance(part, Load)
            and _is_long(part.offset.stride(inner.counter) or 0)
            and not any(isinstance(counter, Lookup) for counter in part.counters)
        ]
        for axis in outer:
            across = [load for load in loads if load.offset.stride(axis.counter) == 1]
            if across and _is_long(axis.size):
                return [*(other for other in outer if other is not axis), axis, inner], across
    return axes, []


def _is_long(size: int) -> bool:
    return varies(size) or abs(size) >= _SHORTEST_TILED_SIDE


def _on_cpu(
    kernel: Kernel, target: Target, axes: list[Axis], stores: list[Store], tiled: bool
) -> Stage:
    """Each work-item takes a block of rows and columns. The columns are the innermost axis."""
    *outer, inner = axes
    values = [store.value for store in stores]
    # A lone axis may be the batch, so its length decides nothing.
    is_fixed = (bool(outer) and not (target.sizes_vary or varies(inner.size))) or inner.size == 1
    most = min(target.vector_width, inner.size) if is_fixed else target.vector_width
    width = loops.vector_width(most, inner.counter, values)

    scope = launch.outermost_scope(kernel, target)
    invariants = scope.hoist(values, [counter for axis in axes for counter in axis.counters])
    row = loops.coordinates(outer, "row", "i", scope) if outer else ""
    inner.name(scope, "column")
    has_tail = width > 1 and (not is_fixed or inner.size % width > 0)
    rows = math.prod(axis.size for axis in outer)
    items = launch.cpu_items(
        target, larger(*(type.size for type in (*kernel.inputs, kernel.body[-1].type)))
    )
    # Short rows stay whole, and their length is then a constant.
    whole_rows = is_fixed and inner.size <= 4096 and not tiled
    row += "\n" + scope.hoist(values, inner.counters)
    last = None
    if has_tail and whole_rows:
        stepped_back = scope.inner(inner.counter, width)
        inner.name(stepped_back, "last_column")
        last = stepped_back.compute_then_store(stores)
    body = render(
        "map_cpu.cl",
        invariants=invariants,
        has_rows=bool(outer),
        row=row,
        last=last,
        columns=inner.size if whole_rows else None,
        width=width,
        vector=scope.inner(inner.counter, width).store(stores),
        scalar=scope.inner().store(stores) if has_tail and not last else "",
    )
    rows_each = ceil_div(rows, items)
    pieces = 1 if whole_rows else ceil_div(items, rows)
    columns_each = ceil_div(inner.size, pieces * width) * width
    if tiled:
        rows_each, columns_each = TILE_ROWS, TILE_COLUMNS
    sizes = {"rows": rows, "rows_each": rows_each} if outer else {}
    if not whole_rows:
        sizes |= {"columns": inner.size, "columns_each": columns_each}
    return Stage(
        kernel.body[-1].primitive.kind,
        body,
        global_size=(ceil_div(inner.size, columns_each), ceil_div(rows, rows_each)),
        local_size=ALONE,
        arguments=launch.counts(kernel, target, **sizes),
        helpers=tuple(scope.helpers),
    )


def gpu_width(target: Target, size: int, lane: Counter, stores: Sequence[Store]) -> int:
    """How many neighbours a work-item takes: several, if it can load each operand's at once."""
    values = [store.value for store in stores]
    if not (divides(_GPU_WIDTH, size) and switches.enabled("gpu_vectors")):
        return 1
    for part in walk(values):
        if isinstance(part, Load) and lane in part.counters:
            stride, is_guarded = (
                part.offset.stride(lane),
                any(lane in x.index.counters for x in part.bounds),
            )
            if is_guarded or stride is None or not surely_equal(stride, 1):
                return 1
    # AMD's compiler holds a pool's whole window in registers. NVIDIA's puts a uchar2 on the stack.
    folds = target.vendor == "amd" and any(isinstance(part, Fold) for part in walk(values))
    return loops.vector_width(_GPU_WIDTH // 2 if folds else _GPU_WIDTH, lane, values)


def _on_gpu(kernel: Kernel, target: Target, axes: list[Axis], stores: list[Store]) -> Stage:
    """Neighbouring work-items touch neighbouring memory."""
    scope, inner = launch.outermost_scope(kernel, target), axes[-1]
    count = math.prod(axis.size for axis in axes)
    width = 1 if target.sizes_vary else gpu_width(target, inner.size, inner.counter, stores)
    where = loops.coordinates(axes, "element", "i", scope)
    work = scope.inner(inner.counter, width, is_aligned=True).store(stores)
    names = {"index": scope.index_type, "where": where, "work": work, "width": width}
    return Stage(
        kernel.body[-1].primitive.kind,
        render("map_gpu.cl", strided=count > _MOST_GPU_ITEMS, **names),
        global_size=launch.covering(min(count, _MOST_GPU_ITEMS) // width, target),
        local_size=(launch.group_size(target),),
        arguments=launch.counts(kernel, target, elements=count),
        helpers=tuple(scope.helpers),
    )


def _in_squares(
    kernel: Kernel, target: Target, axes: list[Axis], stores: list[Store], across: list[Load]
) -> Stage:
    """For a GPU: loads that run across the stores go through local memory."""
    *planes, rows, columns = axes
    side = 1 << (launch.group_size(target).bit_length() - 1) // 2
    staged = across[: min(_MOST_TILES, target.local_memory // (8 * side * (side + 1)))]
    scope = launch.outermost_scope(kernel, target)
    where = loops.coordinates(planes, "plane", "i", scope) if planes else ""
    rows.name(scope, "row")
    columns.name(scope, "column")
    reading, writing = scope.inner(), scope.inner()
    for number, load in enumerate(staged):
        writing.recall(load, f"tile{number}[fast][slow]")
    body = render(
        "transpose_gpu.cl",
        index=scope.index_type,
        side=side,
        tiles=[register_type(load.dtype) for load in staged],
        where=where,
        reading="\n".join(reading.assign(f"value{n}", load) for n, load in enumerate(staged)),
        work=writing.store(stores),
    )
    squares = ceil_div(rows.size, side) * ceil_div(columns.size, side)
    return Stage(
        "transpose",
        body,
        global_size=(math.prod(axis.size for axis in planes) * squares * side * side,),
        local_size=(side * side,),
        arguments=launch.counts(kernel, target, rows=rows.size, columns=columns.size),
        helpers=tuple(scope.helpers),
    )
