"""RNN, GRU and LSTM. The inputs of all steps are projected at once, outside the loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import dataflow as df
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.layers.stepping import run_steps
from dataflow.nn.activations import exponential_linear
from dataflow.nn.gates import Activation, by_gate, clipped, lstm_step, projected_gru_step
from dataflow.onnx.node import Node
from dataflow.onnx.ops.activations import hard_sigmoid, thresholded_relu
from dataflow.onnx.registry import converts
from dataflow.onnx.types import UnsupportedError
from dataflow.ops.control import checked
from dataflow.ops.indexing.positions import counted, swapped, wide
from dataflow.primitives.boundary import CheckRange
from dataflow.primitives.movement import sizes_of

Floats = Sequence[float]

# Each function, and the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "relu": (df.nn.relu, ()),
    "tanh": (df.tanh, ()),
    "sigmoid": (df.sigmoid, ()),
    "softsign": (df.nn.softsign, ()),
    "softplus": (df.nn.softplus, ()),
    "leakyrelu": (df.nn.leaky_relu, (0.01,)),
    "thresholdedrelu": (lambda x, a: thresholded_relu(x, alpha=a), (1.0,)),
    "elu": (exponential_linear, (1.0,)),
    "affine": (lambda x, a, b: a * x + b, (1.0, 0.0)),
    "scaledtanh": (lambda x, a, b: a * df.tanh(b * x), (1.0, 1.0)),
    "hardsigmoid": (lambda x, a, b: hard_sigmoid(x, alpha=a, beta=b), (0.2, 0.5)),
}


def _activations(names: Sequence[str], alphas: Floats, betas: Floats) -> Iterator[Activation]:
    supplies = iter(alphas), iter(betas)

    def bound(name: str) -> Activation:
        if name.lower() not in _ACTIVATIONS:
            raise UnsupportedError(f"the activation {name}")
        function, defaults = _ACTIVATIONS[name.lower()]
        numbers = [next(supply, x) for supply, x in zip(supplies, defaults, strict=False)]
        return lambda x: function(x, *numbers)

    return map(bound, names)


@dataclass(frozen=True)
class _Cell:
    """What one direction's step is made from."""

    recurrence: Tensor
    bias: Tensor  # of the recurrence
    activations: list[Activation]
    clip: float | None
    peepholes: dict[str, Tensor] | None
    linear_before_reset: bool
    input_forget: bool

    def activation(self, number: int) -> Activation:
        return lambda x: self.activations[number](clipped(x, self.clip))

    def recurrent(self, state: Tensor, rows: slice = slice(None)) -> Tensor:
        return df.matmul(state, self.recurrence[rows], transpose_b=True) + self.bias[rows]

    def rnn(self, x: Tensor, states: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        h = self.activation(0)(x + self.recurrent(states[0]))
        return h, [h]

    def gru(self, x: Tensor, states: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        functions = self.activation(0), self.activation(1)
        h = projected_gru_step(x, states[0], self.recurrent, *functions, self.linear_before_reset)
        return h, [h]

    def lstm(self, x: Tensor, states: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        z, memory = x + self.recurrent(states[0]), states[1]
        functions = self.activation(0), self.activation(1), self.activations[2]
        h, memory = lstm_step(
            z, "iofc", memory, *functions, peepholes=self.peepholes, coupled=self.input_forget
        )
        return h, [h, memory]


# Each operator's step, and its activations by default.
_CELLS = {
    "RNN": (_Cell.rnn, ["Tanh"]),
    "GRU": (_Cell.gru, ["Sigmoid", "Tanh"]),
    "LSTM": (_Cell.lstm, ["Sigmoid", "Tanh", "Tanh"]),
}


@converts("RNN", "GRU", "LSTM")
def recurrent(
    x: Tensor,
    weights: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    first: Tensor | None = None,
    first_cell: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    direction: Literal["forward", "reverse", "bidirectional"],
    layout: Literal[0, 1] = 0,
    hidden_size: int | None = None,
    clip: float | None = None,
    activations: Sequence[str] | None = None,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    linear_before_reset: int = 0,
    input_forget: int = 0,
    node: Node,
) -> list[Tensor]:
    step, usual = _CELLS[node.proto.op_type]
    firsts = [first, first_cell] if step is _Cell.lstm else [first]
    x = swapped(x, 0, layout)
    (steps, batch, _), (_, gates, hidden) = sizes_of(x), sizes_of(recurrence)
    if isinstance(hidden, int) and hidden_size not in (None, hidden):
        raise BadValueError(f"`hidden_size` is {hidden_size}, but the weights are for {hidden}.")
    backwards = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    functions = list(_activations(activations or usual * 2, activation_alpha, activation_beta))
    if len(functions) < len(usual) * len(backwards):
        raise BadValueError(f"It takes {len(usual)} activations for each direction.")
    live = None
    if lengths is not None:
        lengths = wide(checked(lengths, CheckRange("Sequence length", steps + 1)))
        live = counted(steps)[:, None] < lengths
    results = []
    for number, reverse in enumerate(backwards):
        own = df.zeros([2 * gates], x.dtype) if bias is None else bias[number]
        chosen = functions[number * len(usual) :]
        looks = None if peepholes is None else by_gate(peepholes[number], "iof")
        flags = bool(linear_before_reset), bool(input_forget)
        cell = _Cell(recurrence[number], own[gates:], chosen, clip, looks, *flags)
        projected = df.matmul(x, weights[number], transpose_b=True) + own[:gates]
        states = [
            df.zeros([batch, hidden], x.dtype) if y is None else swapped(y, 0, layout)[number]
            for y in firsts
        ]
        outputs, lasts = run_steps(partial(step, cell), projected, states, live, reverse=reverse)
        results.append([outputs, *lasts])
    outputs, *finals = zip(*results, strict=True)
    joined = df.stack(outputs, 1)
    joined = df.transpose(joined, [2, 0, 1, 3]) if layout else joined
    return [joined, *(df.stack(state, layout) for state in finals)]
