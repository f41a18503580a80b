"""Groups of like devices, arranged so that each sees the others just as the first does.

A group's number has a digit for each level, the first of them within a host. A *shift* adds to one
digit, modulo its radix. Every group makes each shift at once, so each also gets one such message.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from placement.topology import DRIVER, Link, Rates, Topology

# A level takes a message for each of its members, and each level another pass over the tensor.
_WIDEST_LEVEL = 8
_AT_ONCE = replace(Rates().times(math.inf), drain_seconds=0.0, staging_bytes_per_second=math.inf)
# The names of the variables that stand for a group's number, and for its order in each level.
NUMBER, _ORDER = ":group", ":group/order_{}"


class Level(NamedTuple):
    radix: int
    stride: int  # what its digit is worth in a group's number

    def shifted(self, group: int, by: int) -> int:
        digit = group // self.stride % self.radix
        return group + ((digit + by) % self.radix - digit) * self.stride


@dataclass(frozen=True, eq=False)
class Symmetry:
    topology: Topology
    groups: Sequence[Sequence[int]]  # each one's device in every lane

    @property
    def lanes(self) -> int:
        return len(self.groups[0])

    @cached_property
    def levels(self) -> tuple[Level, ...]:
        hosts = [self.topology.task_of(group[0]) for group in self.groups]
        near = math.gcd(len(list(takewhile(hosts[0].__eq__, hosts))), len(hosts))
        radices = [*_factors(near), *_factors(len(hosts) // near)]
        return tuple(Level(x, math.prod(radices[:at])) for at, x in enumerate(radices))

    @cached_property
    def shifts(self) -> list[tuple[Level, int]]:
        """Each has a stand-in for every lane. They follow the lanes, in this order."""
        return shifts_of(self.levels)

    def destination(self, stand_in: int, group: int) -> int:
        """The device that gets what this group sends to the stand-in."""
        number, lane = divmod(stand_in, self.lanes)
        level, by = self.shifts[number - 1]
        return self.groups[level.shifted(group, by)][lane]

    def places(self, group: int) -> dict[str, np.ndarray]:
        """What a group's programs read to tell it from the others."""
        orders = {
            _ORDER.format(at): (group // stride - np.arange(radix, dtype=np.int32)) % radix
            for at, (radix, stride) in enumerate(self.levels)
        }
        return {NUMBER: np.array(group, np.int64), **orders}

    @cached_property
    def folded(self) -> Topology:
        """The first group's devices, and the stand-ins, which take no time and never fill up."""
        whole, first, count = self.topology, self.groups[0], len(self.groups)
        devices = []
        for column in zip(*self.groups, strict=True):
            like = [whole.devices[device] for device in column]
            slowest = min(like, key=lambda device: device.rates.flops)
            memory = min(device.memory for device in like)
            devices.append(replace(like[0], rates=slowest.rates, memory=memory))
        parties = {DRIVER: DRIVER} | dict(enumerate(first))
        links = {
            (a, b): self._shared(source, destination)
            for a, source in parties.items()
            for b, destination in parties.items()
        }
        for stand_in in range(self.lanes, self.lanes * (1 + len(self.shifts))):
            lane, device = stand_in % self.lanes, self.destination(stand_in, 0)
            link = links[lane, stand_in] = self._shared(first[lane], device)
            links[stand_in, lane] = Link(0.0, math.inf, link.handling_seconds)
            devices.append(
                replace(
                    whole.devices[device],
                    rates=_AT_ONCE,
                    memory=1 << 62,
                    largest_allocation=1 << 62,
                    float64=True,
                    uses_host_memory=False,
                    processors=frozenset(),
                )
            )
        driver = replace(
            whole.driver,
            array_seconds=whole.driver.array_seconds * count,
            bytes_per_second=whole.driver.bytes_per_second / count,
        )
        lane_of = {device: lane for lane, device in enumerate(first)}
        timings = {(lane_of[x], y): took for (x, y), took in whole.timings.items() if x in lane_of}
        changes = replace(whole, devices=tuple(devices), links=links, driver=driver)
        starts = {shift: self.lanes * number for number, shift in enumerate(self.shifts, 1)}
        opposites = {
            start + lane: starts[level, level.radix - by] + lane
            for (level, by), start in starts.items()
            for lane in range(self.lanes)
        }
        return replace(changes, timings=timings, stands_for=whole, opposites=opposites)

    @cached_property
    def _crowds(self) -> dict[int, float]:
        """For each host of the first group, how many groups' messages leave by its network card."""
        task_of = self.topology.task_of
        everyone = Counter(task_of(device) for group in self.groups for device in group)
        first = Counter(map(task_of, self.groups[0]))
        return {task: everyone[task] / count for task, count in first.items()}

    def _shared(self, source: int, destination: int) -> Link:
        link = self.topology.link(source, destination)
        if link.medium is None:
            return link
        crowd = (
            len(self.groups) if source == DRIVER else self._crowds[self.topology.task_of(source)]
        )
        return replace(link, bytes_per_second=link.bytes_per_second / crowd)


def shifts_of(levels: Sequence[Level]) -> list[tuple[Level, int]]:
    return [(level, by) for level in levels for by in range(1, level.radix)]


def _factors(count: int) -> Iterator[int]:
    while count > 1:
        divisors = [x for x in range(2, count + 1) if count % x == 0]
        radix = max((x for x in divisors if x <= _WIDEST_LEVEL), default=divisors[0])
        yield radix
        count //= radix
