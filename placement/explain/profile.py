"""A plan's figures over several steps. Every table and finding takes its numbers from here.

On a busy machine each step has a few kernels that stall, and they differ from step to step. So each
kernel has a median of its own, and an op's time is the sum of its kernels' medians.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from placement.explain.blocks import blocks
from placement.explain.described import Described
from placement.explain.trace import Span, Trace


class Spread(NamedTuple):
    """A median and the quartiles, each of which is one of the samples."""

    median: float = 0.0
    low: float = 0.0
    high: float = 0.0

    @classmethod
    def of(cls, samples: Iterable[float]) -> Spread:
        ordered = sorted(samples)
        return cls(*(ordered[at] for at in _ranks(len(ordered))))

    def plus(self, other: Spread, share: float = 1.0) -> Spread:
        return Spread(*(mine + share * theirs for mine, theirs in zip(self, other, strict=True)))


class Shares(NamedTuple):
    """A device's fractions of a step. In the rest it has not begun, or has finished."""

    compute: Spread
    transfer: Spread
    waiting: Spread  # for another device
    # The part of the first two by which its steps took longer than their medians.
    stalled: Spread


# What a device waits for: an edge, and the device that sends it.
Wait = tuple[int, int]


class Profile:
    def __init__(self, plan: Described, traces: Sequence[Trace]) -> None:
        self.plan, self.traces = plan, traces
        self.seconds = Spread.of(trace.seconds for trace in traces)
        # The step of median length. Averaging steps would give one that never happened.
        self.typical = next(x for x in traces if x.seconds == self.seconds.median)

    @cached_property
    def steps(self) -> dict[int, list[Spread]]:
        return {d: _lengths([x.steps[d] for x in self.traces]) for d in self.typical.steps}

    @cached_property
    def transfers(self) -> list[Spread]:
        return _lengths([trace.transfers for trace in self.traces])

    @cached_property
    def ops(self) -> dict[str, dict[int, Spread]]:
        """By op and device, the time of the kernels that count for it."""
        ops: dict[str, dict[int, Spread]] = defaultdict(dict)
        for program in self.plan.programs:
            device = program.device
            for at, op, share in self.plan.credits(program):
                ops[op][device] = ops[op].get(device, Spread()).plus(self.steps[device][at], share)
        return dict(ops)

    @cached_property
    def blocks(self) -> dict[str, dict[int, Spread]]:
        block_of = blocks(self.plan)
        found: dict[str, dict[int, Spread]] = {block: {} for block in block_of.values()}
        for op in filter(block_of.__contains__, self.ops):
            totals = found[block_of[op]]
            for device, spread in self.ops[op].items():
                totals[device] = totals.get(device, Spread()).plus(spread)
        return {block: totals for block, totals in found.items() if totals}

    def slowest(self, count: int) -> list[tuple[str, int, Spread]]:
        """The costliest ops, each on the device where it takes longest."""
        worst = [(op, *max(each.items(), key=lambda x: x[1])) for op, each in self.ops.items()]
        return sorted(worst, key=lambda x: -x[2].median)[:count]

    @cached_property
    def shares(self) -> list[Shares]:
        def stalls(trace: Trace, device: int) -> float:
            pairs = zip(trace.steps.get(device, ()), self.steps.get(device, ()), strict=True)
            return max(sum(end - start - usual.median for (start, end), usual in pairs), 0.0)

        def shares(device: int) -> Shares:
            return Shares(
                self.fraction([x.shares[device].compute for x in self.traces]),
                self.fraction([x.shares[device].transfer for x in self.traces]),
                self.fraction([sum(x.get(device, {}).values()) for x in self.waits]),
                self.fraction([stalls(x, device) for x in self.traces]),
            )

        return [shares(device) for device in range(len(self.plan.devices))]

    @cached_property
    def waits(self) -> list[dict[int, dict[Wait, float]]]:
        """For each trace and device, the gaps before what it receives from other devices."""
        sources = {x.edge: x.source for x in self.plan.transfers if x.source is not None}

        def gaps(trace: Trace) -> dict[int, dict[Wait, float]]:
            found: dict[int, dict[Wait, float]] = {}
            for program in self.plan.programs:
                free, mine = first_start(trace), found.setdefault(program.device, {})
                for step, span in zip(program.steps, trace.steps[program.device], strict=True):
                    if step.kind == "receive" and step.edge in sources:
                        mine[step.edge, sources[step.edge]] = max(span[0] - free, 0.0)
                    free = span[1]
            return found

        return list(map(gaps, self.traces))

    def fraction(self, seconds: Sequence[float]) -> Spread:
        """Of the step, given some seconds in each trace."""
        pairs = zip(seconds, self.traces, strict=True)
        return Spread.of(part / x.seconds if x.seconds > _INSTANT else 0.0 for part, x in pairs)


_INSTANT = 1e-9


def first_start(trace: Trace) -> float:
    return min((spans[0][0] for spans in trace.steps.values() if spans), default=0.0)


def _ranks(count: int) -> tuple[int, int, int]:
    return (count - 1) // 2, count // 4, count - 1 - count // 4


def _lengths(samples: Sequence[Sequence[Span]]) -> list[Spread]:
    spans = np.array(samples, float).reshape(len(samples), -1, 2)
    ordered = np.sort(spans[..., 1] - spans[..., 0], axis=0)
    return list(map(Spread._make, ordered[list(_ranks(len(samples)))].T.round(9).tolist()))
