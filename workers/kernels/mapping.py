"""Kernels whose outputs are computed element by element: arithmetic, views, gathers and pooling."""

from __future__ import annotations

import math
from dataclasses import replace

from placement.kernel import Kernel
from workers.kernels import launch, loops
from workers.kernels.elements import Elements
from workers.kernels.launch import ceil_div
from workers.kernels.loops import Axis
from workers.kernels.scope import Store
from workers.kernels.source import Stage, Target, render


def generate(kernel: Kernel, target: Target) -> tuple[Stage, ...]:
    shape = kernel.type_of(kernel.outputs[0]).shape
    counters = [counter for axis in loops.counters_for(shape, kernel) for counter in axis]
    offset, elements = loops.offset_of(counters), Elements(kernel)
    stores = [
        Store(f"out{number}", offset, elements.at(output, offset))
        for number, output in enumerate(kernel.outputs)
    ]
    schedule = _on_cpu if target.schedule == "cpu" else _on_gpu
    stage = schedule(kernel, target, loops.merged(counters, stores), stores)
    return (replace(stage, arguments=(*stage.arguments, *elements.arguments), in_place=True),)


def _on_cpu(kernel: Kernel, target: Target, axes: list[Axis], stores: list[Store]) -> Stage:
    """Each work-item takes a block of rows and columns. The columns are the innermost axis."""
    *outer, inner = axes
    values = [store.value for store in stores]
    # A lone axis may be the batch, so its length decides nothing.
    is_fixed = bool(outer) or inner.size == 1
    most = min(target.vector_width, inner.size) if is_fixed else target.vector_width
    width = loops.vector_width(most, inner.counter, values)

    scope = launch.outermost_scope(kernel, target)
    invariants = scope.hoist(values, [counter for axis in axes for counter in axis.counters])
    row = loops.coordinates(outer, "row", "i", scope) if outer else ""
    inner.name(scope, "column")
    has_tail = width > 1 and (not is_fixed or inner.size % width > 0)
    rows = math.prod(axis.size for axis in outer)
    items = launch.cpu_items(
        target, max(type.size for type in (*kernel.inputs, kernel.body[-1].type))
    )
    # Short rows stay whole, and their length is then a constant.
    whole_rows = is_fixed and inner.size <= 4096
    body = render(
        "map_cpu.cl",
        invariants=invariants,
        has_rows=bool(outer),
        row=row + "\n" + scope.hoist(values, inner.counters),
        columns=inner.size if whole_rows else None,
        width=width,
        vector=scope.inner(inner.counter, width).store(stores),
        scalar=scope.inner().store(stores) if has_tail else "",
    )
    rows_each = ceil_div(rows, items)
    pieces = 1 if whole_rows else ceil_div(items, rows)
    columns_each = ceil_div(inner.size, pieces * width) * width
    sizes = {"rows": rows, "rows_each": rows_each} if outer else {}
    if not whole_rows:
        sizes |= {"columns": inner.size, "columns_each": columns_each}
    return Stage(
        kernel.body[-1].primitive.kind,
        body,
        global_size=(ceil_div(inner.size, columns_each), ceil_div(rows, rows_each)),
        local_size=(1, 1),
        arguments=launch.counts(kernel, target, **sizes),
        helpers=tuple(scope.helpers),
    )


def _on_gpu(kernel: Kernel, target: Target, axes: list[Axis], stores: list[Store]) -> Stage:
    """One element a work-item, so that neighbours touch neighbouring memory."""
    scope = launch.outermost_scope(kernel, target)
    count = math.prod(axis.size for axis in axes)
    where = loops.coordinates(axes, "element", "i", scope)
    return Stage(
        kernel.body[-1].primitive.kind,
        render("map_gpu.cl", index=scope.index_type, where=where, work=scope.store(stores)),
        global_size=launch.covering(count, target),
        local_size=(launch.group_size(target),),
        arguments=launch.counts(kernel, target, elements=count),
        helpers=tuple(scope.helpers),
    )
