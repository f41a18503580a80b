"""A plan as plain data, in the format that docs/plan-format.md defines."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING, Any

from dataflow.core.shapes import TensorType
from dataflow.ir.nodes import Computation
from dataflow.support.gc_pause import collector_paused
from placement.cost.steps import Works
from placement.explain.credit import account
from placement.explain.distribution import Collective, collectives, shardings
from placement.explain.lifetimes import lifetimes, makers_of
from placement.explain.training import Training, training
from placement.placer.capacity import live_bytes
from placement.schedule.program import (
    ControlStep,
    Edge,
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
    repeats_of_steps,
)
from placement.sharding.expansion import with_collectives_expanded
from placement.topology import DRIVER

if TYPE_CHECKING:
    from placement.plan import Plan

FORMAT = "dataflow-plan"
VERSION = 1


@collector_paused()
def describe(plan: Plan) -> dict[str, Any]:
    topology, simulation = plan._topology, plan._simulation
    programs = {program.device: program for program in plan._schedule.programs}
    roles = training(plan._decisions.computation)
    work = _Programs(plan, roles)
    return {
        "format": FORMAT,
        "version": VERSION,
        "strategy": plan._decisions.strategy,
        "rivals": [vars(rival) for rival in plan._decisions.rivals],
        "notes": plan._decisions.notes,
        "costs": topology.basis,
        "predicted_seconds": simulation.seconds,
        "devices": [_device(plan, d, programs.get(d)) for d in range(len(topology.devices))],
        "ops": list(_ops(plan, roles)),
        "programs": list(work.programs()),
        "transfers": list(work.transfers()),
        "collectives": list(work.collectives()),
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
        "peak_flops": device.rates.flops,
        "peak_bfloat16_flops": device.rates.flops * device.rates.bfloat16_speed,
        "peak_bandwidth": device.rates.bytes_per_second,
        "memory_limit": device.memory,
        "peak_bytes": plan._schedule.peak_bytes(index),
        "variable_bytes": sum(buffer.nbytes for buffer in buffers if buffer.role is Role.VARIABLE),
        "compute_seconds": simulation.busy_seconds(index) - moving,
        "transfer_seconds": moving,
        "idle_seconds": simulation.seconds - simulation.busy_seconds(index),
        "rows": plan._rows[index] if plan._rows else None,
    }


def _ops(plan: Plan, roles: Training) -> Iterator[dict[str, Any]]:
    decisions = plan._decisions
    spread = dict(shardings(decisions.computation, decisions.placed)) if decisions.strategy else {}
    precisions = _precisions(decisions.placed)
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
            "backward": origin.is_backward,
            "update": name in roles.updating,
            "weight": roles.weights.get(name),
            "request": request
            and {"device": str(request.name), "soft": request.soft or decisions.soft},
            "colocated_with": [other.name for other in origin.colocated_with],
            "devices": list(decisions.devices_of(name)),
            "sharding": spread.get(name),
            "precision": precisions.get(name),
            "recomputed": name in decisions.recomputed,
            "reason": {"kind": reason.kind, "text": reason.text, "related": reason.related},
            "alternatives": [vars(alternative) for alternative in reason.alternatives],
        }


def _precisions(placed: Computation) -> dict[str, str]:
    """The type in which each op's products take their operands."""
    return {
        node.origin.name: str(node.inputs[operands[0]].type.dtype)
        for node in placed.nodes
        if (operands := node.primitive.multiplicands)
    }


class _Programs:
    """The steps, the values that they make, and the messages and collectives between them."""

    def __init__(self, plan: Plan, roles: Training) -> None:
        self._plan, self._edges, decisions = plan, plan._schedule.edges, plan._decisions
        self._lives = {x.device: lifetimes(x, self._edges) for x in plan._schedule.programs}
        self._arrivals = {(x.received, d): x for d, each in self._lives.items() for x in each}
        every = [x for each in self._lives.values() for x in each]
        self._microbatches = {x.received: x.microbatch for x in every} | {
            edge: x.microbatch for x in every for edge in x.sent
        }
        self._account, self._works = cache(account), Works()
        self._collectives: list[Collective] = []
        if decisions.strategy:
            placed = with_collectives_expanded(decisions.placed, plan._topology)
            self._collectives = collectives(decisions.computation, placed)
        numbered = list(enumerate(self._collectives))
        self._messages = {x: n for n, each in numbered for x in each.messages}
        # The last member's own value bears the bucket's name too, but is smaller.
        self._packed = {
            (each.op, nbytes): n
            for n, each in numbered
            for nbytes in each.values
            if (each.op, nbytes) not in each.members
        }
        self._roles = roles

    def programs(self) -> Iterator[dict[str, Any]]:
        for program in self._plan._schedule.programs:
            steps, tensors = list(self._steps(program)), list(self._tensors(program))
            yield {"device": program.device, "steps": steps, "tensors": tensors}

    def transfers(self) -> Iterator[dict[str, Any]]:
        for edge in self._edges:
            for destination in edge.destinations:
                if edge.type is None:
                    kind = "signal"
                elif edge.source == DRIVER:
                    kind = "feed"
                else:
                    kind = "fetch" if destination == DRIVER else "tensor"
                arrival = self._arrivals.get((edge.index, destination))
                yield {
                    "edge": edge.index,
                    "kind": kind,
                    "source": None if edge.source == DRIVER else edge.source,
                    "destination": None if destination == DRIVER else destination,
                    "op": edge.op or None,
                    "type": _type(edge.type),
                    "bytes": edge.repeats * edge.nbytes,
                    "readers": list(arrival.readers if arrival else ()),
                    "microbatch": self._microbatches.get(edge.index),
                    "collective": self._carried(edge),
                    **self._plan._simulation.messages[edge.index, destination]._asdict(),
                }

    def collectives(self) -> Iterator[dict[str, Any]]:
        # In a relay, the one device that adds sends the sum back where the first term lay.
        relays = {self._carried(x): x.source for x in self._edges if x.reuses is not None}
        for number, x in enumerate(self._collectives):
            yield {
                "kind": x.kind,
                "members": [{"op": op, "bytes": nbytes} for op, nbytes in x.members],
                "summed_on": [relays[number]] if number in relays else x.summed_on,
            }

    def _carried(self, edge: Edge) -> int | None:
        is_between_devices = DRIVER not in (edge.source, *edge.destinations)
        return self._messages.get((edge.op, edge.nbytes)) if is_between_devices else None

    def _steps(self, program: Program) -> Iterator[dict[str, Any]]:
        spans = self._plan._simulation.steps[program.device]
        rows = zip(spans, live_bytes(program), repeats_of_steps(program.steps), strict=True)
        for step, (span, held, (repeats, _)) in zip(program.steps, rows, strict=True):
            kind, ops, edge, more = "commit", [], None, {}
            if isinstance(step, Launch):
                kind, ops, more = "launch", list(step.ops), self._launch(step, repeats)
            elif isinstance(step, HostCall):
                kind, ops = "host", list(step.ops)
            elif isinstance(step, Send | Recv):
                kind, edge = "send" if isinstance(step, Send) else "receive", step.edge
                ops = [self._edges[edge].op] if self._edges[edge].op else []
            elif isinstance(step, ReceiveFirst):
                kind = "receive"
            elif isinstance(step, ControlStep | Undo):
                kind, ops = "control", list(step.ops) if isinstance(step, Repeat | Select) else []
            fields = {"kind": kind, "ops": ops, "edge": edge, **span._asdict(), "live_bytes": held}
            yield fields | more

    def _launch(self, launch: Launch, repeats: int) -> dict[str, Any]:
        about, makers = self._account(launch.kernel), makers_of(launch)
        shares: dict[str, float] = defaultdict(float)
        packed = None
        for at, share in about.parts:
            made = makers[at], launch.kernel.body[at].type.nbytes
            bucket = self._packed.get(made) if about.is_light else None
            members = [(makers[at], 1)] if bucket is None else self._collectives[bucket].members
            total = sum(nbytes for _, nbytes in members)
            for op, nbytes in members:
                shares[op] += share * nbytes / total
            packed = packed if bucket is None else bucket
        times = repeats / (launch.division.parts if launch.division else 1)
        read = self._works(launch).nbytes
        credit = sorted(shares.items(), key=lambda pair: -pair[1])
        return {
            "credit": [{"op": op, "share": round(share, 6)} for op, share in credit],
            "microbatch": launch.microbatch,
            "collective": packed,
            "flops": round(about.flops * times),
            "bytes": round(read * times),
            "precision": about.precision,
        }

    def _tensors(self, program: Program) -> Iterator[dict[str, Any]]:
        origins, homes = self._plan._decisions.origins, self._plan._schedule.homes
        throughout = {"microbatch": None, "first": 0, "last": len(program.steps) - 1}
        for buffer in program.buffers:
            if (name := buffer.variable) is not None:
                type = homes[name].type if name in homes else None
                type = buffer.region.of(type) if type and buffer.region else type
                kind = "state" if name in self._roles.updating else "variable"
                kind = "gradient" if name in self._roles.kept_gradients else kind
                yield {"op": name, "kind": kind, **_sized(type, buffer.nbytes), **throughout}
        if constants := sum(x.nbytes for x in program.buffers if x.role is Role.CONSTANT):
            yield {"op": None, "kind": "constant", **_sized(None, constants), **throughout}
        for life in self._lives[program.device]:
            if life.is_scratch or life.op not in origins:
                kind = "scratch"
            elif life.received is not None and self._edges[life.received].source == DRIVER:
                kind = "input"
            elif origins[life.op].is_backward:
                kind = "gradient"
            elif life.op in homes and life.op not in self._roles.updating:
                kind = "gathered"
            else:
                kind = "update" if life.op in self._roles.updating else "activation"
            when = {"microbatch": life.microbatch, "first": life.first, "last": life.last}
            type = None if life.is_scratch else life.type
            yield {"op": life.op, "kind": kind, **_sized(type, life.type.nbytes), **when}


def _sized(type: TensorType | None, nbytes: int) -> dict[str, Any]:
    return _type(type) or {"dtype": None, "shape": None, "bytes": nbytes}


def _type(type: TensorType | None) -> dict[str, Any] | None:
    if type is None:
        return None
    return {"dtype": str(type.dtype), "shape": list(type.shape), "bytes": type.nbytes}
