"""Scaled dot-product attention."""

from __future__ import annotations

import math
from typing import Any

from dataflow import dtypes
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.nn.regularization import dropout
from dataflow.ops.arrays import counting, transpose
from dataflow.ops.composite import composite
from dataflow.ops.control import stop_gradient
from dataflow.ops.creation import convert_to_tensor, convert_together
from dataflow.ops.precision import as_type, widened
from dataflow.ops.reductions import reduce_max, reduce_sum
from dataflow.primitives import elementwise as each
from dataflow.primitives.elementwise import select
from dataflow.primitives.matmul import MatMul
from dataflow.primitives.movement import Broadcast, Reshape, sizes_of
from dataflow.primitives.shaping import BroadcastLike, ExpandDims, provided_equal

_HEADS_FIRST = [0, 2, 1, 3]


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
    _, _, heads, depth = sizes_of(q)
    logits = MatMul(False, True)(widened(transpose(q, _HEADS_FIRST)), _for_each_head(k, heads))
    if scale is None:
        is_known = isinstance(depth, int)
        scale = max(depth, 1) ** -0.5 if is_known else as_type(depth, logits.dtype) ** -0.5
    logits *= as_type(scale, logits.dtype)
    if attn_logits_soft_cap:
        logits = each.tanh(logits / attn_logits_soft_cap) * attn_logits_soft_cap
    if bias is not None:
        logits += BroadcastLike()(as_type(bias, logits.dtype), logits)
    weights = attention_weights(logits, mask, is_causal)
    if isinstance(dropout_rate, Tensor) or dropout_rate:
        weights = dropout(weights, rate=dropout_rate, seed=seed)
    return transpose(as_type(MatMul()(weights, _for_each_head(v, heads)), q.dtype), _HEADS_FIRST)


def attention_weights(logits: Tensor, mask: Any = None, is_causal: bool = False) -> Tensor:
    """The softmax of [..., targets, sources] over the sources that each target may see."""
    if mask is not None:
        allowed = as_type(convert_to_tensor(mask), dtypes.bool)
        logits = select(BroadcastLike()(allowed, logits), logits, -math.inf)
    if is_causal:
        targets, sources = map(counting, sizes_of(logits)[-2:])
        logits = select(sources <= ExpandDims(1)(targets), logits, -math.inf)
    # The floors give a row that is all -inf weights of zero. Any other row sums to 1 or more.
    largest = each.maximum(reduce_max(logits, -1, keepdims=True), logits._like(logits.dtype.min))
    weights = each.exp(logits - stop_gradient(largest))
    return weights / each.maximum(reduce_sum(weights, -1, keepdims=True), logits._like(0.5))


def _for_each_head(x: Tensor, heads: Any) -> Tensor:
    """Keys or values as [batch, heads, sources, depth]."""
    x = widened(transpose(x, _HEADS_FIRST))
    batch, groups, *rest = sizes_of(x)
    if isinstance(heads, int) and heads == groups:
        return x
    complaint = "The query has {} heads, which is no multiple of the keys' or values'."
    x = provided_equal(x, heads, heads // groups * groups, complaint)
    repeated = Broadcast((batch, groups, heads // groups, *rest))(ExpandDims(2)(x))
    return Reshape((batch, heads, *rest))(repeated)
