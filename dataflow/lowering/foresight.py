"""Feeds whose caller knows what it will feed in the run after the next.

A GPU then has each batch before its step begins (`workers/transport/feed_ring.py`). Only speed
depends on the forecast: a run takes what was sent ahead only if it is fed that very array.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from dataflow.core.tensor import Tensor

# How many runs ahead it looks. In one the host copies a batch, and in the next a GPU uploads it.
DISTANCE = 2

# It is called while the devices work, if at all. It may give nothing, and raises no Exception.
Forecast: TypeAlias = Callable[[], Mapping[Tensor, np.ndarray]]


class ForeseeingFeeds(dict[Tensor, Any]):
    """A `feed_dict`."""

    def __init__(self, feeds: Mapping[Tensor, Any], forecast: Forecast) -> None:
        super().__init__(feeds)
        self.forecast = forecast
