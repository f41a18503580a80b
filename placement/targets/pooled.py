"""A convolution and the 2 x 2 max-pool after it share kernels, forward and backward.

Backward, three in four of the outputs' gradients are zero. `read_winners` gives the convolution's
gradients the pool's own and its winners, so that the zeros are neither stored nor multiplied.
A GPU's tiles would multiply them all the same, so `unpooled_for_tiles` undoes that there.

Forward, `join_pools` stores only the pool. That is for CPUs: on a GPU each work-item's sums are of
pixels that lie in different windows.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dataflow import dtypes
from dataflow.core.shapes import Shape, TensorType
from dataflow.ir.nodes import Computation, Node
from dataflow.ir.patterns import op, rule
from dataflow.ir.rewriter import Rewriter, rewrite
from dataflow.primitives.base import Sharding
from dataflow.primitives.convolution import Conv, ConvFilterGrad, ConvInputGrad
from dataflow.primitives.elementwise import Cast, Elementwise, add, maximum
from dataflow.primitives.movement import Broadcast, Reshape
from dataflow.primitives.pooling import Pool, Pooling, PoolWinner, Unpool
from dataflow.primitives.sources import Constant, SizeConstant
from dataflow.primitives.window import Window
from dataflow.support import switches
from placement.fusion.kernel import Group
from placement.topology import Topology

# A CPU's work-item keeps a few padded rows of an image, and one output's filter, on its stack.
_MOST_STRIP_BYTES = 384 << 10
_MOST_FILTER_BYTES = 64 << 10
_WIDEST = 512
_FEWEST_OUTPUTS = 8
# The most sums that a list of non-zeros adds to at once: sixteen registers, less two.
MOST_RUN_VECTORS = 14
# With its sizes, a kernel must stay within the 128 parameters that every OpenCL device allows.
_MOST_NODES = 64


def _can_share_a_kernel(
    pooling: Pooling, window: Window, images: TensorType, filters: Shape
) -> bool:
    """Whether there are kernels that do both this pool and the convolution before it."""
    _, _, width, channels = images.shape
    width += sum(window.pads(images.shape[1:3], filters)[1])
    pixel = (channels + 16) * max(images.dtype.size, 4)
    return (
        pooling.taps == pooling.window.strides == (2, 2)
        and pooling.window.dilations == window.strides == window.dilations == (1, 1)
        and pooling.window.padding in ("SAME", "VALID", ((0, 0), (0, 0)))
        and channels == filters[2]
        and filters[3] >= _FEWEST_OUTPUTS
        and width <= _WIDEST
        and (filters[0] + 1) * (width + 1) * pixel <= _MOST_STRIP_BYTES
        and filters[0] * filters[1] * pixel <= _MOST_FILTER_BYTES
    )


@dataclass(frozen=True)
class PooledInputGrad(ConvInputGrad):
    """(the pool's gradient, filters, winners) -> the images' gradient."""

    def infer(self, *operands: TensorType) -> TensorType:
        pooled, filters, _ = self.as_summed(operands)
        return pooled.with_shape((pooled.shape[0], *self.image, filters.shape[2]))

    def evaluate(self, *operands: np.ndarray) -> Any:
        pooled, filters, winners = operands
        size = self.window.output(self.image, filters.shape)
        return super().evaluate(_unpooled(pooled, winners, size), filters)

    def flops(self, result: TensorType, *operands: TensorType) -> int:
        pooled, filters, _ = operands
        size = self.window.output(self.image, filters.shape)
        return super().flops(result, _unpooled_type(pooled, size), filters)

    def shardings(self, result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
        yield Sharding((0, None, 0), 0)
        yield Sharding((3, 3, 3), add)
        yield Sharding((None, 2, None), 3)

    @staticmethod
    def packed_bytes(filters: TensorType) -> int:
        """A CPU pads each row of taps to whole vectors, and then to equal panels of them."""
        height, width, channels, outputs = filters.shape
        run = width * channels + 16
        itemsize = max(filters.dtype.size, 4)
        return height * outputs * (run + run // (MOST_RUN_VECTORS // 2) + 32) * itemsize


@dataclass(frozen=True)
class PooledFilterGrad(ConvFilterGrad):
    """(images, the pool's gradient, winners) -> the filters' gradient."""

    def infer(self, *operands: TensorType) -> TensorType:
        images, pooled, _ = self.as_summed(operands)
        return pooled.with_shape((*self.taps, images.shape[3], pooled.shape[3]))

    def evaluate(self, *operands: np.ndarray) -> Any:
        images, pooled, winners = operands
        size = self.window.output(images.shape[1:3], self.taps)
        return super().evaluate(images, _unpooled(pooled, winners, size))

    def flops(self, result: TensorType, *operands: TensorType) -> int:
        images, pooled, _ = operands
        size = self.window.output(images.shape[1:3], self.taps)
        return super().flops(result, images, _unpooled_type(pooled, size))

    def shardings(self, result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
        yield Sharding((0, 0, 0), add)
        yield Sharding((None, 3, 3), 3)
        yield Sharding((3, None, None), 2)


def _unpooled_type(pooled: TensorType, size: Shape) -> TensorType:
    return pooled.with_shape((pooled.shape[0], *size, pooled.shape[3]))


def _unpooled(pooled: np.ndarray, winners: np.ndarray, size: Shape) -> Any:
    return _unpool(pooled.shape, size).evaluate(pooled, winners)


def _unpool(pooled: Shape, size: Shape) -> Unpool:
    """A last odd row or column is either left out of the pool, or pooled with padding."""
    down, across = ((0, max(2 * pooled[1 + axis] - size[axis], 0)) for axis in (0, 1))
    return Unpool(Window((2, 2), (down, across)), (2, 2), size)


@rule(op((ConvInputGrad, ConvFilterGrad), "first", "second"), switch="pooled_convolutions")
def read_winners(emit: Rewriter, node: Node, first: Node, second: Node) -> Node | None:
    gradient = node.primitive
    pooled: ConvInputGrad | ConvFilterGrad
    if isinstance(gradient, ConvInputGrad):
        unpool, images, filters = first, node.type, second.type
        pooled = PooledInputGrad(gradient.window, gradient.image, wide_result=gradient.wide_result)
    else:
        assert isinstance(gradient, ConvFilterGrad)
        unpool, images, filters = second, first.type, node.type
        pooled = PooledFilterGrad(gradient.window, gradient.taps, wide_result=gradient.wide_result)
    if (
        not isinstance(unpool.primitive, Unpool)
        or [x.type.dtype for x in unpool.inputs[1:]] != [dtypes.uint8]
        or not emit.may_absorb(unpool)
    ):
        return None
    if not _can_share_a_kernel(unpool.primitive, gradient.window, images, filters.shape):
        return None
    small, winners = unpool.inputs
    operands = (small, second) if isinstance(pooled, ConvInputGrad) else (first, small)
    return emit(pooled, *operands, winners)


def unpooled_for_tiles(placed: Computation, topology: Topology) -> Computation:
    return unpooled(placed, lambda node: topology.devices[node.device or 0].schedule == "gpu")


def unpooled(computation: Computation, where: Callable[[Node], bool]) -> Computation:
    """Those of the pooled gradients read an `Unpool` again."""
    # A convolution's two gradients share one.
    made: dict[object, Node] = {}

    def is_chosen(node: Node) -> bool:
        return isinstance(node.primitive, PooledInputGrad | PooledFilterGrad) and where(node)

    @rule(op((PooledInputGrad, PooledFilterGrad), "first", "second", "winners", where=is_chosen))
    def undo(emit: Rewriter, node: Node, first: Node, second: Node, winners: Node) -> Node:
        def whole(small: Node, size: Shape) -> Node:
            if (key := (small, winners, size, node.device)) not in made:
                dtype = small.type.dtype
                wide = Cast(dtypes.float32 if dtype.is_half else dtype).lower(emit, small)
                spread = emit(_unpool(small.type.shape, size), wide, winners)
                made[key] = Cast(dtype).lower(emit, spread)
            return made[key]

        gradient = node.primitive
        assert isinstance(gradient, PooledInputGrad | PooledFilterGrad)
        window, wide_result = gradient.window, gradient.wide_result
        if isinstance(gradient, PooledInputGrad):
            grad = whole(first, window.output(gradient.image, second.type.shape))
            return emit(
                ConvInputGrad(window, gradient.image, wide_result=wide_result), grad, second
            )
        grad = whole(second, window.output(first.type.shape[1:3], gradient.taps))
        return emit(ConvFilterGrad(window, gradient.taps, wide_result=wide_result), first, grad)

    return rewrite(computation, undo) if any(map(is_chosen, computation.nodes)) else computation


def join_pools(groups: list[Group], computation: Computation, topology: Topology) -> list[Group]:
    """The joined group takes the pool's place in the order."""
    if not (switches.enabled("fusion") and switches.enabled("pooled_convolutions")):
        return groups
    makers = {
        group.outputs[0]: group
        for group in groups
        if len(group.outputs) == 1 and any(isinstance(x.primitive, Conv) for x in group.nodes)
    }
    if not makers:
        return groups
    consumers, holders = computation.consumers(), defaultdict(list)
    for group in groups:
        for node in group.nodes:
            holders[node].append(group)
    replaced: dict[Group, Group | None] = {}
    for value, first in makers.items():
        readers = {group for node in consumers[value] for group in holders[node] or [first]}
        second = readers.pop()
        if readers or first is second or second in replaced or first in replaced:
            continue
        on_cpu = first.device == second.device and topology.devices[first.device].kind == "CPU"
        if on_cpu and (joined := _joined(first, second)):
            replaced[first], replaced[second] = None, joined
    return [kept for group in groups if (kept := replaced.get(group, group))]


def _joined(first: Group, second: Group) -> Group | None:
    nodes = tuple(dict.fromkeys(first.nodes + second.nodes))
    pools = [node for node in second.nodes if isinstance(node.primitive, Pooling)]
    convolution = next(node for node in first.nodes if isinstance(node.primitive, Conv))
    if len(nodes) > _MOST_NODES or not pools or not all(_suits(x, convolution) for x in pools):
        return None
    if len({(node.inputs, node.type.shape) for node in pools}) > 1:
        return None
    # Whatever depends on the convolution is wanted at one pixel, before the pool or after it.
    before, after = {convolution}, set(pools)
    for node in nodes:
        sides = [side for side in (before, after) if not side.isdisjoint(node.inputs)]
        if node in pools:
            fits = sides == [before]
        elif sides:
            same = all(x.type.shape == node.type.shape for x in node.inputs if x in sides[0])
            fits = len(sides) == 1 and isinstance(node.primitive, Elementwise) and same
            sides[0].add(node)
        else:
            simple = isinstance(
                node.primitive, Elementwise | Broadcast | Reshape | Constant | SizeConstant
            )
            fits = simple or node in first.nodes
        if not fits:
            return None
    if not after.issuperset(second.outputs):
        return None
    inputs = dict.fromkeys(x for x in first.inputs + second.inputs if x not in nodes)
    return Group(first.device, tuple(inputs), nodes, second.outputs)


def _suits(pool: Node, convolution: Node) -> bool:
    pooling, conv, (images, filters) = pool.primitive, convolution.primitive, convolution.inputs
    assert isinstance(pooling, Pooling) and isinstance(conv, Conv)
    is_maximum = isinstance(pooling, Pool) and pooling.combine is maximum
    return (
        (is_maximum or isinstance(pooling, PoolWinner))
        and pool.inputs[0].type == convolution.type
        and _can_share_a_kernel(pooling, conv.window, images.type, filters.type.shape)
    )
