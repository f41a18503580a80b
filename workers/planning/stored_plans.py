"""Plans on disk, so that a program that is run again plans nothing.

A plan is named by its computation, its topology and its options. What it shares with the
computation is not stored, but found again there. So a stored plan holds no constant of the user's
and no line number, and a loaded one refers to this process's own ops.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import chain, count
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from dataflow.core.origin import Origin
from dataflow.ir.nodes import Computation, Node
from dataflow.ir.repetition import Repetition
from dataflow.primitives.sources import Constant
from dataflow.support import switches
from dataflow.support.gc_pause import collector_paused
from dataflow.support.symbolic.example import Condition, Example, current_example
from placement.pipeline import Options, make_plan, warn_about
from placement.plan import Plan
from placement.schedule.program import HostCall
from placement.topology import Topology
from workers.support import result_cache
from workers.support.disk_cache import Entry
from workers.support.result_cache import NotStorableError, given, plain

_MOST_BYTES, _MOST_PLANS = 256 << 20, 512
# A smaller computation is planned in a millisecond or two, which is what a file would take.
_FEWEST_NODES = 64
_APART = ("nodes", "ops", "aliases", "repetition")


class _Stored(NamedTuple):
    plan: Plan
    conditions: Sequence[Condition]  # the guards that planning took on symbolic sizes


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
        like = self._names.get(options.like) if options.like else ""
        if disk is None or like is None:
            return make_plan(computation, topology, options)
        example = current_example() or Example(())
        try:
            parts = _Parts(computation, topology)
            settings = plain([topology, replace(options, like=None), example.sizes])
        except NotStorableError:
            return make_plan(computation, topology, options)
        entry = disk.find(name := result_cache.name_of((parts.facts, like, settings)))
        if entry and isinstance(found := result_cache.loads(entry.program, parts.find), _Stored):
            plan = found.plan
            example.conditions.update(dict.fromkeys(found.conditions))
            warn_about(plan)
        else:
            plan = make_plan(computation, topology, options)
            with suppress(NotStorableError):
                disk.store(Entry((name,), parts.stored(plan, [*example.conditions])))
        self._names[plan] = name
        return plan

    def advice(self, plan: Plan, worked_out: Callable[[], str]) -> str:
        """Advice takes a second plan to work out, so it is stored beside the first."""
        disk = result_cache.results_in("plans", _MOST_BYTES, _MOST_PLANS)
        if disk is None or plan not in self._names:
            return worked_out()
        if entry := disk.find(name := result_cache.name_of((self._names[plan], "advice"))):
            return entry.program.decode(errors="replace").strip()
        text = worked_out()
        disk.store(Entry((name,), f"{text}\n".encode()))
        return text


class _Parts:
    """A computation as plain `facts`, and its parts, in the same order for any equal one."""

    def __init__(self, computation: Computation, topology: Topology) -> None:
        self._computation, nodes = computation, computation.nodes
        values: dict[Any, int] = defaultdict(count().__next__)
        origins: dict[Origin, int] = defaultdict(count().__next__)
        place = dict(zip(nodes, count())).__getitem__
        of_nodes = [
            (
                values[x.primitive],
                values[x.type],
                origins[x.origin],
                x.device,
                x.microbatch,
                *map(place, x.inputs),
            )
            for x in nodes
        ]
        of_ops = [(origins[x.origin], values[x.type], x.inputs) for x in computation.ops.values()]
        self._origins, of_origins = list(origins), []
        for x in self._origins:
            asked = None
            if x.is_constrained:
                self._origins += (other for other in x.colocated_with if other not in origins)
                asked = values[x.request], [origins[other] for other in x.colocated_with]
            role = x.phase.value, x.gradient_of, x.recomputed, x.precision
            of_origins.append((x.name, x.kind, asked, *role))
        others = [getattr(computation, x.name) for x in fields(computation) if x.name not in _APART]
        aliases = [*computation.aliases.items()]
        self.facts = [of_nodes, of_ops, of_origins, aliases, plain([[*values], others])]
        constants = (x.primitive for x in nodes if isinstance(x.primitive, Constant))
        self._parts = [topology, computation, *nodes, *constants, *self._origins]
        if layers := computation.repetition:
            listed = plain([[*layers.feeds.values()], [*layers.constants.values()]])
            names = [
                ":".join(x) for x in (*layers.names, *layers.variables.values(), layers.constants)
            ]
            self.facts += [layers.layers, listed, names]
            self._parts += [layers, *layers.constants.values()]

    def stored(self, plan: Plan, conditions: Sequence[Condition]) -> bytes:
        numbers = {id(part): number for number, part in enumerate(self._parts)}

        def unless_given(reduce: Callable[[Any], Any]) -> Callable[[Any], Any]:
            return lambda x: (given, ("part", numbers[id(x)])) if id(x) in numbers else reduce(x)

        reducers = dict.fromkeys((Topology, Constant), lambda x: x.__reduce_ex__(5))
        reducers |= {Node: _node, Origin: self._origin, Computation: self._changed}
        reducers[Repetition] = lambda x: self._changed_layers(x, numbers)
        reducers = {kind: unless_given(reduce) for kind, reduce in reducers.items()}
        # The copy has none of what has been worked out from the plan since.
        data = result_cache.dumps(
            _Stored(replace(plan), conditions), reducers | {HostCall: self._host_call}
        )
        # A strategy's own words may name a line.
        words = (*plan._decided.remarks, *set(plan._decided.reasons.values()))
        if any(isinstance(x, str) and re.search(r":\d+\)", x) for x in words):
            raise NotStorableError("a line")
        return data

    def find(self, kind: str, key: Any, *changes: dict[str, Any]) -> object:
        """What one of the reducers below left out."""
        found = self._parts[key] if kind == "part" else self._named[key]
        found = replace(found, **changes[0]) if changes else found
        return str(found) if kind == "described" else found

    @cached_property
    def _named(self) -> dict[str, Origin]:
        layers = self._computation.repetition
        return {x.name: x for x in chain(self._origins, *(layers.origins if layers else ()))}

    def _origin(self, origin: Origin) -> Any:
        like = self._named.get(origin.name)
        if like is origin:
            return given, ("op", origin.name)
        if not origin.file:
            return Origin, tuple(getattr(origin, x.name) for x in fields(origin))
        if like is None or (like.file, like.line) != (origin.file, origin.line):
            raise NotStorableError("a line")
        return given, ("op", origin.name, _changes(like, origin))

    def _changed(self, computation: Computation) -> Any:
        # Its nodes come first, in order, so that pickling a long chain does not recurse.
        return given, ("part", 1, _changes(self._computation, computation))

    def _changed_layers(self, repetition: Repetition, numbers: Mapping[int, int]) -> Any:
        """Recomputation gives it further roles."""
        known = self._computation.repetition
        return given, ("part", numbers[id(known)], _changes(known, repetition))

    def _host_call(self, step: HostCall) -> Any:
        names = (name for name in step.ops if str(self._named.get(name)) == step.described)
        if (name := next(names, None)) is None:
            raise NotStorableError("a line")
        parts = vars(step) | {"described": _Described(name)}
        return HostCall, tuple(parts.values())


@dataclass(frozen=True)
class _Described:
    """Loads as the words that name an op and its line."""

    name: str

    def __reduce__(self) -> Any:
        return given, ("described", self.name)


def _node(node: Node) -> Any:
    return Node, (node.primitive, node.inputs, node.type, node.origin, node.device, node.microbatch)


def _changes(old: Any, new: Any) -> dict[str, Any]:
    parts = {x.name: getattr(new, x.name) for x in fields(new)}
    return {name: part for name, part in parts.items() if part is not getattr(old, name)}
