"""Holds Ctrl-C back for a moment.

KeyboardInterrupt can leave any line of Python half done. A steady run is written to bear that, but
Ray's calls and the standard library's futures are not: a call may be sent and never recorded, or a
lock may stay taken and stop the thread that delivers every later answer.
"""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A Ctrl-C during the block takes effect as it ends, so the block must be brief."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    frames: list[FrameType | None] = []
    signal.signal(signal.SIGINT, lambda _, frame: frames.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if frames:
            handler(signal.SIGINT, frames.pop())
