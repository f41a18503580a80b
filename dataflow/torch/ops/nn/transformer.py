"""What nn.Transformer does by reading its masks in Python, in forms that a trace can follow."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn


def is_said_to_be_causal(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    """PyTorch would examine the mask. The answer is only a hint, and changes no value."""
    return is_causal is True


def blanking_padding(forward: Callable[..., Any], has_fast_path: bool) -> Callable[..., Any]:
    """An encoder's fast path drops the padding, and gives zeros there before its last norm."""

    def encode(
        self: nn.TransformerEncoder,
        src: torch.Tensor,
        mask: torch.Tensor | None = None,
        src_key_padding_mask: torch.Tensor | None = None,
        is_causal: bool | None = None,
    ) -> torch.Tensor:
        result = forward(self, src, mask, src_key_padding_mask, is_causal)
        may_drop = has_fast_path and mask is None and _may_drop_padding(self, src)
        if src_key_padding_mask is None or not may_drop:
            return result
        is_padding = src_key_padding_mask != 0
        if getattr(self, "mask_check", True):
            is_padding = is_padding & (is_padding[:, 1:] | ~is_padding[:, :-1]).all()
        blank = result.new_zeros((1, 1, result.shape[2]))
        blank = blank if self.norm is None else self.norm(blank)
        return torch.where(is_padding[:, :, None], blank, result)

    return encode


def _may_drop_padding(encoder: nn.TransformerEncoder, x: torch.Tensor) -> bool:
    layer = encoder.layers[0]
    if not getattr(encoder, "use_nested_tensor", False) or layer.training or x.dim() != 3:
        return False
    return not (torch.is_grad_enabled() and any(y.requires_grad for y in (x, *layer.parameters())))
