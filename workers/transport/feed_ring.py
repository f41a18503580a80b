"""Large feeds that reach a GPU before their runs.

    run n - 2   the driver copies batch n to its slot in a ring of three
    run n - 1   the GPU uploads it to a spare buffer, beside its kernels
    run n       the GPU copies it within its own memory

The ring lies in the transport's shared memory. Before each run the driver notes there which of
its slots hold this run's feeds and the next's. Any other feed comes the usual way.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress

import numpy as np

from dataflow import dtypes
from dataflow.core.shapes import TensorType
from dataflow.errors import ResourceExhaustedError
from dataflow.lowering.foresight import DISTANCE
from placement.schedule.program import Edge
from placement.schedule.schedule import Schedule
from placement.topology import DRIVER
from workers.transport.base import WINDOW_BYTES, Transport, WindowedTransport

# A smaller feed crosses to a GPU in the time of a few launches.
SMALLEST_AHEAD = 256 << 10
_TURNS = DISTANCE + 1


class ForeseenFeeds(list[np.ndarray]):
    """A run's feeds, and the means to learn a later run's, by their places."""

    def __init__(
        self,
        feeds: Sequence[np.ndarray],
        forecast: Callable[[], Mapping[int, np.ndarray]],
        gpus: Collection[int],
    ) -> None:
        super().__init__(feeds)
        self.forecast, self.gpus = forecast, gpus


class FeedRing:
    """Either end's view. It follows a plan's own slots, so any other plan's run may spoil it."""

    def __init__(self, transport: Transport, edges: Sequence[Edge], ringed: Sequence[int]) -> None:
        # The gap keeps it clear of the window, through which variables pass between runs.
        sizes = WINDOW_BYTES, *(n for x in ringed for n in (2, *[edges[x].nbytes] * _TURNS))
        types = (TensorType(dtypes.uint8, (size,)) for size in sizes)
        extra = [Edge(at, DRIVER, (), type) for at, type in enumerate(types, len(edges))]
        found = transport.slots([*edges, *extra])
        rest = (found[edge.index] for edge in extra[1:])
        # For each edge, whether this run's feed and the next's are in the ring, and its slots.
        self.flags: dict[int, np.ndarray] = {}
        self.slots: dict[int, list[np.ndarray]] = {}
        for edge in ringed:
            self.flags[edge], *self.slots[edge] = (next(rest) for _ in range(1 + _TURNS))

    def slot(self, edge: int, run: int) -> np.ndarray:
        return self.slots[edge][run % _TURNS]


class FeedsAhead:
    """The driver's part, for one plan: which arrays are in the ring. It may serve no edge."""

    def __init__(self, schedule: Schedule, gpus: Collection[int], transport: Transport) -> None:
        self._feeds = [edge for edge in schedule.edges if edge.source == DRIVER]
        large = (x for x in self._feeds if x.nbytes >= SMALLEST_AHEAD)
        wanted = tuple(x.index for x in large if all(y in gpus for y in x.destinations))
        self.edges: tuple[int, ...] = ()
        # Every worker must share the driver's memory, and end each run before the next begins.
        is_shared = isinstance(transport, WindowedTransport) and not transport.remote
        if wanted and is_shared and not (schedule.quorum or schedule.overlap):
            with suppress(ResourceExhaustedError):
                self._ring, self.edges = FeedRing(transport, schedule.edges, wanted), wanted
        # By run and edge. Holding an array also keeps another from taking its identity.
        self._copied: dict[tuple[int, int], np.ndarray] = {}
        self._last_run = -1

    def begin(self, run: int, last_finished: int, feeds: Sequence[np.ndarray]) -> list[bool]:
        """Before a run: for each feed's edge, whether its usual slot must be filled."""
        if not self._last_run == last_finished == run - 1:
            self.forget()
        self._last_run, lacking = run, []
        for edge in self._feeds:
            is_there = self._copied.pop((run, edge.index), None) is feeds[edge.argument or 0]
            if edge.index in self.edges:
                self._ring.flags[edge.index][:] = is_there, (run + 1, edge.index) in self._copied
            lacking.append(not is_there)
        return lacking

    def forget(self) -> None:
        self._copied.clear()

    def copy_later(self, run: int, feeds: Sequence[np.ndarray]) -> None:
        """Once that run has begun."""
        later = feeds.forecast() if self.edges and isinstance(feeds, ForeseenFeeds) else {}
        for edge in self._feeds:
            array, now = later.get(at := edge.argument or 0), feeds[at]
            if edge.index not in self.edges or not isinstance(array, np.ndarray):
                continue
            # A run would convert any other, and so never be fed this very array.
            if (array.shape, array.dtype) == (now.shape, now.dtype) and array.flags.c_contiguous:
                part = array[edge.region.index] if edge.region else array
                slot = self._ring.slot(edge.index, run + DISTANCE)
                slot.view(part.dtype).reshape(part.shape)[...] = part
                self._copied[run + DISTANCE, edge.index] = array
