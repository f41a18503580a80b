"""Starts a Ray for this process alone, which leaves nothing behind.

Left to itself, Ray asks cloud metadata addresses where it is, joins whichever cluster last ran on
the machine, and listens on every interface. This one does none of these.
"""

from __future__ import annotations

import logging
import os
import re
import secrets
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil

_SETTINGS = {
    # Despite its name it works on Linux too, and makes the node's address loopback.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_AUTH_MODE": "token",
    # Ray would run the workers at low priority, and any other program could then starve a step.
    "RAY_worker_niceness": "0",
    # It would start an idle Python for every core.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # It would kill our workers when other programs fill the memory, and print a line every ten
    # seconds while they fill the disk.
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_local_fs_capacity_threshold": "1",
}

# A socket's path may have 103 bytes on macOS. Our folder takes 16 of them, and Ray up to 66.
_FIT_FOR_SOCKETS = re.compile(r"/[\w./-]{1,20}", re.ASCII)


class TooSlow(RuntimeError):
    """Ray's agent has a fixed 15 seconds to start, too few on a cold disk or a busy host."""


def start() -> str:
    """Start it and join it, and give its address. Linux ends it with the calling thread."""
    _ensure_token()
    folder = None if "RAY_TMPDIR" in os.environ else _new_folder()
    # Only Ray's own processes may inherit the settings: the user's may be for another cluster.
    with _environment(_SETTINGS):
        import ray
        from ray._private import auto_init_hook, ray_constants, services

        # Ray reads these as it is imported, which the user may have done already.
        ray_constants.ENABLE_RAY_CLUSTER = False
        ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
        # Ray would answer a plain SIGTERM to the user's process with a C++ stack trace.
        ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER = True
        # A call that comes after a shutdown would otherwise start another Ray, with the defaults.
        auto_init_hook.enable_auto_connect = False
        # This server asks the metadata addresses even with the dashboard off, and has no switch.
        with mock.patch.object(services, "start_api_server", return_value=(None, None)):
            try:
                ray.init(
                    address="local",
                    include_dashboard=False,
                    logging_level=logging.ERROR,
                    # Ray opens its folder to every user, so it lies inside a closed one.
                    _temp_dir=folder and os.path.join(folder, "ray"),
                )
            except Exception as error:
                logs = f"Ray's logs are under {folder or os.environ['RAY_TMPDIR']}."
                if "timed out during startup" in str(error):
                    busy = "its node did not come up in time, as on a very busy machine"
                    raise TooSlow(f"{busy}. {logs}") from error
                raise RuntimeError(f"{error} ({logs})") from error
    _post_sentinel(folder)
    return str(ray.get_runtime_context().gcs_address)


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


@contextmanager
def _environment(settings: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings.keys() - before.keys():
            os.environ.pop(name, None)
        os.environ.update(before)


def _post_sentinel(folder: str | None) -> None:
    agents = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if child.name() == "raylet":
                agents += [str(agent.pid) for agent in child.children()]
    sentinel = subprocess.Popen(
        [sys.executable, "-P", str(Path(__file__).with_name("sentinel.py")), folder or "", *agents],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    # This keeps its input open to the very end of the process, after Ray's own exit handlers.
    threading.Thread(target=sentinel.wait, name="dataflow sentinel", daemon=True).start()
