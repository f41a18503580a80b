"""Writes collectives out as copies, slices and adds whose inputs lie on other devices.

    AllGather      again for each pass that reads it, just before the first reader in that pass
    Accumulation   as soon as the terms are made, so that no whole gradient is kept
    Reduction      by the scheme that suits its size, with its steps among the other work
    Join           once, crossing to each host once

`placement/schedule/lookahead.py` then moves the first's sends earlier and the second's sums later.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from dataflow.ir.builder import Builder
from dataflow.ir.nodes import Computation, Node
from dataflow.primitives import elementwise
from dataflow.primitives.boundary import Slab
from dataflow.primitives.elementwise import Cast
from dataflow.primitives.movement import Concat
from dataflow.support import switches
from dataflow.support.symbolic.example import estimating
from dataflow.support.symbolic.size import estimate
from placement.sharding import bfloat16
from placement.sharding.collectives import Collectives, combining
from placement.sharding.communication import (
    Accumulation,
    AllGather,
    Collective,
    Exchange,
    Join,
    Reduction,
    Spread,
    gathered_values,
)
from placement.sharding.ordering import WrittenOut, interleaved
from placement.topology import Topology

# A variable this many times smaller than the largest is gathered once, and kept for the run.
_NEGLIGIBLE = 64
# Nor is one dropped between passes, if only this share of its bytes is gathered in between.
_BRIEFLY = 1 / 4


@estimating(False)
def with_collectives_expanded(placed: Computation, topology: Topology) -> Computation:
    if not any(isinstance(node.primitive, Collective) for node in placed.nodes):
        return placed
    emit, new = Builder(), dict[Node, Node]()
    collectives = Collectives(emit, topology)
    gathers, sums = _Gathers(placed, emit, collectives, new), _Sums(placed, emit, collectives)
    together: defaultdict[Hashable, list[Node]] = defaultdict(list)
    for node in placed.nodes:
        if isinstance(node.primitive, Join | Reduction):
            together[_exchange_of(node)].append(node)
    written: list[WrittenOut] = []
    for node in placed.nodes:
        if node in gathers.values:
            continue
        if isinstance(node.primitive, Accumulation):
            new[node] = sums.scattered[node]
        elif node not in new:
            inputs = tuple(gathers.read(x, node) for x in node.inputs)
            if isinstance(node.primitive, Join | Reduction):
                emit.origin, start = node.origin, len(emit.nodes)
                nodes = together[_exchange_of(node)]
                new.update(zip(nodes, _results(nodes, inputs, emit, collectives), strict=True))
                if steps := emit.nodes[start:]:
                    written.append(WrittenOut(inputs, steps))
            elif isinstance(node.primitive, Exchange):
                emit.on(node.device, node.microbatch).origin = node.origin
                new[node] = node.primitive.written_out(emit, *inputs)
            else:
                new[node] = emit.add(node if inputs == node.inputs else node.reading(inputs))
        sums.scatter(node, new[node])
    # Where variables are gathered, the lookahead overlaps messages, and it goes by this order.
    expanded = replace(placed, nodes=tuple(emit.nodes))
    return interleaved(expanded, written, topology, overlaps=not gathers.values)


def _exchange_of(node: Node) -> Hashable:
    """Equal for the nodes that are written out together."""
    return node.inputs, isinstance(node.primitive, Join), _region(node) is None


def _results(
    nodes: Sequence[Node], operands: Sequence[Node], emit: Builder, collectives: Collectives
) -> list[Node]:
    """What stands for each node of one exchange."""
    primitive, devices = nodes[0].primitive, [node.device or 0 for node in nodes]
    if isinstance(primitive, Join):
        wholes = collectives.all_gather(operands, primitive.axis, devices)
        return [wholes[device] for device in devices]
    assert isinstance(primitive, Reduction)
    terms = {old.device or 0: x for old, x in zip(nodes[0].inputs, operands, strict=True)}
    combine = combining(primitive.combine)
    if primitive.compressed:
        terms = {d: bfloat16.packed(collectives.beside(x), x) for d, x in terms.items()}
        combine = bfloat16.summed
    if regions := [*filter(None, map(_region, nodes))]:
        totals = collectives.reduce_scatter(terms, combine, [*zip(regions, devices, strict=True)])
    else:
        wholes = collectives.all_reduce(terms, combine, devices, primitive.scheme)
        totals = [wholes[device] for device in devices]
    if not primitive.compressed:
        return totals
    return [bfloat16.unpacked(emit.on(d), x) for d, x in zip(devices, totals, strict=True)]


class _Gathers:
    def __init__(
        self, placed: Computation, emit: Builder, collectives: Collectives, new: dict[Node, Node]
    ) -> None:
        self.values = gathered_values(placed.nodes)
        self._emit, self._collectives, self._new = emit, collectives, new
        self._repetition = placed.repetition
        gathers = [x for x in placed.nodes if isinstance(x.primitive, AllGather)]
        self._largest = max((estimate(x.type.nbytes) for x in gathers), default=0)
        self._regathers = switches.enabled("regathering")
        # The devices that may ask for each piece.
        self._askers: defaultdict[Node, set[int]] = defaultdict(set)
        for gather in gathers:
            for piece in _pieces(gather):
                self._askers[piece].add(gather.device or 0)
        self._made: dict[tuple[Node, int, Hashable], Node] = {}
        self._sent: dict[tuple[Node, object, Hashable], Spread] = {}
        # The bytes that each device has gathered so far, and that count at each value's last use.
        self._bytes = Counter[int]()
        self._last: dict[tuple[Node, int], tuple[int, Hashable]] = {}

    def read(self, value: Node, reader: Node) -> Node:
        """An operand, as the reader should have it."""
        if value not in self.values:
            return self._new[value]
        device, origin = reader.device or 0, reader.origin
        turn: Hashable = origin.phase, origin.recomputed, reader.microbatch
        since, last = self._last.get((value, device), (0, None))
        is_repeated = self._repetition and self._repetition.end_of(value) is not None
        is_at_hand = self._bytes[device] - since < _BRIEFLY * estimate(value.type.nbytes)
        if last and is_at_hand and not is_repeated:
            turn = last
        made = self._in_turn(value, device, turn if self._regathers else None)
        self._last[value, device] = self._bytes[device], turn
        return made

    def _in_turn(self, value: Node, device: int, turn: Hashable) -> Node:
        pending = [value]
        while pending:
            node = pending[-1]
            gather = _gather_behind(node)
            operands = () if gather else node.inputs
            missing = [
                x for x in operands if x in self.values and (x, device, turn) not in self._made
            ]
            pending += missing
            if missing or (pending.pop(), device, turn) in self._made:
                continue
            if gather:
                made = self._gathered(node, gather, device, turn)
            else:
                inputs = (self._made.get((x, device, turn)) or self._new[x] for x in operands)
                made = Node(node.primitive, tuple(inputs), node.type, node.origin, device)
                self._emit.add(made)
            self._made[node, device, turn] = made
        return self._made[value, device, turn]

    def _gathered(self, node: Node, gather: Node, device: int, turn: Hashable) -> Node:
        """`node` is the gather, or a cast of it, which each piece undergoes before it is sent."""
        emit, pieces = self._emit, []
        emit.origin = gather.origin
        change = elementwise.copy if node is gather else node.primitive
        if isinstance(gather.primitive, Exchange):
            own, *others = (self.read(x, gather) for x in gather.inputs)
            self._bytes[device] += estimate(node.type.nbytes)
            return gather.primitive.written_out(emit, emit.on(gather.device)(change, own), *others)
        is_small = (
            gather.type.rank < 2 or estimate(gather.type.nbytes) * _NEGLIGIBLE < self._largest
        )
        for old in _pieces(gather):
            piece = self.read(old, gather)
            if piece.device == device or is_small:
                pieces.append(piece if node is gather else emit.on(device)(change, piece))
                continue
            # Each value is sent once, so each turn needs a value of its own.
            if (key := (old, change, turn)) not in self._sent:
                sent = emit.on(piece.device)(change, piece)
                self._sent[key] = self._collectives.spread(sent, self._askers[old])
            pieces.append(self._sent[key].get(device) or self._sent[key][gather.device or 0])
        self._bytes[device] += estimate(node.type.nbytes)
        return Concat(_axis(gather)).lower(emit.on(device), *pieces)


def _gather_behind(node: Node) -> Node | None:
    """Itself if it is a gather, or the one that it narrows."""
    source = node.inputs[0]
    if isinstance(node.primitive, Cast) and node.type.dtype.size < source.type.dtype.size:
        node = source
    return node if isinstance(node.primitive, AllGather) else None


def _pieces(gather: Node) -> Iterator[Node]:
    """A gather along one axis of the mesh may read those along the other."""
    for x in gather.inputs:
        is_nested = isinstance(x.primitive, AllGather) and not isinstance(x.primitive, Exchange)
        yield from _pieces(x) if is_nested else (x,)


def _axis(gather: Node) -> int:
    while len(gather.inputs) == 1 and isinstance(gather.inputs[0].primitive, AllGather):
        (gather,) = gather.inputs
    assert isinstance(gather.primitive, AllGather)
    return gather.primitive.axis


class _Sums:
    def __init__(self, placed: Computation, emit: Builder, collectives: Collectives) -> None:
        self._emit, self._collectives = emit, collectives
        # For each Accumulation, the sum of the terms so far.
        self.scattered: dict[Node, Node] = {}
        self._scatters: defaultdict[Node, list[Node]] = defaultdict(list)
        self._awaited = Counter[tuple[Node, int | None]]()
        self._arrived: defaultdict[tuple[Node, int | None], Spread] = defaultdict(dict)
        for node in placed.nodes:
            for term in node.inputs if isinstance(node.primitive, Accumulation) else ():
                self._scatters[term].append(node)
                self._awaited[node, term.microbatch] += 1

    def scatter(self, old: Node, term: Node) -> None:
        """If the node is a term, cuts it up, and makes each sum that its micro-batch completes."""
        if not (scatters := self._scatters.get(old)):
            return
        emit, regions = self._emit, [*filter(None, map(_region, scatters))]
        emit.origin = scatters[0].origin
        parts = self._collectives.parts(term, regions) if regions else [term]
        for node, part in zip(scatters, parts, strict=True):
            key, owner = (node, old.microbatch), node.device or 0
            self._arrived[key][old.device or 0] = part
            if len(self._arrived[key]) < self._awaited[key]:
                continue
            arrived, terms = self._arrived.pop(key), []
            if node in self.scattered:
                terms.append(self.scattered[node])
            if owner in arrived:
                terms.append(arrived.pop(owner))
            if arrived:
                terms.append(self._collectives.reduce(arrived, combining(elementwise.add), owner))
            # Sums of different micro-batches must not fuse, or all their terms would be kept.
            emit.on(owner, old.microbatch)
            first = combining(elementwise.add)(emit, terms[:-1]) if terms[1:] else None
            self.scattered[node] = (
                emit(elementwise.accumulate, first, terms[-1]) if first else terms[0]
            )


def _region(node: Node) -> Slab | None:
    return node.primitive.region if isinstance(node.primitive, Reduction) else None
