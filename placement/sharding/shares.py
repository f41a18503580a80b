"""Shares a batch between unlike devices, so that they finish together and each part fits.

A first guess comes from the arithmetic and each device's rates. The programs that it leads to are
then costed and weighed, and rows are moved until they agree. Nothing here reads a clock, so the
same topology always gives the same shares.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import takewhile

from dataflow.ir.nodes import Computation
from dataflow.support.symbolic.example import estimating
from dataflow.support.symbolic.size import estimate
from placement.cost.steps import LaunchTimes
from placement.schedule.build import build_schedule
from placement.schedule.program import Commit, Launch, Program, repeats_of_steps
from placement.sharding.expansion import with_collectives_expanded
from placement.sharding.layouts import Split
from placement.sharding.propagation import Propagation
from placement.topology import Topology
from placement.work import Work, op_factor

_MOST_TRIES = 6
# Predictions are no better than this, so closer finishing times are not worth another try.
_CLOSE_ENOUGH = 0.03
# A row too many delays the step by more on a slow device than on a fast one, and speeds are
# uncertain, so the slowest are meant to finish early by up to this share of the time.
_HEAD_START = 0.1


@estimating()
def balanced(
    shardings: Propagation,
    topology: Topology,
    rows: int,
    sharded: Callable[[Sequence[int]], Computation],
    lanes: int = 1,
) -> list[int]:
    """The rows of each device, or each group of `lanes`. `sharded` gives the run for such rows."""
    devices, sharing, rows = topology.devices, topology.time_sharing(), estimate(rows)
    work = Work(launches=0)
    for node in shardings.nodes:
        if shardings.of[node].cut:
            work.add(node.primitive, node.type, *node.operand_types)
            work.nbytes += node.type.nbytes
    work.nbytes += 1
    speeds = [rows / (work.seconds(x.rates) * n) for x, n in zip(devices, sharing, strict=True)]
    speeds = [min(speeds[d : d + lanes]) for d in range(0, len(devices), lanes)]
    allowed = [1 - _HEAD_START * (1 - speed / max(speeds)) for speed in speeds]
    speeds = [speed * share for speed, share in zip(speeds, allowed, strict=True)]
    limits = [rows] * len(speeds)
    shares = _within(limits, rows, speeds)
    everything = sum(estimate(node.type.nbytes) for node in shardings.nodes) * (len(devices) + 1)
    is_roomy = all(device.memory > everything for device in devices)
    is_even = len({device.memory for device in devices}) == 1
    if len(speeds) == 1 or ((is_roomy or is_even) and len(set(speeds)) == 1):
        return shares

    tried: dict[tuple[int, ...], tuple[float, float]] = {}
    weighed: dict[int, tuple[int, int]] = {}
    while tuple(shares) not in tried and len(tried) < _MOST_TRIES:
        seconds, over = dict[int, float](), 0
        placed = with_collectives_expanded(sharded(shares), topology)
        for program in build_schedule(placed, topology, lean=not is_roomy).programs:
            d, group = program.device, program.device // lanes
            if not (own := shares[group]):
                continue
            working = _working_seconds(program, topology) * sharing[d] / allowed[group]
            seconds[group] = max(seconds.get(group, 0), working)
            if (excess := estimate(program.nbytes) - devices[d].memory) > 0:
                fitting = _rows_that_fit(program, own, excess, weighed.get(d))
                limits[group] = min(limits[group], fitting)
                over += excess
            weighed[d] = own, estimate(program.nbytes)
        tried[tuple(shares)] = over, max(seconds.values(), default=0)
        if (
            not over
            and min(seconds.values(), default=0) >= (1 - _CLOSE_ENOUGH) * tried[tuple(shares)][1]
        ):
            break
        if sum(limits) < rows:
            break
        speeds = [shares[d] / seconds[d] if seconds.get(d) else x for d, x in enumerate(speeds)]
        shares = _within(limits, rows, speeds)
    return list(min(tried, key=tried.__getitem__))


def _within(limits: Sequence[int], rows: int, speeds: Sequence[float]) -> list[int]:
    """Rows in proportion to speed, but for the devices that reach their limits."""
    shares, free = list(limits), list(range(len(limits)))
    while True:
        split = Split.by_weights(0, rows, [speeds[d] for d in free])
        full = [d for piece, d in enumerate(free) if split.length(piece) > limits[d]]
        if not full:
            for piece, device in enumerate(free):
                shares[device] = split.length(piece)
            return shares
        rows -= sum(limits[d] for d in full)
        free = [d for d in free if d not in full]


def _working_seconds(program: Program, topology: Topology) -> float:
    times = LaunchTimes([program], topology)
    steps = takewhile(lambda step: not isinstance(step, Commit), program.steps)
    return sum(
        count * times(step, program.device) * op_factor(step.ops, topology)
        for step, (count, _) in zip(steps, repeats_of_steps(program.steps), strict=False)
        if isinstance(step, Launch)
    )


def _rows_that_fit(program: Program, rows: int, excess: int, before: tuple[int, int] | None) -> int:
    """By the bytes of a row: as two tries show them, or else as if all but state were rows."""
    state = sum(buffer.nbytes for buffer in program.buffers if buffer.variable is not None)
    per_row = (program.nbytes - state) / rows
    if (
        before
        and before[0] != rows
        and (slope := (program.nbytes - before[1]) / (rows - before[0])) > 0
    ):
        per_row = min(per_row, slope)
    return max(rows - math.ceil(excess / per_row), 0) if per_row else 0
