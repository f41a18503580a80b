"""Finds the plans that a run of several segments would use, without running any.

The run is traced with dummy values. Where those would decide the way, each
branch is tried, and a loop makes one iteration.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from dataflow.core.origin import Origin
from dataflow.core.shapes import TensorType
from dataflow.core.tensor import Operation
from dataflow.dtypes import string
from dataflow.errors import BadValueError, DataflowError, ResourceExhaustedError
from dataflow.flow.closures import immutable_closure, names_a_host
from dataflow.lowering.instructions import Branch, CallHost, Compute, LoopTest, Register
from dataflow.lowering.segment import Segment
from dataflow.lowering.segment_cache import Run
from dataflow.primitives.flow import Call
from dataflow.support.symbolic.size import bound
from placement.plan import Plan
from placement.segmented import Part, SegmentedPlan
from workers.planning.plans import Plans

_MOST_ROUND_TRIPS = 1000

_IN_DRIVER = "The driver works it out between segments, so it needs no device."
_CALLED = "It is a Python function, which that device's worker calls between two segments."
_UNPLANNED = "It is planned when a run reaches it, since the way there depends on data."


def outline(run: Run, plans: Plans) -> tuple[Plan, list[tuple[Segment, Plan]]]:
    """The plan of the whole, and that of each segment."""
    try:
        return _outline(run.fork(run.position, {}), plans)
    except ResourceExhaustedError:
        if not run.flattened.policy.on_workers or not run.flattened.code.has_forks:
            raise
    run.flattened = run.flattened.in_driver
    return _outline(run.fork(run.position, {}), plans)


def _outline(run: Run, plans: Plans) -> tuple[Plan, list[tuple[Segment, Plan]]]:
    if run.segment.end is None:
        plan = plans.described(plans.of(run.segment, run.segment.computation, run.sizes), run.sizes)
        return plan, [(run.segment, plan)]
    dry_run = _DryRun(run)
    times = dry_run.times
    # Earlier runs may have gone where dummy values do not lead.
    covered = {name for segment in times for name in segment.lowered.ops}
    for segment in run.flattened.segments() if dry_run.is_guess else ():
        if not covered.issuperset(segment.lowered.ops):
            covered.update(segment.lowered.ops)
            times[segment] += 0
    working = [segment for segment in times if segment.lowered.nodes] or list(times)[-1:]
    found = [(x, plans.described(plans.of(x, x.computation, x.sizes), x.sizes)) for x in working]
    parts = tuple(Part(plan, times[segment]) for segment, plan in found)
    others: dict[str, tuple[Origin, int | None, str]] = {}
    in_driver = {name for segment in times for name in segment.in_driver}
    for step in run.flattened.code.instructions:
        if isinstance(step, CallHost):
            call, is_free = step.op._primitive, not names_a_host(step.op._origin)
            assert isinstance(call, Call)
            stays = call.in_driver or (is_free and immutable_closure(call.wrapped) is None)
            device = None if stays else plans.device_for(step.op)
            for op in (step.op, *step.results):
                others[op.name] = op._origin, device, _IN_DRIVER if device is None else _CALLED
        elif isinstance(step, Compute) and step.op.name in in_driver:
            others[step.op.name] = step.op._origin, None, _IN_DRIVER
        elif isinstance(step, Compute) and step.op.name not in covered and dry_run.is_guess:
            others[step.op.name] = step.op._origin, None, _UNPLANNED
    for segment in times.keys() - working:
        for name, user_op in segment.lowered.ops.items():
            others.setdefault(name, (user_op.origin, None, _IN_DRIVER))
    main = max(parts, key=lambda part: max(part.times, 1) * part.plan.predicted_seconds).plan
    whole = SegmentedPlan(
        main._topology, main._schedule, main._decisions, main._rows, parts, others
    )
    return whole, found


class _DryRun:
    """A `SegmentRunner` that runs nothing."""

    def __init__(self, run: Run) -> None:
        self.times: Counter[Segment] = Counter()
        self.is_guess = False
        self._steps = run.flattened.code.instructions
        self._visits: Counter[int] = Counter()
        self._untried: list[tuple[Run, int, dict[Register, Any]]] = []
        self._follow(run, counted=True)
        while self._untried:
            earlier, position, changes = self._untried.pop()
            with suppress(DataflowError):
                self._follow(earlier.fork(position, changes), counted=False)

    def execute(self, segment: Segment, feeds: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return [_dummy(type) for type in bound(segment.lowered.fetch_types, segment.sizes)]

    def call(self, op: Operation, operands: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        assert isinstance(op._primitive, Call)
        step = next(x for x in self._steps if isinstance(x, CallHost) and x.op is op)
        declared = {number: output.outputs[0]._type for output, number in step.results.items()}
        if not all(type.is_fixed for type in declared.values()):
            raise BadValueError("Its shapes are known only once it has run.")
        unused = [type.with_shape(()) for type in op._primitive.results]
        return [_dummy(declared.get(number, type)) for number, type in enumerate(unused)]

    def _follow(self, run: Run, counted: bool) -> None:
        try:
            while counted or run.segment not in self.times:
                self.times[run.segment] += counted
                if run.segment.end is None:
                    return
                position = run.advance(self.execute(run.segment, run.feeds), self)
                run.registers.update(self._steered(run, position))
                run.go_to(position)
        except DataflowError:
            self.is_guess = True

    def _steered(self, run: Run, position: int) -> dict[Register, Any]:
        step = self._steps[position]
        self._visits[position] += 1
        visits = self._visits[position]
        if isinstance(step, LoopTest) and step.condition and run.segment.end == position:
            self.is_guess = True
            return {step.condition: np.array(not run.registers[step.counter] and visits < 100)}
        if isinstance(step, LoopTest) and visits > _MOST_ROUND_TRIPS:
            return {step.limit: np.array(0, np.int64)}
        if isinstance(step, Branch) and visits == 1 and run.segment.end == position:
            self.is_guess, selector = True, run.registers[step.selector]
            for number in range(len(step.branches)):
                choice = {step.selector: np.full_like(selector, number)}
                self._untried.append((run.fork(position, {}), position, choice))
        return {}


def _dummy(type: TensorType) -> np.ndarray:
    return np.full(type.shape, b"" if type.dtype is string else 1, type.dtype.dtype)
