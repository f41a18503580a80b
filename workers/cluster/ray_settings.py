"""How a private Ray is set up. What takes a patch to Ray's own code is in `ray_internals`.

Left to itself, Ray asks cloud metadata addresses where it is, joins whichever cluster last ran on
the machine, and listens on every interface. When one of its processes dies, it ends the workers and
then the script. This one does none of these.
"""

from __future__ import annotations

import logging
import os
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from dataflow.support import system
from workers.cluster import masks, ray_internals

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
    # Its clients would exit, the script among them, a minute after the gcs_server's death.
    "RAY_gcs_rpc_server_reconnect_timeout_s": str(10**9),
    # Shutting down a Ray that has failed would wait to deliver these.
    "RAY_task_events_report_interval_ms": "0",
    masks.RAY_HIDES: "0",
    "DF_WORKER_MODULE": ray_internals.WORKER_MODULE,
}

# Only `transport="ray"` and Ray Data use the object store, so it gets a small part of a limit.
_STORE_SHARE = 1 / 16


def init(folder: str | None, processes: dict[str, subprocess.Popen[bytes]]) -> None:
    """Start it and join it. Each of its processes is added to `processes` as it starts."""
    # Only Ray's own processes may inherit the settings: the user's may be for another cluster.
    with environment(_settings()):
        ray_internals.init(
            folder,
            processes,
            address="local",
            include_dashboard=False,
            logging_level=logging.ERROR,
            object_store_memory=_object_store_bytes(),
        )


@contextmanager
def environment(settings: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings.keys() - before.keys():
            os.environ.pop(name, None)
        os.environ.update(before)


def _settings() -> dict[str, str]:
    # A client of Ray exits when the process that it takes for the raylet has gone.
    settings = dict.fromkeys(("RAY_RAYLET_PID", "DF_SCRIPT_PID"), str(os.getpid()))
    if system.limit("AS"):
        # glibc reserves 64 MiB of addresses for each thread, and a worker has fifty threads.
        settings["MALLOC_ARENA_MAX"] = os.environ.get("MALLOC_ARENA_MAX", "2")
    return _SETTINGS | masks.for_ray() | settings


def _object_store_bytes() -> int | None:
    """Ray's own choice, 30% of the memory, is one file that each of its clients maps whole."""
    limits = [limit for limit in (system.limit("AS"), system.limit("FSIZE")) if limit]
    return ray_internals.object_store_bytes(min(limits) * _STORE_SHARE) if limits else None
