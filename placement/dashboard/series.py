"""A curve of any length in bounded space."""

from __future__ import annotations

import math

from placement.dashboard.records import Point


class Series:
    """When it is full, neighbours are merged in pairs. Extremes survive, so no spike is lost."""

    def __init__(self, capacity: int) -> None:
        self.points: list[Point] = []
        self._capacity, self._stride = capacity, 1
        self._unwritten: list[Point] = []
        self._step, self._when, self._count = 0, 0.0, 0
        self._total, self._low, self._high = 0.0, math.inf, -math.inf

    def add(self, step: int, when: float, value: float) -> bool:
        """Whether the value completed a point."""
        self._step, self._when = step, when
        self._count += 1
        self._total += value
        self._low, self._high = min(self._low, value), max(self._high, value)
        if self._count < self._stride:
            return False
        self.complete()
        return True

    def complete(self) -> None:
        """Make a point of the values that are still waiting for one."""
        if not self._count:
            return
        point = Point(self._step, round(self._when, 3), None, None, None)
        if math.isfinite(self._total):
            point = Point(*point[:2], self._total / self._count, self._low, self._high)
        self._count, self._total, self._low, self._high = 0, 0.0, math.inf, -math.inf
        self.points.append(point)
        self._unwritten.append(point)
        if len(self.points) == self._capacity:
            self.points = list(map(_merged, self.points[::2], self.points[1::2]))
            self._stride *= 2

    def take_new(self) -> list[Point]:
        new, self._unwritten = self._unwritten, []
        return new


def _merged(a: Point, b: Point) -> Point:
    if a.mean is None or b.mean is None:
        return Point(b.step, b.time, None, None, None)
    extremes = [x for x in (a.low, a.high, b.low, b.high) if x is not None]
    return Point(b.step, b.time, (a.mean + b.mean) / 2, min(extremes), max(extremes))
