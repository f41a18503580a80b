"""LSTM, GRU and RNN layers. A direction of a layer is one loop, so a trace serves any length.

The inputs of all steps are projected at once, by PyTorch's `linear`, outside the loop.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from dataflow.core.tensor import Tensor
from dataflow.layers.stepping import run_steps
from dataflow.nn.gates import gru_step, lstm_step
from dataflow.primitives import elementwise as each
from dataflow.primitives.matmul import MatMul
from dataflow.primitives.movement import sizes_of
from dataflow.torch.ops.nn.whole import WholeOperator

CELLS = ("lstm", "gru", "rnn_tanh", "rnn_relu")

_project = MatMul(transpose_b=True)


def _recurrence(
    inputs: Tensor,
    hidden: Tensor,
    memory: Tensor | None,
    weights: Tensor,
    bias: Tensor | None,
    projection: Tensor | None,
    live: Tensor | None,
    cell: str,
    reverse: bool,
) -> list[Tensor]:
    """Every step's output, and then the last states. Time is the first axis."""

    def step(x: Tensor, states: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        h = _project(states[0], weights) if bias is None else _project(states[0], weights) + bias
        if cell == "lstm":
            output, kept = lstm_step(x + h, "ifco", states[1], each.sigmoid, each.tanh)
            output = output if projection is None else _project(output, projection)
            return output, [output, kept]
        if cell == "gru":
            output = _gru_step(x, h, states[0])
        else:
            output = (each.tanh if cell == "rnn_tanh" else each.relu)(x + h)
        return output, [output]

    firsts = [hidden] if memory is None else [hidden, memory]
    outputs, lasts = run_steps(step, inputs, firsts, live, reverse=reverse)
    return [outputs, *lasts]


def _gru_step(x: Tensor, h: Tensor, state: Tensor) -> Tensor:
    edge = 2 * sizes_of(state)[1]
    gates = each.sigmoid(x[:, :edge] + h[:, :edge])
    return gru_step(gates, "ru", state, lambda reset: each.tanh(x[:, edge:] + reset * h[:, edge:]))


def _examples(inputs: torch.Tensor, hidden: torch.Tensor, memory: Any, *others: Any) -> Any:
    lasts = [x.new_empty(x.shape) for x in (hidden, memory) if x is not None]
    return [hidden.new_empty((inputs.shape[0], *hidden.shape)), *lasts]


_RECURRENCE = WholeOperator("recurrence", "str cell, bool reverse", _recurrence, _examples)


def layers(
    cell: str,
    x: torch.Tensor,
    given: Any,
    parameters: Sequence[torch.Tensor],
    has_biases: bool,
    count: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
    live: torch.Tensor | None = None,
) -> tuple[torch.Tensor, ...]:
    """After `cell`, it takes the arguments of `torch.lstm` or its like.

    Where `live`, which is [time, batch], is false, a sequence keeps its state.
    """
    firsts, directions = given if cell == "lstm" else [given], 1 + bidirectional
    each_has = len(parameters) // (count * directions)
    x, lasts = x.transpose(0, 1) if batch_first else x, []
    for layer in range(count):
        x = torch.dropout(x, dropout, True) if layer and dropout and training else x
        outputs = []
        for direction in range(directions):
            number = layer * directions + direction
            own = parameters[number * each_has : (number + 1) * each_has]
            states = [first[number] for first in firsts]
            output, *last = _one_way(cell, x, states, own, has_biases, live, direction == 1)
            outputs.append(output)
            lasts.append(last)
        x = torch.cat(outputs, 2) if bidirectional else outputs[0]
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*lasts, strict=True))


def _one_way(
    cell: str,
    x: torch.Tensor,
    states: Sequence[torch.Tensor],
    parameters: Sequence[torch.Tensor],
    has_biases: bool,
    live: torch.Tensor | None,
    reverse: bool,
) -> Any:
    of_input, of_state, *rest = parameters
    input_bias, state_bias = rest[:2] if has_biases else (None, None)
    if has_biases and cell != "gru":
        # Only a GRU's reset gate comes between the two.
        input_bias, state_bias = rest[0] + rest[1], None
    # With the batch outermost, the rows of the product can be split among devices.
    projected = torch.nn.functional.linear(x.transpose(0, 1), of_input, input_bias).transpose(0, 1)
    memory = states[1] if cell == "lstm" else None
    projection = rest[-1] if len(rest) % 2 else None
    operands = [projected, states[0], memory, of_state, state_bias, projection, live]
    return _RECURRENCE(operands, cell, reverse)
