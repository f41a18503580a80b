"""Finds what else is on a storage's memory, such as a `state_dict()` that a script has kept.

Each search looks at every object of the process, so callers ration them.
"""

from __future__ import annotations

import bisect
import ctypes
import gc
import sys
from collections.abc import Callable, Collection, Iterator
from types import FrameType

import numpy as np
import torch
from numpy.lib.array_utils import byte_bounds

from dataflow.torch import internals
from dataflow.torch.state.watched import address_of


def tensors_on(addresses: Collection[int]) -> list[torch.Tensor]:
    everything = gc.get_objects()
    classes = {x for x in set(map(type, everything)) if issubclass(x, torch.Tensor)}
    tensors = [x for x in everything if type(x) in classes]
    return [x for x in tensors if internals.has_memory(x) and address_of(x) in addresses]


def arrays() -> Callable[[np.ndarray], bool]:
    """A test of whether any of the script's arrays overlaps the memory of one of ours."""
    spans = sorted(byte_bounds(x) for x in _arrays() if not isinstance(x.base, ctypes.Array))
    starts = [start for start, _ in spans]
    furthest = np.maximum.accumulate([0, *(end for _, end in spans)], dtype=np.uint64)

    def overlap(ours: np.ndarray) -> bool:
        start, end = byte_bounds(ours)
        return bool(furthest[bisect.bisect_left(starts, end)] > start)

    return overlap


def _arrays() -> Iterator[np.ndarray]:
    """The collector lists neither arrays nor the containers that hold nothing else."""
    found = gc.get_referents(*gc.get_objects())
    frame: FrameType | None
    for frame in sys._current_frames().values():
        while frame is not None:
            found += frame.f_locals.values()
            frame = frame.f_back
    while found:
        classes = {x for x in set(map(type, found)) if issubclass(x, np.ndarray)}
        yield from (x for x in found if type(x) in classes)
        hidden = [x for x in found if type(x) in (dict, tuple) and not gc.is_tracked(x)]
        found = gc.get_referents(*hidden)
