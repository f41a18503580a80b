"""PyTorch's functions that a trace cannot take as they are."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch

from dataflow.torch.capture.patches import on_this_thread, patched


def intercepted() -> AbstractContextManager[None]:
    return patched(torch, "batch_norm", on_this_thread(torch.batch_norm, _batch_norm))


def _batch_norm(original: Any, *args: Any, **kwargs: Any) -> Any:
    """The operator would fix a momentum that changes, as that of a cumulative average does."""
    if len(args) < 7 or not isinstance(args[6], torch.SymFloat):
        return original(*args, **kwargs)
    x, weight, bias, mean, variance, is_training, momentum, *rest = args
    if not is_training or mean is None:
        return original(*args[:6], 0.0, *rest, **kwargs)
    latest = torch.zeros_like(mean), torch.zeros_like(variance)
    result = original(x, weight, bias, *latest, True, 1.0, *rest, **kwargs)
    # As with the operator's own writes, autograd must not count these.
    for running, new in zip((mean.data, variance.data), latest, strict=True):
        running.copy_(running * (1 - momentum) + new * momentum)
    return result
