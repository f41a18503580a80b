"""Recurrent layers and their cells, with Keras's formulas and weight layouts."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Sequence
from typing import Any, ClassVar

from dataflow import dtypes, initializers
from dataflow.core.module import snake_case
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError, UnimplementedError
from dataflow.layers import activations
from dataflow.layers.base import Layer, positive
from dataflow.layers.core import checked_rate, dropped_out
from dataflow.layers.records import State
from dataflow.layers.stepping import run_steps, swap_batch_and_time
from dataflow.nn.gates import lstm_step, projected_gru_step
from dataflow.ops.arrays import concat
from dataflow.ops.creation import convert_to_tensor, ones, ones_like, zeros
from dataflow.ops.linalg import matmul
from dataflow.ops.math import cast
from dataflow.primitives.movement import sizes_of
from dataflow.support import nest

States = Sequence[Tensor]


class _Cell(Layer):
    """A step in two parts, so that a layer can project a whole sequence in one product."""

    _gates: ClassVar[int] = 1
    _states: ClassVar[int] = 1

    def __init__(
        self,
        units: int,
        activation: Any = "tanh",
        *,
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        recurrent_initializer: Any = "orthogonal",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        recurrent_regularizer: Any = None,
        bias_regularizer: Any = None,
        dropout: Any = 0.0,
        recurrent_dropout: Any = 0.0,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.units = self.output_size = positive("units", units)
        self.state_size = self.units if self._states == 1 else [self.units] * self._states
        self.activation, self.use_bias, self.seed = activations.resolved(activation), use_bias, seed
        self.dropout = checked_rate("dropout", dropout)
        self.recurrent_dropout = checked_rate("recurrent_dropout", recurrent_dropout)
        self._recipes = {
            "kernel": (kernel_initializer, kernel_regularizer),
            "recurrent_kernel": (recurrent_initializer, recurrent_regularizer),
            "bias": (bias_initializer, bias_regularizer),
        }

    def build(self, input_shape: Any) -> None:
        def weight(name: str, *shape: int) -> Tensor:
            initializer, regularizer = self._recipes[name]
            return self.add_weight(shape, initializer, regularizer=regularizer, name=name)

        width = self._gates * self.units
        self.kernel = weight("kernel", self._size_of(input_shape, -1), width)
        self.recurrent_kernel = weight("recurrent_kernel", self.units, width)
        self.bias = weight("bias", *self._bias_rows(), width) if self.use_bias else None

    def call(self, inputs: Tensor, states: Any, training: Any = False) -> tuple[Tensor, States]:
        """One step's output, and the next states."""
        states = nest.flatten(states)
        projected = self._projected(dropped_out(inputs, self.dropout, training, seed=self.seed))
        return self._step(projected, states, self._recurrent_mask(states[0], training))

    def _bias_rows(self) -> list[int]:
        return []

    def _projected(self, inputs: Tensor) -> Tensor:
        product = matmul(self._floats(inputs), self.kernel)
        if self.bias is None:
            return product
        return product + (self.bias[0] if self._bias_rows() else self.bias)

    def _recurrent_mask(self, state: Tensor, training: Any) -> Tensor | None:
        everything = ones_like(state)
        mask = dropped_out(everything, self.recurrent_dropout, training, seed=self.seed)
        return None if mask is everything else mask

    def _step(self, x: Tensor, states: States, mask: Tensor | None) -> tuple[Tensor, States]:
        raise NotImplementedError


def _masked(h: Tensor, mask: Tensor | None) -> Tensor:
    return h if mask is None else h * mask


class SimpleRNNCell(_Cell):
    """`activation(inputs @ kernel + bias + state @ recurrent_kernel)`."""

    def _step(self, x: Tensor, states: States, mask: Tensor | None) -> tuple[Tensor, States]:
        h = self.activation(x + matmul(_masked(states[0], mask), self.recurrent_kernel))
        return h, [h]


class GRUCell(_Cell):
    """A gated unit. Its kernels hold the update gate, the reset gate and the candidate, in turn.

    With `reset_after` the reset gate acts after the recurrent product, which has a bias of its own.
    """

    _gates = 3

    def __init__(
        self,
        units: int,
        activation: Any = "tanh",
        recurrent_activation: Any = "sigmoid",
        *,
        reset_after: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(units, activation, **kwargs)
        self.recurrent_activation = activations.resolved(recurrent_activation)
        self.reset_after = reset_after

    def _bias_rows(self) -> list[int]:
        return [2] if self.reset_after else []

    def _step(self, x: Tensor, states: States, mask: Tensor | None) -> tuple[Tensor, States]:
        def recurrent(h: Tensor, columns: slice) -> Tensor:
            product = matmul(_masked(h, mask), self.recurrent_kernel[:, columns])
            return product + self.bias[1] if self.reset_after and self.bias is not None else product

        (h,), gate = states, self.recurrent_activation
        h = projected_gru_step(x, h, recurrent, gate, self.activation, self.reset_after)
        return h, [h]


class LSTMCell(_Cell):
    """Its states are [output, memory]. Its kernels hold the input gate, the forget gate, the
    candidate and the output gate, in turn.

    With `unit_forget_bias` the forget gate's bias starts at 1.
    """

    _gates, _states = 4, 2

    def __init__(
        self,
        units: int,
        activation: Any = "tanh",
        recurrent_activation: Any = "sigmoid",
        *,
        unit_forget_bias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(units, activation, **kwargs)
        self.recurrent_activation = activations.resolved(recurrent_activation)
        if unit_forget_bias:
            initializer, regularizer = self._recipes["bias"]
            draw = initializers.get(initializer)

            def first_bias(shape: Any, dtype: Any) -> Tensor:
                others = draw([3 * units], dtype=dtype)
                return concat([others[:units], ones([units], dtype), others[units:]], 0)

            self._recipes["bias"] = first_bias, regularizer

    def _step(self, x: Tensor, states: States, mask: Tensor | None) -> tuple[Tensor, States]:
        h, memory = states
        z = x + matmul(_masked(h, mask), self.recurrent_kernel)
        h, memory = lstm_step(z, "ifco", memory, self.recurrent_activation, self.activation)
        return h, [h, memory]


class RNN(Layer):
    """Runs a cell along [batch, steps, features], in a loop or, with `unroll`, step by step.

    It gives the last output, or with `return_sequences` all of them, and with `return_state` the
    last states after that. A cell is a layer with a `state_size`, whose `call(inputs, states)`
    gives an output and the next states. It needs an `output_size` unless that is its first state's.
    """

    def __init__(
        self,
        cell: Layer,
        return_sequences: bool = False,
        return_state: bool = False,
        go_backwards: bool = False,
        stateful: bool = False,
        unroll: bool = False,
        zero_output_for_mask: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if stateful:
            raise UnimplementedError(
                "A stateful layer is not implemented. Give it return_state=True, and pass the "
                "states that it returns as the next call's `initial_state`."
            )
        if not isinstance(cell, Layer) or not hasattr(cell, "state_size"):
            raise BadValueError(f"A cell is a layer with a `state_size`, not {cell!r:.80}.")
        self.cell: Any = cell
        self.return_sequences, self.return_state = return_sequences, return_state
        self.go_backwards, self.unroll = go_backwards, unroll
        self.zero_output_for_mask = zero_output_for_mask

    def build(self, sequences_shape: Any) -> None:
        features = self._size_of(sequences_shape, -1, rank=3)
        if not self.cell.built:
            self.cell.build((sequences_shape[0], features))

    def call(
        self, sequences: Tensor, initial_state: Any = None, mask: Any = None, training: Any = False
    ) -> Any:
        """`mask` is [batch, steps]. Where it is false, a row keeps its state and its output."""
        cell, x = self.cell, self._floats(sequences)
        sizes, batch = nest.flatten(cell.state_size), sizes_of(x)[0]
        states = [zeros([batch, size], self.dtype) for size in sizes]
        if initial_state is not None:
            given = [convert_to_tensor(state, self.dtype) for state in nest.flatten(initial_state)]
            if len(given) != len(states):
                raise BadValueError(f"'{self.name}' has {len(states)} states, not {len(given)}.")
            states = given
        live = None if mask is None else swap_batch_and_time(cast(mask, dtypes.bool))
        if self.go_backwards:
            x, live = x[:, ::-1], None if live is None else live[::-1]
        if type(cell).call is _Cell.call:
            # Each row keeps one mask for the whole sequence.
            x = dropped_out(x, cell.dropout, training, [None, 1, None], cell.seed)
            x = cell._projected(swap_batch_and_time(x))
            kept = cell._recurrent_mask(states[0], training)
            step = functools.partial(cell._step, mask=kept)
        else:
            x, step = swap_batch_and_time(x), cell
        blank = zeros([batch, getattr(cell, "output_size", sizes[0])], self.dtype)
        repeats = not (self.zero_output_for_mask and self.return_sequences)
        outputs, states = run_steps(
            step, x, states, live, blank if repeats else (), unroll=self.unroll
        )
        result = swap_batch_and_time(outputs) if self.return_sequences else outputs[-1]
        return (result, *states) if self.return_state else result

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        return mask if self.return_sequences else None


class _WithCell(RNN):
    _cell: ClassVar[type[_Cell]]

    def __init__(self, units: int, activation: Any = "tanh", **kwargs: Any) -> None:
        ours = {*inspect.signature(RNN).parameters, "name", "input_shape"}
        shared = {key: kwargs[key] for key in ("dtype", "trainable") if key in kwargs}
        for_cell = {key: value for key, value in kwargs.items() if key not in ours}
        cell = self._cell(units, activation, name=snake_case(self._cell.__name__), **for_cell)
        super().__init__(cell, **{key: kwargs[key] for key in ours & kwargs.keys()}, **shared)
        self.units = cell.units


class _WithGates(_WithCell):
    def __init__(
        self,
        units: int,
        activation: Any = "tanh",
        recurrent_activation: Any = "sigmoid",
        **kwargs: Any,
    ) -> None:
        super().__init__(units, activation, recurrent_activation=recurrent_activation, **kwargs)


class SimpleRNN(_WithCell):
    """An RNN of a SimpleRNNCell. It takes the arguments of both."""

    _cell = SimpleRNNCell


class GRU(_WithGates):
    """An RNN of a GRUCell. It takes the arguments of both."""

    _cell = GRUCell


class LSTM(_WithGates):
    """An RNN of an LSTMCell. It takes the arguments of both."""

    _cell = LSTMCell


class Bidirectional(Layer):
    """Runs a recurrent layer, and a twin of it backwards.

    `merge_mode` joins their outputs: "concat", "sum", "mul", "ave", or None to give both.
    """

    _casts = False

    def __init__(self, layer: RNN, merge_mode: str | None = "concat", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not isinstance(layer, RNN) or layer.variables:
            raise BadValueError(f"It takes a recurrent layer that is not built, not {layer!r:.80}.")
        if merge_mode not in _MERGES:
            raise BadValueError(f"`merge_mode` is one of {[*_MERGES]}, not {merge_mode!r}.")
        self.merge_mode = merge_mode
        self.forward_layer = _twin(layer, "forward", layer.go_backwards)
        self.backward_layer = _twin(layer, "backward", not layer.go_backwards)

    def call(self, sequences: Tensor, initial_state: Any = None, mask: Any = None) -> Any:
        """The states, given or returned, are the forward layer's and then the backward one's."""
        states = [] if initial_state is None else nest.flatten(initial_state)
        half = len(states) // 2
        ahead, *ahead_states = nest.flatten(
            self.forward_layer(sequences, states[:half] or None, mask)
        )
        back, *back_states = nest.flatten(
            self.backward_layer(sequences, states[half:] or None, mask)
        )
        back = back[:, ::-1] if self.backward_layer.return_sequences else back
        results = (
            *nest.flatten(_MERGES[self.merge_mode](ahead, back)),
            *ahead_states,
            *back_states,
        )
        return results if len(results) > 1 else results[0]

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        kept = self.forward_layer.compute_mask(inputs, mask)
        return kept if self.merge_mode else (kept, kept)


_MERGES: dict[str | None, Any] = {
    "concat": lambda a, b: concat([a, b], -1),
    "sum": lambda a, b: a + b,
    "mul": lambda a, b: a * b,
    "ave": lambda a, b: (a + b) / 2,
    None: lambda a, b: (a, b),
}


def _twin(layer: RNN, direction: str, go_backwards: bool) -> RNN:
    """A copy with weights of its own. Graphs and tensors among its settings are shared."""
    shared: dict[int, Any] = {}
    for inner in layer._all_layers():
        shared[id(inner._layer_state)] = State()
        shared |= {id(x): x for x in nest.flatten(vars(inner)) if isinstance(x, Tensor)}
    twin = copy.deepcopy(layer, shared)
    twin._name, twin.go_backwards = f"{direction}_{layer.name}", go_backwards
    twin.zero_output_for_mask = True
    return twin
