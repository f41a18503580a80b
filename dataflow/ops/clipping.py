"""Clipping by norms. An IndexedSlices stays one, and its norm is that of the dense tensor."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from dataflow.core.sparse import IndexedSlices
from dataflow.core.tensor import Tensor
from dataflow.ops.composite import composite
from dataflow.ops.creation import constant, convert_to_tensor
from dataflow.ops.math import add_n, square, values_of, with_values
from dataflow.ops.precision import as_type, float_for, widened
from dataflow.ops.reductions import reduce_euclidean_norm, reduce_sum
from dataflow.primitives import elementwise as each
from dataflow.primitives.elementwise import select


def _elements(t: Any) -> Tensor:
    """In the working type. A row that was looked up twice counts as its sum."""
    wide = widened(values_of(t))
    return t._totals(wide) if isinstance(t, IndexedSlices) else wide


def _factor(norm: Tensor, clip_norm: Any) -> Tensor:
    limit = as_type(clip_norm, norm.dtype)
    return select(norm <= limit, 1, limit / select(norm <= limit, 1, norm))


def _times(t: Any, factor: Any) -> Any:
    def scaled(x: Tensor) -> Tensor:
        wide = widened(x)
        return as_type(wide * as_type(factor, wide.dtype), x.dtype)

    return with_values(t, scaled)


@composite("clip_by_norm")
def clip_by_norm(t: Any, clip_norm: Any, axes: Any = None, name: str | None = None) -> Any:
    """Scale `t` down until its L2 norm along `axes` is at most `clip_norm`."""
    elements = _elements(t)
    norm = reduce_euclidean_norm(elements, axes, keepdims=True)
    scaled = elements * _factor(norm, clip_norm)
    return with_values(t, lambda x: as_type(scaled, x.dtype))


@composite("global_norm")
def global_norm(t_list: Iterable[Any], name: str | None = None) -> Tensor:
    """The L2 norm of all the tensors together. A None among them is passed over."""
    values = [_elements(t) for t in t_list if t is not None]
    if not values:
        return constant(0.0)
    working = float_for(max((x.dtype for x in values), key=lambda dtype: dtype.size))
    return each.sqrt(add_n([as_type(reduce_sum(square(x)), working) for x in values]))


@composite("clip_by_global_norm")
def clip_by_global_norm(
    t_list: Iterable[Any], clip_norm: Any, use_norm: Any = None, name: str | None = None
) -> tuple[list[Any], Tensor]:
    """The tensors, scaled alike until their global norm is at most `clip_norm`, and that norm.

    If the norm is not finite, they all become NaN.
    """
    tensors = list(t_list)
    norm = global_norm(tensors) if use_norm is None else convert_to_tensor(use_norm)
    factor = _factor(norm, clip_norm) + (norm - norm)
    return [None if t is None else _times(t, factor) for t in tensors], norm
