"""The problem files of `dataflow place`, and their answers."""

from __future__ import annotations

import graphlib
import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from dataflow.errors import InvalidArgumentError
from dataflow.support import limits, nest, stored
from placement.placer.search.problem import (
    NEVER,
    Flow,
    InfeasibleError,
    LinkCost,
    Machine,
    Problem,
    Task,
)
from placement.placer.search.solve import Budget, solve

VERSION = 1
# Far above any real figure, and low enough that no sum overflows.
_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e100)]


class _Device(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    memory: _Amount | None = None


class _Node(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    cost: list[_Amount | None]
    memory: _Amount | None = None
    colocate: str | int | None = None


class _Edge(msgspec.Struct, forbid_unknown_fields=True, rename={"source": "from"}):
    source: str
    to: str
    cost: _Amount = 0.0


class _Versioned(msgspec.Struct):
    # People write these files, so this one format may leave it out.
    version: stored.Version = 1


class _File(msgspec.Struct):
    devices: Annotated[list[_Device], msgspec.Meta(min_length=1)]
    nodes: list[_Node]
    edges: list[_Edge] = []


@dataclass(frozen=True)
class NamedProblem:
    problem: Problem
    devices: tuple[str, ...]
    nodes: tuple[str, ...]  # by task

    def answer(self, seconds: float) -> dict[str, Any]:
        # Enough moves to settle a small problem, which then need not wait for the clock.
        moves = 600 * len(self.nodes) ** 2
        try:
            solution = solve(self.problem, Budget(moves, seconds))
        except InfeasibleError as error:
            raise InvalidArgumentError(self._why_infeasible(error)) from None
        nodes = {
            self.nodes[task]: {
                "device": self.devices[solution.devices[task]],
                "start": _plain(solution.starts[task]),
            }
            for task in solution.order
        }
        return {"makespan": _plain(solution.makespan), "nodes": nodes}

    def _why_infeasible(self, error: InfeasibleError) -> str:
        machines, group = self.problem.machines, error.group
        if group is None:
            needed = math.fsum(task.memory for task in self.problem.tasks)
            verdict = "No placement fits" if error.proven else "No placement was found that fits"
            limited = [machine.memory for machine in machines if machine.memory < math.inf]
            return (
                f"{verdict} the devices' memory: the nodes need {needed:g} in all, and the "
                f"devices with a limit have {sum(limited):g}."
            )
        names = _listed([self.nodes[task] for task in group.tasks], ", ")
        subject = f"node {names}" if len(group.tasks) == 1 else f"the colocated nodes {names}"
        able = [m.memory for m, cost in zip(machines, group.cost, strict=True) if cost < NEVER]
        if not able:
            return f"No feasible device for {subject}: a cost is null on every device."
        return (
            f"No feasible device for {subject}: the memory needed is {group.memory:g}, and the "
            f"largest possible device has {max(able):g}."
        )


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!a:.80} is given twice")
    return found


def parse(data: bytes | bytearray) -> NamedProblem:
    """Read JSON in any of its encodings. What it raises has one line."""
    try:
        document = json.loads(data, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise limits.NESTING.passed_by("The JSON") from None
    except ValueError as error:
        raise InvalidArgumentError(f"Not valid JSON: {error}") from None
    try:
        stored.require_version(msgspec.convert(document, _Versioned).version, VERSION, "It")
        file = msgspec.convert(document, _File)
    except (msgspec.ValidationError, UnicodeError) as error:
        line = " ".join(str(error).split()).replace(">= 0.0", "that is not negative")
        raise InvalidArgumentError(f"Not a placement problem: {line:.400}") from None
    notes = {
        key: document[key] for key in document.keys() - {"version", "devices", "nodes", "edges"}
    }
    # Walking them holds them to the limit on nesting.
    nest.flatten(notes)
    # Other keys may hold notes, but a misspelt "edges" must not pass for a graph with none.
    if notes and "edges" not in document:
        raise InvalidArgumentError(f"There is no 'edges', but there is {min(notes)!a:.80}.")
    limits.DEVICES.check(len(file.devices), "The problem")
    limits.OPS.check(len(file.nodes), "The problem")
    _check_names(file)
    nodes = _in_order(file)
    index = {node.name: task for task, node in enumerate(nodes)}
    groups: dict[str | int, int] = {}
    tasks = tuple(
        Task(
            tuple(NEVER if cost is None else cost for cost in node.cost),
            node.memory or 0.0,
            None if node.colocate is None else groups.setdefault(node.colocate, len(groups)),
        )
        for node in nodes
    )
    machines = tuple(
        Machine(lane, math.inf if device.memory is None else device.memory)
        for lane, device in enumerate(file.devices)
    )
    flows = tuple(Flow(index[edge.source], (index[edge.to],), edge.cost) for edge in file.edges)
    routes = ((LinkCost(),) * len(machines),) * len(machines)
    devices = tuple(device.name for device in file.devices)
    return NamedProblem(Problem(machines, tasks, flows, routes), devices, tuple(index))


def _check_names(file: _File) -> None:
    devices, nodes = Counter(d.name for d in file.devices), Counter(n.name for n in file.nodes)
    for noun, counts in (("devices", devices), ("nodes", nodes)):
        for name, count in counts.items():
            if count > 1:
                raise InvalidArgumentError(f"{count} {noun} are named {_shown(name)}.")
    for node in file.nodes:
        if len(node.cost) != len(devices):
            raise InvalidArgumentError(
                f"Node {_shown(node.name)} needs one cost for each of the {len(devices)} devices, "
                f"and has {len(node.cost)}."
            )
    for edge in file.edges:
        for name in (edge.source, edge.to):
            if name not in nodes:
                raise InvalidArgumentError(
                    f"The edge from {_shown(edge.source)} to {_shown(edge.to)} names an unknown "
                    f"node, {_shown(name)}."
                )


def _in_order(file: _File) -> list[_Node]:
    sorter: graphlib.TopologicalSorter[str] = graphlib.TopologicalSorter()
    for node in file.nodes:
        sorter.add(node.name)
    for edge in file.edges:
        sorter.add(edge.to, edge.source)
    by_name = {node.name: node for node in file.nodes}
    try:
        return [by_name[name] for name in sorter.static_order()]
    except graphlib.CycleError as error:
        cycle = _listed(error.args[1], " -> ")
        raise InvalidArgumentError(f"The edges form a cycle: {cycle}.") from None


def _shown(name: str) -> str:
    return f"{name!r:.100}"


def _listed(names: Sequence[str], between: str) -> str:
    shown = list(map(_shown, names))
    return between.join(shown if len(shown) <= 8 else [*shown[:6], "...", shown[-1]])


def _plain(number: float) -> float:
    return int(number) if number < 2**53 and number.is_integer() else number
