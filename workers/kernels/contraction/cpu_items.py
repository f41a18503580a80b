"""Wraps a CPU kernel whose work-groups are single work-items, so that drivers build it quickly."""

from __future__ import annotations

from dataclasses import replace

from workers.kernels.source import Stage, Target, indented, render

ONE_ITEM = (1, 1, 1)
# Without this before a kernel, Intel's compiler spends most of its time on a version that runs
# several work-items at once, which is never used.
_ALREADY_VECTORS = "__attribute__((vec_type_hint(float8)))"


def completed(stages: list[Stage], target: Target) -> list[Stage]:
    """Give each stage that runs single work-items its `id0`, `id1` and `id2`, and PREFETCH."""
    return [_complete(each, target) if each.local_size == ONE_ITEM else each for each in stages]


def _complete(stage: Stage, target: Target) -> Stage:
    builtin = target.driver in ("pocl", "intel") and target.vector_width > 1
    helpers = (render("cpu_prefetch.cl", __package__, builtin=builtin), *stage.helpers)
    ids = [f"get_global_id({axis})" for axis in range(3)]
    if target.driver != "pocl":
        declared = ", ".join(f"id{axis} = {id}" for axis, id in enumerate(ids))
        body = f"const long {declared};\n{stage.body}"
        return replace(stage, body=body, functions=_ALREADY_VECTORS, helpers=helpers)
    wide = target.vector_width == 16
    function = render("cpu_function.cl", __package__, body=indented(stage.body), wide=wide)
    call = f"SELF_item(ARGUMENTS, {', '.join(ids)});"
    return replace(stage, body=call, functions=function, helpers=helpers)
