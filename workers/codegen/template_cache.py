"""Keeps compiled templates on disk. Parsing them takes half of a first step with warm kernels.

Jinja's own file cache holds pickles, and does not notice damage.
"""

from __future__ import annotations

import importlib.util
import marshal

import jinja2
from jinja2.bccache import Bucket

from dataflow.support import switches
from workers.support.disk_cache import DiskCache, Entry, cache_folder, fingerprint

# Raise it when the Environment's options change, since they are compiled in.
_FORMAT = 1
_MOST_BYTES = 8 << 20


class TemplateCache(jinja2.BytecodeCache):
    def load_bytecode(self, bucket: Bucket) -> None:
        if switches.enabled("kernel_cache") and (entry := _disk().find(_name(bucket))):
            bucket.code = marshal.loads(entry.program)

    def dump_bytecode(self, bucket: Bucket) -> None:
        if switches.enabled("kernel_cache"):
            _disk().store(Entry((_name(bucket),), marshal.dumps(bucket.code)))


def _disk() -> DiskCache:
    return DiskCache(cache_folder() / "templates", _MOST_BYTES)


def _name(bucket: Bucket) -> str:
    identity = _FORMAT, importlib.util.MAGIC_NUMBER, jinja2.__version__, bucket.key, bucket.checksum
    return f"template_{fingerprint(identity, 32)}"
