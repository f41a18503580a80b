"""Stages made of many like jobs, each of which one work-item does from start to finish."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from dataflow.core.shapes import TensorType
from dataflow.support.symbolic.arithmetic import smaller
from placement.fusion.kernel import Instruction, Kernel
from workers.codegen import launch
from workers.codegen.launch import ceil_div
from workers.codegen.source import ALONE, Stage, Target, render


@dataclass(frozen=True)
class Jobs:
    """Writes the stages of a kernel that holds one `Standalone` primitive, behind reshapes."""

    kernel: Kernel
    target: Target

    @property
    def step(self) -> Instruction:
        return self.kernel.body[-1]

    @property
    def on_cpu(self) -> bool:
        return self.target.schedule == "cpu"

    @property
    def inputs(self) -> tuple[int, ...]:
        """The kernel's input that holds each operand."""
        return tuple(map(self.kernel.behind_reshapes, self.step.operands))

    @property
    def operand_types(self) -> tuple[TensorType, ...]:
        return tuple(map(self.kernel.type_of, self.step.operands))

    @property
    def outputs(self) -> dict[int, str]:
        """For each result of a fused op that is wanted, the name of its buffer."""
        return {result: f"out{n}" for n, result in enumerate(self.kernel.fused_results)}

    def cores_for(self, elements: int) -> int:
        """How many of a CPU's cores are worth waking for this much work."""
        return smaller(launch.cpu_items(self.target, elements), self.target.compute_units)

    def stage(
        self, label: str, names: dict[str, Any], jobs: int, elements: int, **sizes: int
    ) -> Stage:
        """The template `label`, filled with `names`, for jobs that handle `elements` in all.

        Work-item `i` does the jobs from `i * jobs_each`, and on a GPU that is one job. `sizes`
        become arguments, so that no size needs a function of its own.
        """
        kernel, target = self.kernel, self.target
        index = launch.outermost_scope(kernel, target).index_type
        each = ceil_div(jobs, launch.cpu_items(target, elements)) if self.on_cpu else 1
        return Stage(
            label,
            render(f"{label}.cl", on_cpu=self.on_cpu, index=index, **names),
            global_size=(ceil_div(jobs, each),) if self.on_cpu else launch.covering(jobs, target),
            local_size=ALONE if self.on_cpu else (launch.group_size(target),),
            arguments=launch.counts(kernel, target, jobs=jobs, jobs_each=each, **sizes),
            inputs=self.inputs,
        )
