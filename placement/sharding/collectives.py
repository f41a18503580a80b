"""Collectives, written as ordinary nodes whose inputs lie on other devices.

Partitioning turns those inputs into sends and receives, so a collective is verified, simulated and
drawn like anything else. Terms are combined in a fixed order, so all replicas get the same bits.
A result that is given for a device may lie on another, from which that device then receives it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import reduce
from itertools import pairwise

from dataflow.ir.builder import Builder
from dataflow.ir.nodes import Node
from dataflow.primitives import elementwise
from dataflow.primitives.base import Primitive
from dataflow.primitives.boundary import Slab
from dataflow.primitives.movement import Concat, Reshape, Slice, spans_along
from dataflow.support import switches
from dataflow.support.symbolic.size import estimate
from placement.sharding.all_reduce import Level, Scheme, Schemes, by_host, host_by_host
from placement.sharding.communication import Spread
from placement.sharding.layouts import Split
from placement.topology import Topology
from placement.work import outweighs_factors

# Emits the one value that two or more terms make.
Combine = Callable[[Builder, Sequence[Node]], Node]
# Each piece of a product reads all of one factor again, which thinner pieces do not repay.
_THINNEST_PRODUCT = 128


def combining(primitive: Primitive) -> Combine:
    return lambda emit, terms: reduce(lambda total, term: emit(primitive, total, term), terms)


class Collectives:
    def __init__(self, emit: Builder, topology: Topology) -> None:
        self.schemes = Schemes(topology)
        self._emit, self._topology = emit, topology

    def beside(self, node: Node) -> Builder:
        return self._emit.on(node.device, node.microbatch)

    def spread(self, value: Node, devices: Collection[int]) -> Spread:
        """One device's value for others. It crosses to a host once, where that is quicker."""
        source = value.device or 0
        given: Spread = {}
        for group in self._hosts(devices, apart_from=source):
            if self.schemes.relays(source, group, estimate(value.type.nbytes)):
                given |= dict.fromkeys(group, self.local(value, group[source % len(group)]))
        return {device: given.get(device, value) for device in devices}

    def all_gather(self, pieces: Sequence[Node], axis: int, devices: Collection[int]) -> Spread:
        """The pieces joined along `axis`."""
        spread = [self.spread(piece, devices) for piece in pieces]
        if len(spread) == 1:
            return spread[0]
        return {d: Concat(axis).lower(self._emit.on(d), *(x[d] for x in spread)) for d in devices}

    def reduce(self, terms: Mapping[int, Node], combine: Combine, device: int) -> Node:
        """The terms combined on one device. Other hosts add up their own first, where it pays."""
        left = dict(terms)
        for group in self._hosts(terms, apart_from=device):
            if self.schemes.relays(device, group, estimate(terms[group[0]].type.nbytes)):
                speaker = group[device % len(group)]
                left[speaker] = self._combined([left.pop(d) for d in group], combine, speaker)
        while width := self.schemes.fan_in(list(left), device):
            groups = Level(width, sliced=False).groups(list(left), self._topology)
            left = {
                group[0]: self._combined([left[d] for d in group], combine, group[0])
                for group in groups
            }
        return self._combined(list(left.values()), combine, device)

    def reduce_scatter(
        self, terms: Mapping[int, Node], combine: Combine, regions: Sequence[tuple[Slab, int]]
    ) -> list[Node]:
        """Each region of the terms, combined on the device that is given with it."""
        slabs, totals = [region for region, _ in regions], []
        parts = {device: self.parts(term, slabs) for device, term in terms.items()}
        for number, (_, owner) in enumerate(regions):
            slices = {device: each[number] for device, each in parts.items()}
            # A micro-batch's work is stored, so the rest of the term need not wait for the sum.
            if own := slices.get(owner):
                slices[owner] = self.beside(own)(elementwise.copy, own)
            totals.append(self.reduce(slices, combine, owner))
        return totals

    def all_reduce(
        self,
        terms: Mapping[int, Node],
        combine: Combine,
        devices: Collection[int],
        scheme: Scheme | None = None,
    ) -> Spread:
        members = host_by_host(terms, self._topology)
        type = terms[members[0]].type
        if not (scheme := scheme or self.schemes.chosen(terms, devices, estimate(type.nbytes))):
            return self.spread(self.reduce(terms, combine, min(devices)), devices)
        if scheme == Scheme():
            totals = self._by_levels((), False, {d: terms[d] for d in members}, combine)
        else:
            flat = {d: self.reshaped(terms[d], (type.size,)) for d in members}
            joined = self._by_levels(scheme.levels, scheme.ring, flat, combine)
            totals = {device: self.reshaped(x, type.shape) for device, x in joined.items()}
        for group in by_host([*members, *set(devices) - terms.keys()], self._topology).values():
            source = totals.get(group[0], totals[members[0]])
            totals |= self.spread(source, [device for device in group if device not in terms])
        return {device: totals[device] for device in devices}

    def reshaped(self, value: Node, shape: tuple[int, ...]) -> Node:
        return Reshape(shape).lower(self.beside(value), value)

    def parts(self, term: Node, regions: Sequence[Slab]) -> list[Node]:
        """A large product is made a piece at a time, so that it is never stored whole."""
        if not (
            outweighs_factors(term)
            and min(x.stop - x.start for x in regions) >= _THINNEST_PRODUCT
            and switches.enabled("product_pieces")
        ):
            return [self._slice(term, x.axis, x.start, x.stop) for x in regions]
        rules = term.primitive.shardings(term.type, *term.operand_types)
        axes = next(rule.operands for rule in rules if rule.result == regions[0].axis)
        parts = []
        for region in regions:
            factors = [
                x if axis is None else self._slice(x, axis, region.start, region.stop)
                for x, axis in zip(term.inputs, axes, strict=True)
            ]
            parts.append(self.beside(term)(term.primitive, *factors))
        return parts

    def local(self, value: Node, device: int) -> Node:
        return value if value.device == device else self._emit.on(device)(elementwise.copy, value)

    def _by_levels(
        self, levels: Sequence[Level], ring: bool, terms: Spread, combine: Combine
    ) -> Spread:
        if not levels and ring:
            return self._by_ring(terms, combine)
        if not levels:
            return {d: self._combined(list(terms.values()), combine, d) for d in terms}
        groups = levels[0].groups(list(terms), self._topology)
        slices = []
        for number, ends in enumerate(_even(terms, levels[0].slices(groups))):
            sums = {
                group[number]: self._combined(
                    [self._slice(terms[d], 0, *ends) for d in group], combine, group[number]
                )
                for group in groups
            }
            slices.append(self._by_levels(levels[1:], ring, sums, combine))
        totals: Spread = {}
        for group in groups:
            parts = [self.local(each[d], d) for d, each in zip(group, slices, strict=False)]
            totals |= {d: Concat(0).lower(self._emit.on(d), *parts) for d in group}
        return totals

    def _by_ring(self, terms: Spread, combine: Combine) -> Spread:
        """Each slice goes round twice: once to gather the terms, and once as their sum."""
        ring = list(terms)
        parts: dict[int, list[Node]] = {device: [] for device in ring}
        for number, ends in enumerate(_even(terms, len(ring))):
            first, *others = ring[number:] + ring[:number]
            total = self._slice(terms[first], 0, *ends)
            for d in others:
                total = self._combined([total, self._slice(terms[d], 0, *ends)], combine, d)
            for device in (others[-1], first, *others[:-2]):
                parts[device].append(total := self.local(total, device))
            parts[others[-2]].append(total)
        return {device: Concat(0).lower(self._emit.on(device), *parts[device]) for device in ring}

    def _hosts(self, devices: Collection[int], apart_from: int) -> list[list[int]]:
        (own,) = by_host([apart_from], self._topology)
        return [g for host, g in by_host(sorted(devices), self._topology).items() if host != own]

    def _combined(self, terms: Sequence[Node], combine: Combine, device: int) -> Node:
        return terms[0] if len(terms) == 1 else combine(self._emit.on(device), terms)

    def _slice(self, value: Node, axis: int, start: int, stop: int) -> Node:
        spans = spans_along(value.type.rank, axis, start, stop)
        return Slice(spans).lower(self.beside(value), value)


def _even(terms: Spread, count: int) -> list[tuple[int, int]]:
    """The ends of up to `count` slices of the terms, none empty."""
    size = next(iter(terms.values())).type.size
    return list(pairwise(Split.by_weights(0, size, [1] * min(count, size)).bounds))
