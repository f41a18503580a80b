"""RNN, GRU and LSTM. The inputs of all steps are projected at once, outside the loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import dataflow as df
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.flow.functional import iterate
from dataflow.onnx.node import Node
from dataflow.onnx.ops.activations import elu, hard_sigmoid
from dataflow.onnx.registry import converts
from dataflow.onnx.types import UnsupportedError
from dataflow.ops.control import checked
from dataflow.ops.indexing.positions import counted, swapped, wide
from dataflow.primitives.boundary import CheckRange
from dataflow.primitives.elementwise import select
from dataflow.primitives.movement import sizes_of

Activation = Callable[[Tensor], Tensor]
Floats = Sequence[float]
# From the states and one step's projected inputs, the next states. The first is also the output.
Step = Callable[[list[Tensor], Tensor], list[Tensor]]

# Each function, and the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "relu": (df.nn.relu, ()),
    "tanh": (df.tanh, ()),
    "sigmoid": (df.sigmoid, ()),
    "softsign": (df.nn.softsign, ()),
    "softplus": (df.nn.softplus, ()),
    "leakyrelu": (df.nn.leaky_relu, (0.01,)),
    "thresholdedrelu": (lambda x, a: select(x > a, x, 0), (1.0,)),
    "elu": (lambda x, a: elu(x, alpha=a), (1.0,)),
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
    peepholes: list[Tensor] | None
    linear_before_reset: bool
    input_forget: bool

    def gate(self, activation: int, x: Tensor) -> Tensor:
        limited = x if self.clip is None else df.clip_by_value(x, -self.clip, self.clip)
        return self.activations[activation](limited)

    def recurring(self, state: Tensor, rows: slice = slice(None)) -> Tensor:
        return df.matmul(state, self.recurrence[rows], transpose_b=True) + self.bias[rows]


def _rnn(own: _Cell, states: list[Tensor], row: Tensor) -> list[Tensor]:
    return [own.gate(0, row + own.recurring(states[0]))]


def _gru(own: _Cell, states: list[Tensor], row: Tensor) -> list[Tensor]:
    (state,), edge = states, 2 * sizes_of(own.recurrence)[1]
    back = own.recurring(state, slice(None if own.linear_before_reset else edge))
    update, reset = df.split(own.gate(0, row[:, :edge] + back[:, :edge]), 2, 1)
    if own.linear_before_reset:
        kept = reset * back[:, edge:]
    else:
        kept = own.recurring(reset * state, slice(edge, None))
    return [(1 - update) * own.gate(1, row[:, edge:] + kept) + update * state]


def _lstm(own: _Cell, states: list[Tensor], row: Tensor) -> list[Tensor]:
    def gate(number: int, cell: Tensor) -> Tensor:
        looks = own.peepholes
        return own.gate(0, sums[number] + looks[number] * cell if looks else sums[number])

    state, cell = states
    sums = df.split(row + own.recurring(state), 4, 1)
    admit = gate(0, cell)
    cell = (1 - admit if own.input_forget else gate(2, cell)) * cell
    cell += admit * own.gate(1, sums[3])
    return [gate(1, cell) * own.activations[2](cell), cell]


# Each operator's step, and its activations by default.
_CELLS = {
    "RNN": (_rnn, ["Tanh"]),
    "GRU": (_gru, ["Sigmoid", "Tanh"]),
    "LSTM": (_lstm, ["Sigmoid", "Tanh", "Tanh"]),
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
    firsts = [first, first_cell] if step is _lstm else [first]
    x = swapped(x, 0, layout)
    (steps, batch, _), (_, gates, hidden) = sizes_of(x), sizes_of(recurrence)
    if isinstance(hidden, int) and hidden_size not in (None, hidden):
        raise BadValueError(f"`hidden_size` is {hidden_size}, but the weights are for {hidden}.")
    backwards = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    functions = list(_activations(activations or usual * 2, activation_alpha, activation_beta))
    if len(functions) < len(usual) * len(backwards):
        raise BadValueError(f"It takes {len(usual)} activations for each direction.")
    masks = []
    if lengths is not None:
        lengths = wide(checked(lengths, CheckRange("Sequence length", steps + 1)))
        masks = [counted(steps)[:, None, None] < lengths[:, None]]
    results = []
    for number, reverse in enumerate(backwards):
        own = df.zeros([2 * gates], x.dtype) if bias is None else bias[number]
        chosen = functions[number * len(usual) :]
        looks = None if peepholes is None else df.split(peepholes[number], 3)
        flags = bool(linear_before_reset), bool(input_forget)
        cell = _Cell(recurrence[number], own[gates:], chosen, clip, looks, *flags)
        projected = df.matmul(x, weights[number], transpose_b=True) + own[:gates]
        states = [
            df.zeros([batch, hidden], x.dtype) if y is None else swapped(y, 0, layout)[number]
            for y in firsts
        ]
        masked = partial(_masked, partial(step, cell))
        lasts, outputs = iterate(masked, states, [projected, *masks], reverse=reverse)
        results.append([outputs, *lasts])
    outputs, *finals = zip(*results, strict=True)
    joined = df.stack(outputs, 1)
    joined = df.transpose(joined, [2, 0, 1, 3]) if layout else joined
    return [joined, *(df.stack(state, layout) for state in finals)]


def _masked(step: Step, states: list[Tensor], row: list[Tensor]) -> tuple[list[Tensor], Tensor]:
    """Past a sequence's end, its states stay as they are and its output is zero."""
    new = step(states, row[0])
    if len(row) == 1:
        return new, new[0]
    kept = [select(row[1], *pair) for pair in zip(new, states, strict=True)]
    return kept, select(row[1], new[0], 0)
