"""A plan as plain data, in the format that docs/plan-format.md defines."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from dataflow.core.shapes import TensorType
from placement.placer.capacity import live_bytes
from placement.schedule.program import (
    ControlStep,
    HostCall,
    Launch,
    Program,
    ReceiveFirst,
    Recv,
    Repeat,
    Role,
    Select,
    Send,
    Undo,
)
from placement.topology import DRIVER

if TYPE_CHECKING:
    from placement.plan import Plan

FORMAT = "dataflow-plan"
VERSION = 1


def describe(plan: Plan) -> dict[str, Any]:
    topology, simulation = plan._topology, plan._simulation
    programs = {program.device: program for program in plan._schedule.programs}
    return {
        "format": FORMAT,
        "version": VERSION,
        "strategy": plan._decisions.strategy,
        "rivals": [vars(rival) for rival in plan._decisions.rivals],
        "notes": plan._decisions.notes,
        "costs": topology.basis,
        "predicted_seconds": simulation.seconds,
        "devices": [_device(plan, d, programs.get(d)) for d in range(len(topology.devices))],
        "ops": list(_ops(plan)),
        "programs": [
            {"device": device, "steps": list(_steps(plan, program))}
            for device, program in programs.items()
        ],
        "transfers": list(_transfers(plan)),
        "critical_path": [step._asdict() for step in simulation.critical_path],
    }


def _device(plan: Plan, index: int, program: Program | None) -> dict[str, Any]:
    device, simulation = plan._topology.devices[index], plan._simulation
    spans = zip(program.steps if program else (), simulation.steps.get(index, ()), strict=True)
    moving = sum(span.seconds for step, span in spans if isinstance(step, Send | Recv))
    buffers = program.buffers if program else ()
    return {
        "name": str(device.name),
        "short_name": plan._topology.short_name(index),
        "kind": device.kind,
        "driver": device.driver,
        "model": device.model,
        "host": device.host,
        "float64": device.float64,
        "memory_limit": device.memory,
        "peak_bytes": plan._schedule.peak_bytes(index),
        "variable_bytes": sum(buffer.nbytes for buffer in buffers if buffer.role is Role.VARIABLE),
        "compute_seconds": simulation.busy_seconds(index) - moving,
        "transfer_seconds": moving,
        "idle_seconds": simulation.seconds - simulation.busy_seconds(index),
        "rows": plan._rows[index] if plan._rows else None,
    }


def _ops(plan: Plan) -> Iterator[dict[str, Any]]:
    decisions = plan._decisions
    for name, origin in decisions.origins.items():
        op, reason = decisions.computation.ops.get(name), plan._reasons.of(name)
        request = origin.request
        yield {
            "name": name,
            "kind": origin.kind,
            "type": _type(op.type if op else None),
            "inputs": list(op.inputs if op else ()),
            "source": {"file": origin.file, "line": origin.line},
            "forward": origin.gradient_of,
            "request": request
            and {"device": str(request.name), "soft": request.soft or decisions.soft},
            "colocated_with": [other.name for other in origin.colocated_with],
            "devices": list(decisions.devices_of(name)),
            "recomputed": name in decisions.recomputed,
            "reason": {"kind": reason.kind, "text": reason.text, "related": reason.related},
            "alternatives": [vars(alternative) for alternative in reason.alternatives],
        }


def _steps(plan: Plan, program: Program) -> Iterator[dict[str, Any]]:
    spans, edges = plan._simulation.steps[program.device], plan._schedule.edges
    for step, span, held in zip(program.steps, spans, live_bytes(program), strict=True):
        kind, ops, edge = "commit", [], None
        if isinstance(step, Launch | HostCall):
            kind, ops = "launch" if isinstance(step, Launch) else "host", list(step.ops)
        elif isinstance(step, Send | Recv):
            kind, edge = "send" if isinstance(step, Send) else "receive", step.edge
            ops = [edges[edge].op] if edges[edge].op else []
        elif isinstance(step, ReceiveFirst):
            kind = "receive"
        elif isinstance(step, ControlStep | Undo):
            kind, ops = "control", list(step.ops) if isinstance(step, Repeat | Select) else []
        yield {"kind": kind, "ops": ops, "edge": edge, **span._asdict(), "live_bytes": held}


def _transfers(plan: Plan) -> Iterator[dict[str, Any]]:
    for edge in plan._schedule.edges:
        for destination in edge.destinations:
            if edge.type is None:
                kind = "signal"
            elif edge.source == DRIVER:
                kind = "feed"
            else:
                kind = "fetch" if destination == DRIVER else "tensor"
            yield {
                "edge": edge.index,
                "kind": kind,
                "source": None if edge.source == DRIVER else edge.source,
                "destination": None if destination == DRIVER else destination,
                "op": edge.op or None,
                "type": _type(edge.type),
                "bytes": edge.repeats * edge.nbytes,
                **plan._simulation.messages[edge.index, destination]._asdict(),
            }


def _type(type: TensorType | None) -> dict[str, Any] | None:
    if type is None:
        return None
    return {"dtype": str(type.dtype), "shape": list(type.shape), "bytes": type.nbytes}
