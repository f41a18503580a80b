"""Whether another process is alive, and how long one that does not answer is waited for."""

from __future__ import annotations

import math
import os
from contextlib import suppress

import psutil

from dataflow.errors import BadValueError

# How often a wait checks on the other process. A shorter wait costs no call.
TICK_SECONDS = 0.5


class WorkerDied(Exception):
    """What a call to a worker raises when its process has ended."""


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


def is_stopped(pid: int) -> bool:
    """A process that a debugger holds does not count."""
    try:
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False


def patience() -> float:
    """The seconds for which a process may stay stopped, or a host or a GPU silent."""
    text = os.environ.get("DATAFLOW_PATIENCE", "").strip() or "20"
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise BadValueError(f"DATAFLOW_PATIENCE is a positive number of seconds, not {text!r}.")
