"""The registers of a segment that is being lowered, and how values from earlier ones enter it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dataflow import dtypes
from dataflow.core.graph import Graph
from dataflow.core.host_values import Items, batch_axis, signature
from dataflow.core.origin import Origin
from dataflow.core.shapes import Shape, Size, TensorType, replaced
from dataflow.core.tensor import Operation
from dataflow.ir.builder import Builder
from dataflow.ir.control import Region, confined
from dataflow.ir.nodes import Node, UserOp
from dataflow.lowering.instructions import Register
from dataflow.lowering.live_values import AbstractValue, Resident
from dataflow.lowering.partial_evaluation import GraphBreakError, PartialEvaluator
from dataflow.lowering.sizes.signatures import Reading, shape_of
from dataflow.lowering.sizes.symbols import Symbols
from dataflow.lowering.sizes.values import SizeValues
from dataflow.primitives.base import Primitive
from dataflow.primitives.boundary import Feed, Read
from dataflow.primitives.lists import ListType, OnLists
from dataflow.primitives.movement import Broadcast, Transpose
from dataflow.primitives.sources import Iota
from dataflow.support.symbolic.size import varies

# Lowering has no use for the type of a list's elements.
LIST = ListType(dtypes.bool, None)


@dataclass(frozen=True)
class _Nothing(OnLists):
    def evaluate(self, *operands: Any) -> None:
        return None


# What a branch that was not taken has kept.
ABSENT = Node(_Nothing(), (), LIST, Origin(""))


class Frame(Builder):
    """An `Emit` whose nodes may also be of the kinds that stay in the driver."""

    def __init__(self, graph: Graph, registers: Mapping[Register, Any], symbols: Symbols) -> None:
        super().__init__()
        self.graph, self.evaluator = graph, PartialEvaluator(registers)
        self.symbols, self._values = symbols, SizeValues(self.evaluator, symbols)
        self.registers: dict[Register, Node] = {}
        self.ops: dict[str, UserOp] = {}
        self.aliases: dict[str, str] = {}
        # The slot and the type of each feed, and those that hold the batch: by node, and by number.
        self.feeds: list[tuple[int, TensorType]] = []
        self.batched: dict[Node, int] = {}
        self.batched_feeds: set[int] = set()
        # The nodes that the next segment can rematerialise from a description.
        self.described: dict[Node, Operation | AbstractValue] = {}
        # The loops and arms that new nodes are in. For what a branch gives: its number, and what
        # each arm gave.
        self.region: Region = ()
        self.merges: dict[Node, tuple[int, Sequence[Node]]] = {}
        self._lifted: dict[int, Node] = {}
        self._reads: dict[str, Node] = {}
        self._hidden: dict[str, Origin] = {}
        self._has_host_values = False

    def __call__(self, primitive: Primitive, *inputs: Node) -> Node:
        node = super().__call__(confined(self.region, primitive), *inputs)
        if node.type.dtype.host_only:
            self._has_host_values = True
        elif self._has_host_values and any(x.type.dtype.host_only for x in node.inputs):
            return self.evaluated(self.nodes.pop())
        return self._folded(node) if self.symbols.read else node

    def __getitem__(self, register: Register) -> Node:
        if register not in self.registers:
            origin = register._origin if isinstance(register, Operation) else Origin(register)
            self.registers[register] = self.lift(self.evaluator.load(register), _passed(origin))
        node = self.registers[register]
        while self.region and node in self.merges:
            number, given = self.merges[node]
            arm = next((x.arm for x in self.region if x.number == number), None)
            if arm is None:
                break
            node = given[arm]
        return node

    def in_driver(self, primitive: Primitive, *inputs: Node) -> Node:
        """A node that is no part of the Computation."""
        return Node(primitive, inputs, LIST, self.origin)

    def evaluated(self, node: Node) -> Node:
        """The value of a node that the driver evaluates before the segment runs."""
        if (value := self.evaluator.constant(node)) is not None:
            return self.constant(value)
        if self.region:
            # It may raise, and only the workers will know whether it runs.
            raise GraphBreakError
        return self.passed(self.evaluator.slot(node), self.origin)

    def exact_size(self, node: Node) -> Size | None:
        """The value of an integer that follows from constants and shapes, which takes no guard."""
        return self._values.exact(node)

    def size(self, node: Node, name: str = "") -> Size:
        """The value of an integer that the driver has. `name` is the same in every lowering."""
        return self._values.size(node, name or f"{node.origin.name}:size")

    def passed(self, slot: int, origin: Origin) -> Node:
        """A value that the driver has made for an op."""
        return self.lift(slot, _passed(origin))

    def lift(self, slot: int, origin: Origin) -> Node:
        """A node for a value that the driver has: a feed, unless it can be rematerialised."""
        if slot not in self._lifted:
            value = self.evaluator.slots[slot]
            shape = self.symbols.choose(origin.name, shape_of(value))
            is_symbolic = any(map(varies, shape))
            self.evaluator.guard(slot, Reading.of(shape) if is_symbolic else signature)
            outer, self.origin = self.origin, origin
            self._lifted[slot] = self._node_for(slot, value, shape)
            self.origin = outer
        return self._lifted[slot]

    def source(self, op: Operation) -> Node:
        """A constant, or a variable as the run found it."""
        primitive = op._primitive
        if isinstance(primitive, Read) and primitive.variable in self._reads:
            return self._reads[primitive.variable]
        node = self._source_node(op._origin, primitive)
        self.described[node] = op
        if isinstance(primitive, Read):
            self._reads[primitive.variable] = node
        return node

    def zeros(self, type: TensorType) -> Node:
        nothing = b"" if type.dtype is dtypes.string else 0
        return Broadcast(type.shape).lower(self, self.constant(np.array(nothing, type.dtype.dtype)))

    def abstract(self, type: TensorType) -> Node:
        node = self.zeros(type)
        self.described[node] = AbstractValue(type)
        return node

    def hidden(self, held: Resident) -> Origin:
        """The origin of a hidden variable's Read and Write."""
        if held.name not in self._hidden:
            self._hidden[held.name] = Origin(held.name, "kept value")
            self.ops[held.name] = UserOp(self._hidden[held.name], held.type, ())
        return self._hidden[held.name]

    def _folded(self, node: Node) -> Node:
        """Arithmetic on symbolic sizes is done at once, as that on constants will be."""
        if (elements := self._values.unguarded(node)) is None:
            return node
        dtype, shape = node.type.dtype, node.type.shape
        if not any(map(varies, elements)):
            return self.constant(np.array(elements, dtype.dtype).reshape(shape))
        if len(elements) == 1 and node.inputs:
            return self(Iota(dtype, shape, (0,) * len(shape), *elements))
        self._values.note(node, elements)
        return node

    def _node_for(self, slot: int, value: Any, shape: Shape) -> Node:
        if value is None:
            return ABSENT
        if isinstance(value, Operation):
            return self.source(value)
        if isinstance(value, Resident):
            if value.name not in self._reads:
                read = Read(value.name, value.type)
                self._reads[value.name] = self._source_node(self.hidden(value), read)
            return self._reads[value.name]
        if isinstance(value, AbstractValue):
            type = value.type.with_shape(shape)
            self.ops.setdefault(self.origin.name, UserOp(self.origin, type, ()))
            return self.abstract(type)
        node = (
            self.in_driver(_Nothing())
            if isinstance(value, Items)
            else self._fed(slot, value, shape)
        )
        self.evaluator.slot_of[node] = slot
        return node

    def _fed(self, slot: int, array: np.ndarray, shape: Shape) -> Node:
        """A strategy splits a feed along its first axis, so that is where the batch travels."""
        axis, number = batch_axis(array), len(self.feeds)
        if axis:
            slot = self.evaluator.step(partial(np.moveaxis, source=axis, destination=0), slot)
            shape = (shape[axis], *replaced(shape, axis))
        type = TensorType(dtypes.as_dtype(array.dtype), shape)
        self.feeds.append((slot, type))
        node = self._source_node(self.origin, Feed(number, type))
        if axis is not None:
            self.batched[node] = number
            self.batched_feeds.add(number)
        if axis:
            return self(Transpose((*range(1, axis + 1), 0, *range(axis + 1, type.rank))), node)
        return node

    def _source_node(self, origin: Origin, primitive: Primitive) -> Node:
        outer, self.origin = self.origin, origin
        node = self(primitive)
        self.origin = outer
        self.ops.setdefault(origin.name, UserOp(origin, node.type, ()))
        return node


def _passed(origin: Origin) -> Origin:
    """The origin of an op's value as the driver feeds it, which asks for no device."""
    name = f"{origin.name}:passed"
    return replace(origin, name=name, kind="passed value", request=None, colocated_with=())
