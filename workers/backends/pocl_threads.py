"""Gives each of PoCL's threads a core of its own.

They sleep between kernels, and Linux often wakes two on one core, where they stay for longer than a
small kernel lasts. PoCL's own setting for this ignores the cores that the process was given.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from dataflow.support import switches, system

_NAME = b"dataflow-pocl"
# Each thread's core. PoCL starts its threads once in a process.
_cores: dict[int, int] = {}


@contextmanager
def pinned() -> Iterator[None]:
    """For the block in which PoCL first lists its devices, which is when it starts its threads."""
    own_name = system.thread_name_file(threading.get_native_id())
    can_pin = system.pinnable_threads() and os.access(own_name, os.W_OK)
    if not (switches.enabled("pinned_threads") and can_pin):
        yield
        return
    # A thread takes its name from the one that starts it, which tells these from any others.
    name = own_name.read_bytes().removesuffix(b"\n")
    own_name.write_bytes(_NAME)
    try:
        yield
    finally:
        own_name.write_bytes(name)
    cores, threads = system.allowed_cores(), list(_named())
    # Newer PoCL first starts one more, for callbacks.
    if len(threads) - len(cores) in (0, 1):
        _cores.update(zip(threads[-len(cores) :], cores, strict=True))
        _confine(apart=True)


@contextmanager
def unpinned() -> Iterator[None]:
    """For compiling, which one thread does alone and at length, so any free core will do."""
    _confine(apart=False)
    try:
        yield
    finally:
        _confine(apart=True)


def _confine(apart: bool) -> None:
    for thread, core in _cores.items():
        system.pin(thread, [core] if apart else _cores.values())


def _named() -> Iterator[int]:
    for thread in system.pinnable_threads():
        with suppress(OSError):
            if system.thread_name_file(thread).read_bytes().strip() == _NAME:
                yield thread
