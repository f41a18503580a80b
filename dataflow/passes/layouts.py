"""Keeps images channels-last between convolutions and pools, though the graph has them first.

The transpose after such an op is put off. Elementwise ops, reductions, slices, pads and
concatenations work on the images as they are stored, until the transpose before the next
convolution cancels it, or some other reader needs it. Gradients are such ops too.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from dataflow.ir.builder import Builder
from dataflow.ir.nodes import Computation, Node
from dataflow.primitives.base import Primitive
from dataflow.primitives.convolution import Conv, ConvInputGrad
from dataflow.primitives.elementwise import Elementwise
from dataflow.primitives.movement import Broadcast, Concat, Pad, Reshape, Slice, Transpose
from dataflow.primitives.pooling import Pooling
from dataflow.primitives.reduction import ArgReduce, Reduce
from dataflow.support import switches

Order: TypeAlias = tuple[int, ...]

_ON_IMAGES = (Conv, ConvInputGrad, Pooling)
_KEEPING_IMAGES = (Elementwise, Reshape, Slice, Pad, Concat)
_DEEPEST_SPREAD = 4


def sink_transposes(computation: Computation) -> Computation:
    images = _images(computation)
    starts = {node for node in computation.nodes if _puts_channels_first(node, images)}
    if not starts or not switches.enabled("layouts"):
        return computation
    sinking = _Sinking()
    for node in computation.nodes:
        sinking.add(node, node in starts)
    return with_stand_ins(computation, sinking.emit.nodes, sinking.made | sinking.last)


def with_stand_ins(old: Computation, nodes: Sequence[Node], new: dict[Node, Node]) -> Computation:
    """The run made of `nodes`. An op that lost its own is stood for by the op of its `new` one."""
    result = old.with_nodes(nodes)
    kept = {node.origin.name for node in result.nodes}
    pairs = ((before.origin.name, after.origin.name) for before, after in new.items())
    lost = {name: other for name, other in pairs if name not in kept and other != name}
    return replace(result, aliases={**old.aliases, **lost})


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


def _first(rank: int) -> Order:
    """The transpose that puts the channels first. Axis i is stored as axis `_first(rank)[i]`."""
    return (0, rank - 1, *range(1, rank - 1))


def _last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def _stored(per_axis: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(per_axis[axis] for axis in _last(len(per_axis)))


def _puts_channels_first(node: Node, images: set[Node]) -> bool:
    primitive, rank = node.primitive, node.type.rank
    if not isinstance(primitive, Transpose) or rank < 3 or node.inputs[0] not in images:
        return False
    return primitive.permutation == _first(rank) and _may_go(node, node.inputs[0])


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
    def __init__(self) -> None:
        self.emit = Builder()
        # Each old node's value: as the graph has it, and with the channels last.
        self.made: dict[Node, Node] = {}
        self.last: dict[Node, Node] = {}
        self._turned: dict[Node, Node] = {}

    def add(self, node: Node, starts: bool) -> None:
        primitive, inputs = node.primitive, node.inputs
        if primitive == Transpose(_last(node.type.rank)) and self._cancels(node):
            self.made[node] = self._channels_last(inputs[0], node.type.rank)
            return
        if starts:
            self.last[node] = self._as_written(inputs[0])
            return
        if any(x in self.last for x in inputs) and (turned := self._on_stored(node)):
            operands = [self._channels_last(x, node.type.rank) for x in inputs]
            self.emit.origin = node.origin
            self.last[node] = self.emit(turned, *operands)
            return
        written = tuple(map(self._as_written, inputs))
        self.made[node] = replace(node, inputs=written)
        self.emit.nodes.append(self.made[node])

    def _cancels(self, transpose: Node) -> bool:
        (x,) = transpose.inputs
        if x in self.last:
            return _may_go(transpose, self.last[x])
        is_spread = isinstance(x.primitive, Broadcast) or _is_spread(x, _DEEPEST_SPREAD)
        return is_spread and _may_go(transpose, x)

    def _on_stored(self, node: Node) -> Primitive | None:
        """The primitive that does the same with the channels last, if that moves less."""
        primitive, rank = node.primitive, node.type.rank
        match primitive:
            case Elementwise():
                leads = (x in self.last and x.type.shape == node.type.shape for x in node.inputs)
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

    def _as_written(self, node: Node) -> Node:
        if node not in self.made:
            self.emit.origin = node.origin
            self.made[node] = self._transposed(self.last[node], _first(node.type.rank))
        return self.made[node]

    def _channels_last(self, node: Node, rank: int) -> Node:
        """Its value as an operand of that rank, which it broadcasts to."""
        if node.type.rank == rank and (found := self.last.get(node) or self._turned.get(node)):
            return found
        if node.type.size == 1 and node.type.rank < rank:
            return self._as_written(node)
        shape = (1,) * (rank - node.type.rank) + node.type.shape
        if isinstance(node.primitive, Broadcast):
            small = self._channels_last(node.inputs[0], rank)
            self.emit.origin = node.origin
            return Broadcast(_stored(shape)).lower(self.emit, small)
        if node.type.rank == rank and _is_spread(node, _DEEPEST_SPREAD):
            operands = [self._channels_last(x, rank) for x in node.inputs]
            self.emit.origin = node.origin
            turned = self.emit(node.primitive, *operands)
        else:
            written = self._as_written(node)
            self.emit.origin = node.origin
            turned = self._transposed(Reshape(shape).lower(self.emit, written), _last(rank))
        if node.type.rank == rank:
            self._turned[node] = turned
        return turned

    def _transposed(self, x: Node, order: Order) -> Node:
        long = [axis for axis in order if x.type.shape[axis] != 1]
        if long == sorted(long):
            return Reshape(tuple(x.type.shape[axis] for axis in order)).lower(self.emit, x)
        return self.emit(Transpose(order), x)
