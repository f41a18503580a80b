"""Which steps of a padded sequence count. As in Keras, a mask travels with a layer's output."""

from __future__ import annotations

from typing import Any

from dataflow.core.tensor import Tensor
from dataflow.support import nest


class _Masks(dict[Tensor, Tensor]):
    """A graph's masks, by the tensor that carries each. A mask lacks its tensor's last axis."""


def mask_of(x: Any) -> Tensor | None:
    return x.graph._attached(_Masks).get(x) if isinstance(x, Tensor) else None


def with_mask(x: Any, mask: Tensor | None) -> Any:
    """`x`, which from now on carries `mask` unless it has one."""
    if isinstance(x, Tensor) and mask is not None:
        x.graph._attached(_Masks).setdefault(x, mask)
    return x


def mask_through_activation(x: Any) -> None:
    """Give an output the mask of its logits, if a function that is no layer came between."""
    source, is_activated = x, False
    while isinstance(source, Tensor) and mask_of(source) is None and source.op.inputs:
        is_activated |= source.op._origin.kind in ("sigmoid", "softmax", "log_softmax")
        source = source.op.inputs[0] if source.op.inputs[0].shape == x.shape else None
    if is_activated:
        with_mask(x, mask_of(source))


def masks_of(inputs: Any) -> Any:
    """Nested as the inputs are, or None if none of them carries a mask."""
    masks = nest.map_leaves(mask_of, inputs)
    return None if all(mask is None for mask in nest.flatten(masks)) else masks
