"""Gives each of PoCL's threads a core of its own.

They sleep between kernels, and Linux often wakes two on one core, where they stay for longer than a
small kernel lasts. PoCL's own setting for this ignores the cores that the process was given.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dataflow import switches

_NAME = b"dataflow-pocl"
_OWN_NAME = Path("/proc/thread-self/comm")
# Each thread's core. PoCL starts its threads once in a process.
_cores: dict[int, int] = {}


@contextmanager
def pinned() -> Iterator[None]:
    """For the block in which PoCL first lists its devices, which is when it starts its threads."""
    if not (switches.enabled("pinned_threads") and os.access(_OWN_NAME, os.W_OK)):
        yield
        return
    # A thread takes its name from the one that starts it, which tells these from any others.
    name = _OWN_NAME.read_bytes().removesuffix(b"\n")
    _OWN_NAME.write_bytes(_NAME)
    try:
        yield
    finally:
        _OWN_NAME.write_bytes(name)
    cores, threads = sorted(os.sched_getaffinity(0)), list(_named())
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
        with suppress(OSError):
            os.sched_setaffinity(thread, [core] if apart else _cores.values())


def _named() -> Iterator[int]:
    for thread in sorted(map(int, os.listdir("/proc/self/task"))):
        with suppress(OSError):
            if Path(f"/proc/self/task/{thread}/comm").read_bytes().strip() == _NAME:
                yield thread
