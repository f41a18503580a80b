"""Backward operators by our own gradient rules.

A forward converter builds its ops through `applied`. The backward one names the same function and
arguments to `pulled_back`, which differentiates those very ops. If the forward operator lies in
another graph, the ops are built again, and lowering drops those that the gradient does not read.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from dataflow.autodiff.backpropagation import backpropagate
from dataflow.autodiff.control_flow import through_compound
from dataflow.core.graph import get_default_graph
from dataflow.core.tensor import Tensor
from dataflow.ops.creation import convert_to_tensor, zeros_like
from dataflow.ops.precision import as_type
from dataflow.primitives.shaping import Identity

Function = Callable[..., Any]


class _Applications(dict[tuple[Any, ...], tuple[list[Any], Any]]):
    """For each function and its arguments, the operands that it was given and its results."""


def applied(function: Function, *arguments: Any) -> Any:
    """`function(*arguments)`, which is a tensor or a sequence of them."""
    return _application(function, arguments)[1]


def pulled_back(
    function: Function, *arguments: Any, grads: Sequence[Tensor], wanted: Sequence[bool] = (True,)
) -> list[Tensor | None]:
    """The gradients of the first arguments, from those of the results. None where not wanted."""
    operands, results = _application(function, arguments)
    pairs = zip([results] if isinstance(results, Tensor) else results, grads, strict=True)
    seeds = [(y, partial(as_type, grad, y.dtype)) for y, grad in pairs]
    sources = [x if is_wanted else None for x, is_wanted in zip(operands, wanted, strict=False)]
    stopped = {x for x in operands if isinstance(x, Tensor)}
    found = backpropagate(seeds, stopped & set(sources), through_compound, "", False, stopped)

    def gradient(x: Tensor) -> Tensor:
        return convert_to_tensor(found[x]) if x in found else zeros_like(x)

    return [None if x is None else gradient(x) for x in sources]


def _application(function: Function, arguments: Sequence[Any]) -> tuple[list[Any], Any]:
    known = get_default_graph()._attached(_Applications)
    key = (function, *(tuple(x) if isinstance(x, list) else x for x in arguments))
    if key not in known:
        # Each operand is a tensor of its own, so that one given twice has two gradients.
        operands = [Identity()(x) if isinstance(x, Tensor) else x for x in arguments]
        known[key] = operands, function(*operands)
    return known[key]
