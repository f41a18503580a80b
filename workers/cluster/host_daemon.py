"""A job's actor on one host of a cluster. It holds no device, so it always answers.

Ray counts a host's CPUs and GPUs but cannot say which, so the host daemon also claims each core and
GPU by name. The system refuses a second claim, whatever job or user asks, and frees one when its
holder dies.
"""

from __future__ import annotations

import socket
from collections.abc import Callable, Iterable

from dataflow.support import system
from workers.devices import cores
from workers.devices.hosts import core_unit, gpu_unit
from workers.devices.survey import Hardware, Survey, survey
from workers.support.liveness import is_stopped


class HostDaemon:
    def __init__(self, node: str) -> None:
        self._node = node
        # How to release each claim.
        self._claims: dict[str, Callable[[], None]] = {}

    def inventory(self, how: dict[str, bool]) -> tuple[str, Survey, list[int]]:
        return socket.gethostname(), survey(**how), cores.usable()

    def claimed(
        self, own_cores: Iterable[int], gpus: Iterable[Hardware]
    ) -> tuple[frozenset[str], frozenset[str]]:
        """Which of these other jobs hold, and which this one does. Asking claims nothing."""
        ours = frozenset(self._claims)
        units = {*map(core_unit, own_cores), *map(gpu_unit, gpus)} - ours
        return frozenset(unit for unit in units if system.is_claimed(self._name(unit))), ours

    def claim(self, units: Iterable[str]) -> bool:
        """Claim all of them, or none."""
        taken: list[str] = []
        for unit in units:
            if not (release := system.claim(self._name(unit))):
                self.release(taken)
                return False
            self._claims[unit] = release
            taken.append(unit)
        return True

    def release(self, units: Iterable[str]) -> None:
        for unit in units:
            if unit in self._claims:
                self._claims.pop(unit)()

    def is_stopped(self, pid: int | None) -> bool:
        return pid is not None and is_stopped(pid)

    def _name(self, unit: str) -> str:
        return f"dataflow/{self._node[:16]}/{unit}"
