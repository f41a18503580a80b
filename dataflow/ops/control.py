"""Identity, stop_gradient, shape assertions and control dependencies."""

from __future__ import annotations

from typing import Any

from dataflow.core.graph import get_default_graph
from dataflow.core.shapes import as_shape
from dataflow.core.tensor import Operation, Tensor
from dataflow.ops.composite import composite
from dataflow.ops.creation import convert_to_tensor
from dataflow.primitives.boundary import Check
from dataflow.primitives.shaping import Identity
from dataflow.primitives.state import NoOp
from dataflow.support import nest


@composite("Identity")
def identity(input: Any, name: str | None = None) -> Tensor:
    """The same value, as an op with its own name, device and control dependencies."""
    return Identity()(convert_to_tensor(input))


@composite("StopGradient")
def stop_gradient(input: Any, name: str | None = None) -> Tensor:
    """The same value, which gradients take for a constant."""
    return Identity(differentiable=False)(convert_to_tensor(input))


@composite("EnsureShape")
def ensure_shape(x: Any, shape: Any, name: str | None = None) -> Tensor:
    """`x`, with what `shape` adds to its own. A run in which it does not fit is an error."""
    return Identity(as_shape(shape))(convert_to_tensor(x))


@composite("NoOp")
def no_op(name: str | None = None) -> Operation:
    """An op that only runs its control dependencies."""
    return get_default_graph()._add_operation(NoOp())


@composite("group_deps")
def group(*inputs: Any, name: str | None = None) -> Operation:
    """An op that runs all of these ops and tensors, and gives nothing."""
    with get_default_graph().control_dependencies(nest.flatten(inputs)):
        return no_op()


def checked(x: Tensor, check: Check) -> Tensor:
    """`x`, in a form that no run can use without `check`."""
    with x.graph.control_dependencies([check(x)]):
        return Identity()(x)
