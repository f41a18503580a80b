"""A trace: a function's graph, where its inputs come from, and where its outputs go."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.fx import Graph, Node

from dataflow.torch.capture.nesting import Container
from dataflow.torch.state.cells import Geometry

# The name of a tensor that belongs to no module or optimiser.
UNNAMED = "state"
Reference = Callable[[], "torch.Tensor | None"]


@dataclass(frozen=True)
class Place:
    """Where a call finds a tensor of its state: as itself, as a `.grad`, or as an argument."""

    geometry: Geometry
    tensor: Reference | None = None
    owner: Reference | None = None
    argument: int | None = None


@dataclass(frozen=True)
class State:
    """A cell that the function reads or writes."""

    name: str
    layout: Geometry
    places: list[Place]
    # None if it is only written.
    placeholder: Node | None
    # The output that is its new value.
    output: int | None
    # The function sets `.data`, so other tensors on its memory keep the old value.
    is_replaced: bool = False


@dataclass(frozen=True)
class Made:
    """A tensor that the function makes and leaves on the devices, such as a gradient."""

    name: str
    geometry: Geometry
    output: int
    # Whose `.grad` it is, or else its index among the trace's `tensors`.
    owner: Reference | None = None
    index: int | None = None


@dataclass(frozen=True)
class Fetched:
    """A tensor that goes to Python. It has no output if it stays on the devices."""

    output: int | None
    is_array: bool = False
    # The backward pass that would go through it has yet to run.
    awaits_backward: bool = False
    requires_grad: bool = False


@dataclass
class Trace:
    graph: Graph
    record: Any = None
    draws: bool = False

    # Placeholders. A state's is with that state.
    feeds: dict[Node, int] = field(default_factory=dict)
    # Those that are as long as the largest, which a strategy may split though their size is fixed.
    batched: set[Node] = field(default_factory=set)
    constants: dict[Node, np.ndarray] = field(default_factory=dict)
    fed_numbers: dict[Node, np.dtype] = field(default_factory=dict)
    state: list[State] = field(default_factory=list)

    # What it holds for. A size is an int, or None if any that meets the conditions will do.
    shapes: list[tuple[int | None, ...] | None] = field(default_factory=list)
    fixed_numbers: dict[int, Any] = field(default_factory=dict)
    has_gradient: list[tuple[Reference, bool]] = field(default_factory=list)
    geometries: list[tuple[Reference, Geometry]] = field(default_factory=list)
    # Functions of the symbolic sizes and then the input numbers, in the order of these two lists.
    sizes: list[tuple[int, int]] = field(default_factory=list)
    inputs: list[Any] = field(default_factory=list)
    sizes_fit: Callable[..., bool] = bool
    inputs_fit: Callable[..., bool] = bool
    # It gives the values of `fed_numbers`, and then each that the host works out for itself.
    computed: Callable[..., tuple[Any, ...]] = tuple

    # Outputs. A number is ("host", an index into `computed`) or ("run", an output). Each is
    # listed once, with its position.
    tensors: list[Fetched] = field(default_factory=list)
    numbers: dict[tuple[str, int], int] = field(default_factory=dict)
    result: Any = None
    effects: list[Any] = field(default_factory=list)
    containers: list[tuple[int, Container]] = field(default_factory=list)
    made: list[Made] = field(default_factory=list)
    assigned_gradients: list[tuple[Reference, torch.Tensor | None]] = field(default_factory=list)
    # For each tensor on the host, the index in `numbers` of its new element.
    elements: list[tuple[Reference, int]] = field(default_factory=list)
    # By the argument's index, the outputs that are its new value and its gradient.
    written_arguments: dict[int, int] = field(default_factory=dict)
    argument_gradients: dict[int, int] = field(default_factory=dict)
    # The ids of the tensors, all in `kept`, whose `.grad` Python has read.
    read_gradients: set[int] = field(default_factory=set)
    now_require_grad: list[int] = field(default_factory=list)
    # Arguments whose layout in memory the trace depends on.
    strided_arguments: list[int] = field(default_factory=list)

    # Whether any of its `tensors` does.
    awaits_backward: bool = False
    # For a backward pass from outside, which runs the function again: each tensor that it writes,
    # and the output that is its earlier value. None if it does more than can be undone so.
    overwritten: list[tuple[Reference, int]] | None = None

    # The messages of its checks that stand for a `raise` of the function's.
    checks: list[str] = field(default_factory=list)
    kept: list[torch.Tensor] = field(default_factory=list)
    created_state: list[tuple[Any, torch.Tensor]] = field(default_factory=list)

    def state_tensors(self, written: bool = False) -> Iterator[torch.Tensor]:
        """Those that it finds as themselves."""
        states = (x for x in self.state if x.output is not None or not written)
        known = [place.tensor for x in states for place in x.places if place.tensor]
        known += [reference for reference, _ in self.elements]
        return (tensor for reference in known if (tensor := reference()) is not None)


def reference(tensor: torch.Tensor) -> Reference:
    return weakref.ref(tensor)
