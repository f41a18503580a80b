"""Notices that a private Ray has failed, which Ray itself answers by hanging or by exiting."""

from __future__ import annotations

import socket
import subprocess
import threading
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from dataflow.errors import UnavailableError
from workers.support.liveness import TICK_SECONDS, is_stopped, patience
from workers.support.threads import in_thread

T = TypeVar("T")

# A Session does without Ray's other processes.
_VITAL = ("raylet", "gcs_server")


class Supervisor:
    def __init__(self, on_failure: Callable[[str], None]) -> None:
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self._on_failure, self._patience = on_failure, patience()
        self._failure = ""
        self._lock = threading.Lock()

    def watch(self, gcs_address: str) -> None:
        """Notice a failure from now on, even while nobody asks."""
        in_thread(lambda: self._watch(gcs_address))

    def failure(self, *names: str) -> str:
        """What has become of it, or an empty text. `names` narrows the processes to look at."""
        for name in names or _VITAL:
            if name in self.processes and (status := self.processes[name].poll()) is not None:
                how = f"by signal {-status}" if status < 0 else f"with status {status}"
                self.fail(f"its {name} has ended {how}")
        return self._failure

    def fail(self, why: str) -> None:
        """End what is left of it. A raylet that is killed outright leaves its workers running."""
        with self._lock:
            if self._failure:
                return
            self._failure = why
            for process in reversed(list(self.processes.values())):
                with suppress(OSError):
                    process.kill()
        self._on_failure(why)

    def _watch(self, gcs_address: str) -> None:
        # Counted in ticks, so that a job that was suspended whole blames nobody as it resumes.
        ticks = dict.fromkeys(_VITAL, 0)
        while not self.failure():
            time.sleep(TICK_SECONDS)
            for name in _VITAL:
                ticks[name] = ticks[name] + 1 if is_stopped(self.processes[name].pid) else 0
                if ticks[name] * TICK_SECONDS >= self._patience:
                    self.fail(f"its {name} is stopped by a signal")
            # After SIGTERM it stops listening, and may then never end.
            if _refuses(gcs_address) and not self.failure():
                self.fail("its gcs_server has stopped serving")


def _refuses(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), TICK_SECONDS).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False


def wait(call: Future[Any], failure: Callable[[], str]) -> bool:
    """Whether a call into Ray has ended. If Ray fails first, it may never."""
    while not futures.wait([call], TICK_SECONDS).done:
        if failure():
            return False
    return True


def result(call: Future[T], failure: Callable[[], str]) -> T:
    if (not wait(call, failure) or call.exception()) and (why := failure()):
        raise failed(why)
    return call.result()


def failed(why: str) -> UnavailableError:
    return UnavailableError(f"The private Ray has failed: {why}.")
