"""A Session's topology with measured rates, which are taken on each machine and kept a while.

Devices are measured by device and driver, and links by transport.
"""

from __future__ import annotations

import hashlib
import os
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, is_dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from dataflow import __version__
from dataflow.support import switches
from placement.topology import Rates, Topology
from workers.calibration import probes
from workers.calibration.probes import Launcher
from workers.devices.selection import DeviceBinding
from workers.planning.topology import rated
from workers.support.disk_cache import cache_folder, write_whole
from workers.support.idleness import is_busy

T = TypeVar("T")

_FORMAT = 3
# Figures from a busy machine serve only the programs that start while it may still be busy.
_KEPT_SECONDS, _KEPT_IF_BUSY_SECONDS = 30 * 24 * 3600, 3600

# What this process has read or measured, which serves where the folder cannot be written.
_known: dict[Path, object] = {}


@dataclass(frozen=True)
class _Record(Generic[T]):
    version: int
    subject: str
    figures: T
    busy: bool = False


def calibrated(
    bindings: Sequence[DeviceBinding],
    launch: Launcher | None,
    transport: str,
    *,
    with_links: bool = True,
) -> Topology:
    """`transport` names the one that `launch` connects its workers by. Unless `with_links`, only
    the devices are measured. With no `launch` nothing is, and figures that are missing are nominal.
    """
    topology = rated(bindings)
    if not switches.enabled("calibration") or any(
        x.hardware.driver == "oclgrind" for x in bindings
    ):
        return topology
    with ExitStack() as cleanup:
        calibrator = _Calibrator(bindings, launch, transport, cleanup)
        try:
            devices = (replace(x.device, rates=calibrator.rates(d)) for d, x in enumerate(bindings))
            topology = Topology(tuple(devices))
            if not with_links:
                return replace(topology, basis="calibrated")
            costs = calibrator.transfer_costs(topology)
        except _NotTypical:
            return rated(bindings)
    return Topology(
        topology.devices, costs.link, {}, costs.driver, costs.contention, basis="calibrated"
    )


class _NotTypical(Exception):
    """A figure is missing, and is not wanted yet or would be taken with optimisations off."""


@dataclass
class _Calibrator:
    bindings: Sequence[DeviceBinding]
    launch: Launcher | None
    transport: str
    cleanup: ExitStack

    def rates(self, device: int) -> Rates:
        binding = self.bindings[device]
        hardware = binding.hardware
        facts = hardware.kind, hardware.driver, hardware.version, hardware.model, hardware.identity
        subject = f"{' '.join(facts)}, {len(binding.cores)} cores"
        return _cached(subject, Rates, lambda: probes.rates(self._bench, device, not binding.cores))

    def transfer_costs(self, topology: Topology) -> probes.TransferCosts:
        pair = self.bindings[:2]
        processors = [x for binding in pair for x in binding.device.processors]
        crowded = len(set(processors)) < len(processors)
        ends = " and ".join(f"{binding.device.kind} {binding.device.driver}" for binding in pair)
        subject = f"transport {self.transport}, {ends}{' on one processor' * crowded}"
        return _cached(
            subject, probes.TransferCosts, lambda: probes.transfer_costs(self._bench, topology)
        )

    @cached_property
    def _bench(self) -> probes.Bench:
        is_unusual = os.environ.get("DATAFLOW_DISABLE") or os.environ.get("DATAFLOW_SCHEDULE")
        if is_unusual or self.launch is None:
            raise _NotTypical
        return self.cleanup.enter_context(closing(probes.Bench(self.bindings, self.launch)))


def _cached(subject: str, kind: type[T], measure: Callable[[], T]) -> T:
    subject = f"{_installation()}: {subject}"
    name = hashlib.sha256(subject.encode()).hexdigest()[:24]
    path = cache_folder() / "calibration" / f"{name}.json"
    if path not in _known:
        figures = _read(path, kind)
        if figures is None:
            figures = measure()
            with suppress(OSError):
                write_whole(
                    path, msgspec.json.encode(_Record(_FORMAT, subject, figures, is_busy()))
                )
        _known[path] = figures
    return _known[path]  # type: ignore[return-value]


@cache
def _installation() -> str:
    """Kernels change between versions, and a home folder may be shared between hosts."""
    return f"dataflow-cl {__version__} on {socket.gethostname()}"


def _read(path: Path, kind: type[T]) -> T | None:
    try:
        record = msgspec.json.decode(path.read_bytes(), type=_Record[kind])  # type: ignore[valid-type]
        age = abs(time.time() - path.stat().st_mtime)
    except (OSError, ValueError, msgspec.DecodeError):
        return None
    is_fresh = age < (_KEPT_IF_BUSY_SECONDS if record.busy else _KEPT_SECONDS)
    is_sound = record.version == _FORMAT and _positive(record.figures)
    return record.figures if is_fresh and is_sound else None


def _positive(figures: Any) -> bool:
    if is_dataclass(figures):
        return all(map(_positive, vars(figures).values()))
    return not isinstance(figures, float) or figures > 0
