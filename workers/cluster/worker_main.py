"""What a private Ray runs to start each of its workers. It is run as a script.

A worker exits within a second of the process that RAY_RAYLET_PID names, which the raylet sets to
its own. These workers hold the script's variables, so they name the script.
"""

import os
import runpy
import sys
import threading
import time
from contextlib import suppress

import psutil


def _end_with(pid: int) -> None:
    """Ray's own check begins only once the worker has reached the gcs_server, which may be dead."""
    with suppress(psutil.NoSuchProcess):
        script = psutil.Process(pid)
        while script.is_running() and script.status() != psutil.STATUS_ZOMBIE:
            time.sleep(1)
    os._exit(1)


if __name__ == "__main__":
    os.environ["DF_RAYLET_PID"] = os.environ["RAY_RAYLET_PID"]
    os.environ["RAY_RAYLET_PID"] = os.environ["DF_SCRIPT_PID"]
    script_pid = int(os.environ["DF_SCRIPT_PID"])
    threading.Thread(target=_end_with, args=(script_pid,), daemon=True).start()
    # The modules beside this one must not hide a user's.
    if not sys.flags.safe_path:
        del sys.path[0]
    runpy.run_module(os.environ["DF_WORKER_MODULE"], run_name="__main__", alter_sys=True)
