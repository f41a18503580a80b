"""Cuts the driver's slots, for a Schedule with symbolic sizes, to those of each run."""

from __future__ import annotations

import operator
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dataflow.core.shapes import Shape
from dataflow.primitives.boundary import Slab
from dataflow.support.symbolic.formulas import compiled
from placement.schedule.program import Edge
from placement.schedule.schedule import Schedule
from placement.topology import DRIVER
from workers.runtime.slot_layout import SlotLayout, with_room_to_grow
from workers.transport.base import Payload, Transport

# Over all the sizes whose views are remembered. Each takes some hundreds of bytes.
_REMEMBERED_SLOTS = 1 << 13


class Views(NamedTuple):
    """The fields of a `Loaded` that depend on its sizes."""

    slots: dict[int, np.ndarray]
    fed: dict[int, Payload]
    feeds: list[tuple[int, Any, np.ndarray]]
    fetches: list[tuple[int, Any, np.ndarray]]
    fetch_shapes: Sequence[Shape]


class Sizer:
    def __init__(self, schedule: Schedule, symbols: int) -> None:
        self._layout = SlotLayout(schedule.edges, symbols)
        self._devices = [program.device for program in schedule.programs]
        self._feeds = [edge for edge in schedule.edges if edge.source == DRIVER]
        fetches = [edge for edge in schedule.edges if DRIVER in edge.destinations]
        described = [tuple(map(_described, edges)) for edges in (self._feeds, fetches)]
        self._formula = compiled([*described, tuple(type.shape for type in schedule.fetch_types)])
        self._pack = struct.Struct(f"<{symbols}q").pack_into
        self._whole: dict[int, np.ndarray] = {}
        self._views: dict[Sequence[int], Views] = {}
        self.capacities = (0,) * len(self._layout.varying)

    def fits(self, sizes: Sequence[int]) -> bool:
        if sizes in self._views:
            return True
        needs = self._layout.needs(sizes)
        return bool(self._whole) and all(map(operator.le, needs, self.capacities))

    def grow(self, sizes: Sequence[int], transport: Transport) -> None:
        capacities = tuple(
            map(max, map(with_room_to_grow, self._layout.needs(sizes)), self.capacities)
        )
        self._views, self._whole = {}, {}
        whole = transport.slots(self._layout.edges(capacities))
        self.capacities, self._whole = capacities, whole

    def views(self, sizes: Sequence[int]) -> Views:
        if sizes not in self._views:
            if len(self._views) * len(self._whole) >= _REMEMBERED_SLOTS:
                self._views.clear()
            self._views[sizes] = self._cut(sizes)
        return self._views[sizes]

    def write(self, sizes: Sequence[int]) -> None:
        """In each run, since a slot holds nothing between them."""
        self._pack(self._whole[self._layout.edge_of_sizes.index].data, 0, *sizes)

    def _cut(self, sizes: Sequence[int]) -> Views:
        slots, layout = dict(self._whole), self._layout
        for edge, nbytes in zip(layout.varying, layout.needs(sizes), strict=True):
            slots[edge] = slots[edge][:nbytes]
        own = layout.edge_of_sizes.index
        fed = {device: {own: slots[own]} for device in self._devices}
        for feed in self._feeds:
            for device in feed.destinations:
                fed[device][feed.index] = slots[feed.index]

        def view(edge: int, argument: int, slab: Any, shape: Shape, dtype: np.dtype) -> Any:
            return (
                argument,
                Slab(*slab).index if slab else ...,
                np.ndarray(shape, dtype, slots[edge]),
            )

        feeds, fetches, shapes = self._formula(sizes)
        return Views(
            slots, dict(fed), [view(*x) for x in feeds], [view(*x) for x in fetches], shapes
        )


def _described(edge: Edge) -> tuple[Any, ...]:
    assert edge.type is not None
    slab = edge.region and (edge.region.axis, edge.region.start, edge.region.stop)
    return edge.index, edge.argument, slab, edge.type.shape, edge.type.dtype.dtype
