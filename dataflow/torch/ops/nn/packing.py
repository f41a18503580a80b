"""Packed sequences.

A packed tensor's length is data, so each also remembers the padded batch that it stands for. The
recurrent layers work on that, and the packed one is computed only if the script reads it.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from dataflow.torch import internals
from dataflow.torch.ops.nn import recurrent
from dataflow.torch.symbols import surely_equal

# For a packed tensor, its count of writes and the [time, batch, ...] one that it was taken from.
_PADDED = WeakIdKeyDictionary()
# For a `batch_sizes`, [time, batch]: whether each sequence has each step.
_LIVE = WeakIdKeyDictionary()


def pack(x: torch.Tensor, lengths: torch.Tensor, batch_first: bool) -> tuple[torch.Tensor, ...]:
    padded = x.transpose(0, 1) if batch_first else x
    time, batch = padded.shape[:2]
    if lengths.dim() != 1 or lengths.shape[0] != batch:
        raise RuntimeError(f"There are {batch} sequences, but lengths of {list(lengths.shape)}.")
    are_valid = (lengths > 0) & (lengths <= time) & (lengths.diff(prepend=lengths[:1]) <= 0)
    message = "A packed sequence's lengths must be positive, within the padded one's, and sorted."
    torch.ops.aten._assert_async.msg(are_valid.all(), message)
    live, longest = torch.arange(time)[:, None] < lengths, lengths[0].clamp(1, time).item()
    internals.assume(longest >= 1, longest <= time)
    batch_sizes = live.sum(1)[:longest]
    _LIVE[batch_sizes] = live
    return _packed(padded, live), batch_sizes


def unpack(
    data: torch.Tensor, batch_sizes: torch.Tensor, batch_first: bool, fill: float, length: Any
) -> tuple[torch.Tensor, ...]:
    live = _live(batch_sizes, None)
    padded = torch.where(live[(..., *[None] * (data.dim() - 1))], _padded(data, live), fill)
    if not surely_equal(length, live.shape[0]):
        # Steps past the last are taken from a row of padding.
        rows = torch.cat([padded, torch.full_like(padded[:1], fill)])
        padded = rows.index_select(0, torch.arange(length).clamp(max=live.shape[0]))
    padded = padded.to(data.dtype)
    return padded.transpose(0, 1) if batch_first else padded, live.sum(0)


def layers(
    cell: str, data: torch.Tensor, batch_sizes: torch.Tensor, given: Any, *others: Any
) -> tuple[torch.Tensor, ...]:
    """After `cell`, it takes the arguments of `torch.lstm` or its like for a packed sequence."""
    batch = (given[0] if cell == "lstm" else given).shape[1]
    live = _live(batch_sizes, batch)
    internals.assume(batch == live.shape[1])
    arguments: Any = (*others, False, live)
    outputs, *lasts = recurrent.layers(cell, _padded(data, live), given, *arguments)
    return _packed(outputs, live), *lasts


def _live(batch_sizes: torch.Tensor, batch: Any) -> torch.Tensor:
    if batch_sizes not in _LIVE:
        rows = torch.arange(batch_sizes[0].item() if batch is None else batch)
        return rows < batch_sizes[:, None]
    return _LIVE[batch_sizes]


def _packed(padded: torch.Tensor, live: torch.Tensor) -> torch.Tensor:
    data = padded.flatten(0, 1).index_select(0, live.flatten().nonzero()[:, 0])
    _PADDED[data] = internals.writes_to(data), padded.clone()
    return data


def _padded(data: torch.Tensor, live: torch.Tensor) -> torch.Tensor:
    """A step that is not live repeats one that is, so no NaN in the padding reaches a gradient."""
    writes, padded = _PADDED.get(data, (None, None))
    is_unchanged = writes is not None and writes == internals.writes_to(data)
    if is_unchanged and not internals.has_gradient_watchers(data):
        return torch.where(live[(..., *[None] * (data.dim() - 1))], padded, padded[:1])
    rows = (live.flatten().cumsum(0) - 1).clamp(min=0)
    return data.index_select(0, rows).unflatten(0, live.shape)
