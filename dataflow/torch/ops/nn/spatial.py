"""What the operators on signals, images and volumes share.

PyTorch has the channels first, and our kernels have them last. Each converter transposes on its way
in and out, and `passes/layouts.py` cancels those pairs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from dataflow import dtypes
from dataflow.core.tensor import Tensor
from dataflow.nn.windows import Windows
from dataflow.ops.arrays import channels_first, channels_last
from dataflow.ops.precision import as_type
from dataflow.ops.sizes import as_int
from dataflow.primitives.shaping import ExpandDims, Squeeze
from dataflow.torch.registry import Call

Ints = Sequence[int] | int


def spatial_rank(call: Call) -> int:
    """The number in a name such as `avg_pool2d_backward`."""
    return int(next(filter(str.isdigit, str(call.node.target))))


def per_axis(values: Any, rank: int) -> tuple[int, ...]:
    """One number stands for every axis."""
    listed = tuple(map(as_int, values if isinstance(values, Sequence) else [values]))
    return listed * rank if len(listed) == 1 else listed


def windows_of(taps: Sequence[Any], strides: Ints, padding: Ints, dilations: Ints = 1) -> Windows:
    """With no strides, windows lie side by side."""
    steps, pads, gaps = (per_axis(x, len(taps)) for x in (strides or taps, padding, dilations))
    return Windows(tuple(taps), steps, gaps, tuple((pad, pad) for pad in pads))


def floating(x: Tensor) -> Tensor:
    """Windows slide over floats only."""
    if x.dtype.is_floating:
        return x
    return as_type(x, dtypes.float32 if x.dtype.size <= 2 else dtypes.float64)


def to_images(x: Tensor, rank: int) -> Tensor:
    """A batch with the channels last, from one with them first or from a single example."""
    return channels_last(x if x._type.rank == rank + 2 else ExpandDims(0)(x))


def from_images(images: Tensor, like: Tensor) -> Tensor:
    """The reverse of `to_images(like)`."""
    x = channels_first(images)
    return x if x._type.rank == like._type.rank else Squeeze((0,))(x)


def on_images(x: Tensor, rank: int, apply: Callable[[Tensor], Tensor]) -> Tensor:
    return from_images(apply(to_images(x, rank)), x)
