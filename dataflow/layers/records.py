"""A layer's private state and call history, kept apart from a subclass's own attributes."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from dataflow.core import scopes
from dataflow.core.graph import Graph, GraphKeys, get_default_graph
from dataflow.core.module import snake_case
from dataflow.core.tensor import Tensor
from dataflow.core.variables import Variable

if TYPE_CHECKING:
    from dataflow.layers.base import Layer


@dataclass(frozen=True, eq=False)
class Call:
    """One use of a layer, as its caller wrote it."""

    layer: Layer
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: Any


class Calls(dict[Tensor, Call]):
    """The outermost call that gave each of a graph's tensors."""


class _Names(Counter[str]):
    """How many of a graph's layers took each default name."""


class State:
    """A layer's own bookkeeping. The search for a Module's variables does not enter it."""

    def __init__(self) -> None:
        self.graph: Graph | None = None
        self.path = ""
        # Set for TensorFlow 1's layers, whose weights come from `get_variable`.
        self.scope: scopes.VariableScope | None = None
        self.weights: dict[str, Variable] = {}
        self.frozen: set[Variable] = set()
        self.penalties: dict[Variable, Tensor] = {}
        self.added_losses: list[Tensor] = []
        self.first_call: Call | None = None

    def set_trainable(self, variable: Variable, wanted: bool) -> None:
        listed = variable.graph.get_collection_ref(GraphKeys.TRAINABLE_VARIABLES)
        if wanted and variable in self.frozen:
            self.frozen.remove(variable)
            variable.trainable = True
            listed.append(variable)
        elif not wanted and variable.trainable:
            self.frozen.add(variable)
            variable.trainable = False
            listed[:] = [x for x in listed if x is not variable]


def default_name(kind: str) -> str:
    name, taken = snake_case(kind), get_default_graph()._attached(_Names)
    taken[name] += 1
    return name if taken[name] == 1 else f"{name}_{taken[name] - 1}"
