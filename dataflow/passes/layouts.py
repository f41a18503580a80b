"""Keeps images channels-last between convolutions and pools, though the graph has them first.

The transpose after such an op is put off. Elementwise ops, reductions, slices, pads, concatenations
and reshapes of the pixels work on the images as they are stored, until the transpose before the
next convolution cancels it, or some other reader needs it. Gradients are such ops too. A transpose
after any other op, such as a dense layer between convolutions, is put off if it too will cancel.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from dataflow.ir.nodes import Computation, Node
from dataflow.ir.patterns import Rule, op
from dataflow.ir.rewriter import Rewriter, rewrite
from dataflow.primitives.base import Primitive
from dataflow.primitives.convolution import Conv, ConvInputGrad
from dataflow.primitives.elementwise import Elementwise
from dataflow.primitives.indexing import Gather, ScatterAdd
from dataflow.primitives.movement import Broadcast, Concat, Pad, Reshape, Slice, Transpose
from dataflow.primitives.pooling import Pooling
from dataflow.primitives.reduction import ArgReduce, Reduce

Order: TypeAlias = tuple[int, ...]

_ON_IMAGES = (Conv, ConvInputGrad, Pooling)
_KEEPING_IMAGES = (Elementwise, Reshape, Slice, Pad, Concat, Gather, ScatterAdd)
_DEEPEST_SPREAD = 4


def sink_transposes(computation: Computation) -> Computation:
    if not (images := _images(computation)):
        return computation
    awaited = _bound_for_channels_last(computation)
    firsts = filter(_puts_channels_first, computation.nodes)
    if not (starts := {x for x in firsts if x in awaited or x.inputs[0] in images}):
        return computation
    return rewrite(computation, Rule(op(Primitive), _Sinking(starts).sink, switch="layouts"))


def _images(computation: Computation) -> set[Node]:
    found: set[Node] = set()
    for node in computation.nodes:
        if isinstance(node.primitive, _ON_IMAGES) or (
            found
            and isinstance(node.primitive, _KEEPING_IMAGES)
            and found.intersection(node.inputs)
        ):
            found.add(node)
    return found


def _bound_for_channels_last(computation: Computation) -> set[Node]:
    """The values that reach a transpose to channels-last through ops that keep images."""
    found: set[Node] = set()
    for node in reversed(computation.nodes):
        if isinstance(node.primitive, Transpose):
            if node.primitive.permutation == _last(node.type.rank):
                found.update(node.inputs)
        elif node in found and isinstance(node.primitive, _KEEPING_IMAGES):
            found.update(node.inputs)
    return found


def _first(rank: int) -> Order:
    """The transpose that puts the channels first. Axis i is stored as axis `_first(rank)[i]`."""
    return (0, rank - 1, *range(1, rank - 1))


def _last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def _stored(per_axis: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(per_axis[axis] for axis in _last(len(per_axis)))


def _puts_channels_first(node: Node) -> bool:
    primitive, rank = node.primitive, node.type.rank
    if not isinstance(primitive, Transpose) or rank < 3:
        return False
    return primitive.permutation == _first(rank) and _may_go(node, node.inputs[0])


def _reshapes_pixels(node: Node) -> bool:
    is_reshape = isinstance(node.primitive, Reshape) and node.type.rank > 2
    return is_reshape and node.type.shape[:2] == node.inputs[0].type.shape[:2]


def _may_go(node: Node, stand_in: Node) -> bool:
    """An op that asks for a device of its own keeps a node, to be placed there."""
    return not node.origin.is_constrained or node.origin.constraints == stand_in.origin.constraints


def _is_spread(node: Node, depth: int) -> bool:
    """Whether it is arithmetic on broadcasts, as a mean's gradient is, and so has no layout yet."""
    if not isinstance(node.primitive, Elementwise) or not depth:
        return False
    large = (x for x in node.inputs if x.type.size == node.type.size)
    return all(isinstance(x.primitive, Broadcast) or _is_spread(x, depth - 1) for x in large)


class _Sinking:
    """Each value that it reaches becomes a transpose of its own channels-last form.

    A reader that works on that form leaves the transpose unread, and so it is dropped.
    """

    def __init__(self, starts: set[Node]) -> None:
        self._starts = starts
        # The channels-last form behind each of those transposes, and that of any other operand.
        self._last: dict[Node, Node] = {}
        self._turned: dict[Node, Node] = {}

    def sink(self, emit: Rewriter, node: Node) -> Node | None:
        inputs, rank = node.inputs, node.type.rank
        if node.primitive == Transpose(_last(rank)) and self._cancels(node):
            return self._channels_last(emit, inputs[0], rank)
        if emit.original in self._starts:
            stored = inputs[0]
        elif _reshapes_pixels(node) and inputs[0] in self._last:
            stored = Reshape(_stored(node.type.shape)).lower(emit, self._last[inputs[0]])
        elif any(x in self._last for x in inputs) and (turned := self._on_stored(node)):
            operands = [self._channels_last(emit, x, rank) for x in inputs]
            stored = emit.like(node)(turned, *operands)
        else:
            return None
        written = _transposed(emit, stored, _first(rank))
        self._last[written] = stored
        return written

    def _cancels(self, transpose: Node) -> bool:
        (x,) = transpose.inputs
        if x in self._last:
            return True
        is_spread = isinstance(x.primitive, Broadcast) or _is_spread(x, _DEEPEST_SPREAD)
        return is_spread and _may_go(transpose, x)

    def _on_stored(self, node: Node) -> Primitive | None:
        """The primitive that does the same with the channels last, if that moves less."""
        primitive, rank = node.primitive, node.type.rank
        match primitive:
            case Elementwise():
                leads = (x in self._last and x.type.shape == node.type.shape for x in node.inputs)
                return primitive if any(leads) else None
            case Reduce(axes=axes):
                return replace(primitive, axes=tuple(sorted(_first(rank)[x] for x in axes)))
            case ArgReduce(axis=axis) | Concat(axis=axis):
                return replace(primitive, axis=_first(rank)[axis])
            case Slice(spans=spans):
                return replace(primitive, spans=_stored(spans))
            case Pad(spans=spans, shape=shape):
                return Pad(_stored(spans), _stored(shape))
            case Broadcast(shape=shape) if node.inputs[0].type.rank == rank:
                return Broadcast(_stored(shape))
        return None

    def _channels_last(self, emit: Rewriter, node: Node, rank: int) -> Node:
        """Its value as an operand of that rank, which it broadcasts to."""
        if node.type.rank == rank and (found := self._last.get(node) or self._turned.get(node)):
            return found
        if node.type.size == 1 and node.type.rank < rank:
            return node
        shape = (1,) * (rank - node.type.rank) + node.type.shape
        if isinstance(node.primitive, Broadcast):
            small = self._channels_last(emit, node.inputs[0], rank)
            return Broadcast(_stored(shape)).lower(emit.like(node), small)
        if node.type.rank == rank and _is_spread(node, _DEEPEST_SPREAD):
            operands = [self._channels_last(emit, x, rank) for x in node.inputs]
            turned = emit.like(node)(node.primitive, *operands)
        else:
            turned = _transposed(emit, Reshape(shape).lower(emit.like(node), node), _last(rank))
        if node.type.rank == rank:
            self._turned[node] = turned
        return turned


def _transposed(emit: Rewriter, x: Node, order: Order) -> Node:
    long = [axis for axis in order if x.type.shape[axis] != 1]
    if long == sorted(long):
        return Reshape(tuple(x.type.shape[axis] for axis in order)).lower(emit, x)
    return emit(Transpose(order), x)
