"""The rates that `dataflow tune` measured on a device, kept as one JSON file for each model.

    {"version": 1, "device": "...", "rates": {"product_nn": {"128x128x8/256": 12345.6, ...}, ...}}

Rates change no result, so a file that cannot be used brings a warning and leaves the estimates in
force. Kinds and tiles that this release lacks are passed over.
"""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec

from dataflow.errors import DataflowError, NotFoundError
from dataflow.support import stored
from workers.support.disk_cache import cache_folder, fingerprint, write_whole

if TYPE_CHECKING:
    import pyopencl as cl

_VERSION = 1

# A kind of product, a tile's name, and GFLOP/s.
Rates = tuple[tuple[str, str, float], ...]


class _File(stored.Versioned, frozen=True):
    device: str
    rates: dict[str, dict[str, Annotated[float, msgspec.Meta(gt=0)]]]


def path_of(device: cl.Device) -> Path:
    identity = (device.platform.name, device.name, device.driver_version)
    return cache_folder() / "tuning" / f"{fingerprint(identity)}.json"


def load(device: cl.Device) -> Rates:
    path = path_of(device)
    try:
        kinds = stored.decode(stored.json_bytes(path), _File, _VERSION, path).rates
    except NotFoundError:
        return ()
    except DataflowError as error:
        warnings.warn(
            f"{error}\n{device.name.strip()} uses estimated rates. `dataflow tune` replaces the "
            "file, and `dataflow tune --forget` removes it.",
            stacklevel=2,
        )
        return ()
    return tuple((kind, name, rate) for kind, each in kinds.items() for name, rate in each.items())


def save(device: cl.Device, rates: Rates) -> Path:
    kinds: dict[str, dict[str, float]] = {}
    for kind, name, rate in rates:
        kinds.setdefault(kind, {})[name] = rate
    text = msgspec.json.encode(_File(_VERSION, device.name.strip(), kinds))
    write_whole(path_of(device), msgspec.json.format(text))
    return path_of(device)
