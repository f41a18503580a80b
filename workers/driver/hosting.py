"""Where a Client's workers run: in Ray actors, or in threads of this process."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, TypeVar

from dataflow.errors import ResourceExhaustedError, UnavailableError
from dataflow.support import switches, system
from workers.cluster import connection, private_ray
from workers.devices.selection import DeviceBinding
from workers.driver import launch
from workers.driver.worker_group import WorkerGroup
from workers.transport.base import DriverTransport

T = TypeVar("T")

# The process that first opened a Session. A fork inherits Ray's and OpenCL's state from it, but
# not their threads, so a call to either would wait for ever.
_first_pid: int | None = None


@dataclass(frozen=True)
class Hosting:
    address: str | None
    transport: str
    tunes: bool = False
    is_measured: ClassVar[bool] = True

    def join(self) -> bool:
        """Called before anything else. Gives whether other jobs may use the same hosts."""
        global _first_pid
        _first_pid = _first_pid or os.getpid()
        if _first_pid != os.getpid():
            raise UnavailableError(
                "This process is a fork of one that had opened a Session, so it cannot open one. "
                "Use multiprocessing's 'spawn' method, or fork before the first Session."
            )
        return self._uses_ray() and connection.join_if_shared(self.address)

    @property
    def can_defer(self) -> bool:
        """Whether there are processes to start, which a Session need not wait for."""
        return self._uses_ray() and switches.enabled("background_start")

    def start(self, bindings: Sequence[DeviceBinding]) -> launch.Started:
        """Ask for actors, and wait only for Ray itself."""
        with _enough_files():
            return _outliving_ray(partial(launch.start_actors, bindings, self.address, self.tunes))

    def launch(
        self, bindings: Sequence[DeviceBinding], started: launch.Started | None = None
    ) -> tuple[WorkerGroup, DriverTransport]:
        with _enough_files():
            if not self._uses_ray():
                return launch.on_threads(bindings, self.tunes)
            how = self.address, self.transport == "auto", self.tunes
            return _outliving_ray(partial(launch.on_ray, bindings, *how, started))

    def _uses_ray(self) -> bool:
        return switches.enabled("ray") or self.address is not None or self.transport == "ray"


class OnThreads(Hosting):
    """For tests: it starts no Ray, and measures nothing."""

    is_measured = False

    def _uses_ray(self) -> bool:
        return False


def _outliving_ray(attempt: Callable[[], T]) -> T:
    try:
        return attempt()
    except UnavailableError:
        if not private_ray.failure():
            raise
    # It failed as the workers were starting, and joining again replaces it.
    return attempt()


@contextmanager
def _enough_files() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EMFILE, errno.ENFILE):
            raise
        limit = system.limit("NOFILE")
        advice = f", or raise `ulimit -n`, which is {limit}" if limit else ""
        raise ResourceExhaustedError(
            f"The workers cannot be connected: {error.strerror}. Close other Sessions{advice}."
        ) from None
