"""Plans on disk, so that a program that is run again plans nothing.

A plan is named by its computation (with each op's name, file and line), its topology and its
options. What it shares with the computation is not stored, but found again there. So a stored plan
holds no constant of the user's, and a loaded one refers to this process's own ops.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import fields, replace
from itertools import chain
from operator import attrgetter
from typing import Any
from weakref import WeakKeyDictionary

from dataflow.core.origin import Origin
from dataflow.ir.nodes import Computation
from dataflow.support import switches
from dataflow.support.gc_pause import collector_paused
from placement.pipeline import Options, make_plan, warn_about
from placement.plan import Plan
from placement.topology import Topology
from workers.support import result_cache
from workers.support.disk_cache import Entry
from workers.support.result_cache import NotStorableError, plain

_MOST_BYTES, _MOST_PLANS = 256 << 20, 512
# A smaller computation is planned in a millisecond or two, which is what a file would take.
_FEWEST_NODES = 64
_TAKEN_APART = ("nodes", "ops", "aliases", "repetition")


class StoredPlans:
    def __init__(self) -> None:
        self._names: WeakKeyDictionary[Plan, str] = WeakKeyDictionary()

    @collector_paused()
    def plan(self, computation: Computation, topology: Topology, options: Options) -> Plan:
        """What `make_plan` gives, from the disk if it is there."""
        # Measured times never recur.
        is_worthwhile = len(computation.nodes) >= _FEWEST_NODES and topology.basis != "measured"
        if not (is_worthwhile and switches.enabled("plan_cache")):
            return make_plan(computation, topology, options)
        disk = result_cache.results_in("plans", _MOST_BYTES, _MOST_PLANS)
        name, given = self._identify(computation, topology, options) if disk else ("", [])
        if not (disk and name):
            return make_plan(computation, topology, options)
        entry = disk.find(name)
        if entry and isinstance(plan := result_cache.loads(entry.program, given), Plan):
            warn_about(plan)
        else:
            plan = make_plan(computation, topology, options)
            with suppress(NotStorableError):
                # The copy has none of what has been worked out from the plan since.
                disk.store(Entry((name,), result_cache.dumps(replace(plan), given)))
        self._names[plan] = name
        return plan

    def _identify(
        self, computation: Computation, topology: Topology, options: Options
    ) -> tuple[str, list[object]]:
        """The plan's name, or "" if it can have none, and the objects that it may refer to."""
        like = self._names.get(options.like) if options.like else ""
        if like is None:
            return "", []
        try:
            facts, parts = _described(computation)
            facts += like, plain(topology), plain(replace(options, like=None))
        except NotStorableError:
            return "", []
        return result_cache.name_of(facts), [topology, *parts]


def _described(computation: Computation) -> tuple[list[object], list[object]]:
    """A computation as plain data, and its parts, in an order that is the same for equal ones."""
    nodes, ops = computation.nodes, computation.ops
    place = {node: number for number, node in enumerate(nodes)}.__getitem__
    values: dict[Any, int] = {}
    origins: dict[Origin, int] = {}

    def numbered(table: dict[Any, int], value: object) -> int:
        return table.setdefault(value, len(table))

    of_nodes = [
        (
            numbered(values, x.primitive),
            numbered(values, x.type),
            numbered(origins, x.origin),
            [*map(place, x.inputs), x.device, x.microbatch],
        )
        for x in nodes
    ]
    of_ops = [
        (name, numbered(origins, x.origin), numbered(values, x.type), x.inputs)
        for name, x in ops.items()
    ]
    listed, of_origins = list(origins), []
    for x in listed:
        listed += (other for other in x.colocated_with if other not in origins)
        beside = [numbered(origins, other) for other in x.colocated_with]
        asked = x.request and numbered(values, x.request), beside
        role = x.phase.name, x.gradient_of, x.recomputed
        of_origins.append((x.name, x.kind, x.file, x.line, asked, role))
    names = (x.name for x in fields(computation) if x.name not in _TAKEN_APART)
    others = plain([list(values), *(getattr(computation, name) for name in names)])
    facts = [of_nodes, of_ops, of_origins, list(computation.aliases.items()), others]
    parts = [computation, ops, computation.aliases, *nodes, *(x.primitive for x in nodes), *listed]
    if repetition := computation.repetition:
        layers = [*chain(*repetition.origins)]
        facts += [[*map(attrgetter(x), layers)] for x in ("name", "kind", "file", "line")]
        facts += [
            repetition.layers,
            plain([[*repetition.feeds.values()], [*repetition.constants.values()]]),
        ]
        facts += [list(repetition.variables.values()), list(repetition.constants)]
        parts += [repetition, *layers, *repetition.constants.values()]
    return facts, parts
