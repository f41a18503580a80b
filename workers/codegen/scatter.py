"""Scatters without atomics: one work-item applies all of an element's updates, in their order.

A first launch clears or copies the table, unless the result is the table's own buffer. Then either
each work-item owns some rows and reads every index, or the indices are sorted first. A GPU sorts
whenever they are many. A CPU does only to compensate a sum into a table far larger than the
updates, which would otherwise take a second such table for the errors.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any

from dataflow.primitives import elementwise as each
from dataflow.primitives.indexing import (
    FEW_UPDATES,
    UPDATES_A_BUNDLE,
    Scatter,
    ScatterAdd,
    keeps_errors,
)
from dataflow.support.symbolic.arithmetic import larger, smaller
from workers.codegen import arithmetic, launch, sort
from workers.codegen.jobs import Jobs
from workers.codegen.launch import ceil_div
from workers.codegen.source import Stage, c_type, render

# Work-groups for each of a GPU's compute units, to keep it busy.
_GROUPS_A_UNIT = 8


def generate(jobs: Jobs) -> tuple[Stage, ...]:
    scatter = _Scatter(jobs)
    return (scatter.first_stage(), *(scatter.sorted() if scatter.sorts else scatter.direct()))


class _Scatter:
    def __init__(self, jobs: Jobs) -> None:
        self._jobs, step = jobs, jobs.step
        primitive, self._table = step.primitive, step.type
        assert isinstance(primitive, Scatter | ScatterAdd)
        self._given, self._indices = map(jobs.kernel.type_of, step.operands[-2:])
        if isinstance(primitive, Scatter):
            self._combine, start, batch = primitive.combine, primitive.start, 0
        else:
            self._combine, start, batch = each.add, 0, primitive.batch
        shape, axis = self._table.shape, primitive.axis
        self._tables, self._rows = math.prod(shape[:axis]), shape[axis]
        self._columns = math.prod(shape[axis + 1 :])
        self._updates = math.prod(self._indices.shape[batch:])
        self._sizes = {
            "rows": self._rows,
            "columns": self._columns,
            "updates": self._updates,
            "tables_a_list": math.prod(shape[batch:axis]),
            "start": start,
        }
        many = self._updates > FEW_UPDATES
        self._compensated = many and self._combine is each.add and self._table.dtype.is_floating
        roomy = keeps_errors(self._combine, self._table, self._given)
        self.sorts = self._compensated and not roomy if jobs.on_cpu else many
        self._busy = _GROUPS_A_UNIT * jobs.target.compute_units * launch.group_size(jobs.target)

    def first_stage(self) -> Stage:
        size, copies = self._table.size, len(self._jobs.inputs) == 3
        count = size if self._jobs.on_cpu else smaller(size, self._busy)
        stage = self._jobs.stage("scatter_start", {"copies": copies}, count, size, size=size)
        return replace(stage, in_place=True, copies=copies)

    def direct(self) -> tuple[Stage, ...]:
        if self._jobs.on_cpu:
            wanted = self._jobs.cores_for(self._given.size)
        else:
            wanted = self._busy // self._columns
        rows_each = ceil_div(self._rows, smaller(larger(wanted // self._tables, 1), self._updates))
        parts = ceil_div(self._rows, rows_each)
        return (self._stage("scatter", {}, parts, parts=parts, rows_each=rows_each),)

    def sorted(self) -> tuple[Stage, ...]:
        total = self._indices.size
        lists = self._indices.with_shape((total // self._updates, self._updates))
        stages = sort.sorting(self._jobs, -1, lists, self._updates)
        # Dividing in turn is not dividing by a quotient.
        bundles = not self._jobs.on_cpu and self._combine not in (each.divide, each.subtract)
        names = {"key": c_type(sort.key_type(lists.dtype)), "bundle": bundles * UPDATES_A_BUNDLE}
        for makes_bundles in (True, False) if bundles else (False,):
            count = self._updates // (UPDATES_A_BUNDLE if makes_bundles else 1)
            names["makes_bundles"] = makes_bundles
            stages += (self._stage("scatter_sorted", names, count, total=total),)
        return stages

    def _stage(self, label: str, names: dict[str, Any], tasks: int, **sizes: int) -> Stage:
        """A stage with this many tasks a table. A GPU has a job for each of their columns."""
        jobs, dtype, columns = self._jobs, self._table.dtype, self._columns
        lanes = jobs.target.lanes(dtype)
        width = lanes if jobs.on_cpu and columns >= lanes else 1
        helpers: dict[str, None] = {}
        for n in sorted({1, width}) if self._compensated else ():
            helpers[render("compensated.cl", type=c_type(dtype, n))] = None

        def combined(n: int) -> str:
            if self._combine is None:
                return "update"
            return arithmetic.apply(self._combine, ("held", "update"), dtype, n, helpers)

        names = names | {
            "type": partial(c_type, dtype),
            "index_type": c_type(self._indices.dtype),
            "given": f"in{len(jobs.inputs) - 2}",
            "indices": f"in{len(jobs.inputs) - 1}",
            "columns": 1 if columns == 1 else "columns",
            "width": width,
            "compensated": self._compensated,
            "combined": combined,
        }
        count = self._tables * tasks * (1 if jobs.on_cpu else columns)
        stage = jobs.stage(label, names, count, self._given.size, **self._sizes, **sizes)
        return replace(stage, helpers=tuple(helpers))
