"""Builds the bodies of branches and loops, and the ops that own them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from dataflow import dtypes
from dataflow.core.graph import Graph, ProgramOrder
from dataflow.core.origin import Origin, users_line
from dataflow.core.shapes import Size, TensorType
from dataflow.core.tensor import Operation, Tensor
from dataflow.ops.composite import graph_of
from dataflow.ops.creation import constant
from dataflow.primitives.base import Primitive
from dataflow.primitives.flow import Body, Compound, Loop, Output, Parameter, Result
from dataflow.primitives.shaping import Identity
from dataflow.primitives.state import Assign
from dataflow.support import nest


@contextmanager
def op_scope(kind: str, name: str, operands: Any) -> Iterator[Origin]:
    """Build a branching op or a loop in its operands' graph, under a name scope of its own."""
    graph = graph_of(nest.flatten(operands))
    with graph.as_default(), graph.name_scope(name) as prefix:
        yield Origin(prefix[:-1], kind, *users_line())


def open_body(graph: Graph) -> Body:
    graph._has_bodies = True
    return Body(graph._scope.body)


@contextmanager
def inside(graph: Graph, body: Body, **changes: Any) -> Iterator[None]:
    """Build ops in a body. The control dependencies around it are its owner's."""
    program = graph._scope.program and ProgramOrder(body.effects)
    with (
        graph.as_default(),
        graph._within(body=body, control_inputs=(), program=program, **changes),
    ):
        yield


def for_user(graph: Graph, body: Body) -> AbstractContextManager[None]:
    """The scope in which a user's function builds a body, wherever that was called from."""
    return inside(graph, body, forward=None, function=None)


def unplaced(graph: Graph) -> AbstractContextManager[None]:
    """Ops that only pass values along ask for no device, which would cost a copy."""
    return graph._within(request=None, colocated_with=())


def passed_out(tensor: Tensor) -> Tensor:
    """A result of the body being built."""
    with unplaced(tensor.graph):
        return Identity()(tensor)


def own(graph: Graph, primitive: Compound, operands: Sequence[Tensor]) -> Operation:
    """Add the op that runs some finished bodies. What they use from outside follows `operands`."""
    captured: dict[Tensor, None] = {}
    after: dict[Operation, None] = {}
    for body in primitive.bodies:
        for op in body.ops:
            used = Primitive.needs(op._primitive, op)
            captured.update((x, None) for x in used if x.op._body is not body)
            after.update((x, None) for x in op.control_inputs if x._body is not body)
            if isinstance(op._primitive, Assign):
                body.writes.add(op._primitive.variable)
            elif isinstance(op._primitive, Compound):
                body.writes.update(*(inner.writes for inner in op._primitive.bodies))
    with graph.control_dependencies(after):
        owner = graph._add(primitive, [*operands, *captured]).op
    for body in primitive.bodies:
        body.owner = owner
        body.captures = dict(zip(captured, owner.inputs[len(operands) :], strict=True))
        owner._follows_write |= bool(body.writes)
    program = graph._scope.program
    if program and any(body.effects for body in primitive.bodies):
        program.effects.append(owner)
        program.last_write.update((x, owner) for body in primitive.bodies for x in body.writes)
    return owner


def output(owner: Operation, primitive: Output) -> Tensor:
    """One more of an op's results. It is built beside the op, whatever is being built now."""
    graph = owner.graph
    with graph._within(body=owner._body, control_inputs=(), program=None), unplaced(graph):
        return primitive(owner.outputs[0])


class LoopBuilder:
    """Call `carry` for each value, fill in `body.results`, and then `close`."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.body = graph, open_body(graph)
        self._firsts: list[Tensor] = []
        with graph.as_default(), unplaced(graph):
            self.counter = self.carry(constant(0, dtypes.int64))
            with inside(graph, self.body):
                self.body.results.append(self.counter + 1)

    def carry(self, first: Tensor, type: TensorType | None = None) -> Tensor:
        """A value that starts as `first`, as the body sees it."""
        parameter = Parameter(len(self._firsts), type or first._type)
        with inside(self.graph, self.body), unplaced(self.graph):
            self.body.parameters.append(self.graph._add(parameter))
        self._firsts.append(first)
        return self.body.parameters[-1]

    def close(
        self, limit: Size, test: Tensor | None = None, *, is_regular: bool = False
    ) -> list[Tensor]:
        """The last value of each that was carried."""
        if isinstance(limit, int):
            with self.graph.as_default(), unplaced(self.graph):
                limit, is_regular = constant(limit, dtypes.int64), True
        owner = own(self.graph, Loop(self.body, test, is_regular), [limit, *self._firsts])
        numbered = list(enumerate(self.body.parameters))[1:]
        return [output(owner, Result(number, x._type)) for number, x in numbered]
