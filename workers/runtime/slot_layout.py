"""The slots of a Schedule with symbolic sizes. Each has room to spare, so that they seldom move.

The driver chooses the capacities, and tells the workers when they change. The sizes of each run go
with its feeds, in one more slot.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from dataflow import dtypes
from dataflow.core.shapes import TensorType
from dataflow.support.symbolic.formulas import compiled
from dataflow.support.symbolic.size import varies
from placement.schedule.program import Edge
from placement.topology import DRIVER

_LEAST_CAPACITY = 1 << 20
_MOST_SPARE = 64 << 20


def with_room_to_grow(nbytes: int) -> int:
    """It rises by a factor, so a size that keeps growing seldom outgrows it."""
    return max(nbytes + max(min(3 * nbytes, _MOST_SPARE), nbytes // 2), _LEAST_CAPACITY)


def edge_of_sizes(edges: Sequence[Edge], symbols: int) -> Edge:
    return Edge(len(edges), DRIVER, (), TensorType(dtypes.int64, (symbols,)))


class SlotLayout:
    def __init__(self, edges: Sequence[Edge], symbols: int) -> None:
        self._edges, self.edge_of_sizes = edges, edge_of_sizes(edges, symbols)
        # The edges that vary, and a formula for their bytes.
        self.varying = [edge.index for edge in edges if varies(edge.nbytes)]
        self.needs = compiled(edges[index].nbytes for index in self.varying)

    def edges(self, capacities: Sequence[int]) -> list[Edge]:
        """For the transport. The sizes come first, so that they can be found by themselves."""
        edges = list(self._edges)
        for index, capacity in zip(self.varying, capacities, strict=True):
            room = TensorType(dtypes.uint8, (capacity,))
            edges[index] = replace(edges[index], type=room, may_be_shorter=True)
        return [self.edge_of_sizes, *edges]
