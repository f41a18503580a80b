"""Pooling. Padding never counts, and a maximum's gradient goes to the first element that has it."""

from __future__ import annotations

import math
from functools import reduce
from typing import Any

from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.nn.sliding import Sliding, each_plane, in_plane
from dataflow.ops.composite import composite, declared
from dataflow.ops.creation import convert_to_tensor, ones
from dataflow.ops.precision import as_type, widened
from dataflow.ops.sizes import as_axes
from dataflow.primitives import elementwise as each
from dataflow.primitives.elementwise import Function
from dataflow.primitives.movement import sizes_of
from dataflow.primitives.pooling import Pool
from dataflow.primitives.reduction import identity_of


def combined(x: Tensor, sliding: Sliding, taps: tuple[int, ...], combine: Function) -> Tensor:
    over_images = Pool(sliding.window, in_plane(taps, 1), combine)
    if sliding.layout.rank < 3:
        return over_images(x)
    pooled = each_plane(x, over_images)
    return reduce(combine, sliding.planes(pooled, taps[0], identity_of(combine, x.dtype)))


def _maximum(x: Tensor, sliding: Sliding, taps: tuple[int, ...]) -> Tensor:
    return combined(x, sliding, taps, each.maximum)


def _mean(x: Tensor, sliding: Sliding, taps: tuple[int, ...]) -> Tensor:
    total = combined(widened(x), sliding, taps, each.add)
    if sliding.padding == "VALID":
        return as_type(total / math.prod(taps), x.dtype)
    inside = ones([1, *sizes_of(x)[1:-1], 1], total.dtype)
    return as_type(total / combined(inside, sliding, taps, each.add), x.dtype)


_KINDS = {"MAX": _maximum, "AVG": _mean}


def _pooled(kind: str, x: Any, ksize: Any, sliding: Sliding) -> Tensor:
    taps = sliding.layout.numbers("ksize", ksize)
    return sliding.layout.around(convert_to_tensor(x), lambda x: _KINDS[kind](x, sliding, taps))


def _pooling(public: str, kind: str, rank: int | None) -> Any:
    def op(
        value: Any,
        ksize: Any,
        strides: Any,
        padding: Any,
        data_format: str | None = None,
        name: str | None = None,
    ) -> Tensor:
        x = convert_to_tensor(value)
        axes = rank or (2 if x._type.shape is None else x._type.rank - 2)
        return _pooled(kind, x, ksize, Sliding.parse(axes, strides, padding, 1, data_format))

    operands = {None: "signals, images or volumes", 1: "signals", 2: "images", 3: "volumes"}[rank]
    result = {"MAX": "maximum", "AVG": "mean"}[kind]
    doc = f"The {result} of each window over {operands}. Padding does not count."
    return declared(op, public, doc, f"{kind.title()}Pool", input="value")


max_pool, avg_pool = _pooling("max_pool", "MAX", None), _pooling("avg_pool", "AVG", None)
max_pool1d, avg_pool1d = _pooling("max_pool1d", "MAX", 1), _pooling("avg_pool1d", "AVG", 1)
max_pool2d, avg_pool2d = _pooling("max_pool2d", "MAX", 2), _pooling("avg_pool2d", "AVG", 2)
max_pool3d, avg_pool3d = _pooling("max_pool3d", "MAX", 3), _pooling("avg_pool3d", "AVG", 3)


@composite("pool", dilations="dilation_rate")
def pool(
    input: Any,
    window_shape: Any,
    pooling_type: str,
    padding: Any,
    dilation_rate: Any = None,
    strides: Any = None,
    name: str | None = None,
    data_format: str | None = None,
) -> Tensor:
    """The "MAX" or "AVG" of each window, which has one size for each spatial axis."""
    if pooling_type not in _KINDS:
        raise BadValueError(f"`pooling_type` is 'MAX' or 'AVG', not {pooling_type!r}.")
    rank = len(as_axes(window_shape) or ())
    sliding = Sliding.parse(rank, strides, padding, dilation_rate, data_format)
    return _pooled(pooling_type, input, window_shape, sliding)
