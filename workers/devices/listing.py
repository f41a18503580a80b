"""The devices that one driver lists, asked in a process of its own.

A list with a GPU in it is never kept on disk. Which GPUs a process may see is also decided by
control groups, so two jobs under Slurm can have equal environments and different GPUs.
"""

from __future__ import annotations

import os
import socket
import sys
from contextlib import suppress
from dataclasses import dataclass, replace

import psutil

from workers.devices import isolation
from workers.devices.hardware import MASKS, Hardware
from workers.support.disk_cache import cache_folder, cached_record, fingerprint

NOTHING_LISTED = "it does not load, or lists no device"

_SETTINGS = (
    *(name for names in MASKS.values() for name in names),
    "RUSTICL_ENABLE",
    "RUSTICL_DEVICE_TYPE",
    "POCL_DEVICES",
    "POCL_MEMORY_LIMIT",
    "LD_LIBRARY_PATH",
)


@dataclass(frozen=True)
class Listing:
    devices: tuple[Hardware, ...]
    fault: str = ""


_remembered: dict[str, Listing] = {}


def listed(library: str, *, afresh: bool) -> Listing:
    key = _fingerprint(library)
    if afresh or key not in _remembered:
        file = cache_folder() / "drivers" / f"{key}.json"
        _remembered[key] = cached_record(file, Listing, lambda: _ask(library), _is_lasting, afresh)
    return _remembered[key]


def _is_lasting(found: Listing) -> bool:
    """The user may mend a fault in a way that we cannot see."""
    return not found.fault and all(device.kind == "CPU" for device in found.devices)


def _ask(library: str) -> Listing:
    outcome = isolation.iterate(library, "workers.devices.probe:describe_all")
    devices = tuple(replace(Hardware(**item), library=library) for item in outcome.items)
    return Listing(devices, outcome.fault or ("" if devices else NOTHING_LISTED))


def changed_at(library: str) -> int:
    """When a driver was last replaced. One that is named without its path is in ld.so's cache."""
    for path in library, "/etc/ld.so.cache":
        with suppress(OSError):
            return os.stat(path).st_mtime_ns
    return 0


def _fingerprint(library: str) -> str:
    """Changes with whatever could change the list, as far as that can be seen."""
    facts = [library, changed_at(library), sys.prefix, socket.gethostname(), psutil.boot_time()]
    facts += [os.environ.get(name) for name in _SETTINGS]
    return fingerprint(facts, 32)
