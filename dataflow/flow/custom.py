"""Functions whose gradients the user gives."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from dataflow.core.sparse import IndexedSlices
from dataflow.core.tensor import Operation, Tensor
from dataflow.errors import BadTypeError, BadValueError
from dataflow.flow.bodies import output
from dataflow.ops.composite import graph_of
from dataflow.ops.creation import convert_to_tensor
from dataflow.primitives.flow import Compound, Result
from dataflow.primitives.lists import zeros_like
from dataflow.primitives.shaping import Identity, SameShape
from dataflow.support import nest
from dataflow.support.traversal import reachable


def custom_gradient(f: Callable[..., Any]) -> Callable[..., Any]:
    """A decorator for a function that gives `(result, grad)`, to make `grad` its gradient.

    `grad` takes a gradient for each result, and gives one for each positional argument. If `f`
    reads trainable variables, `grad` also takes `variables=`, and gives a pair: those for the
    arguments, and a list of those for the variables.
    """

    @functools.wraps(f)
    def decorated(*args: Any, **kwargs: Any) -> Any:
        graph = graph_of(nest.flatten(args))
        name = getattr(f, "__name__", "custom_gradient")
        with graph.as_default(), graph.name_scope(name):
            # The first argument of a method is no tensor.
            skipped = int(bool(args) and getattr(type(args[0]), name, None) is decorated)
            given = nest.map_leaves(lambda x: Identity()(convert_to_tensor(x)), args[skipped:])
            first, arguments = len(graph._operations), nest.flatten(given)
            pair = f(*args[:skipped], *given, **kwargs)
            if not (isinstance(pair, tuple) and len(pair) == 2 and callable(pair[1])):
                raise BadTypeError(f"{name} must give its result and a gradient function.")
            results = [convert_to_tensor(x) for x in nest.flatten(pair[0])]
            variables = _variables_behind(results, first)
            if variables and not _takes_variables(pair[1]):
                names = ", ".join(repr(x.op.name) for x in variables)
                raise BadTypeError(f"{name} reads {names}, so its gradient must take `variables`.")
            custom = Custom(pair[1], name, len(results), tuple(variables))
            owner = custom(*results, *arguments, *variables).op
            outputs = [output(owner, Result(at, x._type)) for at, x in enumerate(results)]
        return nest.pack_as(pair[0], outputs)

    return decorated


@dataclass(frozen=True, eq=False)
class Custom(Compound):
    """(*results, *arguments, *variables). Its Outputs are its first `count` operands."""

    function: Callable[..., Any]
    name: str
    count: int
    variables: tuple[Tensor, ...]

    def needs(self, op: Operation) -> list[Tensor]:
        return []

    def behind(self, op: Operation, number: int) -> list[Tensor]:
        return [op.inputs[number]]

    def backward(
        self, op: Operation, wanted: list[int], grads: dict[Tensor, Any]
    ) -> dict[int, Any]:
        known = {getattr(x.op._primitive, "number", None): grad for x, grad in grads.items()}
        incoming = [
            convert_to_tensor(known[at]) if at in known else zeros_like(op.inputs[at])
            for at in range(self.count)
        ]
        keywords = {"variables": list(self.variables)} if self.variables else {}
        parts, takers = nest.flatten(self.function(*incoming, **keywords)), op.inputs[self.count :]
        if len(parts) != len(takers):
            raise BadValueError(
                f"The gradient of {self.name} gave {len(parts)} values, for {len(takers)} "
                "arguments and variables."
            )
        return {
            at: part
            if isinstance(part, IndexedSlices)
            else SameShape()(convert_to_tensor(part, op.inputs[at].dtype), op.inputs[at])
            for at, part in enumerate(parts, self.count)
            if part is not None and at in wanted
        }


def _variables_behind(results: Sequence[Tensor], first: int) -> list[Tensor]:
    """The trainable variables that the ops built since `first` read."""
    found = reachable(results, lambda x: x.op.inputs if x.op._index >= first else ())
    trainable = (x for x in found if getattr(x, "trainable", False))
    return sorted(trainable, key=lambda x: x.op._index)


def _takes_variables(function: Callable[..., Any]) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(x.name == "variables" or x.kind is x.VAR_KEYWORD for x in parameters)
