"""A Session's plans, made once for each kind of request and kept in a bounded cache."""

from __future__ import annotations

import sys
from collections.abc import Hashable
from dataclasses import dataclass, replace

from dataflow import switches
from dataflow.request import Request
from placement.pipeline import Options, make_plan
from placement.plan import Plan
from placement.topology import Topology
from workers.variables import Variables

# More than the workers keep loaded, since a plan holds no device memory.
CACHED_PLANS = 128


@dataclass(eq=False)
class _Entry:
    plan: Plan
    checked_at: int  # the version of the variables' homes that it last suited
    remade: bool = False


class Plans:
    def __init__(
        self, topology: Topology, options: Options, variables: Variables, log_placement: bool
    ) -> None:
        self.topology = topology
        self._options, self._variables, self._log_placement = options, variables, log_placement
        self._entries: dict[Hashable, _Entry] = {}
        # For the requests that have them, the feeds whose values a plan depends on.
        self._decisive: dict[Hashable, tuple[int, ...]] = {}

    def get(self, request: Request) -> Plan:
        key = self._key(request)
        entry = self._entries.pop(key, None)
        if entry is None or self._outdated(entry):
            key, entry = self._make(request, remade=entry is not None)
        self._entries[key] = entry
        return entry.plan

    def _key(self, request: Request) -> Hashable:
        if decisive := self._decisive and self._decisive.get(request.key):
            return request.key, tuple((x, request.feeds[x].tobytes()) for x in decisive)
        return request.key

    def _outdated(self, entry: _Entry) -> bool:
        """Another plan has since put a variable elsewhere, so the placer gets a second look.

        Only one: plans that are pinned to disagree would otherwise be made again at every run.
        """
        if entry.remade or entry.checked_at == self._variables.version:
            return False
        moved = self._variables.would_move(entry.plan._schedule)
        entry.checked_at = self._variables.version
        return moved

    def _make(self, request: Request, *, remade: bool) -> tuple[Hashable, _Entry]:
        computation = request.lower()
        self._decisive.pop(request.key, None)
        if computation.decisive_feeds:
            self._decisive[request.key] = tuple(sorted(computation.decisive_feeds))
        key = self._key(request)
        if key in self._entries:
            return key, self._entries.pop(key)
        options = replace(self._options, homes=self._variables.homes())
        plan = make_plan(computation, self.topology, options)
        if self._log_placement or switches.debugging("plan"):
            print(plan._placement_log(), file=sys.stderr)
        for cache in (self._entries, self._decisive):
            if len(cache) >= CACHED_PLANS:
                del cache[next(iter(cache))]
        return key, _Entry(plan, self._variables.version, remade)
