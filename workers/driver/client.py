"""Compiles computations, and calls them on variables that stay on the devices.

    client.write({"w": array})
    step = client.compile(computation)     it reads and writes variables by name
    (loss,) = step(batch)                  only the feeds and the fetches cross

No Graph is involved. Strategies, recomputation, recovery, the lock and the run log all apply here,
so a Session has them as any other frontend does.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from dataflow.core.shapes import TensorType
from dataflow.dtypes import as_dtype
from dataflow.errors import BadValueError
from dataflow.ir.nodes import Computation
from dataflow.passes.simplify import simplify
from dataflow.primitives.boundary import Read, Write
from placement.plan import Plan
from workers.driver import recovery
from workers.driver.device_set import DeviceSet
from workers.driver.recorder import Recorder
from workers.driver.reservations import Reservations
from workers.driver.runner import Runner
from workers.driver.session_lock import SessionLock
from workers.driver.variables import is_hidden
from workers.support.interrupts import uninterrupted

T = TypeVar("T")


class Client:
    """A set of devices, and the variables on them. Threads may share it."""

    def __init__(self, device_set: DeviceSet, logdir: Path | None = None) -> None:
        self.device_set, self.runner, self.lock = device_set, device_set.runner, SessionLock()
        # It must not hold the plans: their keys may hold a graph, and so a Session and this.
        self._parts = self.lock, self.runner, device_set.reservations
        self._open = weakref.finalize(self, _close_in_background, *self._parts)
        # The workers end with the process, and at exit Ray may have gone first.
        self._open.atexit = False
        sampler, described = device_set.sampler, device_set.predictions.described
        self.recorder = Recorder(logdir, sampler, self.runner, described) if logdir else None
        if logdir:
            device_set.want_predictions()
        self._types: dict[str, TensorType] = {}

    @property
    def is_open(self) -> bool:
        return self._open.alive

    def compile(self, computation: Computation, label: str = "computation") -> Executable:
        """`label` names it in the run log. It is planned and built when first needed."""
        for node in computation.nodes:
            if isinstance(node.primitive, Read | Write):
                self._declare(node.primitive.variable, node.type)
        return Executable(self, simplify(computation), label)

    def read(self, names: Collection[str]) -> dict[str, np.ndarray]:
        """The arrays may be the Client's own, so a caller must not change them."""
        return self.between_steps(partial(self.runner.variables.read_all, names))

    def write(self, values: Mapping[str, np.ndarray]) -> None:
        """The arrays become the Client's own. They go to the devices when a call needs them."""
        for name, value in values.items():
            self._declare(name, TensorType(as_dtype(value.dtype), value.shape))
        self.between_steps(partial(self.runner.variables.assign, values), overwrites=True)

    def drop(self, names: Collection[str]) -> None:
        """Forget these variables, and free their memory. The next use takes the initial value."""

        def drop() -> None:
            self.runner.variables.drop(names)
            if self.runner.is_connected:
                self.runner.loader.unload_users_of(names)

        self.between_steps(drop, overwrites=True)

    def between_steps(self, action: Callable[[], T], overwrites: bool = False) -> T:
        """Call `action` under the lock, once no run is in doubt, and again if a worker dies."""

        def settled() -> T:
            self.runner.settle()
            return action()

        return self.lock.take(recovery.attempt, self.device_set, settled, None, overwrites)

    def execute(
        self,
        plan: Plan,
        feeds: Sequence[np.ndarray],
        label: Callable[[], str],
        sizes: tuple[int, ...] = (),
    ) -> list[np.ndarray]:
        """Run a plan once. The caller holds the lock, and is inside `recovery.attempt`."""
        device_set = self.device_set
        run = partial(self.recorder.run, label) if self.recorder else device_set.sampler.run
        return device_set.journal.run(run, device_set.plans, plan, feeds, sizes)

    def close(
        self,
        before: Callable[[], None] | None = None,
        leave: Callable[[ExitStack], None] | None = None,
    ) -> None:
        """Free the devices' memory. A call in another thread ends with an error.

        Its owner may still use it in `before`. `leave` is called once, whatever fails, and what
        it pushes on the stack is called when the devices are free.
        """
        if self.lock.is_forked or not self.is_open:
            return
        try:
            if before:
                before()
            if self.runner.has_steps_in_progress:
                # Their errors have nowhere else to go.
                self.lock.if_free(self.runner.drain)
        finally:
            with uninterrupted(), ExitStack() as closing:
                if self._open.detach():
                    if self.recorder:
                        closing.callback(self.recorder.close)
                    if leave:
                        leave(closing)
                    _close(*self._parts, self.device_set.journal.clear)

    def _declare(self, name: str, type: TensorType) -> None:
        if is_hidden(name):
            raise BadValueError(f"A variable's name may not have a colon in it, as {name!r} has.")
        if (known := self._types.setdefault(name, type)) != type:
            raise BadValueError(f"The variable {name!r} is {known}, so it cannot be {type}.")


class Executable:
    """A compiled computation. Its plan is made again if the devices or their speeds change."""

    def __init__(self, client: Client, computation: Computation, label: str) -> None:
        self.computation, self._client, self._label = computation, client, lambda: label
        self._key = object()
        self._updates = any(isinstance(node.primitive, Write) for node in computation.nodes)

    def __call__(self, *feeds: np.ndarray) -> list[np.ndarray]:
        """Its fetches. The writes take effect exactly once, or not at all if it raises an error."""
        client, step = self._client, partial(self._step, self._checked(feeds))
        return client.lock.take(recovery.attempt, client.device_set, step, self._finish)

    def plan(self) -> Plan:
        """The Plan that a call would use. It changes no variable."""

        def logged() -> Plan:
            self._client.device_set.want_predictions()
            plan = self._client.device_set.predictions.described(self._plan(), ())
            if recorder := self._client.recorder:
                recorder.add_plan(plan, self._label)
            return plan

        return self._client.lock.take(logged)

    def profile(self, *feeds: np.ndarray) -> dict[int, np.ndarray]:
        """Call it, and give each device's (start, end) for each step of its program."""
        runner, arrays = self._client.runner, self._checked(feeds)

        def run(plan: Plan, feeds: Sequence[np.ndarray], _: object) -> list[np.ndarray]:
            return runner.run(plan._schedule, feeds, timed=True)

        def timed() -> dict[int, np.ndarray]:
            device_set = self._client.device_set
            recovery.catch_up(device_set)
            device_set.journal.run(run, device_set.plans, self._plan(), arrays, ())
            return runner.times()

        return self._client.lock.take(timed)

    def _plan(self) -> Plan:
        return self._client.device_set.plans.of(self._key, self.computation)

    def _step(self, feeds: Sequence[np.ndarray]) -> list[np.ndarray]:
        self._client.runner.settle()
        return self._finish(self._client.execute(self._plan(), feeds, self._label))

    def _finish(self, fetches: list[np.ndarray]) -> list[np.ndarray]:
        if recorder := self._client.recorder:
            recorder.count_run(self._updates)
        return fetches

    def _checked(self, feeds: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        """Copying a feed to its slot would silently broadcast or cast it."""
        types = self.computation.feed_types
        if len(feeds) == len(types) and all(
            x.shape == type.shape and x.dtype == type.dtype.dtype
            for x, type in zip(feeds, types, strict=True)
        ):
            return feeds
        given = ", ".join(str(TensorType(as_dtype(x.dtype), x.shape)) for x in feeds)
        raise BadValueError(f"{self._label()} takes ({', '.join(map(str, types))}), not ({given}).")


def _close(
    lock: SessionLock,
    runner: Runner,
    reservations: Reservations | None,
    free_more: Callable[[], None] = lambda: None,
) -> None:
    def release() -> None:
        if reservations:
            reservations.close()

    def free() -> None:
        runner.close()
        free_more()
        # The last holder of the lock may have been choosing devices.
        release()

    lock.is_over = True
    if reservations:
        reservations.closed = True
    if runner.is_connected:
        # This ends a run in another thread.
        runner.worker_group.close()
    release()
    lock.finish(free)


def _close_in_background(
    lock: SessionLock, runner: Runner, reservations: Reservations | None
) -> None:
    """The garbage collector may have interrupted code that holds Ray's locks, or ours."""
    if not lock.is_forked:
        threading.Thread(target=_close, args=(lock, runner, reservations), daemon=True).start()
