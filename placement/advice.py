"""What a Session says once, unasked, about a plan that could be faster."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from dataflow.errors import DataflowError
from dataflow.ir.nodes import Computation
from dataflow.ir.repetition import size_of_whole
from dataflow.primitives.boundary import Feed
from dataflow.support.symbolic.example import estimating
from placement.explain.reasons import duration
from placement.pipeline import Options, make_plan
from placement.plan import Plan
from placement.strategies.mirrored import MirroredStrategy
from placement.topology import Topology

MakePlan = Callable[[Computation, Topology, Options], Plan]

_WORTH_SAYING = 0.75
# Planning a second time takes longer than many steps that are quicker than this.
_SHORTEST_STEP = 3e-3
# Planning a larger run twice takes longer than the advice is likely to save.
_MOST_NODES = 10_000


@estimating()
def advice(plan: Plan, options: Options, make_plan: MakePlan = make_plan) -> str | None:
    if plan._decided.recomputed:
        return f"{plan._decided.notes[-1]} A smaller batch or more memory would avoid that work."
    return mirroring_note(plan, options, make_plan)


def mirroring_note(plan: Plan, options: Options, make_plan: MakePlan = make_plan) -> str | None:
    decisions, topology = plan._decided, plan._topology
    computation, count = decisions.computation, len(topology.devices)
    if options.strategy or count == 1 or not plan._schedule.written:
        return None
    if size_of_whole(computation) > _MOST_NODES:
        return None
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
