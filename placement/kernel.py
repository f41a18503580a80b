"""A kernel: a few primitives that one launch computes, described without reference to a driver."""

from __future__ import annotations

from dataclasses import dataclass

from dataflow.ir import Node
from dataflow.primitives import elementwise
from dataflow.primitives.base import Primitive
from dataflow.primitives.convolution import Conv, ConvFilterGrad, ConvInputGrad
from dataflow.primitives.matmul import MatMul
from dataflow.shapes import TensorType
from placement.scratch import contraction_scratch_bytes
from placement.topology import Device

CONTRACTIONS = (MatMul, Conv, ConvInputGrad, ConvFilterGrad)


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

    @classmethod
    def copying(cls, type: TensorType) -> Kernel:
        return cls((type,), (Instruction(elementwise.copy, (0,), type),), (1,))

    def type_of(self, value: int) -> TensorType:
        count = len(self.inputs)
        return self.inputs[value] if value < count else self.body[value - count].type


@dataclass(frozen=True, eq=False)
class Group:
    """The nodes that become one kernel. A node that is cheap to redo may be in several groups."""

    device: int
    inputs: tuple[Node, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Node, ...]
    # Inputs that are read only at the position being written, so an output may take their buffer.
    overwritable: frozenset[Node] = frozenset()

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


def scratch_bytes(kernel: Kernel, device: Device) -> int:
    """The most device memory that the kernel uses beside its inputs and outputs."""
    return contraction_scratch_bytes(kernel, device)
