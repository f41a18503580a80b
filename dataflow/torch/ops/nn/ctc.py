"""Connectionist temporal classification (Graves et al., 2006), by its forward recursion."""

from __future__ import annotations

import math
from typing import Any

import torch

from dataflow.core.tensor import Tensor
from dataflow.layers.stepping import run_steps
from dataflow.ops.arrays import pad, stack
from dataflow.ops.control import checked, stop_gradient
from dataflow.ops.indexing.positions import counted, swapped, wide
from dataflow.ops.precision import as_type
from dataflow.ops.reductions import reduce_logsumexp, reduce_sum
from dataflow.ops.sizes import smaller
from dataflow.primitives import elementwise as each
from dataflow.primitives.boundary import CheckRange
from dataflow.primitives.elementwise import select
from dataflow.primitives.indexing import Gather
from dataflow.primitives.movement import Broadcast, sizes_of
from dataflow.primitives.scan import Scan
from dataflow.torch.ops.nn.losses import MEAN, SUM
from dataflow.torch.ops.nn.whole import WholeOperator

# The logarithm of no chance at all. It is finite, so that no gradient is NaN.
_NEVER = -1e30


def _losses(
    scores: Tensor,
    targets: Tensor,
    steps: Tensor,
    lengths: Tensor,
    blank: int,
    zero_infinity: bool,
) -> list[Tensor]:
    """`scores` is [time, batch, classes]. A state is a target's label, or the blank beside one."""
    time, _, classes = sizes_of(scores)
    steps = wide(checked(steps, CheckRange("Input length", time + 1)))
    lengths = wide(checked(lengths, CheckRange("Target length", sizes_of(targets)[-1] + 1)))
    # No path gives more labels than it has steps.
    states = counted(2 * smaller(sizes_of(targets)[-1], time) + 1)
    found = _labels_at(wide(targets), lengths, states // 2)
    ends = 2 * lengths[:, None]
    is_label = each.equal(states % 2, states._like(1)) & (states < ends)
    labels = checked(select(is_label, found, blank), CheckRange("Target", classes))
    may_skip = is_label & each.not_equal(labels, _shifted(labels, 2, -1))

    def step(emitted: Tensor, before: Tensor) -> tuple[Any, Tensor]:
        ways = [before, _shifted(before, 1), select(may_skip, _shifted(before, 2), _NEVER)]
        return (), reduce_logsumexp(stack(ways, -1), -1) + emitted

    emitted = swapped(Gather(2, 1)(swapped(scores, 0, 1), labels), 0, 1)
    first = select(states < 1, scores._like(0), _NEVER)
    live = counted(time)[:, None] < steps
    _, last = run_steps(
        step, select(emitted < _NEVER, _NEVER, emitted), Broadcast(sizes_of(labels))(first), live
    )
    losses = -reduce_logsumexp(select((states >= ends - 1) & (states <= ends), last, _NEVER), 1)
    # PyTorch's gradient has the probabilities added, which a `log_softmax` before it takes off.
    mass = reduce_sum(select(live[..., None], each.exp(scores), 0), [0, 2])
    losses += mass - stop_gradient(mass)
    is_impossible = (losses > -_NEVER / 2) | (lengths > steps)
    return [select(is_impossible, 0 if zero_infinity else math.inf, as_type(losses, scores.dtype))]


def _labels_at(targets: Tensor, lengths: Tensor, positions: Tensor) -> Tensor:
    """[batch, positions], from padded targets or from all of them end to end."""
    targets = pad(targets, [(0, 0)] * (targets._type.rank - 1) + [(0, 1)])
    if targets._type.rank == 2:
        return Gather(1)(targets, positions)
    return Gather(0)(targets, (Scan("sum", 0)(lengths) - lengths)[:, None] + positions)


def _shifted(x: Tensor, places: int, fill: float = _NEVER) -> Tensor:
    return pad(x, [(0, 0), (places, 0)], constant_values=fill)[:, :-places]


_CTC = WholeOperator(
    "ctc_loss", "int blank, bool zero_infinity", _losses, lambda x, *_: [x.new_empty(x.shape[1])]
)


def ctc_loss(
    scores: torch.Tensor,
    targets: torch.Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: int = MEAN,
    zero_infinity: bool = False,
) -> torch.Tensor:
    is_batched = scores.dim() == 3
    scores = scores if is_batched else scores.unsqueeze(1)
    steps, lengths = (
        torch.as_tensor(x).reshape(scores.shape[1]) for x in (input_lengths, target_lengths)
    )
    if not 0 <= blank < scores.shape[2]:
        raise RuntimeError(f"The blank label, {blank}, is not one of {scores.shape[2]} classes.")
    (losses,) = _CTC([scores, targets, steps, lengths], blank, zero_infinity)
    if reduction == MEAN:
        return (losses / lengths.clamp(min=1)).mean()
    return losses.sum() if reduction == SUM or not is_batched else losses
