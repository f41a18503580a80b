"""Ops that are Python functions. They run between two segments of a run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dataflow import dtypes
from dataflow.core.graph import get_default_graph
from dataflow.core.origin import Origin, users_line
from dataflow.core.shapes import TensorType
from dataflow.core.tensor import Operation, Tensor
from dataflow.errors import BadTypeError, BadValueError, DataflowError, OutOfRangeError
from dataflow.flow.bodies import output
from dataflow.ops.composite import graph_of
from dataflow.ops.creation import convert_to_tensor
from dataflow.primitives.flow import Call, Result


def host_op(
    function: Callable[..., Any],
    operands: Sequence[Tensor],
    results: Sequence[TensorType],
    kind: str,
    wrapped: Callable[..., Any],
) -> tuple[Operation, list[Tensor]]:
    """An op that gives `function(*arrays)`, a sequence with a value for each of `results`.

    Operands and results may have any type, host-only ones too, and sizes that are None may depend
    on the data. Messages call it `kind`. It runs once in each run that needs it, whatever the
    strategy. It has no gradient, unless `custom_gradient` gives it one.
    """
    graph = get_default_graph()
    described = str(Origin(graph._scope.prefix[:-1] or kind, kind, *users_line()))
    call = Call(_Guarded(function, tuple(results), described), tuple(results), wrapped)
    with graph._within(function=kind):
        owner = graph._add(call, operands).op
    return owner, [output(owner, Result(number, type)) for number, type in enumerate(results)]


def py_func(
    func: Callable[..., Any],
    inp: Sequence[Any],
    Tout: Any,
    stateful: bool = True,
    name: str | None = None,
) -> Any:
    """What `func` gives for the values of `inp`: a tensor, or a list if `Tout` is a list of types.

    `func` takes and gives NumPy arrays. It sees and may change the program's objects, unless the op
    is pinned to a `/task`: a worker there then calls a copy. The results' shapes are unknown until
    `set_shape` declares them. With no results, an op is given.
    """
    if not callable(func) or not isinstance(inp, list | tuple):
        raise BadTypeError("py_func takes a function, a list of inputs, and the results' types.")
    is_listed = isinstance(Tout, list | tuple) or Tout is None
    types = [TensorType(dtypes.as_dtype(x), None) for x in (Tout or () if is_listed else [Tout])]
    graph = graph_of(inp)
    with graph.as_default(), graph.name_scope(name or "PyFunc"):
        operands = [convert_to_tensor(x) for x in inp]
        op, results = host_op(_Users(func, len(types)), operands, types, "py_func", func)
    if not results:
        return op
    return results if is_listed else results[0]


numpy_function = py_func


@dataclass(frozen=True)
class _Users:
    function: Callable[..., Any]
    count: int

    def __call__(self, *arrays: np.ndarray) -> Sequence[Any]:
        given = self.function(*(x.copy() if x.ndim else x[()] for x in arrays))
        if not isinstance(given, list | tuple):
            return [given][: self.count]
        # One result may be written as a list of numbers.
        is_wrapped = len(given) == 1 and (isinstance(given, tuple) or hasattr(given[0], "shape"))
        return [given] if self.count == 1 and not is_wrapped else given


@dataclass(frozen=True)
class _Guarded:
    function: Callable[..., Any]
    results: tuple[TensorType, ...]
    described: str

    def __call__(self, *arrays: np.ndarray) -> list[np.ndarray]:
        try:
            given = self.function(*arrays)
            if len(given) != len(self.results):
                raise BadValueError(f"It gave {len(given)} results, not {len(self.results)}.")
            pairs = zip(given, self.results, strict=True)
            # The function may keep what it gave, and change it in its next call.
            return [np.array(dtypes.to_array(value, type.dtype)) for value, type in pairs]
        except StopIteration:
            raise OutOfRangeError(f"{self.described}: Its iterator has ended.") from None
        except DataflowError as error:
            raise type(error)(f"{self.described}: {error}") from None
        except Exception as error:
            error.add_note(f"In {self.described}")
            raise
