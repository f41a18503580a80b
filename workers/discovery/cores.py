"""Dividing the host's cores among CPU devices."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from itertools import cycle, islice
from pathlib import Path


def usable() -> list[int]:
    """The cores that this process may use, with the threads of each physical core side by side."""
    if not hasattr(os, "sched_getaffinity"):
        return list(range(os.cpu_count() or 1))
    return sorted(os.sched_getaffinity(0), key=lambda core: (_first_sibling(core), core))


def divide(cores: Sequence[int], wanted: Sequence[int | None]) -> list[tuple[int, ...]]:
    """Those that ask for no count share the rest equally. Cores are reused once all are given."""
    rest = len(cores) - sum(count for count in wanted if count)
    share = max(rest // max(wanted.count(None), 1), 1)
    supply = cycle(cores)
    return [tuple(islice(supply, count or share)) for count in wanted]


def confine(cores: Sequence[int]) -> None:
    """Keep every thread of this process, and so those that they start, on these cores."""
    if hasattr(os, "sched_setaffinity"):
        for thread in os.listdir("/proc/self/task"):
            with suppress(OSError):
                os.sched_setaffinity(int(thread), cores)


@cache
def _first_sibling(core: int) -> int:
    with suppress(OSError, ValueError):
        text = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list").read_text()
        return int(text.replace("-", ",").split(",")[0])
    return core
