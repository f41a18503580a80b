"""A plan as users are shown it: with its kernels' own times in place of what the rates give.

Those come from its real steps, or before any, from a rehearsal, which is kept on disk. Plans are
made without them, so they change no decision, and a plan that nobody asks about costs nothing.
"""

from __future__ import annotations

import socket
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import msgspec
import numpy as np
from cachetools import LRUCache

from dataflow.errors import DataflowError
from dataflow.support import switches
from placement.cost.timings import dominant, with_timings
from placement.plan import Plan
from placement.schedule.program import Launch, Program, repeats_of_steps
from placement.topology import Topology
from workers.planning.planner import SAMPLES_PER_REVIEW, Sample
from workers.support import result_cache
from workers.support.disk_cache import Entry
from workers.support.idleness import is_busy
from workers.support.result_cache import NotStorableError, plain

# By device, and then by a step's place in its program.
Seconds: TypeAlias = dict[int, dict[int, float]]
# Has these devices time these steps of their programs, all at once.
Rehearse: TypeAlias = Callable[[Mapping[int, tuple[Program, Sequence[int]]]], Seconds]
_Spans: TypeAlias = Mapping[int, np.ndarray]

_DESCRIBED_PLANS = 8
_SAMPLED_SIZES = 8
# A smaller change of pace leaves a prediction as it is.
_CHANGE = 0.1
_MOST_BYTES, _MOST_FILES = 16 << 20, 512
_KEPT_SECONDS = 30 * 24 * 3600


def _latest() -> deque[Any]:
    return deque(maxlen=2 * SAMPLES_PER_REVIEW)


@dataclass
class _Seen:
    """A plan's latest timed runs, and their usual time when its description was last renewed."""

    steps: deque[_Spans] = field(default_factory=_latest)
    seconds: deque[float] = field(default_factory=_latest)
    shown: float = 0.0


class Predictions:
    def __init__(self, rehearse: Rehearse, listeners: list[Callable[[Sample], None]]) -> None:
        """Steps are timed for the `listeners`, which it joins once it is first asked."""
        self._rehearse, self._listeners = rehearse, listeners
        self._described = LRUCache[tuple[Plan, Sequence[int]], Plan](_DESCRIBED_PLANS)
        self._samples: WeakKeyDictionary[Plan, LRUCache[Sequence[int], _Seen]] = WeakKeyDictionary()
        # The latest timings, for what they say of each op.
        self._latest: Topology | None = None

    def described(self, plan: Plan, sizes: Sequence[int]) -> Plan:
        if plan._topology.timings:
            return plan
        if (plan, sizes) not in self._described:
            self._described[plan, sizes] = self._timed(plan, sizes)
        return self._described[plan, sizes]

    def learn(self, sample: Sample) -> None:
        plan, sizes = sample.plan, sample.sizes
        known = self._samples.setdefault(plan, LRUCache(_SAMPLED_SIZES))
        seen = known.setdefault(sizes, _Seen())
        seen.steps.append(sample.steps)
        seen.seconds.append(sample.end - sample.start)
        usual = median(seen.seconds)
        if len(seen.steps) >= SAMPLES_PER_REVIEW and abs(seen.shown - usual) > _CHANGE * usual:
            seen.shown = usual
            self._described.pop((plan, sizes), None)

    def _timed(self, plan: Plan, sizes: Sequence[int]) -> Plan:
        bound = plan._at(sizes) if sizes else plan
        topology = plan._topology
        if topology.basis == "nominal" or not switches.enabled("kernel_timings"):
            return bound
        if self.learn not in self._listeners:
            self._listeners.append(self.learn)
        seen = self._samples[plan].get(sizes) if plan in self._samples else None
        samples = seen.steps if seen else ()
        if len(samples) >= SAMPLES_PER_REVIEW:
            seconds = {x.device: _real(x, topology, samples) for x in bound._schedule.programs}
        elif not sizes:
            seconds = self._rehearsed(plan)
        elif self._latest:
            # Rehearsing would compile kernels that the plan never launches.
            known = replace(topology, op_factors=self._latest.op_factors, contention=1.0)
            return replace(bound, _topology=known)
        else:
            return bound
        if not any(seconds.values()):
            return bound
        self._latest = with_timings(topology, bound._schedule, seconds)
        return replace(bound, _topology=self._latest)

    def _rehearsed(self, plan: Plan) -> Seconds:
        topology, programs = plan._topology, plan._schedule.programs
        jobs = {x.device: (x, chosen) for x in programs if (chosen := dominant(x, topology))}
        if not jobs:
            return {}
        disk, name = result_cache.results_in("timings", _MOST_BYTES, _MOST_FILES), None
        with suppress(NotStorableError):
            name = _name_of(topology, jobs)
        if disk and name and (entry := disk.find(name)):
            with suppress(msgspec.DecodeError):
                taken, seconds = msgspec.json.decode(entry.program, type=tuple[float, Seconds])
                if abs(time.time() - taken) < _KEPT_SECONDS:
                    return seconds
        # The simulator has devices that share a processor take turns.
        take_turns = max(topology.time_sharing()) > 1
        seconds = {}
        # With no room, the rates serve. If a worker has died, the next run says so.
        with suppress(DataflowError):
            for some in [dict([x]) for x in jobs.items()] if take_turns else [jobs]:
                seconds |= self._rehearse(some)
            if disk and name and seconds and not is_busy():
                disk.store(Entry((name,), msgspec.json.encode((time.time(), seconds))))
        return seconds


def _name_of(topology: Topology, jobs: Mapping[int, tuple[Program, Sequence[int]]]) -> str:
    facts = []
    for index, (program, chosen) in jobs.items():
        device = topology.devices[index]
        kernels = [(at, x.kernel) for at in chosen if isinstance(x := program.steps[at], Launch)]
        kind = device.host, device.kind, device.driver, device.model, device.schedule
        facts.append((index, kind, device.processors, kernels))
    return result_cache.name_of((socket.gethostname(), plain(facts)))


def _real(program: Program, topology: Topology, samples: Sequence[_Spans]) -> dict[int, float]:
    rates, sharing = topology.devices[program.device].rates, topology.time_sharing()
    # A worker that a step went on without has no times in it.
    spans = [x[program.device] for x in samples if program.device in x]
    if not spans:
        return {}
    totals = np.median([np.diff(x)[:, 0] for x in spans], axis=0)
    seconds = {}
    for at, (count, is_exact) in enumerate(repeats_of_steps(program.steps)):
        if isinstance(step := program.steps[at], Launch) and is_exact and count:
            own = totals[at] / count / sharing[program.device] - rates.drain_seconds
            parts = step.division.parts if step.division else 1
            seconds[at] = max(float(own), rates.launch_seconds) * parts
    return seconds
