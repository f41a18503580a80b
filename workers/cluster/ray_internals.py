"""Every use of Ray's private names, for what Ray has no public call or switch.

`pyproject.toml` bounds Ray's version. Raise the bound only once `test_ray_internals.py` and the
tests beside it pass. Each function imports Ray itself, since Ray reads its settings as it loads.
"""

from __future__ import annotations

import importlib
import inspect
import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import Any

_RAYLET_SECONDS = 30
_POLL_SECONDS = 0.02
# The module that `worker_main.py` goes on to run.
WORKER_MODULE = "ray._private.workers.default_worker"


def init(folder: str | None, processes: dict[str, subprocess.Popen[bytes]], **options: Any) -> None:
    """`ray.init` with the patches of a private Ray. `processes` gains each one as it starts."""
    import ray
    from ray._private import auto_init_hook, node, ray_constants, services, utils, worker

    # Ray reads these as it is imported, which the user may have done already.
    _patch(ray_constants, ENABLE_RAY_CLUSTER=False, RAY_ENABLE_UV_RUN_RUNTIME_ENV=False)
    # Ray would answer a plain SIGTERM to the user's process with a C++ stack trace.
    _patch(ray_constants, RAY_DISABLE_FAILURE_SIGNAL_HANDLER=True)
    # A call that comes after a shutdown would otherwise start another Ray, with the defaults.
    _patch(auto_init_hook, enable_auto_connect=False)
    # This hook reports an uncaught exception to the gcs_server, and would wait for a dead one.
    if sys.excepthook is worker.custom_excepthook:
        sys.excepthook = worker.normal_excepthook
    while_starting = {
        services: _replacements(services, processes),
        # Each is a Python process. There is nothing to scale, and `log_relay` does the other's job.
        node.Node: {"start_monitor": lambda _: None, "start_log_monitor": lambda _: None},
        # It imports a web server, to choose the options of an agent that does not run.
        utils: {"get_dashboard_dependency_error": ImportError},
    }
    with ExitStack() as undo:
        for owner, values in while_starting.items():
            undo.callback(_patch, owner, **_patch(owner, **values))
        # Ray opens its folder to every user, so it lies inside a closed one.
        ray.init(**options, _temp_dir=folder and os.path.join(folder, "ray"))


def _patch(owner: Any, **values: Any) -> dict[str, Any]:
    """Gives the old values. A name that Ray has dropped is an error, before Ray can start."""
    originals = {name: getattr(owner, name) for name in values}
    for name, value in values.items():
        setattr(owner, name, value)
    return originals


def _replacements(services: Any, processes: dict[str, subprocess.Popen[bytes]]) -> dict[str, Any]:
    from ray._private import state

    start_raylet, start_process = services.start_raylet, services.start_ray_process

    def start_with_our_workers(*arguments: Any, **more: Any) -> Any:
        call = inspect.signature(start_raylet).bind(*arguments, **more)
        call.arguments["worker_path"] = _script("worker_main.py")
        raylet = start_raylet(*call.args, **call.kwargs)
        # Ray's own wait for it would not notice its death.
        known = state.GlobalState()
        known._initialize_global_state(
            services._get_gcs_client_options(call.arguments["gcs_address"])
        )
        deadline = time.monotonic() + _RAYLET_SECONDS
        while not known.node_table() and time.monotonic() < deadline:
            if (status := raylet.process.poll()) is not None:
                raise ChildProcessError(f"its raylet ended with status {status} as it started")
            time.sleep(_POLL_SECONDS)
        return raylet

    def start_and_record(command: list[str], name: str, **more: Any) -> Any:
        if name == "raylet":
            command = _without_agents(command)
        started = start_process(command, name, **more)
        processes[name] = started.process
        return started

    return {
        # This server asks the metadata addresses even with the dashboard off.
        "start_api_server": lambda *_, **__: (None, None),
        "start_raylet": start_with_our_workers,
        "start_ray_process": start_and_record,
    }


def _without_agents(command: list[str]) -> list[str]:
    """The raylet's command, with `agent_main.py` in place of each agent."""
    _raylet: Any = importlib.import_module("ray._raylet")
    options = dict(word.split("=", 1) for word in command if "=" in word)
    folder, node = options["--session_dir"], options["--node_id"]
    # The raylet waits for its agents' ports. This is how the dashboard's says that it has none.
    for name in ("METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN"):
        _raylet.persist_port(folder, node, getattr(_raylet, f"{name}_PORT_NAME"), -1)
    port_file = Path(folder, _raylet.get_port_filename(node, _raylet.RUNTIME_ENV_AGENT_PORT_NAME))
    stand_in = [sys.executable, "-I", "-S", _script("agent_main.py")]
    on_demand = subprocess.list2cmdline([*stand_in, str(port_file)])
    real = options["--runtime_env_agent_command"]
    return [
        *(word for word in command if not word.partition("=")[0].endswith("_agent_command")),
        f"--dashboard_agent_command={subprocess.list2cmdline(stand_in)}",
        f"--runtime_env_agent_command={on_demand} {real} --runtime-env-agent-port",
    ]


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


def log_relay(has_failed: Callable[[], object]) -> Callable[[], None]:
    """A call that prints what the joined node's processes have printed since the last.

    Once Ray has failed, its own processes have only complaints of that, so they are left out.
    """
    from ray._private import log_monitor, worker

    node = joined_node()

    def show(data: dict[str, Any]) -> None:
        own = {"pid": str(data["pid"]), "localhost": node.node_ip_address}
        if isinstance(data["pid"], int) or not has_failed():
            worker.global_worker_stdstream_dispatcher.emit(data | own)

    monitor = log_monitor.LogMonitor(
        node.node_ip_address,
        node.get_logs_dir_path(),
        SimpleNamespace(publish_logs=show),
        is_proc_alive_fn=lambda _: True,
    )

    def relay() -> None:
        monitor.update_log_filenames()
        monitor.open_closed_files()
        # Each reads a thousand lines. A task that never stops printing must not delay the exit.
        for _ in range(100):
            if not monitor.check_log_files_and_publish_updates():
                break
        # They would count against the script's limit on open files.
        monitor._close_all_files()

    return relay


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
