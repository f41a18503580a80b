"""Moves work on a max-pool's gradient to the small side of the pool."""

from __future__ import annotations

from dataflow.ir.nodes import Node
from dataflow.ir.patterns import Rule, op, rule, scalar
from dataflow.ir.rewriter import Rewriter
from dataflow.primitives import elementwise
from dataflow.primitives.elementwise import Select
from dataflow.primitives.pooling import Pool, PoolWinner, Unpool
from dataflow.primitives.reduction import Reduce

_UNPOOLED = op(Unpool, "pooled", "winners", name="grad")
_FLOOR, _ZERO = scalar(name="floor"), scalar(0, name="zero")


def _mask_before_unpooling(
    emit: Rewriter,
    node: Node,
    floor: Node,
    images: Node,
    grad: Node,
    pooled: Node,
    winners: Node,
    zero: Node,
) -> Node | None:
    """ReLU's gradient under a max-pool's. A winner is positive just when its maximum is."""
    unpool, (mask, *branches) = grad.primitive, node.inputs
    assert isinstance(unpool, Unpool)
    is_of_images = winners.primitive == PoolWinner(unpool.window, unpool.taps)
    if not is_of_images or winners.inputs != (images,) or floor.type.rank or zero.type.rank:
        return None
    maxima = emit(Pool(unpool.window, unpool.taps, elementwise.maximum), images)
    small_mask = emit(mask.primitive, *(maxima if x is images else x for x in mask.inputs))
    masked = emit(Select(), small_mask, *(pooled if x is grad else x for x in branches))
    return emit(unpool, masked, winners)


@rule(op(Reduce, _UNPOOLED))
def sum_before_unpooling(
    emit: Rewriter, node: Node, grad: Node, pooled: Node, winners: Node
) -> Node | None:
    """A bias's gradient under a max-pool's. Unpadded, each element lands on one pixel."""
    reduce, unpool = node.primitive, grad.primitive
    assert isinstance(reduce, Reduce) and isinstance(unpool, Unpool)
    has_padding = unpool.window.pads(unpool.image, unpool.taps) != ((0, 0), (0, 0))
    sums_pixels = reduce.combine is elementwise.add and {1, 2} <= set(reduce.axes)
    return reduce.lower(emit, pooled) if sums_pixels and not has_padding else None


# The second is PyTorch's form, which differs where the images are NaN.
_RELU_GRADIENTS = (
    op(Select, op(elementwise.less, _FLOOR, "images"), _UNPOOLED, _ZERO),
    op(Select, op(elementwise.less_equal, "images", _FLOOR), _ZERO, _UNPOOLED),
)

RULES = *(Rule(x, _mask_before_unpooling) for x in _RELU_GRADIENTS), sum_before_unpooling
