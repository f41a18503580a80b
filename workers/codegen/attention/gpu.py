"""Attention on a GPU, in portable OpenCL C.

A work-group owns a block of targets and takes it through every block of sources, with the scores
in registers. For the gradients of keys and values the two change places, so nothing is atomic.
"""

from __future__ import annotations

import math
from dataclasses import replace

from dataflow.ir.attention import AttentionOp, FlashAttentionGrad
from workers.codegen import launch
from workers.codegen.attention.operands import template_names
from workers.codegen.cpu.packing import Packing
from workers.codegen.jobs import Jobs
from workers.codegen.launch import ceil_div
from workers.codegen.source import Stage, render

# The most sums that a work-item should keep for one result.
_MOST_SUMS = 32


def generate(jobs: Jobs) -> tuple[Stage, ...]:
    op, target = jobs.step.primitive, jobs.target
    assert isinstance(op, AttentionOp)
    sizes, wanted = op.sizes(*jobs.operand_types), set(jobs.outputs)
    side = launch.power_of_two(math.isqrt(launch.group_size(target)), 16)
    each = _rows_each(side, max(sizes.depth, sizes.value_depth), target.local_memory)
    helpers = {render("own_math.cl", name="exp", n=""): None}
    if op.drops:
        helpers[render("philox.cl", n="")] = None
    is_gradient = isinstance(op, FlashAttentionGrad)
    names = template_names(jobs, Packing(), 1, helpers) | {
        "side": side,
        "each": each,
        "is_gradient": is_gradient,
    }
    shared = {"heads": sizes.heads, "groups": sizes.groups}
    shared |= {"targets": sizes.targets, "sources": sizes.sources}

    def stage(by_sources: bool, given: set[int]) -> Stage:
        heads, length = (sizes.groups, sizes.sources) if by_sources else sizes.scores[1:3]
        count = sizes.batch * heads * ceil_div(length, side * each)
        more = {"by_sources": by_sources, "given": given}
        made = jobs.stage("attention_gpu", names | more, count, 0, **shared)
        threads = side * side
        return replace(
            made, global_size=(count * threads,), local_size=(threads,), helpers=tuple(helpers)
        )

    if not is_gradient:
        return (stage(False, wanted),)
    means = jobs.stage("attention_means", names, math.prod(sizes.scores[:3]), 0, **shared)
    passes = (False, wanted & {0, 3}), (True, wanted & {1, 2})
    return means, *(stage(*x) for x in passes if x[1])


def _rows_each(side: int, depth: int, local_memory: int) -> int:
    """A work-item has a square of scores with this many rows."""

    def fits(each: int) -> bool:
        block = side * each
        local_bytes = 4 * (block + 1) * (block + 2 * side) + 4
        return each * ceil_div(depth, side) <= _MOST_SUMS and local_bytes <= local_memory

    return next(filter(fits, (4, 2)), 1)
