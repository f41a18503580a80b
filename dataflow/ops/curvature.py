"""Second derivatives as matrices."""

from __future__ import annotations

from typing import Any

from dataflow.core.autodiff import gradients
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.ops.arrays import reshape, stack
from dataflow.ops.composite import composite
from dataflow.ops.creation import convert_to_tensor, zeros_like
from dataflow.ops.indexing.splitting import unstack


@composite("hessians")
def hessians(ys: Any, xs: Any, name: str | None = None) -> list[Tensor]:
    """For each of `xs`, the second derivatives of the sum of `ys`, with its shape twice.

    It builds one gradient for each element, so it suits small tensors.
    """
    found = []
    for x in xs if isinstance(xs, list | tuple) else [xs]:
        if not x._type.is_fixed:
            raise BadValueError(f"It needs known sizes, but '{x.name}' is {x._type}.")
        rows = [_dense(slope, x) for slope in unstack(reshape(_dense(ys, x), [-1]))]
        found.append(reshape(stack(rows), x._type.shape * 2))
    return found


def _dense(ys: Any, x: Tensor) -> Tensor:
    (grad,) = gradients(ys, x)
    return zeros_like(x) if grad is None else convert_to_tensor(grad)
