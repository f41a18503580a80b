"""Predicts one steady run of a Schedule, step by step.

A step starts once its device has finished the one before, its message has arrived, and the
processors that it needs are free: devices that share a core or a GPU take turns on it, and
messages take turns on a shared link. Times are seconds from the call of `run`. A step or a message
in a loop is played once, and takes as long as all its iterations do.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from itertools import permutations
from typing import NamedTuple

from placement.cost.steps import LaunchTimes, evicted_share, step_seconds
from placement.schedule.feeds import carried_feeds
from placement.schedule.program import Edge, Launch, ReceiveFirst, Recv, Send, repeats_of_steps
from placement.schedule.schedule import Schedule
from placement.schedule.trees import Tree, sending_seconds
from placement.topology import DRIVER, Link, Topology

# In place of an edge, for a device that waits for whichever signals come first.
_ANY_SIGNAL = -1


class Span(NamedTuple):
    start: float
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start


class StepId(NamedTuple):
    device: int
    step: int


@dataclass(frozen=True)
class Simulation:
    seconds: float
    # By device, then step. A receive's span is its copy alone: waiting is the gap before it.
    steps: Mapping[int, list[Span]]
    # By edge and destination: from sending to arrival.
    messages: Mapping[tuple[int, int], Span]
    critical_path: tuple[StepId, ...]

    def busy_seconds(self, device: int) -> float:
        return sum(span.seconds for span in self.steps.get(device, ()))


def simulate(schedule: Schedule, topology: Topology) -> Simulation:
    return _Simulator(schedule, topology).run()


def steady_seconds(schedule: Schedule, topology: Topology) -> float:
    """The time from one run to the next in a long loop, which overlapping steps shorten."""
    if schedule.overlap is None:
        return simulate(schedule, topology).seconds
    rates = []
    for step in schedule.overlap.steps:
        waited = simulate(step.pull, topology).seconds + simulate(step.push, topology).seconds
        rates.append((1 / (waited + simulate(step.compute, topology).seconds), waited))
    at_once = sorted(rates, reverse=True)[: schedule.overlap.max_staleness + 1]
    # The servers and the driver take pulls and pushes one at a time.
    load = sum(rate * waited for rate, waited in at_once)
    return max(load, 1) / sum(rate for rate, _ in at_once)


class _Simulator:
    def __init__(self, schedule: Schedule, topology: Topology) -> None:
        self._topology, self._times = topology, LaunchTimes(schedule.programs, topology)
        self._programs = {program.device: program for program in schedule.programs}
        self._tree = schedule.start_tree or Tree(DRIVER, {DRIVER: tuple(self._programs)})
        self._repeats = {x.device: repeats_of_steps(x.steps) for x in schedule.programs}
        self._edges = {edge.index: edge for edge in schedule.edges}
        self._steps: dict[int, list[Span]] = {device: [] for device in self._programs}
        self._messages: dict[tuple[int, int], Span] = {}
        self._senders: dict[int, StepId] = {}
        # The step whose end let each step start.
        self._causes: dict[StepId, StepId | None] = {}
        self._processors: dict[str, tuple[float, StepId | None]] = defaultdict(lambda: (0.0, None))
        self._media: dict[Hashable, float] = defaultdict(float)
        self._ready: list[tuple[float, int, StepId | None]] = []
        # Devices that await a message not yet sent, each as it was when it began to wait.
        self._waiting: dict[tuple[int, int], tuple[float, int, StepId | None]] = {}
        # The workers that were not among the first. The run does not wait for them.
        self._dropped: set[int] = set()
        on_cores = [(index, x) for index, x in enumerate(topology.devices) if x.uses_host_memory]
        self._neighbours: dict[int, list[int]] = defaultdict(list)
        for (index, one), (other, two) in permutations(on_cores, 2):
            if one.host == two.host and one.processors.isdisjoint(two.processors):
                self._neighbours[index].append(other)

    def run(self) -> Simulation:
        overhead = self._topology.driver.run_seconds + self._refilling()
        fetches = [edge for edge in self._edges.values() if DRIVER in edge.destinations]
        now = self._start(overhead / 2)
        while self._ready:
            self._advance(*heapq.heappop(self._ready))
        reported, last = self._report(DRIVER)
        now, last = (reported, last) if reported > now else (now, None)
        now = max([now, *(self._messages[edge.index, DRIVER].end for edge in fetches)])
        path = []
        while last is not None:
            path.append(last)
            last = self._causes[last]
        seconds = now + self._copying(fetches) + overhead / 2
        return Simulation(seconds, self._steps, self._messages, tuple(reversed(path)))

    def _refilling(self) -> float:
        """What the driver and the workers lose to the tensors that pass through their caches."""
        topology = self._topology
        return topology.driver.refill_seconds * evicted_share(
            program
            for device, program in self._programs.items()
            if topology.devices[device].uses_host_memory and not topology.task_of(device)
        )

    def _start(self, now: float) -> float:
        """Send the order and the feeds down the tree. Gives the time when the driver is done."""
        topology, tree, edges = self._topology, self._tree, list(self._edges.values())
        carried = carried_feeds(edges, tree, joins=True)
        now += self._copying(
            {x.index: x for top in tree.below(DRIVER) for x in carried[top]}.values()
        )
        # When each party has the order, and when it has the feeds to pass on.
        heard, fed = {DRIVER: now}, {DRIVER: now}
        for parent, children in tree.children.items():
            for child in children:
                heard[parent] += sending_seconds(topology, parent, child)
                link = topology.link(parent, child)
                heard[child] = fed[child] = heard[parent] + link.latency
                # Within a host, they are in its slots already.
                is_there = parent != DRIVER and topology.task_of(parent) == topology.task_of(child)
                for edge in carried[child]:
                    sent = fed[parent]
                    arrival = sent if is_there else self._carry(link, edge, sent)
                    fed[child] = max(fed[child], arrival)
                if tree.below(child):
                    heard[child] = fed[child] = fed[child] + link.handling_seconds
        for edge in (edge for edge in edges if edge.source == DRIVER):
            self._messages.update(((edge.index, x), Span(now, fed[x])) for x in edge.destinations)
        for device in self._programs:
            heapq.heappush(self._ready, (heard[device], device, None))
        return heard[DRIVER]

    def _report(self, party: int) -> tuple[float, StepId | None]:
        """When it knows that it and all below it have ended, and the step that ended last."""
        arrivals = []
        for child in set(self._tree.below(party)) - self._dropped:
            (ended, step), link = self._report(child), self._topology.link(child, party)
            # The driver's part in a report is among its costs for each device.
            handling = 0.0 if party == DRIVER else link.handling_seconds
            arrivals.append((ended + handling + link.latency, handling, step))
        spans = self._steps.get(party)
        now, last = (spans[-1].end, StepId(party, len(spans) - 1)) if spans else (0.0, None)
        for arrival, handling, step in sorted(arrivals, key=lambda each: each[0]):
            now, last = max(now, arrival) + handling, step if arrival > now else last
        return now, last

    def _advance(self, now: float, device: int, cause: StepId | None) -> None:
        """Start the device's next step if it can start now, and otherwise put it off."""
        program, spans = self._programs[device], self._steps[device]
        if len(spans) == len(program.steps):
            return
        here, step = StepId(device, len(spans)), program.steps[len(spans)]
        is_skipped = isinstance(step, Recv) and self._edges[step.edge].source in self._dropped
        if isinstance(step, ReceiveFirst) and not self._has_enough(step, now, device, cause):
            return
        if isinstance(step, Recv) and not is_skipped:
            if (message := self._messages.get((step.edge, device))) is None:
                self._waiting[step.edge, device] = now, device, cause
                return
            if message.end > now:
                heapq.heappush(self._ready, (message.end, device, self._senders.get(step.edge)))
                return
        processors = self._topology.devices[device].processors
        for processor in sorted(processors):
            free, user = self._processors[processor]
            if free > now:
                now, cause = free, user
        seconds = (
            0.0
            if is_skipped
            else step_seconds(step, program, self._edges, self._topology, self._times)
        )
        seconds *= self._repeats[device][here.step][0]
        end = now + seconds * (self._slowdown(device, now) if isinstance(step, Launch) else 1)
        spans.append(Span(now, end))
        self._causes[here] = cause
        self._processors.update(dict.fromkeys(processors, (end, here)))
        if isinstance(step, Send):
            self._senders[step.edge] = here
            self._post(self._edges[step.edge], end)
        heapq.heappush(self._ready, (end, device, here))

    def _has_enough(
        self, step: ReceiveFirst, now: float, device: int, cause: StepId | None
    ) -> bool:
        """Whether the first signals have arrived. If not, the device is put off until they may."""
        sent = [edge for edge in step.edges if (edge, device) in self._messages]
        first = sorted(sent, key=lambda edge: self._messages[edge, device].end)[: step.count]
        if len(first) < step.count:
            self._waiting[_ANY_SIGNAL, device] = now, device, cause
            return False
        if (arrival := self._messages[first[-1], device].end) > now:
            heapq.heappush(self._ready, (arrival, device, self._senders[first[-1]]))
            return False
        self._dropped = {self._edges[edge].source for edge in step.edges if edge not in first}
        return True

    def _slowdown(self, device: int, now: float) -> float:
        """Cores share caches and memory, so a kernel is slowed by those that run as it starts."""
        if self._topology.contention == 1 or not (neighbours := self._neighbours[device]):
            return 1.0
        waiting = {waiter for _, waiter in self._waiting}
        busy = sum(other not in waiting and self._has_work(other, now) for other in neighbours)
        return 1 + (self._topology.contention - 1) * busy / len(neighbours)

    def _has_work(self, device: int, now: float) -> bool:
        if device not in self._programs:
            return False
        spans = self._steps[device]
        return len(spans) < len(self._programs[device].steps) or spans[-1].end > now

    def _post(self, edge: Edge, now: float) -> None:
        for destination in edge.destinations:
            link = self._topology.link(edge.source, destination)
            self._messages[edge.index, destination] = Span(now, self._carry(link, edge, now))
            for awaited in (edge.index, _ANY_SIGNAL) if edge.type is None else (edge.index,):
                if (awaited, destination) in self._waiting:
                    heapq.heappush(self._ready, self._waiting.pop((awaited, destination)))

    def _carry(self, link: Link, edge: Edge, now: float) -> float:
        """When a message that is posted now arrives."""
        sent = now + edge.repeats * edge.nbytes / link.bytes_per_second
        if link.medium is not None:
            sent += max(self._media[link.medium] - now, 0.0)
            self._media[link.medium] = sent
        return sent + edge.repeats * link.latency

    def _copying(self, edges: Iterable[Edge]) -> float:
        driver = self._topology.driver
        return sum(driver.array_seconds + edge.nbytes / driver.bytes_per_second for edge in edges)
