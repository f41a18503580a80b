"""PyTorch's functions that a trace cannot take as they are."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from dataflow.torch.capture.patches import on_this_thread, patched
from dataflow.torch.capture.recorder import Recorder


@contextmanager
def intercepted(recorder: Recorder) -> Iterator[None]:
    def autocast(original: Any, block: Any) -> Any:
        """The line to change is this one, and not those whose operators it casts."""
        entered = original(block)
        if torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") is torch.bfloat16:
            block.__exit__(None, None, None)
            recorder.refuse("No device holds torch.bfloat16. Use float32, with no autocast.")
        return entered

    with (
        patched(torch, "batch_norm", on_this_thread(torch.batch_norm, _batch_norm)),
        patched(torch.autocast, "__enter__", on_this_thread(torch.autocast.__enter__, autocast)),
    ):
        yield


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
