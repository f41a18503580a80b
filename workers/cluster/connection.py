"""The one Ray that this process joins. Nothing else starts Ray, or imports it before this does."""

from __future__ import annotations

import logging
import os
import socket
import sys
import threading
import warnings
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

import psutil

from dataflow.errors import BadValueError, UnavailableError, UnimplementedError
from dataflow.support import system
from dataflow.support.gc_pause import collector_paused
from workers.cluster import forks, masks, private_ray, ray_internals, ray_settings
from workers.support.threads import in_thread

_CONNECT_SECONDS = 10

_lock = threading.Lock()
_joining: Future[None] | None = None
_address_given: str | None = None
_private_address: str | None = None

system.after_fork(forks.abandon_ray)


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
        if private_ray.failure():
            sys.modules["ray"].shutdown()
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
        # In a notebook, importing Ray advertises its own widgets and tqdm's.
        warnings.filterwarnings("ignore", "IProgress not found", module="tqdm")
        logging.getLogger("ray.widgets").setLevel(logging.WARNING)
        _address_given = address
        for is_last in (False, True):
            _joining = in_thread(_start if address == "local" else partial(_connect, address))
            try:
                # Importing Ray would have it walk all that the script has imported.
                with collector_paused():
                    _joining.result()
                return
            except Exception as error:
                if is_last or not isinstance(error, private_ray.TooSlow):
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
    if address in (None, current, _address_given):
        return
    if current == _private_address:
        raise BadValueError(
            f"An earlier Session has started a private Ray at {current}, and a process joins only "
            f"one. To use {address!r}, start the program again and give it to the first Session."
        )
    if address != "auto" and not _is_one_place(address, current):
        raise BadValueError(
            f"This process has joined the Ray at {current}, so it cannot join the one at {address}."
        )


def _is_one_place(first: str, second: str) -> bool:
    """A host has several names."""

    def place(address: str) -> tuple[str, str]:
        host, _, port = ray_internals.canonical_address(address).rpartition(":")
        return socket.gethostbyname(host), port

    with suppress(OSError, ValueError):
        return first != "local" and place(first) == place(second)
    return False


def _start() -> None:
    global _private_address
    _private_address = private_ray.start()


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
    with ray_settings.environment(masks.for_ray()):
        import ray

        ray.init(address=address, logging_level=logging.ERROR)


def _runs_a_node() -> bool:
    """Whether a raylet runs here. One at an address that is not ours is another container's."""
    for process in psutil.process_iter(["name"]):
        with suppress(psutil.Error, OSError):
            if process.info["name"] in ("raylet", "raylet.exe"):
                for word in process.cmdline():
                    if word.startswith("--node_ip_address="):
                        host = word.partition("=")[2]
                        family = socket.AF_INET6 if ":" in host else socket.AF_INET
                        socket.create_server((host, 0), family=family).close()
                return True
    return False
