"""Layers that make one tensor of a list."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any, ClassVar

from dataflow import dtypes
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.layers.base import Layer
from dataflow.layers.masks import mask_of
from dataflow.ops.arrays import concat, expand_dims
from dataflow.ops.creation import convert_to_tensor, ones_like
from dataflow.ops.math import where_v2


class _Merge(Layer):
    _casts: ClassVar[bool] = False

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        if mask is None or any(each is None for each in mask):
            return None
        return reduce(lambda a, b: a | b, mask)

    def _parts(self, inputs: Any) -> list[Tensor]:
        if not isinstance(inputs, list | tuple) or not inputs:
            raise BadValueError(f"'{self.name}' takes a list of tensors, not {inputs!r:.80}.")
        return [convert_to_tensor(x) for x in inputs]

    def _lined_up(self, inputs: Any) -> list[Tensor]:
        """One of lower rank gains axes after its first, so that rows meet rows."""
        parts = self._parts(inputs)
        rank = max(x._type.rank for x in parts)
        gaps = [[1] * (rank - x._type.rank) if x._type.rank else [] for x in parts]
        return [reduce(expand_dims, gap, x) for gap, x in zip(gaps, parts, strict=True)]


class Add(_Merge):
    """The sum of a list of tensors."""

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        return reduce(lambda a, b: a + b, self._lined_up(inputs))


class Multiply(_Merge):
    """The elementwise product of a list of tensors.

    A masked step of one counts as 1, and a step that is masked in all of them gives 0.
    """

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        parts = self._parts(inputs)
        masks = [mask_of(x) for x in parts]
        factors = self._lined_up([_filled(*pair, 1) for pair in zip(parts, masks, strict=True)])
        return _filled(reduce(lambda a, b: a * b, factors), self.compute_mask(parts, masks), 0)


class Concatenate(_Merge):
    """Joins a list of tensors along an axis."""

    def __init__(self, axis: int = -1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.axis = axis

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        return concat(self._parts(inputs), self.axis)

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        if mask is None or self.axis in (-1, inputs[0]._type.rank - 1):
            return super().compute_mask(inputs, mask)
        pairs = zip(inputs, mask, strict=True)
        masks = [ones_like(x[..., 0], dtypes.bool) if own is None else own for x, own in pairs]
        return concat(masks, self.axis % inputs[0]._type.rank)


def _filled(x: Tensor, mask: Tensor | None, value: int) -> Tensor:
    if mask is None:
        return x
    return where_v2(reduce(expand_dims, [-1] * (x._type.rank - mask._type.rank), mask), x, value)


def add(inputs: Sequence[Any], **kwargs: Any) -> Tensor:
    """Apply an `Add`."""
    return Add(**kwargs)(inputs)


def multiply(inputs: Sequence[Any], **kwargs: Any) -> Tensor:
    """Apply a `Multiply`."""
    return Multiply(**kwargs)(inputs)


def concatenate(inputs: Sequence[Any], axis: int = -1, **kwargs: Any) -> Tensor:
    """Apply a `Concatenate`."""
    return Concatenate(axis, **kwargs)(inputs)
