"""Follows a trace in and out of `torch.autocast`, and makes CUDA's bfloat16 mean the CPU's.

PyTorch chooses each operator's type, so the script sees the types that it would without us.
`dataflow/torch/convert.py` then computes with more precision than those types promise.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from dataflow.torch.capture.patches import on_this_thread, patched
from dataflow.torch.capture.sources import Sources


def _is_mixed(device: str) -> bool:
    return torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) is torch.bfloat16


@contextmanager
def followed(sources: Sources) -> Iterator[None]:
    # For each open block, what it has done to the CPU's autocast on CUDA's behalf.
    twins: list[ExitStack] = []

    def init(original: Any, block: Any, device_type: Any, *args: Any, **kwargs: Any) -> None:
        if device_type == "cuda" and (args[0] if args else kwargs.get("dtype")) is torch.bfloat16:
            with _cuda_has_bfloat16():
                return original(block, device_type, *args, **kwargs)
        return original(block, device_type, *args, **kwargs)

    def opened(was_mixed: bool) -> None:
        twins.append(ExitStack())
        if _is_mixed("cuda") != was_mixed:
            twins[-1].enter_context(_on_cpu(not was_mixed, torch.bfloat16))
        sources.is_autocast = _is_mixed("cpu")

    def enter(original: Any, block: Any) -> Any:
        was_mixed, entered = _is_mixed("cuda"), original(block)
        opened(was_mixed)
        return entered

    def leave(original: Any, *arguments: Any) -> Any:
        twins.pop().close()
        left = original(*arguments)
        sources.is_autocast = _is_mixed("cpu")
        return left

    with ExitStack() as undo:
        for name, ours in ("__init__", init), ("__enter__", enter), ("__exit__", leave):
            replacement = on_this_thread(getattr(torch.autocast, name), ours)
            undo.enter_context(patched(torch.autocast, name, replacement))
        opened(False)
        undo.push(twins[0])
        yield


def as_now() -> Callable[[], AbstractContextManager[None]]:
    """Gives contexts, for later, in which the CPU's autocast is as it is now."""
    return partial(_on_cpu, torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu"))


@contextmanager
def _on_cpu(is_enabled: bool, dtype: torch.dtype) -> Iterator[None]:
    before = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    torch.set_autocast_enabled("cpu", is_enabled)
    torch.set_autocast_dtype("cpu", dtype)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cpu", before[0])
        torch.set_autocast_dtype("cpu", before[1])


@contextmanager
def _cuda_has_bfloat16() -> Iterator[None]:
    """Without it, a block turns itself off on a machine that has no CUDA."""
    with (
        patched(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False),
        patched(torch.cuda, "is_bf16_supported", lambda: True),
    ):
        yield
