"""Simulated annealing over devices and order, one block of the order at a time.

    tasks before: end times known | the block: moves are tried here | tasks after: tails known

No move in the block changes the times before it or the tails after it. So the longest path through
it is found by timing the block alone, and a move costs the same in a graph of any size.
"""

from __future__ import annotations

import math
import time
from dataclasses import dataclass
from itertools import pairwise
from random import Random

from placement.placer.search.problem import Problem, Solution
from placement.placer.search.timing import evaluate, reorder, tails, tolls

# New devices, by group.
Move = dict[int, int]

# The constants here were chosen on profiles of BERT, GNMT and Inception, and on random graphs.
_SMALLEST_BLOCK = 32
# Blocks that span the graph are slow to time, but only they can move a group that spans it.
_LARGEST_BLOCK = 1500


@dataclass
class Allowance:
    """What is left to spend. With no deadline the clock is never read."""

    moves: int
    deadline: float | None
    whole: bool = False  # the block is always the whole graph

    def spent(self) -> bool:
        return self.moves <= 0 or self.late()

    def late(self) -> bool:
        return self.deadline is not None and time.monotonic() >= self.deadline


class Annealer:
    def __init__(self, problem: Problem, start: Solution, random: Random) -> None:
        self._problem, self._random = problem, random
        self._devices, self._order = list(start.devices), list(start.order)
        self._lanes = [machine.lane for machine in problem.machines]
        self._costs = [task.cost for task in problem.tasks]
        self._neighbours = [i + o for i, o in zip(problem.inputs, problem.outputs, strict=True)]
        self._room, self._population = problem.capacity.copy(), [0] * len(self._lanes)
        for group in problem.groups:
            self._room[start.devices[group.tasks[0]]] -= group.memory
            self._population[start.devices[group.tasks[0]]] += 1
        self._flows_of: list[set[int]] = [set() for _ in problem.groups]
        for index, flow in enumerate(problem.flows if problem.has_tolls else ()):
            for task in (flow.producer, *flow.consumers):
                self._flows_of[problem.group_of[task]].add(index)
        self._tolls = self._tolls_of(set().union(*self._flows_of))
        self._ends = [0.0] * len(self._order)
        # The block: its tasks in order, the groups wholly inside it, and its two borders.
        self._block: list[int] = []
        self._movable: set[int] = set()
        self._free: list[float] = []
        self._following: list[float] = []
        self._exits: list[tuple[int, float, list[tuple[float, float]], float]] = []

    def sweep(self, allowance: Allowance, effort: int) -> Solution:
        """Anneal each block in turn, with `effort` moves for each task, and keep its best state."""
        order, devices, random = self._order, self._devices, self._random.random
        size = min(int(_SMALLEST_BLOCK / (1 - random()) ** 0.8), _LARGEST_BLOCK)
        size = len(order) if allowance.whole else size
        first = size if size >= len(order) else 1 + int(random() * size)
        edges = [0, *range(first, len(order), size), len(order)]
        tail = tails(self._problem, devices, order)
        following, after = [0.0] * len(self._lanes), []
        for index in reversed(range(1, len(edges))):
            after.append(following.copy())
            for task in reversed(order[edges[index - 1] : edges[index]]):
                following[self._lanes[devices[task]]] = tail[task]
        self._free = [0.0] * len(self._lanes)
        for begin, end in pairwise(edges):
            if allowance.spent():
                break
            self._open(order[begin:end], after.pop(), tail)
            self._anneal_block(effort * min(end - begin, 2 * _SMALLEST_BLOCK), allowance)
            order[begin:end] = self._block
            self._length()
            for task in self._block:
                self._free[self._lanes[devices[task]]] = self._ends[task]
        swept, reordered = evaluate(self._problem, devices, order), reorder(self._problem, devices)
        return reordered if reordered.score <= swept.score else swept

    def _open(self, block: list[int], following: list[float], tail: list[float]) -> None:
        problem, inside = self._problem, set(block)
        self._block, self._following = block, following
        touched = {problem.group_of[task] for task in block}
        self._movable = {g for g in touched if inside.issuperset(problem.groups[g].tasks)}
        self._exits = [
            (task, size, problem.arrivals[self._devices[reader]], tail[reader])
            for task in block
            for reader, size in problem.outputs[task]
            if reader not in inside
        ]

    def _length(self) -> float:
        """The longest path through the block."""
        devices, ends, lanes, costs = self._devices, self._ends, self._lanes, self._costs
        inputs, arrivals = self._problem.inputs, self._problem.arrivals
        free = self._free.copy()
        for task in self._block:
            device = devices[task]
            start = free[lanes[device]]
            for producer, size in inputs[task]:
                arrival = ends[producer]
                if devices[producer] != device:
                    latency, pace = arrivals[device][devices[producer]]
                    arrival += latency + size * pace
                if arrival > start:
                    start = arrival
            ends[task] = free[lanes[device]] = start + costs[task][device]
        longest = max(map(float.__add__, free, self._following))
        for task, size, routes, tail in self._exits:
            latency, pace = routes[devices[task]]
            path = ends[task] + latency + size * pace + tail
            if path > longest:
                longest = path
        return longest

    def _anneal_block(self, moves: int, allowance: Allowance) -> None:
        random, length = self._random.random, self._length()
        moves = min(moves, allowance.moves)
        allowance.moves -= moves
        heat = self._typical_step() * 0.7 * 0.2 ** random()
        # `paid` is the change so far in all of the score but the makespan.
        paid, lowest, best_block = 0.0, length, self._block
        since_best: Move = {}
        for step in range(moves):
            if step % 64 == 63 and allowance.late():
                break
            block = self._block
            move = self._propose()
            if (move or self._block is not block) and self._fits(move):
                undo = {group: self._device_of(group) for group in move}
                allowed = length - heat * (1 - step / moves) ** 2 * math.log(1 - random())
                if accepted := self._tried(move, allowed):
                    length, paid, since_best = accepted[0], paid + accepted[1], undo | since_best
                    if length + paid <= lowest:
                        lowest, best_block, since_best = length + paid, self._block, {}
                    continue
                self._assign(undo)
            self._block = block
        self._assign(since_best)
        self._tolls |= self._tolls_of(self._flows(since_best))
        self._block = best_block

    def _typical_step(self) -> float:
        """About what one move changes: a task's time and the delay of an input."""
        route, inputs = self._problem.routes[0][-1], self._problem.inputs
        work = sum(self._costs[task][self._devices[task]] for task in self._block)
        sizes = [size for task in self._block for _, size in inputs[task]] or [0.0]
        delay = route.latency + route.toll + route.pace * sum(sizes) / len(sizes)
        return work / len(self._block) + delay

    def _propose(self) -> Move:
        """A random move. It may also put the block in another order."""
        block, random = self._block, self._random.random
        kind, at = random(), int(random() * len(block))
        if kind < 0.15:
            self._block = self._shifted(at)
            return self._neighbourhood(block[at], 1) if kind < 0.07 else {}
        reach = int(len(block) ** random() ** 1.5 + 0.5)
        return self._neighbourhood(block[at], reach) if kind < 0.7 else self._run(at, reach)

    def _shifted(self, at: int) -> list[int]:
        """The block with one task somewhere else between its inputs and its readers."""
        block = self._block
        fixed = {other for other, _ in self._neighbours[block[at]]}
        low = high = at
        while low > 0 and block[low - 1] not in fixed:
            low -= 1
        while high + 1 < len(block) and block[high + 1] not in fixed:
            high += 1
        if (to := low + int(self._random.random() * (high - low + 1))) == at:
            return block
        shifted = block.copy()
        shifted.insert(to, shifted.pop(at))
        return shifted

    def _neighbourhood(self, seed: int, reach: int) -> Move:
        """Send connected tasks of one device elsewhere, most often to join a neighbour."""
        devices, group_of, random = self._devices, self._problem.group_of, self._random.random
        source = devices[seed]
        frontier, seen = [seed], {seed}
        groups: set[int] = set()
        bordering: list[int] = []
        while frontier and len(groups) < reach:
            task = frontier.pop(int(random() * len(frontier)))
            if group_of[task] not in self._movable:
                continue
            groups.add(group_of[task])
            for other, _ in self._neighbours[task]:
                if devices[other] != source:
                    bordering.append(devices[other])
                elif other not in seen:
                    seen.add(other)
                    frontier.append(other)
        if bordering and random() < 0.7:
            target = bordering[int(random() * len(bordering))]
        else:
            target = self._other_than(source)
        return dict.fromkeys(groups, target)

    def _run(self, at: int, reach: int) -> Move:
        """Over a stretch of the order, let two devices trade their tasks, or one take them all."""
        devices, group_of, random = self._devices, self._problem.group_of, self._random.random
        one = devices[self._block[at]]
        other = self._other_than(one)
        begin = max(at - int(random() * (reach + 1)), 0)
        stretch = [
            t for t in self._block[begin : begin + reach + 1] if group_of[t] in self._movable
        ]
        if random() < 0.4:
            return {group_of[task]: one for task in stretch if devices[task] != one}
        trade = {one: other, other: one}
        return {group_of[task]: trade[devices[task]] for task in stretch if devices[task] in trade}

    def _other_than(self, device: int) -> int:
        count = len(self._lanes)
        return (device + 1 + int(self._random.random() * (count - 1))) % count

    def _device_of(self, group: int) -> int:
        return self._devices[self._problem.groups[group].tasks[0]]

    def _fits(self, move: Move) -> bool:
        room, groups = self._room.copy(), self._problem.groups
        for index, target in move.items():
            group = groups[index]
            if target not in group.devices:
                return False
            room[self._devices[group.tasks[0]]] += group.memory
            room[target] -= group.memory
        return min(room) >= 0

    def _tried(self, move: Move, allowed: float) -> tuple[float, float] | None:
        """Make a move. If it scores well enough: the length, and the change in the rest."""
        flows = self._flows(move)
        change = self._assign(move) - sum(map(self._tolls.__getitem__, flows))
        # Most moves would fail even if their flows were free.
        if change > allowed or (length := self._length()) + change > allowed:
            return None
        paid = self._tolls_of(flows)
        if length + (change := change + sum(paid.values())) > allowed:
            return None
        self._tolls |= paid
        return length, change

    def _flows(self, move: Move) -> set[int]:
        return set().union(*map(self._flows_of.__getitem__, move))

    def _tolls_of(self, flows: set[int]) -> dict[int, float]:
        problem, devices = self._problem, self._devices
        return {i: tolls(problem, (problem.flows[i],), devices) for i in flows}

    def _assign(self, move: Move) -> float:
        problem, devices, population = self._problem, self._devices, self._population
        change = 0.0
        for index, target in move.items():
            group = problem.groups[index]
            source = devices[group.tasks[0]]
            for task in group.tasks:
                devices[task] = target
            self._room[source] += group.memory
            self._room[target] -= group.memory
            population[source] -= 1
            if not population[source]:
                change -= problem.machines[source].overhead
            if not population[target]:
                change += problem.machines[target].overhead
            population[target] += 1
            if group.bias:
                change += group.bias[target] - group.bias[source]
        return change
