"""Data parallelism as a graph rewrite that keeps every value exactly what one device would get.

    `propagation` gives each node a layout -> `needs` says where it is read -> pieces are emitted

Where an operand's layout is not the one that its reader needs, a collective converts it. Where no
rule fits, the operands are gathered and the node runs whole, which is always right. Micro-batches
are only further pieces of the same split, so they are exact for the same reason. A device adds up
its own terms as it makes them, and sends just their sum.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from dataflow import dtypes
from dataflow.ir.builder import Builder
from dataflow.ir.nodes import Computation, Node
from dataflow.ir.regions import stretches_of
from dataflow.primitives import elementwise
from dataflow.primitives.boundary import Feed, Fetch, Write
from dataflow.support.symbolic.example import estimating
from placement.sharding.buckets import Buckets, Route
from placement.sharding.collectives import Collectives, Spread
from placement.sharding.layouts import Layout, Partial, Single, Split
from placement.sharding.moments import Moments
from placement.sharding.needs import Needs
from placement.sharding.ordering import ordered
from placement.sharding.ownership import with_state_apart
from placement.sharding.propagation import NodeSharding, Owner, Propagation
from placement.topology import Topology


@dataclass(frozen=True)
class Replicas:
    topology: Topology
    # How each feed that holds the batch is split, by the feed's number.
    feeds: Mapping[int, Split]
    # The one device of each op that cannot run everywhere, by the op's name.
    confined: Mapping[str, int] = field(default_factory=dict)
    # Where variables lie, by name. Any other is whole on every device.
    stored: Mapping[str, Owner] = field(default_factory=dict)
    # Who computes a variable's new value for all its copies, if not those who store it.
    updated: Mapping[str, Owner] = field(default_factory=dict)
    # Whether float32 gradients travel as bfloat16.
    compressed: bool = False


def shard(computation: Computation, replicas: Replicas) -> Computation:
    """The same computation with every node on a device and in a micro-batch, in running order."""
    return Sharder(computation, replicas).sharded()


class Sharder:
    """A caller may pass `shardings` that it has propagated from the same feeds and constraints."""

    @estimating(False)
    def __init__(
        self, computation: Computation, replicas: Replicas, shardings: Propagation | None = None
    ) -> None:
        self._computation, self._replicas = computation, replicas
        self._shardings = shardings or Propagation(computation, replicas.feeds, replicas.confined)
        self._shardings.follow_variables(replicas.stored, replicas.updated)
        self._needs = Needs(self._shardings, replicas.updated, len(replicas.topology.devices))
        self._emit, self._stretches = Builder(), stretches_of(computation.nodes)
        self._collectives = Collectives(self._emit, replicas.topology)
        self._collective: set[Node] = set()
        self._wholes: dict[Node, Spread] = {}
        self._pieces: dict[tuple[Node, Split], dict[int, Node]] = {}
        self._terms: dict[Node, list[Node]] = {}

    @property
    def schemes(self) -> list[str]:
        """How its all-reduces are done, in words."""
        return list(self._collectives.used)

    @estimating(False)
    def sharded(self) -> Computation:
        shardings, topology = self._shardings, self._replicas.topology
        depth: dict[Node, int] = {}
        for node in shardings.nodes:
            depth[node] = max((depth[x] + self._is_reduced(x) for x in node.inputs), default=0)
        # In this order, all that share a bucket are made before any of them is read.
        nodes = sorted(shardings.nodes, key=depth.__getitem__)
        routes = {x: route for x in nodes if (route := self._route(x, depth[x]))}
        buckets = Buckets(self._emit, self._collectives, topology, routes)
        for node in nodes:
            self._emit.origin = node.origin
            self._add(node)
            if node in routes:
                terms = self._accumulated(node, routes[node])
                with self._communicating():
                    totals = buckets.add(node, terms)
                for member, total in totals.items():
                    if isinstance(target := routes[member].target, Split):
                        self._pieces[member, target] = total
                    else:
                        self._wholes[member] = total
                    self._convert(member)
            else:
                self._convert(node)
        emitted = self._computation.with_nodes(self._emit.nodes)
        if state := self._replicas.stored.keys() & self._replicas.updated.keys():
            emitted = with_state_apart(emitted, state)
        return replace(emitted, nodes=tuple(ordered(emitted, topology, self._collective)))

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
        where = self._stretches.get(node), repetition.end_of(node) if repetition else None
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
            self._wholes[node] = {
                d: emit.on(d)(primitive, *(self._wholes[x][d] for x in node.inputs))
                for d in sorted(devices)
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
            pieces[piece] = self._emit.on(*place)(sharding.primitive(node, piece), *given)
        return pieces

    def _accumulated(self, node: Node, route: Route) -> Spread:
        totals: Spread = {}
        for term in self._terms.pop(node):
            device = term.device or 0
            if device in totals:
                term = self._collectives.beside(term)(route.combine, totals[device], term)
            totals[device] = term
        return totals

    def _convert(self, node: Node) -> None:
        """Emit it in each other layout that is needed."""
        if node.primitive.effect:
            return
        layout, devices = self._shardings.layout(node), sorted(self._needs.whole[node])
        self._emit.origin = node.origin
        # The driver has the whole feed, so it can give any part of it straight to a device.
        is_fed = isinstance(node.primitive, Feed) and not isinstance(layout, Single)
        if isinstance(layout, Split) and is_fed:
            self._wholes[node] = {d: self._emit.on(d)(node.primitive) for d in devices}
        elif isinstance(layout, Split) and devices:
            pieces = list(self._pieces[node, layout].values())
            with self._communicating():
                self._wholes[node] = self._collectives.all_gather(pieces, layout.axis, devices)
        elif isinstance(layout, Single):
            with self._communicating():
                self._wholes[node] |= self._collectives.spread(
                    self._wholes[node][layout.device], devices
                )
        for split, sharding in self._needs.splits[node].items():
            if split == layout:
                continue
            if sharding or is_fed:
                self._pieces[node, split] = self._in_pieces(
                    node, sharding or NodeSharding((), split)
                )
            else:
                self._pieces[node, split] = self._sliced(node, layout, split)

    def _sliced(self, node: Node, layout: Layout, split: Split) -> dict[int, Node]:
        pieces = {}
        for piece, place in split.places.items():
            whole = self._wholes[node][
                layout.device if isinstance(layout, Single) else place.device
            ]
            microbatch = place.microbatch if whole.device == place.device else None
            pieces[piece] = split.slicing(whole, piece).lower(
                self._emit.on(whole.device, microbatch), whole
            )
        return pieces

    def _deliver(self, node: Node) -> None:
        """Emit a Write where its variable lies, or a Fetch where its value does."""
        (value,), is_fetch = node.inputs, isinstance(node.primitive, Fetch)
        if isinstance(layout := self._shardings.layout(value if is_fetch else node), Split):
            for piece, part in self._pieces[value, layout].items():
                self._emit.on(*layout.places[piece])(layout.primitive(node, piece), part)
            return
        devices, values = sorted(self._needs.whole[node]), self._wholes[value]
        if node in self._needs.deciders:
            with self._communicating():
                values = self._collectives.spread(values[self._needs.deciders[node]], devices)
        for device in devices:
            at = values[device].device if is_fetch else device
            self._emit.on(at)(node.primitive, values[device])

    @contextmanager
    def _communicating(self) -> Iterator[None]:
        start = len(self._emit.nodes)
        yield
        self._collective.update(self._emit.nodes[start:])
