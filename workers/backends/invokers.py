"""Makes pyopencl's Kernel objects cheap, since a plan has one for each launch.

For every Kernel, pyopencl generates and compiles Python that calls it, and keeps that text for
ever. The code holds no state and we never run it, so one copy serves each function.
"""

from __future__ import annotations

import linecache
import threading
from collections.abc import Callable
from typing import Any

import cachetools
from pyopencl import invoker

_REMEMBERED = 1024


def _key(*arguments: Any, **named: Any) -> tuple[Any, ...]:
    """All but the list of devices, which only decides whether to warn."""
    return tuple(x for x in (*arguments, *named.values()) if not isinstance(x, list))


def _shared(generate: Callable[..., Any]) -> Callable[..., Any]:
    @cachetools.cached(cachetools.LRUCache(_REMEMBERED), _key, threading.Lock())
    def generate_once(*arguments: Any, **named: Any) -> Any:
        functions = generate(*arguments, **named)
        for name in list(linecache.cache):
            if name.startswith("<generated: 'pyopencl invoker"):
                linecache.cache.pop(name, None)
        return functions

    return generate_once


def share() -> None:
    invoker.generate_enqueue_and_set_args = _shared(invoker.generate_enqueue_and_set_args)
