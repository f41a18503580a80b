"""What every layer shares: weights made on first use, a name, and the `training` flag."""

from __future__ import annotations

import functools
import inspect
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Number
from typing import Any, ClassVar, TypeVar

import numpy as np

from dataflow import dtypes, nest, scopes
from dataflow.errors import BadTypeError, BadValueError
from dataflow.flow.branches import cond
from dataflow.graph import Graph, GraphKeys, get_default_graph
from dataflow.layers import weights as values
from dataflow.module import Module, snake_case
from dataflow.ops.composite import graph_of
from dataflow.ops.control import identity
from dataflow.ops.creation import convert_to_tensor
from dataflow.ops.math import cast
from dataflow.tensor import Tensor
from dataflow.train.saver import HoldsVariables
from dataflow.variables import Variable

T = TypeVar("T")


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


class _Running(threading.local):
    """The layer that this thread is inside, and the flag that its inner layers inherit."""

    layer: Layer | None = None
    training: Any = None


_running = _Running()


class Layer(Module):
    """A function with weights, which it makes when it is first called.

    A subclass defines `call`, and `build` if it has weights of its own. If `call` takes `training`
    it gets the caller's flag, or else that of the enclosing layer: a bool or a scalar tensor.
    Float inputs are cast to `dtype`, which is float32 unless given.
    """

    # A layer with no weights of its own leaves its inputs' type alone.
    _casts: ClassVar[bool] = True

    def __init__(
        self,
        *,
        name: str | None = None,
        trainable: bool = True,
        dtype: Any = None,
        input_shape: Sequence[int | None] | None = None,
    ) -> None:
        super().__init__(name or _default_name(type(self).__name__))
        self.dtype = dtypes.float32 if dtype is None else dtypes.as_dtype(dtype)
        self.built = False
        self._trainable = bool(trainable)
        self._input_shape = input_shape
        self._layer_state = _State()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "build" in vars(cls):
            cls.build = _building(vars(cls)["build"])  # type: ignore[method-assign]

    def build(self, input_shape: Any) -> None:
        """Make the weights, with `add_weight`. The shape is a tuple, nested as the inputs are.

        With several parameters, one named `x_shape` gets the shape of `call`'s argument `x`.
        """
        self.built = True

    def call(self, *args: Any, **kwargs: Any) -> Any:
        """Build the layer's ops."""
        raise TypeError(f"{type(self).__name__} must define call(self, inputs).")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        graph = graph_of(nest.flatten([args, kwargs]))
        self._settle_in(graph)
        if _running.layer is None:
            for layer in self._all_layers():
                layer._layer_state.added_losses.clear()
        first = len(graph._operations)
        with graph.as_default(), graph.name_scope(self.name):
            bound, training = self._bound(args, kwargs)
            with self._running(training):
                if not self.built:
                    self._build_for(bound)
                outputs = self.call(*bound.args, **bound.kwargs)
            outputs = nest.map_leaves(functools.partial(_made_since, first), outputs)
        call = Call(self, args, kwargs, outputs)
        self._layer_state.first_call = self._layer_state.first_call or call
        made = [x for x in nest.flatten(outputs) if isinstance(x, Tensor)]
        graph._attached(Calls).update(dict.fromkeys(made, call))
        return outputs

    def add_weight(
        self,
        shape: Any = (),
        initializer: Any = None,
        dtype: Any = None,
        trainable: bool = True,
        *,
        regularizer: Any = None,
        name: str | None = None,
    ) -> Variable:
        """Make a variable of this layer's. The default initialiser is "glorot_uniform"."""
        state = self._layer_state
        graph = self._settle_in(state.graph or get_default_graph())
        key = name or "variable"
        key = f"{key}_{len(state.weights)}" if key in state.weights else key
        dtype = self.dtype if dtype is None else dtype
        learns = trainable and self._trainable
        if state.scope is None:
            variable = scopes.create(
                graph, f"{state.path}/{key}", shape, dtype, initializer, learns
            )
            if (penalty := scopes.penalise(variable, regularizer)) is not None:
                state.penalties[variable] = penalty
        else:
            with graph.as_default(), scopes.variable_scope(state.scope, auxiliary_name_scope=False):
                variable = scopes.get_variable(key, shape, dtype, initializer, regularizer, learns)
        state.weights[key] = variable
        if learns != trainable:
            state.frozen.add(variable)
        return variable

    def add_loss(self, loss: Any) -> None:
        """From `call`, add a scalar to what a Model minimises."""
        self._layer_state.added_losses.append(convert_to_tensor(loss))

    @property
    def losses(self) -> list[Tensor]:
        """What it and its inner layers added in the last call, and their weights' penalties."""
        states = [layer._layer_state for layer in self._all_layers()]
        penalties = [x for state in states for of, x in state.penalties.items() if of.trainable]
        return [*(x for state in states for x in state.added_losses), *penalties]

    @property
    def trainable(self) -> bool:
        """Set it to False to freeze the layer and its inner ones, for steps built from then on."""
        return self._trainable

    @trainable.setter
    def trainable(self, value: bool) -> None:
        for layer in self._all_layers():
            layer._trainable = bool(value)
        for _, module in self._tree():
            owner = module if isinstance(module, Layer) else self
            for _, member in module._members():
                if isinstance(member, Variable):
                    owner._layer_state.set_trainable(member, bool(value))

    @property
    def weights(self) -> list[Variable]:
        """Its variables, in Keras's order."""
        return self.variables

    @property
    def trainable_weights(self) -> list[Variable]:
        """Those that training should update."""
        return self.trainable_variables

    @property
    def non_trainable_weights(self) -> list[Variable]:
        """The others, such as running statistics."""
        return self.non_trainable_variables

    @property
    def output(self) -> Any:
        """What it gave when it was first called."""
        if self._layer_state.first_call is None:
            raise AttributeError(f"The layer '{self.name}' has no output until it is called.")
        return self._layer_state.first_call.outputs

    def count_params(self) -> int:
        """How many numbers its weights hold."""
        return sum(variable._type.size for variable in self.variables)

    def get_weights(self, session: Any = None) -> list[np.ndarray]:
        """The values of `weights`, in Keras's layouts.

        They come from `session`, the enclosing Session, or the one that Models and functions share.
        Until the graph has had a Session, they are the initial values.
        """
        variables = self.variables
        return (
            values.read(variables, self._keeper(variables[0].graph, session)) if variables else []
        )

    def set_weights(self, weights: Sequence[Any], session: Any = None) -> None:
        """Set the values that `get_weights` gives: all of them or, on an error, none."""
        variables = self.variables
        if len(weights) != len(variables):
            advice = "" if self.built else " It makes them when it is first called, or built."
            raise BadValueError(
                f"'{self.name}' has {len(variables)} weights, not {len(weights)}.{advice}"
            )
        if variables:
            values.write(variables, weights, self._keeper(variables[0].graph, session))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} '{self.name}'>"

    def _keeper(self, graph: Graph, session: Any) -> HoldsVariables:
        return values.keeper_of(graph, session)

    def _members(self) -> Iterator[tuple[str, Variable | Module]]:
        yield from self._layer_state.weights.items()
        yield from super()._members()

    def _all_layers(self) -> list[Layer]:
        """It and its inner layers."""
        return [module for _, module in self._tree() if isinstance(module, Layer)]

    def _settle_in(self, graph: Graph) -> Graph:
        """Where it is first used decides its graph, and its variables' names."""
        if "_layer_state" not in vars(self):
            raise BadTypeError(f"{type(self).__name__}.__init__ must call super().__init__().")
        state, outer = self._layer_state, _running.layer
        if state.graph is None:
            with graph.as_default():
                inner = f"{outer._layer_state.path}/{self.name}" if outer else None
                state.graph, state.path = (
                    graph,
                    inner or scopes.get_variable_scope()._full(self.name),
                )
        if state.graph is not graph and state.weights:
            raise BadValueError(f"The weights of '{self.name}' belong to another graph.")
        return graph

    @contextmanager
    def _running(self, training: Any) -> Iterator[None]:
        before = _running.layer, _running.training
        _running.layer, _running.training = self, training
        try:
            yield
        finally:
            _running.layer, _running.training = before

    def _bound(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """The arguments for `call`, and the flag in force."""
        signature, rest = inspect.signature(self.call), dict(kwargs)
        takes_flag = "training" in signature.parameters
        training = None if takes_flag else rest.pop("training", None)
        try:
            bound = signature.bind_partial(*args, **rest)
        except TypeError as error:
            raise BadTypeError(f"Cannot call '{self.name}': {error}.") from None
        training = bound.arguments.get("training", training)
        training = _running.training if training is None else training
        for number, (key, value) in enumerate(bound.arguments.items()):
            is_data = number == 0 and all(isinstance(x, Number) for x in nest.flatten(value))
            if is_data and isinstance(value, list):
                value = convert_to_tensor(value)
            bound.arguments[key] = nest.map_leaves(self._as_input, value)
        if takes_flag and training is not None:
            bound.arguments["training"] = training
        return bound, training

    def _as_input(self, value: Any) -> Any:
        x = convert_to_tensor(value) if isinstance(value, np.ndarray) else value
        casts = self._casts and isinstance(x, Tensor) and x.dtype.is_floating
        return self._floats(x) if casts else x

    def _floats(self, x: Any) -> Tensor:
        x = convert_to_tensor(x)
        return x if x.dtype is self.dtype else cast(x, self.dtype)

    def _build_for(self, bound: inspect.BoundArguments) -> None:
        shapes = {f"{key}_shape": nest.map_leaves(_shape, x) for key, x in bound.arguments.items()}
        wanted = list(inspect.signature(self.build).parameters)
        if len(wanted) > 1:
            self.build(**{key: shapes[key] for key in wanted if key in shapes})
        else:
            self.build(*list(shapes.values())[: len(wanted)])

    def _size_of(self, shape: Any, axis: int, rank: int | None = None) -> int:
        """A size of the input that decides a weight's."""
        if (
            shape is None
            or len(shape) != (rank or len(shape))
            or not -len(shape) <= axis < len(shape)
        ):
            wanted = f"{rank} axes" if rank else f"an axis {axis}"
            raise BadValueError(f"The input of '{self.name}' needs {wanted}, but it is {shape}.")
        if shape[axis] is None:
            raise BadValueError(
                f"'{self.name}' must know its input's size on axis {axis}, but that is {shape}."
            )
        return shape[axis]


class _State:
    """A layer's bookkeeping, which neither a subclass nor the search for variables meets."""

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


def by_phase(training: Any, if_training: Callable[[], T], otherwise: Callable[[], T]) -> T:
    if isinstance(training, Tensor):
        return cond(cast(training, dtypes.bool), if_training, otherwise)
    return if_training() if training else otherwise()


def positive(argument: str, value: Any) -> int:
    if not isinstance(value, int | np.integer) or value < 1:
        raise BadValueError(f"`{argument}` is a positive whole number, not {value!r:.80}.")
    return int(value)


def _building(build: Callable[..., None]) -> Callable[..., None]:
    """Users may call `build` themselves, and the first call must then not build again."""

    @functools.wraps(build)
    def method(self: Layer, *args: Any, **kwargs: Any) -> None:
        graph = self._settle_in(self._layer_state.graph or get_default_graph())
        with graph.as_default(), self._running(_running.training):
            build(self, *args, **kwargs)
        self.built = True

    return method


def _default_name(kind: str) -> str:
    name, taken = snake_case(kind), get_default_graph()._attached(_Names)
    taken[name] += 1
    return name if taken[name] == 1 else f"{name}_{taken[name] - 1}"


def _shape(x: Any) -> Any:
    return x._type.shape if isinstance(x, Tensor) else None


def _made_since(first: int, x: Any) -> Any:
    """Each call needs outputs of its own, to be found by them."""
    is_older = isinstance(x, Tensor) and (x.op._index < first or isinstance(x, Variable))
    return identity(x) if is_older else x
