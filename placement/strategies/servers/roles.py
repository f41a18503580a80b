"""What each node of a run is for, as far as the choice between server and worker goes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from dataflow.core.origin import Phase
from dataflow.ir.nodes import Computation, Node
from dataflow.primitives.boundary import Feed, Read, Write
from dataflow.primitives.elementwise import Philox
from dataflow.primitives.indexing import Gather


class Roles:
    def __init__(self, computation: Computation) -> None:
        nodes = self._nodes = computation.nodes
        self.gradients = set(filter(is_gradient, nodes))
        self._written = ancestors(nodes, (x for x in nodes if isinstance(x.primitive, Write)))
        self._backward = ancestors(nodes, self.gradients)
        self._after_gradients = descendants(nodes, self.gradients.__contains__)
        self.trains = not self._written.isdisjoint(self.gradients)
        # Those that follow from feeds and counters alone, so that any device can redo them.
        self.data = set(nodes) - descendants(nodes, _is_more_than_data) - self._after_gradients

    def updates(self) -> set[Node]:
        """The optimiser's nodes. They run on the servers even where they work row by row."""
        return {
            node
            for node in (self._written - self._backward if self.trains else ())
            if node.origin.phase is Phase.UPDATE
            or node in self._after_gradients
            or node.origin.colocated_with
            or _is_lookup(node)
        }

    def stale(self) -> set[Node]:
        """The nodes of an asynchronous step that its worker computes, from older variables.

        All that leads to a write but to no gradient is left to the servers, and so is whatever
        they can redo from the variables as they are by then.
        """
        fresh = self._written - self._backward
        applied = descendants(self._nodes, lambda node: bool(node.inputs) and node in fresh)
        of_this_step = descendants(
            self._nodes,
            lambda node: (
                isinstance(node.primitive, Feed | Philox)
                or node.primitive.host_only
                or node in self.gradients
            ),
        )
        return {node for node in of_this_step - applied if not _is_source(node)}

    def counters(self) -> set[str]:
        """The variables that count the runs of the random ops behind the gradients."""
        draws = [node.inputs[1] for node in self._backward if isinstance(node.primitive, Philox)]
        reads = (node.primitive for node in ancestors(self._nodes, draws))
        return {read.variable for read in reads if isinstance(read, Read)}

    def chained_update(self) -> Node | None:
        """An update whose result a later gradient of the same run depends on."""
        between = (self._after_gradients & self._backward) - self.gradients
        return next((x for x in self._nodes if x in between and x.origin.colocated_with), None)


def is_gradient(node: Node) -> bool:
    """The indices of a sparse gradient are made with it, but are not one."""
    return node.origin.is_backward and node.type.dtype.is_floating


def ancestors(nodes: Sequence[Node], ends: Iterable[Node]) -> set[Node]:
    """`ends`, and all that they depend on."""
    found = set(ends)
    for node in reversed(nodes):
        if node in found:
            found.update(node.inputs)
    return found


def descendants(nodes: Sequence[Node], is_start: Callable[[Node], bool]) -> set[Node]:
    """The starts, and all that depend on one."""
    found: set[Node] = set()
    for node in nodes:
        if is_start(node) or not found.isdisjoint(node.inputs):
            found.add(node)
    return found


def _is_source(node: Node) -> bool:
    """Whether any device can have it without another's help, or a server holds it."""
    return not node.inputs and not node.primitive.host_only


def _is_more_than_data(node: Node) -> bool:
    if isinstance(node.primitive, Read):
        return node.type.size > 1 or node.type.dtype.is_floating
    return node.primitive.host_only and not node.primitive.effect


def _is_lookup(node: Node) -> bool:
    return isinstance(node.primitive, Gather) and isinstance(node.inputs[0].primitive, Read)
