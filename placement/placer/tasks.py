"""States a grouped computation on a topology as a problem for the search."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from dataflow.ir.nodes import Node
from dataflow.ir.regions import repeats_of
from dataflow.ir.repetition import Extension
from dataflow.primitives.boundary import Feed, Read, Write
from dataflow.primitives.sources import Constant
from dataflow.support.union_find import DisjointSets
from placement.placer.grouping import Grouping, Subgraph, is_local
from placement.placer.residence import Residence
from placement.placer.search.problem import NEVER, Flow, LinkCost, Machine, Problem, Task, total
from placement.targets.float64 import is_left_to_host
from placement.topology import Device, Rates, Topology
from placement.work import arithmetic_seconds, host_seconds, op_factor, staging_seconds

# What ignoring a hint costs, as a multiple of all the work: more than any speed could repay.
_HINT_WEIGHT = 100
# Smaller variables, such as step counts, are read all over a model and cost nothing to copy.
_SMALLEST_GLUED = 256
# Shared memory has no finite rate. A core copies about this much in the time of two messages.
_MOST_WAITING = 1 << 20


@dataclass(frozen=True)
class Terms:
    """How strictly a problem is put. The placer relaxes them until something fits."""

    # For each device. With None, memory is unlimited.
    room: tuple[float, ...] | None
    keep_hints: bool = True
    # Whether tasks weigh what they keep alive as well as their variables. That is an estimate.
    count_values: bool = True
    # Whether a variable shares a device with its readers and its gradient, so that no second
    # device spends memory on a copy of either.
    glue_variables: bool = False


class TaskGraph:
    def __init__(self, grouping: Grouping, topology: Topology, residence: Residence) -> None:
        self.grouping, self.topology, self.residence = grouping, topology, residence
        self._repeats = repeats_of(grouping.computation.nodes)
        self._seconds = [
            tuple(self._repeats.get(x.nodes[-1], 1) * seconds for seconds in self._seconds_of(x))
            for x in grouping.subgraphs
        ]
        self._variables = self._variables_by_task()
        self._largest = [
            max(
                x.type.nbytes
                for x in (*(subgraph.outputs or subgraph.nodes[-1:]), *subgraph.inputs)
            )
            for subgraph in grouping.subgraphs
        ]

    def problem(self, terms: Terms) -> Problem:
        devices = self.topology.devices
        room = terms.room or (math.inf,) * len(devices)
        ignoring = _HINT_WEIGHT * (sum(map(max, self._seconds)) + 1e-3)
        tasks, groups = [], self._glued_groups if terms.glue_variables else self._groups
        for task, subgraph in enumerate(self.grouping.subgraphs):
            colocation, variables = subgraph.colocation, self._variables[task]
            able = colocation.preferred if terms.keep_hints else colocation.allowed
            if terms.room:
                able = tuple(d for d in able if self.holds_tensors(task, devices[d]))
            cost = tuple(s if d in able else NEVER for d, s in enumerate(self._seconds[task]))
            biases = [
                tuple(self.residence.move_seconds(name, d) for d in range(len(devices)))
                for name in variables
                if name in self.residence.homes
            ]
            if not terms.keep_hints and colocation.hinted:
                kept = colocation.preferred
                biases.append(tuple(ignoring * (d not in kept) for d in range(len(devices))))
            memory = sum(variables.values()) + terms.count_values * self._value_bytes[task]
            tasks.append(Task(cost, memory, groups[task], total(biases) if biases else None))
        machines = (Machine(lane, room[d], self._overhead) for d, lane in enumerate(self._lanes))
        return Problem(tuple(machines), tuple(tasks), self._flows, self._routes)

    @cached_property
    def least_seconds(self) -> float:
        """The time on one device, less the launches: there, many tasks may share one kernel."""
        launches = [device.rates.launch_seconds for device in self.topology.devices]
        return sum(
            max(min(x - subgraph.work.launches * y for x, y in zip(row, launches, strict=True)), 0)
            for subgraph, row in zip(self.grouping.subgraphs, self._seconds, strict=True)
        )

    def holds_tensors(self, task: int, device: Device) -> bool:
        return self._largest[task] <= min(device.memory, device.largest_allocation)

    def _seconds_of(self, subgraph: Subgraph) -> tuple[float, ...]:
        devices = self.topology.devices
        if subgraph.nodes[0].primitive.host_only:
            return tuple(host_seconds(device, subgraph.work.nbytes) for device in devices)
        factor = op_factor((node.origin.name for node in subgraph.nodes), self.topology)
        return tuple(
            subgraph.work.seconds(device.rates) * factor
            + staging_seconds(device, subgraph.driver_bytes)
            + _float64_seconds(subgraph, device)
            for device in devices
        )

    def _variables_by_task(self) -> list[dict[str, int]]:
        """Each variable's bytes, under the first task that touches it."""
        variables: list[dict[str, int]] = [{} for _ in self.grouping.subgraphs]
        seen = set()
        for node, task in self.grouping.task_of.items():
            if isinstance(node.primitive, Read | Write) and node.primitive.variable not in seen:
                seen.add(node.primitive.variable)
                variables[task][node.primitive.variable] = node.type.nbytes
        return variables

    @cached_property
    def _value_bytes(self) -> list[int]:
        """What each task holds at the moment when one device would be fullest."""
        subgraphs, task_of = self.grouping.subgraphs, self.grouping.task_of
        held = [0] * len(subgraphs)
        for node, task in task_of.items():
            held[task] += node.type.nbytes * isinstance(node.primitive, Feed | Constant)
        made = {x: task for task, subgraph in enumerate(subgraphs) for x in subgraph.outputs}
        last_use: dict[Node, int] = {}
        for task in reversed(range(len(subgraphs))):
            nodes = subgraphs[task].nodes
            # Variables are updated last of all, so what an update reads lives to the end.
            now = len(subgraphs) if any(isinstance(x.primitive, Write) for x in nodes) else task
            for node in reversed(nodes):
                # What is not stored is computed again by each reader, from its own operands.
                until = now if node in made else max(now, last_use.get(node, 0))
                for x in node.inputs:
                    last_use[x] = max(last_use.get(x, 0), until)
        change = [0] * (len(subgraphs) + 2)
        for node, task in made.items():
            change[task] += node.type.nbytes
            change[last_use.get(node, task) + 1] -= node.type.nbytes
        live = list(accumulate(change))
        peak = live.index(max(live))
        for node, task in made.items():
            held[task] += node.type.nbytes * (task <= peak <= last_use.get(node, task))
        return held

    @cached_property
    def _groups(self) -> list[int]:
        together = DisjointSets(len(self.grouping.subgraphs))
        first: dict[object, int] = {}
        for task, subgraph in enumerate(self.grouping.subgraphs):
            for node in subgraph.nodes:
                colocation = self.grouping.colocations[node.origin.name]
                together.join(first.setdefault(colocation, task), task)
        for one, other in self._counterparts():
            together.join(one, other)
        return [together.find(task) for task in range(len(self.grouping.subgraphs))]

    def _counterparts(self) -> Iterator[tuple[int, int]]:
        """Tasks that do the same in neighbouring equal layers, and so must go together."""
        computation, subgraphs = self.grouping.computation, self.grouping.subgraphs
        if not computation.repetition:
            return
        for pair in Extension(computation.nodes, computation.repetition).counterparts():
            one, other = map(self.grouping.task_of.__getitem__, pair)
            asks_the_same = (
                subgraphs[one].colocation.preferred == subgraphs[other].colocation.preferred
            )
            if asks_the_same and not any(map(is_local, pair)):
                yield one, other

    @cached_property
    def _glued_groups(self) -> list[int]:
        groups, subgraphs = self._groups, self.grouping.subgraphs
        largest: dict[int, int] = {}
        for task, variables in enumerate(self._variables):
            for nbytes in variables.values():
                largest[groups[task]] = max(nbytes, largest.get(groups[task], _SMALLEST_GLUED))
        together = DisjointSets(len(groups))
        for flow in self._flows:
            for ends in ((flow.producer, consumer) for consumer in flow.consumers):
                one, other = (subgraphs[task].colocation.preferred for task in ends)
                if one == other and any(largest.get(groups[task]) == flow.size for task in ends):
                    together.join(groups[ends[0]], groups[ends[1]])
        return [together.find(group) for group in groups]

    @cached_property
    def _flows(self) -> tuple[Flow, ...]:
        subgraphs, task_of = self.grouping.subgraphs, self.grouping.task_of
        readers: dict[Node, list[int]] = {}
        for task, subgraph in enumerate(subgraphs):
            for node in subgraph.inputs:
                if not is_local(node) or node in subgraphs[task_of[node]].nodes:
                    readers.setdefault(node, []).append(task)
        return tuple(
            Flow(task_of[node], tuple(tasks), 0 if is_local(node) else self._bytes_sent(node))
            for node, tasks in readers.items()
        )

    def _bytes_sent(self, node: Node) -> int:
        """A flow pays a link's latency once, so that of further iterations counts as bytes."""
        repeats, link = self._repeats.get(node, 1), self.topology.default_link
        waiting = 2 * (link.latency + link.handling_seconds) * link.bytes_per_second
        return repeats * node.type.nbytes + int(min(waiting, _MOST_WAITING)) * max(repeats - 1, 0)

    @cached_property
    def _routes(self) -> tuple[tuple[LinkCost, ...], ...]:
        indices = range(len(self.topology.devices))
        return tuple(tuple(_route(self.topology, s, d) for d in indices) for s in indices)

    @cached_property
    def _lanes(self) -> list[int]:
        devices = self.topology.devices
        sharing = DisjointSets(len(devices))
        first: dict[str, int] = {}
        for index, device in enumerate(devices):
            for processor in device.processors:
                sharing.join(first.setdefault(processor, index), index)
        return [sharing.find(index) for index in range(len(devices))]

    @cached_property
    def _overhead(self) -> float:
        """Starting one more device and, where variables change, agreeing with it to commit."""
        link = self.topology.default_link
        writes = any(isinstance(node.primitive, Write) for node in self.grouping.task_of)
        agreeing = 2 * (link.latency + link.handling_seconds) * writes
        return self.topology.driver.device_seconds + agreeing


def _float64_seconds(subgraph: Subgraph, device: Device) -> float:
    """What a task costs besides, where the device leaves some of it to the host."""
    if device.float64 or not (left := [x for x in subgraph.nodes if is_left_to_host(x, device)]):
        return 0.0
    nbytes = max(sum(x.type.nbytes for x in (node, *node.inputs)) for node in left)
    return host_seconds(device, nbytes) + sum(arithmetic_seconds(x, Rates()) for x in left)


def _route(topology: Topology, source: int, destination: int) -> LinkCost:
    link = topology.link(source, destination)
    ends: Sequence[Device] = topology.devices[source], topology.devices[destination]
    staged = [device.rates for device in ends if not device.uses_host_memory]
    pace = 1 / link.bytes_per_second + sum(1 / rates.staging_bytes_per_second for rates in staged)
    drains = ends[0].rates.drain_seconds + sum(rates.drain_seconds for rates in staged)
    # A message occupies two devices, so among many it holds up only that share of the work.
    share = 2 / max(len(topology.devices), 2)
    return LinkCost(link.latency, pace, share * (2 * link.handling_seconds + drains))
