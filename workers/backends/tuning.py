"""The rates that `dataflow tune` measured on a device, kept as one JSON file for each model.

    {"format": 1, "device": "...", "rates": {"product_nn": {"128x128x8/256": 12345.6, ...}, ...}}

A file that is missing, damaged or of another format leaves the estimates in force.
"""

from __future__ import annotations

import hashlib
import json
import math
from pathlib import Path
from typing import TYPE_CHECKING

from workers.backends.cache import cache_folder, write_whole

if TYPE_CHECKING:
    import pyopencl as cl

_FORMAT = 1

# A kind of product, a block's name, and GFLOP/s.
Rates = tuple[tuple[str, str, float], ...]


def path_of(device: cl.Device) -> Path:
    identity = (device.platform.name, device.name, device.driver_version)
    return (
        cache_folder()
        / "tuning"
        / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}.json"
    )


def load(device: cl.Device) -> Rates:
    try:
        stored = json.loads(path_of(device).read_text())
        kinds = stored["rates"].items() if stored["format"] == _FORMAT else ()
        rates = tuple((kind, name, float(x)) for kind, each in kinds for name, x in each.items())
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return ()
    return rates if all(0 < rate < math.inf for _, _, rate in rates) else ()


def save(device: cl.Device, rates: Rates) -> Path:
    kinds: dict[str, dict[str, float]] = {}
    for kind, name, rate in rates:
        kinds.setdefault(kind, {})[name] = rate
    stored = {"format": _FORMAT, "device": device.name.strip(), "rates": kinds}
    write_whole(path_of(device), json.dumps(stored, indent=2).encode())
    return path_of(device)
