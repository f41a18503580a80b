"""The negative log-likelihood, which `cross_entropy` ends in.

A row's target is picked by a comparison, and not by a gather or a scatter. So the loss and its
gradient join the kernel of the `log_softmax` before them.
"""

from __future__ import annotations

from typing import Any

from dataflow.core.shapes import Size
from dataflow.core.tensor import Tensor
from dataflow.ops.arrays import one_hot
from dataflow.ops.control import checked
from dataflow.ops.indexing.positions import as_position, wide
from dataflow.ops.precision import as_type, widened
from dataflow.ops.reductions import reduce_sum
from dataflow.primitives import elementwise as each
from dataflow.primitives.boundary import CheckRange
from dataflow.primitives.elementwise import select
from dataflow.primitives.indexing import Gather
from dataflow.primitives.movement import Reshape, sizes_of
from dataflow.primitives.shaping import ExpandDims
from dataflow.torch.registry import Call, converts

# PyTorch's numbers for `reduction`.
NONE, MEAN, SUM = range(3)


class _Targets:
    def __init__(self, scores: Tensor, given: Tensor, weight: Tensor | None, ignored: Size) -> None:
        self.axis = min(scores._type.rank - 1, 1)
        classes, dtype = sizes_of(scores)[self.axis], widened(scores).dtype
        targets = wide(given if self.axis else Reshape(())(given))
        self.is_kept = each.not_equal(targets, as_position(ignored))
        labels = checked(select(self.is_kept, targets, 0), CheckRange("Target", classes))
        self.is_label = one_hot(labels, classes, True, False, self.axis)
        self.weights = as_type(self.is_kept, dtype)
        if weight is not None:
            self.weights = select(self.is_kept, Gather(0)(as_type(weight, dtype), labels), 0)

    def weighted(self, x: Tensor) -> Tensor:
        """Minus `x` times each target's weight. An ignored one gives zero, whatever `x` holds."""
        return select(self.is_kept, -x * self.weights, 0)


@converts("nll_loss_forward", "nll_loss2d_forward")
def nll_loss(
    call: Call, scores: Tensor, given: Tensor, weight: Tensor | None, reduction: int, ignored: Size
) -> list[Any]:
    targets = _Targets(scores, given, weight, ignored)
    picked = reduce_sum(select(targets.is_label, widened(scores), 0), targets.axis)
    losses, total_weight = targets.weighted(picked), reduce_sum(targets.weights)
    if reduction == NONE:
        return [losses, 0 if targets.axis else total_weight]
    total = reduce_sum(losses)
    return [total / total_weight if reduction == MEAN else total, total_weight]


@converts("nll_loss_backward", "nll_loss2d_backward")
def nll_loss_backward(
    call: Call,
    grad: Tensor,
    scores: Tensor,
    given: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: Size,
    total_weight: Tensor,
) -> Tensor:
    targets = _Targets(scores, given, weight, ignored)
    share = widened(grad) / widened(total_weight) if reduction == MEAN else widened(grad)
    return select(targets.is_label, ExpandDims(targets.axis)(targets.weighted(share)), 0)
