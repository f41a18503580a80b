"""Tunes briefly, by itself, the kinds of product that dominate a program.

For each it measures the few tiles that the estimates favour, and scales the others' estimates to
match. A kind gets one chance on each model of GPU, so a program that is run again tunes nothing.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import pyopencl as cl

from dataflow.errors import DataflowError
from dataflow.support.symbolic.example import estimating
from dataflow.support.symbolic.size import estimate
from placement.fusion.kernel import CONTRACTIONS, Kernel
from workers.backends import search, tuning
from workers.backends.tuning import Rates
from workers.codegen.functions import Stages
from workers.codegen.gpu.tiles import estimated_rate
from workers.codegen.source import Target

# No tile is begun after this long.
_SECONDS = 3.0
# Of a program's products, a kind must have this share, and be about a millisecond's work.
_SHARE = 0.1
_FLOPS = 2e10
_RIVALS = 3
_GROUPS_A_UNIT = 4


def is_worth_tuning(device: cl.Device) -> bool:
    """Not so a CPU that stands in for a GPU."""
    return not device.type & cl.device_type.CPU


def tuned(
    device: cl.Device, target: Target, kernels: Sequence[Kernel], stages: Sequence[Stages]
) -> Target:
    """The target, with rates for the dominant kinds that it had none for."""
    dominant = _dominant(kernels, stages)
    if not (kinds := [x for x in dominant if all(x != known for known, _, _ in target.rates)]):
        return target
    # A file that cannot be used may be a later release's, so it is left alone.
    if (tried := tuning.tried(device)) is None:
        return target
    deadline = time.monotonic() + _SECONDS
    found: Rates = ()
    for kind in (untried := [x for x in kinds if x not in tried]):
        if time.monotonic() < deadline:
            found += tuple(_rates(device, target, kind, dominant[kind], deadline))
    if untried:
        # With no cache folder they still serve this process.
        with suppress(OSError):
            tuning.add(device, found, untried)
    # Another worker may have measured the rest since this one began.
    found += tuple(x for x in tuning.load(device) if x[0] in kinds and x[0] in tried)
    return replace(target, rates=target.rates + found)


def _dominant(kernels: Sequence[Kernel], stages: Sequence[Stages]) -> dict[str, Sequence[str]]:
    """The heaviest kind comes first. Each has the ranked tiles of its heaviest kernel."""
    launches, choices = Counter(kernels), dict(zip(kernels, stages, strict=True))
    flops = {x: n * _flops(x) for x, n in launches.items() if choices[x][0][0].tiles}
    totals, ranked = Counter[str](), dict[str, Sequence[str]]()
    for kernel in sorted(flops, key=flops.__getitem__):
        first, _ = choices[kernel][0]
        totals[first.kind] += flops[kernel]
        ranked[first.kind] = first.tiles
    least = max(_SHARE * totals.total(), _FLOPS)
    return {kind: ranked[kind] for kind, total in totals.most_common() if total >= least}


@estimating()
def _flops(kernel: Kernel) -> int:
    steps = (step for _, step in kernel.find_all(*CONTRACTIONS))
    return sum(estimate(x.primitive.flops(x.type, *map(kernel.type_of, x.operands))) for x in steps)


def _rates(
    device: cl.Device, target: Target, kind: str, ranked: Sequence[str], deadline: float
) -> Iterator[tuple[str, str, float]]:
    method = search.method_of(target, kind)
    estimates = {x.name: estimated_rate(method, x) for x in search.candidates(target, kind)}
    measure = search.measurer(device, target, kind, _GROUPS_A_UNIT * target.compute_units)
    measured: dict[str, float] = {}
    for name in [x for x in ranked if x in estimates][:_RIVALS]:
        if time.monotonic() < deadline:
            # An error, such as a lack of memory, says nothing of the tile.
            with suppress(DataflowError):
                measured[name] = measure(name)
    if measured:
        # By the least, so that a tile wins on a guess only where its shape suits much better.
        scale = min((rate / estimates[x] for x, rate in measured.items() if rate > 0), default=1)
        rates = {name: scale * rate for name, rate in estimates.items()} | measured
        yield from ((kind, name, rate) for name, rate in rates.items() if rate > 0)
