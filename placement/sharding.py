"""Data parallelism as a graph rewrite that keeps every value exactly what one device would get.

    feeds, split by rows --> each primitive's rule carries the split forward --> partial sums
    variables, whole ------^                                                      | all-reduce
    writes, whole  <--------------------------------------------------------------'

Each node gets a layout (see `layouts`) and one piece on each replica. Where an operand's layout is
not the one that the rule needs, it is converted; where no rule fits, the operands are gathered and
the node runs whole, which is always right. Every replica's piece is emitted, and those that lead
nowhere are dropped at the end. The method is GSPMD's (Xu et al., 2021), with uneven splits.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from dataflow import shapes
from dataflow.builder import Builder
from dataflow.ir import Computation, Node
from dataflow.primitives import elementwise
from dataflow.primitives.base import Sharding
from dataflow.primitives.boundary import Feed, Fetch, Region, Write
from dataflow.primitives.movement import Broadcast, Slice, spans_along
from dataflow.primitives.sources import Iota
from placement import collectives
from placement.layouts import Layout, Partial, Single, Split, Whole

WHOLE = Whole()
SUMMED = Partial(elementwise.add)

# Making a piece afresh recurses through the nodes behind it. A random tensor is some 20 deep.
_DEEPEST_REMAKE = 64


@dataclass(frozen=True)
class Replicas:
    count: int
    # How each feed that holds the batch is split, by the feed's number.
    feeds: Mapping[int, Split]
    # The one device of each op that cannot run everywhere, by the op's name.
    confined: Mapping[str, int]
    # Whether all compute the same bits. If not, one computes each new value for the others.
    alike: bool = True
    # The number of each replica's host. Empty if they share one.
    hosts: tuple[int, ...] = ()


def shard(computation: Computation, replicas: Replicas) -> Computation:
    """The same computation with every node on a device."""
    sharder = _Sharder(computation, replicas)
    for node in computation.nodes:
        sharder.add(node)
    return computation.with_nodes(_in_rounds(sharder.emit.nodes))


def _in_rounds(nodes: Sequence[Node]) -> list[Node]:
    """Order nodes so that a device does all that it can before it waits for another."""
    rounds: dict[Node, int] = {}
    for node in nodes:
        rounds[node] = max((rounds[x] + (x.device != node.device) for x in node.inputs), default=0)
    return sorted(nodes, key=rounds.__getitem__)


@dataclass(frozen=True)
class _Way:
    """A sharding rule with its sizes filled in."""

    operands: tuple[Split | Whole, ...]
    result: Split | Partial
    # One of the splits. They all leave the same replicas with nothing to do.
    cut: Split


class _Sharder:
    def __init__(self, computation: Computation, replicas: Replicas) -> None:
        self.emit = Builder()
        self._replicas = replicas
        self._devices = range(replicas.count)
        self._consumers = computation.consumers()
        self._layout: dict[Node, Layout] = {}
        # One piece per replica; for a Partial, one per term; for a Single, just the one.
        self._pieces: dict[tuple[Node, Layout], list[Node]] = {}
        # Whole nodes that come from no stored data, such as random bits, with their depth.
        self._generated: dict[Node, int] = {}

    def add(self, node: Node) -> None:
        primitive = node.primitive
        device = self._replicas.confined.get(node.origin.name)
        if isinstance(primitive, Fetch):
            self._fetch(node, primitive)
        elif device is not None:
            self._run_whole(node, Single(device))
        elif isinstance(primitive, Write) and not self._replicas.alike:
            value = self._as(node.inputs[0], WHOLE)[0]
            self._settle(node, WHOLE, [self._at(node, d)(primitive, value) for d in self._devices])
        elif isinstance(primitive, Feed) and primitive.index in self._replicas.feeds:
            self._layout[node] = self._replicas.feeds[primitive.index]
        elif self._stays_partial(node):
            self._run_partial(node)
        elif way := min(self._ways(node), key=lambda w: self._bytes_moved(node, w), default=None):
            self._settle(node, way.result, self._run_pieces(node, way))
        else:
            self._run_whole(node, Single(0) if primitive.host_only else WHOLE)

    def _at(self, node: Node, device: int | None) -> Builder:
        self.emit.origin = node.origin
        return self.emit.on(device)

    def _settle(self, node: Node, layout: Layout, pieces: list[Node]) -> None:
        self._layout[node] = layout
        self._pieces[node, layout] = pieces

    def _fetch(self, node: Node, fetch: Fetch) -> None:
        (value,) = node.inputs
        layout = self._layout[value]
        if isinstance(layout, Split):
            for replica, piece in enumerate(self._as(value, layout)):
                region = Region(layout.axis, *layout.bounds[replica : replica + 2])
                self._at(node, replica)(replace(fetch, region=region), piece)
        else:
            whole = self._as(value, WHOLE)[0]
            self._at(node, whole.device)(fetch, whole)

    def _run_whole(self, node: Node, layout: Whole | Single) -> None:
        operands = [self._as(operand, WHOLE) for operand in node.inputs]
        devices = [layout.device] if isinstance(layout, Single) else self._devices
        pieces = [self._at(node, d)(node.primitive, *(x[d] for x in operands)) for d in devices]
        self._settle(node, layout, pieces)
        if layout == WHOLE:
            self._note_if_generated(node)

    def _note_if_generated(self, node: Node) -> None:
        large = [operand for operand in node.inputs if operand.type.size > 1]
        if isinstance(node.primitive, Iota | Broadcast):
            self._generated[node] = 1
        elif large and all(operand in self._generated for operand in large):
            depth = 1 + max(self._generated[operand] for operand in large)
            if depth <= _DEEPEST_REMAKE:
                self._generated[node] = depth

    def _stays_partial(self, node: Node) -> bool:
        """Whether it can work on each replica's term, so that one all-reduce serves for several."""
        if not node.inputs or not (node.primitive.moves_only or node.primitive is elementwise.add):
            return False
        return node.type.size <= sum(x.type.size for x in node.inputs) and all(
            self._layout[x] == SUMMED
            and self._consumers[x] == [node]
            and self._holders(x) == self._holders(node.inputs[0])
            for x in node.inputs
        )

    def _holders(self, node: Node) -> list[int | None]:
        return [term.device for term in self._pieces[node, SUMMED]]

    def _run_partial(self, node: Node) -> None:
        operands = zip(*(self._pieces[x, SUMMED] for x in node.inputs), strict=True)
        terms = [self._at(node, xs[0].device)(node.primitive, *xs) for xs in operands]
        self._settle(node, SUMMED, terms)

    def _ways(self, node: Node) -> Iterator[_Way]:
        """The ways to run the node in pieces that leave some operand split as it is."""
        splits = [
            (position, layout)
            for position, operand in enumerate(node.inputs)
            if isinstance(layout := self._layout[operand], Split)
        ]
        for rule in node.primitive.shardings(node.type, *node.operand_types) if splits else ():
            for position, split in splits:
                if rule.operands[position] == split.axis and (way := _sized(node, rule, split)):
                    yield way

    def _bytes_moved(self, node: Node, way: _Way) -> int:
        return sum(
            operand.type.nbytes
            for operand, needed in zip(node.inputs, way.operands, strict=True)
            if isinstance(self._layout[operand], Split)
            and self._layout[operand] != needed
            and not isinstance(operand.primitive, Feed)
        )

    def _run_pieces(self, node: Node, way: _Way) -> list[Node]:
        operands = [self._as(*pair) for pair in zip(node.inputs, way.operands, strict=True)]
        result, pieces = way.result, []
        for replica in self._devices:
            primitive = node.primitive
            if isinstance(result, Split):
                shape = shapes.replaced(node.type.shape, result.axis, result.length(replica))
                primitive = primitive.piece(shape, result.axis, result.bounds[replica])
            elif not way.cut.length(replica):
                continue
            pieces.append(self._at(node, replica)(primitive, *(x[replica] for x in operands)))
        return pieces

    def _as(self, node: Node, layout: Split | Whole) -> list[Node]:
        """Each replica's piece of the node in this layout. A piece may lie on another device."""
        if (node, layout) not in self._pieces:
            self._pieces[node, layout] = self._converted(node, layout)
        return self._pieces[node, layout]

    def _converted(self, node: Node, wanted: Split | Whole) -> list[Node]:
        own, count = self._layout[node], self._replicas.count
        if isinstance(node.primitive, Feed) and not isinstance(own, Single):
            return [self._fed(node, node.primitive, wanted, d) for d in self._devices]
        if isinstance(wanted, Split):
            return self._remade(node, wanted) or self._sliced(node, wanted)
        pieces, emit = self._pieces[node, own], self._at(node, None)
        if isinstance(own, Split):
            return collectives.all_gather(emit, pieces, own.axis, count)
        if isinstance(own, Partial):
            hosts = self._replicas.hosts or (0,) * count
            return collectives.all_reduce(emit, pieces, own.combine, hosts)
        return pieces * count

    def _fed(self, node: Node, feed: Feed, layout: Split | Whole, replica: int) -> Node:
        """The driver has the whole feed, so it can give any part of it straight to a replica."""
        if isinstance(layout, Split):
            shape = shapes.replaced(node.type.shape, layout.axis, layout.length(replica))
            region = Region(layout.axis, *layout.bounds[replica : replica + 2])
            feed = Feed(feed.index, node.type.with_shape(shape), region)
        return self._at(node, replica)(feed)

    def _remade(self, node: Node, split: Split) -> list[Node] | None:
        """A generated node's pieces, each made where it is needed and at its own size."""
        if node in self._generated:
            for rule in node.primitive.shardings(node.type, *node.operand_types):
                if rule.result == split.axis and (way := _sized(node, rule, split)):
                    return self._run_pieces(node, way)
        return None

    def _sliced(self, node: Node, split: Split) -> list[Node]:
        pieces = []
        for replica, whole in enumerate(self._as(node, WHOLE)):
            spans = spans_along(node.type.rank, split.axis, *split.bounds[replica : replica + 2])
            pieces.append(Slice(spans).lower(self._at(node, whole.device), whole))
        return pieces


def _sized(node: Node, rule: Sharding, cut: Split) -> _Way | None:
    """The rule with each of its axes cut as `cut` is, unless one cannot be cut there."""
    operands: list[Split | Whole] = []
    for operand, axis in zip(node.inputs, rule.operands, strict=True):
        layout = WHOLE if axis is None else cut.carried_to(axis, operand.type.shape[axis])
        if layout is None:
            return None
        operands.append(layout)
    if not isinstance(rule.result, int):
        return _Way(tuple(operands), Partial(rule.result), cut)
    result = cut.carried_to(rule.result, node.type.shape[rule.result])
    return _Way(tuple(operands), result, cut) if result else None
