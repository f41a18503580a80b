"""Equal layers, of which a Computation holds only the first and the last.

Passes work on such a short Computation as on any other. `Extension` then checks that they treated
its two layers alike, and repeats what they made of them for each layer between:

    short       outside -> first ---------------------> last -> outside
    extended    outside -> first -> copy -> ... copy -> last -> outside

Each copy has its own layer's origins, variables, constants and feeds. If the two were not treated
alike, IrregularError says to plan the whole computation.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, chain
from operator import attrgetter
from statistics import fmean, median
from typing import Any

import numpy as np

from dataflow.core.origin import Origin
from dataflow.core.shapes import TensorType
from dataflow.ir.nodes import Computation, Node, UserOp
from dataflow.primitives.base import Primitive, SameType, Sharding, axis_by_axis
from dataflow.primitives.boundary import Feed, Fetch, Read, Write
from dataflow.primitives.movement import Reshape
from dataflow.primitives.sources import Constant
from dataflow.support.traversal import topological_order

FIRST, LAST = 0, 1


class IrregularError(Exception):
    """The layers are not alike enough for two of them to stand for all."""


@dataclass(frozen=True)
class InLayer(SameType):
    """Its operand, which is a value of the first layer, as another layer has it."""

    layer: int

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        """Passes evaluate only what comes from constants that all the layers share."""
        return operands[0]

    def shardings(self, result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
        return axis_by_axis(result, 1)


@dataclass(frozen=True, eq=False)
class Repetition:
    """A role is the part that one op plays in each layer."""

    origins: Sequence[Sequence[Origin]]  # by role, then layer
    # For each variable of the first layer, and each of its feeds, those of all the layers.
    variables: Mapping[str, Sequence[str]]
    # The constants that differ between layers, by the names of the variables that stand for them.
    constants: Mapping[str, Constant]
    feeds: Mapping[int, Sequence[int]]
    # Lists every op of the whole run.
    ops: Callable[[], Mapping[str, UserOp]]

    @property
    def layers(self) -> int:
        return len(self.origins[0])

    @cached_property
    def names(self) -> list[list[str]]:
        """Those of `origins`."""
        return [[*map(attrgetter("name"), role)] for role in self.origins]

    @cached_property
    def places(self) -> dict[Origin, tuple[int, int]]:
        """For each op of the two layers: its role, and FIRST or LAST."""
        roles = enumerate(self.origins)
        return {x[-end]: (role, end) for role, x in roles for end in (FIRST, LAST)}

    def end_of(self, node: Node) -> int | None:
        """FIRST or LAST, or None for a node outside the repetition."""
        place = self.places.get(node.origin)
        return None if place is None or isinstance(node.primitive, Fetch) else place[1]

    def with_all_layers(self, variables: Iterable[str]) -> set[str]:
        """The variables of the whole run, given those of the short one."""
        names = chain(*(self.variables.get(name, (name,)) for name in variables))
        return set(names) - self.constants.keys()

    def in_each_layer(self, first: Origin, last: Origin) -> Sequence[str]:
        """Each layer's name for an op that the two both use. It may be a neighbour's op."""
        if first is last:
            return (first.name,) * self.layers
        role, end = self.places.get(last, (0, None))
        if end == FIRST:
            return first.name, *self.names[role][:-1]
        role, end = self.places.get(first, (0, None))
        if end == LAST:
            return *self.names[role][1:], last.name
        if end is None or self.origins[role][-1] is not last:
            raise IrregularError
        return self.names[role]

    def primitives(self, first: Primitive, layers: slice = slice(None)) -> Sequence[Primitive]:
        """What these layers have in place of a primitive of the first."""
        if isinstance(first, Feed) and first.index in self.feeds:
            return [Feed(x, first.type, first.region) for x in self.feeds[first.index][layers]]
        if isinstance(first, Write) and first.variable in self.variables:
            return [Write(x, first.region) for x in self.variables[first.variable][layers]]
        if isinstance(first, Read) and first.variable in self.variables:
            names = self.variables[first.variable][layers]
            return [self.constants.get(x) or Read(x, first.type, first.region) for x in names]
        return ((first,) * self.layers)[layers]

    def are_alike(self, first: Primitive, last: Primitive) -> bool:
        if isinstance(last, Read):
            last = self.constants.get(last.variable, last)
        (expected,) = self.primitives(first, slice(-1, None))
        return expected is last or expected == last


class Extension:
    """The nodes of a short computation, for all its layers. Raises IrregularError.

    Nodes are numbered: first those outside the repetition, and then each pair's in every layer.
    """

    def __init__(self, nodes: Sequence[Node], repetition: Repetition) -> None:
        self._repetition, self._layers = repetition, repetition.layers
        self._position = {node: at for at, node in enumerate(nodes)}
        self.outside = [node for node in nodes if repetition.end_of(node) is None]
        # Each node of the first layer, with the one that does the same in the last.
        self.pairs = paired(nodes, repetition)
        self._number = {node: at for at, node in enumerate(self.outside)}
        for at, (first, last) in enumerate(self.pairs):
            self._number[first] = len(self.outside) + at * self._layers
            self._number[last] = self._number[first] + self._layers - 1
        self._operands = [[*map(self._in_each_layer, a.inputs, b.inputs)] for a, b in self.pairs]
        self._require_no_gathering()

    def built(self) -> tuple[list[Node], list[Node]]:
        """The new nodes by number, and the same in an order in which they can run."""
        needs: list[Sequence[int]] = [self._outside_operands(node) for node in self.outside]
        primitives = [_without_layer(node) for node in self.outside]
        likes, origins = list(self.outside), [node.origin for node in self.outside]
        for (first, _), operands in zip(self.pairs, self._operands, strict=True):
            needs += zip(*operands, strict=True) if operands else [()] * self._layers
            primitives += self._repetition.primitives(first.primitive)
            likes += [first] * self._layers
            origins += self._repetition.origins[self._repetition.places[first.origin][0]]
        times = self._times()
        order = sorted(range(len(times)), key=times.__getitem__)
        if not _is_topological(order, needs):
            order = topological_order(needs, times.__getitem__)
            if len(order) < len(needs):
                raise IrregularError
        new: list[Any] = [None] * len(needs)
        built = new.__getitem__
        for at in order:
            like, inputs = likes[at], tuple(map(built, needs[at]))
            new[at] = Node(
                primitives[at], inputs, like.type, origins[at], like.device, like.microbatch
            )
        return new, [*map(built, order)]

    def counterparts(self) -> list[tuple[Node, Node]]:
        """The pairs, and with them each like node that either layer has among its neighbours."""
        found, end_of = dict.fromkeys(self.pairs), self._repetition.end_of
        pending = list(found)
        for one, other in pending:
            for a, b in zip(one.inputs, other.inputs, strict=True):
                is_neighbour = (end_of(a) is None) != (end_of(b) is None)
                if is_neighbour and (a, b) not in found and _does_the_same(a, b):
                    found[a, b] = None
                    pending.append((a, b))
        return pending

    def numbers(self, node: Node) -> range:
        """Those of a node outside, or of a node of the first layer and all its copies."""
        start = self._number[node]
        return range(start, start + (1 if start < len(self.outside) else self._layers))

    def _in_each_layer(self, first: Node, last: Node) -> Sequence[int]:
        """An operand's number in every layer, given what it is in the two."""
        a, b, steps = self._number[first], self._number[last], self._layers - 1
        ends = self._repetition.end_of(first), self._repetition.end_of(last)
        if first is last and ends[0] is None:
            return [a] * self._layers
        if ends == (FIRST, LAST) and b == a + steps:
            return range(a, b + 1)
        if ends == (None, FIRST):
            return [a, *range(b, b + steps)]
        if ends == (LAST, None):
            return [*range(a - steps + 1, a + 1), b]
        raise IrregularError

    def _outside_operands(self, node: Node) -> list[int]:
        shift = node.primitive.layer if isinstance(node.primitive, InLayer) else 0
        return [self._number[x] + shift for x in node.inputs]

    def _require_no_gathering(self) -> None:
        """A pass that has joined work of both layers outside would have joined that of all."""
        read = {x for node in self.outside for x in node.inputs}
        passed = {x.inputs[0] for x in self.outside if isinstance(x.primitive, InLayer)}
        if any(self._repetition.end_of(node) != FIRST for node in passed):
            raise IrregularError
        read_by_first = {x for first, _ in self.pairs for x in first.inputs}
        read_by_last = {x for _, last in self.pairs for x in last.inputs}
        for first, last in self.pairs:
            by_neighbours = last in read_by_first and first in read_by_last
            if first in read and last in read and not (first in passed or by_neighbours):
                raise IrregularError

    def _times(self) -> list[float]:
        """For each number, about when it runs.

        The forward pass is one stretch of the order, in which the layers take turns, and the
        backward pass another. Each is lengthened in its middle by a period for each further layer.
        """
        position, layers = self._position, self._layers
        spans = [sorted((position[first], position[last])) for first, last in self.pairs]
        stretches: list[list[int]] = []
        reach = -1
        for at in sorted(range(len(spans)), key=spans.__getitem__):
            if spans[at][0] > reach:
                stretches.append([])
            stretches[-1].append(at)
            reach = max(reach, spans[at][1])
        middles = [fmean(sum(spans[at]) / 2 for at in each) for each in stretches]
        periods = [median(spans[at][1] - spans[at][0] for at in each) for each in stretches]
        delays = [0.0, *accumulate(period * (layers - 2) for period in periods)]
        times = [position[x] + delays[bisect_left(middles, position[x])] for x in self.outside]
        starts, steps = np.empty((2, len(spans), 1))
        for each, period, delay in zip(stretches, periods, delays, strict=False):
            for at in each:
                ascends = position[self.pairs[at][FIRST]] == spans[at][0]
                starts[at] = spans[at][0] + delay + (0 if ascends else period * (layers - 1))
                steps[at] = period if ascends else -period
        return times + (starts + steps * np.arange(layers)).ravel().tolist()


def extended(short: Computation) -> tuple[Computation, dict[Node, Node]]:
    """The computation with all its layers, and for each of its nodes the one that it copies."""
    repetition = short.repetition
    assert repetition
    extension = Extension(short.nodes, repetition)
    new, nodes = extension.built()
    likes = (*extension.outside, *(first for first, _ in extension.pairs))
    like_of = {new[at]: like for like in likes for at in extension.numbers(like)}
    ops, aliases = repetition.ops(), _aliases(short, repetition)
    return replace(short, nodes=tuple(nodes), ops=ops, aliases=aliases, repetition=None), like_of


def _aliases(short: Computation, repetition: Repetition) -> dict[str, str]:
    """An op with no node is part of the first layer's heir, unless each layer has its own."""
    aliases, named = dict(short.aliases), {x.name: x for x in repetition.places}
    for origins in repetition.origins:
        first, last = (aliases.get(origins[-end].name) for end in (FIRST, LAST))
        if first and last:
            heirs = [first] * (repetition.layers - 1)
            if first in named or last in named:
                with suppress(IrregularError):
                    ends = (named.get(name) or Origin(name) for name in (first, last))
                    heirs = [*repetition.in_each_layer(*ends)]
            aliases.update(zip((x.name for x in origins), heirs, strict=False))
    return aliases


def copies_of(node: Node, computation: Computation) -> float:
    """How many of the whole run's nodes it stands for."""
    repetition = computation.repetition
    return repetition.layers / 2 if repetition and repetition.end_of(node) is not None else 1


def paired(nodes: Sequence[Node], repetition: Repetition) -> list[tuple[Node, Node]]:
    """Each node of the first layer, with its like in the last: an op's nodes match in order."""
    by_place: dict[tuple[int, int], list[Node]] = defaultdict(list)
    for node in nodes:
        if repetition.end_of(node) is not None:
            by_place[repetition.places[node.origin]].append(node)
    pairs: list[tuple[Node, Node]] = []
    for role in dict.fromkeys(role for role, _ in list(by_place)):
        firsts, lasts = by_place[role, FIRST], by_place[role, LAST]
        if len(firsts) != len(lasts):
            raise IrregularError
        pairs += zip(firsts, lasts, strict=True)
    for a, b in pairs:
        is_same = (a.type, a.device, a.microbatch) == (b.type, b.device, b.microbatch)
        if not (
            is_same and _does_the_same(a, b) and repetition.are_alike(a.primitive, b.primitive)
        ):
            raise IrregularError
    return pairs


def _does_the_same(a: Node, b: Node) -> bool:
    return type(a.primitive) is type(b.primitive) and a.operand_types == b.operand_types


def _without_layer(node: Node) -> Primitive:
    return Reshape(node.type.shape) if isinstance(node.primitive, InLayer) else node.primitive


def _is_topological(order: Sequence[int], needs: Sequence[Sequence[int]]) -> bool:
    rank = np.empty(len(order), np.intp)
    rank[order] = np.arange(len(order))
    operands = np.fromiter(chain.from_iterable(needs), np.intp)
    return bool((rank[operands] < np.repeat(rank, [*map(len, needs)])).all())
