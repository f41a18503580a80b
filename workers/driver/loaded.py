"""A Schedule as the driver holds it: its number on the workers, and its slots."""

from __future__ import annotations

import operator
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dataflow.core.shapes import Shape
from dataflow.primitives.boundary import Slab
from dataflow.support.symbolic.formulas import compiled
from placement.schedule.program import Edge
from placement.schedule.schedule import Schedule
from placement.topology import DRIVER
from workers.runtime.assignment import Assignment
from workers.runtime.slot_layout import SlotLayout, with_room_to_grow
from workers.transport.base import Payload, Transport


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

    @classmethod
    def of(cls, schedule: Schedule, number: int, transport: Transport) -> Loaded:
        slots = transport.slots(schedule.edges)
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
        )

    @classmethod
    def resizable(cls, schedule: Schedule, number: int, symbols: int) -> Loaded:
        """It has no slots until it is given sizes."""
        fed: dict[int, Payload] = {x.device: {} for x in schedule.programs}
        return cls(number, schedule, {}, [], [], fed, (), sizer=Sizer(schedule, symbols))

    def resize(self, sizes: tuple[int, ...], transport: Transport) -> None:
        """If the slots have to move, it is no longer `on_workers`."""
        sizer, self.sizes = self.sizer, ()
        assert sizer
        if not sizer.fits(sizes):
            self.on_workers = False
            sizer.grow(sizes, transport)
        self.slots, self.fed, self.feeds, self.fetches, self.fetch_shapes = sizer.cut(sizes)
        self.sizes = sizes

    @property
    def parts(self) -> list[Loaded]:
        return [part for parts in (self.async_parts or {}).values() for part in parts]

    @property
    def carried(self) -> set[str]:
        overlap = self.schedule.overlap
        return {name for step in overlap.steps for name in step.carried} if overlap else set()

    def assignments(self) -> dict[int, tuple[int, Assignment]]:
        """Each device's arguments to `WorkerSession.load`."""
        assignments = Assignment.all_of(self.schedule)
        if sizer := self.sizer:
            assignments = [
                replace(x, sizes=self.sizes, capacities=sizer.capacities) for x in assignments
            ]
        return {x.program.device: (self.number, x) for x in assignments}

    def empty_results(self) -> list[np.ndarray]:
        pairs = zip(self.fetch_shapes, self.schedule.fetch_types, strict=True)
        return [np.empty(shape, type.dtype.dtype) for shape, type in pairs]

    def fill(self, results: list[np.ndarray]) -> list[np.ndarray]:
        for argument, part, slot in self.fetches:
            results[argument][part] = slot
        return results


class Sizer:
    """Cuts the slots of a Schedule with symbolic sizes to those of each run."""

    def __init__(self, schedule: Schedule, symbols: int) -> None:
        self._layout = SlotLayout(schedule.edges, symbols)
        self._devices = [program.device for program in schedule.programs]
        self._feeds = [edge for edge in schedule.edges if edge.source == DRIVER]
        self._fetches = [edge for edge in schedule.edges if DRIVER in edge.destinations]
        views = [tuple(map(_view_of, edges)) for edges in (self._feeds, self._fetches)]
        self._shapes = compiled([*views, tuple(type.shape for type in schedule.fetch_types)])
        self._whole: dict[int, np.ndarray] = {}
        self.capacities = (0,) * len(self._layout.varying)

    def fits(self, sizes: Sequence[int]) -> bool:
        return bool(self._whole) and all(
            map(operator.le, self._layout.needs(sizes), self.capacities)
        )

    def grow(self, sizes: Sequence[int], transport: Transport) -> None:
        roomy = map(with_room_to_grow, self._layout.needs(sizes))
        self._whole, self.capacities = {}, tuple(map(max, roomy, self.capacities))
        self._whole = transport.slots(self._layout.edges(self.capacities))

    def cut(self, sizes: Sequence[int]) -> tuple[Any, ...]:
        """A Loaded's `slots`, `fed`, `feeds`, `fetches` and `fetch_shapes`."""
        slots, layout = dict(self._whole), self._layout
        for edge, nbytes in zip(layout.varying, layout.needs(sizes), strict=True):
            slots[edge] = slots[edge][:nbytes]
        self._slot = slots[layout.edge_of_sizes.index]
        self._packed = struct.pack(f"<{len(sizes)}q", *sizes)
        fed = {device: {layout.edge_of_sizes.index: self._slot} for device in self._devices}
        for feed in self._feeds:
            for device in feed.destinations:
                fed[device][feed.index] = slots[feed.index]
        *views, fetch_shapes = self._shapes(sizes)
        feeds, fetches = (
            [
                (
                    argument,
                    Slab(*slab).index if slab else ...,
                    np.ndarray(shape, dtype, slots[edge]),
                )
                for edge, argument, slab, shape, dtype in each
            ]
            for each in views
        )
        return slots, fed, feeds, fetches, fetch_shapes

    def write_sizes(self) -> None:
        """In each run, since a slot holds nothing between them."""
        self._slot.data[:] = self._packed


def _view_of(edge: Edge) -> tuple[Any, ...]:
    assert edge.type is not None
    slab = edge.region and (edge.region.axis, edge.region.start, edge.region.stop)
    return edge.index, edge.argument, slab, edge.type.shape, edge.type.dtype.dtype


def _argument(edge: Edge, slots: dict[int, np.ndarray]) -> tuple[int, Any, np.ndarray]:
    assert edge.argument is not None and edge.type is not None
    tensor = slots[edge.index].view(edge.type.dtype.dtype).reshape(edge.type.shape)
    return edge.argument, edge.region.index if edge.region else ..., tensor
