"""Reads and sets variables for callers that may not name a Session."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from dataflow.core.graph import Graph
from dataflow.core.tensor import Tensor
from dataflow.core.variables import Variable
from dataflow.errors import BadValueError
from dataflow.lowering.fills.fill import HostValue, Value, copy_value
from dataflow.lowering.initial_values import initial_value
from dataflow.primitives.sources import Constant
from dataflow.support.file_arrays import Array, FileArray, unmapped

if TYPE_CHECKING:
    from dataflow.train.saver import HoldsVariables


class DefaultStore:
    """Whatever keeps a graph's values for its functions and Models, once one of them has run."""

    store: HoldsVariables | None = None


class _Assigned(set[Tensor]):
    """The constants that have been made for weights that were set before any Session."""


class _InitialValues:
    """Until a graph has had a Session, its variables' values are their initial ones."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def _read_variables(self, names: Collection[str]) -> dict[str, np.ndarray]:
        return {name: np.array(self._value(name)) for name in names}

    def _define_variables(self, names: Collection[str]) -> None:
        for name in names:
            self._value(name)

    def _copy_from_variables(self, arrays: Mapping[str, Array]) -> None:
        for name, array in arrays.items():
            copy_value(unmapped(self._value(name)), array)

    def _assign_variables(self, values: Mapping[str, HostValue]) -> None:
        """A graph only grows, so a constant that no op reads takes the next value in place."""
        graph, assigned = self.graph, self.graph._attached(_Assigned)
        if any(graph._variables[name].initial_value in assigned for name in values):
            assigned.difference_update(x for op in graph._operations for x in op.inputs)
        for name, value in values.items():
            array = value.mapped() if isinstance(value, FileArray) else np.array(value, order="C")
            array.flags.writeable = False
            variable = graph._variables[name]
            if (last := variable.initial_value) in assigned and not last.op._was_folded:
                last.op._primitive = Constant(array)
                continue
            with graph.as_default(), graph._outside(), graph.name_scope(f"{name}/"):
                variable.initial_value = graph._add(Constant(array))
            assigned.add(variable.initial_value)

    def _value(self, name: str) -> Value:
        return initial_value(self.graph, name, read=self._value)


def variable_store(graph: Graph, session: Any = None) -> HoldsVariables:
    """`session`, or the enclosing Session, or the one that functions and Models share."""
    if session is not None:
        if session.graph is not graph:
            raise BadValueError("The weights belong to another graph than the Session's.")
        return session
    if graph._sessions.items:
        return graph._sessions.items[-1]
    if (shared := graph._attached(DefaultStore).store) is not None:
        return shared
    if graph._has_had_session:
        raise BadValueError(
            "The weights' values are in a Session. Pass it, or do this inside its `with` block. "
            "A Model's own is `model.session`."
        )
    return _InitialValues(graph)


def read(variables: Sequence[Variable], store: HoldsVariables) -> list[np.ndarray]:
    values = store._read_variables([variable.op.name for variable in variables])
    return [np.array(values[variable.op.name]) for variable in variables]


def write(variables: Sequence[Variable], values: Sequence[Any], store: HoldsVariables) -> None:
    """Set them all, or none."""
    pairs = zip(variables, values, strict=True)
    store._assign_variables({x.op.name: x._fitted(value) for x, value in pairs})
