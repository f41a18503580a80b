"""A stable sort, and a binary search.

    rows -> sorted runs -> runs merged in pairs, a launch for each doubling -> positions

Elements become unsigned keys, and move between the two halves of the scratch memory with their
positions. On a CPU a run is a whole row, unless there are fewer rows than cores.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from dataflow import dtypes
from dataflow.core.shapes import TensorType
from dataflow.dtypes import DType
from dataflow.primitives.sorting import ArgSort, Search
from dataflow.support import limits
from dataflow.support.symbolic.arithmetic import deferred, smaller
from dataflow.support.symbolic.size import decided
from workers.codegen.jobs import Jobs
from workers.codegen.launch import ceil_div
from workers.codegen.source import Argument, Stage, c_type, render

_GPU_RUN = 128
# What one of a GPU's work-items merges, once it has searched for where to begin.
_GPU_STRETCH = 16
# A run of up to this many vectors is sorted sooner by counting than by radix.
_MOST_VECTORS = 16
# Keeping more than this many in order loses to a radix sort if the row arrives worst first.
_MOST_SELECTED = 64


def key_type(dtype: DType) -> DType:
    return dtypes.uint64 if dtype.size == 8 else dtypes.uint32


def generate_sort(jobs: Jobs) -> tuple[Stage, ...]:
    step = jobs.step
    assert isinstance(step.primitive, ArgSort)
    x, keep = jobs.kernel.type_of(step.operands[0]), step.type.shape[-1]
    return sorting(jobs, 0, x, keep, descending=step.primitive.descending, gives_result=True)


def sorting(
    jobs: Jobs,
    operand: int,
    x: TensorType,
    keep: int,
    *,
    descending: bool = False,
    gives_result: bool = False,
) -> tuple[Stage, ...]:
    """Sort an operand, taken as `x`, as far as the first `keep` of each row.

    Unless they are the result, the positions end in the scratch memory, after `2 * x.size` keys.
    """
    length, total = x.shape[-1], x.size
    if length > limits.SORTED.most:
        raise limits.SORTED.passed_by(f"Sorting {x}")
    rows, key = total // length, key_type(x.dtype)
    shares = ceil_div(jobs.cores_for(8 * total), rows)
    run = ceil_div(length, shares) if jobs.on_cpu else _GPU_RUN
    merges = decided(deferred(int.bit_length, ceil_div(length, run) - 1))
    names: dict[str, Any] = _names(x.dtype) | {"gives_result": gives_result}

    def sizes(left: int) -> dict[str, int]:
        """Those of a stage with this many more to follow it."""
        ends = {"to": left % 2 * total, "last": not left}
        return {"total": total, "length": length, "keep": keep, "run": run, **ends}

    if jobs.on_cpu:
        runs = ceil_div(length, run)
        width = max(jobs.target.lanes(key), 2)
        bounds = {
            "width": width,
            "signed": c_type(key).removeprefix("u"),
            "most_counted": _MOST_VECTORS * width,
            "most_selected": _MOST_SELECTED,
        }
        first = jobs.stage(
            "sort_runs_cpu",
            names | bounds,
            rows * runs,
            8 * total,
            jobs_a_row=runs,
            **sizes(merges),
        )
    else:
        first = jobs.stage("sort_runs_gpu", names, total, total, **sizes(merges))
    flip = Argument("flip", np.array(key.max if descending else 0, key.dtype).flat[0])
    stages = [
        replace(
            first,
            arguments=(*first.arguments, flip),
            helpers=(render("sort_key.cl", **names),),
            inputs=(jobs.inputs[operand],),
        )
    ]
    for left in reversed(range(merges)):
        pairs, merged = ceil_div(length, 2 * run), smaller(2 * run, keep)
        stretch = ceil_div(merged, ceil_div(shares, pairs)) if jobs.on_cpu else _GPU_STRETCH
        each = ceil_div(merged, stretch)
        counts = {"pairs": pairs, "jobs_a_pair": each, "stretch": stretch, **sizes(left)}
        work = 4 * rows * pairs * merged
        stages.append(jobs.stage("sort_merge", names, rows * pairs * each, work, **counts))
        run *= 2
    return tuple(stages)


def generate_search(jobs: Jobs) -> tuple[Stage, ...]:
    step = jobs.step
    assert isinstance(step.primitive, Search)
    rows, values = map(jobs.kernel.type_of, step.operands)
    names = _names(rows.dtype) | {"before": "<=" if step.primitive.inclusive else "<"}
    sizes = {"length": rows.shape[-1], "values": values.shape[-1]}
    work = step.primitive.flops(step.type, rows, values)
    stage = jobs.stage("search", names, values.size, work, **sizes)
    return (replace(stage, helpers=(render("sort_key.cl", **names),)),)


def _names(dtype: DType) -> dict[str, Any]:
    key = key_type(dtype)
    kind = dtype.dtype.kind
    return {"type": c_type(dtype), "kind": kind, "key": c_type(key), "bits": 8 * key.size}
