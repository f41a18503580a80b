"""Gives variables their initial values, when a plan first needs one or the user asks."""

from __future__ import annotations

import secrets
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from itertools import count

import numpy as np

from dataflow.core.graph import Graph
from dataflow.lowering.fills.fill import HostValue, Value
from dataflow.lowering.initial_values import initial_value
from dataflow.lowering.live_values import Resident
from dataflow.lowering.request import Request
from dataflow.support.file_arrays import FileArray, unmapped
from dataflow.support.progress import stage
from dataflow.support.spool import Spool
from workers.driver.variables import Variables, is_hidden, spooled


class _Sessions(count):
    """Numbers a graph's Sessions."""


class Initialiser:
    def __init__(self, graph: Graph) -> None:
        # A graph may own a Session, whose finaliser holds this.
        self._graph: Graph = weakref.proxy(graph)
        self._times: Counter[str] = Counter()
        # Each later Session of a graph is a new trial. With the graph's entropy this fits in int64.
        self._offset = secrets.randbits(61) if next(graph._attached(_Sessions)) else 0
        # Variables that may not have taken their first values from others yet.
        self._waiting: list[tuple[str, frozenset[str]]] = []
        self._dependants_seen = 0

    def first(self, name: str, read: Callable[[str], Value]) -> HostValue:
        if is_hidden(name):
            return Resident.blank(name)
        # Weights that nobody initialises are the graph's, so a Model and a Session agree on them.
        offset = self._offset if name in self._graph._unseeded else 0
        value = initial_value(self._graph, name, offset=offset, read=read)
        self._times[name] = 1
        return unmapped(value)

    def before_writing(self, written: frozenset[str], variables: Variables) -> None:
        """Let each variable that starts as a function of others see them before they change."""
        fresh = self._graph._dependants[self._dependants_seen :]
        self._dependants_seen += len(fresh)
        self._waiting += fresh
        if not self._waiting:
            return
        if due := {name: None for name, sources in self._waiting if sources & written}:
            variables.define([name for name in due if name not in variables.lost])
            self._waiting = [entry for entry in self._waiting if entry[0] not in due]

    @stage("loading weights")
    def run(self, request: Request, variables: Variables) -> None:
        """Initialise all the variables that the request names, or none."""
        values: dict[str, HostValue] = {}
        spool = Spool()

        def read(name: str) -> Value:
            value = values[name] if name in values else variables.value(name)
            return np.asarray(value) if isinstance(value, FileArray) else value

        for name in request.initializes:
            times, offset = self._times[name], self._offset
            value = initial_value(
                self._graph, name, times=times, offset=offset, read=read, fed=request.fed
            )
            values[name] = spooled(unmapped(value), spool)
        self.assign(values, variables)
        self._times.update(values.keys())

    def assign(self, values: Mapping[str, HostValue], variables: Variables) -> None:
        variables.assign({**self._lost_counters(variables), **values})

    def overwrite(self, values: Mapping[str, HostValue], variables: Variables) -> None:
        variables.overwrite({**self._lost_counters(variables), **values})

    def _lost_counters(self, variables: Variables) -> dict[str, Value]:
        """Users cannot name the counters of random ops, so those that were lost start again."""
        return {
            name: initial_value(self._graph, name, offset=self._offset, read=variables.value)
            for name in variables.lost
            if self._graph._variables[name]._counts_runs
        }
