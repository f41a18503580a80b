"""Chooses the generator for a kernel, by the one primitive in it that needs loops of its own."""

from __future__ import annotations

from dataflow.primitives.indexing import ScatterAdd
from dataflow.primitives.reduction import ArgReduce, Reduce
from placement.kernel import CONTRACTIONS, Kernel
from workers.kernels import concat, contraction, mapping, reduction, scatter
from workers.kernels.source import Stage, Target


def generate(kernel: Kernel, target: Target) -> tuple[Stage, ...]:
    if kernel.find(*CONTRACTIONS):
        return contraction.generate(kernel, target)
    # On a CPU, a search for the largest is an ordinary loop within each element.
    if kernel.find(Reduce) or (target.schedule == "gpu" and kernel.find(ArgReduce)):
        return reduction.generate(kernel, target)
    if kernel.find(ScatterAdd):
        return scatter.generate(kernel, target)
    if concat.is_plain_concat(kernel):
        return concat.generate(kernel, target)
    return mapping.generate(kernel, target)
