"""Plans the most promising candidates in full, and takes the fastest."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from dataflow.errors import ResourceExhaustedError
from dataflow.ir.nodes import Computation
from dataflow.support import switches
from dataflow.support.symbolic.example import estimating
from dataflow.support.symbolic.size import estimate
from placement.explain.reasons import Rival, size
from placement.placer.capacity import Refusal, closest
from placement.placer.constraints import Colocation
from placement.placer.residence import Residence, variables_of
from placement.plan import Plan
from placement.strategies.auto.candidates import Candidate, candidates, last_resorts
from placement.strategies.auto.summary import Summary
from placement.strategies.base import Rewrite, Strategy
from placement.strategies.batch import confined_ops
from placement.topology import Topology

# A simpler plan is kept against one that is ahead by less than the prediction can tell.
_CLEAR_GAIN = 0.02
# Of what an estimate adds to the work itself, this share may be imagined.
_DOUBT = 0.45
# A plan that turns out slower than this against its estimate says nothing of the others.
_MOST_SCALE = 1.15
# The nodes to plan in search of something faster: some seconds' worth, and more for a long step.
_EFFORT, _EFFORT_PER_SECOND, _MOST_EFFORT = 60_000, 100_000, 110_000
_LEAST_EFFORT = 3_000
# The same, while nothing has fitted.
_EFFORT_TO_FIT = 1_000_000
_MOST_PLANS, _MOST_REFUSALS, _LAST_RESORTS = 6, 8, 3
# A node takes some 100 microseconds to plan, which a thousand runs should repay.
_CHARGE_PER_NODE = 1e-7
_MOST_LISTED = 12
# Advice on memory adds this much to an estimate.
_SPARE = 1.25


class AutoStrategy(Strategy):
    """Searches the exact ways to spread each kind of run, and takes the one predicted fastest.

    The ways are one device, placement, and the combinations of mirroring, sharding, tensor
    parallelism, pipelining and micro-batches. `Plan.explain` gives each one's time and memory.
    """

    _adapts = True

    def __repr__(self) -> str:
        return "AutoStrategy()"


@estimating()
def fastest(
    computation: Computation,
    topology: Topology,
    colocations: Mapping[str, Colocation],
    residence: Residence,
    planned: Callable[[Rewrite | None], Plan],
    overruns: Mapping[str, float],
) -> Plan:
    """The best plan, which records its rivals. Raises ResourceExhaustedError.

    `overruns` has, by name, how many times its prediction each candidate that has run really took.
    """
    confined = confined_ops(colocations, len(topology.devices))
    summary = Summary(computation, confined)
    listed = list(candidates(summary, topology, is_free=not confined))
    search = _Search(listed, summary, topology, residence, planned, overruns)
    search.run(variables_of(computation))
    return search.best()


class _Search:
    def __init__(
        self,
        listed: Sequence[Candidate],
        summary: Summary,
        topology: Topology,
        residence: Residence,
        planned: Callable[[Rewrite | None], Plan],
        overruns: Mapping[str, float],
    ) -> None:
        self._listed, self._summary, self._topology = list(listed), summary, topology
        self._residence, self._planned, self._overruns = residence, planned, overruns
        self._plans: dict[Candidate, tuple[Plan, float]] = {}  # with its charge for moving
        self._refusals: dict[Candidate, ResourceExhaustedError] = {}
        self._effort = 0.0
        # By estimate: each one's charge for moving variables, and its time with every charge.
        self._moving: dict[Candidate, float] = {}
        self._ranks: dict[Candidate, float] = {}

    def run(self, variables: set[str]) -> None:
        spread, moving = self._residence.spread_of(variables)
        for each in self._listed:
            self._moving[each] = moving if spread and each.spread not in (None, spread) else 0.0
            planning = each.effort * _CHARGE_PER_NODE * (each.effort > _EFFORT)
            self._ranks[each] = each.estimate.seconds + planning + self._moving[each]
        possible = [x for x in self._listed if x.estimate.loads.state <= 1]
        likely = [x for x in possible if x.estimate.loads.least <= 1]
        for each in sorted(likely, key=self._ranks.__getitem__):
            if self._is_worth_planning(each):
                self._plan(each)
        # The estimates may be wrong, so only real buffers can refuse a run.
        by_load = sorted(possible, key=lambda each: each.estimate.loads.least, reverse=True)
        leanest = sorted({x.family: x for x in by_load}.values(), key=by_load.index, reverse=True)
        for at, each in enumerate(leanest[:_LAST_RESORTS]):
            is_open = not self._plans and each not in self._refusals
            if is_open and (not at or self._is_worth_planning(each)):
                self._plan(each)
        if self._summary.state.nbytes > sum(device.memory for device in self._topology.devices):
            return
        for each in last_resorts(self._summary, self._topology):
            if not self._plans:
                self._listed.append(each)
                self._ranks[each] = each.estimate.seconds
                self._plan(each)

    def best(self) -> Plan:
        """One must beat those that are simpler clearly."""
        if not self._plans:
            raise self._refusal()
        chosen, *others = (each for each in self._listed if each in self._plans)
        for each in others:
            if self._seconds(each) < (1 - _CLEAR_GAIN) * self._seconds(chosen):
                chosen = each
        rivals = tuple(self._rival(each, each is chosen) for each in self._worth_listing())
        plan, _ = self._plans[chosen]
        return replace(plan, _decided=replace(plan._decided, rivals=rivals, warning=None))

    def _is_worth_planning(self, each: Candidate) -> bool:
        if not switches.enabled("layout_estimates"):
            return True
        kin = [x for x in (*self._plans, *self._refusals) if x.family == each.family]
        # More micro-batches are no use unless they save memory.
        load = each.estimate.loads.least
        if any(x in self._refusals and load > 0.9 * x.estimate.loads.least for x in kin):
            return False
        if not self._plans:
            is_spent = self._effort and self._effort + each.effort > _EFFORT_TO_FIT
            return not is_spent and len(self._refusals) < _MOST_REFUSALS
        seconds = self._seconds(best := min(self._plans, key=self._seconds))
        allowed = min(_EFFORT + seconds * _EFFORT_PER_SECOND, _MOST_EFFORT)
        if not self._plans[best][0]._decided.recomputed:
            # A few devices have little to choose from, and a first step should not wait for it.
            everywhere = self._summary.nodes * len(self._topology.devices)
            allowed = min(allowed, _LEAST_EFFORT + _MOST_PLANS * everywhere)
        if self._effort + each.effort > allowed or len(self._plans) >= _MOST_PLANS:
            return False
        done = [x for x in kin if x in self._plans and not self._plans[x][0]._decided.recomputed]
        # Where a variable is whole on one device, they also fill a pipeline.
        if len(done) >= (2 if each.spread == (1, 1) else 1):
            return False
        # Estimates err together, so each is judged as those that have been planned turned out.
        known = ((x.estimate, plan) for x, (plan, _) in self._plans.items() if x.rewrite)
        scale = min((plan.predicted_seconds / x.seconds for x, plan in known), default=1.0)
        guess, scale = each.estimate, min(scale, _MOST_SCALE)
        doubt = _DOUBT * max(guess.seconds - guess.ideal_seconds, 0.0)
        hope = (guess.seconds - doubt) * scale + self._ranks[each] - guess.seconds
        is_simpler = self._listed.index(each) < self._listed.index(best)
        return self._summary.is_rough or hope < seconds * (
            1 + _CLEAR_GAIN * (1 if is_simpler else -1)
        )

    def _plan(self, each: Candidate) -> None:
        self._effort += each.effort
        try:
            plan = self._planned(each.rewrite)
        except ResourceExhaustedError as error:
            self._refusals[each] = error
        else:
            self._plans[each] = plan, self._residence.charge(plan._schedule)

    def _seconds(self, each: Candidate) -> float:
        plan, moving = self._plans[each]
        return plan.predicted_seconds * self._overruns.get(each.name, 1.0) + moving

    def _worth_listing(self) -> list[Candidate]:
        """All that were planned, and the best of some other families."""

        def merit(each: Candidate) -> tuple[float, float]:
            loads = each.estimate.loads
            return (math.inf, 0) if loads.state > 1 else (max(loads.least, 1), self._ranks[each])

        tried = {*self._plans, *self._refusals}
        best = {x.family: x for x in sorted(self._listed, key=merit)[::-1]}
        families = [x for x in best if not any(each.family == x for each in tried)]
        # The ways that have strategies of their own come first among the candidates.
        plain = list(dict.fromkeys(each.family for each in self._listed))[:8]
        families.sort(key=lambda family: (family not in plain, merit(best[family])))
        shown = tried | {best[x] for x in families[: max(_MOST_LISTED - len(tried), 0)]}
        return [each for each in self._listed if each in shown]

    def _rival(self, each: Candidate, is_chosen: bool) -> Rival:
        guess, memory = each.estimate, min(device.memory for device in self._topology.devices)
        if each in self._plans:
            plan, moving = self._plans[each]
            peak = max((estimate(x.nbytes) for x in plan._schedule.programs), default=0)
            recomputes = bool(plan._decided.recomputed)
            seconds = self._seconds(each) - moving
            return Rival(each.name, seconds, None, is_chosen, moving, peak, recomputes)
        if each in self._refusals:
            return Rival(each.name, refused="does not fit in memory")
        if guess.loads.state > 1:
            why = f"does not fit: its variables alone take {guess.loads.state:.0%} of the memory"
            return Rival(each.name, refused=why)
        if guess.loads.least > 1:
            why = f"would not fit: it needs about {guess.loads.least:.0%} of the memory"
            return Rival(each.name, refused=why, estimated=True)
        peak = round(min(guess.loads.usual, 1) * memory)
        return Rival(
            each.name, guess.seconds, moving=self._moving[each], peak_bytes=peak, estimated=True
        )

    def _refusal(self) -> ResourceExhaustedError:
        summary, devices = self._summary, self._topology.devices
        leanest = min(self._listed, key=lambda each: each.estimate.loads.least)
        memory, state = sum(device.memory for device in devices), summary.state.nbytes
        lines = [
            f"No layout fits on the {len(devices)} device{'s' * (len(devices) > 1)}, whose limits "
            f"come to {size(memory)}.",
            f"The variables, with any optimiser's state, take {size(state)}, and the largest "
            f"{size(summary.state.largest)}.",
        ]
        if summary.rows and summary.activations.nbytes:
            row = summary.activations.nbytes / summary.rows
            lines[-1] += f" Each row of the batch keeps about {size(row)} of activations."
        factor = _SPARE * max(leanest.estimate.loads.least, 1)
        # Real buffers know better than estimates, which see only some of the tensors.
        if real := {error: x for x, error in self._refusals.items() if isinstance(error, Refusal)}:
            nearest = closest(real)
            leanest, factor = real[nearest], _SPARE * nearest.overflow
        if memory:
            lines.append(
                f"The leanest layout is '{leanest.name}'. It should fit with {factor:.2g} times "
                f"the memory: limits of {size(factor * memory / len(devices))}, or "
                f"{math.ceil(factor * len(devices))} such devices."
            )
        if state > memory:
            lines.append("A smaller batch would not help, but an optimiser with less state may.")
        if self._refusals:
            shown = leanest if leanest in self._refusals else next(iter(self._refusals))
            tried = ", ".join(dict.fromkeys(each.family for each in self._refusals))
            lines.append(f"It planned: {tried}. For '{shown.name}':\n{self._refusals[shown]}")
        return ResourceExhaustedError("\n".join(lines))
