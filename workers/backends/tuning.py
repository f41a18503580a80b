"""The rates that tuning measured on a device, kept as one JSON file for each model.

    {"version": 1, "device": "...", "rates": {"product_nn": {"128x128x8/256": 12345.6, ...}, ...}}

Rates change no result, so a file that cannot be used brings a warning and leaves the estimates in
force. Kinds and tiles that this release lacks are passed over. A kind with no tiles was given
its chance by automatic tuning, which measured none.
"""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterable
from contextlib import suppress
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
    try:
        kinds = _read(device)
    except DataflowError as error:
        warnings.warn(
            f"{error}\n{device.name.strip()} uses estimated rates. `dataflow tune` replaces the "
            "file, and `dataflow tune --forget` removes it.",
            stacklevel=2,
        )
        return ()
    return tuple((kind, name, rate) for kind, each in kinds.items() for name, rate in each.items())


def tried(device: cl.Device) -> Collection[str] | None:
    """The kinds that the file has, or None if it cannot be used."""
    try:
        return _read(device).keys()
    except DataflowError:
        return None


def add(device: cl.Device, rates: Rates, kinds: Iterable[str] = ()) -> Path:
    """Replaces what the file has for the rates' kinds, and for these."""
    found: dict[str, dict[str, float]] = {kind: {} for kind in kinds}
    for kind, name, rate in rates:
        found.setdefault(kind, {})[name] = rate
    with suppress(DataflowError):
        found = _read(device) | found
    text = msgspec.json.encode(_File(_VERSION, device.name.strip(), found))
    write_whole(path_of(device), msgspec.json.format(text))
    return path_of(device)


def _read(device: cl.Device) -> dict[str, dict[str, float]]:
    path = path_of(device)
    try:
        return stored.decode(stored.json_bytes(path), _File, _VERSION, path).rates
    except NotFoundError:
        return {}
