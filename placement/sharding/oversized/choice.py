"""Chooses the splits that leave the least of the large values on the fullest device.

The largest value is cut along each of its axes in turn. Each cut is carried to the nodes that make
and read it, and on through their large values, largest first. The cheapest is kept, and the largest
value that is left comes next. Small values follow by ordinary propagation.
"""

from __future__ import annotations

import heapq
import math
import operator
from collections import ChainMap, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from dataflow.ir.fused import Fused
from dataflow.ir.nodes import Computation, Node
from dataflow.primitives.base import Sharding
from dataflow.primitives.boundary import Feed, Read, Write
from dataflow.primitives.sources import Constant
from dataflow.support.symbolic.size import estimate
from placement.sharding.layouts import Layout, Overlapping, Partial, Split
from placement.sharding.lookups import shardings_of
from placement.sharding.oversized.halos import Windows
from placement.sharding.propagation import NodeSharding, sized
from placement.targets import half, pooled
from placement.targets.decompositions import decomposed

# A value is small if it is this many times smaller than the largest, and than any device.
_SMALL = 64
# So that runs agree, an earlier axis is kept unless another saves this share of a piece.
_CLEAR_GAIN = 0.02
# How many copies a device holds: of a partial result, a term, another's and their sum; of a
# gathered value, the pieces and their join; of a piece that is resharded, as much again on the way,
# and more if it changes axis. A feed needs no copy on the way.
_SUMMED, _GATHERED, _RESHARDED = 3, 2, 2

# A variable's Read and its Write share a split, under its name.
_Value = Node | str


class _Way(NamedTuple):
    units: int  # into how many equal parts all of its axes divide
    sharding: Callable[[Split], NodeSharding | None]


@dataclass
class _Trial:
    held: ChainMap[_Value, Split]
    chosen: dict[Node, NodeSharding]
    cost: float = 0.0
    units: int = 0  # that all its ways have in common


def oversized_shardings(
    computation: Computation, memories: Sequence[float], confined: Collection[str]
) -> tuple[Computation, dict[Node, NodeSharding]]:
    """For the nodes that make or read large values, among devices with these memories.

    They are those of the computation that it gives back, where a fused op that would need a large
    operand whole is in its parts, which have more rules.
    """
    plain = pooled.unpooled(computation, lambda _: True)
    chosen = _Chooser(plain, memories, confined).run()
    crowding = {
        node.origin
        for node, sharding in chosen.items()
        if isinstance(node.primitive, Fused)
        for value, layout in _layouts(node, sharding)
        if not isinstance(layout, Split) and _GATHERED * value.type.nbytes > min(memories)
    }
    if not crowding:
        return plain, chosen
    plain = half.widen(decomposed(plain, lambda node, _: node.origin in crowding))
    return plain, _Chooser(plain, memories, confined).run()


def _value_of(node: Node) -> _Value:
    return node.primitive.variable if isinstance(node.primitive, Read | Write) else node


def _ways(node: Node) -> Iterator[_Way]:
    values = (*node.inputs, node)
    rules = shardings_of(node)
    if isinstance(node.primitive, Feed | Constant | Read | Write):
        rules = (Sharding((axis,) * len(node.inputs), axis) for axis in range(node.type.rank))
    for rule in rules:
        axes = zip(values, (*rule.operands, rule.result), strict=True)
        lengths = (x.type.shape[axis] for x, axis in axes if isinstance(axis, int))
        yield _Way(math.gcd(*lengths), partial(sized, node, rule))
    for windows in Windows.of(node):
        yield _Way(windows.length, windows.sharding)


class _Chooser:
    def __init__(
        self, computation: Computation, memories: Sequence[float], confined: Collection[str]
    ) -> None:
        nodes, self._memories = computation.nodes, memories
        sizes = {x: estimate(x.type.nbytes) for x in nodes if x.type.rank}
        least = min(max(sizes.values(), default=0), *memories) / _SMALL
        self._large = sorted((x for x in sizes if sizes[x] > least), key=lambda x: -sizes[x])
        self._position = {node: at for at, node in enumerate(nodes)}
        # The nodes that make or read each large value.
        self._users: defaultdict[_Value, list[Node]] = defaultdict(list)
        self._ways: dict[Node, list[_Way]] = {}
        large = set(self._large)
        for node in nodes:
            for x in large.intersection((*node.inputs, node)):
                self._users[_value_of(x)].append(node)
                if node not in self._ways:
                    # What fits depends on the sizes, so the plan serves these alone.
                    for each in (*node.inputs, node):
                        operator.index(each.type.size)
                    self._ways[node] = [] if node.origin.name in confined else [*_ways(node)]
        self._held: dict[_Value, Split] = {}
        self._chosen: dict[Node, NodeSharding] = {}

    def run(self) -> dict[Node, NodeSharding]:
        for seed in self._large:
            if _value_of(seed) in self._held or seed in self._chosen:
                continue
            best, margin = None, _CLEAR_GAIN * seed.type.nbytes / sum(self._memories)
            for trial in self._trials(seed):
                best = trial if not best or trial.cost < best.cost - margin else best
            if best:
                self._held |= best.held.maps[0]
                self._chosen |= best.chosen
        return self._chosen

    def _trials(self, seed: Node) -> Iterator[_Trial]:
        for axis, length in enumerate(seed.type.shape):
            if length > 1:
                yield (trial := self._spread(seed, axis, length))
                # A reshape may need the bounds to fall between whole rows.
                if 1 < (units := math.gcd(trial.units, length)) < length:
                    yield self._spread(seed, axis, units)

    def _spread(self, seed: Node, axis: int, units: int) -> _Trial:
        trial = _Trial(ChainMap({}, self._held), {})
        pending: list[tuple[int, int, Node]] = []
        seen = set[Node]()

        def hold(value: Node, split: Split) -> None:
            if (key := _value_of(value)) in self._users and key not in trial.held:
                trial.held[key] = split
                for user in self._users[key]:
                    heapq.heappush(pending, (-value.type.nbytes, self._position[user], user))

        first = self._cut(units).carried_to(axis, seed.type.shape[axis])
        assert first
        hold(seed, first)
        while pending:
            node = heapq.heappop(pending)[-1]
            if node in seen or node in self._chosen:
                continue
            seen.add(node)
            options = ((self._cost(node, x, trial), n, x) for n, x in self._options(node, trial))
            if not (best := min(options, key=lambda option: option[0], default=None)):
                continue
            cost, units, trial.chosen[node] = best
            trial.cost, trial.units = trial.cost + cost, math.gcd(trial.units, units)
            for value, layout in _layouts(node, trial.chosen[node]):
                if isinstance(layout, Overlapping):
                    layout = Split.by_weights(
                        layout.axis, value.type.shape[layout.axis], self._memories
                    )
                if isinstance(layout, Split):
                    hold(value, layout)
        return trial

    def _cut(self, units: int) -> Split:
        return Split.by_weights(0, units, self._memories)

    def _options(self, node: Node, trial: _Trial) -> Iterator[tuple[int, NodeSharding]]:
        """Each with its way's units."""
        known = (trial.held.get(_value_of(x)) for x in (node, *node.inputs))
        cuts = list(dict.fromkeys(filter(None, known)))
        # A variable lies in one way, for all who read and write it.
        stored = trial.held.get(key) if isinstance(key := _value_of(node), str) else None
        for way in self._ways[node]:
            for cut in (*cuts, self._cut(way.units)) if way.units > 1 else ():
                if (sharding := way.sharding(cut)) and stored in (None, sharding.result):
                    yield way.units, sharding

    def _cost(self, node: Node, sharding: NodeSharding, trial: _Trial) -> float:
        """How much more of the fullest device it takes than even pieces of its values would."""
        cost = 0.0
        for value, layout in _layouts(node, sharding):
            held, is_fed = trial.held.get(_value_of(value)), isinstance(value.primitive, Feed)
            if not isinstance(layout, Split):
                copies = _SUMMED if isinstance(layout, Partial) else 1 if is_fed else _GATHERED
                load = copies / min(self._memories)
            else:
                load = max(
                    (layout.span(x)[1] - layout.span(x)[0]) / self._memories[place.device]
                    for x, place in layout.places.items()
                )
                load /= value.type.shape[layout.axis]
                if held and held != layout:
                    load *= _RESHARDED + (held.axis != layout.axis) - is_fed
            cost += value.type.nbytes * (load - 1 / sum(self._memories))
        return cost


def _layouts(node: Node, sharding: NodeSharding) -> Iterator[tuple[Node, Layout]]:
    return zip((*node.inputs, node), (*sharding.operands, sharding.result), strict=True)
