"""One step of a plan, predicted or measured, in the same terms: who worked, and who waited."""

from __future__ import annotations

from dataclasses import dataclass

from placement.explain.described import Described

Span = tuple[float, float]


@dataclass(frozen=True)
class Share:
    """A device's seconds in a step. They add up to the step."""

    compute: float
    transfer: float
    idle: float


@dataclass(frozen=True)
class Trace:
    seconds: float
    # By device, then step. Waiting is the gap before a receive.
    steps: dict[int, list[Span]]
    transfers: list[Span]  # in the plan's order, from sending to arrival
    critical_path: list[tuple[int, int]]  # of devices and steps
    shares: list[Share]


def predicted(plan: Described) -> Trace:
    return Trace(
        plan.predicted_seconds,
        {x.device: [(step.start, step.end) for step in x.steps] for x in plan.programs},
        [(x.start, x.end) for x in plan.transfers],
        [(x.device, x.step) for x in plan.critical_path],
        [Share(x.compute_seconds, x.transfer_seconds, x.idle_seconds) for x in plan.devices],
    )
