"""A concatenation that must be stored: one function, whatever the shapes, copies the operands."""

from __future__ import annotations

import math

from dataflow.primitives.movement import Concat
from placement.fusion.kernel import Kernel
from workers.codegen import launch
from workers.codegen.source import ALONE, Stage, Target, c_type, render

_OPERANDS_A_LAUNCH = 16


def is_plain_concat(kernel: Kernel) -> bool:
    """Whether it does nothing but join inputs."""
    step, inputs = kernel.body[-1], len(kernel.inputs)
    return (
        isinstance(step.primitive, Concat)
        and kernel.outputs == (inputs + len(kernel.body) - 1,)
        and all(kernel.behind_reshapes(operand) < inputs for operand in step.operands)
    )


def generate(kernel: Kernel, target: Target) -> tuple[Stage, ...]:
    step = kernel.body[-1]
    assert isinstance(step.primitive, Concat)
    rows = math.prod(step.type.shape[: step.primitive.axis])
    on_cpu = target.schedule == "cpu"
    index = launch.outermost_scope(kernel, target).index_type
    body = render("concat.cl", on_cpu=on_cpu, index=index, count=_OPERANDS_A_LAUNCH)
    functions = render("concat_copy.cl", type=c_type(step.type.dtype)) if on_cpu else ""
    stages, start = [], 0
    for first in range(0, len(step.operands), _OPERANDS_A_LAUNCH):
        operands = step.operands[first : first + _OPERANDS_A_LAUNCH]
        spare = _OPERANDS_A_LAUNCH - len(operands)
        runs = [kernel.type_of(operand).size // rows for operand in operands] + [0] * spare
        sizes = {"rows": rows, "columns": sum(runs), "pitch": step.type.size // rows}
        sizes |= {f"run{number}": run for number, run in enumerate(runs)}
        size = rows * sum(runs)
        if on_cpu:
            sizes["items"] = launch.cpu_items(target, size)
        stage = Stage(
            "concat",
            body,
            global_size=(sizes["items"],) if on_cpu else launch.covering(size, target),
            local_size=ALONE if on_cpu else (launch.group_size(target),),
            arguments=launch.counts(kernel, target, start=start, **sizes),
            functions=functions,
            inputs=tuple(map(kernel.behind_reshapes, operands + operands[:1] * spare)),
        )
        stages.append(stage)
        start += sum(runs)
    return tuple(stages)
