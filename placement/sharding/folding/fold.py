"""Shards a run for its first group alone.

Propagation sees two holders: the first group, and all the others as one. A split that falls between
elements for the first does so for every group, since they are equal.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from itertools import groupby
from typing import cast

import numpy as np

from dataflow import dtypes
from dataflow.core.shapes import TensorType, replaced
from dataflow.ir.builder import Builder
from dataflow.ir.nodes import Computation, Node
from dataflow.ir.regions import has_blocks
from dataflow.primitives import elementwise
from dataflow.primitives.base import Primitive
from dataflow.primitives.boundary import Feed, Fetch, Read, Slab, Write
from dataflow.primitives.elementwise import Function
from dataflow.primitives.indexing import Gather, Scatter, ScatterAdd
from dataflow.primitives.movement import Concat, Pad, Reshape, Slice, spans_along
from dataflow.primitives.reduction import identity_of
from dataflow.primitives.sources import Iota
from dataflow.support import switches
from dataflow.support.symbolic.example import estimating
from dataflow.support.symbolic.size import varies
from placement.schedule.schedule import Home
from placement.sharding.folding import shares
from placement.sharding.folding.exchanges import (
    CombineGroups,
    GatherVariable,
    JoinGroups,
    ScatterToGroups,
)
from placement.sharding.folding.shares import Move
from placement.sharding.folding.symmetry import NUMBER, Symmetry
from placement.sharding.layouts import Partial, Split
from placement.sharding.lookups import piece_of_lookup
from placement.sharding.needs import Needs
from placement.sharding.ordering import ordered
from placement.sharding.propagation import NodeSharding, Owner, Propagation, Stored, stored_as
from placement.topology import Topology

# Planning every group takes some seconds at this many nodes. Below it that is better, since it
# shares messages between small sums, and chooses each sum's scheme.
LEAST_NODES_SPARED = 100_000
# A smaller tensor's time is that of its messages, so it is kept whole, and summed in one round.
_LEAST_CUT_BYTES = 64 << 10
# Even shares are as good as any, for devices whose measured speeds are this close.
_LIKE_SPEEDS = 0.95

# A variable's name, or the kind and the number of a feed or a fetch.
Whose = str | tuple[type, int]


class _UnlikeError(Exception):
    """The groups would not all run one program."""


@dataclass(frozen=True)
class Folding:
    """How every group's run follows from the first's."""

    symmetry: Symmetry
    # Where each group's region lies, by what it is a region of, and the first group's.
    moves: Mapping[tuple[Whose, Slab | None], Move]


def nodes_of_all_layers(computation: Computation) -> int:
    if not (repetition := computation.repetition):
        return len(computation.nodes)
    repeated = sum(repetition.end_of(node) is not None for node in computation.nodes)
    return len(computation.nodes) + repeated // 2 * (repetition.layers - 2)


def is_worth_folding(nodes: int, groups: int) -> bool:
    """`nodes` are those of one group, with all its layers and micro-batches."""
    return nodes * (groups - 1) >= LEAST_NODES_SPARED and switches.enabled("like_devices")


def are_like(topology: Topology) -> bool:
    """Whether an even share of the rows and of the state suits each device."""
    devices = topology.devices
    figures = ([x.rates.flops for x in devices], [x.memory for x in devices])
    return topology.are_alike and all(min(x) >= _LIKE_SPEEDS * max(x) for x in figures)


@estimating(False)
def folded(
    in_lanes: Computation,
    symmetry: Symmetry,
    lengths: Mapping[int, int],
    microbatches: int,
    homes: Mapping[str, Home],
    *,
    shards: bool,
) -> tuple[Computation, Folding] | None:
    """The first group's run, if that is right for them all, and worth it.

    `lengths` are the rows of the feeds that hold the batch. No op may be confined to a device.
    """
    count = len(symmetry.groups)
    if not (
        lengths
        and is_worth_folding(nodes_of_all_layers(in_lanes) * microbatches, count)
        and are_like(symmetry.topology)
        and not has_blocks(in_lanes.nodes)
        and all(_is_even(home, count) for home in homes.values())
    ):
        return None
    rows = {feed: operator.index(length) for feed, length in lengths.items()}
    if not all(rows.values()):
        return None
    feeds = {feed: shares.of_batch(count, length, microbatches) for feed, length in rows.items()}
    shardings = Propagation(in_lanes, feeds, {})
    try:
        shardings.follow_variables(_stored(in_lanes, count) if shards else {}, {})
        return _FirstGroup(in_lanes, shardings, symmetry).run()
    except _UnlikeError:
        return None


def _is_even(home: Home, count: int) -> bool:
    lengths = Counter(x and x.stop - x.start for _, x in home.copies)
    return not any(copies % count for copies in lengths.values())


def _stored(computation: Computation, count: int) -> dict[Stored, Owner]:
    """It goes by shapes alone, so a weight and its optimiser's state are cut alike."""
    constants = computation.repetition.constants if computation.repetition else {}
    stored: dict[Stored, Owner] = {}
    for node in computation.nodes:
        access, type = node.primitive, node.type
        if not isinstance(access, Read | Write) or access.variable in constants:
            continue
        if varies(type.size) or type.nbytes < _LEAST_CUT_BYTES:
            continue
        axes = [access.region.axis] if access.region else range(type.rank)
        held = {axis: sum(divmod(type.shape[axis], count)) / type.shape[axis] for axis in axes}
        if type.shape[axis := min(held, key=held.__getitem__)] >= count:
            stored[stored_as(access)] = shares.of_variable(count, axis, type.shape[axis])
    return stored


def _knows_its_place(node: Node, split: Split) -> bool:
    """Whether its pieces are different primitives, in a way that `_FirstGroup` cannot follow."""
    if isinstance(node.primitive, Iota | Scatter):
        return False
    length = split.length(shares.own_pieces(split)[0])
    shape = replaced(node.type.shape, split.axis, length)
    first, second = (node.primitive.piece(shape, split.axis, x) for x in (0, length))
    return first != second


class _FirstGroup:
    def __init__(
        self, computation: Computation, shardings: Propagation, symmetry: Symmetry
    ) -> None:
        self._computation, self._shardings, self._symmetry = computation, shardings, symmetry
        self._count, self._across = len(symmetry.groups), (symmetry.levels, symmetry.lanes)
        self._needs = Needs(shardings, {}, 2)
        self._emit, self._lane = Builder(), 0
        self._lanes: dict[Node, int] = {}
        self._wholes: dict[Node, Node] = {}
        # For each micro-batch, or else just one, and then any of the remainder.
        self._pieces: dict[tuple[Node, Split], list[Node]] = {}
        self._terms: dict[Node, list[Node]] = {}
        # The group's part of each sum that is to be whole, flattened, until something reads it.
        self._summed: dict[Node, Node] = {}
        # Likewise its term of each gradient's remainder, with how those are combined.
        self._remainders: dict[tuple[Node, Split], tuple[Node, Primitive]] = {}
        self._exchanged: set[Node] = set()
        self._places: dict[int, dict[str, Node]] = {}
        self._moves: dict[tuple[Whose, Slab | None], Move] = {}

    def run(self) -> tuple[Computation, Folding]:
        for node in self._shardings.nodes:
            self._add(node)
            self._leave()
        emitted = self._computation.with_nodes(self._emit.nodes)
        in_order = ordered(emitted)
        placed = replace(emitted, nodes=tuple(in_order)).on_devices(self._lanes.__getitem__)
        return placed, Folding(self._symmetry, self._moves)

    def _enter(self, node: Node, microbatch: int | None = None) -> Builder:
        """The builder, to emit for this node."""
        self._leave()
        self._emit.origin, self._lane = node.origin, node.device or 0
        return self._emit.on(0, microbatch)

    def _leave(self) -> None:
        self._lanes.update(dict.fromkeys(self._emit.nodes[len(self._lanes) :], self._lane))

    def _add(self, node: Node) -> None:
        sharding = self._shardings.of[node]
        layout = sharding.result
        if isinstance(node.primitive, Fetch | Write):
            self._deliver(node)
        elif isinstance(layout, Split):
            self._pieces[node, layout] = self._in_pieces(node, sharding)
        elif isinstance(layout, Partial):
            if sharding.cut:
                self._terms[node] = self._in_pieces(node, sharding)
            else:
                self._terms[node] = [
                    self._enter(node, terms[0].microbatch)(node.primitive, *terms)
                    for terms in zip(*(self._terms[x] for x in node.inputs), strict=True)
                ]
            if self._needs.whole[node] or self._needs.splits[node]:
                self._reduce(node, layout.combine)
        elif self._needs.whole[node] or node.primitive.effect:
            # What one device could do for all, each group does for itself.
            operands = [*map(self._whole, node.inputs)]
            self._wholes[node] = self._enter(node)(node.primitive, *operands)
        for split, made in self._needs.splits[node].items():
            if made and (node, split) not in self._pieces:
                self._pieces[node, split] = self._in_pieces(node, made)

    def _in_pieces(self, node: Node, sharding: NodeSharding) -> list[Node]:
        if isinstance(split := sharding.result, Split) and _knows_its_place(node, split):
            raise _UnlikeError
        places = [(piece, place) for piece, place in sharding.places.items() if not place.device]
        operands = [
            self._split(x, layout) if isinstance(layout, Split) else [self._whole(x)] * len(places)
            for x, layout in zip(node.inputs, sharding.operands, strict=True)
        ]
        return [
            self._piece(node, sharding, piece, place.microbatch, [x[at] for x in operands])
            for at, (piece, place) in enumerate(places)
        ]

    def _piece(
        self,
        node: Node,
        sharding: NodeSharding,
        piece: int,
        microbatch: int | None,
        operands: list[Node],
    ) -> Node:
        """The first group's, but with any position in the whole made to follow the group's."""
        primitive, split = node.primitive, sharding.result
        if not isinstance(split, Split):
            return self._term(node, sharding, piece, microbatch, operands)
        move = shares.move_of(split, piece, self._count)
        if isinstance(primitive, Scatter | ScatterAdd) and split.axis == primitive.axis:
            offset, emit = self._offset(node, move), self._enter(node, microbatch)
            rows = elementwise.Cast(dtypes.int64).lower(emit, operands[-1])
            operands[-1] = emit(elementwise.subtract, rows, offset)
        made = sharding.emit_piece(self._enter(node, microbatch), node, piece, *operands)
        if isinstance(primitive, Iota) and (step := primitive.steps[split.axis]):
            offset = self._offset(node, Move(move.stride * step, move.last))
            emit = self._enter(node, microbatch)
            return emit(
                elementwise.add, made, elementwise.Cast(primitive.dtype).lower(emit, offset)
            )
        self._note_region(made.primitive, move)
        return made

    def _term(
        self,
        node: Node,
        sharding: NodeSharding,
        piece: int,
        microbatch: int | None,
        operands: list[Node],
    ) -> Node:
        """A group that repeats another's piece gives a term that changes nothing."""
        primitive, table, partial = node.primitive, sharding.operands[0], sharding.result
        assert sharding.cut and isinstance(partial, Partial)
        if isinstance(primitive, Gather) and isinstance(table, Split):
            offset = self._offset(node, shares.move_of(table, piece, self._count))
            emit, (rows, indices) = self._enter(node, microbatch), operands
            term = piece_of_lookup(emit, primitive, table, piece, rows, indices, offset)
        else:
            term = self._enter(node, microbatch)(primitive, *operands)
        if primitive.effect or not shares.is_of_remainder(sharding.cut, piece):
            return term
        last, dtype = shares.move_of(sharding.cut, piece, self._count).last, node.type.dtype
        number, emit = self._place(node)[NUMBER], self._enter(node, microbatch)
        counts = emit(elementwise.less, number, emit.scalar_of(last + 1))
        nothing = np.array(identity_of(cast(Function, partial.combine), dtype), dtype.dtype)
        return emit(elementwise.Select(), counts, term, emit.constant(nothing))

    def _number(self, node: Node, last: int) -> Node:
        """The group's, or that of the `last` if it comes after."""
        number, emit = self._place(node)[NUMBER], self._enter(node)
        is_any = last == self._count - 1
        return number if is_any else emit(elementwise.minimum, number, emit.scalar_of(last))

    def _offset(self, node: Node, move: Move) -> Node:
        number, emit = self._number(node, move.last), self._emit
        return emit(elementwise.multiply, number, emit.scalar_of(move.stride))

    def _place(self, node: Node) -> dict[str, Node]:
        """The Reads of the group's number and of its orders, in the node's lane."""
        if (lane := node.device or 0) not in self._places:
            emit, repetition = self._enter(node), self._computation.repetition
            # They serve all the equal layers, so they belong to none.
            outside = (
                x for x in self._shardings.nodes if not repetition or repetition.end_of(x) is None
            )
            emit.origin = next(outside).origin
            self._places[lane] = {
                name: emit(Read(name, TensorType(dtypes.as_dtype(x.dtype), x.shape)))
                for name, x in self._symmetry.places(0).items()
            }
        return self._places[lane]

    def _note_region(self, primitive: Primitive, move: Move) -> None:
        if not isinstance(primitive, Feed | Fetch | Read | Write):
            return
        repetition = self._computation.repetition
        for each in repetition.primitives(primitive) if repetition else [primitive]:
            assert isinstance(each, Feed | Fetch | Read | Write)
            whose = each.variable if isinstance(each, Read | Write) else (type(each), each.index)
            if self._moves.setdefault((whose, each.region), move) != move:
                raise _UnlikeError

    def _exchange(
        self, node: Node, exchange: Primitive, value: Node, microbatch: int | None = None
    ) -> Node:
        _, *orders = self._place(node).values()
        emit, stored = self._enter(node, microbatch), value
        while isinstance(stored.primitive, Reshape):
            (stored,) = stored.inputs
        # A buffer is sent to a stand-in once, and each message must have its own answer.
        if stored in self._exchanged:
            value = emit(elementwise.copy, value)
        self._exchanged.add(stored)
        return emit(exchange, value, *orders)

    def _sum(self, node: Node, combine: Primitive, terms: Iterable[Node]) -> Node:
        return reduce(lambda a, b: self._enter(node, b.microbatch)(combine, a, b), terms)

    def _part(self, node: Node, value: Node, axis: int, start: int, stop: int) -> Node:
        if (start, stop) == (0, value.type.shape[axis]):
            return value
        emit = self._enter(node, value.microbatch)
        return emit(Slice(spans_along(value.type.rank, axis, start, stop)), value)

    def _reduce(self, node: Node, combine: Primitive) -> None:
        terms, owner = self._terms.pop(node), self._shardings.landings.get(node)
        if isinstance(owner, Split):
            self._scatter(node, combine, terms, owner)
            return
        total, size = self._sum(node, combine, terms), node.type.size
        if varies(size) or node.type.nbytes < _LEAST_CUT_BYTES:
            self._wholes[node] = self._exchange(node, CombineGroups(*self._across, combine), total)
            return
        flat = Reshape((size,)).lower(self._enter(node), total)
        if short := -size % self._count:
            flat = self._emit(Pad(spans_along(1, 0, 0, size), (size + short,)), flat)
        self._summed[node] = self._exchange(node, ScatterToGroups(*self._across, 0, combine), flat)

    def _scatter(self, node: Node, combine: Primitive, terms: list[Node], owner: Split) -> None:
        """Each micro-batch's term goes at once, so that no whole gradient is kept."""
        axis, even, length = owner.axis, shares.even_length(owner), owner.bounds[-1]
        scatter, own, remainders = ScatterToGroups(*self._across, axis, combine), [], []
        for microbatch, together in groupby(terms, key=lambda term: term.microbatch):
            term = self._sum(node, combine, together)
            if even != length:
                remainders.append(self._part(node, term, axis, even, length))
            own.append(
                self._exchange(node, scatter, self._part(node, term, axis, 0, even), microbatch)
            )
        self._pieces[node, owner] = [self._sum(node, combine, own)]
        if remainders:
            self._remainders[node, owner] = self._sum(node, combine, remainders), combine

    def _whole(self, node: Node) -> Node:
        """It is gathered only now, so that the messages before that have time to arrive."""
        if node in self._wholes:
            return self._wholes[node]
        layout = self._shardings.layout(node)
        if self._shardings.is_fed(node):
            whole = self._enter(node)(node.primitive)
        elif node in self._summed:
            flat = self._exchange(node, JoinGroups(*self._across, 0), self._summed[node])
            flat = self._part(node, flat, 0, 0, node.type.size)
            whole = Reshape(node.type.shape).lower(self._emit, flat)
        elif isinstance(node.primitive, Read):
            assert isinstance(layout, Split)
            own, *remainder = self._split(node, layout)
            gather = GatherVariable(levels=self._across[0], lanes=self._across[1], axis=layout.axis)
            _, *orders = self._place(node).values()
            whole = self._enter(node)(gather, own, *orders, *remainder)
        else:
            assert isinstance(layout, Split)
            whole = self._joined(node, layout)
        self._wholes[node] = whole
        return whole

    def _joined(self, node: Node, split: Split) -> Node:
        pieces, join = [*self._split(node, split)], JoinGroups(*self._across, split.axis)
        parts, last = [], shares.own_pieces(split)[-1]
        if shares.is_of_remainder(split, last):
            parts, length = [pieces.pop()], split.bounds[-1] - shares.even_length(split)
            if shares.move_of(split, last, self._count).last:
                parts = [
                    self._part(node, self._exchange(node, join, parts[0]), split.axis, 0, length)
                ]
        if pieces:
            own = Concat(split.axis).lower(self._enter(node), *pieces)
            parts.insert(0, self._exchange(node, join, own))
        return Concat(split.axis).lower(self._enter(node), *parts)

    def _split(self, node: Node, split: Split) -> list[Node]:
        if waiting := self._remainders.pop((node, split), None):
            exchange = CombineGroups(*self._across, waiting[1])
            self._pieces[node, split].append(self._exchange(node, exchange, waiting[0]))
        if (node, split) in self._pieces:
            return self._pieces[node, split]
        if self._shardings.is_fed(node):
            pieces = self._in_pieces(node, NodeSharding((), split))
        else:
            pieces = self._taken(node, split)
        self._pieces[node, split] = pieces
        return pieces

    def _taken(self, node: Node, split: Split) -> list[Node]:
        """The group's pieces of a whole value."""
        whole, axis, pieces = self._whole(node), split.axis, []
        own = shares.own_pieces(split)
        for move, run in groupby(own, key=lambda x: shares.move_of(split, x, self._count)):
            numbers = list(run)
            start = split.bounds[numbers[0]]
            parts = self._part(node, whole, axis, start, start + move.stride * (move.last + 1))
            shape = replaced(node.type.shape, axis, move.stride)
            by_group = math.prod(shape[:axis]), move.last + 1, math.prod(shape[axis:])
            number, emit = self._number(node, move.last), self._emit
            part = Reshape(shape).lower(
                emit, emit(Gather(1), Reshape(by_group).lower(emit, parts), number)
            )
            for piece in numbers:
                spans = spans_along(len(shape), axis, *(x - start for x in split.span(piece)))
                pieces.append(Slice(spans).lower(emit.on(*split.places[piece]), part))
        return pieces

    def _deliver(self, node: Node) -> None:
        (value,), is_fetch = node.inputs, isinstance(node.primitive, Fetch)
        layout = self._shardings.layout(value if is_fetch else node)
        if not isinstance(layout, Split) or self._needs.whole[node]:
            whole = self._whole(value)
            self._enter(node)(node.primitive, whole)
            return
        for piece, part in zip(shares.own_pieces(layout), self._split(value, layout), strict=True):
            primitive = layout.primitive(node, piece)
            self._note_region(primitive, shares.move_of(layout, piece, self._count))
            self._enter(node, part.microbatch)(primitive, part)
