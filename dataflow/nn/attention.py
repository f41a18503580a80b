"""Scaled dot-product attention."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from dataflow import dtypes
from dataflow.core.tensor import Tensor
from dataflow.dtypes import DType
from dataflow.errors import BadValueError
from dataflow.ir.high_level import HighLevelOp
from dataflow.nn.regularization import dropout
from dataflow.ops.arrays import transpose
from dataflow.ops.composite import composite
from dataflow.ops.control import stop_gradient
from dataflow.ops.creation import convert_to_tensor, convert_together
from dataflow.ops.indexing.positions import counted
from dataflow.ops.precision import as_type, widened
from dataflow.ops.reductions import reduce_max, reduce_sum
from dataflow.primitives import elementwise as each
from dataflow.primitives.elementwise import select
from dataflow.primitives.matmul import MatMul
from dataflow.primitives.movement import Reshape, sizes_of
from dataflow.primitives.shaping import BroadcastLike, ExpandDims, provided_equal

# It swaps the length and the heads, either way.
HEADS_FIRST = [0, 2, 1, 3]


@composite("attention", flash_attention=None)
def dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    scale: Any = None,
    is_causal: bool = False,
    *,
    attn_logits_soft_cap: float | None = None,
    dropout_rate: Any = None,
    seed: int | None = None,
    name: str | None = None,
) -> Tensor:
    """`softmax(scale * query @ key.T + bias) @ value`, for each head.

    `query` is [batch, targets, heads, depth]; `key` and `value` are [batch, sources, heads, depth],
    and may have fewer heads, each shared by a group of the query's. `bias` and the boolean `mask`
    broadcast to [batch, heads, targets, sources]. With `is_causal`, target i sees sources 0 to i.
    A target that may see nothing gives zeros. `scale` is `1 / sqrt(depth)` unless given.
    """
    q, k, v = convert_together(query, key, value)
    if any(x._type.rank != 4 for x in (q, k, v)):
        raise BadValueError("The query, key and value are each [batch, length, heads, depth].")
    dtype = q.dtype
    q, k, v = (widened(transpose(x, HEADS_FIRST)) for x in (q, k, v))
    scale = default_scale(q) if scale is None else scale
    drops = isinstance(dropout_rate, Tensor) or dropout_rate
    drop = partial(dropout, rate=dropout_rate, seed=seed) if drops else None
    attended = Attention(is_causal, attn_logits_soft_cap, dropout=drop).apply(
        query=q,
        key=k,
        value=v,
        scale=as_type(scale, q.dtype),
        bias=None if bias is None else as_type(bias, q.dtype),
        mask=None if mask is None else as_type(convert_to_tensor(mask), dtypes.bool),
    )
    return transpose(as_type(attended.output, dtype), HEADS_FIRST)


def default_scale(query: Tensor) -> Tensor | float:
    depth = sizes_of(query)[-1]
    return max(depth, 1) ** -0.5 if isinstance(depth, int) else as_type(depth, query.dtype) ** -0.5


class Attended(NamedTuple):
    output: Tensor
    # The rest are [batch, heads, targets, sources]: the softmax, and the logits on their way to it.
    weights: Tensor
    scaled: Tensor
    capped: Tensor
    masked: Tensor


@dataclass(frozen=True)
class Attention(HighLevelOp):
    """The query, key, value and output are [batch, heads, length, depth]."""

    is_causal: bool = False
    soft_cap: float | None = None
    softmax_dtype: DType | None = None
    # What the weights go through before they meet the values. It is also given any `seed` operand.
    dropout: Callable[..., Tensor] | None = None

    def build(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: Tensor | None = None,
        bias: Tensor | None = None,
        mask: Tensor | None = None,
        seed: Tensor | None = None,
    ) -> Attended:
        product, cap = _by_groups(MatMul(False, True), query, key), self.soft_cap
        scaled = product if scale is None else product * scale
        logits = capped = each.tanh(scaled / cap) * cap if cap else scaled
        if bias is not None:
            logits += BroadcastLike()(bias, logits)
        if mask is not None:
            logits = select(BroadcastLike()(mask, logits), logits, -math.inf)
        if self.is_causal:
            targets, sources = map(counted, sizes_of(logits)[-2:])
            logits = select(sources <= ExpandDims(1)(targets), logits, -math.inf)
        wide = as_type(logits, self.softmax_dtype or query.dtype)
        weights = as_type(safe_softmax(wide), query.dtype)
        seeds = () if seed is None else (seed,)
        kept = self.dropout(weights, *seeds) if self.dropout else weights
        return Attended(_by_groups(MatMul(), kept, value), weights, scaled, capped, logits)


def safe_softmax(logits: Tensor, axis: int = -1) -> Tensor:
    """The floors give a row that is all -inf weights of zero. Any other row sums to 1 or more."""
    largest = each.maximum(reduce_max(logits, axis, keepdims=True), logits._like(logits.dtype.min))
    weights = each.exp(logits - stop_gradient(largest))
    return weights / each.maximum(reduce_sum(weights, axis, keepdims=True), logits._like(0.5))


def _by_groups(product: MatMul, x: Tensor, shared: Tensor) -> Tensor:
    """A product for each head. Heads that share keys or values make one taller product of them."""
    (batch, heads, length, depth), groups = sizes_of(x), sizes_of(shared)[1]
    if isinstance(heads, int) and heads == groups:
        return product(x, shared)
    message = "The query has {} heads, which is no multiple of the keys' or values'."
    x = provided_equal(x, heads, heads // groups * groups, message)
    tall = product(Reshape((batch, groups, heads // groups * length, depth))(x), shared)
    batch, _, _, width = sizes_of(tall)
    return Reshape((batch, heads, length, width))(tall)
