"""A job's actor on one host of a cluster. It holds no device, so it always answers.

Ray counts a host's CPUs and GPUs but cannot say which, so the steward also claims each core and
card by name. A claim is a socket bound to that name: the system refuses a second, whatever job or
user asks, and frees it when its holder dies.
"""

from __future__ import annotations

import socket
from collections.abc import Iterable

from workers.discovery import cores
from workers.discovery.hosts import card_unit, core_unit
from workers.discovery.survey import Hardware, Survey, survey
from workers.driver.watch import is_stopped


class Steward:
    def __init__(self, node: str) -> None:
        self._node = node
        self._claims: dict[str, socket.socket] = {}

    def inventory(self, oclgrind: bool, afresh: bool) -> tuple[str, Survey, list[int]]:
        return socket.gethostname(), survey(oclgrind=oclgrind, afresh=afresh), cores.usable()

    def claimed(
        self, own_cores: Iterable[int], cards: Iterable[Hardware]
    ) -> tuple[frozenset[str], frozenset[str]]:
        """Which of these other jobs hold, and which this one does. Asking claims nothing."""
        ours = frozenset(self._claims)
        units = {*map(core_unit, own_cores), *map(card_unit, cards)} - ours
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as asker:
            return frozenset(x for x in units if not asker.connect_ex(self._name(x))), ours

    def claim(self, units: Iterable[str]) -> bool:
        """Claim all of them, or none."""
        claims = {}
        try:
            for unit in units:
                claims[unit] = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
                claims[unit].bind(self._name(unit))
        except OSError:
            for claim in claims.values():
                claim.close()
            return False
        self._claims.update(claims)
        return True

    def release(self, units: Iterable[str]) -> None:
        for unit in units:
            if unit in self._claims:
                self._claims.pop(unit).close()

    def is_stopped(self, pid: int | None) -> bool:
        return pid is not None and is_stopped(pid)

    def _name(self, unit: str) -> str:
        return f"\0dataflow/{self._node[:16]}/{unit}"[:100]
