"""Which server holds each variable."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from dataflow.core.shapes import TensorType
from dataflow.ir.nodes import Computation
from dataflow.primitives.boundary import Read, Write
from placement.placer.constraints import Colocation
from placement.schedule.schedule import Home
from placement.sharding.layouts import Single, Split
from placement.sharding.propagation import Owner, Stored

# Below this a further message costs more than the bytes that it spreads: at 10 GB/s it is one
# 25 µs message's worth.
SHARDED_FROM_BYTES = 256 << 10


def allot(
    computation: Computation,
    servers: int,
    colocations: Mapping[str, Colocation],
    confined: Mapping[str, int],
    homes: Mapping[str, Home],
) -> dict[Stored, Owner]:
    """Large variables are cut evenly by rows. The others go, largest first, to the least full.

    Colocated ones, such as weights and their moments, go together. A variable that is on a server
    already stays there, so that all of a Session's plans agree.
    """
    stored: dict[Stored, Owner] = {}
    groups: dict[Colocation, dict[str, TensorType]] = defaultdict(dict)
    held = [0] * servers
    for node in computation.nodes:
        if isinstance(node.primitive, Read | Write):
            name, type = node.primitive.variable, node.type
            if node.origin.name in confined:
                stored[name] = Single(confined[node.origin.name])
            elif servers > 1 and type.nbytes >= SHARDED_FROM_BYTES and type.shape[0] > 1:
                stored[name] = Split.by_weights(0, type.shape[0], [1] * servers)
            else:
                groups[colocations[node.origin.name]][name] = type
    resident = {
        name: home.devices[0]
        for name, home in homes.items()
        if not home.regions and home.devices[0] < servers
    }
    for name, server in resident.items():
        held[server] += homes[name].type.nbytes
    sizes = {key: sum(x.nbytes for x in group.values()) for key, group in groups.items()}
    for key in sorted(groups, key=lambda key: -sizes[key]):
        emptiest = held.index(min(held))
        server = next((resident[x.name] for x in key.members if x.name in resident), emptiest)
        for name, type in groups[key].items():
            stored[name] = Single(resident.get(name, server))
            held[server] += 0 if name in resident else type.nbytes
    return stored
