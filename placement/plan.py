"""The Plan: one program per device, and the reason for each decision."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cached_property

from dataflow.core.tensor import Operation, Tensor
from dataflow.errors import BadTypeError, UnknownNameError
from dataflow.support.gc_pause import collector_paused
from dataflow.support.symbolic.example import Example, estimating
from dataflow.support.symbolic.size import binder
from placement.cost.simulate import Simulation, simulate, steady_seconds
from placement.explain import exports
from placement.explain.describe import describe
from placement.explain.described import parse
from placement.explain.reasons import Decisions, Reasons, duration
from placement.explain.summary import summary
from placement.placer.place import Placed
from placement.schedule.schedule import Schedule
from placement.topology import DRIVER, Topology

_SHARED = "Runs of other sizes share this plan. Its ways were compared at the first of those."


@dataclass(frozen=True)
class Transfer:
    """A tensor that goes from one device to another in each run."""

    source: str
    destination: str
    bytes: int
    op: str  # the op whose value it is


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """How a run is carried out, and why. `Session.plan` gives one."""

    _topology: Topology
    _schedule: Schedule
    # They may cover only two of the equal layers. `_decisions` has them all.
    _decided: Decisions
    _rows: tuple[int, ...] = ()
    # Where like groups were planned once: the first group's part, which is quicker to simulate.
    _first_group: tuple[Schedule, Topology] | None = field(default=None, kw_only=True)

    @cached_property
    def predicted_seconds(self) -> float:
        """The simulator's time for one whole steady `run`, feeds and fetches included."""
        if self._schedule.overlap:
            return steady_seconds(self._schedule, self._topology)
        return (simulate(*self._first_group) if self._first_group else self._simulation).seconds

    @property
    def transfers(self) -> list[Transfer]:
        """The tensors that go between devices. Feeds and fetches are not among them."""
        name_of = self._topology.name_of
        return [
            Transfer(name_of(edge.source), name_of(destination), edge.nbytes, edge.op)
            for edge in self._schedule.edges
            for destination in edge.destinations
            if edge.type is not None and DRIVER not in (edge.source, destination)
            for _ in range(edge.repeats)
        ]

    @property
    def shares(self) -> dict[str, int]:
        """Each device's rows of the batch. It is empty unless a strategy split one."""
        return {self._topology.name_of(device): rows for device, rows in enumerate(self._rows)}

    def device_of(self, tensor: Tensor | Operation | str) -> str:
        """The full name of the device that computes it, or of the first if several do.

        It is empty for an op that computes nothing, such as a `group`.
        """
        devices = self._decisions.devices_of(self._op_name(tensor))
        return self._topology.name_of(devices[0]) if devices else ""

    def explain(self, tensor: Tensor | Operation | str | None = None) -> str:
        """Where it runs and why, in a sentence or two. A line follows for each note on the plan.

        With no argument, it is a summary of the whole plan.
        """
        if tensor is None:
            return summary(parse(self.to_json()))
        name = self._op_name(tensor)
        devices = ", ".join(map(self._topology.name_of, self._decisions.devices_of(name)))
        where = f" runs on {devices}." if devices else ":"
        own = f"{self._decisions.origins[name]}{where} {self._reasons.of(name).text}"
        return "\n".join((own, *self._decisions.notes))

    def to_json(self) -> str:
        """All of the plan as JSON text: ops, reasons, programs, transfers and predictions."""
        return json.dumps(describe(self), allow_nan=False)

    def to_dot(self) -> str:
        """The ops and their devices as Graphviz source. Edges between devices give their bytes."""
        return exports.dot(parse(self.to_json()))

    def to_graphml(self) -> str:
        """The ops, their devices and their reasons as GraphML, for NetworkX, Gephi or yEd."""
        return exports.graphml(parse(self.to_json()))

    def _repr_html_(self) -> str:
        # Templates are slow to import, and workers load this module too.
        from placement.explain.notebook import as_html

        return as_html(parse(self.to_json()))

    def __repr__(self) -> str:
        used = ", ".join(self._topology.short_name(x.device) for x in self._schedule.programs)
        return (
            f"<Plan: {len(self._decisions.origins)} ops on {used or 'no device'}, "
            f"{len(self.transfers)} transfers, predicted {duration(self.predicted_seconds)}>"
        )

    @cached_property
    def _decisions(self) -> Decisions:
        return self._decided.for_all_layers()

    @cached_property
    def _simulation(self) -> Simulation:
        return simulate(self._schedule, self._topology)

    @cached_property
    def _reasons(self) -> Reasons:
        return Reasons(self._decisions, self.predicted_seconds)

    @property
    def _placed(self) -> Placed:
        return Placed(self._decided.placed, self._schedule, self._decided.choice)

    @collector_paused()
    def _at(self, sizes: Sequence[int]) -> Plan:
        """A plan with symbolic sizes, as it runs at these."""
        with Example(sizes), estimating():
            bind, shared = binder(sizes), self._decisions
        computation, placed = bind(shared.computation), bind(shared.placed)
        like_of = dict(zip(computation.nodes, shared.computation.nodes, strict=True))
        choice = shared.choice and shared.choice.repeated(computation, shared.colocations, like_of)
        remarks = (*map(str, bind(shared.remarks)), _SHARED)
        decisions = replace(
            shared, computation=computation, placed=placed, choice=choice, remarks=remarks
        )
        return Plan(self._topology, bind(self._schedule), decisions, bind(self._rows))

    def _op_name(self, item: object) -> str:
        origins = self._decisions.origins
        if isinstance(item, Tensor | Operation):
            origin = (item.op if isinstance(item, Tensor) else item)._origin
            known = origins.get(origin.name) is origin
            name = origin.name
        elif isinstance(item, str):
            name = item.removesuffix(":0")
            # PyTorch joins a module's path with dots.
            name = next(filter(origins.__contains__, (name, name.replace(".", "/"))), name)
            known = name in origins
        else:
            raise BadTypeError(f"Expected a name, or a graph's tensor or op, not {item!r:.80}.")
        if not known:
            within = [x for x in origins if x.startswith(name.replace(".", "/") + "/")]
            near = " or ".join(map(repr, within[:5] or get_close_matches(name, origins)))
            raise UnknownNameError(
                f"{name!r} takes no part in this plan." + (near and f" Did you mean {near}?")
            )
        return name

    def _placement_log(self) -> str:
        return "\n".join(
            f"{name} ({origin.kind}): {', '.join(map(self._topology.name_of, devices))}"
            for name, origin in self._decisions.origins.items()
            if (devices := self._decisions.devices_of(name))
        )
