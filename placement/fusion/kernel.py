"""A kernel: a few primitives that one launch computes, described without reference to a driver."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from dataflow import dtypes
from dataflow.core.shapes import TensorType
from dataflow.ir.fused import Fused
from dataflow.ir.nodes import Node
from dataflow.primitives import elementwise
from dataflow.primitives.base import Primitive
from dataflow.primitives.convolution import Conv, ConvFilterGrad, ConvInputGrad
from dataflow.primitives.matmul import MatMul
from dataflow.primitives.movement import Reshape
from dataflow.support.symbolic.size import symbols_in

CONTRACTIONS = (MatMul, Conv, ConvInputGrad, ConvFilterGrad)
# Those whose time goes into multiply-adds.
PRODUCTS = (*CONTRACTIONS, Fused)


@dataclass(frozen=True)
class Instruction:
    primitive: Primitive
    operands: tuple[int, ...]
    type: TensorType


@dataclass(frozen=True)
class Kernel:
    """Values are numbered: first the inputs, then the result of each instruction.

    Inputs and outputs are whole row-major buffers.
    """

    inputs: tuple[TensorType, ...]
    body: tuple[Instruction, ...]
    outputs: tuple[int, ...]
    # If several, the body and the outputs are that many equal runs, which differ only in their
    # inputs and their size. See `placement/schedule/batches.py`.
    members: int = 1

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        # Another process hashes differently.
        return Kernel, (self.inputs, self.body, self.outputs, self.members)

    @cached_property
    def _hash(self) -> int:
        return hash((self.inputs, self.body, self.outputs))

    @cached_property
    def is_symbolic(self) -> bool:
        return bool(symbols_in(self))

    @classmethod
    def copying(cls, type: TensorType) -> Kernel:
        if type.dtype is dtypes.float64:
            type = TensorType(dtypes.int64, type.shape)  # The device may have no float64.
        return cls((type,), (Instruction(elementwise.copy, (0,), type),), (1,))

    def type_of(self, value: int) -> TensorType:
        count = len(self.inputs)
        return self.inputs[value] if value < count else self.body[value - count].type

    def find(self, *kinds: type[Primitive]) -> tuple[int, Instruction] | None:
        """The first value that a primitive of one of these classes computes."""
        steps = enumerate(self.body, len(self.inputs))
        return next((pair for pair in steps if isinstance(pair[1].primitive, kinds)), None)

    def find_all(self, *kinds: type[Primitive]) -> list[tuple[int, Instruction]]:
        steps = enumerate(self.body, len(self.inputs))
        return [pair for pair in steps if isinstance(pair[1].primitive, kinds)]

    @property
    def fused_results(self) -> tuple[int, ...]:
        """If it is that of a fused op, the number of the result that each output holds."""
        steps = (self.body[value - len(self.inputs)] for value in self.outputs)
        return tuple(x.primitive.result for x in steps if isinstance(x.primitive, Fused))

    def behind_reshapes(self, value: int) -> int:
        """The value that holds the same elements in the same order, and is not a reshape."""
        first = len(self.inputs)
        while value >= first and isinstance(self.body[value - first].primitive, Reshape):
            (value,) = self.body[value - first].operands
        return value


@dataclass(frozen=True, eq=False)
class Group:
    """The nodes that become one kernel. A rematerialised node may be in several groups."""

    device: int
    inputs: tuple[Node, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Node, ...]
    # Inputs that are read only at the position being written, so that an output of the same
    # element type may take their buffer.
    overwritable: frozenset[Node] = frozenset()

    @property
    def makers(self) -> tuple[str, ...]:
        """For each node, the name of the user's op that it is a part of."""
        return tuple([node.origin.name for node in self.nodes])

    @property
    def ops(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.makers))

    def kernel(self) -> Kernel:
        number = {node: index for index, node in enumerate(self.inputs + self.nodes)}
        body = (
            Instruction(node.primitive, tuple(number[x] for x in node.inputs), node.type)
            for node in self.nodes
        )
        return Kernel(
            tuple(node.type for node in self.inputs),
            tuple(body),
            tuple(number[node] for node in self.outputs),
        )
