"""First answers for the search to improve: whole devices, and consecutive stages."""

from __future__ import annotations

import heapq
import math
from collections import deque
from collections.abc import Sequence
from itertools import accumulate

from dataflow.support.union_find import DisjointSets
from placement.placer.search.problem import NEVER, Problem, Task, total


def fits(problem: Problem, devices: Sequence[int]) -> bool:
    held: list[list[float]] = [[] for _ in problem.machines]
    for group in problem.groups:
        held[devices[group.tasks[0]]].append(group.memory)
    return all(math.fsum(h) <= limit for h, limit in zip(held, problem.capacity, strict=True))


def single_devices(problem: Problem, count: int) -> list[list[int]]:
    """The `count` cheapest ways to put all on one device, but for what cannot run there."""
    groups, found = problem.groups, []
    prices = [total([g.cost, g.bias]) if g.bias else g.cost for g in groups]
    cheapest = [min(g.devices, key=p.__getitem__) for g, p in zip(groups, prices, strict=True)]
    for device, machine in enumerate(problem.machines):
        chosen = [device if p[device] < NEVER else c for p, c in zip(prices, cheapest, strict=True)]
        devices = [chosen[group] for group in problem.group_of]
        if fits(problem, devices):
            price = machine.overhead + sum(p[d] for p, d in zip(prices, chosen, strict=True))
            found.append((len(set(chosen)) > 1, price, devices))
    found.sort(key=lambda entry: entry[1])
    # The best device that takes everything is always among them: no answer may be worse than it.
    kept = found[:count] + [entry for entry in found[count:] if not entry[0]][:1]
    return [devices for _, _, devices in kept]


def with_sources_beside_readers(problem: Problem) -> Problem | None:
    """A problem for HEFT in which each free source goes wherever its first reader does.

    The source is colocated with that reader, and no longer ranks ahead of it. None if it has none.
    """
    together, idle = DisjointSets(len(problem.groups)), set()
    for index, group in enumerate(problem.groups):
        source = group.tasks[0]
        costless = not any(0 < cost < NEVER for cost in problem.tasks[source].cost)
        if not costless or problem.inputs[source] or not problem.outputs[source]:
            continue
        (reader, size), route = problem.outputs[source][0], problem.routes[0][-1]
        # A preference holds it back only if that outweighs sending its value.
        if max(group.bias or [0.0]) <= route.latency + route.toll + size * route.pace:
            theirs = problem.group_of[reader]
            if group.devices == problem.groups[theirs].devices:
                together.join(theirs, index)
                idle.add(source)
    if not idle:
        return None
    pairs = zip(problem.tasks, problem.group_of, strict=True)
    tasks = tuple(Task(t.cost, t.memory, together.find(group), t.bias) for t, group in pairs)
    flows = tuple(flow for flow in problem.flows if flow.producer not in idle)
    return Problem(problem.machines, tasks, flows, problem.routes)


def depth_first(problem: Problem) -> list[int]:
    """An order that finishes one branch before the next, with each source just before its use."""
    depth = [0] * len(problem.tasks)
    for task, inputs in enumerate(problem.inputs):
        depth[task] = max((depth[producer] + 1 for producer, _ in inputs), default=0)
    sinks = [task for task, outputs in enumerate(problem.outputs) if not outputs]
    stack = [(task, False) for task in sorted(sinks, key=depth.__getitem__)]
    seen, order = [False] * len(depth), []
    while stack:
        task, expanded = stack.pop()
        if expanded:
            order.append(task)
        elif not seen[task]:
            seen[task] = True
            stack.append((task, True))
            producers = sorted((p for p, _ in problem.inputs[task]), key=depth.__getitem__)
            stack.extend((producer, False) for producer in producers)
    return order


def stages(problem: Problem, order: Sequence[int]) -> list[int] | None:
    """Cut `order` into one stretch for each device, as memory demands and where least crosses.

    This is the shape of the best answer for a deep model that fits no one device, and greedy
    choices miss it: they fill a device to the brim and cut wherever that happens to be.
    """
    line = list(dict.fromkeys(problem.group_of[task] for task in order))
    place = {group: index for index, group in enumerate(line)}
    groups = [problem.groups[group] for group in line]
    cut = _cuts(problem, place)
    memory = [0.0, *accumulate(group.memory for group in groups)]

    def work(device: int) -> float:
        return sum(group.cost[device] for group in groups if device in group.devices)

    sequence = sorted(range(len(problem.machines)), key=work)
    # A device with room for everything may take any stretch that the others cannot hold.
    if roomy := [device for device in sequence if problem.capacity[device] >= memory[-1]][:1]:
        sequence = roomy + [each for device in sequence for each in (device, *roomy)]
    # best[end] is the least time for the first `end` groups, on the devices considered so far.
    best, choices = [0.0] + [NEVER] * len(line), []
    for device in sequence:
        before, begins, spent = best.copy(), {}, 0.0
        window: deque[tuple[float, int]] = deque()  # possible beginnings, the cheapest first
        for end, group in enumerate(groups, 1):
            if device not in group.devices:
                window.clear()
                continue
            opening = before[end - 1] + cut[end - 1] - spent
            while window and window[-1][0] >= opening:
                window.pop()
            window.append((opening, end - 1))
            while window and memory[end] - memory[window[0][1]] > problem.capacity[device]:
                window.popleft()
            spent += group.cost[device] + (group.bias[device] if group.bias else 0.0)
            if window and window[0][0] + spent < best[end]:
                best[end], begins[end] = window[0][0] + spent, window[0][1]
        choices.append((device, begins))
    if best[-1] == NEVER:
        return None
    chosen, end = [0] * len(line), len(line)
    for device, begins in reversed(choices):
        begin = begins.get(end, end)
        chosen[begin:end] = [device] * (end - begin)
        end = begin
    devices = [chosen[place[group]] for group in problem.group_of]
    return devices if fits(problem, devices) else None


def _cuts(problem: Problem, place: dict[int, int]) -> list[float]:
    """The delay of cutting before each place. Flows cross side by side, so the longest counts."""
    route = problem.routes[0][-1]
    opened: list[list[tuple[float, int]]] = [[] for _ in place]
    for flow in problem.flows:
        ends = [place[problem.group_of[task]] for task in (flow.producer, *flow.consumers)]
        opened[min(ends)].append((-(route.latency + flow.size * route.pace), max(ends)))
    cuts = [0.0]
    crossing: list[tuple[float, int]] = []
    for index, flows in enumerate(opened):
        for entry in flows:
            heapq.heappush(crossing, entry)
        while crossing and crossing[0][1] <= index:
            heapq.heappop(crossing)
        cuts.append(-crossing[0][0] if crossing else 0.0)
    return cuts
