"""Checks the arguments of a dataset's methods."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

from dataflow.core.specs import TensorSpec
from dataflow.data.functions import Count
from dataflow.errors import BadTypeError, BadValueError
from dataflow.ops.sizes import as_int
from dataflow.support import nest

AUTOTUNE = -1

PathLike: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = PathLike | Sequence[PathLike]


def as_paths(given: Any) -> list[Path]:
    listed = [given] if isinstance(given, str | bytes | os.PathLike) else list(given)
    if not listed:
        raise BadValueError("No file was named.")
    return [Path(os.fsdecode(path)) for path in listed]


def as_types(signature: Any) -> Any:
    if signature is None:
        return None
    if not all(isinstance(spec, TensorSpec) for spec in nest.flatten(signature)):
        raise BadTypeError(f"A signature is made of df.TensorSpec, not {signature!r:.80}.")
    return nest.map_leaves(lambda spec: spec._type, signature)


def as_seed(seed: Any) -> int | None:
    return None if seed is None else as_int(seed)


def positive(name: str, value: Any) -> int:
    """A count that must be known while building."""
    Count(name, number := as_int(value), least=1)
    return number


def amount(name: str, value: int | None, automatic: int) -> int:
    """A positive count, for which None is one and AUTOTUNE is `automatic`."""
    if value is None:
        return 1
    return automatic if value == AUTOTUNE else positive(name, value)
