"""The one walk behind every pass from a Computation to a Computation.

It visits the nodes in order, each with its operands already rewritten, and takes the first rule
that gives a replacement. It alone looks after provenance:

- What a rule emits has the origin, device and micro-batch of the node that it replaces.
- An op that asked for a device of its own is never absorbed into another, so it can still go there.
- An op that is left with no node is recorded as an alias of the op that took over its work.

A node that nothing changes is the same object afterwards, and so is a whole Computation.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self, TypeVar

from dataflow.ir.builder import Builder
from dataflow.ir.nodes import Computation, Node
from dataflow.ir.patterns import Rule
from dataflow.primitives.base import Primitive
from dataflow.primitives.flow import Result, Tuple
from dataflow.support import switches

T = TypeVar("T")


def rewrite(computation: Computation, *rules: Rule, exhaustive: bool = False) -> Computation:
    """If `exhaustive`, what rules emit is rewritten in its turn, and equal nodes become one."""
    enabled = [each for each in rules if not each.switch or switches.enabled(each.switch)]
    return Rewriter(computation, enabled, exhaustive).run() if enabled else computation


class Rewriter(Builder):
    """What a rule emits nodes with, and asks about the Computation that is being rewritten."""

    # The node of that Computation whose turn it is.
    original: Node

    def __init__(self, computation: Computation, rules: Sequence[Rule], exhaustive: bool) -> None:
        super().__init__()
        # What each of the original nodes so far has become.
        self.new: dict[Node, Node] = {}
        self._computation, self._rules = computation, rules
        self._merged: dict[tuple[object, ...], Node] | None = {} if exhaustive else None
        self._rules_for: dict[type[Primitive], list[Rule]] = {}
        self._analyses: dict[Callable[[Computation], Any], Any] = {}
        self._originals: defaultdict[Node, list[Node]] = defaultdict(list)
        self._indexed = 0

    def like(self, node: Node) -> Self:
        """Itself, emitting with that node's provenance for the rest of this rule."""
        self.origin, self.device, self.microbatch = node.origin, node.device, node.microbatch
        return self

    def may_absorb(self, node: Node) -> bool:
        """Whether the work of a node may be done as part of the one that is being replaced."""
        is_free = not node.origin.is_constrained
        return node.device == self.device and (is_free or self._asks_the_same(node))

    def analysis(self, analyse: Callable[[Computation], T]) -> T:
        """What a function finds in the original Computation. It is called once, if at all."""
        if analyse not in self._analyses:
            self._analyses[analyse] = analyse(self._computation)
        return self._analyses[analyse]

    def readers(self, original: Node) -> list[Node]:
        return self.analysis(Computation.consumers)[original]

    def originals(self, node: Node) -> list[Node]:
        """The original nodes so far that have become this one."""
        for original in self._computation.nodes[self._indexed : len(self.new)]:
            self._originals[self.new[original]].append(original)
        self._indexed = len(self.new)
        return self._originals[node]

    def run(self) -> Computation:
        new, old = self.new, self._computation
        for node in old.nodes:
            self.original, inputs = node, tuple(map(new.__getitem__, node.inputs))
            new[node] = self._rewritten(node if inputs == node.inputs else node.reading(inputs))
        if len(self.nodes) == len(old.nodes) and tuple(self.nodes) == old.nodes:
            return old
        result = old.with_nodes(self.nodes)
        return replace(result, aliases={**old.aliases, **self._aliases(result)})

    def add(self, node: Node) -> Node:
        return super().add(node) if self._merged is None else self._rewritten(node)

    def _rewritten(self, node: Node) -> Node:
        if self._merged is None:
            return self._replacement(node) or super().add(node)
        origin = node.origin
        asked = origin.constraints, origin.precision if node.primitive.multiplicands else None
        key = node.primitive, node.inputs, asked, node.device, node.microbatch
        if (result := self._merged.get(key)) is None:
            result = self._merged[key] = self._replacement(node) or super().add(node)
        return result

    def _replacement(self, node: Node) -> Node | None:
        kind = type(node.primitive)
        if isinstance(node.primitive, Result) and isinstance(node.inputs[0].primitive, Tuple):
            return node.inputs[0].inputs[node.primitive.number]
        if (rules := self._rules_for.get(kind)) is None:
            rules = self._rules_for[kind] = [x for x in self._rules if x.pattern.may_match(kind)]
        if rules:
            self.like(node)
        for rule in rules:
            found: dict[str, Node] = {}
            if rule.pattern.matches(node, self, found):
                result = rule.replace(self, node, **found)
                self.like(node)
                if isinstance(result, tuple):
                    result = self(Tuple(), *result)
                if result and (not node.origin.is_constrained or self._asks_the_same(result)):
                    assert result.type == node.type, f"{rule.replace.__name__} changed a type"
                    return result
        return None

    def _asks_the_same(self, node: Node) -> bool:
        return node.origin.constraints == self.origin.constraints

    def _aliases(self, result: Computation) -> dict[str, str]:
        """For each op that lost its nodes, the op that it merged with or was folded into."""
        live = set(result.nodes)
        names = {node.origin.name for node in result.nodes}
        if all(node.origin.name in names for node in self.new):
            return {}
        heir: dict[Node, str] = {}
        for old, new in reversed(self.new.items()):
            # A view that asked for a device is where its operand is, and its reader may not be.
            while new not in live and new.origin.is_constrained and len(new.inputs) == 1:
                new = new.inputs[0]
            if new in live:
                heir[old] = new.origin.name
            for operand in old.inputs if old in heir else ():
                heir.setdefault(operand, heir[old])
        return {old.origin.name: name for old, name in heir.items() if old.origin.name not in names}
