"""The algorithms for an all-reduce, and which the links make cheapest.

A scheme is some levels and then a last exchange:

    level:  each group sums its terms, on its first device or one slice on each
              ... what is left of the scheme joins the groups' sums ...
            each group passes the total round
    last:   direct (everyone sends everyone its term), or a ring

So a tree is levels that do not slice, scatter-and-gather is one level that does, and reducing by
host is a first level whose groups are hosts. A scheme's time is a fixed part and a part per byte.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from typing import NamedTuple

from dataflow.support import switches
from placement.sharding.layouts import Split
from placement.topology import Topology
from placement.work import WRITE_WEIGHT

# Messages grow as the square of a group's size, and so does the time to plan them.
_WIDTHS = (16, 8, 4, 2)
_COPY = 1 + WRITE_WEIGHT
# A direct exchange has every term in memory at once. It may take this share of a device's.
_DIRECT_MEMORY = 1 / 32


@dataclass(frozen=True)
class Level:
    width: int | None  # the most devices in a group, or None for a group on each host
    sliced: bool

    def groups(self, devices: Sequence[int], topology: Topology) -> list[list[int]]:
        if self.width is None:
            return list(by_host(devices, topology).values())
        count = -(-len(devices) // self.width)
        bounds = Split.by_weights(0, len(devices), [1] * count).bounds
        return [list(devices[start:stop]) for start, stop in pairwise(bounds)]

    def slices(self, groups: Sequence[Sequence[int]]) -> int:
        return min(map(len, groups)) if self.sliced else 1


@dataclass(frozen=True)
class Scheme:
    levels: tuple[Level, ...] = ()
    ring: bool = False

    def hops(self, count: int) -> int:
        """How many messages follow one another, among that many devices, or a few fewer."""
        return 2 * (count - 1) if self.ring else max(2 * len(self.levels), 1)

    def __str__(self) -> str:
        across = [level for level in self.levels if level.width]
        name = "a ring" if self.ring else "a direct exchange"
        if across:
            name = "scatter and gather" if across[0].sliced else "a tree"
        return name if len(across) == len(self.levels) else f"host, then {name} between hosts"


class Cost(NamedTuple):
    """Seconds in flight, which other work can fill, and seconds of a device's own time."""

    waiting: float
    waiting_per_byte: float
    handling: float
    handling_per_byte: float

    @property
    def per_byte(self) -> float:
        return self.waiting_per_byte + self.handling_per_byte

    def seconds(self, nbytes: float) -> float:
        return self.waiting + self.handling + nbytes * self.per_byte


class _Round(NamedTuple):
    """Messages that are sent together, each with a source, a destination and a share of bytes."""

    messages: list[tuple[int, int, float]]
    sliced: bool
    reduces: bool


class Schemes:
    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._costs: dict[tuple[int, ...], dict[Scheme, Cost]] = {}

    def chosen(
        self, sources: Collection[int], devices: Collection[int], nbytes: int
    ) -> Scheme | None:
        """For `devices` to get the sum of the sources' terms. None if one had better make it."""
        if len(sources) == 1 or 2 * sum(device in sources for device in devices) <= len(sources):
            return None
        return self.best(host_by_host(sources, self._topology), nbytes)[0]

    def best(self, devices: Sequence[int], nbytes: int) -> tuple[Scheme, Cost]:
        costs = self.costs(devices)
        room = _DIRECT_MEMORY * min(self._topology.devices[d].memory for d in devices)
        crowds = len(devices) > 2 and nbytes * len(devices) > room

        def rank(scheme: Scheme) -> tuple[bool, float]:
            whole = not (scheme.ring or any(level.sliced for level in scheme.levels))
            return crowds and whole, costs[scheme].seconds(nbytes)

        scheme = min(costs, key=rank)
        return scheme, costs[scheme]

    def costs(self, devices: Sequence[int]) -> dict[Scheme, Cost]:
        if (key := tuple(devices)) not in self._costs:
            self._costs[key] = {x: self._cost(x, key) for x in self._candidates(key)}
        return self._costs[key]

    def relays(self, far: int, group: Sequence[int], nbytes: int) -> bool:
        """Whether one device of a host should speak for the others to a device elsewhere."""
        if len(group) < 2 or not switches.enabled("reduce_by_host"):
            return False
        near, across = self._topology.link(*group[:2]), self._topology.link(group[0], far)
        saved = (len(group) - 1) * (across.handling_seconds + nbytes / across.bytes_per_second)
        hop = near.latency + len(group) * near.handling_seconds
        return saved > hop + (len(group) - 1) * nbytes / near.bytes_per_second

    def fan_in(self, sources: Sequence[int], device: int) -> int:
        """How many terms to sum on their way to one device, or 0 if it should take them all."""
        if len(sources) <= _WIDTHS[0] or not switches.enabled("reduce_tree"):
            return 0
        link = self._topology.link(sources[-1], device)
        hop = link.latency + self._topology.devices[device].rates.drain_seconds
        width = min(_WIDTHS, key=lambda x: (hop + x * link.handling_seconds) / math.log(x))
        saved = (len(sources) * (1 - 1 / width) - width) * link.handling_seconds
        return width if saved > hop else 0

    def _candidates(self, devices: Sequence[int]) -> Iterator[Scheme]:
        slicings = [True] * switches.enabled("reduce_scatter")
        hosts = len(by_host(devices, self._topology))
        starts: list[tuple[tuple[Level, ...], int]] = [((), len(devices))]
        if 1 < hosts < len(devices) and switches.enabled("reduce_by_host"):
            starts += [((Level(None, sliced),), hosts) for sliced in (False, *slicings)]
        slicings += [False] * switches.enabled("reduce_tree")
        for first, count in starts:
            if count <= _WIDTHS[0] or not slicings:
                yield Scheme(first)
            for width, sliced in product(_WIDTHS, slicings):
                levels, left = first, count
                while left > 1:
                    levels, left = (*levels, Level(width, sliced)), -(-left // width)
                    if left <= 2:
                        yield Scheme(levels)
            if 2 < count <= _WIDTHS[0] and switches.enabled("reduce_ring"):
                yield Scheme(first, ring=True)

    def _cost(self, scheme: Scheme, devices: Sequence[int]) -> Cost:
        rounds = self._rounds(scheme.levels, scheme.ring, [(devices, 1.0)])
        return Cost(*map(sum, zip(*map(self._round_cost, rounds), strict=True)))

    def _rounds(
        self, levels: Sequence[Level], ring: bool, jobs: Sequence[tuple[Sequence[int], float]]
    ) -> list[_Round]:
        """Each job reduces a share of the bytes among some devices. All run at once."""
        if not levels and not ring:
            pairs = [(*pair, share) for each, share in jobs for pair in product(each, each)]
            return [_Round(pairs, sliced=False, reduces=True)]
        if not levels:
            hops = [
                (*pair, share / len(each))
                for each, share in jobs
                for pair in pairwise([*each, each[0]])
            ]
            return [_Round(hops, True, x) for x in (True, False)] * (len(jobs[0][0]) - 1)
        level, up, inner = levels[0], [], []
        for devices, share in jobs:
            groups = level.groups(devices, self._topology)
            count = level.slices(groups)
            up += [(d, to, share / count) for g in groups for d, to in product(g, g[:count])]
            inner += [([group[n] for group in groups], share / count) for n in range(count)]
        down = [(to, source, share) for source, to, share in up]
        return [
            _Round(up, level.sliced, reduces=True),
            *self._rounds(levels[1:], ring, inner),
            _Round(down, level.sliced, reduces=False),
        ]

    def _round_cost(self, round: _Round) -> Cost:
        topology, latency = self._topology, 0.0
        handling: dict[int, float] = defaultdict(float)
        copying: dict[int, float] = defaultdict(float)
        carrying: dict[Hashable, float] = defaultdict(float)
        # A slice is copied out before it is summed, and copied in when it is gathered.
        at_source = _COPY * (round.sliced and round.reduces)
        at_destination = 1 if round.reduces else _COPY * round.sliced
        for source, destination, share in round.messages:
            if source == destination:
                continue
            link = topology.link(source, destination)
            latency = max(latency, link.latency)
            carrying[link.medium or destination] += share / link.bytes_per_second
            for end, passes in ((source, at_source), (destination, at_destination)):
                device = topology.devices[end]
                handling[end] += link.handling_seconds + (passes > 1) * device.rates.launch_seconds
                copying[end] += share * passes / device.rates.bytes_per_second
                if not device.uses_host_memory:
                    handling[end] += device.rates.drain_seconds
                    copying[end] += share / device.rates.staging_bytes_per_second
        return Cost(latency, *(max(x.values(), default=0) for x in (carrying, handling, copying)))


def host_by_host(devices: Collection[int], topology: Topology) -> list[int]:
    return [d for group in by_host(sorted(devices), topology).values() for d in group]


def by_host(devices: Sequence[int], topology: Topology) -> dict[int, list[int]]:
    groups: dict[int, list[int]] = {}
    for device in devices:
        groups.setdefault(topology.devices[device].name.task or 0, []).append(device)
    return groups
