"""Chooses the generator for a kernel, by the one primitive in it that needs loops of its own."""

from __future__ import annotations

import math

from dataflow.ir.attention import AttentionOp
from dataflow.primitives.indexing import Scatter, ScatterAdd
from dataflow.primitives.reduction import ArgReduce, Reduce
from dataflow.primitives.scan import Scan
from dataflow.primitives.sorting import ArgSort, Search
from dataflow.support import limits
from placement.fusion.kernel import CONTRACTIONS, Kernel
from placement.targets.loops.persistent import Recurrence
from workers.codegen import concat, mapping, products, reduction, scan, scatter, sort
from workers.codegen.attention import cpu as cpu_attention
from workers.codegen.attention import gpu as gpu_attention
from workers.codegen.cpu import resumable
from workers.codegen.gpu import batch
from workers.codegen.jobs import Jobs
from workers.codegen.recurrence import stages as recurrence
from workers.codegen.source import ALONE, Stage, Target

_STANDALONE = {
    AttentionOp: lambda jobs: (cpu_attention if jobs.on_cpu else gpu_attention).generate(jobs),
    Scatter: scatter.generate,
    ScatterAdd: scatter.generate,
    ArgSort: sort.generate_sort,
    Search: sort.generate_search,
    Scan: scan.generate,
    Recurrence: recurrence.generate,
}


def generate(kernel: Kernel, target: Target) -> tuple[Stage, ...]:
    stages = _stages(kernel, target)
    for stage in stages:
        if stage.local_size != ALONE and math.prod(stage.global_size) > limits.GPU_WORK_ITEMS.most:
            subject = f"The GPU kernel that makes {kernel.type_of(kernel.outputs[0])}"
            raise limits.GPU_WORK_ITEMS.passed_by(subject)
    return stages


def _stages(kernel: Kernel, target: Target) -> tuple[Stage, ...]:
    if kernel.find(resumable.Resumable):
        return resumable.generate(kernel, target)
    if kernel.members > 1:
        return batch.generate(kernel, target)
    for kind, write in _STANDALONE.items():
        if kernel.find(kind):
            return write(Jobs(kernel, target))
    if kernel.find(*CONTRACTIONS):
        return products.generate(kernel, target)
    # On a CPU, a search for the largest is an ordinary loop within each element.
    if kernel.find(Reduce) or (target.schedule == "gpu" and kernel.find(ArgReduce)):
        return reduction.generate(kernel, target)
    if concat.is_plain_concat(kernel):
        return concat.generate(kernel, target)
    return mapping.generate(kernel, target)
