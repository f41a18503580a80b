"""Patterns, which pick out nodes, and rules, which say what to put in their place.

    @rule(op(Reshape, op(Reshape, "x")))
    def merge_reshapes(emit: Rewriter, node: Node, x: Node) -> Node | None:
        return node.primitive.lower(emit, x)

A name captures any node, and a name that is given twice captures only one node. A pattern within
another looks through a node, so it never matches one that must keep a device of its own.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from dataflow.ir.nodes import Node
from dataflow.primitives.base import Primitive
from dataflow.primitives.movement import Broadcast
from dataflow.primitives.sources import Constant

if TYPE_CHECKING:
    from dataflow.ir.rewriter import Rewriter

# A class of primitives, or one primitive such as `elementwise.add`.
Kind: TypeAlias = type[Primitive] | Primitive
Replace: TypeAlias = Callable[..., Node | tuple[Node, ...] | None]


@dataclass(frozen=True)
class Pattern:
    classes: tuple[type[Primitive], ...]
    primitives: tuple[Primitive, ...]
    operands: tuple[Pattern | str, ...]  # none stands for any
    name: str
    where: Callable[[Node], object] | None

    def may_match(self, kind: type[Primitive]) -> bool:
        return issubclass(kind, self.classes) or kind in map(type, self.primitives)

    def matches(self, node: Node, emit: Rewriter, found: dict[str, Node]) -> bool:
        """`found` gains what it captures."""
        if not (isinstance(node.primitive, self.classes) or node.primitive in self.primitives):
            return False
        if self.operands:
            if len(self.operands) != len(node.inputs):
                return False
            for wanted, operand in zip(self.operands, node.inputs, strict=True):
                if isinstance(wanted, str):
                    if found.setdefault(wanted, operand) is not operand:
                        return False
                elif not (wanted.matches(operand, emit, found) and emit.may_absorb(operand)):
                    return False
        if self.name:
            found[self.name] = node
        return self.where is None or bool(self.where(node))


@dataclass(frozen=True, eq=False)
class Rule:
    pattern: Pattern
    # Takes the Rewriter, the node and the captures. It gives None, or a node of equal value: for a
    # node with several results, it may give one for each.
    replace: Replace
    switch: str = ""  # its name in DATAFLOW_DISABLE


def op(
    kind: Kind | tuple[Kind, ...],
    *operands: Pattern | str,
    name: str = "",
    where: Callable[[Node], object] | None = None,
) -> Pattern:
    kinds = kind if isinstance(kind, tuple) else (kind,)
    classes = tuple(x for x in kinds if isinstance(x, type))
    primitives = tuple(x for x in kinds if isinstance(x, Primitive))
    return Pattern(classes, primitives, operands, name, where)


def is_scalar(node: Node, *values: float) -> bool:
    """Whether it is a constant of one element, and among `values` if there are any."""
    if not isinstance(node.primitive, Constant) or node.type.size != 1:
        return False
    return not values or node.primitive.value.item() in values


def is_zeros(node: Node) -> bool:
    return is_scalar(node.inputs[0] if isinstance(node.primitive, Broadcast) else node, 0)


def scalar(*values: float, name: str = "") -> Pattern:
    return op(Constant, name=name, where=lambda node: is_scalar(node, *values))


def rule(pattern: Pattern, *, switch: str = "") -> Callable[[Replace], Rule]:
    return lambda replace: Rule(pattern, replace, switch)
