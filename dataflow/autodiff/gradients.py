"""`df.gradients` and `df.hessians`."""

from __future__ import annotations

from functools import partial
from typing import Any

from dataflow.autodiff.backpropagation import Gradient, backpropagate
from dataflow.autodiff.control_flow import through_compound
from dataflow.core.sparse import IndexedSlices
from dataflow.core.tensor import Tensor
from dataflow.errors import BadTypeError, BadValueError
from dataflow.ops.arrays import reshape, stack
from dataflow.ops.composite import composite
from dataflow.ops.creation import convert_to_tensor, zeros_like
from dataflow.ops.indexing.splitting import unstack
from dataflow.primitives.shaping import BroadcastLike


def gradients(
    ys: Any,
    xs: Any,
    grad_ys: Any = None,
    name: str = "gradients",
    colocate_gradients_with_ops: bool = False,
    *,
    stop_gradients: Any = None,
    unconnected_gradients: str = "none",
    gate_gradients: Any = None,
    aggregation_method: Any = None,
) -> list[Gradient | None]:
    """The gradient of the sum of `ys` for each of `xs`, or None where `ys` do not depend on it.

    `grad_ys` weighs the elements of `ys`. The gradient of a table that is only looked up in is an
    IndexedSlices. With `colocate_gradients_with_ops`, each op's gradient runs where the op does.
    With `unconnected_gradients="zero"`, zeros take the place of None. The last two arguments are
    hints to TensorFlow, which change no value and are ignored.
    """
    if unconnected_gradients not in ("none", "zero"):
        raise BadValueError(
            f"`unconnected_gradients` is 'none' or 'zero', not {unconnected_gradients!r}."
        )
    outputs, sources = _tensors(ys, "ys"), _tensors(xs, "xs")
    weights = [None] * len(outputs) if grad_ys is None else _listed(grad_ys)
    if not outputs or len(weights) != len(outputs):
        raise BadValueError(f"There are {len(outputs)} `ys` and {len(weights)} `grad_ys`.")
    graph = outputs[0].graph
    for tensor in outputs + sources:
        graph._operation(tensor)
    stopped = set(_tensors(stop_gradients, "stop_gradients") if stop_gradients is not None else [])
    seeds = [(y, partial(_seed, y, weight)) for y, weight in zip(outputs, weights, strict=True)]
    with graph.as_default(), graph.name_scope(name) as prefix:
        totals = backpropagate(
            seeds, set(sources), through_compound, prefix, colocate_gradients_with_ops, stopped
        )
        if unconnected_gradients == "zero":
            totals |= {x: zeros_like(x) for x in sources if x not in totals}
    return [totals.get(x) for x in sources]


@composite("hessians")
def hessians(ys: Any, xs: Any, name: str | None = None) -> list[Tensor]:
    """For each of `xs`, the second derivatives of the sum of `ys`, with its shape twice.

    It builds one gradient for each element, so it suits small tensors.
    """
    found = []
    for x in _listed(xs):
        if not x._type.is_fixed:
            raise BadValueError(f"It needs known sizes, but '{x.name}' is {x._type}.")
        rows = [_dense(slope, x) for slope in unstack(reshape(_dense(ys, x), [-1]))]
        found.append(reshape(stack(rows), x._type.shape * 2))
    return found


def _dense(ys: Any, x: Tensor) -> Tensor:
    (grad,) = gradients(ys, x)
    return zeros_like(x) if grad is None else convert_to_tensor(grad)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _tensors(value: Any, argument: str) -> list[Tensor]:
    items = [x._dense() if isinstance(x, IndexedSlices) else x for x in _listed(value)]
    for item in items:
        if not isinstance(item, Tensor):
            raise BadTypeError(f"`{argument}` takes tensors, not {item!r:.80}.")
    return items


def _seed(y: Tensor, weight: Any) -> Tensor:
    if weight is None:
        return BroadcastLike()(y._like(1), y)
    return BroadcastLike()(convert_to_tensor(weight, y.dtype), y)
