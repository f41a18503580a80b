"""ScatterAdd without atomics: each work-item owns a part of the table, and reads every index."""

from __future__ import annotations

import math
from functools import partial

from dataflow.primitives.elementwise import add
from dataflow.primitives.indexing import ScatterAdd
from placement.kernel import Kernel, compensates_scatter
from workers.kernels import arithmetic, launch
from workers.kernels.launch import ceil_div
from workers.kernels.source import Stage, Target, c_type, render


def generate(kernel: Kernel, target: Target) -> tuple[Stage, ...]:
    step = kernel.body[-1]
    assert isinstance(step.primitive, ScatterAdd)
    updates, indices = map(kernel.type_of, step.operands)
    shape, axis, dtype = step.type.shape, step.primitive.axis, step.type.dtype
    tables, rows, columns = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    on_cpu = target.schedule == "cpu"
    if on_cpu:
        wanted = min(launch.cpu_items(target, updates.size + step.type.size), target.compute_units)
    else:
        wanted = 8 * target.compute_units * launch.group_size(target) // columns
    rows_each = ceil_div(rows, max(wanted // tables, 1))
    parts = ceil_div(rows, rows_each)
    items = tables * parts * (1 if on_cpu else columns)
    compensated = compensates_scatter(kernel)
    widths = sorted({1, target.lanes(dtype)}) if compensated else []
    body = render(
        "scatter_add.cl",
        on_cpu=on_cpu,
        compensated=compensated,
        index=launch.outermost_scope(kernel, target).index_type,
        columns=columns,
        width=target.lanes(dtype),
        type=partial(c_type, dtype),
        add=lambda width: arithmetic.apply(add, ("held", "update"), dtype, width, {}),
    )
    sizes = {"rows": rows, "rows_each": rows_each, "parts": parts, "updates": indices.size}
    stage = Stage(
        "scatter_add",
        body,
        global_size=(items,) if on_cpu else launch.covering(items, target),
        local_size=(1 if on_cpu else launch.group_size(target),),
        arguments=launch.counts(kernel, target, items=items, **sizes),
        helpers=tuple(render("compensated.cl", type=c_type(dtype, width)) for width in widths),
        inputs=tuple(map(kernel.behind_reshapes, step.operands)),
    )
    return (stage,)
