"""The feeds that go with the order to start, down each branch of its tree.

Consecutive devices' rows lie side by side both in the batch and in the transport's slots. For a
branch they are one *joined* edge over those slots, so that the driver's time goes by the bytes, and
not by the number of devices.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from dataflow.core.shapes import replaced
from dataflow.support.symbolic.size import varies
from placement.schedule.program import SLOT_ALIGNMENT, Edge
from placement.schedule.trees import Tree
from placement.topology import DRIVER


def carried_feeds(edges: Sequence[Edge], tree: Tree, *, joins: bool) -> dict[int, list[Edge]]:
    """By device. A joined edge `reuses` the slot of its first part, and runs on past that."""
    carried: defaultdict[int, list[Edge]] = defaultdict(list)
    parents = tree.parents()
    for edge in (edge for edge in edges if edge.source == DRIVER):
        for device in edge.destinations:
            while device != DRIVER and not (carried[device] and carried[device][-1] is edge):
                carried[device].append(edge)
                device = parents[device]
    joined: dict[tuple[int, int], Edge] = {}

    def as_one(parts: Sequence[Edge]) -> Edge:
        first, last = parts[0], parts[-1]
        if first is last:
            return first
        assert first.type and first.region and last.region
        region = replace(first.region, stop=last.region.stop)
        type = first.type.with_shape(replaced(first.type.shape, 0, region.stop - region.start))
        # The number after the Schedule's last is that of the symbolic sizes.
        index = len(edges) + 1 + len(joined)
        made = Edge(index, DRIVER, (), type, first.op, first.argument, region, first.index)
        return joined.setdefault((first.index, last.index), made)

    for device in parents.keys() & tree.children.keys() if joins else ():
        carried[device] = [*map(as_one, _stretches(carried[device]))]
    return {device: carried[device] for device in parents}


def _stretches(feeds: Sequence[Edge]) -> Iterator[Sequence[Edge]]:
    start = 0
    for at in range(1, len(feeds) + 1):
        if at == len(feeds) or not _abut(feeds[at - 1], feeds[at]):
            yield feeds[start:at]
            start = at


def _abut(one: Edge, other: Edge) -> bool:
    if not (one.region and other.region) or varies(one.nbytes) or varies(other.nbytes):
        return False
    return (
        (other.index, other.argument) == (one.index + 1, one.argument)
        and (one.region.axis, other.region.axis, one.region.stop) == (0, 0, other.region.start)
        and one.nbytes % SLOT_ALIGNMENT == 0
    )
