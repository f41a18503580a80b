"""Shards a run for its first group alone.

Propagation sees two holders: the first group, and all the others as one. A split that falls between
elements for the first does so for every group, since they are equal.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass, replace

from dataflow import dtypes
from dataflow.core.shapes import TensorType, replaced
from dataflow.ir.builder import Builder
from dataflow.ir.nodes import Computation, Node
from dataflow.ir.regions import has_blocks
from dataflow.primitives import elementwise
from dataflow.primitives.base import Primitive
from dataflow.primitives.boundary import Fetch, Read, Slab, Write
from dataflow.primitives.indexing import Gather, Scatter, ScatterAdd
from dataflow.primitives.movement import Concat, Reshape
from dataflow.primitives.sources import Iota
from dataflow.support import switches
from dataflow.support.symbolic.example import estimating
from dataflow.support.symbolic.size import estimate, varies
from placement.schedule.schedule import Home
from placement.sharding.folding.exchanges import (
    CombineGroups,
    GatherVariable,
    JoinGroups,
    ScatterToGroups,
)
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


class _UnlikeError(Exception):
    """The groups would not all run one program."""


@dataclass(frozen=True)
class Folding:
    """How every group's run follows from the first's."""

    symmetry: Symmetry
    # How far each group's region lies after the last's, by a variable's name or a fetch's number,
    # and the first group's region.
    strides: Mapping[tuple[str | int, Slab | None], int]
    feed_types: tuple[TensorType, ...]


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
        and not any(operator.index(length) % count for length in lengths.values())
    ):
        return None
    feeds = {x: _first_of(count, 0, length, microbatches) for x, length in lengths.items()}
    shardings = Propagation(in_lanes, feeds, {})
    try:
        shardings.follow_variables(_stored(in_lanes, count) if shards else {}, {})
        return _FirstGroup(in_lanes, shardings, symmetry).run()
    except _UnlikeError:
        return None


def _is_even(home: Home, count: int) -> bool:
    lengths = {x and x.stop - x.start for x in home.regions}
    return len(home.devices) % count == 0 and len(lengths) < 2


def _first_of(count: int, axis: int, length: int, microbatches: int = 1) -> Split:
    own = Split(axis, (0, length // count), (0,))
    own = own.in_microbatches(microbatches) if microbatches > 1 else own
    return replace(own, bounds=(*own.bounds, length), devices=(*own.devices, 1))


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
        if (axis := next((x for x in axes if type.shape[x] % count == 0), None)) is None:
            raise _UnlikeError
        stored[stored_as(access)] = _first_of(count, axis, type.shape[axis])
    return stored


def _knows_its_place(node: Node, split: Split) -> bool:
    """Whether its pieces are different primitives, in a way that `_FirstGroup` cannot follow."""
    if isinstance(node.primitive, Iota | Scatter):
        return False
    shape = replaced(node.type.shape, split.axis, split.length(0))
    first, second = (node.primitive.piece(shape, split.axis, x) for x in split.bounds[:2])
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
        # For each micro-batch, or else just one.
        self._pieces: dict[tuple[Node, Split], list[Node]] = {}
        self._terms: dict[Node, list[Node]] = {}
        # The group's part of each sum that is to be whole, flattened, until something reads it.
        self._summed: dict[Node, Node] = {}
        self._places: dict[int, dict[str, Node]] = {}
        self._strides: dict[tuple[str | int, Slab | None], int] = {}

    def run(self) -> tuple[Computation, Folding]:
        for node in self._shardings.nodes:
            self._add(node)
            self._leave()
        emitted = self._computation.with_nodes(self._emit.nodes)
        in_order = ordered(emitted)
        placed = replace(emitted, nodes=tuple(in_order)).on_devices(self._lanes.__getitem__)
        return placed, Folding(self._symmetry, self._strides, placed.feed_types)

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
            table = sharding.operands[0]
            if isinstance(primitive, Gather) and isinstance(table, Split):
                offset = self._offset(node, table.bounds[-1] // self._count)
                emit, (rows, indices) = self._enter(node, microbatch), operands
                return piece_of_lookup(emit, primitive, table, piece, rows, indices, offset)
            return self._enter(node, microbatch)(primitive, *operands)
        stride = split.bounds[-1] // self._count
        if isinstance(primitive, Scatter | ScatterAdd) and split.axis == primitive.axis:
            offset, emit = self._offset(node, stride), self._enter(node, microbatch)
            rows = elementwise.Cast(dtypes.int64).lower(emit, operands[-1])
            operands[-1] = emit(elementwise.subtract, rows, offset)
        made = sharding.emit_piece(self._enter(node, microbatch), node, piece, *operands)
        if isinstance(primitive, Iota) and primitive.steps[split.axis]:
            offset = self._offset(node, stride * primitive.steps[split.axis])
            emit = self._enter(node, microbatch)
            return emit(
                elementwise.add, made, elementwise.Cast(primitive.dtype).lower(emit, offset)
            )
        self._note_region(made.primitive, stride)
        return made

    def _offset(self, node: Node, stride: int) -> Node:
        number, emit = self._place(node)[NUMBER], self._enter(node)
        return emit(elementwise.multiply, number, emit.scalar_of(stride))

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

    def _note_region(self, primitive: Primitive, stride: int) -> None:
        if isinstance(primitive, Fetch):
            self._strides[primitive.index, primitive.region] = stride
        elif isinstance(primitive, Read | Write):
            repetition, name = self._computation.repetition, primitive.variable
            for each in repetition.variables.get(name, [name]) if repetition else [name]:
                self._strides[each, primitive.region] = stride

    def _exchange(
        self, node: Node, exchange: Primitive, value: Node, microbatch: int | None = None
    ) -> Node:
        _, *orders = self._place(node).values()
        return self._enter(node, microbatch)(exchange, value, *orders)

    def _reduce(self, node: Node, combine: Primitive) -> None:
        terms, owner = self._terms.pop(node), self._shardings.landings.get(node)
        if isinstance(owner, Split):
            # Each micro-batch's term goes at once, so that no whole gradient is kept.
            scatter = ScatterToGroups(*self._across, owner.axis, combine)
            terms = [self._exchange(node, scatter, term, term.microbatch) for term in terms]
        total = terms[0]
        for term in terms[1:]:
            total = self._enter(node, term.microbatch)(combine, total, term)
        size = node.type.size
        if isinstance(owner, Split):
            self._pieces[node, owner] = [total]
        elif varies(size) or size % self._count or estimate(node.type.nbytes) < _LEAST_CUT_BYTES:
            self._wholes[node] = self._exchange(node, CombineGroups(*self._across, combine), total)
        else:
            flat = Reshape((size,)).lower(self._enter(node), total)
            scatter = ScatterToGroups(*self._across, 0, combine)
            self._summed[node] = self._exchange(node, scatter, flat)

    def _whole(self, node: Node) -> Node:
        """It is gathered only now, so that the messages before that have time to arrive."""
        if node in self._wholes:
            return self._wholes[node]
        layout = self._shardings.layout(node)
        if self._shardings.is_fed(node):
            whole = self._enter(node)(node.primitive)
        elif node in self._summed:
            flat = self._exchange(node, JoinGroups(*self._across, 0), self._summed[node])
            whole = Reshape(node.type.shape).lower(self._emit, flat)
        else:
            assert isinstance(layout, Split)
            join = GatherVariable if isinstance(node.primitive, Read) else JoinGroups
            own = Concat(layout.axis).lower(self._enter(node), *self._pieces[node, layout])
            exchange = join(levels=self._across[0], lanes=self._across[1], axis=layout.axis)
            whole = self._exchange(node, exchange, own)
        self._wholes[node] = whole
        return whole

    def _split(self, node: Node, split: Split) -> list[Node]:
        if (node, split) in self._pieces:
            return self._pieces[node, split]
        if self._shardings.is_fed(node):
            pieces = self._in_pieces(node, NodeSharding((), split))
        else:
            whole, number = self._whole(node), self._place(node)[NUMBER]
            emit, shape = self._enter(node), node.type.shape
            own = replaced(shape, split.axis, shape[split.axis] // self._count)
            by_group = math.prod(own[: split.axis]), self._count, math.prod(own[split.axis :])
            part = emit(Gather(1), Reshape(by_group).lower(emit, whole), number)
            part = Reshape(own).lower(emit, part)
            pieces = [
                split.slicing(part, piece).lower(emit.on(*place), part)
                for piece, place in split.places.items()
                if not place.device
            ]
        self._pieces[node, split] = pieces
        return pieces

    def _deliver(self, node: Node) -> None:
        (value,), is_fetch = node.inputs, isinstance(node.primitive, Fetch)
        layout = self._shardings.layout(value if is_fetch else node)
        if not isinstance(layout, Split) or self._needs.whole[node]:
            whole = self._whole(value)
            self._enter(node)(node.primitive, whole)
            return
        for piece, part in zip(layout.places, self._split(value, layout), strict=False):
            primitive = layout.primitive(node, piece)
            self._note_region(primitive, layout.bounds[-1] // self._count)
            self._enter(node, part.microbatch)(primitive, part)
