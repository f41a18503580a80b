"""Counts the wait for a `DataLoader` as input, so that a run's log tells it from the script's time.

Nothing of PyTorch's is changed until a function has a `logdir`.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from dataflow.support.progress import charged
from dataflow.torch.internals import DataLoaderIterator

# Another thread's wait, as in a prefetcher, holds up no step.
_stepping = threading.local()


def time_on_this_thread() -> None:
    _wrap()
    _stepping.is_timed = True


@functools.cache
def _wrap() -> None:
    # The first starts the loader's processes, in every epoch.
    for owner, name in ((DataLoader, "__iter__"), (DataLoaderIterator, "__next__")):
        setattr(owner, name, _timed(getattr(owner, name)))


def _timed(method: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(method)
    def timed(self: Any) -> Any:
        if not hasattr(_stepping, "is_timed"):
            return method(self)
        with charged("input"):
            return method(self)

    return timed
