"""Emits a fused attention's operands in the shapes that it takes."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from dataflow.core.origin import Origin
from dataflow.core.shapes import Shape
from dataflow.dtypes import DType
from dataflow.ir.attention import HEADS_FIRST
from dataflow.ir.nodes import Node
from dataflow.ir.rewriter import Rewriter
from dataflow.ir.strides import views_of
from dataflow.primitives.base import Primitive
from dataflow.primitives.movement import Broadcast, Reshape, Transpose
from dataflow.primitives.sources import Constant
from dataflow.support.symbolic.arithmetic import surely_equal


class Emitter:
    """Emits each node once. What follows from one operand takes that operand's origin, so that
    equal layers which share a mask still share all that is made of it."""

    def __init__(self, rewriter: Rewriter) -> None:
        self._rewriter = rewriter
        self._made: dict[tuple[Primitive, tuple[Node, ...], Origin], Node] = {}

    def __call__(self, like: Node, primitive: Primitive, *operands: Node) -> Node:
        if (key := (primitive, operands, like.origin)) not in self._made:
            self._made[key] = primitive.lower(self._rewriter.like(like), *operands)
        return self._made[key]

    def new(self, original: Node) -> Node:
        return self._rewriter.new[original]

    def number(self, like: Node, value: Any, dtype: DType) -> Node:
        return self(like, Constant(np.array(value, dtype.dtype)))

    def fitted(self, x: Node, shape: Shape, scores: Shape) -> Node:
        """What broadcasts to `scores` as `x` does to `shape`, of which that is a reshape."""
        own = (1,) * (len(shape) - x.type.rank) + x.type.shape
        spread, fitted = list(own), [1] * len(scores)
        for old, new in _groups(shape, scores):
            if not surely_equal(math.prod(own[old]), 1):
                spread[old], fitted[new] = shape[old], scores[new]
        if not surely_equal(math.prod(spread), x.type.size):
            x = self(x, Broadcast(tuple(spread)), x)
        return self(x, Reshape(tuple(fitted)), x)


# An operand, given the scores' four sizes.
Operand = Callable[[Emitter, Shape], Node]


def _groups(one: Shape, other: Shape) -> list[tuple[slice, slice]]:
    """The shortest runs of axes that hold the same elements in both shapes."""
    cuts = [(0, 0)]
    for i in range(1, len(one) + 1):
        ends = range(cuts[-1][1] + 1, len(other) + 1)
        meets = (j for j in ends if surely_equal(math.prod(one[:i]), math.prod(other[:j])))
        if j := next(meets, 0):
            cuts.append((i, j))
    cuts[-1] = len(one), len(other)
    return [(slice(a, c), slice(b, d)) for (a, b), (c, d) in pairwise(cuts)]


class Matrices(NamedTuple):
    """A product's operand, with a row for each target or source once it is `flipped`."""

    node: Node
    flipped: bool

    @property
    def width(self) -> int:
        return self.node.type.shape[-2 if self.flipped else -1]

    @property
    def identity(self) -> Hashable:
        """It is the same however the rows were reshaped and transposed to get here."""
        base, strides = views_of(self.node)[0]
        order = flip(self.node.type.rank).permutation
        return base, (strides.transposed(order) if self.flipped else strides).as_rows()

    def by_heads(self, emit: Emitter, like: Node, leading: Shape) -> Node:
        """As [batch, length, heads, depth], given the batch, the heads and the length."""
        x = emit.new(self.node)
        x = emit(like, flip(x.type.rank), x) if self.flipped else x
        return emit(like, Transpose(HEADS_FIRST), emit(like, Reshape((*leading, self.width)), x))


def flip(rank: int) -> Transpose:
    return Transpose((*range(rank - 2), rank - 1, rank - 2))
