"""What a run's records show: measured steps, and the curves that diverged."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from placement.dashboard.records import Point, Timing
from placement.explain.described import Described
from placement.explain.profile import Profile
from placement.explain.trace import Share, Span, Trace


def measured(plan: Described, timings: Iterable[Timing]) -> Profile | None:
    lengths = {program.device: len(program.steps) for program in plan.programs}
    fitting = [x for x in timings if {d: len(rows) for d, rows in x.steps.items()} == lengths]
    return Profile(plan, [_trace(plan, timing) for timing in fitting]) if fitting else None


def _trace(plan: Described, timing: Timing) -> Trace:
    senders = {
        step.edge: (program.device, index)
        for program in plan.programs
        for index, step in enumerate(program.steps)
        if step.kind == "send"
    }
    steps = {device: list(rows) for device, rows in timing.steps.items()}
    receivers: dict[tuple[int, int | None], tuple[int, int]] = {}
    awaited: dict[tuple[int, int], tuple[int, int]] = {}
    for program in plan.programs:
        for index, step in enumerate(program.steps):
            if step.kind != "receive" or step.edge is None:
                continue
            start, end = steps[program.device][index]
            receivers[step.edge, program.device] = program.device, index
            sender = senders.get(step.edge)
            # Until the sender has sent, the receiver is idle. From then on the message is moving.
            if sender and (sent := steps[sender[0]][sender[1]][1]) > start:
                steps[program.device][index] = min(sent, end), end
                awaited[program.device, index] = sender
    transfers = []
    for transfer in plan.transfers:
        receiver = receivers.get((transfer.edge, transfer.destination))
        # Arrival shows only if the receiver was waiting. Otherwise it is the send that is known,
        # or for a feed the receive.
        first = senders.get(transfer.edge) or receiver
        last = receiver if receiver in awaited else first
        span = (
            (steps[first[0]][first[1]][0], steps[last[0]][last[1]][1]) if first and last else None
        )
        transfers.append(span or (0.0, 0.0))
    shares = [Share(0.0, 0.0, timing.seconds)] * len(plan.devices)
    for program in plan.programs:
        spans = list(zip(program.steps, steps[program.device], strict=True))
        busy = sum(end - start for _, (start, end) in spans)
        moving = sum(end - start for step, (start, end) in spans if step.moves_data)
        shares[program.device] = Share(busy - moving, moving, max(timing.seconds - busy, 0.0))
    return Trace(timing.seconds, steps, transfers, _critical_path(steps, awaited), shares)


def divergences(curves: Mapping[str, Sequence[Point]]) -> list[tuple[int, str]]:
    """The first step at which each curve was not finite, if any, and its tag."""
    firsts = {tag: next((x for x in each if x.mean is None), None) for tag, each in curves.items()}
    return sorted((x.step, tag) for tag, x in firsts.items() if x)


def _critical_path(
    steps: dict[int, list[Span]], awaited: dict[tuple[int, int], tuple[int, int]]
) -> list[tuple[int, int]]:
    """Back from the last step to end, crossing to a sender wherever its receiver had to wait."""
    last = [(spans[-1][1], device, len(spans) - 1) for device, spans in steps.items() if spans]
    path: dict[tuple[int, int], None] = {}
    here = max(last)[1:] if last else (0, -1)
    while here[1] >= 0 and here not in path:
        path[here] = None
        here = awaited.get(here, (here[0], here[1] - 1))
    return list(reversed(path))
