"""One step of a plan, predicted or measured, in the same terms: who worked, and who waited."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from placement.explain.described import Described, Op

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
