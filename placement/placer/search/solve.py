"""Runs the search: takes the best start, and improves it for as long as the budget lasts."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from random import Random

from dataflow.support import switches
from placement.placer.search.anneal import Allowance, Annealer
from placement.placer.search.coarsen import coarsen
from placement.placer.search.packing import pack
from placement.placer.search.problem import InfeasibleError, Problem, Solution
from placement.placer.search.starts import (
    depth_first,
    fits,
    single_devices,
    stages,
    with_sources_beside_readers,
)
from placement.placer.search.timing import evaluate, heft, lower_bound, reorder

_SCORE = attrgetter("score")
_MOST_EFFORT = 48
_COARSE_FROM = 60


@dataclass(frozen=True)
class Budget:
    """The search ends at whichever comes first. With no `seconds`, a rerun repeats exactly."""

    moves: int
    seconds: float | None = None
    # It also ends once no answer could be better by more than this fraction.
    tolerance: float = 0.0
    # Each move is timed on the whole graph, for groups that span it.
    whole: bool = False


def solve(
    problem: Problem, budget: Budget, *, seed: int = 0, guesses: Iterable[Sequence[int]] = ()
) -> Solution:
    """The best answer found: never worse than HEFT, the best single device, or a guess that fits.

    Raises InfeasibleError.
    """
    deadline = None if budget.seconds is None else time.monotonic() + budget.seconds
    if not problem.tasks:
        return evaluate(problem, [], [])
    for group in problem.groups:
        if not group.devices:
            raise InfeasibleError(group)
    goal = lower_bound(problem) * (1 + budget.tolerance + 1e-12)
    best = _best_start(problem, guesses, goal)
    if len(problem.machines) == 1 or not switches.enabled("search"):
        return best
    allowance, random = Allowance(budget.moves, deadline, budget.whole), Random(seed)
    effort = 1
    while best.score > goal and not allowance.spent():
        effort = min(2 * effort, _MOST_EFFORT)
        if len(problem.tasks) >= _COARSE_FROM and switches.enabled("coarsening"):
            coarse = coarsen(problem, best, len(problem.tasks) // random.randint(2, 4), random)
            swept = Annealer(coarse.problem, coarse.project(best), random).sweep(allowance, effort)
            best = min(coarse.refine(swept), best, key=_SCORE)
        if not allowance.spent():
            swept = Annealer(problem, best, random).sweep(allowance, effort)
            best = min(swept, best, key=_SCORE)
    return best


def _best_start(problem: Problem, guesses: Iterable[Sequence[int]], goal: float) -> Solution:
    """Earlier ones win a tie."""
    order = depth_first(problem)

    def timed(devices: Sequence[int]) -> Solution:
        spread = len(set(devices)) > 1
        return reorder(problem, devices) if spread else evaluate(problem, devices, order)

    found = [timed(guess) for guess in guesses if fits(problem, guess)]
    found += map(timed, single_devices(problem, 2))
    if not any(start.score <= goal for start in found):
        crowded = sum(task.memory for task in problem.tasks) > min(problem.capacity)
        if crowded and (staged := stages(problem, order)):
            found.append(timed(staged))
        if (eased := with_sources_beside_readers(problem)) and (listed := heft(eased)):
            found.append(timed(listed.devices))
        if listed := heft(problem):
            found.append(listed)
    return min(found or [timed(pack(problem))], key=_SCORE)
