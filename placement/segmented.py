"""The plan of a run that is several segments, each with a Plan of its own."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from dataflow.core.origin import Origin
from dataflow.core.tensor import Operation, Tensor
from placement.explain.describe import describe
from placement.explain.reasons import duration
from placement.plan import Plan, Transfer


@dataclass(frozen=True)
class Part:
    plan: Plan
    times: int  # in a run; 0 for a branch other than the first


@dataclass(frozen=True, eq=False, repr=False)
class SegmentedPlan(Plan):
    """As a Plan, it is that of the segment with most work, but it answers for the whole run.

    Where control flow depends on data, its totals are for one branch and one iteration.
    """

    _parts: tuple[Part, ...] = ()
    # The ops that no segment computes: each one's device, if it has one, and the reason.
    _others: Mapping[str, tuple[Origin, int | None, str]] = field(default_factory=dict)

    @property
    def predicted_seconds(self) -> float:
        return sum(part.times * part.plan.predicted_seconds for part in self._parts)

    @property
    def transfers(self) -> list[Transfer]:
        return [x for part in self._parts for x in part.plan.transfers * part.times]

    def device_of(self, tensor: Tensor | Operation | str) -> str:
        if numbers := self._computing(tensor):
            return self._parts[numbers[0]].plan.device_of(tensor)
        if other := self._other(tensor):
            return "" if other[1] is None else self._topology.name_of(other[1])
        return self._mentioning(tensor).device_of(tensor)

    def explain(self, tensor: Tensor | Operation | str | None = None) -> str:
        if tensor is None:
            return (
                f"The run is {len(self._parts)} segments, predicted to take "
                f"{duration(self.predicted_seconds)} in all. This is the one with most work.\n"
                f"{super().explain()}"
            )
        if numbers := self._computing(tensor):
            listed = ", ".join(str(number + 1) for number in numbers)
            return (
                f"{self._parts[numbers[0]].plan.explain(tensor)}\nIt is in "
                f"segment{'s' * (len(numbers) > 1)} {listed} of {len(self._parts)}."
            )
        if other := self._other(tensor):
            origin, device, reason = other
            where = ":" if device is None else f" runs on {self._topology.name_of(device)}."
            return f"{origin}{where} {reason}"
        return self._mentioning(tensor).explain(tensor)

    def to_json(self) -> str:
        """The plan of the segment with most work, and under "segments" those of all."""
        parts = [{"times": part.times, "plan": describe(part.plan)} for part in self._parts]
        main = next(x["plan"] for x, part in zip(parts, self._parts, strict=True) if self._is(part))
        assert isinstance(main, dict)
        return json.dumps({**main, "segments": parts}, allow_nan=False)

    def __repr__(self) -> str:
        programs = (x for part in self._parts for x in part.plan._schedule.programs)
        used = ", ".join(map(self._topology.short_name, sorted({x.device for x in programs})))
        return (
            f"<Plan: {len(self._parts)} segments on {used or 'no device'}, "
            f"{len(self.transfers)} transfers, predicted {duration(self.predicted_seconds)}>"
        )

    def _is(self, part: Part) -> bool:
        return part.plan._schedule is self._schedule

    def _computing(self, item: object) -> list[int]:
        """The segments in which the op has a device, or stands for an op that has."""
        name = _name(item)
        return [
            number
            for number, part in enumerate(self._parts)
            if name in (decisions := part.plan._decisions).origins
            and decisions.devices_of(name)
            and not (name in self._others and decisions.stand_in(name) != name)
        ]

    def _other(self, item: object) -> tuple[Origin, int | None, str] | None:
        return self._others.get(_name(item))

    def _mentioning(self, item: object) -> Plan:
        plans = (x.plan for x in self._parts if _name(item) in x.plan._decisions.origins)
        return next(plans, self._parts[0].plan)


def _name(item: object) -> str:
    return str(getattr(item, "name", item)).removesuffix(":0")
