"""Dropout."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from dataflow import dtypes
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.ops.composite import composite
from dataflow.ops.creation import convert_to_tensor
from dataflow.ops.precision import as_type, widened, working_type
from dataflow.ops.random import RandomBits, random_uniform
from dataflow.primitives.elementwise import Cast, Philox, select
from dataflow.primitives.movement import ReshapeLike, SizeOf, sizes_of
from dataflow.primitives.shaping import BroadcastLike, Identity


@composite("dropout")
def dropout(
    x: Any,
    keep_prob: Any = None,
    noise_shape: Any = None,
    seed: int | None = None,
    name: str | None = None,
    rate: Any = None,
) -> Tensor:
    """Zero each element with probability `rate` (or 1 - `keep_prob`), and scale up the rest."""
    if (keep_prob is None) == (rate is None):
        raise BadValueError("It takes one of `rate` and `keep_prob`.")
    values, keep = convert_to_tensor(x), 1 - rate if keep_prob is None else keep_prob
    if not isinstance(keep, Tensor) and not 0 < keep <= 1:
        raise BadValueError(f"The share to keep must lie in (0, 1], but it is {keep}.")
    # bfloat16 would round a share of 0.999 to 1.
    dtype = values.dtype if isinstance(keep, Tensor) else working_type(values.dtype)
    keep = widened(Identity(())(convert_to_tensor(keep, dtype)))
    if noise_shape is None and not values.shape:
        noise = ReshapeLike()(random_uniform([SizeOf()(values)], seed=seed), values)
    else:
        noise = random_uniform(_noise_sizes(values, noise_shape), seed=seed)
    kept = BroadcastLike()(noise < Cast(noise.dtype)(keep), values)
    return as_type(select(kept, widened(values) / keep, 0), values.dtype)


def _noise_sizes(values: Tensor, noise_shape: Any) -> Any:
    """`noise_shape`, with the size of `values` wherever it has None."""
    if noise_shape is None:
        return sizes_of(values)
    if not isinstance(noise_shape, list | tuple) or None not in noise_shape:
        return noise_shape
    own = sizes_of(values)
    return [
        own[axis - len(noise_shape)] if size is None else size
        for axis, size in enumerate(noise_shape)
    ]


class _SeededBits(RandomBits):
    def __init__(self, like: Tensor, seed: Tensor) -> None:
        super().__init__(sizes_of(like))
        self._seed = seed

    def words(self) -> Tensor:
        return Philox()(self._positions, self._seed._like(0), self._seed)


@dataclass(frozen=True)
class SeededDropout:
    """Dropout as a pure function of an int64 seed, so that a kernel can draw its mask again."""

    rate: float

    def __call__(self, x: Tensor, seed: Tensor) -> Tensor:
        is_kept = _SeededBits(x, seed).uniform(dtypes.float32) < 1 - self.rate
        return select(is_kept, x * (1 / (1 - self.rate) if self.rate < 1 else 0), 0)
