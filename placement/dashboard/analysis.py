"""One step of a plan, predicted or measured, in the same terms: who worked, and who waited."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from placement.dashboard.described import Described, Op
from placement.dashboard.records import Timing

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


def measured(plan: Described, timings: Iterable[Timing]) -> Trace | None:
    """The timed step of median length. Averaging steps would give one that never happened."""
    lengths = {program.device: len(program.steps) for program in plan.programs}
    fitting = [x for x in timings if {d: len(rows) for d, rows in x.steps.items()} == lengths]
    if not fitting:
        return None
    timing = sorted(fitting, key=lambda x: x.seconds)[(len(fitting) - 1) // 2]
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


def edges(plan: Described) -> Iterator[tuple[Op, Op, int]]:
    """Each op and a reader of it, with the bytes that cross to the reader's devices."""
    sent: dict[str | None, list[tuple[int | None, int]]] = {}
    for transfer in plan.transfers:
        if transfer.kind == "tensor":
            sent.setdefault(transfer.op, []).append((transfer.destination, transfer.bytes))
    for reader in plan.ops:
        for source in filter(None, map(plan.by_name.get, dict.fromkeys(reader.inputs))):
            name = source.name
            if name not in sent and source.reason.kind == "merged":
                name = source.reason.related or name
            if name not in sent and source.inputs and set(reader.devices) - set(source.devices):
                # A view, such as a reshape, travels as the tensor that it is a view of.
                name = source.inputs[0]
            moved = sum(count for device, count in sent.get(name, ()) if device in reader.devices)
            yield source, reader, 0 if reader.reason.kind == "merged" else moved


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
