"""Running totals, in linear work.

    up:    elements -> each chunk's total -> each chunk of those's total -> ...
    down:  ... -> what comes before each chunk -> the result

A GPU's chunks are short, so that it has many. A CPU scans whole lines, in vectors across them, and
cuts them only when it has fewer lines than cores.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

from dataflow.primitives import elementwise as each
from dataflow.primitives.scan import SHORTEST_CHUNK, Scan
from dataflow.support.symbolic.arithmetic import larger
from workers.codegen import arithmetic
from workers.codegen.jobs import Jobs
from workers.codegen.launch import ceil_div
from workers.codegen.source import Stage, c_type, render

# Cutting a line doubles the work, so that fewer cores than this gain too little by it.
_FEWEST_SHARES = 3


def generate(jobs: Jobs) -> tuple[Stage, ...]:
    scan, result = jobs.step.primitive, jobs.step.type
    assert isinstance(scan, Scan)
    shape, dtype = result.shape, result.dtype
    lines, length = math.prod(shape[: scan.axis]), shape[scan.axis]
    columns, lanes = math.prod(shape[scan.axis + 1 :]), jobs.target.lanes(dtype)
    width = lanes if jobs.on_cpu and columns >= lanes else 1
    across, work = lines * ceil_div(columns, width), scan.flops(result)

    # Each level's length, and that of its chunks. The last level is one chunk.
    levels = []
    if not jobs.on_cpu:
        while length > SHORTEST_CHUNK:
            levels.append((length, SHORTEST_CHUNK))
            length = ceil_div(length, SHORTEST_CHUNK)
    elif (shares := jobs.cores_for(work) // across) >= _FEWEST_SHARES and length > SHORTEST_CHUNK:
        levels.append((length, larger(ceil_div(length, shares), SHORTEST_CHUNK)))
        length = ceil_div(*levels[0])
    levels.append((length, length))

    helpers: dict[str, None] = {}
    for n in sorted({1, width}) if scan.of == "sum" and dtype.is_floating else ():
        helpers[render("compensated.cl", type=c_type(dtype, n))] = None
    combine = each.add if scan.of == "sum" else each.multiply
    names = {
        "of": scan.of,
        "exclusive": scan.exclusive,
        "floating": dtype.is_floating,
        "empty": {"sum": "0", "logsumexp": "-INFINITY"}.get(scan.of, "1"),
        "type": partial(c_type, dtype),
        "width": width,
        "has_totals": len(levels) > 1,
        "combined": lambda n: arithmetic.apply(combine, ("a", "c"), dtype, n, helpers),
    }

    def stage(level: int, downward: bool) -> Stage:
        length, chunk = levels[level]
        chunks = ceil_div(length, chunk)
        # Each level's totals follow those of the level below, in the scratch memory.
        here, above = (
            2 * lines * columns * sum(size for size, _ in levels[1:end])
            for end in (level, level + 1)
        )
        made = jobs.stage(
            "scan",
            names | {"downward": downward, "of_totals": level > 0},
            across * chunks,
            work * length // levels[0][0],
            length=length,
            chunk=chunk,
            chunks=chunks,
            columns=columns,
            reverse=scan.reverse,
            here=here,
            above=above,
        )
        return replace(made, helpers=tuple(helpers))

    upward = [stage(level, False) for level in range(len(levels) - 1)]
    return (*upward, *(stage(level, True) for level in reversed(range(len(levels)))))
