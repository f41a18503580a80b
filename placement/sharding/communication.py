"""Collectives that stay single nodes until a schedule is built, when `expansion` writes them out.

So a second axis of the mesh can shard them like any other node, and recomputation can tell a
gathered weight, which is fetched again for nothing but time, from an activation.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from dataflow.core.shapes import TensorType, replaced
from dataflow.ir.builder import Builder
from dataflow.ir.nodes import Node
from dataflow.primitives.base import Primitive, SameType, Sharding, axis_by_axis
from dataflow.primitives.boundary import Slab
from dataflow.primitives.elementwise import Elementwise
from dataflow.primitives.movement import Concat, Movement


class Collective(Primitive):
    """Its operands lie on several devices, and each device that needs the result has a node."""


class Exchange(Collective):
    """One between like groups, of which only the first has nodes. See `folding`."""

    def written_out(self, emit: Builder, *operands: Node) -> Node:
        raise NotImplementedError


@dataclass(frozen=True)
class AllGather(Collective):
    """A variable, from its pieces along `axis`. No device keeps it from one pass to the next."""

    axis: int

    def infer(self, *operands: TensorType) -> TensorType:
        return Concat(self.axis).infer(*operands)

    def evaluate(self, *operands: np.ndarray) -> Any:
        return np.concatenate(operands, self.axis)


@dataclass(frozen=True)
class AllReduce(Collective, SameType):
    """Its operands, one from each device, combined. Nodes with equal operands are one exchange."""

    combine: Primitive

    def evaluate(self, *operands: np.ndarray) -> Any:
        return reduce(self.combine.evaluate, operands)

    def shardings(self, result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
        return axis_by_axis(result, len(operands))


@dataclass(frozen=True)
class ReduceScatter(Collective):
    """A region, or all, of the sum of its operands: a term for each device and micro-batch."""

    region: Slab | None

    def infer(self, *operands: TensorType) -> TensorType:
        term, region = operands[0], self.region
        if region is None:
            return term
        return term.with_shape(replaced(term.shape, region.axis, region.stop - region.start))

    def evaluate(self, *operands: np.ndarray) -> Any:
        return reduce(np.add, (x[self.region.index] if self.region else x for x in operands))


def gathered_values(nodes: Sequence[Node]) -> set[Node]:
    """Gathered variables, and their views, casts and scalings, which are made again with them."""
    found: set[Node] = set()
    for node in nodes:
        if isinstance(node.primitive, AllGather) or (
            not found.isdisjoint(node.inputs)
            and isinstance(node.primitive, Elementwise | Movement)
            and all(x in found or not x.type.rank for x in node.inputs)
        ):
            found.add(node)
    return found
