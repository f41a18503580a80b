"""The Session that a graph's functions and Models share.

Values live in a Session, and a training function, an evaluation function and a Model must all see
the same ones. So a graph has one Session for them, opened on first use. When one of them asks for
other devices, the values move to a new Session.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dataflow.core.graph import Graph
from dataflow.data import iterators
from dataflow.errors import BadValueError
from dataflow.layers.weights import DefaultStore
from dataflow.lowering.fills.fill import HostValue, copy_value
from dataflow.models.session import Session, open_session
from dataflow.models.sharing import VariableSync
from dataflow.support.file_arrays import Array


@dataclass(frozen=True, eq=False)
class SessionOptions:
    """What was asked of the Session. None leaves a thing as it is."""

    devices: Any = None
    strategy: Any = None
    logdir: str | os.PathLike[str] | None = None
    precision: str | None = None

    def over(self, earlier: SessionOptions) -> SessionOptions:
        """Devices and a strategy are chosen together, so naming either replaces both."""
        devices_from = earlier if self.devices is None and self.strategy is None else self
        return replace(
            devices_from,
            logdir=earlier.logdir if self.logdir is None else self.logdir,
            precision=earlier.precision if self.precision is None else self.precision,
        )

    def __eq__(self, other: object) -> bool:
        # Strategies are values, though two that are alike are separate objects.
        return isinstance(other, SessionOptions) and repr(self) == repr(other)


class DefaultSession:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._options = SessionOptions()
        self._last_asked: SessionOptions | None = None
        self._session: Session | None = None
        # The values between one Session and the next. If that cannot open, they stay here.
        self._saved_values: dict[str, HostValue] = {}
        self._positions: dict[str, list[int]] = {}
        self._entropy: int | None = None
        self._lock = threading.RLock()
        self._sync = VariableSync(graph, self, is_default_session=True)

    def session(self, asked: SessionOptions) -> Session:
        self.sync_with_enclosing()
        with self._lock:
            if self._session is None or asked is not self._last_asked:
                options = asked.over(self._options)
                if self._session is None or options != self._options:
                    self._open(options)
                self._last_asked = asked
            assert self._session is not None
            return self._session

    def sync_with_enclosing(self) -> None:
        """Inside a Session's block, what that Session has written counts here too."""
        if enclosing := self.graph._sessions.items:
            enclosing[-1]._sync.hand_over()

    def free_devices(self) -> None:
        """Free the devices, and keep the values."""
        with self._lock:
            if (session := self._session) is not None:
                self._keep_values()
                session.close()

    def _keep_values(self) -> None:
        with self._lock:
            if (session := self._session) is not None:
                self._saved_values = session._own_values(session._held_variables())
                self._positions = iterators.positions(session)
                session._before_closing = self._session = None

    def _open(self, options: SessionOptions) -> None:
        # The old one goes first, since on a cluster the new one may need its devices.
        self.free_devices()
        given = {name: x for name, x in vars(options).items() if x is not None}
        opened = open_session(self.graph, **given)
        opened._sync.leave(opened)
        opened._sync = self._sync
        self._entropy = opened._streams.entropy = self._entropy or opened._streams.entropy
        opened._assign_own(self._saved_values)
        iterators.move_to(opened, self._positions)
        opened._before_closing = self._keep_values
        self._session, self._options, self._saved_values = opened, options, {}

    def _read_variables(self, names: Collection[str]) -> dict[str, np.ndarray]:
        if session := self._holder(names):
            return session._read_variables(names)
        return {name: np.asarray(self._saved_values[name]) for name in names}

    def _define_variables(self, names: Collection[str]) -> None:
        if session := self._holder(names):
            session._define_variables(names)

    def _copy_from_variables(self, arrays: Mapping[str, Array]) -> None:
        if session := self._holder(arrays):
            session._copy_from_variables(arrays)
            return
        for name, array in arrays.items():
            copy_value(self._saved_values[name], array)

    def _holder(self, names: Collection[str]) -> Session | None:
        """The Session to read these from, unless they are all here."""
        self.sync_with_enclosing()
        self._sync.catch_up(names)
        return None if self._has_saved(names) else self.session(SessionOptions())

    def _has_saved(self, names: Collection[str]) -> bool:
        return self._session is None and self._saved_values.keys() >= set(names)

    def _assign_variables(self, values: Mapping[str, HostValue]) -> None:
        self._assign_own(values)
        self._sync.wrote(values)

    def _held_variables(self) -> list[str]:
        return (
            list(self._saved_values) if self._session is None else self._session._held_variables()
        )

    def _own_values(self, names: Collection[str]) -> dict[str, HostValue]:
        if self._has_saved(names):
            return {name: self._saved_values[name] for name in names}
        return self.session(SessionOptions())._own_values(names)

    def _assign_own(self, values: Mapping[str, HostValue]) -> None:
        if self._session is None:
            self._saved_values |= values
        else:
            self._session._assign_own(values)


def default_session_of(graph: Graph) -> DefaultSession:
    shared = graph._attached(DefaultStore)
    with graph._lock:
        if not isinstance(shared.store, DefaultSession):
            shared.store = DefaultSession(graph)
        return shared.store


class SessionProvider:
    """Finds the Session for one function or Model.

    Inside a Session's `with` block that is the one, unless this has used the shared one before.
    """

    def __init__(self, options: SessionOptions) -> None:
        self.options = options
        self.is_at_default_session = False
        self._borrowed: Session | None = None

    def session(self, graph: Graph) -> Session:
        if not self.is_at_default_session and (borrowed := self._users_own(graph)) is not None:
            if self.options != SessionOptions():
                raise BadValueError(
                    "It runs in the Session that you opened, so give devices, strategy, logdir "
                    "and precision to that Session."
                )
            return borrowed
        self.is_at_default_session = True
        return default_session_of(graph).session(self.options)

    def _users_own(self, graph: Graph) -> Session | None:
        if graph._sessions.items:
            self._borrowed = graph._sessions.items[-1]
        elif self._borrowed is not None and not self._borrowed._is_open:
            if any(not variable._counts_runs for variable in graph._variables.values()):
                raise BadValueError(
                    "The variables' values were in a Session that is now closed. Stay inside its "
                    "`with` block, or open no Session at all, and one is kept for you."
                )
            self._borrowed = None
        return self._borrowed
