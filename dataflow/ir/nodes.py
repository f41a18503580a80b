"""The lowered form of one run: a pure graph of primitives with known shapes.

    Feed, Read, Constant, Iota  ->  pure nodes  ->  Fetch, Write, checks

Invariants:
- Nodes are listed after their inputs, and each is an effect or leads to one.
- There are no control edges and no hidden state. A `Read` gives a variable as it was when the run
  began, and a `Write` gives its value for the next run. A device has at most one of each.
- No node but a `Constant` is empty, and none reads an empty one, so no backend meets a zero size.
- Loops and branches are bounded by the nodes of `dataflow/ir/control.py`, and nest nothing.
- A node with several results has a `TupleType`, and only `Result` nodes read it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from operator import attrgetter
from textwrap import indent
from typing import TYPE_CHECKING, Final, NamedTuple

from dataflow.core.origin import Origin
from dataflow.core.shapes import TensorType

if TYPE_CHECKING:
    from dataflow.ir.repetition import Repetition
    from dataflow.primitives.base import Primitive


# Every pass makes its nodes anew, and a frozen dataclass takes four times as long to make.
@dataclass(eq=False, slots=True)
class Node:
    primitive: Final[Primitive]
    inputs: Final[tuple[Node, ...]] = field(repr=False)
    type: Final[TensorType]
    origin: Final[Origin]
    # An index into the topology's devices, once a strategy or the placer has chosen.
    device: Final[int | None] = None
    # The micro-batch whose rows it works on, where a strategy has made several.
    microbatch: Final[int | None] = None

    @property
    def operand_types(self) -> tuple[TensorType, ...]:
        return tuple(map(type_of, self.inputs))

    def reading(self, inputs: tuple[Node, ...]) -> Node:
        """A node like it, with other operands of the same types."""
        return Node(self.primitive, inputs, self.type, self.origin, self.device, self.microbatch)


type_of = attrgetter("type")


class UserOp(NamedTuple):
    """An op of the user's graph that takes part in the run."""

    origin: Origin
    type: TensorType | None  # None for an op that has no value
    inputs: tuple[str, ...]


@dataclass(frozen=True)
class Computation:
    nodes: tuple[Node, ...]
    feed_types: tuple[TensorType, ...] = ()
    fetch_types: tuple[TensorType, ...] = ()
    # Feeds whose first size was None while building: the batch, for a strategy to split.
    batched_feeds: frozenset[int] = frozenset()
    ops: Mapping[str, UserOp] = field(default_factory=dict)
    # For an op that needed no node of its own, the op whose node stands for it. They may chain.
    aliases: Mapping[str, str] = field(default_factory=dict)
    # It is one of several that make up a run, so it must be carried out exactly, and at once.
    is_segment: bool = False
    # Equal layers, of which it has only two. It stands for the computation that has them all.
    repetition: Repetition | None = None

    def with_nodes(self, nodes: Iterable[Node]) -> Computation:
        """The same run made of other nodes, less those that lead to no effect."""
        listed = list(nodes)
        live = {node for node in listed if node.primitive.effect}
        for node in reversed(listed):
            if node in live:
                live.update(node.inputs)
        closing = {node.inputs[0]: node for node in listed if node.primitive.closes_cycle}
        pending = [node for carried, node in closing.items() if carried in live]
        while pending:
            if (node := pending.pop()) not in live:
                live.add(node)
                pending += (*node.inputs, closing.get(node, node))
        return replace(self, nodes=tuple(filter(live.__contains__, listed)))

    def on_devices(self, device_of: Callable[[Node], int]) -> Computation:
        placed: dict[Node, Node] = {}
        for node in self.nodes:
            inputs = tuple(map(placed.__getitem__, node.inputs))
            placed[node] = Node(
                node.primitive, inputs, node.type, node.origin, device_of(node), node.microbatch
            )
        return replace(self, nodes=tuple(placed.values()))

    def consumers(self) -> dict[Node, list[Node]]:
        """The nodes that read each node, each listed once."""
        readers: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for operand in dict.fromkeys(node.inputs):
                readers[operand].append(node)
        return readers

    def __str__(self) -> str:
        number = {node: index for index, node in enumerate(self.nodes)}
        lines = []
        for node in self.nodes:
            operands = ", ".join(f"%{number[operand]}" for operand in node.inputs)
            device = "" if node.device is None else f" on {node.device}"
            call = f"{node.primitive}({operands}){device}"
            lines.append(f"%{number[node]}: {node.type} = {call}  # {node.origin.name}")
            if node.primitive.decomposition:
                lines.append(indent(str(node.primitive.decomposition), "    "))
        return "\n".join(lines)
