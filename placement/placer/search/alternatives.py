"""What an answer would lose if one group of tasks ran on another device.

The figure is an estimate from the longest paths into and out of the moved tasks, which takes time
in proportion to the edges and not to their square.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right

from placement.placer.search.problem import Flow, Problem, Solution
from placement.placer.search.timing import tails, tolls


class Alternatives:
    def __init__(self, problem: Problem, solution: Solution) -> None:
        self._problem, self._solution = problem, solution
        self._devices = list(solution.devices)
        self._tails = tails(problem, solution.devices, solution.order)
        pairs = zip(problem.tasks, solution.devices, solution.starts, strict=True)
        self._ends = [start + task.cost[device] for task, device, start in pairs]
        self._place = {task: place for place, task in enumerate(solution.order)}
        # For each lane, the places in the order that its tasks have.
        self._lanes: list[list[int]] = [[] for _ in problem.machines]
        for task, place in self._place.items():
            self._lanes[problem.machines[self._devices[task]].lane].append(place)
        self._flows: list[set[Flow]] = [set() for _ in problem.groups]
        for flow in problem.flows:
            for task in (flow.producer, *flow.consumers):
                self._flows[problem.group_of[task]].add(flow)
        self._room = problem.capacity.copy()
        for group in problem.groups:
            self._room[self._devices[group.tasks[0]]] -= group.memory
        self._used = set(self._devices)

    def has_room(self, index: int, device: int) -> bool:
        group = self._problem.groups[index]
        return device in group.devices and group.memory <= self._room[device]

    def delay(self, index: int, device: int) -> float:
        """How much longer the run would take with group `index` there, preferences aside."""
        problem, devices = self._problem, self._devices
        tasks = problem.groups[index].tasks
        source, extra = devices[tasks[0]], -tolls(problem, self._flows[index], devices)
        for task in tasks:
            devices[task] = device
        extra += tolls(problem, self._flows[index], devices)
        longest = max(self._path_through(task) for task in tasks)
        for task in tasks:
            devices[task] = source
        if device not in self._used:
            extra += problem.machines[device].overhead
        return max(max(longest - self._solution.makespan, 0.0) + extra, 0.0)

    def _path_through(self, task: int) -> float:
        problem, devices, order = self._problem, self._devices, self._solution.order
        device = devices[task]
        lane, place = self._lanes[problem.machines[device].lane], self._place[task]
        before, after = bisect_left(lane, place), bisect_right(lane, place)
        start = self._ends[order[lane[before - 1]]] if before else 0.0
        rest = self._tails[order[lane[after]]] if after < len(lane) else 0.0
        for producer, size in problem.inputs[task]:
            latency, pace = problem.arrivals[device][devices[producer]]
            start = max(start, self._ends[producer] + latency + size * pace)
        for consumer, size in problem.outputs[task]:
            latency, pace = problem.arrivals[devices[consumer]][device]
            rest = max(rest, self._tails[consumer] + latency + size * pace)
        return start + problem.tasks[task].cost[device] + rest
