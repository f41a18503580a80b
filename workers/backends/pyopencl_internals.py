"""Every use of pyopencl's private names and layout. Importing this does not load OpenCL.

`pyproject.toml` bounds pyopencl's version. Raise the bound only once `test_pyopencl_internals.py`
passes.
"""

from __future__ import annotations

import ctypes
import importlib.util
import linecache
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cachetools

_REMEMBERED_INVOKERS = 1024


def share_invokers() -> None:
    """Make Kernel objects cheap, since a plan has one for each launch.

    For every Kernel, pyopencl generates and compiles Python that calls it, and keeps that text for
    ever. The code holds no state and we never run it, so one copy serves each function.
    """
    from pyopencl import invoker

    generate = invoker.generate_enqueue_and_set_args

    @cachetools.cached(cachetools.LRUCache(_REMEMBERED_INVOKERS), _key, threading.Lock())
    def generate_once(*arguments: Any, **named: Any) -> Any:
        functions = generate(*arguments, **named)
        for name in list(linecache.cache):
            if name.startswith("<generated: 'pyopencl invoker"):
                linecache.cache.pop(name, None)
        return functions

    invoker.generate_enqueue_and_set_args = generate_once


def _key(*arguments: Any, **named: Any) -> tuple[Any, ...]:
    """All but the list of devices, which only decides whether to warn."""
    return tuple(x for x in (*arguments, *named.values()) if not isinstance(x, list))


def scalar_setter(function: Any) -> Callable[[int, Any], None]:
    """Sets a Kernel's by-value argument from a buffer, a hundred times sooner than `set_arg`."""
    setter: Callable[[int, Any], None] = function._set_arg_buf
    return setter


def icd_loader() -> ctypes.CDLL:
    """OpenCL's C functions, from the same ICD loader that made pyopencl's handles."""
    from pyopencl import _cl

    # Windows does not look for a function among a library's dependencies.
    return ctypes.CDLL("OpenCL.dll" if sys.platform == "win32" else _cl.__file__)


def bundled_icd_folder() -> Path | None:
    """Where pyopencl's extras, such as `pyopencl[pocl]`, put their drivers' .icd files."""
    found = importlib.util.find_spec("pyopencl")
    return Path(found.origin).parent / ".libs" if found and found.origin else None
