"""The kernels of the GPU benchmark's problems and models, as a given GPU would be handed them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from benchmarks.gpu.suites import SUITES
from benchmarks.training.on_dataflow import model
from dataflow.core.device_names import DeviceName
from dataflow.lowering.request import Request
from placement.fusion.kernel import Kernel
from placement.pipeline import Options, make_plan
from placement.schedule.program import Launch
from placement.topology import Device, Topology
from workers.codegen.functions import Functions
from workers.codegen.generate import generate
from workers.codegen.source import Target, program_source

_SUITE = SUITES["full"]
SUBJECTS = ("problems", *_SUITE.workloads)


@dataclass(frozen=True)
class Function:
    name: str
    source: str
    group: tuple[int, ...]  # the sizes of its work-groups
    use: str  # the problem or the op that first needed it


def planned(subject: str) -> dict[Kernel, str]:
    """The kernels of one training step or of all the problems, and a use of each."""
    if subject == "problems":
        return {problem.kernel: problem.label for problem in _SUITE.problems}
    graph, fetches, feeds = model(_SUITE.workloads[subject])
    gpu = Device(DeviceName(0, "GPU", 0), driver="opencl", uses_host_memory=False)
    plan = make_plan(Request(graph, fetches, feeds[0]).lower(), Topology((gpu,)), Options())
    (program,) = plan._schedule.programs
    launches = (step for step in program.steps if isinstance(step, Launch))
    return {x.kernel: f"{subject}: {x.kernel.type_of(x.kernel.outputs[0])}" for x in launches}


def functions(plans: Sequence[dict[Kernel, str]], target: Target) -> Iterator[Function]:
    """Each function once."""
    seen = set()
    for uses in plans:
        written = Functions(target, generate).for_plan(list(uses))
        for use, stages in zip(uses.values(), written, strict=True):
            for stage, definition in stages:
                if definition.name not in seen:
                    seen.add(definition.name)
                    source = program_source([definition], target)
                    yield Function(definition.name, source, stage.local_size or (1,), use)
