"""The one Ray that this process joins. Nothing else starts Ray, or imports it before this does.

Left to itself, Ray asks cloud metadata addresses where it is, joins whichever cluster last ran on
the machine, and listens on every interface. The private Ray does none of these.
"""

from __future__ import annotations

import atexit
import logging
import os
import secrets
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest import mock

import psutil

from dataflow.errors import BadValueError, UnavailableError, UnimplementedError

_PRIVATE_ENVIRONMENT = {
    # Despite its name it works on Linux too, and makes the node's address loopback.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_AUTH_MODE": "token",
    # One for the process, since Ray remembers it across a shutdown.
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    # Ray would run the workers at low priority, and any other program could then starve a step.
    "RAY_worker_niceness": "0",
    # A call that comes after a shutdown would otherwise start another Ray, with the defaults.
    "RAY_ENABLE_AUTO_CONNECT": "0",
}

_CONNECT_SECONDS = 10

_lock = threading.Lock()
_joining: Future[None] | None = None
_address_given: str | None = None
_private_address: str | None = None


def join_if_shared(address: str | None) -> bool:
    """Whether the Ray to use is one that other jobs may use too. If so, it is now joined."""
    if address is None and not _joined() and os.environ.get("RAY_ADDRESS", "") in ("", "local"):
        return False
    join(address)
    return sys.modules["ray"].get_runtime_context().gcs_address != _private_address


def join(address: str | None) -> None:
    global _joining, _address_given
    if address is not None and not (isinstance(address, str) and address):
        raise BadValueError(f"address is 'auto' or 'host:port', not {address!r}.")
    with _lock:
        if _joining is not None and not _joining.done():
            _joining.exception()  # a start that Ctrl-C left running
        if _joined():
            _require_same(address)
            return
        address = address or os.environ.get("RAY_ADDRESS") or "local"
        if "://" in address:
            raise UnimplementedError(
                f"{address} is an address for Ray Client or Ray's job server, and a Session must "
                "run on a host of the cluster. Send the script there with `ray job submit`, or "
                "run it on one of the hosts with the head's 'host:port'."
            )
        _address_given = address
        _joining = _in_lasting_thread(_start if address == "local" else partial(_connect, address))
        try:
            _joining.result()
        except Exception as error:
            what = "start a private Ray" if address == "local" else f"join Ray at {address}"
            raise UnavailableError(f"Could not {what}: {error}") from error


def _joined() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def _require_same(address: str | None) -> None:
    import ray

    if ray.util.client.ray.is_connected():
        raise UnimplementedError(
            "This process reaches Ray through Ray Client, and a Session must run on a host of the "
            "cluster. Send the script there with `ray job submit`."
        )
    current = ray.get_runtime_context().gcs_address
    if address not in (None, "auto", current, _address_given):
        raise BadValueError(
            f"This process has joined the Ray at {current}, so it cannot join the one at {address}."
        )


def _start() -> None:
    global _private_address
    os.environ.update(_PRIVATE_ENVIRONMENT)
    import ray
    from ray._private import ray_constants, services

    # Ray reads these as it is imported, which the user may have done already.
    ray_constants.ENABLE_RAY_CLUSTER = False
    ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
    # This server asks the metadata addresses even with the dashboard off, and has no switch.
    with mock.patch.object(services, "start_api_server", return_value=(None, None)):
        ray.init(address="local", include_dashboard=False, logging_level=logging.ERROR)
    _private_address = ray.get_runtime_context().gcs_address
    _post_sentinel()


def _post_sentinel() -> None:
    agents = []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if child.name() == "raylet":
                agents += [str(agent.pid) for agent in child.children()]
    sentinel = subprocess.Popen(
        [sys.executable, "-P", str(Path(__file__).with_name("sentinel.py")), *agents],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    # At a normal exit Ray ends its own processes. A forked child's exit must not dismiss it.
    owner = os.getpid()

    @atexit.register
    def dismiss() -> None:
        if os.getpid() == owner:
            with sentinel:
                sentinel.kill()


def _connect(address: str) -> None:
    if address != "auto":
        # Ray would go on trying for minutes.
        host, _, port = address.rpartition(":")
        if not (host and port.isdecimal()):
            raise BadValueError("an address is 'auto' or 'host:port'.")
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    if not _runs_a_node():
        raise UnavailableError(
            "this machine runs no Ray node, and a Session must run on a host of the cluster. Send "
            "the script there with `ray job submit`, or add this machine with `ray start`."
        )
    import ray

    ray.init(address=address, logging_level=logging.ERROR)


def _runs_a_node() -> bool:
    """Whether a raylet runs here. One at an address that is not ours is another container's."""
    for process in psutil.process_iter(["name"]):
        with suppress(psutil.Error, OSError):
            if process.info["name"] == "raylet":
                for word in process.cmdline():
                    if word.startswith("--node_ip_address="):
                        host = word.partition("=")[2]
                        family = socket.AF_INET6 if ":" in host else socket.AF_INET
                        socket.create_server((host, 0), family=family).close()
                return True
    return False


def _in_lasting_thread(function: Callable[[], None]) -> Future[None]:
    """Linux ends Ray's processes with the thread that started them, and the caller's may be brief.

    Away from the main thread, Ray also leaves the user's SIGTERM handler alone.
    """
    future: Future[None] = Future()

    def run() -> None:
        try:
            function()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(None)
            threading.Event().wait()

    threading.Thread(target=run, name="dataflow Ray", daemon=True).start()
    return future
