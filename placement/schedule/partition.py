"""Cuts a placed computation into one program for each device, joined by edges.

All programs follow one global order of the work, with each send straight after the value is made
and each receive just before its first use. Sends never wait, so no programs can deadlock. A
loop's work is together in that order, and what it reads from outside is received before it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from dataflow.core.shapes import TensorType
from dataflow.ir.control import Carried, Last, Limit, OfLoop
from dataflow.ir.nodes import Computation, Node
from dataflow.ir.patterns import op, rule
from dataflow.ir.regions import Nest, has_blocks, loops_in, nested_order, regions_of, repeats_of
from dataflow.ir.rewriter import Rewriter, rewrite
from dataflow.primitives.base import Primitive
from dataflow.primitives.boundary import Feed, Fetch, FirstOf, Read, Write
from dataflow.primitives.movement import Reshape
from dataflow.primitives.sources import Constant, Iota, SizeConstant
from dataflow.support.traversal import inherited_ranks, topological_order
from placement.fusion.kernel import Group
from placement.schedule.blocks import ranks_in_loops
from placement.schedule.lookahead import ranks_with_lookahead
from placement.schedule.program import Edge, Recv, Send
from placement.schedule.program_builder import ProgramBuilder
from placement.schedule.relays import Relay
from placement.schedule.schedule import Copy, Home, Quorum, Schedule
from placement.schedule.trees import Tree, agreement, start_tree
from placement.schedule.updates import Updates
from placement.topology import DRIVER, Topology

# A kernel, or a node that the host runs.
Work = Group | Node


def partition(
    placed: Computation,
    groups: list[Group],
    relays: Sequence[Relay],
    topology: Topology,
    lean: bool,
) -> Schedule:
    return _Partitioner(placed, groups, relays, topology, lean).schedule()


def with_local_sources(computation: Computation) -> Computation:
    """Give each device its own feeds and constants, unless they were asked to be somewhere."""
    if len({node.device for node in computation.nodes}) < 2:
        return computation
    local: dict[tuple[Node, int | None], Node] = {}

    def nearby(emit: Rewriter, x: Node, device: int | None) -> Node:
        if x.device == device or not isinstance(x.primitive, Feed | Constant | Iota | SizeConstant):
            return x
        if not x.origin.is_constrained and (x, device) not in local:
            local[x, device] = emit.add(replace(x, device=device))
        return local.get((x, device), x)

    @rule(op(Primitive))
    def read_nearby(emit: Rewriter, node: Node) -> Node | None:
        inputs = tuple(nearby(emit, x, node.device) for x in node.inputs)
        return None if inputs == node.inputs else emit.add(node.reading(inputs))

    return rewrite(computation, read_nearby)


def _device(item: Work) -> int:
    assert item.device is not None, "partitioning needs every node placed"
    return item.device


class _Partitioner:
    def __init__(
        self,
        computation: Computation,
        groups: list[Group],
        relays: Sequence[Relay],
        topology: Topology,
        lean: bool,
    ) -> None:
        self._computation = computation
        self._topology = topology
        self._lean = lean
        self._groups = groups
        maker = {node: group for group in self._groups for node in group.outputs}
        self._written_over = {
            total: first for first, _, total in relays if first in maker[total].overwritable
        }
        # The node whose buffer holds each node's value: itself, unless it is a mere reshape.
        self._storage: dict[Node, Node] = {}
        for node in computation.nodes:
            is_view = isinstance(node.primitive, Reshape) and node not in maker
            self._storage[node] = self._storage[node.inputs[0]] if is_view else node
        self._regions = regions_of(computation.nodes)
        self._repeats = repeats_of(computation.nodes)
        self._edges: list[Edge] = []
        self._feed_edges: dict[Feed, int] = {}
        self._peer_edges: dict[Node, int] = {}
        self._builders: dict[int, ProgramBuilder] = {}
        self._quorum = next(
            (x for x in computation.nodes if isinstance(x.primitive, FirstOf)), None
        )
        first = self._quorum and self._quorum.primitive
        self._first = first if isinstance(first, FirstOf) else FirstOf((), 0)

    def schedule(self) -> Schedule:
        nodes = self._computation.nodes
        hosted = [node for node in nodes if node.primitive.host_only]
        fetches = [node for node in nodes if isinstance(node.primitive, Fetch)]
        writes = [node for node in nodes if isinstance(node.primitive, Write)]
        updates = Updates(self._groups, [*hosted, *fetches], writes, self._storage, lean=self._lean)
        self._early = updates.early
        self._add_peer_edges(
            [*self._groups, *(x for x in hosted if x is not self._quorum), *writes]
        )

        for node in self._peer_edges:
            if not node.inputs and isinstance(node.primitive, Feed | Read | Constant):
                self._materialise(node, _device(node))
                self._send_on(node)
        work: list[Work] = [*updates.before_commit, *hosted]
        self._add(self._ordered(work), work)
        for node in fetches:
            self._fetch(node)
        for node, device in updates.needed_at_commit():
            self._materialise(node, device)
        for write in updates.staged:
            self._builder(_device(write)).stage(write)
        votes = self._vote_on_commit(sorted({_device(write) for write in writes}))
        for builder in self._builders.values():
            builder.commit(updates)

        programs = tuple(self._builders[x].program(lean=self._lean) for x in sorted(self._builders))
        written = frozenset(n.primitive.variable for n in writes if isinstance(n.primitive, Write))
        fetch_types = self._computation.fetch_types
        quorum = None
        if self._quorum:
            quorum = Quorum(
                self._first.workers, self._first.count, self._peer_edges.get(self._quorum)
            )
        return Schedule(
            programs,
            tuple(self._edges),
            fetch_types,
            self._homes(),
            written,
            quorum,
            # A worker that may be dropped can pass nothing on.
            start_tree=None if quorum else start_tree(sorted(self._builders), self._topology),
            commit_tree=votes,
        )

    def _add(self, items: Sequence[int | Nest], work: Sequence[Work]) -> None:
        for item in items:
            if isinstance(item, Nest):
                self._add_loop(item, work)
            elif isinstance(each := work[item], Group):
                builder = self._materialise_inputs(each)
                if each in self._early:
                    builder.launch_early(each, self._early[each])
                else:
                    builder.launch(each)
                for node in each.outputs:
                    self._send_on(node)
            elif not isinstance(each.primitive, OfLoop):
                if each is self._quorum:
                    self._await_quorum(each)
                else:
                    self._materialise_inputs(each).call_host(each)
                self._send_on(each)

    def _add_loop(self, nest: Nest, work: Sequence[Work]) -> None:
        own = [x for at in nest.items if isinstance(at, int) and isinstance(x := work[at], Node)]
        limits, carried, lasts = (
            [x for x in own if isinstance(x.primitive, kind)] for kind in (Limit, Carried, Last)
        )
        loop = limits[0].primitive
        assert isinstance(loop, Limit)
        for item in map(work.__getitem__, nest.all()):
            for held in map(self._storage.__getitem__, item.inputs):
                if loop.number not in loops_in(self._regions.get(held, ())):
                    self._materialise(held, _device(item))
        for limit in limits:
            here = [node for node in carried if node.device == limit.device]
            self._builder(_device(limit)).begin_loop(limit, here)
        self._signal_free_slots(loop, self._repeats.get(limits[0], 1) * loop.trips)
        for node in carried:
            self._send_on(node)
        self._add(nest.items, work)
        for node in lasts:
            self._materialise_inputs(node)
        for limit in limits:
            here = [node for node in lasts if node.device == limit.device]
            self._builder(_device(limit)).end_loop(limit, here)
        for node in lasts:
            self._send_on(node)

    def _signal_free_slots(self, loop: Limit, repeats: int) -> None:
        """No device sends in an iteration until its receivers have finished the one before."""
        senders: dict[int, set[int]] = defaultdict(set)
        for node, edge in self._peer_edges.items():
            if loops_in(self._regions.get(node, ()))[-1:] == (loop.number,):
                for receiver in self._edges[edge].destinations:
                    senders[receiver].add(_device(node))
        signals = [self._add_edge(x, list(senders[x]), repeats=repeats) for x in sorted(senders)]
        for signal in signals:
            self._builder(self._edges[signal].source).signal(Send(signal, None))
        for signal in signals:
            for sender in self._edges[signal].destinations:
                self._builder(sender).signal(Recv(signal, None))

    def _builder(self, device: int) -> ProgramBuilder:
        if device not in self._builders:
            self._builders[device] = ProgramBuilder(
                device,
                self._topology.devices[device],
                self._storage,
                self._written_over,
                self._regions,
                zero_copy=not self._lean,
                may_lag=device in self._first.workers,
            )
        return self._builders[device]

    def _add_edge(self, source: int, destinations: Sequence[int], **details: object) -> int:
        edge = Edge(len(self._edges), source, tuple(sorted(destinations)), None)
        self._edges.append(replace(edge, **details))  # type: ignore[arg-type]
        return edge.index

    def _add_peer_edges(self, readers: Sequence[Work]) -> None:
        """One edge for each value that other devices read, however many ops there read it."""
        destinations: dict[Node, set[int]] = defaultdict(set)
        for reader in readers:
            for node in map(self._storage.__getitem__, reader.inputs):
                if node.device != reader.device:
                    destinations[node].add(_device(reader))
        for node, devices in destinations.items():
            self._peer_edges[node] = self._add_edge(
                _device(node),
                list(devices),
                type=node.type,
                op=node.origin.name,
                repeats=self._repeats.get(node, 1),
            )
        for node, old in self._written_over.items():
            edge = self._edges[self._peer_edges[node]]
            self._edges[edge.index] = replace(edge, reuses=self._peer_edges[old])

    def _ordered(self, work: Sequence[Work]) -> Sequence[int | Nest]:
        """A topological order that otherwise keeps the order of the nodes."""
        position = {node: index for index, node in enumerate(self._computation.nodes)}
        results = [item.outputs if isinstance(item, Group) else (item,) for item in work]
        maker = {node: index for index, nodes in enumerate(results) for node in nodes}
        needs = [
            {maker[y] for x in item.inputs if (y := self._storage[x]) in maker} for item in work
        ]
        ranks = inherited_ranks(needs, [max(map(position.__getitem__, x)) for x in results])
        moved = ranks_with_lookahead(work, ranks, self._peer_edges, self._lean)
        for at, rank in (moved | ranks_in_loops(work, self._storage, self._regions)).items():
            ranks[at] = rank
        if has_blocks(self._computation.nodes):
            return nested_order([x[0] for x in results], self._regions, needs, ranks.__getitem__)
        order = topological_order(needs, ranks.__getitem__)
        assert len(order) == len(work), "fusion made a cycle"
        return order

    def _materialise_inputs(self, work: Work) -> ProgramBuilder:
        for operand in work.inputs:
            self._materialise(self._storage[operand], _device(work))
        return self._builder(_device(work))

    def _materialise(self, node: Node, device: int) -> None:
        """See that the device has the node's value from here on."""
        builder = self._builder(device)
        if builder.has(node):
            return
        if node.device != device:
            if self._quorum and node.device in self._first.workers:
                self._materialise(self._quorum, device)
            builder.receive(self._peer_edges[node], node)
        elif isinstance(node.primitive, Feed):
            builder.receive(self._feed_edge(node, node.primitive), node)
        else:
            builder.keep(node)

    def _await_quorum(self, node: Node) -> None:
        signals = tuple(self._add_edge(worker, [_device(node)]) for worker in self._first.workers)
        for worker, signal in zip(self._first.workers, signals, strict=True):
            self._builder(worker).send(signal, None)
        self._builder(_device(node)).receive_first(signals, self._first.count, node)

    def _feed_edge(self, node: Node, feed: Feed) -> int:
        """Devices that are fed the same array share one edge."""
        if feed not in self._feed_edges:
            self._feed_edges[feed] = self._add_edge(
                DRIVER,
                [],
                type=node.type,
                op=node.origin.name,
                argument=feed.index,
                region=feed.region,
            )
        edge = self._edges[self._feed_edges[feed]]
        destinations = tuple(sorted({*edge.destinations, _device(node)}))
        self._edges[edge.index] = replace(edge, destinations=destinations)
        return edge.index

    def _send_on(self, node: Node) -> None:
        if node in self._peer_edges:
            self._builder(_device(node)).send(self._peer_edges[node], node)

    def _fetch(self, node: Node) -> None:
        fetch, held = node.primitive, self._storage[node.inputs[0]]
        assert isinstance(fetch, Fetch)
        self._materialise(held, _device(held))
        edge = self._add_edge(
            _device(held),
            [DRIVER],
            type=node.type,
            op=node.origin.name,
            argument=fetch.index,
            region=fetch.region,
        )
        self._builder(_device(held)).send(edge, node.inputs[0])

    def _vote_on_commit(self, writers: Sequence[int]) -> Tree | None:
        for device in writers:
            self._builder(device)  # One that only writes at the commit has none yet.
        voters = sorted(self._builders.keys() - set(self._first.workers))
        tree, signals = agreement(writers, voters, self._topology)
        for source, destinations, is_decision in signals:
            edge = self._add_edge(source, destinations)
            self._builders[source].send(edge, None)
            for device in destinations:
                self._builders[device].receive(edge, None, decision=is_decision)
        return tree

    def _homes(self) -> dict[str, Home]:
        types: dict[str, TensorType] = {}
        copies: dict[str, list[Copy]] = defaultdict(list)
        for device, builder in sorted(self._builders.items()):
            for (name, region), type in builder.variables.items():
                types[name] = type
                copies[name].append(Copy(device, region))
        return {name: Home.of(type, copies[name]) for name, type in types.items()}
