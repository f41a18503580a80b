"""Ops that order and pass on others."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from dataflow.graph import get_default_graph
from dataflow.ops.composite import composite
from dataflow.ops.creation import convert_to_tensor
from dataflow.primitives.boundary import Check
from dataflow.primitives.shaping import Identity
from dataflow.primitives.state import NoOp
from dataflow.shapes import as_shape
from dataflow.tensor import Operation, Tensor


@composite("Identity")
def identity(input: Any, name: str | None = None) -> Tensor:
    return Identity()(convert_to_tensor(input))


@composite("StopGradient")
def stop_gradient(input: Any, name: str | None = None) -> Tensor:
    return Identity(differentiable=False)(convert_to_tensor(input))


@composite("EnsureShape")
def ensure_shape(x: Any, shape: Any, name: str | None = None) -> Tensor:
    return Identity(as_shape(shape))(convert_to_tensor(x))


@composite("NoOp")
def no_op(name: str | None = None) -> Operation:
    return get_default_graph()._add_operation(NoOp())


@composite("group_deps")
def group(*inputs: Any, name: str | None = None) -> Operation:
    """An op that runs all of these ops and tensors, and gives nothing."""
    with get_default_graph().control_dependencies(_flattened(inputs)):
        return no_op()


@composite("tuple")
def tuple_(tensors: Any, name: str | None = None, control_inputs: Any = None) -> list[Any]:
    """The same tensors, none of which can be had without running all, and `control_inputs`."""
    given = [x if x is None or isinstance(x, Operation) else convert_to_tensor(x) for x in tensors]
    everything = [*(x for x in given if x is not None), *(control_inputs or ())]
    with get_default_graph().control_dependencies([group(everything)]):
        return [x and no_op() if not isinstance(x, Tensor) else identity(x) for x in given]


def _flattened(items: Any) -> Iterator[Any]:
    for item in items:
        if isinstance(item, list | tuple):
            yield from _flattened(item)
        else:
            yield item


def checked(x: Tensor, check: Check) -> Tensor:
    """`x`, in a form that no run can use without `check`."""
    with x.graph.control_dependencies([check(x)]):
        return Identity()(x)
