"""Emits a step's two sides, and what the workers hand to the servers.

The servers' side is a computation of its own, in which each node taken from the workers is a
source. It follows the variables' layouts, so each gradient is sent only to where it is applied.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

from dataflow.ir.nodes import Computation, Node
from dataflow.ir.patterns import op, rule
from dataflow.ir.regions import loops_in, regions_of
from dataflow.ir.rewriter import Rewriter, rewrite
from dataflow.primitives import elementwise
from dataflow.primitives.base import Primitive
from dataflow.primitives.boundary import Fetch, Read, Write
from dataflow.primitives.indexing import ScatterAdd
from dataflow.primitives.movement import Concat
from dataflow.primitives.reduction import identity_of
from placement.sharding.layouts import Partial, Single, Split
from placement.sharding.propagation import NodeSharding, Owner, Propagation
from placement.strategies.servers.arrivals import Arrivals
from placement.strategies.servers.roles import Roles, ancestors, is_source
from placement.strategies.servers.side import Call, Side, Store, finish

# The server that does what any one may.
CHIEF = 0


class NeedsEveryRow(Exception):
    """A step without some worker's rows would make no sense of `node`."""

    def __init__(self, node: Node) -> None:
        self.node = node
        # Whether a variable's new value depends on it.
        self.is_written = False


@dataclass(frozen=True)
class Setting:
    """What all the rewrites of one run share."""

    computation: Computation
    roles: Roles
    servers: Collection[int]
    stored: Mapping[str, Owner]
    confined: Mapping[str, int]


@dataclass(frozen=True)
class Step:
    """Its nodes are placed, and each list follows those before it."""

    reads: list[Node]
    computing: list[Node]  # the workers' side, with what the servers do to supply it
    applying: list[Node]

    @property
    def nodes(self) -> list[Node]:
        return [*self.reads, *self.computing, *self.applying]


def shared(setting: Setting, feeds: Mapping[int, Split], arrivals: Arrivals | None = None) -> Step:
    """A step whose batch the workers share. With `arrivals`, it may raise NeedsEveryRow."""
    nodes, roles = setting.computation.nodes, setting.roles
    shardings = Propagation(setting.computation, feeds, setting.confined)
    _host_ops_to(CHIEF, shardings, setting)
    cut = {node for node in nodes if isinstance(shardings.of[node].result, Split | Partial)}
    cut -= roles.updates() | (roles.data - roles.gradients if arrivals else set())
    # What a host computes, or one chosen device, is never computed again for the servers.
    once = {x for x in ancestors(nodes, cut) if isinstance(shardings.of[x].result, Single)}
    workers = _Workers(shardings, setting, detached=arrivals is not None)
    # Only one side can hold what a loop carries.
    looped = {node for node, region in regions_of(nodes).items() if loops_in(region)}
    looped |= {node for node in nodes if node.primitive.closes_cycle}
    taken = {node for node in cut | once | looped if not is_source(node)}
    return _step(setting, workers, taken, CHIEF, arrivals)


def alone(setting: Setting, worker: int) -> Step:
    """A step whose whole batch one worker takes. It hears from the servers only at the start."""
    shardings, stale = Propagation(setting.computation, {}, setting.confined), setting.roles.stale()
    _host_ops_to(worker, shardings, setting)
    return _step(setting, _Workers(shardings, setting, detached=True), stale, worker, None)


def _host_ops_to(device: int, shardings: Propagation, setting: Setting) -> None:
    for node, sharding in shardings.of.items():
        if isinstance(sharding.result, Single) and node.origin.name not in setting.confined:
            shardings.of[node] = NodeSharding.unsplit(node, Single(device))


def _step(
    setting: Setting, workers: _Workers, taken: set[Node], reader: int, arrivals: Arrivals | None
) -> Step:
    nodes = setting.computation.nodes
    own = [x for x in nodes if x.primitive.effect and workers.does(x, taken, arrivals is not None)]
    servers = _Servers(setting, workers, taken, set(own), reader, arrivals)
    effects = [node for node in servers.shardings.nodes if node.primitive.effect]
    try:
        for node in effects:
            if isinstance(node.primitive, Write):
                finish(servers.deliver(node, CHIEF))
    except NeedsEveryRow as need:
        need.is_written = True
        raise
    for node in effects:
        if isinstance(node.primitive, Fetch):
            finish(servers.deliver(node, CHIEF))
        elif not isinstance(node.primitive, Write):
            finish(servers.whole(node, CHIEF))
    for node in own:
        finish(workers.effect(node, reader))
    workers.close_cycles()
    return Step(workers.store.emit.nodes, _as_built(workers.emit.nodes, nodes), servers.emit.nodes)


def _as_built(emitted: Sequence[Node], built: Sequence[Node]) -> list[Node]:
    """The nodes in the order of their ops, so that the backward pass frees each layer in turn.

    They were emitted on demand, which leaves most weights' gradients until the end.
    """
    place = {node.origin.name: index for index, node in reversed(list(enumerate(built)))}
    rank: dict[Node, int] = {}
    for node in emitted:
        rank[node] = max([place.get(node.origin.name, 0), *(rank.get(x, 0) for x in node.inputs)])
    return sorted(emitted, key=rank.__getitem__)


class _Workers(Side):
    """When they are `detached`, no one may wait for a worker until it has finished."""

    def __init__(self, shardings: Propagation, setting: Setting, *, detached: bool) -> None:
        super().__init__(shardings, Store(setting.stored))
        self._setting, self._detached = setting, detached

    def does(self, effect: Node, taken: set[Node], may_be_dropped: bool) -> bool:
        if isinstance(effect.primitive, Fetch):
            (value,) = effect.inputs
            is_sum = isinstance(self._layout(value), Partial)
            return value in taken and not is_sum and not may_be_dropped
        return effect in taken and not isinstance(effect.primitive, Write)

    def effect(self, node: Node, device: int) -> Call[None]:
        layout = self._layout(node)
        if isinstance(node.primitive, Fetch):
            yield self.deliver(node, device)
        elif isinstance(layout, Partial):
            yield self.terms(node)
        elif isinstance(layout, Split):
            yield self.pieces(node, layout)
        elif self._detached and node in self._setting.roles.data:
            # So a bad index fails the run that was fed it.
            yield self._computed(node, CHIEF)
        else:
            yield self.whole(node, device)

    def close_cycles(self) -> None:
        """Give each value that a loop carries its next one, which no reader asks for."""
        lasts = {x.inputs[0]: x for x in self.shardings.nodes if x.primitive.closes_cycle}
        closed: set[Hashable] = set()
        while lasts and (fresh := [x for x in self.made if x not in closed and x[1][0] in lasts]):
            closed.update(fresh)
            for _, (carried, *place) in fresh:
                last, layout = lasts[carried], self._layout(carried)
                if isinstance(layout, Partial):
                    finish(self.terms(last))
                elif isinstance(layout, Split):
                    finish(self.pieces(last, layout))
                elif len(place) == 1:
                    finish(self.whole(last, *place))

    def _whole(self, node: Node, device: int) -> Call[Node]:
        layout, is_server = self._layout(node), device in self._setting.servers
        if not node.inputs or not isinstance(layout, Split | Partial):
            return (yield super()._whole(node, device))
        is_data = node in self._setting.roles.data
        if self._detached and not is_data:
            raise NeedsEveryRow(node)
        if not is_server and (self._detached or isinstance(layout, Partial)):
            return (yield self.whole(node, CHIEF))
        if is_data and (self._detached or isinstance(layout, Split)):
            return (yield self._computed(node, device))
        return (yield super()._whole(node, device))

    def _indices(
        self, node: Node, part: tuple[Split, int] | None, reader: int, holder: int
    ) -> Call[Node | None]:
        if node in self._setting.roles.data:
            return (yield super()._indices(node, part, reader, holder))
        if self._detached:
            return None
        return (yield self.piece(node, *part) if part else self.whole(node, reader))

    def _is_stored(self, node: Node) -> bool:
        return isinstance(node.primitive, Read)


@dataclass(frozen=True, eq=False)
class _Taken(Primitive):
    """The workers' value of a node."""

    node: Node


class _Servers(Side):
    def __init__(
        self,
        setting: Setting,
        workers: _Workers,
        taken: set[Node],
        left_out: set[Node],
        reader: int,
        arrivals: Arrivals | None,
    ) -> None:
        self._workers, self._reader, self._arrivals = workers, reader, arrivals
        self._gradients = setting.roles.gradients

        @rule(op(Primitive))
        def take(emit: Rewriter, node: Node) -> Node | None:
            if emit.original not in taken or isinstance(node.primitive, Fetch):
                return None
            # A source has no layout, so a copy of it takes that of the variable it is for.
            source = emit.add(replace(node, primitive=_Taken(emit.original), inputs=()))
            return emit.add(replace(node, primitive=elementwise.copy, inputs=(source,)))

        whole = setting.computation
        kept = (x for x in whole.nodes if x not in left_out or not isinstance(x.primitive, Fetch))
        shardings = Propagation(rewrite(whole.with_nodes(kept), take), {}, setting.confined)
        shardings.follow_variables(dict(setting.stored.items()), {})
        super().__init__(shardings, workers.store)

    def _whole(self, node: Node, device: int) -> Call[Node]:
        if isinstance(node.primitive, _Taken):
            return (yield self._received(node.primitive.node, device, None))
        return (yield super()._whole(node, device))

    def _piece(self, node: Node, split: Split, index: int) -> Call[Node]:
        taken = node.primitive
        if isinstance(taken, _Taken) and not isinstance(self._workers._layout(taken.node), Split):
            return (yield self._received(taken.node, split.devices[index], (split, index)))
        return (yield super()._piece(node, split, index))

    def _received(self, node: Node, device: int, part: tuple[Split, int] | None) -> Call[Node]:
        workers, arrivals = self._workers, self._arrivals
        layout = workers._layout(node)
        if isinstance(layout, Split):
            pieces = yield workers.pieces(node, layout)
            emit = self.at(node, device)
            if arrivals is None:
                return Concat(layout.axis).lower(emit, *pieces)
            if not self._is_sparse_gradient(node):
                raise NeedsEveryRow(node)
            pieces = [arrivals.or_else(emit, piece, 0) for piece in pieces]
            return arrivals.rescaled(emit, Concat(layout.axis).lower(emit, *pieces))
        if not isinstance(layout, Partial):
            whole = yield workers.whole(node, self._reader)
            return self.sliced(node, whole, *part) if part else whole
        terms = yield workers.terms(node)
        terms = [self.sliced(node, term, *part) for term in terms] if part else terms
        if arrivals is None:
            return self.combined(node, terms, layout.combine, device)
        if layout.combine is elementwise.multiply:
            raise NeedsEveryRow(node)
        assert isinstance(layout.combine, elementwise.Function)
        emit, nothing = self.at(node, device), identity_of(layout.combine, node.type.dtype)
        terms = [arrivals.or_else(emit, term, nothing) for term in terms]
        total = self.combined(node, terms, layout.combine, device)
        return arrivals.rescaled(emit, total) if layout.combine is elementwise.add else total

    def _is_sparse_gradient(self, node: Node) -> bool:
        """Whether it is rows that are only added up, so that the missing ones may be zeros."""
        shardings = self._workers.shardings
        return node in self._gradients and all(
            reader.primitive.moves_only or isinstance(reader.primitive, ScatterAdd)
            for reader in shardings.consumers[node]
            if reader in self._gradients and shardings.of[reader].cut is None
        )
