"""Turns choices into times: the score of an assignment, and list scheduling."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from statistics import fmean

from placement.placer.search.problem import NEVER, Flow, Problem, Solution


def evaluate(problem: Problem, devices: Sequence[int], order: Sequence[int]) -> Solution:
    tasks, inputs, arrivals = problem.tasks, problem.inputs, problem.arrivals
    lanes = [machine.lane for machine in problem.machines]
    free = [0.0] * len(lanes)
    starts, ends = [0.0] * len(tasks), [0.0] * len(tasks)
    for task in order:
        device = devices[task]
        start, routes = free[lanes[device]], arrivals[device]
        for producer, size in inputs[task]:
            latency, pace = routes[devices[producer]]
            arrival = ends[producer] + (latency + size * pace)
            if arrival > start:
                start = arrival
        starts[task] = start
        ends[task] = free[lanes[device]] = start + tasks[task].cost[device]
    makespan = max(free, default=0.0)
    score = makespan + sum(problem.machines[device].overhead for device in set(devices))
    score += sum(group.bias[devices[group.tasks[0]]] for group in problem.groups if group.bias)
    if problem.has_tolls:
        score += tolls(problem, problem.flows, devices)
    return Solution(tuple(devices), tuple(order), starts, makespan, score)


def tolls(problem: Problem, flows: Iterable[Flow], devices: Sequence[int]) -> float:
    paid = 0.0
    for flow in flows:
        source = devices[flow.producer]
        for destination in set(map(devices.__getitem__, flow.consumers)):
            if destination != source:
                paid += problem.routes[source][destination].toll
    return paid


def tails(problem: Problem, devices: Sequence[int], order: Sequence[int] | None) -> list[float]:
    """The longest path from each task's start to the end. With no order, no lane is ever busy."""
    tasks, outputs, arrivals = problem.tasks, problem.outputs, problem.arrivals
    lanes = [machine.lane for machine in problem.machines]
    following = [0.0] * len(lanes)
    result = [0.0] * len(tasks)
    for task in reversed(range(len(tasks)) if order is None else order):
        device = devices[task]
        longest = 0.0 if order is None else following[lanes[device]]
        for consumer, size in outputs[task]:
            latency, pace = arrivals[devices[consumer]][device]
            path = result[consumer] + latency + size * pace
            if path > longest:
                longest = path
        result[task] = following[lanes[device]] = longest + tasks[task].cost[device]
    return result


def lower_bound(problem: Problem) -> float:
    """No score is lower, on one device or spread evenly over several, at the best costs."""
    best = [min(task.cost) for task in problem.tasks]
    chain = best.copy()
    for task, inputs in enumerate(problem.inputs):
        chain[task] += max((chain[producer] for producer, _ in inputs), default=0.0)
    lanes = len({machine.lane for machine in problem.machines})
    first, *others = sorted(machine.overhead for machine in problem.machines)
    spread = max(*chain, sum(best) / lanes) + min(others, default=NEVER)
    biases = sum(min(group.bias) for group in problem.groups if group.bias)
    return min(sum(best), spread) + first + biases


def heft(problem: Problem) -> Solution | None:
    """By upward rank, each task where it ends first. None if memory runs out on the way.

    A source that costs nothing ends at once anywhere, so it lands with no regard to its readers.
    """
    routes = [r for s, row in enumerate(problem.routes) for d, r in enumerate(row) if s != d]
    latency = fmean([route.latency for route in routes] or [0.0])
    pace = fmean([route.pace for route in routes] or [0.0])
    rank = [0.0] * len(problem.tasks)
    for task in reversed(range(len(rank))):
        costs = [cost for cost in problem.tasks[task].cost if cost < NEVER]
        paths = (rank[consumer] + latency + size * pace for consumer, size in problem.outputs[task])
        rank[task] = sum(costs) / len(costs) + max(paths, default=0.0)
    return _list_schedule(problem, rank, {})


def reorder(problem: Problem, devices: Sequence[int]) -> Solution:
    """A good order for tasks whose devices are settled."""
    settled = dict(zip(problem.group_of, devices, strict=True))
    solution = _list_schedule(problem, tails(problem, devices, None), settled)
    assert solution is not None
    return solution


def _list_schedule(problem: Problem, rank: list[float], chosen: dict[int, int]) -> Solution | None:
    count = len(problem.tasks)
    lanes = [_Lane() for _ in problem.machines]
    lane_of = [lanes[machine.lane] for machine in problem.machines]
    room, arrivals = problem.capacity.copy(), problem.arrivals
    devices, starts, ends = [0] * count, [0.0] * count, [0.0] * count
    # The sort is stable, so a task of no cost still comes before its readers.
    ranked = sorted(range(count), key=rank.__getitem__, reverse=True)
    for task in ranked:
        index = problem.group_of[task]
        group, costs = problem.groups[index], problem.tasks[task].cost
        first = index not in chosen
        options = (
            [d for d in group.devices if group.memory <= room[d]] if first else [chosen[index]]
        )
        if not options:
            return None
        inputs = [(ends[p], devices[p], size) for p, size in problem.inputs[task]]
        best = NEVER
        for device in options:
            start, routes = 0.0, arrivals[device]
            for end, source, size in inputs:
                latency, pace = routes[source]
                arrival = end + (latency + size * pace)
                if arrival > start:
                    start = arrival
            price = costs[device] + (group.bias[device] if group.bias else 0.0)
            if start + price < best:
                start = lane_of[device].earliest(start, costs[device])
                if start + price < best:
                    best, devices[task], starts[task] = start + price, device, start
        device = chosen[index] = devices[task]
        if first:
            room[device] -= group.memory
        ends[task] = starts[task] + costs[device]
        lane_of[device].occupy(starts[task], ends[task])
    return evaluate(problem, devices, sorted(ranked, key=lambda task: (starts[task], ends[task])))


class _Lane:
    """The idle stretches of one lane, in order. The last has no end."""

    # Looking at every gap makes a schedule quadratic, and a late one is hardly better than the end.
    _GAPS_TRIED = 48

    def __init__(self) -> None:
        self._starts, self._ends = [0.0], [NEVER]

    def earliest(self, ready: float, cost: float) -> float:
        starts, ends = self._starts, self._ends
        if ready >= starts[-1]:
            return ready
        first = max(bisect_right(starts, ready) - 1, 0)
        for gap in range(first, min(first + self._GAPS_TRIED, len(starts))):
            start = starts[gap] if starts[gap] > ready else ready
            if start + cost <= ends[gap]:
                return start
        return starts[-1]

    def occupy(self, start: float, end: float) -> None:
        # Gaps of no length stay: a task of no cost fits there.
        gap = bisect_right(self._starts, start) - 1
        self._starts.insert(gap + 1, end)
        self._ends.insert(gap, start)
