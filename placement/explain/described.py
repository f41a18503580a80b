"""A plan as it is read back from its JSON: the fields of docs/plan-format.md that Python needs."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, NoReturn

from msgspec import Meta, Struct

from dataflow.support import limits, stored
from dataflow.support.stored import Count
from placement.explain.describe import FORMAT, VERSION

# Thirty thousand years either way, so that no sum of times is infinite.
Seconds = Annotated[float, Meta(ge=-1e12, le=1e12)]
# For a plan that credits no op, to name a fused kernel after the one that took its time.
_HEAVY_KINDS = re.compile("conv(?!ert)|matmul|pool")


class Device(Struct):
    name: str
    short_name: str
    model: str
    memory_limit: Count
    peak_bytes: Count
    compute_seconds: Seconds
    transfer_seconds: Seconds
    idle_seconds: Seconds
    rows: Count | None = None


class Type(Struct):
    dtype: str
    shape: list[Count]
    bytes: Count

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


class Asked(Struct):
    device: str
    soft: bool


class Reason(Struct):
    kind: str
    text: str
    related: str | None


class Sharding(Struct):
    kind: str


class Op(Struct):
    name: str
    kind: str
    type: Type | None
    inputs: list[str]
    forward: str | None
    request: Asked | None
    colocated_with: list[str]
    devices: list[int]
    reason: Reason
    backward: bool = False
    weight: str | None = None
    sharding: Sharding | None = None
    precision: str | None = None

    @property
    def is_gradient(self) -> bool:
        """The first release marked one only by its forward op."""
        return self.backward or self.forward is not None


class Credit(Struct):
    op: str
    share: Annotated[float, Meta(ge=0, le=1)]


class Step(Struct):
    kind: str
    ops: list[str]
    edge: int | None
    start: Seconds
    end: Seconds
    credit: list[Credit] = []
    collective: Count | None = None

    @property
    def moves_data(self) -> bool:
        return self.kind in ("send", "receive")


class Program(Struct):
    device: int
    steps: list[Step]


class Transfer(Struct):
    edge: int
    kind: str
    source: int | None
    destination: int | None
    op: str | None
    bytes: Count
    start: Seconds
    end: Seconds
    readers: list[str] = []
    microbatch: Count | None = None
    collective: Count | None = None


class Member(Struct):
    op: str
    bytes: Count


class Collective(Struct):
    kind: str
    members: Annotated[list[Member], Meta(min_length=1)]
    summed_on: list[int]

    @property
    def bytes(self) -> int:
        return sum(member.bytes for member in self.members)


class StepId(Struct):
    device: int
    step: int


class Described(Struct, dict=True):
    strategy: str | None
    costs: str
    predicted_seconds: Seconds
    devices: Annotated[list[Device], Meta(min_length=1, max_length=limits.DEVICES.most)]
    ops: list[Op]
    programs: list[Program]
    transfers: list[Transfer]
    critical_path: list[StepId]
    notes: tuple[str, ...] = ()
    collectives: list[Collective] = []

    @cached_property
    def by_name(self) -> dict[str, Op]:
        return {op.name: op for op in self.ops}

    @cached_property
    def readers(self) -> dict[str, list[Op]]:
        readers: dict[str, list[Op]] = {}
        for op in self.ops:
            for name in dict.fromkeys(op.inputs):
                readers.setdefault(name, []).append(op)
        return readers

    @cached_property
    def titles(self) -> dict[int, list[str | None]]:
        """By device and step, the one op that stands for it."""
        return {program.device: list(self._titles(program)) for program in self.programs}

    def credits(self, program: Program) -> Iterator[tuple[int, str, float]]:
        """Each step that computes, with an op that its time counts for, and which share of it."""
        for at, title in enumerate(self.titles[program.device]):
            if title and not (step := program.steps[at]).moves_data:
                yield from ((at, x.op, x.share) for x in step.credit or [Credit(title, 1.0)])

    def bucket(self, carrier: Step | Transfer) -> Collective | None:
        """The collective that it works for, if that has several members."""
        found = None if carrier.collective is None else self.collectives[carrier.collective]
        return found if found and len(found.members) > 1 else None

    def place(self, device: int | None) -> str:
        return "driver" if device is None else self.devices[device].short_name

    def where(self, op: Op) -> str:
        return ", ".join(map(self.place, op.devices))

    def _titles(self, program: Program) -> Iterator[str | None]:
        # An op is seen again where its partial results are added, which is light work.
        seen: set[str] = set()
        # Each micro-batch has a kernel of the same ops.
        known: dict[tuple[str, ...], str | None] = {}
        for step in program.steps:
            if step.credit:
                yield step.credit[0].op
                continue
            fresh = [self.by_name[x] for x in step.ops if x in self.by_name and x not in seen]
            heavy = (op.name for op in fresh if self._is_heavy(op))
            yield known.setdefault(tuple(step.ops), next(heavy, step.ops[-1] if step.ops else None))
            seen.update(step.ops)

    def _is_heavy(self, op: Op) -> bool:
        """A product's last part may be only a reshape, which then bears its name and kind."""
        parts = (self.by_name.get(x) for x in op.inputs if x.startswith(f"{op.name}/"))
        has_heavy_part = any(x and _HEAVY_KINDS.search(x.kind) for x in parts)
        return bool(_HEAVY_KINDS.search(op.kind)) and not has_heavy_part


def _check_references(plan: Described) -> None:
    lengths = {program.device: len(program.steps) for program in plan.programs}
    ends = (end for x in plan.transfers for end in (x.source, x.destination) if end is not None)
    devices = {*lengths, *ends, *(device for op in plan.ops for device in op.devices)}
    devices.update(device for x in plan.collectives for device in x.summed_on)
    carriers = [x.collective for x in plan.transfers]
    carriers += (step.collective for program in plan.programs for step in program.steps)
    if any(x is not None and x >= len(plan.collectives) for x in carriers):
        raise ValueError("it names a collective that it does not have")
    steps_exist = all(0 <= x.step < lengths.get(x.device, 0) for x in plan.critical_path)
    if not (steps_exist and devices <= set(range(len(plan.devices)))):
        raise ValueError("it names a device or a step that it does not have")
    if len(lengths) < len(plan.programs) or len(plan.by_name) < len(plan.ops):
        raise ValueError("it lists a device's program, or an op, twice")


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def parse(text: str, subject: object = "The plan") -> Described:
    with stored.decoding(subject):
        # The page is given this very text, and a browser reads only strict JSON.
        fields = json.loads(text, parse_constant=_refuse)
        plan = stored.convert(fields, Described, VERSION, subject)
        if fields.get("format") != FORMAT:
            raise ValueError(f"its `format` is not {FORMAT!r}")
        _check_references(plan)
    return plan
