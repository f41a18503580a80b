"""The LSTM and GRU equations, for `df.layers`, `df.nn.rnn_cell` and ONNX.

Each of the three lays its weights out in its own way, so the caller computes the products. `order`
says, by a letter for each gate, how their [batch, gates * units] result is divided.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from dataflow.core.tensor import Tensor
from dataflow.ops.indexing.splitting import split
from dataflow.ops.math import clip_by_value
from dataflow.primitives.movement import sizes_of

Activation = Callable[[Tensor], Tensor]


def clipped(x: Tensor, limit: float | None) -> Tensor:
    return x if limit is None else clip_by_value(x, -limit, limit)


def by_gate(x: Tensor, order: str) -> dict[str, Tensor]:
    return dict(zip(order, split(x, len(order), -1), strict=True))


def lstm_step(
    preactivations: Tensor,
    order: str,
    memory: Tensor,
    gate: Activation,
    activation: Activation,
    output_activation: Activation | None = None,
    *,
    peepholes: Mapping[str, Tensor] | None = None,
    forget_bias: float = 0,
    coupled: bool = False,
    memory_clip: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The next output and memory. The letters are (i)nput, (f)orget, (c)andidate and (o)utput.

    If `coupled`, the forget gate is one minus the input gate.
    """

    def opened(letter: str, memory: Tensor) -> Tensor:
        return gate(z[letter] + peepholes[letter] * memory if peepholes else z[letter])

    z = by_gate(preactivations, order)
    if isinstance(forget_bias, Tensor) or forget_bias:
        z["f"] += forget_bias
    admitted = opened("i", memory)
    kept = 1 - admitted if coupled else opened("f", memory)
    memory = clipped(kept * memory + admitted * activation(z["c"]), memory_clip)
    return opened("o", memory) * (output_activation or activation)(memory), memory


def gru_step(gates: Tensor, order: str, state: Tensor, candidate: Activation) -> Tensor:
    """The next state, from the (u)pdate and (r)eset gates. `candidate` is given the reset gate."""
    opened = by_gate(gates, order)
    return opened["u"] * state + (1 - opened["u"]) * candidate(opened["r"])


def projected_gru_step(
    x: Tensor,
    state: Tensor,
    recurrent: Callable[[Tensor, slice], Tensor],
    gate: Activation,
    activation: Activation,
    reset_after: bool,
) -> Tensor:
    """`gru_step`, where `x` is the inputs' product, for the update, the reset and the candidate.

    `recurrent(state, columns)` gives those columns of the state's. With `reset_after` the reset
    gate scales that product, and otherwise the state that goes into it.
    """

    def candidate(reset: Tensor) -> Tensor:
        if reset_after:
            return activation(x[:, edge:] + reset * h[:, edge:])
        return activation(x[:, edge:] + recurrent(reset * state, slice(edge, None)))

    edge = sizes_of(x)[1] // 3 * 2
    h = recurrent(state, slice(None if reset_after else edge))
    return gru_step(gate(x[:, :edge] + h[:, :edge]), "ur", state, candidate)
