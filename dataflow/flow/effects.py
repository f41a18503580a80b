"""Ops that act on the user's own machine: they print, and read and write files."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from dataflow import dtypes
from dataflow.core import shapes
from dataflow.core.graph import get_default_graph
from dataflow.core.shapes import TensorType
from dataflow.core.tensor import Operation, Tensor
from dataflow.errors import InvalidArgumentError, NotFoundError, UnavailableError
from dataflow.primitives.base import Primitive, require_kinds
from dataflow.primitives.flow import Call
from dataflow.support.formatting import Template, filled


@dataclass(frozen=True, eq=False)
class Act(Call):
    """A Call with no results that the driver makes, once in each run that needs it."""

    results: tuple[TensorType, ...] = ()

    in_driver = True


def act(action: Callable[..., Any], operands: Sequence[Tensor]) -> Operation:
    return get_default_graph()._add(Act(action), operands).op


@dataclass(frozen=True)
class Printer:
    template: Template
    edge: int
    to_stdout: bool = False
    # How many times it prints in this process, unless that is negative.
    most: int = -1
    _printed: list[None] = field(default_factory=list, init=False, compare=False)

    def __call__(self, *arrays: np.ndarray) -> list[np.ndarray]:
        if self.most >= 0:
            if len(self._printed) >= self.most:
                return []
            self._printed.append(None)
        stream = sys.stdout if self.to_stdout else sys.stderr
        print(filled(self.template, arrays, self.edge), end="", file=stream, flush=True)
        return []


@dataclass(frozen=True)
class FileWriter:
    """(name, contents). A reader finds the old file or the new, and never half of one."""

    def __call__(self, *arrays: np.ndarray) -> list[np.ndarray]:
        # Its lock takes a while to import, and most programs write no file.
        from dataflow.support.writing import replacing

        name, contents = arrays
        with _at(name, "write") as path, replacing(path, durable=False) as draft:
            draft.write_bytes(contents.item())
        return []


@dataclass(frozen=True)
class ReadFile(Primitive):
    in_driver = True
    # The file may change, so a constant name must not make its contents a constant.
    effect = True

    def infer(self, *operands: TensorType) -> TensorType:
        require_one_string(operands[0])
        return TensorType(dtypes.string, ())

    def evaluate(self, *operands: np.ndarray) -> Any:
        with _at(operands[0], "read") as path:
            return np.array(path.read_bytes(), object)


def require_one_string(type: TensorType) -> None:
    require_kinds("O", type)
    shapes.merge(type.shape, ())


@contextmanager
def _at(name: np.ndarray, verb: str) -> Iterator[Path]:
    path = Path(os.fsdecode(name.item()))
    try:
        yield path
    except FileNotFoundError:
        raise NotFoundError(f"There is no file {str(path)!r}.") from None
    except OSError as error:
        raise UnavailableError(f"Cannot {verb} {str(path)!r:.300}: {error.strerror}.") from None
    except ValueError:
        raise InvalidArgumentError(f"{str(path)!r:.80} cannot name a file.") from None
