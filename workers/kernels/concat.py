"""A concatenation that must be stored: one copy for each operand, all by the same function."""

from __future__ import annotations

import math

from dataflow.primitives.movement import Concat
from placement.kernel import Kernel
from workers.kernels import launch
from workers.kernels.launch import ceil_div
from workers.kernels.source import Stage, Target, render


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
    body = render("concat.cl", on_cpu=on_cpu, index=index)
    stages, start = [], 0
    for operand in step.operands:
        size = kernel.type_of(operand).size
        sizes = {"elements": size, "run": size // rows, "pitch": step.type.size // rows}
        items = launch.cpu_items(target, size)
        if on_cpu:
            sizes["elements_each"] = ceil_div(size, items)
        stage = Stage(
            "concat",
            body,
            global_size=(items,) if on_cpu else launch.covering(size, target),
            local_size=(1 if on_cpu else launch.group_size(target),),
            arguments=launch.counts(kernel, target, start=start, **sizes),
            inputs=(kernel.behind_reshapes(operand),),
        )
        stages.append(stage)
        start += sizes["run"]
    return tuple(stages)
