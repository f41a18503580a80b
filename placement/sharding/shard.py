"""Data parallelism as a graph rewrite that keeps every value exactly what one device would get.

    `propagation` gives each node a layout -> `needs` says where it is read -> pieces are emitted

Where an operand's layout is not the one that its reader needs, a collective converts it: one node
on each device, until `expansion` writes it out. Where no rule fits, the operands are gathered and
the node runs whole, which is always right. Micro-batches are only further pieces of the same split,
so they are exact for the same reason. A device adds up its own terms as it makes them, and sends
just their sum.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from dataflow import dtypes
from dataflow.ir.builder import Builder
from dataflow.ir.nodes import Computation, Node
from dataflow.ir.regions import stretches_of
from dataflow.primitives import elementwise
from dataflow.primitives.boundary import Fetch, Read, Write
from dataflow.primitives.indexing import Gather
from dataflow.support.symbolic.example import estimating
from placement.sharding.buckets import Buckets, Route
from placement.sharding.communication import Accumulation, AllGather, Spread, joined
from placement.sharding.layouts import Layout, Partial, Single, Split, Whole
from placement.sharding.moments import Moments
from placement.sharding.needs import Needs
from placement.sharding.ordering import ordered
from placement.sharding.oversized.resharding import resharded
from placement.sharding.ownership import with_state_apart
from placement.sharding.propagation import NodeSharding, Owner, Propagation, Stored
from placement.topology import Topology


@dataclass(frozen=True)
class Replicas:
    topology: Topology
    # How each feed that holds the batch is split, by the feed's number.
    feeds: Mapping[int, Split]
    # The one device of each op that cannot run everywhere, by the op's name.
    confined: Mapping[str, int] = field(default_factory=dict)
    # Where variables lie, by name. Any other is whole on every device.
    stored: Mapping[Stored, Owner] = field(default_factory=dict)
    # Who computes a variable's new value for all its copies, if not those who store it.
    updated: Mapping[Stored, Owner] = field(default_factory=dict)
    # Whether float32 gradients travel as bfloat16.
    compressed: bool = False
    # Whether stored variables are gathered for each use, and their gradients scattered as made.
    gathers: bool = False
    # Above one, each device stands for a group of this many, and each node already has its lane.
    lanes: int = 1


@estimating(False)
def shard(
    computation: Computation, replicas: Replicas, shardings: Propagation | None = None
) -> Computation:
    """The same computation with every node on a device and in a micro-batch, in running order.

    A caller may pass `shardings` that it has propagated from the same feeds and constraints.
    """
    sharder = _Sharder(computation, replicas, shardings)
    # Under tensor parallelism the next op awaits each sum, and the other axis is yet to cut it.
    placed, width = sharder.sharded(in_buckets=not (shardings and shardings.given)), replicas.lanes
    if width == 1:
        return placed
    return placed.on_devices(lambda x: (x.device or 0) * width + (sharder.sources[x].device or 0))


@estimating(False)
def shard_with_sources(
    computation: Computation, replicas: Replicas, shardings: Propagation
) -> tuple[Computation, Mapping[Node, Node]]:
    """The same with no lanes, and for each of its nodes the one that it makes, cuts or moves.

    So no sums share a bucket.
    """
    sharder = _Sharder(computation, replicas, shardings)
    return sharder.sharded(in_buckets=False), sharder.sources


class _Sharder:
    def __init__(
        self, computation: Computation, replicas: Replicas, shardings: Propagation | None
    ) -> None:
        self._computation, self._replicas = computation, replicas
        self._shardings = shardings or Propagation(computation, replicas.feeds, replicas.confined)
        self._shardings.follow_variables(replicas.stored, replicas.updated)
        self._needs = Needs(self._shardings, replicas.updated, len(replicas.topology.devices))
        self._emit, self._stretches = Builder(), stretches_of(computation.nodes)
        self.sources: dict[Node, Node] = {}
        self._wholes: dict[Node, Spread] = {}
        self._pieces: dict[tuple[Node, Split], dict[int, Node]] = {}
        self._terms: dict[Node, list[Node]] = {}

    def sharded(self, *, in_buckets: bool) -> Computation:
        shardings, topology, emit = self._shardings, self._replicas.topology, self._emit
        depth: dict[Node, int] = {}
        for node in shardings.nodes:
            depth[node] = max((depth[x] + self._is_reduced(x) for x in node.inputs), default=0)
        # In this order, all that share a bucket are made before any of them is read.
        nodes = shardings.nodes if shardings.given else sorted(depth, key=depth.__getitem__)
        reduced = (x for x in nodes if not self._is_scattered(x))
        routes = {x: route for x in reduced if (route := self._route(x, depth[x]))}
        buckets = Buckets(emit, topology, routes, shares=in_buckets)
        for node in nodes:
            emit.origin = node.origin
            self._add(node)
            if self._is_scattered(node):
                self._scatter(node)
                self._convert(node)
            elif node in routes:
                totals = buckets.add(node, self._accumulated(node, routes[node]))
                for member, total in totals.items():
                    self._land(member, routes[member], total)
            else:
                self._convert(node)
            self.sources |= dict.fromkeys(emit.nodes[len(self.sources) :], node)
        emitted = self._computation.with_nodes(self._emit.nodes)
        if shardings.given:
            return emitted
        if state := self._replicas.stored.keys() & self._replicas.updated.keys():
            emitted = with_state_apart(emitted, state)
        return replace(emitted, nodes=tuple(ordered(emitted)))

    def _land(self, node: Node, route: Route, totals: Spread) -> None:
        if isinstance(route.target, Split):
            self._pieces[node, route.target] = totals
        else:
            self._wholes[node] = totals
        self._convert(node)

    def _is_scattered(self, node: Node) -> bool:
        """Whether it is a sum that goes to its owners a term at a time."""
        partial = self._shardings.of[node].result
        is_sum = isinstance(partial, Partial) and partial.combine is elementwise.add
        is_gradient = self._replicas.gathers and not self._shardings.given
        return is_gradient and is_sum and node in self._shardings.landings

    def _scatter(self, node: Node) -> None:
        owner, terms = self._shardings.landings[node], self._terms.pop(node)
        if isinstance(owner, Single):
            total = self._emit.on(owner.device)(Accumulation(elementwise.add), *terms)
            self._wholes[node] = {owner.device: total}
            return
        self._pieces[node, owner] = {
            piece: self._emit.on(at.device)(
                Accumulation(elementwise.add, owner.slab(piece)), *terms
            )
            for piece, at in owner.places.items()
        }

    def _is_reduced(self, node: Node) -> bool:
        """Whether it is a partial result that something needs combined."""
        needed = self._needs.whole[node] or self._needs.splits[node]
        return isinstance(self._shardings.of[node].result, Partial) and bool(needed)

    def _route(self, node: Node, depth: int) -> Route | None:
        partial, layout = self._shardings.of[node].result, self._shardings.layout(node)
        if not isinstance(partial, Partial) or not self._is_reduced(node):
            return None
        sources = tuple(dict.fromkeys(place.device for place in partial.places))
        devices = (layout.device,) if isinstance(layout, Single) else self._needs.whole[node]
        target = layout if isinstance(layout, Split) else tuple(sorted(devices))
        compressed = (
            self._replicas.compressed
            and len(sources) > 1
            and node in self._shardings.gradients
            and node.type.dtype is dtypes.float32
            and partial.combine is elementwise.add
        )
        repetition = self._computation.repetition
        layer = repetition.end_of(node) if repetition else None
        where = self._stretches.get(node), layer, node.device
        return Route(depth, node.type.dtype, partial.combine, sources, target, compressed, *where)

    def _add(self, node: Node) -> None:
        """Emit it in its own layout."""
        primitive, sharding, emit = node.primitive, self._shardings.of[node], self._emit
        layout = sharding.result
        if isinstance(primitive, Fetch | Write):
            self._deliver(node)
        elif isinstance(primitive, Moments):
            split, pieces = primitive.split, self._pieces[node.inputs[0], primitive.split]
            self._terms[node] = [
                primitive.term(emit.on(*place), pieces[piece], piece)
                for piece, place in split.places.items()
            ]
        elif isinstance(layout, Split):
            self._pieces[node, layout] = self._in_pieces(node, sharding)
        elif isinstance(layout, Partial) and sharding.cut:
            self._terms[node] = list(self._in_pieces(node, sharding).values())
        elif isinstance(layout, Partial):
            operands = zip(layout.places, *(self._terms[x] for x in node.inputs), strict=True)
            self._terms[node] = [emit.on(*place)(primitive, *terms) for place, *terms in operands]
        else:
            devices = [layout.device] if isinstance(layout, Single) else self._needs.whole[node]
            self._compute(node, sorted(devices))

    def _compute(self, node: Node, devices: list[int]) -> None:
        self._wholes[node] = {
            d: self._emit.on(d)(node.primitive, *(self._wholes[x][d] for x in node.inputs))
            for d in devices
        }

    def _in_pieces(self, node: Node, sharding: NodeSharding) -> dict[int, Node]:
        pieces = {}
        operands = [
            (self._pieces[x, layout], True)
            if isinstance(layout, Split)
            else (self._wholes[x], False)
            for x, layout in zip(node.inputs, sharding.operands, strict=True)
        ]
        for piece, place in sharding.places.items():
            given = (each[piece if is_split else place.device] for each, is_split in operands)
            pieces[piece] = sharding.emit_piece(self._emit.on(*place), node, piece, *given)
        return pieces

    def _accumulated(self, node: Node, route: Route) -> Spread:
        totals: Spread = {}
        for term in self._terms.pop(node):
            device = term.device or 0
            if device in totals:
                term = self._emit.on(device, term.microbatch)(route.combine, totals[device], term)
            totals[device] = term
        return totals

    def _convert(self, node: Node) -> None:
        """Emit it in each other layout that is needed."""
        if node.primitive.effect:
            return
        layout, devices = self._shardings.layout(node), sorted(self._needs.whole[node])
        self._emit.origin = node.origin
        is_fed = self._shardings.is_fed(node)
        is_gathered = self._replicas.gathers and isinstance(node.primitive, Read)
        if is_gathered and isinstance(layout, Split | Single) and node.type.size > 1:
            self._gather(node, layout, devices)
        elif isinstance(layout, Split) and (is_fed or node in self._shardings.redone):
            self._compute(node, devices)
        elif isinstance(layout, Split) and devices:
            pieces = self._pieces[node, layout].values()
            self._wholes[node] = joined(self._emit, pieces, layout.axis, devices)
        elif isinstance(layout, Single):
            self._wholes[node] |= joined(
                self._emit, [self._wholes[node][layout.device]], 0, devices
            )
        for split, sharding in self._needs.splits[node].items():
            if split == layout:
                continue
            if sharding or is_fed:
                self._pieces[node, split] = self._in_pieces(
                    node, sharding or NodeSharding((), split)
                )
            elif isinstance(layout, Split) and self._shardings.is_resharded(node):
                held = self._pieces[node, layout]
                self._pieces[node, split] = resharded(self._emit, held, layout, split)
            else:
                self._pieces[node, split] = self._sliced(node, layout, split)

    def _gather(self, node: Node, layout: Owner, devices: list[int]) -> None:
        if isinstance(layout, Split):
            gather, pieces = AllGather(layout.axis), self._pieces[node, layout]
        else:
            gather, pieces = AllGather(0), self._wholes[node]
        gathered = {d: self._emit.on(d)(gather, *pieces.values()) for d in devices}
        self._wholes[node] = self._wholes.get(node, {}) | gathered

    def _sliced(self, node: Node, layout: Layout, split: Split) -> dict[int, Node]:
        pieces = {}
        for piece, place in split.places.items():
            whole = self._wholes[node][
                layout.device if isinstance(layout, Single) else place.device
            ]
            microbatch = place.microbatch if whole.device == place.device else None
            emit = self._emit.on(whole.device, microbatch)
            if isinstance(layout, Single) and (cut := _cut_of_indices(node, split)):
                table, indices = whole.inputs
                rows = cut.slicing(indices, piece).lower(emit, indices)
                pieces[piece] = emit(whole.primitive, table, rows)
            else:
                pieces[piece] = split.slicing(whole, piece).lower(emit, whole)
        return pieces

    def _deliver(self, node: Node) -> None:
        """Emit a Write where its variable lies, or a Fetch where its value does."""
        (value,), is_fetch = node.inputs, isinstance(node.primitive, Fetch)
        layout = self._shardings.layout(value if is_fetch else node)
        if isinstance(layout, Split) and not self._needs.whole[node]:
            for piece, part in self._pieces[value, layout].items():
                self._emit.on(*layout.places[piece])(layout.primitive(node, piece), part)
            return
        devices, values = sorted(self._needs.whole[node]), self._wholes[value]
        if node in self._needs.deciders:
            values = joined(self._emit, [values[self._needs.deciders[node]]], 0, devices)
        for device in devices:
            self._emit.on(device)(node.primitive, values[device])


def _cut_of_indices(node: Node, split: Split) -> Split | None:
    """For a lookup, the split of its indices that gives those pieces with no copy of the whole."""
    sharding = NodeSharding.giving(node, split) if isinstance(node.primitive, Gather) else None
    match sharding and sharding.operands:
        case Whole(), Split() as cut:
            return cut
    return None
