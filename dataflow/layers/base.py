"""What every layer shares: weights made on first use, a name, and the `training` flag."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Number
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import numpy as np

from dataflow import dtypes
from dataflow.api import missing
from dataflow.core import scopes
from dataflow.core.graph import Graph, get_default_graph
from dataflow.core.module import Module
from dataflow.core.shapes import dimension_value
from dataflow.core.tensor import Tensor
from dataflow.core.variables import Variable
from dataflow.errors import BadTypeError, BadValueError
from dataflow.flow.branches import cond
from dataflow.layers import weights as values
from dataflow.layers.masks import mask_of, masks_of, with_mask
from dataflow.layers.records import Call, Calls, State, default_name
from dataflow.ops.composite import graph_of
from dataflow.ops.control import identity
from dataflow.ops.creation import convert_to_tensor
from dataflow.ops.math import cast
from dataflow.ops.precision import as_type
from dataflow.support import nest

if TYPE_CHECKING:
    from dataflow.train.saver import HoldsVariables

T = TypeVar("T")


class _Running(threading.local):
    """The layer that this thread is inside, and the flag that its inner layers inherit."""

    layer: Layer | None = None
    training: Any = None


_running = _Running()


class Layer(Module, missing.Explaining):
    """A function with weights, which it makes when it is first called.

    A subclass defines `call`, and `build` if it has weights of its own. If `call` takes `training`
    it gets the caller's flag, or else that of the enclosing layer: a bool or a scalar tensor.
    Float inputs are cast to `dtype`, which is float32 unless given. If `call` takes `mask` it gets
    the one that its first input carries, and a parameter `x_mask` gets that of its argument `x`.
    """

    # Whether its output carries its input's mask.
    supports_masking = False

    # A layer with no weights of its own leaves its inputs' type alone.
    _casts: ClassVar[bool] = True

    def __init__(
        self,
        *,
        name: str | None = None,
        trainable: bool = True,
        dtype: Any = None,
        input_shape: Sequence[int | None] | None = None,
        input_dim: int | None = None,
        **kwargs: Any,
    ) -> None:
        for argument in kwargs:
            raise BadTypeError(missing.argument(type(self).__name__, argument))
        super().__init__(name or default_name(type(self).__name__))
        self.dtype = dtypes.float32 if dtype is None else dtypes.as_dtype(dtype)
        self.built = False
        self._trainable = bool(trainable)
        self._input_shape = input_shape if input_dim is None else (input_dim,)
        self._layer_state = State()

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

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        """The mask for its output, or None. `mask` is nested as the inputs are."""
        return mask if self.supports_masking else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Build it if need be, and apply it. Every layer takes `training` by keyword."""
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
            self._mask(outputs, bound)
        call = Call(self, args, kwargs, outputs)
        self._layer_state.first_call = self._layer_state.first_call or call
        made = [x for x in nest.flatten(outputs) if isinstance(x, Tensor)]
        graph._attached(Calls).update(dict.fromkeys(made, call))
        return outputs

    def add_weight(
        self,
        shape: Any = None,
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
        shape, dtype = () if shape is None else shape, self.dtype if dtype is None else dtype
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
    def input(self) -> Any:
        """What it was first called on."""
        call = self._first_call("input")
        return next(iter((*call.args, *call.kwargs.values())))

    @property
    def output(self) -> Any:
        """What it gave when it was first called."""
        return self._first_call("output").outputs

    def count_params(self) -> int:
        """How many numbers its weights hold."""
        return sum(variable._type.size for variable in self.variables)

    def get_weights(self, *, session: Any = None) -> list[np.ndarray]:
        """The values of `weights`, in Keras's layouts.

        They come from `session`, the enclosing Session, or the one that Models and functions share.
        Until the graph has had a Session, they are the initial values.
        """
        variables = self.variables
        return (
            values.read(variables, self._variable_store(variables[0].graph, session))
            if variables
            else []
        )

    def set_weights(self, weights: Sequence[Any], *, session: Any = None) -> None:
        """Set the values that `get_weights` gives: all of them or, on an error, none."""
        variables = self.variables
        if len(weights) != len(variables):
            advice = "" if self.built else " It makes them when it is first called, or built."
            raise BadValueError(
                f"'{self.name}' has {len(variables)} weights, not {len(weights)}.{advice}"
            )
        if variables:
            values.write(variables, weights, self._variable_store(variables[0].graph, session))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} '{self.name}'>"

    def _first_call(self, wanted: str) -> Call:
        if self._layer_state.first_call is None:
            raise AttributeError(f"The layer '{self.name}' has no {wanted} until it is called.")
        return self._layer_state.first_call

    def _variable_store(self, graph: Graph, session: Any) -> HoldsVariables:
        return values.variable_store(graph, session)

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
        for number, (key, value) in enumerate(list(bound.arguments.items())):
            for taker in (f"{key}_mask", *["mask"] * (number == 0)):
                is_open = taker in signature.parameters and bound.arguments.get(taker) is None
                if is_open and (masks := masks_of(value)) is not None:
                    bound.arguments[taker] = masks
        return bound, training

    def _mask(self, outputs: Any, bound: inspect.BoundArguments) -> None:
        """Give its masks to those outputs that carry none from an inner layer."""
        inputs, given = next(iter(bound.arguments.values()), None), bound.arguments.get("mask")
        masks = self.compute_mask(inputs, masks_of(inputs) if given is None else given)
        for x, mask in zip(nest.flatten(outputs), nest.flatten(masks), strict=False):
            if isinstance(mask, Tensor):
                with_mask(x, as_type(mask, dtypes.bool))

    def _as_input(self, value: Any) -> Any:
        x = convert_to_tensor(value) if isinstance(value, np.ndarray) else value
        casts = self._casts and isinstance(x, Tensor) and x.dtype.is_floating
        return self._floats(x) if casts else x

    def _floats(self, x: Any) -> Tensor:
        x = convert_to_tensor(x)
        return x if x.dtype is self.dtype else with_mask(cast(x, self.dtype), mask_of(x))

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
        if (size := dimension_value(shape[axis])) is None:
            raise BadValueError(
                f"'{self.name}' must know its input's size on axis {axis}, but that is {shape}."
            )
        return size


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


def _shape(x: Any) -> Any:
    return x._type.shape if isinstance(x, Tensor) else None


def _made_since(first: int, x: Any) -> Any:
    """Each call needs outputs of its own, to be found by them."""
    is_older = isinstance(x, Tensor) and (x.op._index < first or isinstance(x, Variable))
    return with_mask(identity(x), mask_of(x)) if is_older else x
