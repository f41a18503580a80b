"""Makes plans, knowing what earlier plans decided and what timed steps have shown."""

from __future__ import annotations

import math
import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from time import monotonic
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from dataflow.core.origin import users_line
from dataflow.errors import ResourceExhaustedError
from dataflow.ir.nodes import Computation
from dataflow.support import switches
from dataflow.support.progress import stage
from dataflow.support.symbolic.size import estimate
from placement.advice import advice
from placement.cost.refine import corrected, paced
from placement.cost.simulate import simulate
from placement.pipeline import Options, make_plan
from placement.placer.residence import Claims, Residence
from placement.plan import Plan
from placement.schedule.schedule import Home, Schedule
from placement.topology import Topology
from workers.planning.stored_plans import StoredPlans

# Other programs only ever slow a kernel down, so its least time over a few steps is its own.
SAMPLES_PER_REVIEW = 4
# A new plan has to be compiled, and may move variables.
_WORTH_REPLANNING = 0.85
_PAUSE_PER_SECOND_SPENT = 50
# New shares move no variable, and every step waits for the slowest device until they are made.
_WORTH_RESHARING = 0.95
_RESHARING_PAUSE_PER_SECOND_SPENT = 10
# A step that overruns its prediction by this much may be worth trying in another way.
_OVERRUN = 1.2
# That takes compiling, so each way first runs for this long.
_TRIAL_SECONDS = 10.0


@dataclass(frozen=True)
class Sample:
    """One timed run. Times are by `time.monotonic`, which a host's processes share."""

    plan: Plan
    run: int  # how many runs the Session had made before, of any plan
    start: float
    end: float
    # For each device, a row of (start, end) for each step of its program. A receive's includes
    # the wait for its message.
    steps: Mapping[int, np.ndarray]
    sizes: Sequence[int] = ()  # of a plan whose sizes are symbolic
    # The quickest run since the last that was timed. Timing slows a short run.
    untimed_seconds: float = math.inf

    @property
    def least_seconds(self) -> float:
        return min(self.end - self.start, self.untimed_seconds)


class _Timing(NamedTuple):
    seconds: float
    steps: dict[int, np.ndarray]  # the seconds of each, by device


class Homes(Protocol):
    """Which devices hold each variable. `version` changes whenever one moves."""

    version: int

    def homes(self) -> dict[str, Home]: ...

    def would_move(self, schedule: Schedule) -> bool: ...


class Planner:
    def __init__(self, topology: Topology, options: Options, variables: Homes) -> None:
        self.topology, self.options, self.variables = topology, options, variables
        self._claims, self._stored = Claims(), StoredPlans()
        # Changes whenever a plan may have moved variables for good, so that others should follow.
        self.version = 0
        self._latest: WeakValueDictionary[Hashable, Plan] = WeakValueDictionary()
        self._fed_bytes: WeakKeyDictionary[Plan, int] = WeakKeyDictionary()
        self._keys: WeakKeyDictionary[Plan, Hashable] = WeakKeyDictionary()
        self._timings: WeakKeyDictionary[Plan, list[_Timing]] = WeakKeyDictionary()
        self._first_timed: WeakKeyDictionary[Plan, float] = WeakKeyDictionary()
        self._overruns: WeakKeyDictionary[Plan, dict[str, float]] = WeakKeyDictionary()
        # The topology under which each plan was last found good enough, if not its own.
        self._judged: WeakKeyDictionary[Plan, Topology] = WeakKeyDictionary()
        self._next_review = 0.0
        self._noted = False

    @property
    def refines(self) -> bool:
        """Whether measured times could change a plan."""
        options = self.options
        fixed = options.deterministic or len(self.topology.devices) == 1
        adapts = options.strategy is None or options.strategy._adapts
        return adapts and not fixed and switches.enabled("refinement")

    @stage("planning")
    def plan(self, key: Hashable, computation: Computation) -> Plan:
        """`key` tells this run from all others, the same ops at other sizes included."""
        ops = tuple(computation.ops)
        like, fed_bytes = (
            self._latest.get(ops),
            estimate(sum(x.nbytes for x in computation.feed_types)),
        )
        if like and fed_bytes > 2 * self._fed_bytes[like]:
            like = None
        claims = self._claims.entered(key, computation)
        options = replace(self._current(claims, key), like=like)
        plan = self._stored.plan(computation, self.topology, options)
        self._fed_bytes[plan], self._latest[ops] = fed_bytes, plan
        self.version += claims.passed_on(self._claims)
        self._claims, self._keys[plan] = claims, key
        if not (self._noted or like) and (note := advice(plan, options, self._stored.advice)):
            self._noted = True
            warnings.warn_explicit(note, UserWarning, *users_line())
        return plan

    def review(self, sample: Sample) -> Plan | None:
        """A plan to take the place of the sample's, if measured times show a clear gain."""
        plan = sample.plan
        if (began := monotonic()) < self._next_review or plan not in self._keys:
            return None
        timings = self._timings.setdefault(plan, [])
        steps = {device: rows[:, 1] - rows[:, 0] for device, rows in sample.steps.items()}
        timings.append(_Timing(sample.least_seconds, steps))
        age = sample.end - self._first_timed.setdefault(plan, sample.start)
        if len(timings) < SAMPLES_PER_REVIEW:
            return None
        del self._timings[plan]
        if self.options.strategy:
            better = self._repaced(plan, timings, age >= _TRIAL_SECONDS)
            pause = _RESHARING_PAUSE_PER_SECOND_SPENT
        else:
            better, pause = self._replaced(plan, timings), _PAUSE_PER_SECOND_SPENT
        self._next_review = began + (monotonic() - began) * pause
        return better

    def _replaced(self, plan: Plan, timings: list[_Timing]) -> Plan | None:
        steps = [x.steps for x in timings]
        least = {d: np.min([x[d] for x in steps], axis=0).tolist() for d in steps[0]}
        if not (topology := corrected(self.topology, plan._schedule, least)):
            return None
        self.topology = topology
        return self._better_than(plan, _WORTH_REPLANNING)

    def _repaced(self, plan: Plan, timings: list[_Timing], is_tried: bool) -> Plan | None:
        """The change of pace may have been seen in another plan's steps."""
        samples = [{device: x.tolist() for device, x in each.steps.items()} for each in timings]
        self.topology = paced(self.topology, plan._schedule, samples) or self.topology
        is_news = is_tried and self._note_overrun(plan, min(x.seconds for x in timings))
        if self._judged.get(plan, plan._topology) is self.topology and not is_news:
            return None
        self._judged[plan] = self.topology
        return self._better_than(plan, _WORTH_RESHARING)

    def _note_overrun(self, plan: Plan, seconds: float) -> bool:
        """Whether AutoStrategy's choice takes a time that its kernels' pace does not explain.

        That may be the fault of the choice, as slow links are. So a way that has not run keeps its
        prediction, and gets its turn. One that has run is judged by its own time from then on.
        """
        if (name := _choice(plan)) is None:
            return False
        known = self._overruns.setdefault(plan, {})
        overrun = max(seconds / simulate(plan._schedule, self.topology).seconds, 1.0)
        is_first = bool(known) and name not in known
        if not is_first and 1 / _OVERRUN < overrun / known.get(name, 1.0) < _OVERRUN:
            return False
        known[name] = overrun
        return True

    @stage("planning")
    def _better_than(self, plan: Plan, worth: float) -> Plan | None:
        key, overruns = self._keys[plan], self._overruns.get(plan, {})
        options = replace(self._current(self._claims, key), overruns=overruns)
        try:
            rival = make_plan(plan._decisions.computation, self.topology, options)
        except ResourceExhaustedError:
            return None
        residence = Residence(options.homes, options.settled)
        ours, theirs = (overruns.get(_choice(x) or "", 1.0) for x in (plan, rival))
        seconds = rival.predicted_seconds * theirs + residence.charge(rival._schedule)
        if seconds > worth * ours * simulate(plan._schedule, self.topology).seconds:
            return None
        self._keys[rival], self._overruns[rival] = key, overruns
        self.version += 1
        return rival

    def _current(self, claims: Claims, key: Hashable) -> Options:
        return replace(self.options, homes=self.variables.homes(), settled=claims.kept_from(key))


def _choice(plan: Plan) -> str | None:
    return next((rival.name for rival in plan._decided.rivals if rival.chosen), None)
