"""Logs what changes variables that have no replica, so that a death loses no step.

    snapshot | run | run | the script's writes | run | ...     replayed from the left

A plan is a pure function of its feeds and of the variables, random ops' counts among them. Python
functions, printing and iterators act in the driver, between plans, so a replay repeats none of
them: what they gave is in the feeds. A variable's value enters the log when a run first uses it,
and again after the script has written it, so an initial value costs no copy from the devices.

All is kept on the script's host, whose loss ends the job anyway. Every change here leaves the log
sound, however it is interrupted.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from dataflow.errors import ResourceExhaustedError
from dataflow.ir.nodes import Computation
from dataflow.lowering.fills.fill import HostValue
from dataflow.primitives.boundary import Feed
from dataflow.support import spool, switches
from dataflow.support.progress import charged, stage
from dataflow.support.spool import Spool
from dataflow.support.symbolic.example import SpecialisationError
from dataflow.support.symbolic.size import bound
from placement.plan import Plan
from placement.schedule.schedule import Schedule
from placement.topology import Device, Rates
from workers.devices import memory
from workers.driver.replay.feed_log import FeedLog, Layout, Room
from workers.driver.runner import Runner
from workers.driver.variables import is_hidden
from workers.driver.worker_group import warn
from workers.planning.plans import Plans
from workers.support.interrupts import uninterrupted

# Runs must have taken this many times as long as a snapshot does, which is 1%.
_RUNS_PER_SNAPSHOT = 100
# Deaths are rare, so one also waits until a replay would be this long, or the log this large.
_LEAST_SECONDS, _LEAST_BYTES = 30.0, 64 << 20
# A snapshot is taken whatever it costs, once the log has this many bytes or entries.
_MOST_BYTES, _MOST_ENTRIES = 16 << 30, 1 << 21
# Until one has been timed. One Zen 5 core copied 1.1 GB/s from a CPU device to fresh pages.
_BYTES_PER_SECOND, _SECONDS_PER_DEVICE = 1e9, 2e-3
# Feeds of so few bytes take microseconds to copy, so they are logged before their run begins. The
# driver then sleeps as soon as it has started the workers, which may need its core.
_SMALL_BYTES = 32 << 10
# How soon to look again for room that was lacking.
_RETRY_SECONDS = 60.0

Run = Callable[[Plan, Sequence[np.ndarray], tuple[int, ...]], list[np.ndarray]]


@dataclass(eq=False)
class _Step:
    """What is needed of a plan, to run it again or to make it for other devices."""

    schedule: Schedule
    devices: list[Device]
    key: Hashable
    computation: Computation
    # The places of the feeds that it reads. Any other may have any size.
    feeds: list[int]
    names: frozenset[str]
    writers: frozenset[int]
    # Whether it writes a variable that one failure could take.
    is_exposed: bool
    calls: dict[tuple[int, ...], _Call] = field(default_factory=dict)


class _Call(NamedTuple):
    """All its runs share one entry, so that the log takes a pointer's worth of memory for each."""

    step: _Step
    sizes: tuple[int, ...]
    layout: Layout
    nbytes: int


# The last run, until it is known to have committed, and before it the Runner's count of runs, the
# number of entries and the size of the log. A plain tuple, since every step makes one.
_Doubt: TypeAlias = tuple[_Call, int, int, int]


class Journal:
    _unchanged: dict[str, HostValue]

    def __init__(self, runner: Runner) -> None:
        self._runner, self._variables = runner, runner.variables
        self._is_wanted = switches.enabled("snapshots")
        self._steps: WeakKeyDictionary[Plan, _Step] = WeakKeyDictionary()
        # Why there was no room, and when to look again.
        self._lack, self._next_try, self._has_warned = "", 0.0, False
        # The time spent on snapshots, which is no part of a run's.
        self.seconds = 0.0
        self.clear()

    def clear(self) -> None:
        with uninterrupted():
            self._variables.logged = set()
            self._log: FeedLog | None = None
            self._doubt: _Doubt | None = None
            # The feeds of the run in doubt, until they are in the log.
            self._unwritten: Sequence[np.ndarray] | None = None
            self._cost: float | None = None
            # The plan and sizes last admitted, how many variables were logged then, and its entry.
            self._steady: tuple[tuple[Plan, tuple[int, ...], int], _Call] | None = None
            self._begin({})

    @property
    def runs(self) -> int:
        return sum(isinstance(entry, _Call) for entry in self._entries)

    def run(
        self,
        run: Run,
        plans: Plans,
        plan: Plan,
        feeds: Sequence[np.ndarray],
        sizes: tuple[int, ...],
    ) -> list[np.ndarray]:
        """Have `run` run a plan, and log that if it commits."""
        runner = self._runner
        if self._doubt:
            runner.settle()
            self.resolve()
        steady, log = self._steady, self._log
        # Only the journal adds to the logged variables, so their number tells of any write.
        if steady and steady[0] == (plan, sizes, len(self._variables.logged)):
            call = None if self._is_due(steady[1]) else steady[1]
        else:
            call = None
        if call is None and plan._schedule.written:
            call, log = self._admit(plans, plan, feeds, sizes), self._log
        if call is None or log is None:
            return run(plan, feeds, sizes)
        began, offset = monotonic() - runner.loader.seconds, log.size
        try:
            self._doubt = call, runner.runs, len(self._entries), offset
            if call.nbytes <= _SMALL_BYTES and offset + call.nbytes <= log.quick_bytes:
                log.write_small(feeds, call.layout, offset)
            else:
                self._unwritten, runner.meanwhile = feeds, self._write_feeds
            self._entries.append(call)
            log.size = offset + call.nbytes
            results = run(plan, feeds, sizes)
        finally:
            runner.meanwhile = None
            # The caller may change them as soon as this returns.
            if self._unwritten is not None:
                self._write_feeds()
        self._doubt = None
        self._busy += monotonic() - runner.loader.seconds - began
        return results

    def resolve(self, is_undone: bool = False) -> None:
        """Once the run in doubt has ended: take it out of the log, unless it committed."""
        runner = self._runner
        if self._doubt and self._log:
            call, runs, entries, offset = self._doubt
            # One that committed may still have been cancelled on a device that writes nothing.
            endings = [runner.finished_by.get(device, 0) for device in call.step.writers]
            if is_undone or max([runner.last_finished, *endings]) <= runs:
                del self._entries[entries:]
                self._log.size = offset
            elif self._unwritten is not None:
                self.clear()
        self._doubt = self._unwritten = None

    def roll_back(self) -> None:
        """A death has taken variables, which a replay will give as the run in doubt found them."""
        if self._doubt:
            # One that has ended by now is no longer in the Runner's doubt, and counts.
            self.resolve(is_undone=self._runner.in_doubt is not None)

    def replay(self, plans: Plans) -> None:
        """Rebuild the variables that await it. If this is cut short, it starts again."""
        runner, variables = self._runner, self._variables
        # It tells callers whether their own runs committed.
        last_finished = runner.last_finished
        try:
            runner.settle()
            names = (x for entry in self._entries if not isinstance(entry, _Call) for x in entry)
            variables.begin_replay(frozenset(names))
            with stage("replaying"):
                self._run_again(plans)
            variables.end_replay()
        finally:
            runner.last_finished = last_finished
            variables.rewind()

    def _run_again(self, plans: Plans) -> None:
        runner, devices, offset = self._runner, _devices(plans), 0
        for entry in self._entries:
            if not isinstance(entry, _Call):
                self._variables.assign(entry)
                continue
            step, sizes, layout, nbytes = entry
            schedule = step.schedule
            if step.devices != devices:
                schedule, sizes = _planned_again(plans, step, sizes)
            assert self._log
            runner.run(schedule, self._log.read(layout, offset), sizes)
            offset += nbytes

    def _admit(
        self, plans: Plans, plan: Plan, feeds: Sequence[np.ndarray], sizes: tuple[int, ...]
    ) -> _Call | None:
        """Make the log ready for a run that writes variables. None if it is not to be logged."""
        variables, self._steady = self._variables, None
        self._runner.connect()
        is_wanted = self._is_wanted and variables.failure_domains
        if self._log and not (is_wanted and variables.logged):
            self.clear()
        if not is_wanted:
            return None
        step = self._steps.get(plan) or self._describe(plans, plan)
        if not self._log and not (step.is_exposed and monotonic() >= self._next_try):
            self._warn()
            return None
        call = step.calls.get(sizes) or self._call(step, feeds, sizes)
        if not self._log or self._is_due(call) or not step.names <= variables.logged:
            self._prepare(call, plan)
        if self._unchanged and not self._unchanged.keys().isdisjoint(step.schedule.written):
            written = step.schedule.written
            self._unchanged = {x: y for x, y in self._unchanged.items() if x not in written}
        if self._log:
            self._steady = (plan, sizes, len(variables.logged)), call
        return call

    def _describe(self, plans: Plans, plan: Plan) -> _Step:
        schedule = plan._schedule
        homes = {x: schedule.homes[x] for x in schedule.written if x in schedule.homes}
        exposed = (self._variables.is_exposed(y) for x, y in homes.items() if not is_hidden(x))
        if schedule.quorum or schedule.overlap:
            # Such steps depend on who was first, so a replay would not repeat them.
            self._is_wanted = False
            self.clear()
        key, computation = plans.source_of(plan)
        step = self._steps[plan] = _Step(
            schedule,
            _devices(plans),
            key,
            computation,
            _feeds_read(computation),
            frozenset(schedule.homes),
            frozenset(device for home in homes.values() for device in home.devices),
            self._is_wanted and any(exposed),
        )
        return step

    def _call(self, step: _Step, feeds: Sequence[np.ndarray], sizes: tuple[int, ...]) -> _Call:
        layout = [(index, feeds[index].shape, feeds[index].dtype) for index in step.feeds]
        nbytes = sum(feeds[index].nbytes for index in step.feeds)
        call = step.calls[sizes] = _Call(step, sizes, layout, nbytes)
        return call

    def _is_due(self, call: _Call) -> bool:
        log = self._log
        assert log
        size, busy = log.size + self._rewritten, self._busy
        if size + call.nbytes > log.limit or len(self._entries) > _MOST_ENTRIES:
            return len(self._entries) > 1
        if busy < _LEAST_SECONDS and size < _LEAST_BYTES:
            return False
        if self._cost is None:
            homes = self._variables.homes()
            changed = self._variables.logged & homes.keys() - self._unchanged.keys()
            self._cost = sum(homes[name].type.nbytes for name in changed) / _BYTES_PER_SECOND
            self._cost += _SECONDS_PER_DEVICE * len(call.step.devices)
        # Starting the array again may cost less than going on in the file.
        if log.size <= log.quick_bytes < log.size + call.nbytes and self._cost < log.quick_saving:
            return log.size > 0
        return busy >= _RUNS_PER_SNAPSHOT * self._cost

    def _prepare(self, call: _Call, plan: Plan) -> None:
        began, step, variables = monotonic(), call.step, self._variables
        with nullcontext() if self._log else stage("loading weights"):
            variables.define(step.schedule.homes)
            try:
                if not self._log:
                    self._open(call, plan)
                elif self._is_due(call):
                    self._snapshot(step)
                if self._log:
                    self._enter(step.names - variables.logged)
            except (ResourceExhaustedError, OSError) as error:
                self._give_up(error)
        self.seconds += monotonic() - began
        self._warn()

    def _give_up(self, error: Exception) -> None:
        self.clear()
        self._lack, self._next_try = str(error), monotonic() + _RETRY_SECONDS

    def _warn(self) -> None:
        """Never once a run has begun, since a script may turn warnings into errors."""
        if self._lack and not self._has_warned:
            self._has_warned = True
            warn(
                "Variables that have no replica would be lost with their worker, since there is "
                f"no room for snapshots of them. {self._lack} Set TMPDIR to a folder with more "
                "room, or save checkpoints often."
            )

    def _open(self, call: _Call, plan: Plan) -> None:
        """Start a log, if there will be room for it and for two snapshots: one replaces another."""
        schedule, devices = call.step.schedule, plan._topology.devices
        here = {n for n, x in enumerate(devices) if x.uses_host_memory and not x.name.task}
        planned = sum(bound(x.nbytes, call.sizes) for x in schedule.programs if x.device in here)
        room = spare_room(0 if self._runner.loader.find(schedule) else planned)
        sizes = {name: home.type.nbytes for name, home in schedule.homes.items()}
        needed = sum(sizes.values()) + sum(sizes.get(name, 0) for name in schedule.written)
        if needed + 2 * call.nbytes > sum(room) + spool.HEAP_BYTES:
            raise ResourceExhaustedError(
                f"They need {needed + 2 * call.nbytes:,} bytes, and may take {room.memory:,} of "
                f"the host's memory and {room.disk:,} in {spool.folder()}."
            )
        shares = Room(*(min(x // 2, _MOST_BYTES) for x in room))
        self._log = FeedLog(shares, max(_LEAST_BYTES, _RUNS_PER_SNAPSHOT * call.nbytes))

    @charged("snapshots")
    def _snapshot(self, step: _Step) -> None:
        """The old snapshot and its log stand until the new one is whole."""
        began, variables = monotonic(), self._variables
        homes = variables.homes()
        names = variables.logged & homes.keys()
        lasting = (homes[name] for name in names if not is_hidden(name))
        if not (step.is_exposed or any(map(variables.is_exposed, lasting))):
            self.clear()
            return
        kept = {name: self._unchanged[name] for name in names & self._unchanged.keys()}
        values = kept | variables.host_values(names - kept.keys(), Spool(*spare_room()))
        with uninterrupted():
            assert self._log
            variables.logged, self._log.size = names, 0
            self._begin(values)
        for known in self._steps.values():
            known.calls.clear()
        self._cost = monotonic() - began

    def _begin(self, snapshot: Mapping[str, HostValue]) -> None:
        self._entries: list[Mapping[str, HostValue] | _Call] = [snapshot]
        # The values in the log that no run has written over, which the next snapshot shares.
        self._unchanged = dict(snapshot)
        # Those that have been in the log, and the bytes of the values that replaced theirs.
        self._entered, self._rewritten = set(snapshot), 0
        self._spool: Spool | None = None
        # How long the logged runs took.
        self._busy = 0.0

    def _enter(self, names: frozenset[str]) -> None:
        """Log the values that these variables have now."""
        if not names:
            return
        if self._spool is None:
            # Most are written once and seldom read, so memory is only the second choice.
            self._spool = Spool(*spare_room(), prefers_disk=True)
        values = self._variables.host_values(names, self._spool)
        for name, value in values.items():
            # It may be a tensor's own memory, which the script can change or free.
            if isinstance(value, np.ndarray) and value.flags.writeable:
                values[name] = self._spool.copy(value)
        with uninterrupted():
            self._entries.append(values)
            self._unchanged |= values
            self._rewritten += sum(values[name].nbytes for name in names & self._entered)
            if self._cost is not None:
                self._cost += (
                    sum(values[x].nbytes for x in names - self._entered) / _BYTES_PER_SECOND
                )
            self._entered |= names
            self._variables.logged |= names

    def _write_feeds(self) -> None:
        """While the workers run."""
        if self._unwritten is not None and self._doubt and self._log:
            call, *_, offset = self._doubt
            try:
                self._log.write(self._unwritten, call.layout, offset)
            except (ResourceExhaustedError, MemoryError) as error:
                self._give_up(error)
            self._unwritten = None


def _feeds_read(computation: Computation) -> list[int]:
    primitives = (node.primitive for node in computation.nodes)
    layers = computation.repetition.feeds.values() if computation.repetition else ()
    return sorted({x.index for x in primitives if isinstance(x, Feed)}.union(*layers))


def _devices(plans: Plans) -> list[Device]:
    """A plan runs on any devices that are like these, whatever their speed."""
    return [replace(device, rates=Rates()) for device in plans.topology.devices]


def _planned_again(
    plans: Plans, step: _Step, sizes: tuple[int, ...]
) -> tuple[Schedule, tuple[int, ...]]:
    try:
        return plans.of(step.key, step.computation, sizes)._schedule, sizes
    except SpecialisationError:
        return plans.of((step, sizes), bound(step.computation, sizes))._schedule, ()


def spare_room(planned: int = 0) -> Room:
    """Half of what is free, once the devices have taken so many bytes more of the host's memory."""
    return Room(max(memory.available() - planned, 0) // 2, spool.free_disk() // 2)
