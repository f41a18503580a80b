"""The life of a Ray for this process alone, which leaves nothing behind."""

from __future__ import annotations

import atexit
import os
import re
import secrets
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from dataflow.core.origin import users_line
from workers.cluster import ray_internals, ray_settings
from workers.cluster.supervisor import Supervisor, wait
from workers.support.liveness import TICK_SECONDS
from workers.support.threads import in_thread

# A socket's path may have 103 bytes on macOS. Our folder takes 16 of them, and Ray up to 66.
_FIT_FOR_SOCKETS = re.compile(r"/[\w./-]{1,20}", re.ASCII)

_latest: PrivateRay | None = None


class TooSlow(RuntimeError):
    """A raylet gives its agents a fixed 15 seconds, too few on a cold disk or a busy host."""


class PrivateRay:
    def __init__(self) -> None:
        self._folder = None if "RAY_TMPDIR" in os.environ else _new_folder()
        self.supervisor = Supervisor(self._on_failure)
        self._node: Any = None
        self._agents: list[psutil.Process] = []
        # It starts first, since the script may be ended while Ray is starting.
        self._sentinel = _start_sentinel(self._folder)
        # Linux ends Ray's processes with the thread that started them, and the caller's may be
        # brief. Away from the main thread, Ray also leaves the user's SIGTERM handler alone.
        init = partial(ray_settings.init, self._folder, self.supervisor.processes)
        self.starting: Future[None] = in_thread(init, lasting=True)

    @property
    def is_joined(self) -> bool:
        """False once anyone has called `ray.shutdown`."""
        return self._node is not None and self._node is ray_internals.joined_node()

    def await_start(self) -> None:
        logs = f"Ray's logs are under {self._folder or os.environ['RAY_TMPDIR']}."
        if not wait(self.starting, partial(self.supervisor.failure, "gcs_server")):
            # That thread is stuck for good, and has the lock that this would wait for.
            atexit.unregister(sys.modules["ray"].shutdown)
            raise RuntimeError(f"{self.supervisor.failure()}. {logs}")
        if error := self.starting.exception():
            self.supervisor.fail("it could not start")
            if isinstance(error, ChildProcessError) or "timed out during startup" in str(error):
                busy = "its node did not come up, as on a very busy machine or under a low `ulimit`"
                raise TooSlow(f"{busy}. {logs}") from error
            raise RuntimeError(f"{error} ({logs})") from error
        self._node = ray_internals.joined_node()
        self.address = str(sys.modules["ray"].get_runtime_context().gcs_address)
        with suppress(psutil.Error):
            raylet = psutil.Process(self.supervisor.processes["raylet"].pid)
            self._agents = raylet.children(recursive=True)
        for agent in self._agents:
            self.end_with_script(agent.pid)
        self.supervisor.watch(self.address)
        self._relay_logs()

    def _relay_logs(self) -> None:
        """Show what workers print, such as a `py_func`'s output or a driver's last words."""
        relay = ray_internals.log_relay(self.supervisor.failure)
        lock, pid = threading.Lock(), os.getpid()

        def once() -> None:
            if os.getpid() == pid:
                with lock, suppress(OSError, ValueError):
                    relay()

        def keep_on() -> None:
            while self.is_joined:
                time.sleep(TICK_SECONDS)
                once()

        in_thread(keep_on)
        atexit.register(once)

    def end_with_script(self, pid: int) -> None:
        assert self._sentinel.stdin
        with suppress(OSError):
            self._sentinel.stdin.write(b"%d\n" % pid)

    def _on_failure(self, why: str) -> None:
        if self._node is None and threading.main_thread().is_alive():
            # The error of a failed start names the logs, so they stay unless the script has ended.
            self._sentinel.kill()
        for agent in self._agents:
            with suppress(psutil.Error):
                agent.kill()
        if self.is_joined:
            text = (
                f"The private Ray has failed: {why}. Workers that are still running keep their "
                "variables, and another Ray starts when one is needed."
            )
            warnings.warn_explicit(text, UserWarning, *users_line())


def start() -> str:
    """Start it and join it, and give its address."""
    global _latest
    if _latest is None or _latest.starting.done():
        _ensure_token()
        _latest = PrivateRay()
    _latest.await_start()
    return _latest.address


def joined() -> PrivateRay | None:
    """The private Ray that this process is in, though it may have failed."""
    return _latest if _latest and _latest.is_joined else None


def failure() -> str:
    """What has become of the private Ray that this process is in, if it has failed."""
    return private.supervisor.failure() if (private := joined()) else ""


def _start_sentinel(folder: str | None) -> subprocess.Popen[bytes]:
    sentinel = subprocess.Popen(
        [sys.executable, "-P", str(Path(__file__).with_name("sentinel.py")), folder or ""],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    # This keeps its input open to the very end of the process, after Ray's own exit handlers.
    threading.Thread(target=sentinel.wait, name="dataflow sentinel", daemon=True).start()
    return sentinel


def _ensure_token() -> None:
    """Ray keeps a process's first token for good, so one that the user has is not displaced."""
    has_own = os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH")
    if not has_own and not os.path.isfile(os.path.expanduser("~/.ray/auth_token")):
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)


def _new_folder() -> str:
    usual = tempfile.gettempdir()
    for place in (usual, "/tmp", "/var/tmp", "/dev/shm"):
        if _FIT_FOR_SOCKETS.fullmatch(place):
            with suppress(OSError):
                return tempfile.mkdtemp(prefix="df-", dir=place)
    return tempfile.mkdtemp(prefix="df-")
