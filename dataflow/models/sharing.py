"""Lets a Session that the user opens see what the graph's Models and functions have learnt.

Each Session has its own values. But whatever is written in the one that Models and functions share,
or by `fit` anywhere, goes stale in the others, which copy it when they next need it.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Protocol

from cachetools import LRUCache

from dataflow.core.graph import Graph
from dataflow.core.tensor import Operation, needed
from dataflow.errors import BadValueError
from dataflow.lowering.fills.fill import HostValue
from dataflow.lowering.request import Request
from dataflow.primitives.boundary import Read
from dataflow.primitives.state import Assign, ReadLatest

_REMEMBERED_REQUESTS = 128


class VariableOwner(Protocol):
    """A Session, or the DefaultSession. These calls copy nothing from any other."""

    def _held_variables(self) -> list[str]: ...

    def _own_values(self, names: Collection[str]) -> dict[str, HostValue]: ...

    def _assign_own(self, values: Mapping[str, HostValue]) -> None: ...


class _SyncGroup:
    def __init__(self) -> None:
        self.open: weakref.WeakSet[VariableSync] = weakref.WeakSet()
        self.default_session: VariableSync | None = None
        # Who has the newest value of a variable. For any other it is the DefaultSession.
        self.newest: dict[str, VariableSync] = {}
        # Writes are followed only while there is both a DefaultSession and a user's Session.
        self.is_mixed = False

    def recount(self) -> None:
        self.is_mixed = self.default_session is not None and len(self.open) > 1


class VariableSync:
    """What one owner has yet to copy from the graph's others."""

    def __init__(
        self, graph: Graph, owner: VariableOwner, *, is_default_session: bool = False
    ) -> None:
        self._graph, self._owner = graph, weakref.ref(owner)
        self._group = group = graph._attached(_SyncGroup)
        self._stale: dict[str, VariableSync] = {}
        if group.default_session and (default_session := group.default_session._owner()):
            self._stale = dict.fromkeys(
                self._shareable(default_session._held_variables()), group.default_session
            )
        self._stale |= group.newest
        # What a user's Session has written, and the DefaultSession does not know of.
        self._changed: set[str] = set()
        self._uses: LRUCache[Hashable, tuple[set[str], set[str]]] = LRUCache(_REMEMBERED_REQUESTS)
        group.open.add(self)
        group.default_session = self if is_default_session else group.default_session
        group.recount()

    @property
    def is_following(self) -> bool:
        return self._group.is_mixed or bool(self._stale)

    def leave(self, owner: VariableOwner) -> None:
        """The DefaultSession's outlasts the Sessions that it is lent to."""
        if self._owner() is owner:
            self._group.open.discard(self)
            self._group.recount()

    def before(self, request: Request) -> set[str]:
        """Copy what a run needs. It gives the variables that the run writes."""
        if request.key not in self._uses:
            self._uses[request.key] = uses_of(needed(request.roots, request.fed))
        read, written = self._uses[request.key]
        if request.initializes:
            self.catch_up(read)
            if self is not self._group.default_session:
                # Scripts initialise by habit, which must never cost a Model its weights.
                self._forget(written)
                return set()
        else:
            self.catch_up(read | written)
        return written

    def catch_up(self, names: Iterable[str]) -> None:
        if not self._stale:
            return
        wanted = set(names)
        for name, sources in reversed(self._graph._dependants):
            if name in wanted and name not in self._stale:
                wanted |= sources
        due = {name: self._stale[name] for name in wanted & self._stale.keys()}
        for source in set(due.values()):
            theirs = sorted(name for name in due if due[name] is source)
            owner, own = source._owner(), self._owner()
            if owner and own and source in self._group.open:
                own._assign_own(owner._own_values(theirs))
            elif lost := [name for name in theirs if self._group.newest.get(name) is source]:
                raise BadValueError(
                    f"`fit` trained '{lost[0]}' in a Session that is now closed, and its value "
                    "went with it. Stay inside that `with` block, or open no Session for `fit`. To "
                    "go on here, load saved weights, or run the variables' initializer."
                )
            self._forget(theirs)

    def wrote(self, names: Iterable[str]) -> None:
        if self is self._group.default_session:
            self.publish(names)
        else:
            written = self._shareable(names)
            self._forget(written)
            self._changed.update(written)

    def publish(self, names: Iterable[str]) -> None:
        """Its values of these are the newest."""
        news = dict.fromkeys(self._shareable(names), self)
        self._group.newest |= news
        for other in list(self._group.open):
            other._forget(news)
            if other is not self:
                other._stale |= news

    def hand_over(self) -> None:
        """A Model or function is used inside this Session's block, and must see its writes."""
        if self._changed and (default_session := self._group.default_session):
            default_session._stale |= dict.fromkeys(self._changed, self)
            self._changed = set()

    def _forget(self, names: Iterable[str]) -> None:
        for name in names:
            self._stale.pop(name, None)
            self._changed.discard(name)

    def _shareable(self, names: Iterable[str]) -> list[str]:
        """Each Session counts its own runs of the random ops."""
        return [name for name in names if not self._graph._variables[name]._counts_runs]


def uses_of(ops: Iterable[Operation]) -> tuple[set[str], set[str]]:
    """The names of the variables that these ops read, and of those that they write."""
    primitives = [op._primitive for op in ops]
    read = {x.variable for x in primitives if isinstance(x, Read | ReadLatest)}
    return read, {x.variable for x in primitives if isinstance(x, Assign)}
