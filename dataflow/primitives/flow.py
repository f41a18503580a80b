"""Ops with several results: branches, loops and host calls in the user's graph, tuples in the IR.

    operands --> the op, whose one value stands for all its results --> a Result for each

The ops of a body belong to the same graph, and use tensors from outside it directly. Those tensors
are also listed among the owner's operands, so that gradients and writes find their way. No body
survives lowering, which leaves the nodes of `dataflow/ir/control.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from dataflow import dtypes
from dataflow.core.shapes import TensorType
from dataflow.core.tensor import Operation, Tensor
from dataflow.primitives.base import DeclaredType, Primitive
from dataflow.support import limits


@dataclass(frozen=True, eq=False)
class TupleType(TensorType):
    """The type of a node with several results. Only a `Result` reads one."""

    elements: tuple[TensorType, ...]

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.elements))})"


def tuple_of(elements: Iterable[TensorType]) -> TupleType:
    return TupleType(dtypes.bool, (), tuple(elements))


@dataclass(frozen=True)
class Tuple(Primitive):
    """Its operands, as its results."""

    def infer(self, *operands: TensorType) -> TensorType:
        return tuple_of(operands)

    def evaluate(self, *operands: Any) -> Any:
        return operands


@dataclass(eq=False)
class Body:
    """The ops of one branch, or of one iteration."""

    parent: Body | None
    ops: list[Operation] = field(default_factory=list, repr=False)
    # For a loop, `results[i]` is the next value of `parameters[i]`. The first counts iterations.
    parameters: list[Tensor] = field(default_factory=list)
    results: list[Tensor] = field(default_factory=list)
    # Ops that run whenever the body does, though no result needs them.
    effects: list[Operation] = field(default_factory=list)
    # The variables that it may assign, in bodies within it too.
    writes: set[str] = field(default_factory=set)
    owner: Any = field(default=None, repr=False)  # the Operation, once it is built
    # For each tensor from outside, the owner's operand that stands for it. They differ only for a
    # variable that the owner sees after a write.
    captures: dict[Tensor, Tensor] = field(default_factory=dict, repr=False)
    depth: int = field(init=False)

    def __post_init__(self) -> None:
        self.depth = 1 if self.parent is None else self.parent.depth + 1
        limits.CONTROL_FLOW.check(self.depth, "Another branch or loop")

    def encloses(self, other: Body | None) -> bool:
        while other is not None and other is not self:
            other = other.parent
        return other is self


class Compound(Primitive):
    """An op whose results are reached through `Output`s."""

    def infer(self, *operands: TensorType) -> TensorType:
        # A float, so that gradients pass through.
        return TensorType(dtypes.float32, ())

    @property
    def bodies(self) -> tuple[Body, ...]:
        return ()

    def behind(self, op: Operation, number: int) -> list[Tensor]:
        """What one of its results needs, besides the op itself."""
        return []

    def backward(
        self, op: Operation, wanted: list[int], grads: dict[Tensor, Any]
    ) -> dict[int, Any]:
        """The gradients of those wanted operands that have one, given those of its Outputs."""
        return {}


@dataclass(frozen=True)
class Switch(Compound):
    """(selector, *captures) runs the branch of that number, or the last if there is none such."""

    branches: tuple[Body, ...]

    @property
    def bodies(self) -> tuple[Body, ...]:
        return self.branches

    def needs(self, op: Operation) -> list[Tensor]:
        return [op.inputs[0], *(x for body in self.branches for x in _effects(body))]

    def behind(self, op: Operation, number: int) -> list[Tensor]:
        return [body.results[number] for body in self.branches]


@dataclass(frozen=True)
class Loop(Compound):
    """(limit, *first values, *captures) runs its body while `test` holds, `limit` times at most."""

    body: Body
    test: Tensor | None
    # Every run makes the same number of iterations.
    is_regular: bool = False

    @property
    def bodies(self) -> tuple[Body, ...]:
        return (self.body,)

    def needs(self, op: Operation) -> list[Tensor]:
        test = [] if self.test is None else [self.test]
        return [op.inputs[0], self.body.parameters[0], *test, *_effects(self.body)]

    def behind(self, op: Operation, number: int) -> list[Tensor]:
        return [self.body.parameters[number]]

    def leading_to_test(self, ops: Sequence[Operation]) -> set[Operation]:
        """The ops that its test depends on, given those of its body."""
        found = set() if self.test is None else {self.test.op}
        for op in reversed(ops):
            if op in found:
                found.update((x.op for x in Primitive.needs(op._primitive, op)), op.control_inputs)
        return found


@dataclass(frozen=True, eq=False)
class Call(Compound):
    """Calls `function(*arrays)` between two segments. It gives an array for each result."""

    function: Callable[..., Any]
    results: tuple[TensorType, ...]
    # The user's own function, which `function` wraps.
    wrapped: Callable[..., Any] | None = None

    effect = True


@dataclass(frozen=True)
class Parameter(DeclaredType):
    """A value that a loop carries, as an iteration begins."""

    number: int
    type: TensorType

    def needs(self, op: Operation) -> list[Tensor]:
        body = op._body
        if body.owner is None:
            return []
        return [body.owner.inputs[1 + self.number], body.results[self.number]]


class Output(DeclaredType):
    """(handle) -> something that a Compound gives."""


@dataclass(frozen=True)
class Result(Output):
    """One result of an op or a node that has several: XLA's get-tuple-element."""

    number: int
    type: TensorType

    def evaluate(self, *operands: Any) -> Any:
        return operands[0][self.number]

    def needs(self, op: Operation) -> list[Tensor]:
        owner = op.inputs[0].op
        assert isinstance(owner._primitive, Compound)
        return [op.inputs[0], *owner._primitive.behind(owner, self.number)]


@dataclass(frozen=True)
class Saved(Output):
    """A tensor of a body, kept for a gradient.

    Of a loop it is a list, with an element for each iteration. Of a branch that was not taken it
    is absent, and so is all that is computed from it.
    """

    tensor: Tensor
    type: TensorType
    shape_only: bool = False

    def needs(self, op: Operation) -> list[Tensor]:
        return [op.inputs[0], self.tensor]


def _effects(body: Body) -> list[Tensor]:
    return [tensor for op in body.effects for tensor in op.outputs]
