"""Dividing the host's cores among CPU devices."""

from __future__ import annotations

import math
import socket
import zlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from itertools import cycle, islice
from pathlib import Path

from dataflow.support import system
from workers.devices import control_groups


def usable() -> list[int]:
    """The cores that this process may use, with the threads of each physical core side by side.

    Under a CPU quota there are only as many as it pays for, since more threads would be throttled.
    """
    cores = sorted(system.allowed_cores(), key=lambda core: (_first_sibling(core), core))
    limit = quota()
    if limit >= len(cores):
        return cores
    # Containers with quotas all see all the cores, and must not all choose the first ones.
    start = zlib.crc32(socket.gethostname().encode()) % len(cores)
    return (cores[start:] + cores[:start])[: max(round(limit), 1)]


def quota(root: Path = Path("/")) -> float:
    """How many cores' worth of time the process's control group, and those above it, allow."""
    legacy = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
    limits = control_groups.limits("cpu", ["cpu.max"], legacy, root)
    return min((allowed / period for allowed, period in limits), default=math.inf)


def divide(cores: Sequence[int], wanted: Sequence[int | None]) -> list[tuple[int, ...]]:
    """Those that ask for no count share the rest equally. Cores are reused once all are given."""
    rest = len(cores) - sum(count for count in wanted if count)
    share = max(rest // max(wanted.count(None), 1), 1)
    supply = cycle(cores)
    return [tuple(islice(supply, count or share)) for count in wanted]


@cache
def _first_sibling(core: int) -> int:
    with suppress(OSError, ValueError):
        text = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list").read_text()
        return int(text.replace("-", ",").split(",")[0])
    return core
