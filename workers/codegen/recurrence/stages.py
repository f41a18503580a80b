"""Writes a recurrence's stages: one to pack each product's weights, and one for all the steps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dataflow import dtypes
from dataflow.support.symbolic.arithmetic import deferred
from placement.targets.loops.persistent import ALIGNMENT, PANEL_COLUMNS, Recurrence, packed_size
from workers.codegen import launch, loops
from workers.codegen.contraction.packing import Operand
from workers.codegen.contraction.writer import written_out
from workers.codegen.cpu.tiles import Tile, round_up
from workers.codegen.jobs import Jobs
from workers.codegen.launch import ceil_div
from workers.codegen.recurrence.phases import Phases, Product, Sweep
from workers.codegen.source import ALONE, Stage, c_type, render

# With more rows than this, a core's share of one step's values would leave its second-level cache.
_MOST_CPU_ROWS = 48
# A work-group uses each weight that it loads for this many rows.
_GPU_ROWS = 2


def generate(jobs: Jobs) -> tuple[Stage, ...]:
    return _Writer(jobs).stages()


class _Writer:
    def __init__(self, jobs: Jobs) -> None:
        recurrence, target = jobs.step.primitive, jobs.target
        assert isinstance(recurrence, Recurrence)
        self._jobs, self._trips = jobs, recurrence.trips
        self._phases = Phases(recurrence, jobs.outputs, target)
        self._dtype = recurrence.products[0][1].type.dtype
        lanes = min(max(target.lanes(self._dtype), 2), 16)
        self._tile = Tile(6, 4 if target.vector_width >= 16 else 2, lanes)
        self._scope = launch.outermost_scope(jobs.kernel, target)
        # Where each product's packed weights begin in scratch memory, and where the last end.
        self._starts, self._end = {}, 0
        for product in self._phases.products:
            self._starts[product] = self._end
            self._end += packed_size(product.inner, product.columns) * self._dtype.size

    def stages(self) -> tuple[Stage, ...]:
        return *map(self._packing, self._phases.products), self._stepping()

    def _packing(self, product: Product) -> Stage:
        panel = self._tile.columns if self._jobs.on_cpu else PANEL_COLUMNS
        run = panel if self._jobs.on_cpu else 1
        size = product.steps * round_up(product.columns, panel)
        names = {
            "scalar": c_type(self._dtype),
            "panel": panel,
            "run": run,
            "is_transposed": product.is_transposed,
            "weight": Operand(product.packing, product.weights_dtype),
            "weights": product.weights,
        }
        sizes = {"inner": product.inner, "columns": product.columns, "start": self._starts[product]}
        return self._jobs.stage("recurrence_weights", names, size // run, size, **sizes)

    def _stepping(self) -> Stage:
        jobs, phases, target = self._jobs, self._phases, self._jobs.target
        if jobs.on_cpu:
            rows_each = deferred(_rows_each, phases.batch, target.compute_units, least=1)
            global_size, local_size = ceil_div(phases.batch, rows_each), ALONE
        else:
            rows_each, local_size = _GPU_ROWS, (launch.group_size(target),)
            global_size = ceil_div(phases.batch, rows_each) * local_size[0]
        body = render(
            "recurrence.cl",
            on_cpu=jobs.on_cpu,
            index=self._scope.index_type,
            c_type=c_type,
            alignment=ALIGNMENT,
            first_free=self._end,
            phases=phases,
            before=self._written(phases.before),
            each_step=self._written(phases.each_step),
            after=self._written(phases.after),
            **self._names(),
        )
        sizes = {"batch": phases.batch, "rows_each": rows_each, "trips": self._trips}
        stage = Stage("recurrence", body, (global_size,), local_size, inputs=jobs.inputs)
        # A compiler may keep what a `restrict` pointer loaded across a barrier.
        for packing in dict.fromkeys(x.packing for x in phases.products):
            stage = packing.used_by(stage)
        return replace(
            stage,
            arguments=launch.counts(jobs.kernel, target, **sizes) + phases.arguments,
            helpers=(*self._scope.helpers, *stage.helpers),
            in_place=not jobs.on_cpu,
        )

    def _written(self, phases: Sequence[Sweep | Product]) -> str:
        return "\n".join(
            self._sweep(x) if isinstance(x, Sweep) else self._product(x) for x in phases
        )

    def _sweep(self, sweep: Sweep) -> str:
        on_cpu, values = self._jobs.on_cpu, [store.value for store in sweep.stores]
        most = min(self._jobs.target.vector_width, sweep.column.size) if on_cpu else 1
        width, scope = loops.vector_width(most, sweep.column, values), self._scope.inner()
        invariants = scope.hoist(values, [sweep.row, sweep.column])
        scope.names |= {sweep.row: "row", sweep.column: "column"}
        return render(
            "recurrence_sweep.cl",
            on_cpu=on_cpu,
            index=scope.index_type,
            columns=sweep.column.size,
            width=width,
            invariants=invariants,
            row=scope.hoist(values, [sweep.column]) if on_cpu else "",
            work=scope.inner(sweep.column, width).store(sweep.stores),
        )

    def _product(self, product: Product) -> str:
        template = f"recurrence_product_{self._jobs.target.schedule}.cl"
        names = self._names() | {"multiply_add": product.packing.multiply_add}
        rows = Operand(product.packing, dtypes.bfloat16 if product.packing.feature else self._dtype)
        return render(template, product=product, rows=rows, start=self._starts[product], **names)

    def _names(self) -> dict[str, Any]:
        return {
            "scalar": c_type(self._dtype),
            "tile": self._tile,
            "gpu_rows": _GPU_ROWS,
            "gpu_panel": PANEL_COLUMNS,
            "is_clang": self._jobs.target.is_clang,
            "written_out": written_out,
        }


def _rows_each(batch: int, cores: int) -> int:
    """Every core gets equally many blocks of rows."""
    return ceil_div(batch, round_up(ceil_div(batch, _MOST_CPU_ROWS), cores))
