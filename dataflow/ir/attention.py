"""Attention and its gradient as fused ops, which never store the scores.

    query . key -> steps: scales, biases, masks -> softmax -> dropout -> . value

A kernel takes the keys a block at a time, with a running maximum and sum for each target, and the
gradient computes the weights again from those two. That is FlashAttention (Dao et al., 2022).

The query, the output and their gradients are [batch, targets, heads, depth], and the key and the
value [batch, sources, groups, depth], where neighbouring heads share a group. Every other operand
has four axes, and broadcasts to the scores: [batch, heads, targets, sources]. Operands are floats
of any width, and results are float32 unless the query is float64.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import ClassVar, Generic, NamedTuple, TypeVar

import numpy as np

from dataflow import dtypes
from dataflow.core.shapes import Shape, Size, TensorType
from dataflow.dtypes import DType
from dataflow.ir.builder import Builder
from dataflow.ir.fused import Fused, Splitting
from dataflow.ir.nodes import Node
from dataflow.ir.strides import Strides
from dataflow.primitives import elementwise as each
from dataflow.primitives.base import Primitive
from dataflow.primitives.elementwise import Cast, Philox, Select
from dataflow.primitives.matmul import MatMul
from dataflow.primitives.movement import Reshape, Transpose
from dataflow.primitives.reduction import Reduce
from dataflow.primitives.sources import Iota
from dataflow.support.symbolic.arithmetic import surely_equal
from dataflow.support.symbolic.size import varies

T = TypeVar("T")

# It swaps the length and the heads, either way.
HEADS_FIRST = (0, 2, 1, 3)
# A kernel keeps blocks of whole rows close at hand.
DEEPEST = 512
# Dropout's uniform numbers are the top bits of Philox's words.
UNIFORM_BITS = 24
# Fewer would leave most of a GPU's block idle, and their scores are smaller than the keys.
_FEWEST_GPU_TARGETS = 16


class Change(enum.Enum):
    SCALE = enum.auto()  # times an operand that is one number for each head
    TANH = enum.auto()
    BIAS = enum.auto()  # plus an operand
    MASK = enum.auto()  # by a bool operand
    # By `a <= b`, for an int64 `a` that is the same for all targets, and `b` for all sources.
    ORDER = enum.auto()


@dataclass(frozen=True)
class Step:
    """One change to the scores. Where a mask or an order is not `keeps`, the score is `fill`."""

    change: Change
    keeps: bool = True
    fill: float = -math.inf

    @property
    def arity(self) -> int:
        return {Change.TANH: 0, Change.ORDER: 2}.get(self.change, 1)

    @property
    def hides(self) -> bool:
        return self.change in (Change.MASK, Change.ORDER)

    @property
    def is_absolute(self) -> bool:
        """Whether what it hides has no weight, even where all else is hidden too."""
        return self.fill == -math.inf


class Dropout(NamedTuple, Generic[T]):
    """A weight is kept, times `gain`, where Philox's uniform number is below `share`.

    The number's position is its target's start plus its source. The other four are scalars.
    """

    starts: T
    runs: T
    key: T
    share: T
    gain: T


class Operands(NamedTuple, Generic[T]):
    query: T
    key: T
    value: T
    # For the gradient: the output's gradient, and then the three results of the forward op.
    saved: tuple[T, ...]
    steps: tuple[tuple[Step, tuple[T, ...]], ...]
    dropout: Dropout[T] | None


class Sizes(NamedTuple):
    batch: Size
    heads: Size
    targets: Size
    sources: Size
    groups: Size
    depth: Size
    value_depth: Size

    @property
    def scores(self) -> Shape:
        return self[:4]


@dataclass(frozen=True)
class AttentionOp(Fused):
    steps: tuple[Step, ...] = ()
    drops: bool = False
    # A target whose scores are all -inf gets weights of zero. Otherwise they are NaN.
    is_safe: bool = True
    # After placement, each operand may be a view of the tensor that stands in its place.
    views: tuple[Strides, ...] = ()

    saved_count: ClassVar[int] = 0
    # How many of its first operands have rows of a head's depth.
    row_operands: ClassVar[int] = 3

    @property
    def multiplicands(self) -> tuple[int, ...]:
        return (0, 1, 2, 3) if self.saved_count else (0, 1, 2)

    def named(self, operands: Sequence[T]) -> Operands[T]:
        query, key, value, *others = operands
        rest = iter(others)
        saved = tuple(islice(rest, self.saved_count))
        steps = tuple((step, tuple(islice(rest, step.arity))) for step in self.steps)
        return Operands(query, key, value, saved, steps, Dropout(*rest) if self.drops else None)

    def strides(self, *operands: TensorType) -> tuple[Strides, ...]:
        return self.views or tuple(Strides.dense(x.shape) for x in operands)

    def sizes(self, *operands: TensorType) -> Sizes:
        query, key, value = (x.shape for x in (self.views or operands)[:3])
        batch, targets, heads, depth = query
        return Sizes(batch, heads, targets, key[1], key[2], depth, value[3])

    def has_kernel(self, schedule: str, *operands: TensorType) -> bool:
        sizes = self.sizes(*operands)
        depths = sizes[-2:]
        fits = not any(map(varies, depths)) and max(depths) <= DEEPEST
        is_narrow = all(x.dtype is not dtypes.float64 for x in operands)
        is_few = not varies(sizes.targets) and sizes.targets < _FEWEST_GPU_TARGETS
        return fits and is_narrow and not (schedule == "gpu" and is_few)

    def evaluate_several(
        self, wanted: Collection[int], *operands: np.ndarray
    ) -> dict[int, np.ndarray]:
        if not self.views:
            return super().evaluate_several(wanted, *operands)
        viewed = map(Strides.read, self.views, operands)
        return replace(self, views=()).evaluate_several(wanted, *viewed)

    def splits(self, *operands: TensorType) -> Iterator[Splitting]:
        """By examples, by heads, or by targets."""
        scores = self.sizes(*operands).scores
        like_query = self.row_operands - 3
        for axis in () if self.views else range(3):
            rows, keys = HEADS_FIRST[axis], None if axis == 2 else HEADS_FIRST[axis]
            others = (
                axis if surely_equal(x.shape[axis], scores[axis]) else None
                for x in operands[self.row_operands :]
            )
            taken = rows, keys, keys, *[rows] * like_query, *others
            yield Splitting(
                taken, self._result_axes(rows, each.add if keys is None else keys, axis)
            )

    def _result_axes(
        self, rows: int, keys: int | Primitive, scores: int
    ) -> tuple[int | Primitive, ...]:
        raise NotImplementedError

    def _pairs(self, sizes: Sizes) -> Size:
        """The scores that a kernel computes. An order is taken to hide half of a square."""
        is_causal = any(step.change is Change.ORDER for step in self.steps)
        halves = is_causal and surely_equal(sizes.targets, sizes.sources)
        return math.prod(sizes.scores) // (2 if halves else 1)


def working_type(query: TensorType) -> DType:
    return dtypes.float64 if query.dtype is dtypes.float64 else dtypes.float32


@dataclass(frozen=True)
class FlashAttention(AttentionOp):
    """Gives the output and, for each target, its largest score and the reciprocal of its sum."""

    # After placement it may give a fourth result: the output again, rounded to bfloat16.
    rounds: bool = False

    def result_types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        x, wide = self.sizes(*operands), working_type(operands[0])
        statistic = TensorType(wide, (x.batch, x.heads, x.targets, 1))
        shape = x.batch, x.targets, x.heads, x.value_depth
        rounded = [TensorType(dtypes.bfloat16, shape)] * self.rounds
        return TensorType(wide, shape), statistic, statistic, *rounded

    def flops(self, result: TensorType, *operands: TensorType) -> int:
        sizes = self.sizes(*operands)
        return 0 if self.result else 2 * self._pairs(sizes) * (sizes.depth + sizes.value_depth)

    def decompose(self, emit: Builder, *operands: Node) -> Sequence[Node]:
        x = _Decomposition(self, emit, operands)
        scores, _ = x.scores()
        largest = x(Reduce(each.maximum, (3,)), scores)
        largest = x(each.maximum, largest, x.wide.min)
        unscaled = x(each.exp, x(each.subtract, scores, largest))
        total = x(Reduce(each.add, (3,)), unscaled)
        inverse = x(each.divide, 1, x(each.maximum, total, 0.5) if self.is_safe else total)
        weights = x.dropped(x(each.multiply, unscaled, inverse))
        output = x.by_target(weights, x.given.value)
        return (
            output,
            largest,
            inverse,
            *([x(Cast(dtypes.bfloat16), output)] if self.rounds else ()),
        )

    def _result_axes(
        self, rows: int, keys: int | Primitive, scores: int
    ) -> tuple[int | Primitive, ...]:
        return rows, scores, scores


@dataclass(frozen=True)
class FlashAttentionGrad(AttentionOp):
    """Gives the gradients of the query, the key, the value, and the scores after their last step.

    A bias's gradient follows from the last, which is otherwise not read, and so never stored.
    """

    saved_count, row_operands = 4, 5

    def result_types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        shapes = *(x.shape for x in (self.views or operands)[:3]), self.sizes(*operands).scores
        return tuple(TensorType(working_type(operands[0]), shape) for shape in shapes)

    def working_bytes(self, wanted: frozenset[int], *operands: TensorType) -> int:
        """A float for each target."""
        return 4 * math.prod(self.sizes(*operands).scores[:3])

    def flops(self, result: TensorType, *operands: TensorType) -> int:
        sizes = self.sizes(*operands)
        depths = 2 * sizes.depth, sizes.depth + sizes.value_depth, sizes.value_depth, 0
        return 2 * self._pairs(sizes) * depths[self.result]

    def decompose(self, emit: Builder, *operands: Node) -> Sequence[Node]:
        x = _Decomposition(self, emit, operands)
        grad, output, largest, inverse = x.given.saved
        scores, slope = x.scores()
        weights = x(each.multiply, x(each.exp, x(each.subtract, scores, largest)), inverse)
        mean = x(Reduce(each.add, (3,)), x(each.multiply, x.widened(grad), x.widened(output)))
        of_weights = x.dropped(x.by_pair(grad, x.given.value))
        centred = x(each.subtract, of_weights, x(Transpose(HEADS_FIRST), mean))
        of_scores = x(each.multiply, weights, centred)
        of_products = x(each.multiply, of_scores, slope) if slope else of_scores
        return (
            x.by_target(of_products, x.given.key),
            x.by_source(of_products, x.given.query),
            x.by_source(x.dropped(weights), grad),
            of_scores,
        )

    def _result_axes(
        self, rows: int, keys: int | Primitive, scores: int
    ) -> tuple[int | Primitive, ...]:
        return rows, keys, keys, scores


class _Decomposition:
    """What the two decompositions share. Calling it emits a primitive, on nodes or numbers."""

    def __init__(self, op: AttentionOp, emit: Builder, operands: Sequence[Node]) -> None:
        self._emit, self.given, self.wide = emit, op.named(operands), working_type(operands[0].type)
        self._sizes = op.sizes(*(x.type for x in operands))
        self._is_grouped = not surely_equal(self._sizes.heads, self._sizes.groups)
        self._kept = self._draw(self.given.dropout) if self.given.dropout else None

    def __call__(self, primitive: Primitive, *operands: Node | float) -> Node:
        nodes = (x if isinstance(x, Node) else self._number(x, self.wide) for x in operands)
        return primitive.lower(self._emit, *nodes)

    def widened(self, x: Node) -> Node:
        return self(Cast(self.wide), x)

    def scores(self) -> tuple[Node, Node | None]:
        """With their derivative by the products, unless that is one."""
        scores, slope = self.by_pair(self.given.query, self.given.key), None
        for step, operands in self.given.steps:
            factor = None
            if step.change is Change.BIAS:
                scores = self(each.add, scores, self.widened(*operands))
            elif step.change is Change.SCALE:
                factor = self.widened(*operands)
                scores = self(each.multiply, scores, factor)
            elif step.change is Change.TANH:
                scores = self(each.tanh, scores)
                factor = self(each.subtract, 1, self(each.multiply, scores, scores))
            else:
                test = self(each.less_equal, *operands) if operands[1:] else operands[0]
                order = 1 if step.keeps else -1
                scores = self(Select(), test, *(scores, step.fill)[::order])
                slope = self(Select(), test, *(slope or 1, 0)[::order])
            if factor:
                slope = self(each.multiply, slope, factor) if slope else factor
        return scores, slope

    def dropped(self, x: Node) -> Node:
        if not (self._kept and self.given.dropout):
            return x
        gained = self(each.multiply, x, self.widened(self.given.dropout.gain))
        return self(Select(), self._kept, gained, 0)

    def by_pair(self, rows: Node, keys: Node) -> Node:
        """Each target's row times each source's."""
        tall, axis = self._tall_rows(rows)
        product = self(MatMul(False, True, (axis, -3, -2)), tall, self.widened(keys))
        return self(Reshape(self._sizes.scores), product)

    def by_target(self, weights: Node, keys: Node) -> Node:
        """For each target, the weighted sum of the sources' rows."""
        if not self._is_grouped:
            return self(MatMul(row_axes=(-2, -3, -3)), weights, self.widened(keys))
        product = self(MatMul(row_axes=(-2, -3, -2)), self._tall(weights), self.widened(keys))
        apart = self(Reshape((*self._sizes.scores[:3], keys.type.shape[3])), product)
        return self(Transpose(HEADS_FIRST), apart)

    def by_source(self, weights: Node, rows: Node) -> Node:
        """For each source, the weighted sum of the targets' rows, over all its group's heads."""
        tall, axis = self._tall_rows(rows)
        return self(MatMul(True, False, (-2, axis, -3)), self._tall(weights), tall)

    def _tall(self, x: Node) -> Node:
        """The heads of a group, as one matrix."""
        batch, heads, targets, _, groups, *_ = self._sizes
        return self(Reshape((batch, groups, heads // groups * targets, x.type.shape[3])), x)

    def _tall_rows(self, x: Node) -> tuple[Node, int]:
        """With the axis that holds the rows."""
        if not self._is_grouped:
            return self.widened(x), -3
        return self._tall(self(Transpose(HEADS_FIRST), self.widened(x))), -2

    def _draw(self, dropout: Dropout[Node]) -> Node:
        sources = self(Iota(dtypes.int64, (self._sizes.sources,), (1,)))
        words = self(Philox(), self(each.add, dropout.starts, sources), dropout.runs, dropout.key)
        top = self(each.shift_right, words, self._number(32 - UNIFORM_BITS, dtypes.uint32))
        unit = self._number(2.0**-UNIFORM_BITS, dtypes.float32)
        uniform = self(each.multiply, self(Cast(dtypes.float32), top), unit)
        return self(each.less, uniform, self(Cast(dtypes.float32), dropout.share))

    def _number(self, value: float, dtype: DType) -> Node:
        return self._emit.constant(np.array(value, dtype.dtype))
