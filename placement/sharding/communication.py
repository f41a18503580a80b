"""Collectives that stay single nodes until a schedule is built, when `expansion` writes them out.

So a second axis of the mesh can shard them like any other node, and recomputation can tell a
gathered weight, which is fetched again for nothing but time, from an activation.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from dataflow.core.shapes import TensorType, replaced
from dataflow.ir.builder import Builder
from dataflow.ir.nodes import Node
from dataflow.primitives.base import Primitive, Sharding, axis_by_axis
from dataflow.primitives.boundary import Slab
from dataflow.primitives.elementwise import Elementwise
from dataflow.primitives.movement import Concat, Movement
from placement.sharding.all_reduce import Scheme

# A node for each device, or for each piece of a split.
Spread = dict[int, Node]


class Collective(Primitive):
    """Its operands lie on several devices, and each device that needs the result has a node.

    Like nodes with equal operands are written out together.
    """


class Exchange(Collective):
    """One between like groups, of which only the first has nodes. See `folding`."""

    def written_out(self, emit: Builder, *operands: Node) -> Node:
        raise NotImplementedError


@dataclass(frozen=True)
class _Joining(Collective):
    """Its operands, joined along `axis`. Of only one, it is a broadcast."""

    axis: int

    def infer(self, *operands: TensorType) -> TensorType:
        return Concat(self.axis).infer(*operands) if operands[1:] else operands[0]

    def evaluate(self, *operands: np.ndarray) -> Any:
        return np.concatenate(operands, self.axis) if operands[1:] else operands[0]


@dataclass(frozen=True)
class AllGather(_Joining):
    """A variable, from its pieces. No device keeps it from one pass to the next."""


@dataclass(frozen=True)
class Join(_Joining):
    """A value, from its pieces. It is sent once, and kept until its last use."""

    def shardings(self, result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
        return axis_by_axis(result, len(operands), but=[self.axis] if operands[1:] else [])


@dataclass(frozen=True)
class Reduction(Collective):
    """A region, or all, of its operands combined. If `compressed`, they travel as bfloat16."""

    combine: Primitive
    region: Slab | None = None
    compressed: bool = False
    # For an all-reduce whose size is final. Otherwise it is chosen on expansion.
    scheme: Scheme | None = None

    def infer(self, *operands: TensorType) -> TensorType:
        term, region = operands[0], self.region
        if region is None:
            return term
        return term.with_shape(replaced(term.shape, region.axis, region.stop - region.start))

    def evaluate(self, *operands: np.ndarray) -> Any:
        terms = (x[self.region.index] if self.region else x for x in operands)
        return reduce(self.combine.evaluate, terms)

    def shardings(self, result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
        return axis_by_axis(result, len(operands), but=[self.region.axis] if self.region else [])


@dataclass(frozen=True)
class Accumulation(Reduction):
    """A sum of a term for each device and micro-batch, each added as soon as it is made."""

    def shardings(self, result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
        return iter(())


def joined(emit: Builder, pieces: Collection[Node], axis: int, devices: Collection[int]) -> Spread:
    """The pieces joined on each of the devices. It is no collective where they all lie."""
    first, *others = pieces
    wholes = {}
    for d in devices:
        if any(x.device != d for x in pieces):
            wholes[d] = emit.on(d)(Join(axis), *pieces)
        else:
            wholes[d] = emit.on(d)(Concat(axis), *pieces) if others else first
    return wholes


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
