"""Variables, and the ops that write them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from dataflow.core import shapes
from dataflow.core.graph import GraphKeys, get_default_graph
from dataflow.core.tensor import Operation, Tensor, _op, needed
from dataflow.dtypes import to_array
from dataflow.errors import BadTypeError, BadValueError
from dataflow.ops.composite import composite, graph_of
from dataflow.ops.control import group, identity
from dataflow.ops.creation import convert_to_tensor
from dataflow.primitives import elementwise
from dataflow.primitives.base import Primitive
from dataflow.primitives.boundary import Read
from dataflow.primitives.state import Assign, Placeholder, ReadAfter, ReadLatest

if TYPE_CHECKING:
    from dataflow.core.sparse import IndexedSlices


def _scatter(kind: str) -> Any:
    """The scatters are built on this module, so each method finds its own when first used."""

    def method(
        self: Variable,
        sparse_delta: IndexedSlices,
        use_locking: bool = False,
        name: str | None = None,
    ) -> Tensor:
        return _op("indexing.scatters", kind)(
            self, sparse_delta.indices, sparse_delta.values, name=name
        )

    method.__name__ = kind
    method.__doc__ = f"`df.{kind}` of the rows of an IndexedSlices."
    return method


class Variable(Tensor):
    """A tensor that keeps its value from one run to the next.

    An op reads it as it was when the run began, unless a data or control dependency puts that op
    after a write. It takes its initial value when first used, or when its initializer is run.
    """

    def __init__(
        self,
        initial_value: Any,
        trainable: bool | None = None,
        collections: Iterable[str] | None = None,
        *,
        name: str | None = None,
        dtype: Any = None,
        use_resource: bool | None = None,
    ) -> None:
        graph = graph_of([initial_value])
        full_name = graph._unique_name(name or "Variable")
        self.trainable = trainable is None or bool(trainable)
        # It counts a random op's runs, and is no part of the model.
        self._counts_runs = False
        with graph.as_default(), graph._outside(), graph._within(prefix=full_name + "/"):
            value = initial_value() if callable(initial_value) else initial_value
            self.initial_value = convert_to_tensor(value, dtype, name="initial_value")
            type = self.initial_value._type
            if not type.is_fixed:
                raise BadValueError(
                    f"Variable '{full_name}' needs a fixed shape, but its initial value is {type}."
                )
            super().__init__(graph._add_operation(Read(full_name, type)), type)
            self.op.outputs = (self,)
            graph._rename(self.op, full_name, "variable")
            self.initializer = _write(self, self.initial_value, None).op
        graph._variables[full_name] = self
        if sources := _sources(self.initial_value):
            graph._dependants.append((full_name, sources))
        keys = [GraphKeys.GLOBAL_VARIABLES] if collections is None else list(collections)
        for key in dict.fromkeys(keys + [GraphKeys.TRAINABLE_VARIABLES] * self.trainable):
            graph.add_to_collection(key, self)

    def eval(self, session: Any = None) -> Any:  # type: ignore[override]
        """Its value in a Session, by default the enclosing one."""
        return super().eval(None, session)

    def load(self, value: Any, session: Any = None) -> None:
        """Set its value in a Session, by default the enclosing one. No op is added."""
        session = session or self.graph._default_session()
        session.graph._operation(self)
        session._assign_variables({self.op.name: self._fitted(value)})

    def assign(self, value: Any, use_locking: bool = False, name: str | None = None) -> Tensor:
        """An op that writes it, and gives its new value."""
        return assign(self, value, name=name)

    def assign_add(self, delta: Any, use_locking: bool = False, name: str | None = None) -> Tensor:
        """An op that adds to it, and gives its new value."""
        return assign_add(self, delta, name=name)

    def assign_sub(self, delta: Any, use_locking: bool = False, name: str | None = None) -> Tensor:
        """An op that subtracts from it, and gives its new value."""
        return assign_sub(self, delta, name=name)

    scatter_update = _scatter("scatter_update")
    scatter_add, scatter_sub = _scatter("scatter_add"), _scatter("scatter_sub")
    scatter_mul, scatter_div = _scatter("scatter_mul"), _scatter("scatter_div")
    scatter_min, scatter_max = _scatter("scatter_min"), _scatter("scatter_max")

    def scatter_nd_update(self, indices: Any, updates: Any, name: str | None = None) -> Tensor:
        """An op that replaces the elements or slices at `indices`."""
        return _op("indexing.scatters", "scatter_nd_update")(self, indices, updates, name=name)

    def scatter_nd_add(self, indices: Any, updates: Any, name: str | None = None) -> Tensor:
        """An op that adds to the elements or slices at `indices`."""
        return _op("indexing.scatters", "scatter_nd_add")(self, indices, updates, name=name)

    def scatter_nd_sub(self, indices: Any, updates: Any, name: str | None = None) -> Tensor:
        """An op that subtracts from the elements or slices at `indices`."""
        return _op("indexing.scatters", "scatter_nd_sub")(self, indices, updates, name=name)

    def read_value(self) -> Tensor:
        """Its value here: after the writes among the enclosing control dependencies."""
        return identity(self)

    value = read_value

    def initialized_value(self) -> Tensor:
        """The variable itself: another's initial value may always read it."""
        return self

    def _fitted(self, value: Any) -> np.ndarray:
        """A copy of a user's value for it."""
        try:
            array = np.array(to_array(value, self.dtype))
            shapes.merge(self._type.shape, array.shape)
        except (BadValueError, BadTypeError) as error:
            problem = f"Cannot set '{self.op.name}', which is {self._type}. {error}"
            raise type(error)(problem) from None
        return array

    def _running_value(self) -> Tensor:
        """Its value after every write of the run that was built before this."""
        return self.graph._add(ReadLatest(self.op.name, self._type))

    def _as_seen_after(self, before: Sequence[Operation]) -> Tensor:
        return ReadAfter(self.op.name, tuple(before))(self)


def _sources(initial_value: Tensor) -> frozenset[str]:
    """The variables that an initial value reads. None count if it waits for a feed as well."""
    ops = needed([initial_value.op])
    if any(isinstance(op._primitive, Placeholder) for op in ops):
        return frozenset()
    variables = (x for op in ops for x in op.outputs if isinstance(x, Variable))
    return frozenset(x.op.name for x in variables if not x._counts_runs)


def _write(ref: Variable, value: Any, combine: Primitive | None) -> Tensor:
    if not isinstance(ref, Variable):
        raise BadTypeError(f"Only a Variable can be assigned to, not {ref!r:.80}.")
    new = Assign(ref.op.name, ref._type, combine)(convert_to_tensor(value, ref.dtype))
    new.op._follows_write = True
    return new


@composite("Assign")
def assign(
    ref: Variable,
    value: Any,
    validate_shape: bool | None = None,
    use_locking: bool | None = None,
    name: str | None = None,
) -> Tensor:
    """Write a variable, and give its new value. Its shape cannot change."""
    return _write(ref, value, None)


@composite("AssignAdd")
def assign_add(
    ref: Variable, value: Any, use_locking: bool | None = None, name: str | None = None
) -> Tensor:
    """Add to a variable, on top of the run's earlier writes, and give its new value."""
    return _write(ref, value, elementwise.add)


@composite("AssignSub")
def assign_sub(
    ref: Variable, value: Any, use_locking: bool | None = None, name: str | None = None
) -> Tensor:
    """Subtract from a variable, on top of the run's earlier writes, and give its new value."""
    return _write(ref, value, elementwise.subtract)


def global_variables(scope: str | None = None) -> list[Variable]:
    """The variables that a checkpoint holds: weights, optimiser state and the step count."""
    return get_default_graph().get_collection(GraphKeys.GLOBAL_VARIABLES, scope)


def trainable_variables(scope: str | None = None) -> list[Variable]:
    """The variables that an optimiser updates unless it is told which."""
    return get_default_graph().get_collection(GraphKeys.TRAINABLE_VARIABLES, scope)


def local_variables(scope: str | None = None) -> list[Variable]:
    """The variables that a checkpoint leaves out, such as the totals of streaming metrics."""
    return get_default_graph().get_collection(GraphKeys.LOCAL_VARIABLES, scope)


def model_variables(scope: str | None = None) -> list[Variable]:
    """The variables in the collection `GraphKeys.MODEL_VARIABLES`."""
    return get_default_graph().get_collection(GraphKeys.MODEL_VARIABLES, scope)


def variables_initializer(var_list: Iterable[Variable], name: str = "init") -> Operation:
    """An op that gives these variables their initial values again."""
    return group([variable.initializer for variable in var_list], name=name)


def global_variables_initializer() -> Operation:
    """An op that gives every variable its initial value. Running it is allowed, never needed."""
    return variables_initializer(global_variables())


def local_variables_initializer() -> Operation:
    """An op that gives every local variable its initial value, and so resets streaming metrics."""
    return variables_initializer(local_variables())
