"""TensorFlow 1's recurrent cells, with its formulas and names.

A cell is called with one step's inputs and a state, and gives an output and the next state. Its
weights come from `get_variable` when it is first called, and take its inputs' type.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from dataflow import nn
from dataflow.api.namespaces import publish
from dataflow.core.module import snake_case
from dataflow.core.scopes import variable_scope
from dataflow.core.tensor import Tensor
from dataflow.errors import BadTypeError, BadValueError
from dataflow.layers import activations
from dataflow.layers.base import Layer, positive
from dataflow.layers.scoped import share_weights
from dataflow.nn.gates import clipped, gru_step, lstm_step
from dataflow.ops.arrays import concat
from dataflow.ops.creation import convert_to_tensor, zeros
from dataflow.ops.linalg import matmul
from dataflow.ops.math import sigmoid, tanh
from dataflow.ops.sizes import as_sizes
from dataflow.support import nest

__all__ = [
    "BasicLSTMCell",
    "BasicRNNCell",
    "DropoutWrapper",
    "GRUCell",
    "LSTMCell",
    "LSTMStateTuple",
    "MultiRNNCell",
    "RNNCell",
    "ResidualWrapper",
]


class LSTMStateTuple(NamedTuple):
    """An LSTM's memory, and its output."""

    c: Any
    h: Any


class RNNCell(Layer):
    """The cells' base. A subclass has `state_size`, `output_size` and `call(inputs, state)`."""

    _casts = False
    state_size: Any
    output_size: Any

    def __init__(
        self, trainable: bool = True, name: str | None = None, dtype: Any = None, _reuse: Any = None
    ) -> None:
        super().__init__(
            name=name or snake_case(type(self).__name__), trainable=trainable, dtype=dtype
        )
        self._given_name, self._given_dtype, self._reuse = name, dtype, _reuse

    def __call__(self, inputs: Any, state: Any, scope: Any = None) -> tuple[Any, Any]:
        first = convert_to_tensor(nest.flatten(inputs)[0])
        with first.graph.as_default():
            if self._layer_state.scope is None:
                share_weights(self, scope or self._given_name, self.name, self._reuse)
                self.dtype = first.dtype if self._given_dtype is None else self.dtype
            # A cell that calls get_variable itself makes its weights in the first step only.
            reuse = self._layer_state.first_call is not None
            with variable_scope(self._layer_state.scope, reuse=reuse, auxiliary_name_scope=False):
                return super().__call__(inputs, state)

    def zero_state(self, batch_size: Any, dtype: Any) -> Any:
        """Zeros in the shape of its state."""
        return nest.map_leaves(lambda x: zeros([batch_size, *as_sizes(x)], dtype), self.state_size)


class BasicRNNCell(RNNCell):
    """`activation([inputs, state] @ kernel + bias)`. The activation is tanh unless given."""

    def __init__(
        self,
        num_units: int,
        activation: Any = None,
        reuse: Any = None,
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(True, name, dtype, reuse)
        self.state_size = self.output_size = positive("num_units", num_units)
        self._activation = _activation(activation)

    def build(self, inputs_shape: Any) -> None:
        units, depth = self.output_size, self._size_of(inputs_shape, -1, rank=2)
        self._kernel = self.add_weight([depth + units, units], name="kernel")
        self._bias = self.add_weight([units], "zeros", name="bias")

    def call(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        output = self._activation(_affine(inputs, state, self._kernel, self._bias))
        return output, output


class GRUCell(RNNCell):
    """A gated unit, whose reset gate acts before the candidate's product."""

    def __init__(
        self,
        num_units: int,
        activation: Any = None,
        reuse: Any = None,
        kernel_initializer: Any = None,
        bias_initializer: Any = None,
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(True, name, dtype, reuse)
        self.state_size = self.output_size = positive("num_units", num_units)
        self._activation = _activation(activation)
        self._initializers = kernel_initializer, bias_initializer

    def build(self, inputs_shape: Any) -> None:
        units, (kernel, bias) = self.output_size, self._initializers
        depth = self._size_of(inputs_shape, -1, rank=2) + units
        self._gate_kernel = self.add_weight([depth, 2 * units], kernel, name="gates/kernel")
        self._gate_bias = self.add_weight([2 * units], bias or "ones", name="gates/bias")
        self._kernel = self.add_weight([depth, units], kernel, name="candidate/kernel")
        self._bias = self.add_weight([units], bias or "zeros", name="candidate/bias")

    def call(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        def candidate(reset: Tensor) -> Tensor:
            return self._activation(_affine(inputs, reset * state, self._kernel, self._bias))

        gates = sigmoid(_affine(inputs, state, self._gate_kernel, self._gate_bias))
        output = gru_step(gates, "ru", state, candidate)
        return output, output


class LSTMCell(RNNCell):
    """An LSTM, which may have peepholes, a clipped memory, and an output projected to `num_proj`.

    Its kernel holds the input gate, the candidate, the forget gate and the output gate, in turn.
    Its state is an LSTMStateTuple or, without `state_is_tuple`, the two side by side.
    """

    def __init__(
        self,
        num_units: int,
        use_peepholes: bool = False,
        cell_clip: float | None = None,
        initializer: Any = None,
        num_proj: int | None = None,
        proj_clip: float | None = None,
        *,
        forget_bias: float = 1.0,
        state_is_tuple: bool = True,
        activation: Any = None,
        reuse: Any = None,
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(True, name, dtype, reuse)
        self._units = positive("num_units", num_units)
        self.output_size = self._units if num_proj is None else positive("num_proj", num_proj)
        sizes = LSTMStateTuple(self._units, self.output_size)
        self.state_size = sizes if state_is_tuple else sum(sizes)
        self._has_peepholes, self._projects = use_peepholes, num_proj is not None
        self._step = partial(lstm_step, forget_bias=forget_bias, memory_clip=cell_clip)
        self._proj_clip = proj_clip
        self._activation, self._initializer = _activation(activation), initializer

    def build(self, inputs_shape: Any) -> None:
        units, draw = self._units, self._initializer
        depth = self._size_of(inputs_shape, -1, rank=2) + self.output_size
        self._kernel = self.add_weight([depth, 4 * units], draw, name="kernel")
        self._bias = self.add_weight([4 * units], "zeros", name="bias")
        gates = "fio" if self._has_peepholes else ""
        self._peepholes = {x: self.add_weight([units], draw, name=f"w_{x}_diag") for x in gates}
        if self._projects:
            shape = [units, self.output_size]
            self._projection = self.add_weight(shape, draw, name="projection/kernel")

    def call(self, inputs: Tensor, state: Any) -> tuple[Tensor, Any]:
        units, is_tuple = self._units, isinstance(self.state_size, tuple)
        c, h = state if is_tuple else (state[:, :units], state[:, units:])
        z = _affine(inputs, h, self._kernel, self._bias)
        h, c = self._step(z, "icfo", c, sigmoid, self._activation, peepholes=self._peepholes)
        if self._projects:
            h = clipped(matmul(h, self._projection), self._proj_clip)
        return h, LSTMStateTuple(c, h) if is_tuple else concat([c, h], 1)


class BasicLSTMCell(LSTMCell):
    """An LSTMCell with no peepholes, clipping or projection."""

    def __init__(
        self,
        num_units: int,
        forget_bias: float = 1.0,
        state_is_tuple: bool = True,
        activation: Any = None,
        reuse: Any = None,
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(
            num_units,
            forget_bias=forget_bias,
            state_is_tuple=state_is_tuple,
            activation=activation,
            reuse=reuse,
            name=name,
            dtype=dtype,
        )


class MultiRNNCell(RNNCell):
    """Cells in a stack, each fed the output of the one before. Its state is a tuple of theirs."""

    def __init__(self, cells: Sequence[RNNCell], state_is_tuple: bool = True) -> None:
        super().__init__()
        if not isinstance(cells, list | tuple) or not cells:
            raise BadValueError(f"It takes a list of at least one cell, not {cells!r:.80}.")
        if not state_is_tuple:
            raise BadValueError("The state of a MultiRNNCell is always a tuple.")
        self._cells = [checked_cell(cell) for cell in cells]
        self.state_size = tuple(cell.state_size for cell in cells)
        self.output_size = cells[-1].output_size

    def zero_state(self, batch_size: Any, dtype: Any) -> Any:
        return tuple(cell.zero_state(batch_size, dtype) for cell in self._cells)

    def call(self, inputs: Any, state: Any) -> tuple[Any, Any]:
        if not isinstance(state, list | tuple) or len(state) != len(self._cells):
            raise BadValueError(
                f"It takes a tuple of {len(self._cells)} states, not {state!r:.80}."
            )
        states = []
        for number, (cell, own) in enumerate(zip(self._cells, state, strict=True)):
            with variable_scope(f"cell_{number}"):
                inputs, after = cell(inputs, own)
            states.append(after)
        return inputs, tuple(states)


class _Wrapper(RNNCell):
    """It has no variable scope, so wrapping a cell changes no weight's name."""

    def __init__(self, cell: RNNCell) -> None:
        super().__init__()
        self.wrapped_cell = checked_cell(cell)
        self.state_size, self.output_size = cell.state_size, cell.output_size

    def zero_state(self, batch_size: Any, dtype: Any) -> Any:
        return self.wrapped_cell.zero_state(batch_size, dtype)


class DropoutWrapper(_Wrapper):
    """Drops out a cell's inputs, outputs and state, with fresh masks at each step.

    Each probability is a number or a scalar tensor. An LSTM's memory is never dropped.
    """

    def __init__(
        self,
        cell: RNNCell,
        input_keep_prob: Any = 1.0,
        output_keep_prob: Any = 1.0,
        state_keep_prob: Any = 1.0,
        *,
        seed: int | None = None,
    ) -> None:
        super().__init__(cell)
        self._keep, self._seed = (input_keep_prob, output_keep_prob, state_keep_prob), seed
        for keep in self._keep:
            if not isinstance(keep, Tensor) and not 0 < keep <= 1:
                raise BadValueError(f"A share to keep lies in (0, 1], but one is {keep}.")

    def __call__(self, inputs: Any, state: Any, scope: Any = None) -> tuple[Any, Any]:
        of_inputs, of_output, of_state = self._keep
        output, state = self.wrapped_cell(self._dropped(inputs, of_inputs), state, scope)
        return self._dropped(output, of_output), self._dropped(state, of_state)

    def _dropped(self, value: Any, keep: Any) -> Any:
        if not isinstance(keep, Tensor) and keep == 1:
            return value
        if isinstance(value, LSTMStateTuple):
            return value._replace(h=self._dropped(value.h, keep))
        if isinstance(value, list | tuple):
            return nest.pack_as(value, nest.flatten([self._dropped(x, keep) for x in value]))
        return nn.dropout(value, keep, seed=self._seed)


class ResidualWrapper(_Wrapper):
    """Adds a cell's inputs to its output."""

    def __call__(self, inputs: Any, state: Any, scope: Any = None) -> tuple[Any, Any]:
        output, state = self.wrapped_cell(inputs, state, scope)
        return inputs + output, state


def checked_cell(cell: Any) -> Any:
    if not (callable(cell) and hasattr(cell, "output_size") and hasattr(cell, "zero_state")):
        raise BadTypeError(f"Expected a cell from df.nn.rnn_cell, but got {cell!r:.80}.")
    return cell


def _activation(activation: Any) -> Any:
    return tanh if activation is None else activations.resolved(activation)


def _affine(inputs: Tensor, state: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
    return matmul(concat([inputs, state], 1), kernel) + bias


publish(__name__)
