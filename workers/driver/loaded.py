"""A Schedule as the driver holds it: its number on the workers, and its slots."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dataflow.core.shapes import Shape
from placement.schedule.feeds import carried_feeds
from placement.schedule.program import Edge
from placement.schedule.schedule import Schedule
from placement.schedule.trees import Tree
from placement.topology import DRIVER
from workers.driver.sizer import Sizer
from workers.runtime.assignment import Assignment
from workers.runtime.slot_layout import edge_of_sizes
from workers.transport.base import DriverTransport, Payload, Transport
from workers.transport.feed_ring import FeedsAhead


@dataclass(eq=False)
class Loaded:
    number: int
    schedule: Schedule
    slots: dict[int, np.ndarray]
    # Which argument, which part of it, and its slot as a tensor.
    feeds: list[tuple[int, Any, np.ndarray]]
    fetches: list[tuple[int, Any, np.ndarray]]
    fed: dict[int, Payload]  # for each device that has a program
    fetch_shapes: Sequence[Shape]
    on_workers: bool = False
    is_async_loaded: bool = False
    arranged_at: int = -1
    # For an asynchronous step: each worker's pull, compute and push, and the latest fetches.
    async_parts: dict[int, tuple[Loaded, ...]] | None = None
    latest: list[np.ndarray] | None = None
    latest_step: int = 0
    # If the Schedule has symbolic sizes: their values, which all the slots above are cut to.
    sizes: tuple[int, ...] = ()
    sizer: Sizer | None = None
    ahead: FeedsAhead | None = None
    tree: Tree | None = None  # the Schedule's way to start, if the transport allows it
    # The feeds that go to each device by that tree, and the copies that fill all their slots.
    carried_feeds: Mapping[int, Sequence[Edge]] = field(default_factory=dict)
    joined_feeds: list[tuple[int, Any, np.ndarray]] | None = None
    _orders: tuple[object, Mapping[int, Payload]] | None = None  # after the `fed` that gave them

    @classmethod
    def of(cls, schedule: Schedule, number: int, transport: DriverTransport) -> Loaded:
        tree = _tree(schedule, transport)
        carried = carried_feeds(schedule.edges, tree, joins=True) if tree else {}
        sent = {x.index: x for top in tree.below(DRIVER) for x in carried[top]} if tree else {}
        joined = (edge for edge in sent.values() if edge.reuses is not None)
        slots = transport.slots([*schedule.edges, *joined])
        feeds = [edge for edge in schedule.edges if edge.source == DRIVER]
        fed: dict[int, dict[int, np.ndarray]] = {x.device: {} for x in schedule.programs}
        for edge in feeds:
            for device in edge.destinations:
                fed[device][edge.index] = slots[edge.index]
        return cls(
            number,
            schedule,
            slots,
            [_argument(edge, slots) for edge in feeds],
            [_argument(edge, slots) for edge in schedule.edges if DRIVER in edge.destinations],
            dict(fed),
            [type.shape for type in schedule.fetch_types],
            tree=tree,
            carried_feeds=carried,
            joined_feeds=[_argument(edge, slots) for edge in sent.values()],
        )

    @classmethod
    def resizable(
        cls, schedule: Schedule, number: int, symbols: int, transport: DriverTransport
    ) -> Loaded:
        """It has no slots until it is given sizes."""
        fed: dict[int, Payload] = {x.device: {} for x in schedule.programs}
        sizer, tree = Sizer(schedule, symbols), _tree(schedule, transport)
        # Its slots have room to spare, so none can be joined.
        carried = carried_feeds(schedule.edges, tree, joins=False) if tree else {}
        return cls(
            number, schedule, {}, [], [], fed, (), sizer=sizer, tree=tree, carried_feeds=carried
        )

    def resize(self, sizes: tuple[int, ...], transport: Transport) -> None:
        """If the slots have to move, it is no longer `on_workers`."""
        sizer, self.sizes = self.sizer, ()
        assert sizer
        if not sizer.fits(sizes):
            self.on_workers = False
            sizer.grow(sizes, transport)
        self.slots, self.fed, self.feeds, self.fetches, self.fetch_shapes = sizer.views(sizes)
        self.sizes = sizes

    @property
    def parts(self) -> list[Loaded]:
        return [part for parts in (self.async_parts or {}).values() for part in parts]

    @property
    def carried(self) -> set[str]:
        overlap = self.schedule.overlap
        return {name for step in overlap.steps for name in step.carried} if overlap else set()

    def orders(self) -> Mapping[int, Payload]:
        """The devices that the driver itself starts, each with the feeds of all below it."""
        if self.tree is None:
            return self.fed
        if self._orders is None or self._orders[0] is not self.fed:
            sizes = [edge_of_sizes(self.schedule.edges, 0)] if self.sizer else []
            feeds = {
                top: {x.index: self.slots[x.index] for x in (*sizes, *self.carried_feeds[top])}
                for top in self.tree.below(DRIVER)
            }
            self._orders = self.fed, feeds
        return self._orders[1]

    def assignments(self) -> dict[int, tuple[int, Assignment]]:
        """Each device's arguments to `WorkerSession.load`."""
        assignments = Assignment.all_of(self.schedule, self.tree, self.carried_feeds)
        if sizer := self.sizer:
            assignments = [
                replace(x, sizes=self.sizes, capacities=sizer.capacities) for x in assignments
            ]
        if self.ahead:
            assignments = [replace(x, ringed=self.ahead.edges) for x in assignments]
        return {x.program.device: (self.number, x) for x in assignments}

    def empty_results(self) -> list[np.ndarray]:
        pairs = zip(self.fetch_shapes, self.schedule.fetch_types, strict=True)
        return [np.empty(shape, type.dtype.dtype) for shape, type in pairs]

    def fill(self, results: list[np.ndarray]) -> list[np.ndarray]:
        for argument, part, slot in self.fetches:
            results[argument][part] = slot
        return results


def _tree(schedule: Schedule, transport: DriverTransport) -> Tree | None:
    return schedule.start_tree if schedule.start_tree and transport.hears_all else None


def _argument(edge: Edge, slots: dict[int, np.ndarray]) -> tuple[int, Any, np.ndarray]:
    assert edge.argument is not None and edge.type is not None
    tensor = slots[edge.index].view(edge.type.dtype.dtype).reshape(edge.type.shape)
    return edge.argument, edge.region.index if edge.region else ..., tensor
