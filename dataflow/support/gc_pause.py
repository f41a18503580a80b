"""Holds off Python's cycle collector while a pass runs, or a large package is imported.

A pass makes many objects and next to no cycles. The collector would walk them, and every cached
plan, again and again: a quarter of the time that planning takes.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """A context, or a decorator."""
    was_running = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_running:
            gc.enable()
