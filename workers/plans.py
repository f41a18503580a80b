"""A Session's plans, made once for each kind of request and kept in a bounded cache."""

from __future__ import annotations

import sys
from collections.abc import Hashable
from dataclasses import dataclass

from dataflow import switches
from dataflow.request import Request
from placement.plan import Plan
from workers.planner import Planner
from workers.sampling import Sample
from workers.variables import Variables

# More than the workers keep loaded, since a plan holds no device memory.
CACHED_PLANS = 128


@dataclass(eq=False)
class _Entry:
    plan: Plan
    checked_at: int  # the version of the variables' homes that it last suited
    remade_at: int | None = None  # the planner's version, if it has had a second look


class Plans:
    def __init__(self, planner: Planner, variables: Variables, log_placement: bool) -> None:
        self._planner, self._variables, self._log_placement = planner, variables, log_placement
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

    def review(self, sample: Sample) -> None:
        """Learn from a timed step, and change its plan for a clearly faster one."""
        if better := self._planner.review(sample):
            self._log(better)
            for entry in self._entries.values():
                if entry.plan is sample.plan:
                    entry.plan, entry.remade_at = better, self._planner.version

    def _log(self, plan: Plan) -> None:
        if self._log_placement or switches.debugging("plan"):
            print(plan._placement_log(), file=sys.stderr)

    def _key(self, request: Request) -> Hashable:
        if decisive := self._decisive and self._decisive.get(request.key):
            return request.key, tuple((x, request.feeds[x].tobytes()) for x in decisive)
        return request.key

    def _outdated(self, entry: _Entry) -> bool:
        """Another plan has since put a variable elsewhere, so the placer gets a second look.

        Only one for each lasting move: plans that are pinned to disagree would otherwise be made
        again at every run.
        """
        if entry.checked_at == self._variables.version or entry.remade_at == self._planner.version:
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
        plan = self._planner.plan(key, computation)
        self._log(plan)
        for cache in (self._entries, self._decisive):
            if len(cache) >= CACHED_PLANS:
                del cache[next(iter(cache))]
        return key, _Entry(plan, self._variables.version, self._planner.version if remade else None)
