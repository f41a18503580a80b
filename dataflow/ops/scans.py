"""Prefix scans: cumulative sums and products."""

from __future__ import annotations

from typing import Any

from dataflow.core.tensor import Tensor
from dataflow.ops.composite import composite
from dataflow.ops.creation import convert_to_tensor
from dataflow.ops.sizes import as_int
from dataflow.primitives.scan import Scan


@composite("Cumsum")
def cumsum(
    x: Any, axis: Any = 0, exclusive: bool = False, reverse: bool = False, name: str | None = None
) -> Tensor:
    """The sum of the elements up to each position along `axis`.

    With `exclusive` each sum leaves out its own element, and with `reverse` it runs from the end.
    """
    return Scan("sum", as_int(axis), bool(exclusive), bool(reverse))(convert_to_tensor(x))


@composite("Cumprod")
def cumprod(
    x: Any, axis: Any = 0, exclusive: bool = False, reverse: bool = False, name: str | None = None
) -> Tensor:
    """As `cumsum`, for the product. Its gradients are right where elements are zero."""
    return Scan("product", as_int(axis), bool(exclusive), bool(reverse))(convert_to_tensor(x))


@composite("CumulativeLogsumexp")
def cumulative_logsumexp(
    x: Any, axis: Any = 0, exclusive: bool = False, reverse: bool = False, name: str | None = None
) -> Tensor:
    """`log(cumsum(exp(x)))`, without overflow. With `exclusive`, it starts at minus infinity."""
    return Scan("logsumexp", as_int(axis), bool(exclusive), bool(reverse))(convert_to_tensor(x))
