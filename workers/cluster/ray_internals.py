"""Every use of Ray's private names, for what Ray has no public call or switch.

`pyproject.toml` bounds Ray's version. Raise the bound only once `test_ray_internals.py` and the
tests beside it pass. Each function imports Ray itself, since Ray reads its settings as it loads.
"""

from __future__ import annotations

import inspect
import os
import re
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

_RAYLET_SECONDS = 30
_AGENT_OPTION = re.compile(r"--\w+_agent_command=")
# The module that `worker_main.py` goes on to run.
WORKER_MODULE = "ray._private.workers.default_worker"


def init(folder: str | None, processes: dict[str, subprocess.Popen[bytes]], **options: Any) -> None:
    """`ray.init` with the patches of a private Ray. `processes` gains each one as it starts."""
    import ray
    from ray._private import auto_init_hook, ray_constants, services, worker

    # Ray reads these as it is imported, which the user may have done already.
    _patch(ray_constants, ENABLE_RAY_CLUSTER=False, RAY_ENABLE_UV_RUN_RUNTIME_ENV=False)
    # Ray would answer a plain SIGTERM to the user's process with a C++ stack trace.
    _patch(ray_constants, RAY_DISABLE_FAILURE_SIGNAL_HANDLER=True)
    # A call that comes after a shutdown would otherwise start another Ray, with the defaults.
    _patch(auto_init_hook, enable_auto_connect=False)
    # This hook reports an uncaught exception to the gcs_server, and would wait for a dead one.
    if sys.excepthook is worker.custom_excepthook:
        sys.excepthook = worker.normal_excepthook
    originals = _patch(services, **_replacements(services, processes))
    try:
        # Ray opens its folder to every user, so it lies inside a closed one.
        ray.init(**options, _temp_dir=folder and os.path.join(folder, "ray"))
    finally:
        _patch(services, **originals)


def _patch(module: Any, **values: Any) -> dict[str, Any]:
    """Gives the old values. A name that Ray has dropped is an error, before Ray can start."""
    originals = {name: getattr(module, name) for name in values}
    vars(module).update(values)
    return originals


def _replacements(services: Any, processes: dict[str, subprocess.Popen[bytes]]) -> dict[str, Any]:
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


def filter_raylet_messages(is_hidden: Callable[[str], bool]) -> None:
    """Keep some of the raylet's messages from being printed."""
    from ray._private import worker

    show = worker.print_to_stdstream

    def show_unless_hidden(data: dict[str, Any], ignore_prefix: bool) -> None:
        if not (data.get("pid") == "raylet" and is_hidden(" ".join(data["lines"]))):
            show(data, ignore_prefix)

    _patch(worker, print_to_stdstream=show_unless_hidden)


def joined_node() -> Any:
    """The node that this process has joined, or None. Asking does not import Ray."""
    # A fork may come while another thread is importing it.
    worker = getattr(sys.modules.get("ray._private.worker"), "global_worker", None)
    return worker and worker.node


def started_here() -> bool:
    """Whether this process's `ray.init` started the cluster that it is in."""
    return bool(joined_node().is_head())


def canonical_address(address: str) -> str:
    from ray._private.services import canonicalize_bootstrap_address

    return str(canonicalize_bootstrap_address(address))


def free_cpus() -> dict[str, int]:
    """For each node, by its id."""
    from ray._private.state import available_resources_per_node

    return {node: int(x.get("CPU", 0)) for node, x in available_resources_per_node().items()}


def object_store_bytes(most: float) -> int:
    """The size that Ray would choose, cut to `most` as far as Ray allows."""
    from ray._private import ray_constants, utils

    usual = utils.resolve_object_store_memory(utils.estimate_available_memory())
    return int(max(min(usual, most), ray_constants.OBJECT_STORE_MINIMUM_MEMORY_BYTES))
