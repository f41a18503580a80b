"""Lets a forked child end as any program does, though it has a copy of its parent's Ray client.

The copy has no threads, so shutting it down would hang or crash. It also shares its parent's
sockets and processes, which are not the child's to close.
"""

from __future__ import annotations

import atexit
import ctypes
import sys

from dataflow.support import system
from workers.cluster import ray_internals


def abandon_ray() -> None:
    if ray_internals.joined_node() is None or not sys.modules["ray"].is_initialized():
        return
    atexit.unregister(sys.modules["ray"].shutdown)
    # Python empties every module as it ends. These references are never given up.
    packages = "ray.", "workers.cluster."
    held = [dict(vars(x)) for name, x in list(sys.modules.items()) if name.startswith(packages)]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(held))
    system.skip_native_exit_handlers()
