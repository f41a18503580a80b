"""Digests of what ops compute. They owe nothing to names, devices or the order of building."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from dataflow.core.tensor import Operation, Tensor
from dataflow.dtypes import DType
from dataflow.primitives.boundary import Read
from dataflow.primitives.elementwise import Cast, Function, Philox
from dataflow.primitives.flow import Body
from dataflow.primitives.shaping import Identity
from dataflow.primitives.state import Assign, NoOp, ReadAfter, ReadLatest


def digest(
    roots: Iterable[Operation], given: Mapping[Operation, str], variables: Mapping[str, str]
) -> str:
    """`given` stands in for some ops and all behind them, and `variables` renames those."""
    roots, known = list(roots), dict(given)
    pending = list(roots)
    while pending:
        op = pending.pop()
        if op in known:
            continue
        sources: list[Operation] = []
        kind = _described(op, variables, sources.append)
        if missing := [x for x in sources if x not in known]:
            pending += [op, *missing]
        else:
            known[op] = _hashed(kind, *map(known.get, sources)) if kind else known[sources[0]]
    return _hashed(*map(known.get, roots))


def _described(
    op: Operation, variables: Mapping[str, str], note: Callable[[Operation], None]
) -> Any:
    """What it does, or None if it passes its operand on. Its sources go to `note`."""
    primitive = op._primitive
    if isinstance(primitive, Philox):
        # Its other operands say which numbers it draws.
        return "random"
    for source in op.control_inputs if isinstance(primitive, NoOp) else (x.op for x in op.inputs):
        note(source)
    # The same data may come in another type.
    if isinstance(primitive, Cast | ReadAfter):
        return None
    if isinstance(primitive, Identity):
        return None if primitive.differentiable else "stop_gradient"
    if isinstance(primitive, Read | ReadLatest | Assign):
        combine = _plain(getattr(primitive, "combine", None), note)
        return primitive.kind, variables.get(primitive.variable), str(primitive.type), combine
    return _plain(primitive, note)


def _plain(value: Any, note: Callable[[Operation], None]) -> Any:
    if isinstance(value, Tensor):
        note(value.op)
        return "tensor"
    if isinstance(value, Body):
        return _plain(value.results, note)
    if isinstance(value, Function | DType):
        return value.name
    if isinstance(value, np.ndarray):
        content = ascii(value.tolist()).encode() if value.dtype.hasobject else value.tobytes()
        return value.shape, hashlib.sha256(content).hexdigest()
    if is_dataclass(value) and not isinstance(value, type):
        return type(value).__name__, [_plain(getattr(value, x.name), note) for x in fields(value)]
    if isinstance(value, list | tuple):
        return [_plain(item, note) for item in value]
    is_plain = isinstance(value, int | float | str | np.generic | None)
    return str(value) if is_plain else getattr(value, "__name__", type(value).__name__)


def _hashed(*parts: Any) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]
