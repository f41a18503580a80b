"""What a Session says once, unasked, about a plan that could be faster."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from dataflow.errors import DataflowError
from dataflow.primitives.boundary import Feed
from dataflow.support.symbolic.example import Example, current_example, estimating
from placement.explain.reasons import duration
from placement.pipeline import Options, make_plan
from placement.plan import Plan
from placement.strategies.mirrored import MirroredStrategy

_WORTH_SAYING = 0.75
# Planning a second time takes longer than many steps that are quicker than this.
_SHORTEST_STEP = 3e-3


def advice(
    plan: Plan, options: Options, remembered: Callable[[Plan, Callable[[], str]], str]
) -> str:
    """It is empty if there is none. `remembered` gives what the call gave for an equal plan."""
    if plan._decided.recomputed:
        return f"{plan._decided.notes[-1]} A smaller batch or more memory would avoid that work."
    if plan._decided.strategy or len(plan._topology.devices) == 1 or not plan._schedule.written:
        return ""
    return remembered(plan, lambda: mirroring_note(plan, options) or "")


def mirroring_note(plan: Plan, options: Options) -> str | None:
    example = current_example()
    # The guards of a plan that is only timed must not narrow the sizes that this one serves.
    with Example(example.sizes if example else ()), estimating():
        return _mirroring_note(plan, options)


def _mirroring_note(plan: Plan, options: Options) -> str | None:
    decisions, topology = plan._decided, plan._topology
    computation, count = decisions.computation, len(topology.devices)
    fed = (x for x in computation.nodes if isinstance(x.primitive, Feed) and x.type.rank)
    splits = any(len(decisions.colocations[x.origin.name].allowed) == count for x in fed)
    if not splits or plan.predicted_seconds < _SHORTEST_STEP:
        return None
    try:
        mirrored = make_plan(computation, topology, replace(options, strategy=MirroredStrategy()))
    except DataflowError:
        return None
    if mirrored.predicted_seconds > _WORTH_SAYING * plan.predicted_seconds:
        return None
    return (
        f"This step is predicted to take {duration(plan.predicted_seconds)}, and "
        f"{duration(mirrored.predicted_seconds)} with the batch split between the devices. For "
        "that, pass strategy=df.distribute.MirroredStrategy() to the Session."
    )
