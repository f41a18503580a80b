"""Damages good inputs, and holds a reader to a cap on its time and memory.

Each test tries the same few inputs in every run. `FUZZ=100 pytest tests/fuzz` tries a hundred times
as many, and new ones each time.
"""

import copy
import json
import os
import resource
import signal
import warnings
from contextlib import contextmanager

import psutil
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

import dataflow as df

_SCALE = int(os.environ.get("FUZZ", "0"))
_SECONDS = 20


def fuzzed(examples):
    return settings(
        max_examples=examples * (_SCALE or 1),
        derandomize=not _SCALE,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


class Stuck(BaseException):
    """No reader's `except` can swallow it."""


def _stuck(*_):
    raise Stuck


@contextmanager
def capped(nbytes=1 << 30):
    before = resource.getrlimit(resource.RLIMIT_AS)
    handler = signal.signal(signal.SIGVTALRM, _stuck)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + nbytes, before[1]))
    # It counts the processor's time, so a busy machine does not set it off.
    signal.setitimer(signal.ITIMER_VIRTUAL, _SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        resource.setrlimit(resource.RLIMIT_AS, before)
        signal.signal(signal.SIGVTALRM, handler)


REFUSED = object()


def attempt(read, *arguments, may_exhaust=False):
    """What it gives, or REFUSED if it raises one of our errors, of a length that can be read."""
    with capped(), warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        try:
            return read(*arguments)
        except df.errors.DataflowError as error:
            assert may_exhaust or not isinstance(error, df.errors.ResourceExhaustedError)
            assert 0 < len(str(error)) < 5000
            return REFUSED
        except MemoryError:
            assert may_exhaust
            return REFUSED


_EDGES = [b"\0", b"\xff", b"\x7f\xff\xff\xff", b"\xff" * 8, bytes(8), b"\n", b'"', b"-", b"9" * 30]


def _spliced(data, changes):
    for start, removed, inserted in changes:
        removed = len(inserted) if removed is None else removed
        data = data[:start] + inserted + data[start + removed :]
    return data


def damaged_bytes(data, pieces=_EDGES):
    """With bytes overwritten, inserted or removed, or cut short."""
    change = st.tuples(
        st.sampled_from(range(len(data) + 1)),
        st.sampled_from([None, None, None, None, 0, 1, 7, len(data)]),
        st.binary(max_size=4) | st.sampled_from(pieces),
    )
    return st.lists(change, min_size=1, max_size=3).map(lambda changes: _spliced(data, changes))


# What `json.dumps` cannot write goes in after it has written the rest.
_TEXTS = {"@deep": "[" * 5000 + "]" * 5000, "@digits": "9" * 5000, "@overflow": "1e999"}
_ODD = [
    *(0, 1, 2, -1, 7, 2**31, 2**40, 2**63, -(2**63) - 1, 10**400, 0.5, 5e-324, 1e308, -1e308),
    *(float("nan"), None, True, "", "..", "a/b", "\0", "\ud800", "é" * 5000, *_TEXTS),
    *([], [0], [-1], [[]], [None], [2**40] * 3, [1] * 100, {}, {"op": 0}, {"0": []}),
]
_NEAR = [-1, 1, 2, 10]


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


def at(value, path):
    for key in path:
        value = value[key]
    return value


def damaged_json(document):
    """Its text, with one value dropped, repeated, nudged, made odd, or taken from a like place.

    References that are nudged or taken from elsewhere dangle, or form cycles. A kind of field is
    chosen first, so that a rare one is tried as often as any.
    """
    kinds = {}
    for path in places(document):
        kinds.setdefault(tuple(x for x in path if isinstance(x, str))[-2:], []).append(path)

    @st.composite
    def changed(draw):
        alike = st.sampled_from(kinds[draw(st.sampled_from(list(kinds)))])
        *path, key = 0, *draw(alike)
        # Only what leads to the change is copied.
        top = parent = [document]
        for step in path:
            parent[step] = parent = copy.copy(parent[step])
        how = draw(st.sampled_from(["odd", "odd", "like", "near", "drop", "repeat"]))
        if how == "drop" and path:
            del parent[key]
        elif how == "repeat" and path and isinstance(parent, list):
            parent.insert(key, parent[key])
        elif how == "near" and type(parent[key]) is int:
            parent[key] += draw(st.sampled_from(_NEAR))
        elif how == "like":
            parent[key] = at(document, draw(alike))
        else:
            parent[key] = draw(st.sampled_from(_ODD))
        text = json.dumps(top[0])
        for name, spelt in _TEXTS.items():
            text = text.replace(f'"{name}"', spelt)
        return text

    return changed()


def strict_json(text):
    """As a browser would read it."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)
