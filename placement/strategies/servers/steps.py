"""A step as a sharding, with the variables on the servers and the batch on the workers.

The optimiser follows the variables, so each gradient is sent only to where it is applied.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from dataflow.ir.nodes import Computation, Node
from dataflow.ir.regions import has_blocks
from dataflow.primitives.boundary import Write
from dataflow.support.symbolic.size import estimate
from placement.sharding.communication import Join
from placement.sharding.layouts import WHOLE, Partial, Single, Split, Whole
from placement.sharding.propagation import Owner, Propagation, Stored
from placement.sharding.shard import Replicas, shard, shard_with_sources
from placement.strategies.servers.roles import Roles, ancestors
from placement.topology import Topology

# The server that does what any one may.
CHIEF = 0


@dataclass(frozen=True)
class Steps:
    """The ways to carry out one run. Where workers are *detached*, no server may wait for one."""

    computation: Computation
    topology: Topology
    roles: Roles
    stored: Mapping[Stored, Owner]
    confined: Mapping[str, int]

    def shared(self, feeds: Mapping[int, Split], *, detached: bool = False) -> Computation:
        """The workers share the batch."""
        apart: dict[Node, Single | Whole] = dict.fromkeys(self.roles.updates(), WHOLE)
        if detached:
            # The chief makes what needs every row of the feeds, and checks every row's indices.
            for node, sharding in self._propagated(feeds, apart).of.items():
                is_total = isinstance(sharding.result, Partial) or node.primitive.effect
                if is_total and node in self.roles.data and not isinstance(node.primitive, Write):
                    apart[node] = Single(CHIEF)
        return shard(self.computation, *self._laid_out(feeds, apart, detached=detached))

    def alone(self, worker: int) -> tuple[Computation, set[Node]]:
        """One worker takes the whole batch. With the step come the nodes that precede its push."""
        stale = self.roles.stale()
        # A server makes for itself whatever an op that is pinned to it needs.
        pinned = (node for node in stale if node.origin.name in self.confined)
        served = self.roles.data | ancestors(self.computation.nodes, pinned)
        apart = dict.fromkeys(stale - served, Single(worker))
        placed, sources = shard_with_sources(
            self.computation, *self._laid_out({}, apart, detached=True)
        )
        older: set[Node] = set()
        for node in placed.nodes:
            if node.device != worker and isinstance(node.primitive, Join):
                continue
            # What follows from those alone, such as a gradient's norm, need not hold up a server.
            follows = node.device == worker and node.inputs and older.issuperset(node.inputs)
            if sources[node] in stale or (follows and not node.primitive.effect):
                older.add(node)
        return placed, older

    def _propagated(
        self, feeds: Mapping[int, Split], apart: Mapping[Node, Single | Whole]
    ) -> Propagation:
        return Propagation(self.computation, feeds, self.confined, apart=apart, first=CHIEF)

    def _laid_out(
        self, feeds: Mapping[int, Split], apart: Mapping[Node, Single | Whole], *, detached: bool
    ) -> tuple[Replicas, Propagation]:
        shardings, data = self._propagated(feeds, apart), self.roles.data
        # What a loop carries has only one layout.
        shardings.redone = () if has_blocks(shardings.nodes) else data
        readers = max((len(split.places) for split in feeds.values()), default=1)
        for node in shardings.nodes:
            home = shardings.table_of(node, self.stored)
            # The optimiser's lookups in a split table follow it in any case.
            follows = shardings.is_free(node) and isinstance(home, Split)
            if not home or follows or node.origin.name in self.confined:
                continue
            table, indices = node.inputs
            sent = estimate(node.type.nbytes) * (len(home.places) if isinstance(home, Split) else 1)
            # Workers that share the rows would each need all of the table.
            spared = table.type.nbytes * (readers if shardings.of[node].cut else 1)
            if sent < spared and (indices in data or not detached):
                shardings.look_up_at(node, home)
        return Replicas(self.topology, feeds, self.confined, self.stored), shardings
