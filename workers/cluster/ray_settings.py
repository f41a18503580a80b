"""How a private Ray is set up, and where that takes a change to Ray's own code.

Left to itself, Ray asks cloud metadata addresses where it is, joins whichever cluster last ran on
the machine, and listens on every interface. When one of its processes dies, it ends the workers and
then the script. This one does none of these.
"""

from __future__ import annotations

import inspect
import logging
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

from dataflow.support import system
from workers.cluster import masks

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
}

# Only `transport="ray"` and Ray Data use the object store, so it gets a small part of a limit.
_STORE_SHARE = 1 / 16
_RAYLET_SECONDS = 30
_AGENT_OPTION = re.compile(r"--\w+_agent_command=")


def init(folder: str | None, processes: dict[str, subprocess.Popen[bytes]]) -> None:
    """Start it and join it. Each of its processes is added to `processes` as it starts."""
    # Only Ray's own processes may inherit the settings: the user's may be for another cluster.
    with environment(_settings()):
        import ray
        from ray._private import auto_init_hook, ray_constants, services, worker

        # Ray reads these as it is imported, which the user may have done already.
        ray_constants.ENABLE_RAY_CLUSTER = False
        ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
        # Ray would answer a plain SIGTERM to the user's process with a C++ stack trace.
        ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER = True
        # A call that comes after a shutdown would otherwise start another Ray, with the defaults.
        auto_init_hook.enable_auto_connect = False
        # This hook reports an uncaught exception to the gcs_server, and would wait for a dead one.
        if sys.excepthook is worker.custom_excepthook:
            sys.excepthook = worker.normal_excepthook
        with mock.patch.multiple(services, **_replacements(services, processes)):
            ray.init(
                address="local",
                include_dashboard=False,
                logging_level=logging.ERROR,
                object_store_memory=_object_store_bytes(),
                # Ray opens its folder to every user, so it lies inside a closed one.
                _temp_dir=folder and os.path.join(folder, "ray"),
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


def _replacements(services: Any, processes: dict[str, subprocess.Popen[bytes]]) -> dict[str, Any]:
    """Functions of `ray._private.services`, for which Ray has no switch."""
    start_raylet, start_process = services.start_raylet, services.start_ray_process

    def start_with_our_workers(*arguments: Any, **more: Any) -> Any:
        call = inspect.signature(start_raylet).bind(*arguments, **more)
        call.arguments["worker_path"] = _script("worker_main.py")
        raylet = start_raylet(*call.args, **call.kwargs)
        # Ray's own wait for it would not notice its death.
        where = call.arguments["gcs_address"], call.arguments["plasma_store_name"]
        for _ in range(_RAYLET_SECONDS):
            if (status := raylet.process.poll()) is not None:
                raise ChildProcessError(f"its raylet ended with status {status} as it started")
            with suppress(TimeoutError):
                services.wait_for_node(*where, timeout=1)
                break
        return raylet

    def start_and_record(command: list[str], name: str, **more: Any) -> Any:
        wrapper = subprocess.list2cmdline([sys.executable, "-I", "-S", _script("agent_main.py")])
        command = [_AGENT_OPTION.sub(lambda match: f"{match[0]}{wrapper} ", x) for x in command]
        started = start_process(command, name, **more)
        processes[name] = started.process
        return started

    return {
        # This server asks the metadata addresses even with the dashboard off.
        "start_api_server": lambda *_, **__: (None, None),
        "start_raylet": start_with_our_workers,
        "start_ray_process": start_and_record,
    }


def _script(name: str) -> str:
    return str(Path(__file__).with_name(name))


def _object_store_bytes() -> int | None:
    """Ray's own choice, 30% of the memory, is one file that each of its clients maps whole."""
    from ray._private import ray_constants, utils

    limits = [limit for limit in (system.limit("AS"), system.limit("FSIZE")) if limit]
    if not limits:
        return None
    usual = utils.resolve_object_store_memory(utils.estimate_available_memory())
    least = ray_constants.OBJECT_STORE_MINIMUM_MEMORY_BYTES
    return int(max(min(usual, min(limits) * _STORE_SHARE), least))
