"""Combines partial results across devices, the small ones several to a message."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from dataflow.ir.builder import Builder
from dataflow.ir.nodes import Node
from dataflow.primitives.base import Primitive
from dataflow.primitives.movement import Concat, Reshape, Slice
from dataflow.support import switches
from dataflow.support.symbolic.size import estimate
from placement.sharding.all_reduce import Schemes
from placement.sharding.communication import Reduction, Spread, joined
from placement.sharding.layouts import Split
from placement.topology import Topology
from placement.work import WRITE_WEIGHT

# A bucket is sent once its bytes take this many times as long as its messages' fixed costs. A
# larger one would save little more, and would start later in the backward pass.
_FULL = 8


@dataclass(frozen=True)
class Route:
    """Partials with equal routes, none of which needs another, may share a bucket."""

    depth: int  # how many reductions lie before it
    dtype: object
    combine: Primitive
    sources: tuple[int, ...]
    # The devices that need all of the result, or the pieces that it is wanted in.
    target: tuple[int, ...] | Split
    compressed: bool
    stretch: Hashable = None  # where it lies among the loops and branches
    # Which of two equal layers it is in. Each has buckets of its own, so that they repeat.
    layer: int | None = None
    lane: int | None = None  # its place along the mesh's other axis


class Buckets:
    """`routes` has each partial result, in the order in which they are made.

    Unless it `shares` messages, each goes alone, and its scheme is left to the expansion.
    """

    def __init__(
        self, emit: Builder, topology: Topology, routes: Mapping[Node, Route], *, shares: bool
    ) -> None:
        self._emit, self._schemes, self._topology = emit, Schemes(topology), topology
        self._routes, self._shares = routes, shares
        self._terms: dict[Node, Spread] = {}
        alike: dict[Route, list[Node]] = {}
        for node, route in routes.items():
            alike.setdefault(route, []).append(node)
        self._closed_by = {
            bucket[-1]: bucket
            for route, nodes in alike.items()
            for bucket in self._filled(route, nodes)
        }

    def add(self, node: Node, terms: Spread) -> dict[Node, Spread]:
        """Takes one term from each device. Gives the results, if any, that this one completes.

        A result is by device, or by piece if its target is a split.
        """
        self._terms[node] = terms
        if node not in self._closed_by:
            return {}
        bucket, route = self._closed_by[node], self._routes[node]
        if len(bucket) == 1:
            return {node: self._reduced(self._terms.pop(node), route)}
        each = [self._terms.pop(member) for member in bucket]
        packed = {device: self._packed([x[device] for x in each]) for device in route.sources}
        totals = self._reduced(packed, route)
        results = {}
        for member, stop in zip(bucket, accumulate(x.type.size for x in bucket), strict=True):
            self._emit.origin = member.origin
            cut, shape = Slice(((stop - member.type.size, stop, 1),)), Reshape(member.type.shape)
            results[member] = {
                d: shape.lower(self._emit.on(d), cut.lower(self._emit.on(d), total))
                for d, total in totals.items()
            }
        return results

    def _filled(self, route: Route, nodes: Sequence[Node]) -> Iterable[list[Node]]:
        if (
            isinstance(route.target, Split)
            or len(route.sources) < 2
            or not self._shares
            or not switches.enabled("buckets")
        ):
            return [[node] for node in nodes]
        rate = min(self._topology.devices[d].rates.bytes_per_second for d in route.sources)
        buckets: list[list[Node]] = []
        bucket: list[Node] = []
        held = 0
        for node in nodes:
            nbytes = estimate(node.type.nbytes)
            _, cost = self._schemes.best(route.sources, held + nbytes)
            full = _FULL * (cost.waiting + cost.handling) / cost.per_byte
            if nbytes > full or (1 + WRITE_WEIGHT) * nbytes / rate > cost.handling:
                buckets.append([node])
                continue
            bucket.append(node)
            if (held := held + nbytes) > full:
                buckets.append(bucket)
                bucket, held = [], 0
        return [*buckets, bucket] if bucket else buckets

    def _packed(self, terms: Sequence[Node]) -> Node:
        emit, last = self._emit, max(terms, key=lambda term: term.microbatch or 0)
        flat = [Reshape((x.type.size,)).lower(emit.on(x.device, x.microbatch), x) for x in terms]
        return Concat(0).lower(emit.on(last.device, last.microbatch), *flat)

    def _reduced(self, terms: Spread, route: Route) -> Spread:
        emit, target, operands = self._emit, route.target, [*terms.values()]
        reduction = Reduction(route.combine, compressed=route.compressed)
        if isinstance(target, Split):
            return {
                piece: emit.on(at.device)(replace(reduction, region=target.slab(piece)), *operands)
                for piece, at in target.places.items()
            }
        if len(terms) == 1:
            return joined(emit, operands, 0, target)
        if self._shares:
            nbytes = estimate(operands[0].type.nbytes) // (2 if route.compressed else 1)
            reduction = replace(reduction, scheme=self._schemes.chosen(terms, target, nbytes))
        return {device: emit.on(device)(reduction, *operands) for device in target}
