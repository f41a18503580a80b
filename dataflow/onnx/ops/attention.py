"""Attention."""

from __future__ import annotations

import math
from functools import reduce
from typing import Literal

import dataflow as df
from dataflow.core.shapes import Size
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.nn.attention import Attention
from dataflow.onnx.ops.normalization import StashType
from dataflow.onnx.registry import converts
from dataflow.ops.indexing.positions import counted, merged, swapped
from dataflow.ops.precision import as_type, widened
from dataflow.primitives.elementwise import logical_and
from dataflow.primitives.movement import Reshape, sizes_of


def _in_heads(x: Tensor, heads: int | None) -> Tensor:
    """As [batch, heads, length, depth]."""
    if x._type.rank == 4:
        return x
    if x._type.rank != 3 or not heads:
        raise BadValueError("It takes four axes, or three and the numbers of heads.")
    batch, length, width = sizes_of(x)
    return swapped(Reshape((batch, length, heads, width // heads))(x), 1, 2)


def _lengthened(mask: Tensor, sources: Size) -> Tensor:
    """A mask that is too short hides the rest."""
    missing = sources - sizes_of(mask)[-1]
    if isinstance(missing, int) and not missing:
        return mask
    pads = [*[(0, 0)] * (mask._type.rank - 1), (0, missing)]
    return df.pad(mask, pads, constant_values=0 if mask.dtype.is_bool else -math.inf)


@converts("Attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int,
    softcap: float,
    qk_matmul_output_mode: Literal[0, 1, 2, 3],
    scale: float | None = None,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    softmax_precision: StashType = 1,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> list[Tensor]:
    q = widened(_in_heads(query, q_num_heads))
    k, v = _in_heads(key, kv_num_heads), _in_heads(value, kv_num_heads)
    _, _, targets, depth = sizes_of(q)
    # Where the first query stands among the keys.
    offset: Size = 0
    if past_key is not None and past_value is not None:
        k, v = df.concat([past_key, k], 2), df.concat([past_value, v], 2)
        offset = sizes_of(past_key)[2]
    elif past_key is not None or past_value is not None:
        raise BadValueError("It takes both past keys and past values, or neither.")
    factor = df.rsqrt(df.cast(depth, q.dtype)) if scale is None else scale

    sources, allowed = counted(sizes_of(k)[2]), []
    if lengths is not None:
        ends = lengths[:, None, None, None]
        allowed.append(sources < ends)
        offset = ends - targets if past_key is None else offset
    ahead = sources - (counted(targets)[:, None] + offset)
    if is_causal or right_window_size >= 0:
        allowed.append(ahead <= (0 if is_causal else right_window_size))
    if left_window_size >= 0:
        allowed.append(ahead >= -left_window_size)
    bias = None
    if mask is not None and mask.dtype.is_bool:
        allowed.append(_lengthened(mask, sizes_of(k)[2]))
    elif mask is not None:
        bias = _lengthened(as_type(mask, q.dtype), sizes_of(k)[2])

    precision = df.float64 if softmax_precision == 11 else None
    attended = Attention(False, softcap if softcap > 0 else None, precision).apply(
        query=q,
        key=as_type(k, q.dtype),
        value=as_type(v, q.dtype),
        scale=as_type(factor, q.dtype),
        bias=bias,
        mask=reduce(logical_and, allowed) if allowed else None,
    )
    result = as_type(attended.output, query.dtype)
    result = merged(swapped(result, 1, 2), 2, 4) if query._type.rank == 3 else result
    shown = attended.scaled, attended.capped, attended.masked, attended.weights
    return [result, k, v, as_type(shown[qk_matmul_output_mode], query.dtype)]
