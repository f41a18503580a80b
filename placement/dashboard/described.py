"""A plan as it is read back from its JSON: the fields of docs/plan-format.md that Python needs."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from functools import cached_property

import msgspec
from msgspec import Struct

from dataflow.errors import DataLossError
from placement.describe import FORMAT, VERSION

# Only for naming a fused kernel after the op that a person would blame for its time.
_HEAVY_KINDS = re.compile("conv(?!ert)|matmul|pool")


class Device(Struct):
    name: str
    short_name: str
    model: str
    memory_limit: int
    peak_bytes: int
    compute_seconds: float
    transfer_seconds: float
    idle_seconds: float
    rows: int | None = None


class Type(Struct):
    dtype: str
    shape: list[int]
    bytes: int

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


class Asked(Struct):
    device: str
    soft: bool


class Reason(Struct):
    kind: str
    text: str
    related: str | None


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


class Step(Struct):
    kind: str
    ops: list[str]
    edge: int | None
    start: float
    end: float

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
    bytes: int
    start: float
    end: float


class StepId(Struct):
    device: int
    step: int


class Described(Struct, dict=True):
    strategy: str | None
    costs: str
    predicted_seconds: float
    devices: list[Device]
    ops: list[Op]
    programs: list[Program]
    transfers: list[Transfer]
    critical_path: list[StepId]
    notes: tuple[str, ...] = ()

    @cached_property
    def by_name(self) -> dict[str, Op]:
        return {op.name: op for op in self.ops}

    @cached_property
    def titles(self) -> dict[int, list[str | None]]:
        """By device and step, the one op that stands for it."""
        return {program.device: list(self._titles(program)) for program in self.programs}

    def place(self, device: int | None) -> str:
        return "driver" if device is None else self.devices[device].short_name

    def where(self, op: Op) -> str:
        return ", ".join(map(self.place, op.devices))

    def _titles(self, program: Program) -> Iterator[str | None]:
        # An op is seen again where its partial results are added, which is light work.
        seen: set[str] = set()
        for step in program.steps:
            fresh = [self.by_name[x] for x in step.ops if x in self.by_name and x not in seen]
            heavy = (op.name for op in fresh if _HEAVY_KINDS.search(op.kind))
            yield next(heavy, step.ops[-1] if step.ops else None)
            seen.update(step.ops)


def _check_references(plan: Described) -> None:
    lengths = {program.device: len(program.steps) for program in plan.programs}
    ends = (end for x in plan.transfers for end in (x.source, x.destination) if end is not None)
    devices = {*lengths, *ends, *(device for op in plan.ops for device in op.devices)}
    steps_exist = all(0 <= x.step < lengths.get(x.device, 0) for x in plan.critical_path)
    if not (steps_exist and devices <= set(range(len(plan.devices)))):
        raise ValueError("it names a device or a step that it does not have")


def parse(text: str) -> Described:
    try:
        fields = json.loads(text)
        if (fields["format"], fields["version"]) != (FORMAT, VERSION):
            raise DataLossError(
                f"The plan has version {fields['version']} of the format, and this is the reader "
                f"of version {VERSION}. Upgrade dataflow-cl."
            )
        plan = msgspec.convert(fields, Described)
        _check_references(plan)
        return plan
    except (ValueError, LookupError, TypeError, msgspec.ValidationError) as error:
        raise DataLossError(f"The plan's file is damaged or half written: {error}.") from None
