"""Cuts one worker's step into the three runs of an AsyncStep.

Each value that one of them leaves to a later one is kept on the worker, as a variable that has no
Home. The push reads the servers' variables afresh, so no update is ever lost.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

from dataflow.core.shapes import TensorType
from dataflow.ir.nodes import Computation, Node
from dataflow.primitives.boundary import Feed, Read, Write
from dataflow.primitives.sources import Constant
from placement.placer.place import fitted
from placement.schedule.schedule import AsyncStep, Schedule
from placement.sharding.communication import Collective
from placement.topology import Topology


def split_step(
    step: Computation,
    stale: Collection[Node],
    worker: int,
    counters: Collection[str],
    topology: Topology,
) -> AsyncStep:
    """`counters` advance with the pull, so that steps that overlap draw different numbers."""
    cutter = _Cutter(step, worker, topology)
    # The effects of each of the three.
    first, second, third = list[Node](), list[Node](), list[Node]()
    for node in step.nodes:
        primitive = node.primitive
        if isinstance(primitive, Write):
            (first if primitive.variable in counters else third).append(node)
        elif primitive.effect and node in stale and primitive.host_only:
            (second if node.device == worker else first).append(node)
        elif primitive.effect:
            third.append(node)
    push, left = cutter.cut(third, [], lambda x: x in stale or isinstance(x.primitive, Feed))

    def is_given(node: Node) -> bool:
        return node.device != worker or isinstance(node.primitive, Feed | Collective)

    compute, given = cutter.cut(second, [x for x in left if not is_given(x)], is_given)
    pull, _ = cutter.cut(first, dict.fromkeys([*given, *filter(is_given, left)]), lambda _: False)
    return AsyncStep(
        worker,
        replace(pull, fetch_types=()),
        replace(compute, fetch_types=()),
        push,
        cutter.carried,
    )


class _Cutter:
    def __init__(self, step: Computation, worker: int, topology: Topology) -> None:
        self._computation, self._nodes = step, step.nodes
        self._worker, self._topology = worker, topology
        self._names: dict[Node, str] = {}

    @property
    def carried(self) -> dict[str, TensorType]:
        return {name: node.type for node, name in self._names.items()}

    def cut(
        self, effects: list[Node], kept: Iterable[Node], is_earlier: Callable[[Node], bool]
    ) -> tuple[Schedule, list[Node]]:
        """The run that has these effects and keeps these values, and those that it needs kept."""
        kept = list(kept)
        needed, earlier = {*effects, *kept}, {}
        for node in reversed(self._nodes):
            if node not in needed:
                continue
            if is_earlier(node) and not (node.primitive.effect or _is_constant(node)):
                earlier[node] = Read(self._name(node), node.type)
            else:
                needed.update(node.inputs)
        new: dict[Node, Node] = {}
        for node in filter(needed.__contains__, self._nodes):
            if node in earlier:
                new[node] = Node(earlier[node], (), node.type, node.origin, self._worker)
            else:
                new[node] = replace(node, inputs=tuple(new[x] for x in node.inputs))
        writes = [
            Node(Write(self._name(x)), (new[x],), x.type, x.origin, self._worker) for x in kept
        ]
        computation = replace(self._computation, nodes=(*new.values(), *writes))
        schedule = fitted(computation, self._topology).schedule
        carried = set(self._names.values())
        homes = {name: home for name, home in schedule.homes.items() if name not in carried}
        return replace(schedule, homes=homes), list(earlier)

    def _name(self, node: Node) -> str:
        # A worker has one step at a time, so plans share the memory where their types agree.
        return self._names.setdefault(node, f"carried:{len(self._names)}:{node.type}")


def _is_constant(node: Node) -> bool:
    return isinstance(node.primitive, Constant)
