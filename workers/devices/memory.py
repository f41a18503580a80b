"""Dividing a host's memory, or a GPU's, among the devices that use it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import psutil

from workers.devices import control_groups
from workers.devices.hardware import Hardware

# A GPU reports all its memory, of which the driver's context and a display take some hundreds of
# MiB, and rounding each buffer up to pages a few percent. No GPU has checked these figures.
_RESERVED_BYTES, _RESERVED_PART, _MOST_RESERVED_PART = 768 << 20, 32, 4


def of_host(root: Path = Path("/")) -> int:
    limits = control_groups.limits("memory", ["memory.max"], ["memory.limit_in_bytes"], root)
    return min([psutil.virtual_memory().total, *(numbers[0] for numbers in limits)])


def available(root: Path = Path("/")) -> int:
    """What more could be taken now. A control group's count includes its files' cached pages."""
    files = ["memory.max", "memory.current"], ["memory.limit_in_bytes", "memory.usage_in_bytes"]
    left = (limit - used for limit, used in control_groups.limits("memory", *files, root))
    return min([psutil.virtual_memory().available, *left])


def usable(hardware: Hardware) -> int:
    """How much of a device's memory plans may count on, unless the user says otherwise."""
    if hardware.identity == "cpu":
        return hardware.memory
    reserved = _RESERVED_BYTES + hardware.memory // _RESERVED_PART
    return hardware.memory - min(reserved, hardware.memory // _MOST_RESERVED_PART)


def divide(host: int, devices: Sequence[Hardware], limits: Sequence[int | None]) -> list[int]:
    """Each device's memory. A limit is met if it can be, and the others share what is left."""
    shares = [min(limit or x.memory, x.memory) for x, limit in zip(devices, limits, strict=True)]

    def share(total: int, preferred: int, users: list[int]) -> None:
        # `preferred` is the total less its headroom, which only a user's own limit reaches into.
        rest = [n for n in users if limits[n] is None]
        given = sum(shares[n] for n in users if limits[n] is not None)
        if given + len(rest) > (preferred if rest else total):
            rest, given = users, 0
        left = preferred - given
        for done, n in enumerate(sorted(rest, key=shares.__getitem__)):
            shares[n] = min(shares[n], left // (len(rest) - done))
            left -= shares[n]

    gpus: dict[str, list[int]] = {}
    for n, device in enumerate(devices):
        if device.kind == "GPU":
            gpus.setdefault(f"{device.identity} {device.simulated}", []).append(n)
    for users in gpus.values():
        share(devices[users[0]].memory, usable(devices[users[0]]), users)
    share(host, host, [n for n, device in enumerate(devices) if device.uses_host_memory])
    return shares
