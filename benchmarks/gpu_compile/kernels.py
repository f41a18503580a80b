"""The kernels of the problems and the models, as a given GPU would be handed them."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from benchmarks.gpu_compile.models import MODELS, training_step
from benchmarks.kernels import layer, product
from dataflow.core.device_names import DeviceName
from dataflow.ir.fused import Fused
from placement.fusion.kernel import CONTRACTIONS, Instruction, Kernel
from placement.pipeline import Options, make_plan
from placement.schedule.program import Launch
from placement.topology import Device, Topology
from workers.codegen.functions import Functions
from workers.codegen.generate import generate
from workers.codegen.source import Target, program_source

_CONVOLUTION, _, _FILTER_GRADIENT = layer(64, 56, 64, 64)
# The first has the main float32 tile.
PROBLEMS = (
    product(4096, 4096, 4096),
    product(8192, 8192, 8192),
    product(4095, 4095, 4095),
    _CONVOLUTION,
    product(768, 8192, 768, "TN"),
    _FILTER_GRADIENT,
)
# How the labels of the stages that are written on the tile IR begin.
_TILED = ("gpu_", "attention_by_")
SUBJECTS = ("problems", *(f"{name}-{x}" for name in MODELS for x in ("bfloat16", "float32")))


@dataclass(frozen=True)
class Function:
    name: str
    source: str
    group: tuple[int, ...]  # the sizes of its work-groups
    use: str  # the problem or the op that first needed it
    is_contraction: bool = False


def planned(subject: str) -> Counter[Kernel]:
    """The kernels of one training step or of all the problems, and how often each is launched."""
    if subject == "problems":
        return Counter(problem.kernel for problem in PROBLEMS)
    model, precision = subject.split("-")
    gpu = Device(DeviceName(0, "GPU", 0), driver="opencl", uses_host_memory=False)
    plan = make_plan(training_step(model).lower(), Topology((gpu,)), Options(precision=precision))
    (program,) = plan._schedule.programs
    return Counter(step.kernel for step in program.steps if isinstance(step, Launch))


def flops(kernel: Kernel) -> int:
    """Of its products, convolutions and attention."""
    steps = (step for _, step in kernel.find_all(*CONTRACTIONS, Fused))
    return sum(x.primitive.flops(x.type, *map(kernel.type_of, x.operands)) for x in steps)


def functions(plan: Counter[Kernel], target: Target) -> Counter[Function]:
    """Each function, and the contractions' arithmetic that it does in a step."""
    found: dict[str, Function] = {}
    arithmetic: Counter[Function] = Counter()
    for kernel, stages in zip(plan, Functions(target, generate).for_plan(list(plan)), strict=True):
        tiled = [stage.label.startswith(_TILED) and flops(kernel) > 0 for stage, _ in stages]
        # The arithmetic of a kernel that has no tiles counts too, and against the matrix share.
        doers = tiled if any(tiled) else [number == 0 for number in range(len(stages))]
        for (stage, each), is_tiled, does in zip(stages, tiled, doers, strict=True):
            source, group = program_source([each], target), stage.local_size or (1,)
            function = Function(each.name, source, group, _described(kernel), is_tiled)
            share = plan[kernel] * flops(kernel) * does // sum(doers)
            arithmetic[found.setdefault(each.name, function)] += share
    return arithmetic


def main_step(kernel: Kernel) -> Instruction:
    _, step = kernel.find(*CONTRACTIONS, Fused) or (0, kernel.body[-1])
    return step


def _described(kernel: Kernel) -> str:
    for problem in PROBLEMS:
        if problem.kernel == kernel:
            return problem.label
    step = main_step(kernel)
    operands = ", ".join(str(kernel.type_of(x)) for x in step.operands[:3])
    return f"{step.primitive.kind}({operands})"
