"""Why each op runs where it does. Nothing here is worked out until someone asks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from dataflow.core.origin import Origin
from dataflow.ir.nodes import Computation, Node
from dataflow.ir.repetition import extended
from dataflow.primitives.boundary import Fetch, Read, Write
from placement.placer.constraints import Colocation, matching, resolve
from placement.placer.grouping import is_local
from placement.placer.place import Choice
from placement.placer.search.alternatives import Alternatives
from placement.sharding.communication import AllGather, Join
from placement.targets.float64 import is_left_to_host
from placement.topology import Topology


@dataclass(frozen=True)
class Alternative:
    device: int
    seconds: float | None = None  # the predicted run, with the op there
    excluded: str | None = None  # or why it cannot go there: "request", "capability" or "memory"


@dataclass(frozen=True)
class Reason:
    kind: str  # listed in docs/plan-format.md
    text: str
    alternatives: tuple[Alternative, ...] = ()
    related: str | None = None  # the op that it follows


@dataclass(frozen=True)
class Rival:
    """One of the plans that AutoStrategy compared."""

    name: str
    seconds: float | None = None
    refused: str | None = None  # or why there is no such plan
    chosen: bool = False
    moving: float = 0.0  # what each run is charged besides, for moving variables
    peak_bytes: int | None = None  # on the fullest device
    recomputes: bool = False
    estimated: bool = False  # in closed form, since it was not worth planning in full

    def __str__(self) -> str:
        if self.seconds is None:
            return f"{self.name}, {self.refused}"
        memory = "" if self.peak_bytes is None else f" in {size(self.peak_bytes)}"
        besides = f", and {duration(self.moving)} to move variables" if self.moving else ""
        how = " with recomputation" * self.recomputes + " by estimate" * self.estimated
        return f"{self.name}, {duration(self.seconds)}{memory}{how}{besides}"


@dataclass(frozen=True, eq=False)
class Decisions:
    """A placed run, and all that had a say in placing it."""

    computation: Computation  # as it was lowered
    placed: Computation
    topology: Topology
    colocations: Mapping[str, Colocation]
    soft: bool = False
    choice: Choice | None = None
    strategy: str | None = None
    # The variables that stayed where an earlier run had put them.
    stayed: frozenset[str] = frozenset()
    recomputed: frozenset[str] = frozenset()
    # The strategy's own words: for some ops, and for the plan as a whole.
    reasons: Mapping[str, str] = field(default_factory=dict)
    remarks: tuple[object, ...] = ()  # whose `str` is a sentence
    rivals: tuple[Rival, ...] = ()
    warning: str | None = None
    # If only the first of these like groups is `placed`, its devices being their lanes.
    groups: Sequence[Sequence[int]] = ()

    def for_all_layers(self) -> Decisions:
        """The same decisions, as they apply to each of the equal layers."""
        if not (repetition := self.computation.repetition):
            return self
        (computation, like_of), (placed, _) = extended(self.computation), extended(self.placed)
        colocations = resolve(computation, self.topology, soft=self.soft)
        reasons = dict(self.reasons)
        for origins in (x for x in repetition.origins if x[0].name in self.reasons):
            reasons.update((x.name, self.reasons[origins[0].name]) for x in origins)
        choice = self.choice and self.choice.repeated(computation, colocations, like_of)
        changes = {"colocations": colocations, "choice": choice, "reasons": reasons}
        return replace(self, computation=computation, placed=placed, **changes)  # type: ignore[arg-type]

    @property
    def notes(self) -> list[str]:
        """All that there is to say about the plan as a whole."""
        compared = "; ".join(map(str, self.rivals))
        notes = [
            f"{self.strategy} chose '{rival.name}'. It compared: {compared}."
            for rival in self.rivals
            if rival.chosen
        ]
        notes += map(str, self.remarks)
        if count := len(self.recomputed):
            notes.append(
                "The step would not fit in memory with every activation kept, so the backward pass "
                f"recomputes the values of {count} op{'s' * (count > 1)}."
            )
        return notes

    @cached_property
    def origins(self) -> dict[str, Origin]:
        """Every op of the run, in building order."""
        listed = {name: op.origin for name, op in self.computation.ops.items()}
        return listed | {x: nodes[0].origin for x, nodes in self._nodes.items() if x not in listed}

    @cached_property
    def _nodes(self) -> dict[str, list[Node]]:
        return _by_op(self.placed)

    @cached_property
    def _readers(self) -> dict[Node, list[Node]]:
        return self.placed.consumers()

    def stand_in(self, op: str) -> str | None:
        """The op whose nodes give this one's value: itself, unless it needed none."""
        aliases = self.computation.aliases
        for _ in range(len(aliases) + 1):
            if op in self._nodes:
                return op
            if (op := aliases.get(op, "")) == "":
                break
        return None

    def devices_of(self, op: str) -> tuple[int, ...]:
        devices: set[int | None] = set()
        for node in _working(self._nodes.get(self.stand_in(op) or "", [])):
            follows = is_local(node) and len(self.colocations[node.origin.name].members) == 1
            devices.update(x.device for x in (self._readers[node] if follows else [node]))
        found = [device for device in devices if device is not None]
        if self.groups:
            found = [group[lane] for group in self.groups for lane in found if lane < len(group)]
        return tuple(sorted(found))


def _by_op(computation: Computation) -> dict[str, list[Node]]:
    nodes: dict[str, list[Node]] = {}
    for node in computation.nodes:
        if not isinstance(node.primitive, Fetch):
            nodes.setdefault(node.origin.name, []).append(node)
    return nodes


def _working(nodes: list[Node]) -> list[Node]:
    """An op's nodes, less the constants that it brought along, and the copies of its value."""
    own = [x for x in nodes if not (is_local(x) or isinstance(x.primitive, AllGather | Join))]
    return own or nodes


class Reasons:
    def __init__(self, decisions: Decisions, predicted_seconds: float) -> None:
        self._decisions, self._seconds = decisions, predicted_seconds
        self._topology, self._choice = decisions.topology, decisions.choice
        self._nodes = _by_op(decisions.computation)
        self._delays: dict[tuple[int, int], float] = {}

    def of(self, op: str) -> Reason:
        decisions = self._decisions
        origin, stand_in = decisions.origins[op], decisions.stand_in(op)
        if stand_in is None:
            return Reason("no_work", "It computes nothing in this run, so it needs no device.")
        if stand_in != op:
            text = f"It needs no work of its own: it is part of '{stand_in}'."
            return Reason("merged", text, related=stand_in)
        colocation, devices = decisions.colocations[op], decisions.devices_of(op)
        alternatives = self._alternatives(op, colocation, devices)
        unasked = self._unasked(op, colocation, devices, alternatives)
        reason = self._asked(origin, colocation, devices, unasked)
        if op in decisions.recomputed:
            twice = "To fit in memory, its value is recomputed for the backward pass, not kept."
            reason = replace(reason, text=f"{reason.text} {twice}")
        nodes, all_devices = decisions._nodes[op], self._topology.devices
        if any(is_left_to_host(x, all_devices[x.device or 0]) for x in nodes):
            hosted = "The host computes its float64 values, since the device has no such type."
            reason = replace(reason, text=f"{reason.text} {hosted}")
        return replace(reason, alternatives=alternatives)

    def _asked(
        self, origin: Origin, colocation: Colocation, devices: tuple[int, ...], unasked: Reason
    ) -> Reason:
        """The reason, given the one that would hold if the op had asked for nothing."""
        request, soft = origin.request, self._decisions.soft
        if request is None:
            return unasked
        asked = matching(request.name, self._topology, soft)
        among = f" {unasked.text}" if len(asked) > 1 else ""
        if not (soft or request.soft):
            return Reason("pinned", f"It is pinned to {request.name}.{among}")
        if not matching(request.name, self._topology, False):
            why = "there is no such device"
            why += ", and the CPU of that number stands in" if asked.issuperset(devices) else ""
        elif asked.issuperset(devices):
            return Reason("hint_kept", f"Its hint, {request.name}, was kept.{among}")
        elif asked.isdisjoint(colocation.allowed):
            cause = colocation.pinned
            if need := colocation.unmet(asked):
                why = f"{_subject(need.origin, origin)} needs {need.what}, which that device lacks"
            else:
                why = f"{_subject(cause, origin)} is pinned to {_request_of(cause)}"
        elif asked.isdisjoint(colocation.preferred):
            other = colocation.hinted
            why = f"{_subject(other, origin)} has the hint {_request_of(other)}"
        elif self._decisions.strategy and not self._choice:
            why = f"{self._decisions.strategy} decides where it runs"
        else:
            why = "the run would not fit in that device's memory"
        return Reason("hint_overruled", f"Its hint, {request.name}, gave way: {why}.")

    def _unasked(
        self,
        op: str,
        colocation: Colocation,
        devices: tuple[int, ...],
        alternatives: tuple[Alternative, ...],
    ) -> Reason:
        origin, count = self._decisions.origins[op], len(self._topology.devices)
        if count == 1:
            return Reason("only_device", "It is the only device.")
        leader = colocation.pinned or colocation.hinted
        if leader and leader is not origin and set(devices) <= set(colocation.preferred):
            how = "is pinned to" if colocation.pinned else "has the hint"
            text = f"It is colocated with {leader}, which {how} {_request_of(leader)}."
            return Reason("colocated", text, related=leader.name)
        if colocation.needs and not leader:
            need = colocation.needs[0]
            lacking = [d for d in range(count) if d not in need.devices]
            subject = _subject(need.origin, origin)
            text = f"I{subject[1:]} needs {need.what}, which is missing on {self._names(lacking)}."
            return Reason("capability", text)
        if (strategy := self._decisions.strategy) and not self._choice:
            return Reason("strategy", self._under(strategy, op, devices))
        if origin.colocated_with:
            other = origin.colocated_with[0]
            text = f"It is colocated with {other}. {self._by_cost(op, alternatives).text}"
            return Reason("colocated", text, related=other.name)
        if self._follows(op, colocation):
            return Reason("follows", "Each device that reads it gets it directly.")
        return self._by_cost(op, alternatives)

    def _follows(self, op: str, colocation: Colocation) -> bool:
        return len(colocation.members) == 1 and all(map(is_local, self._nodes[op]))

    def _under(self, strategy: str, op: str, devices: tuple[int, ...]) -> str:
        if op in self._decisions.reasons:
            return self._decisions.reasons[op]
        whole = {node.type for node in self._nodes[op]}
        pieces = self._decisions._nodes[op]
        if any(node.type not in whole for node in pieces):
            return f"{strategy} splits its work, and each of these devices does a part."
        operands = {type for node in self._nodes[op] for type in (node.type, *node.operand_types)}
        if any(not operands.issuperset(node.operand_types) for node in pieces):
            return f"{strategy} has each device work on its own rows, and combines their results."
        if len(devices) > 1:
            return f"{strategy} gives each of these devices a replica of it."
        return f"{strategy} needs its value only once."

    def _by_cost(self, op: str, alternatives: tuple[Alternative, ...]) -> Reason:
        crowded = self._choice is not None and self._choice.crowded
        spread = "The run fits in no one device's memory, so it is spread. " if crowded else ""
        timed = [(x.seconds, x.device) for x in alternatives if x.seconds is not None]
        full = [x.device for x in alternatives if x.excluded == "memory"]
        if not timed and full:
            return Reason("memory", f"{spread}There is no memory for it on {self._names(full)}.")
        if not timed:
            return Reason("cost", "No other device may run it.")
        seconds, device = min(timed)
        comparison = (
            f"the run is predicted to take {duration(self._seconds)}, and {duration(seconds)} with "
            f"it on {self._topology.short_name(device)}, the next best."
        )
        is_variable = any(isinstance(node.primitive, Read | Write) for node in self._nodes[op])
        if is_variable and op in self._decisions.stayed:
            return Reason("home", f"It stays where an earlier run put it: {comparison}")
        return Reason("memory" if crowded else "cost", f"{spread}Chosen by cost: {comparison}")

    def _alternatives(
        self, op: str, colocation: Colocation, devices: tuple[int, ...]
    ) -> tuple[Alternative, ...]:
        if self._choice is None or self._follows(op, colocation):
            return ()
        task = self._choice.tasks.grouping.task_of[_working(self._nodes[op])[-1]]
        group, found = self._choice.problem.group_of[task], []
        for index in range(len(self._topology.devices)):
            if index in devices:
                continue
            if colocation.unmet([index]):
                found.append(Alternative(index, excluded="capability"))
            elif index not in colocation.preferred:
                found.append(Alternative(index, excluded="request"))
            elif not self._search.has_room(group, index):
                found.append(Alternative(index, excluded="memory"))
            else:
                if (group, index) not in self._delays:
                    self._delays[group, index] = self._search.delay(group, index)
                found.append(Alternative(index, self._seconds + self._delays[group, index]))
        return tuple(found)

    @cached_property
    def _search(self) -> Alternatives:
        assert self._choice is not None
        return Alternatives(self._choice.problem, self._choice.solution)

    def _names(self, devices: list[int]) -> str:
        return ", ".join(map(self._topology.short_name, devices))


def _subject(cause: Origin | None, origin: Origin) -> str:
    return "it" if cause is origin else f"it is colocated with {cause}, which"


def _request_of(origin: Origin | None) -> str:
    return str(origin.request.name) if origin and origin.request else "another device"


def duration(seconds: float) -> str:
    for unit, scale in (("µs", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.1f} s"


def size(nbytes: float) -> str:
    for unit, scale in (("bytes", 1), ("KiB", 1 << 10), ("MiB", 1 << 20), ("GiB", 1 << 30)):
        if nbytes / scale < 999.5:
            return f"{nbytes / scale:.3g} {unit}"
    return f"{nbytes / (1 << 40):.3g} TiB"
