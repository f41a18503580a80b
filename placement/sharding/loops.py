"""The layouts of the values that loops carry.

A carried value has one layout in every iteration, but propagation meets it before the value that it
becomes. So propagation is repeated until nothing is learnt: first which values are split, and then
which are sums that each piece can keep for itself, to be combined once after the loop.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from dataflow.ir.control import Carried, Last
from dataflow.ir.nodes import Node
from dataflow.ir.patterns import is_zeros
from dataflow.primitives import elementwise
from dataflow.primitives.indexing import Gather
from dataflow.support import switches
from placement.sharding.layouts import WHOLE, Partial, Split, Whole

if TYPE_CHECKING:
    from placement.sharding.propagation import NodeSharding

# The layouts of a node's operands and of its result, and the split that it runs in.
Choice = tuple[tuple[Split | Whole | Partial, ...], Split | Whole | Partial, Split | None]


class CarriedLayouts:
    def __init__(self, consumers: Mapping[Node, Sequence[Node]], of: Mapping[Node, NodeSharding]):
        self._consumers, self._of = consumers, of
        self._lasts = [node for node in consumers if isinstance(node.primitive, Last)]
        self._splits: dict[Node, Split] = {}
        self._sums: dict[Node, Choice] = {}
        self._has_learnt = False

    def choice(self, node: Node) -> Choice | None:
        """For a node whose operands have their layouts. None leaves it to the usual rules."""
        if node in self._sums:
            return self._sums[node]
        if not isinstance(node.primitive, Carried | Last):
            return None
        carried = node.inputs[0] if isinstance(node.primitive, Last) else node
        found = self._of[node.inputs[-1]].result if node.inputs else WHOLE
        if isinstance(found, Split) and carried not in self._splits and self._suits(carried, found):
            self._splits[carried] = found
            self._has_learnt |= carried is not node
        split = self._splits.get(carried)
        return (split or WHOLE,) * len(node.inputs), split or WHOLE, split

    def need_another_pass(self) -> bool:
        has_learnt, self._has_learnt = self._has_learnt, False
        return has_learnt or any([self._add_sum(last) for last in self._lasts])  # noqa: C419

    def _suits(self, carried: Node, split: Split) -> bool:
        """A stack that is split by position would be gathered for each element that is taken."""
        lookups = (x.primitive for x in self._consumers[carried] if x.inputs[0] is carried)
        return not any(isinstance(x, Gather) and x.axis == split.axis for x in lookups)

    def _add_sum(self, last: Node) -> bool:
        carried, total = last.inputs
        terms = [x for x in total.inputs if x is not carried]
        if (
            self._of[last].result != WHOLE
            or self._of[total].result != WHOLE
            or total.primitive is not elementwise.add
            or len(terms) != 1
            or set(self._consumers[carried]) != {total, last}
            or self._consumers[total] != [last]
            or self._consumers[terms[0]] != [total]
            or terms[0].type != total.type
            or not all(map(is_zeros, carried.inputs))
            or not switches.enabled("loop_sums")
        ):
            return False
        term, partial = terms[0], self._of[terms[0]].result
        if not isinstance(partial, Partial) or partial.combine is not elementwise.add:
            return False
        while self._of[term].cut is None:
            term = term.inputs[0]
        self._sums[carried] = (WHOLE,), partial, self._of[term].cut
        self._sums[total] = self._sums[last] = (partial, partial), partial, None
        return True
