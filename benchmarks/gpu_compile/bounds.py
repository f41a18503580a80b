"""What the machine code may not be worse than."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from benchmarks.gpu_compile.compilers import Gpu
from benchmarks.gpu_compile.kernels import PROBLEMS, Function
from benchmarks.gpu_compile.listings import Usage

# Of the contractions' arithmetic in bfloat16, the share in functions that use matrix instructions.
MATRIX_SHARE = 0.95
# Work-groups of the main float32 tile that a multiprocessor holds at once.
RESIDENT = 2
# By architecture, the multiply-adds' share of each problem's main loop.
MULTIPLY_ADDS = {"sm_90": 0.85}
# Of a function that is no tiled contraction.
REGISTERS = 64


def faults(gpu: Gpu, function: Function, usage: Usage) -> Iterator[str]:
    for what, used, most in (
        ("registers", 0 if function.is_contraction else usage.registers, REGISTERS),
        ("bytes of stack", usage.stack, 0),
        ("bytes spilled", usage.spills, 0),
        ("bytes of local memory", usage.local_memory, gpu.target.local_memory),
    ):
        if used > most:
            yield f"{used} {what}, past {most}"
    if not is_problem(function):
        return
    if (share := usage.multiply_adds) < (least := MULTIPLY_ADDS.get(gpu.architecture, 0)):
        yield f"multiply-adds are {share:.1%} of its main loop, under {least:.0%}"
    if function.use == PROBLEMS[0].label and (count := gpu.resident(function, usage)) < RESIDENT:
        yield f"a multiprocessor holds {count} of its work-groups, under {RESIDENT}"


def is_problem(function: Function) -> bool:
    return function.is_contraction and any(function.use == x.label for x in PROBLEMS)


def matrix_share(arithmetic: Mapping[Function, int], usages: Mapping[str, Usage | None]) -> float:
    """A function that did not build counts against it."""
    uses = {name for name, usage in usages.items() if usage and usage.matrix_instructions}
    return sum(n for x, n in arithmetic.items() if x.name in uses) / sum(arithmetic.values())
