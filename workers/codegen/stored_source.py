"""Generated source on disk, so that like devices and later runs write none of it again."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

import jinja2

from dataflow.support import switches
from dataflow.support.gc_pause import collector_paused
from placement.fusion.kernel import Kernel
from workers.support import result_cache
from workers.support.disk_cache import Entry
from workers.support.result_cache import NotStorableError, plain

T = TypeVar("T")

_MOST_BYTES, _MOST_FILES = 64 << 20, 1024
# Like devices each write some of the kernels, this many at a time.
_KERNELS_A_FILE = 32


@collector_paused()
def stored_source(
    kernels: Collection[Kernel], facts: object, write: Callable[[Kernel], T]
) -> dict[Kernel, T]:
    """What `write` gives for each kernel. `facts` are all else that it depends on."""
    is_wanted = kernels and switches.enabled("kernel_cache")
    disk = result_cache.results_in("generated", _MOST_BYTES, _MOST_FILES) if is_wanted else None
    if disk is None:
        return {kernel: write(kernel) for kernel in kernels}
    prefix, described = result_cache.name_of((jinja2.__version__, plain(facts))), cache(plain)
    named: dict[str, Kernel] = {}
    found: dict[Kernel, T] = {}
    for kernel in kernels:
        try:
            named[result_cache.digest_of((prefix, _facts(kernel, described)))] = kernel
        except NotStorableError:
            found[kernel] = write(kernel)

    def restore(entry: Entry) -> dict[str, T]:
        results = result_cache.loads(entry.program)
        is_whole = isinstance(results, list) and len(results) == len(entry.names)
        return dict(zip(entry.names, results, strict=True)) if is_whole else {}

    def make(names: list[str]) -> dict[str, T]:
        results = [write(named[name]) for name in names]
        with suppress(NotStorableError):
            disk.store(Entry(tuple(names), result_cache.dumps(results)))
        return dict(zip(names, results, strict=True))

    for batch in disk.obtain(list(named), _KERNELS_A_FILE, restore, make):
        found.update((named[name], batch[name]) for name in batch.keys() & named.keys())
    return found


def _facts(kernel: Kernel, described: Callable[[Any], object]) -> object:
    steps = [(described(x.primitive), x.operands, described(x.type)) for x in kernel.body]
    return [*map(described, kernel.inputs)], steps, kernel.outputs
