"""`scaled_dot_product_attention`, as our high-level op."""

from __future__ import annotations

from typing import Any

import torch

from dataflow.core.tensor import Tensor
from dataflow.nn.attention import Attention, default_scale
from dataflow.nn.regularization import SeededDropout
from dataflow.ops.precision import as_type, widened
from dataflow.torch.ops.nn.whole import WholeOperator
from dataflow.torch.symbols import surely_equal


def _attended(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    rate: float,
    is_causal: bool,
    scale: float | None,
) -> list[Tensor]:
    q, k, v = map(widened, (query, key, value))
    is_bias = mask is not None and not mask.dtype.is_bool
    attended = Attention(is_causal, dropout=SeededDropout(rate) if rate else None).apply(
        query=q,
        key=k,
        value=v,
        scale=as_type(default_scale(q) if scale is None else scale, q.dtype),
        bias=as_type(mask, q.dtype) if is_bias else None,
        mask=None if is_bias else mask,
        seed=seed,
    )
    return [as_type(attended.output, query.dtype)]


def _examples(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *others: Any) -> Any:
    """The strides decide which views a script may take, so they are those of PyTorch's result."""
    mask, _, rate, *_ = others
    is_fused = not rate and not (mask is not None and mask.requires_grad)
    if is_fused and surely_equal(query.shape[-1], value.shape[-1]):
        return [torch.empty_like(query)]
    return [query.new_empty((*query.shape[:-1], value.shape[-1]))]


_ATTENTION = WholeOperator(
    "attention", "float rate, bool is_causal, float? scale", _attended, _examples
)


def scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None = None,
    rate: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    operands = [query, key, value]
    if not _are_usual(operands, mask, rate, enable_gqa):
        return NotImplemented
    # Leading axes broadcast, except that grouped heads stay as few as they are.
    own = 3 if enable_gqa else 2
    batch = torch.broadcast_shapes(*(x.shape[:-own] for x in operands))
    operands = [_expanded(x, (*batch, *x.shape[-own:])) for x in operands]
    leading = operands[0].shape[:-1]
    if mask is not None:
        scores = (*leading, key.shape[-2])
        expanded = mask.expand(scores)  # It also checks the mask's shape.
        mask = _with_four_axes(expanded) if len(scores) > 4 else mask
    # Drawn like any other number, it is drawn again alike when a checkpoint recomputes it.
    seed = torch.randint(2**62, ()) if rate else None
    (result,) = _ATTENTION([*map(_with_four_axes, operands), mask, seed], rate, is_causal, scale)
    return result if len(leading) == 3 else result.reshape(*leading, value.shape[-1]).contiguous()


def _are_usual(
    operands: list[torch.Tensor], mask: torch.Tensor | None, rate: float, is_grouped: bool
) -> bool:
    """Any others are left to PyTorch, which has the errors for them."""
    query, key, value = operands
    if any(x.dim() < 2 + is_grouped or x.dtype != query.dtype for x in operands):
        return False
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, query.dtype):
        return False
    if is_grouped and any(query.shape[-3] % x.shape[-3] for x in (key, value)):
        return False
    fit = query.shape[-1] == key.shape[-1] and key.shape[-2] == value.shape[-2]
    return bool(fit) and query.is_floating_point() and 0 <= rate <= 1


def _expanded(x: torch.Tensor, shape: tuple[Any, ...]) -> torch.Tensor:
    is_same = x.dim() == len(shape) and all(map(surely_equal, x.shape, shape))
    return x if is_same else x.expand(shape)


def _with_four_axes(x: torch.Tensor) -> torch.Tensor:
    return x[(None,) * (4 - x.dim())] if x.dim() < 4 else x.flatten(0, -4)
