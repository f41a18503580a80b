"""The Session: a graph, its devices, and the values of its variables."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Self, TypeVar

import numpy as np

from dataflow.core.graph import Graph, get_default_graph
from dataflow.lowering.request import Request
from dataflow.lowering.streams import Streams
from dataflow.models.sharing import Peer
from placement.dashboard.writer import checked_folder
from placement.pipeline import Options
from placement.plan import Plan
from placement.strategies.base import Strategy
from workers.config import ConfigProto, check_arguments, topology_of
from workers.devices.selection import DeviceInfo, DevicesArgument
from workers.driver import recovery
from workers.driver.device_set import DeviceSet
from workers.driver.dispatch import Dispatcher
from workers.driver.hosting import Hosting, OnThreads
from workers.driver.initialiser import Initialiser
from workers.driver.recorder import Recorder
from workers.driver.reservations import Reservations
from workers.driver.runner import Runner
from workers.driver.session_lock import SessionLock
from workers.planning.plans import Plans
from workers.support.interrupts import uninterrupted

T = TypeVar("T")


class Session:
    """Runs parts of a graph on a set of devices, and holds the values of its variables.

    `devices` is a count, or a list of names and LogicalDevices; None takes every GPU, or else one
    CPU device. `strategy` is one from `df.distribute`; None places one copy of the graph.
    `address` names a Ray cluster, and `logdir` a folder for the dashboard. `transport="ray"` sends
    tensors through Ray's object store. A run may take `timeout` seconds, planning and building
    aside. A `deterministic` Session plans without the clock or measured times.

    It sees the values that the graph's Models and functions have written.

    Runs from several threads take turns. A forked process cannot use its parent's Session.
    """

    _hosting: type[Hosting] = Hosting

    def __init__(
        self,
        *,
        devices: DevicesArgument = None,
        strategy: Strategy | None = None,
        address: str | None = None,
        graph: Graph | None = None,
        logdir: str | os.PathLike[str] | None = None,
        allow_soft_placement: bool = False,
        log_device_placement: bool = False,
        config: ConfigProto | None = None,
        transport: str = "auto",
        timeout: float | None = None,
        deterministic: bool = False,
    ) -> None:
        check_arguments(strategy, graph, config, transport, timeout)
        folder = None if logdir is None else checked_folder(logdir)
        config = config or ConfigProto()
        self._graph = graph or get_default_graph()
        self._graph._has_had_session = True
        options = Options(
            strategy=strategy,
            allow_soft_placement=allow_soft_placement or config.allow_soft_placement,
            deterministic=deterministic,
        )
        self._lock, self._streams = SessionLock(), Streams()
        self._initialiser = Initialiser(self._graph)
        self._scopes: list[ExitStack] = []
        self._device_set = device_set = DeviceSet(
            config._devices(address) if devices is None else devices,
            hosting := self._hosting(address, transport),
            topology_of(hosting, deterministic),
            options,
            self._initialiser.first,
            timeout=None if timeout is None else float(timeout),
            log_placement=log_device_placement or config.log_device_placement,
        )
        self._runner, self._sampler = device_set.runner, device_set.sampler
        # It must not hold the graph, which may hold this Session.
        parts = self._lock, self._runner, device_set.reservations
        self._open = weakref.finalize(self, _close_in_background, *parts)
        # The workers end with the process, and at exit Ray may have gone first.
        self._open.atexit = False
        self._recorder = Recorder(folder, self._sampler, self._runner) if folder else None
        self._dispatcher = Dispatcher(
            self._graph, strategy, device_set, self._initialiser, self._recorder
        )
        self._is_asynchronous = not getattr(strategy, "_synchronous", True)
        self._peer = Peer(self._graph, self)
        # The Session that Models and functions share hands its values back as it closes.
        self._before_closing: Callable[[], None] | None = None

    @property
    def graph(self) -> Graph:
        """The graph that it runs."""
        return self._graph

    @property
    def devices(self) -> list[DeviceInfo]:
        """The devices that it has now."""
        return list(self._device_set.devices)

    def list_devices(self) -> list[DeviceInfo]:
        """`devices`, under TensorFlow's name."""
        return self.devices

    def run(self, fetches: Any, feed_dict: Mapping[Any, Any] | None = None) -> Any:
        """The values of `fetches`, nested as they are. The arrays are the caller's to keep.

        A run that raises an error has changed no variable. After a timeout, Ctrl-C or a
        stopped worker it has changed either none, or all that it would have.
        """
        try:
            request = Request(self._graph, fetches, feed_dict)
            if not self._peer.is_following:
                return self._lock.take(self._run, request)
            written = self._peer.before(request)
            try:
                return self._lock.take(self._run, request)
            finally:
                self._peer.wrote(written)
        except MemoryError as error:
            raise recovery.out_of_memory(error) from error

    def plan(self, fetches: Any, feed_dict: Mapping[Any, Any] | None = None) -> Plan:
        """The Plan that `run` would use. Nothing runs."""
        return self._lock.take(self._plan, Request(self._graph, fetches, feed_dict))

    def update_devices(self, devices: DevicesArgument = None) -> None:
        """Choose the devices again, from the hosts that the cluster has now.

        `devices` is as for a new Session, but None repeats this Session's last request. Variables
        keep their values. If the request cannot be met, nothing changes.
        """
        self._surviving(lambda: self._device_set.move(devices))

    def close(self) -> None:
        """Free the devices' memory. A run in another thread ends with an error."""
        if self._lock.is_forked or not self._open.alive:
            return
        try:
            if self._before_closing:
                self._before_closing()
            if self._runner.has_steps_in_progress:
                # Their errors have nowhere else to go.
                self._lock.if_free(self._runner.drain)
        finally:
            with uninterrupted(), ExitStack() as closing:
                if self._open.detach():
                    self._peer.leave(self)
                    if self._recorder:
                        closing.callback(self._recorder.close)
                    closing.callback(self._streams.close)
                    _close(self._lock, self._runner, self._device_set.reservations)

    def as_default(self) -> AbstractContextManager[Any]:
        """A context in which `Tensor.eval` and `Operation.run` use this Session."""
        return self._graph._sessions.holding(self)

    def __enter__(self) -> Self:
        scope = ExitStack()
        scope.enter_context(self._graph.as_default())
        scope.enter_context(self.as_default())
        self._scopes.append(scope)
        return self

    def __exit__(self, *_: object) -> None:
        with self._scopes.pop():
            self.close()

    @property
    def _plans(self) -> Plans:
        return self._device_set.plans

    def _run(self, request: Request) -> Any:
        if self._graph._has_streams:
            return self._streams.run(request, self._dispatcher)
        return self._dispatcher.run(request)

    def _plan(self, request: Request) -> Plan:
        if self._graph._has_streams:
            self._streams.supply(request, consume=False)
        return self._dispatcher.plan(request)

    def _held_variables(self) -> list[str]:
        """The variables that have been given a value so far, though it may have been lost."""
        return [name for name in self._graph._variables if self._runner.variables.knows(name)]

    def _read_variables(self, names: Collection[str]) -> dict[str, np.ndarray]:
        """The arrays may be the Session's own, so a caller must not change them."""
        self._peer.catch_up(names)
        return self._read_own(names)

    def _assign_variables(self, values: Mapping[str, np.ndarray]) -> None:
        """The arrays become the Session's own."""
        self._assign_own(values)
        if self._peer.is_following:
            self._peer.wrote(values)

    def _read_own(self, names: Collection[str]) -> dict[str, np.ndarray]:
        def read() -> dict[str, np.ndarray]:
            self._runner.settle()
            return self._runner.variables.read_all(names)

        return self._surviving(read)

    def _assign_own(self, values: Mapping[str, np.ndarray]) -> None:
        def assign() -> None:
            self._runner.settle()
            self._initialiser.assign(values, self._runner.variables)

        self._surviving(assign, overwrites=True)

    def _surviving(self, action: Callable[[], T], overwrites: bool = False) -> T:
        """Do something with the workers, in turn with other threads, whoever dies meanwhile."""
        return self._lock.take(recovery.attempt, self._device_set, action, None, overwrites)


class InteractiveSession(Session):
    """A Session that is the default one until it is closed. It takes Session's arguments."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._defaults = self._graph._sessions.items
        self._defaults.append(self)

    def close(self) -> None:
        if self in self._defaults:
            self._defaults.remove(self)
        super().close()


class LocalSession(Session):
    """A Session whose workers are threads of this process, so that tests need no Ray."""

    _hosting = OnThreads


def _close(lock: SessionLock, runner: Runner, reservations: Reservations) -> None:
    def free() -> None:
        runner.close()
        # The last turn may have been choosing devices.
        reservations.close()

    lock.is_over = reservations.closed = True
    # This ends a run in another thread.
    runner.worker_group.close()
    reservations.close()
    lock.finish(free)


def _close_in_background(lock: SessionLock, runner: Runner, reservations: Reservations) -> None:
    """The garbage collector may have interrupted code that holds Ray's locks, or ours."""
    if not lock.is_forked:
        threading.Thread(target=_close, args=(lock, runner, reservations), daemon=True).start()
