"""Attention on a CPU, in the register tile that products use.

A vector's lanes are targets, so a softmax over the sources needs no operation across lanes, and
keys and values are packed as they lie. A job takes a block of targets through every block of
sources. Each panel of its targets first drops the sources whose weights are sure to be zero, be it
by an order, a mask or a bias.

A few targets would leave most lanes idle, so a decoder's step has a kernel with depth in its lanes.
"""

from __future__ import annotations

import math
from dataclasses import replace

from dataflow.ir.attention import AttentionOp, Change, FlashAttentionGrad, Sizes
from dataflow.support.symbolic.size import varies
from workers.codegen.attention.operands import has_slopes, template_names
from workers.codegen.contraction.packing import Packing
from workers.codegen.contraction.writer import written_out
from workers.codegen.cpu.tiles import Tile, round_up
from workers.codegen.jobs import Jobs
from workers.codegen.launch import ceil_div
from workers.codegen.source import Stage, render

# A multiple of any tile's rows and any vector's lanes. Its keys and scores fill a first cache.
_SOURCES = 96
# Packing a block of keys costs a few percent of this many targets' work on it.
_TARGETS = 128
# Deeper heads take half as many targets, to stay in the second cache.
_DEEP = 128
# A core does about this many multiply-adds in the time of streaming one element.
_MULTIPLIES_AN_ELEMENT = 8
_MOST_TURNS = 16
_MOST_IDLE = 0.15


def generate(jobs: Jobs) -> tuple[Stage, ...]:
    op, types = jobs.step.primitive, jobs.operand_types
    assert isinstance(op, AttentionOp)
    sizes, lanes = op.sizes(*types), min(max(jobs.target.vector_width, 4), 16)
    is_gradient = isinstance(op, FlashAttentionGrad)
    is_few = not varies(sizes.targets) and sizes.targets <= lanes // 2
    by_rows = is_few and not is_gradient and not op.drops
    kinds = {types[number].dtype for number in op.multiplicands}
    packing = Packing() if by_rows or len(kinds) > 1 else Packing.of(jobs.target, *[*kinds] * 2)
    helpers = {render("own_math.cl", name="exp", n=lanes): None}
    if op.drops:
        helpers[render("philox_words.cl", n=lanes)] = None
    tile = Tile(8 if lanes == 16 else 6, 2, lanes)
    block = _TARGETS // (2 if max(sizes.depth, sizes.value_depth) > _DEEP else 1)
    names = template_names(jobs, packing, lanes, helpers) | {
        "has_bias": any(step.change is Change.BIAS for step in op.steps),
        "has_slopes": has_slopes(op.steps),
        "block_targets": block,
        "block_sources": _SOURCES,
        "packing": packing,
        "tile": tile,
        "scalar": "float",
        "written_out": written_out,
        "multiply_add": packing.multiply_add,
    }
    work = math.prod(sizes.scores) * (sizes.depth + sizes.value_depth) // _MULTIPLIES_AN_ELEMENT
    shared = {"heads": sizes.heads, "groups": sizes.groups}
    shared |= {"targets": sizes.targets, "sources": sizes.sources}

    def stage(label: str, count: int, elements: int, **more: int) -> Stage:
        made = jobs.stage(label, names, count, elements, **shared, **more)
        return packing.used_by(replace(made, helpers=tuple(helpers)))

    heads = sizes.batch * sizes.heads
    if by_rows:
        return (stage("attention_rows", heads * sizes.targets, work * _MULTIPLIES_AN_ELEMENT),)
    if not is_gradient:
        return (stage("attention", heads * ceil_div(sizes.targets, block), work),)
    turns = _turns(sizes, jobs.target.compute_units)
    count = sizes.batch * sizes.groups * turns
    return tuple(
        stage("attention_gradient", count, 2 * work // turns, turn=turn, turns=turns)
        for turn in range(turns)
    )


def _turns(sizes: Sizes, cores: int) -> int:
    """A job adds to the gradients of its targets and of its sources, so no other may share either.

    Where groups of heads are too few for the cores, targets and sources are each dealt into so
    many parts, and as many launches pair them off in turn.
    """
    turns, count = 1, sizes.batch * sizes.groups

    def leaves_idle(jobs: int) -> bool:
        return jobs < (cores if varies(jobs) else (1 - _MOST_IDLE) * round_up(jobs, cores))

    while turns < min(cores, _MOST_TURNS) and leaves_idle(count * turns):
        if sizes.sources <= (2 * turns - 1) * _SOURCES:
            break
        turns *= 2
    return turns
