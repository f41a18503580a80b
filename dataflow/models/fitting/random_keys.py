"""Which random numbers a Model's steps draw.

A random op's key follows from its name, and default names depend on what else the graph holds. So
a checkpoint keeps the keys, and the traces of a resumed `fit` take those before they first run.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

import numpy as np

from dataflow.core.tensor import Operation
from dataflow.models.tracing import Trace
from dataflow.primitives.elementwise import Philox
from dataflow.primitives.sources import Constant


def keys_of(trace: Trace) -> list[int]:
    return [_key(op) for op in _key_ops(trace)]


def set_keys(trace: Trace, keys: Sequence[int]) -> None:
    """A trace with another number of random ops is another model's, and is left as it is."""
    ops = _key_ops(trace)
    for op, key in zip(ops, keys, strict=True) if len(ops) == len(keys) else ():
        op._primitive = Constant(np.array(key, np.int64))


def derived_keys(trace: Trace, *origin: object) -> list[int]:
    """Keys that follow from `origin` alone. Ops that were to draw alike still do."""
    numbers: dict[int, int] = {}
    texts = (ascii((origin, numbers.setdefault(key, len(numbers)))) for key in keys_of(trace))
    digests = (hashlib.sha256(text.encode()).digest() for text in texts)
    return [int.from_bytes(digest[:8], "little", signed=True) for digest in digests]


def _key_ops(trace: Trace) -> list[Operation]:
    """Those that the trace built. An older one may be in a plan already."""
    draws = (op.inputs[2].op for op in trace.ops if isinstance(op._primitive, Philox))
    first = trace.inputs[0].op._index
    return [op for op in draws if op._index > first and isinstance(op._primitive, Constant)]


def _key(op: Operation) -> int:
    assert isinstance(op._primitive, Constant)
    return int(op._primitive.value)
