"""A smaller problem, each of whose tasks merges tasks that an answer already keeps together."""

from __future__ import annotations

from dataclasses import dataclass
from random import Random

from dataflow.support.union_find import DisjointSets
from placement.placer.search.problem import Flow, Problem, Solution, Task, total
from placement.placer.search.timing import evaluate, reorder


@dataclass(frozen=True)
class Coarse:
    fine: Problem
    problem: Problem
    members: list[list[int]]  # for each coarse task, its tasks in an order that can run

    def project(self, solution: Solution) -> Solution:
        return reorder(self.problem, [solution.devices[tasks[0]] for tasks in self.members])

    def refine(self, solution: Solution) -> Solution:
        devices = [0] * len(self.fine.tasks)
        for tasks, device in zip(self.members, solution.devices, strict=True):
            for task in tasks:
                devices[task] = device
        order = [task for coarse in solution.order for task in self.members[coarse]]
        return evaluate(self.fine, devices, order)


def coarsen(problem: Problem, solution: Solution, target: int, random: Random) -> Coarse:
    """Join tasks to their only reader, along the largest flows first, down to `target` tasks.

    A merged task then has one output, its last member's, so no cycle can form.
    """
    count, devices = len(problem.tasks), solution.devices
    work = [task.cost[device] for task, device in zip(problem.tasks, devices, strict=True)]
    memory = [task.memory for task in problem.tasks]
    # Merged tasks stay small enough to be worth moving by themselves.
    most_work = 3 * sum(work) / target
    most_memory = max(3 * sum(memory) / target, max(memory))
    merged = DisjointSets(count)
    candidates = [task for task, outputs in enumerate(problem.outputs) if outputs]
    candidates.sort(key=lambda task: -problem.outputs[task][0][1] * random.uniform(0.7, 1.3))
    for task in candidates:
        if count <= target:
            break
        readers = {merged.find(reader) for reader, _ in problem.outputs[task]}
        ours, theirs = merged.find(task), min(readers)
        if len(readers) > 1 or devices[ours] != devices[theirs]:
            continue
        joint_work, joint_memory = work[ours] + work[theirs], memory[ours] + memory[theirs]
        if (joint_work <= most_work or not work[ours]) and joint_memory <= most_memory:
            root = merged.join(theirs, ours)
            work[root], memory[root] = joint_work, joint_memory
            count -= 1
    members = sorted(merged.sets(), key=lambda tasks: tasks[-1])
    return Coarse(problem, _contract(problem, members), members)


def _contract(problem: Problem, members: list[list[int]]) -> Problem:
    coarse_of = {task: index for index, tasks in enumerate(members) for task in tasks}
    together = DisjointSets(len(members))
    for group in problem.groups:
        for task in group.tasks[1:]:
            together.join(coarse_of[group.tasks[0]], coarse_of[task])
    tasks = []
    for index, coarse in enumerate(members):
        parts = [problem.tasks[task] for task in coarse]
        biases = [part.bias for part in parts if part.bias]
        cost, memory = total([part.cost for part in parts]), sum(part.memory for part in parts)
        tasks.append(Task(cost, memory, together.find(index), total(biases) if biases else None))
    flows = []
    for flow in problem.flows:
        producer = coarse_of[flow.producer]
        if consumers := {coarse_of[task] for task in flow.consumers} - {producer}:
            flows.append(Flow(producer, tuple(sorted(consumers)), flow.size))
    return Problem(problem.machines, tuple(tasks), tuple(flows), problem.routes)
