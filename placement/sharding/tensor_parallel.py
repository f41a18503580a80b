"""Finds how to split a model's large products, from its graph alone.

Each sharding rule says that some axes of a node and its operands are cut alike. Joining those axes
gives the model's *dimensions*: its width, each block's hidden units, each attention's heads, its
vocabulary. To split a dimension is to split every tensor that has it, and it needs messages only
where it is summed over, or where an op has no rule for it.

Dimensions are taken by the fewest bytes sent for each byte of weights, unless two would split one
node. For a transformer that gives Megatron's layout (Shoeybi et al., 2019): columns then rows,
attention by heads, and the embedding and the loss by vocabulary. A weight that is left over is
split by itself, along its longest axis, as is any variable or constant that would crowd a device.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from dataflow.core.origin import Phase
from dataflow.ir.nodes import Computation, Node
from dataflow.primitives.base import Contraction, Sharding
from dataflow.primitives.boundary import Feed, Read, Write
from dataflow.primitives.indexing import Gather, ScatterAdd
from dataflow.primitives.sources import Constant
from dataflow.support.symbolic.size import estimate, varies
from dataflow.support.union_find import DisjointSets
from placement.sharding.layouts import Split
from placement.sharding.lookups import shardings_of

# A weight this many times smaller than the largest is not worth an exchange of activations.
_NEGLIGIBLE = 256
# Kernels work in vectors and tiles, so a long axis is cut at multiples of this.
_ALIGNMENT = 16


@dataclass(eq=False)
class _Dimension:
    weights: int = 0  # the bytes of those that have it
    units: int = 0  # how many equal parts every axis of it divides into
    # The values that would be exchanged, and the nodes that would be split.
    exchanged: set[Node] = field(default_factory=set)
    nodes: set[Node] = field(default_factory=set)
    is_usable: bool = True

    @property
    def cost(self) -> float:
        return sum(estimate(x.type.nbytes) for x in self.exchanged) / self.weights


def tensor_splits(
    computation: Computation,
    memories: Sequence[float],
    confined: Collection[str],
    largest_whole: float = math.inf,
) -> dict[Node, Split]:
    """The splits that some nodes should have, among devices with these memories.

    A variable or constant of over `largest_whole` bytes is split even if no product reads it.
    """
    axes = _Axes(computation, confined)
    weights = _weights(axes)
    forward = _forward_pass(computation)
    # The forward pass alone decides, so that training and evaluation agree.
    axes.join(forward)
    chosen: dict[int, Split] = {}
    taken: set[Node] = set()
    found = _dimensions(axes, forward, weights)
    usable = [root for root, x in found.items() if x.is_usable and x.weights]
    for root in sorted(usable, key=lambda root: found[root].cost):
        dimension = found[root]
        if taken.isdisjoint(dimension.nodes) and (split := _cut(dimension.units, memories)):
            chosen[root] = split
            taken |= dimension.nodes
    ahead = set(forward)
    axes.join([x for x in computation.nodes if x not in ahead], found.keys())
    splits: dict[Node, Split] = {}
    for node in axes.nodes:
        for axis, size in enumerate(node.type.shape):
            cut = chosen.get(axes.root(node, axis))
            if cut and node not in splits and not varies(size):
                splits |= {node: split} if (split := cut.carried_to(axis, size)) else {}
    for node in _crowding(axes, computation, largest_whole):
        if node.origin.name not in confined:
            weights.setdefault(node, [*range(node.type.rank)])
    for weight, choices in weights.items():
        axis = max(reversed(choices), key=weight.type.shape.__getitem__)
        cut = None if weight in splits else _cut(weight.type.shape[axis], memories)
        if cut and (split := cut.carried_to(axis, weight.type.shape[axis])):
            splits = _with_likes(axes, weight, split) | splits
    return splits


def _crowding(axes: _Axes, computation: Computation, largest: float) -> list[Node]:
    """The larger constants, and the larger variables that would be gathered to meet fed data.

    So a run that only updates variables leaves them as they lie.
    """
    nodes = computation.nodes
    large = [x for x in nodes if not x.inputs and not varies(x.type.size) and x.type.size > 1]
    if not (large := [x for x in large if x.type.nbytes > largest]):
        return []
    met = {x for x in nodes if isinstance(x.primitive, Feed) and x.type.rank}
    for node in nodes:
        if not met.isdisjoint(node.inputs):
            met.add(node)
    for node in reversed(nodes):
        if node in met:
            met.update(node.inputs)
    return [x for x in large if isinstance(x.primitive, Constant) or (x in met and x in axes.nodes)]


def _forward_pass(computation: Computation) -> list[Node]:
    """Only what leads to a product or follows one, and so not the decay of an optimiser's state."""
    found, kept = set[Node](), set[Node]()
    for node in computation.nodes:
        is_marked = node.origin.phase is Phase.FORWARD and not isinstance(node.primitive, Write)
        if is_marked and found.issuperset(node.inputs):
            found.add(node)
            if any(x in kept or _is_product(node, x) for x in node.inputs):
                kept.add(node)
    for node in reversed(computation.nodes):
        if node in kept:
            kept.update(node.inputs)
    return [x for x in computation.nodes if x in kept]


class _Axes:
    """The axes of the values that come from variables, in sets that are cut alike."""

    def __init__(self, computation: Computation, confined: Collection[str]) -> None:
        constants = computation.repetition.constants if computation.repetition else {}
        # Any device can make or be fed any piece of the others, so they tie nothing together.
        self.nodes: dict[Node, int] = {}
        count = 0
        for node in computation.nodes:
            is_variable = (
                isinstance(node.primitive, Read | Write)
                and node.primitive.variable not in constants
            )
            is_derived = any(x in self.nodes for x in node.inputs)
            if (
                (is_variable or is_derived)
                and node.type.size > 1
                and node.origin.name not in confined
            ):
                self.nodes[node] = count
                count += node.type.rank
        self.consumers = computation.consumers()
        self._sets = DisjointSets(count)
        self.rules = {
            node: [rule for rule in _rules(node) if self._cut_by(node, rule)]
            for node in computation.nodes
            if any(x in self.nodes for x in node.inputs)
        }

    def root(self, node: Node, axis: int) -> int:
        return self._sets.find(self.nodes[node] + axis)

    def root_of(self, node: Node, rule: Sharding) -> int:
        return self.root(*self._cut_by(node, rule)[0])

    def join(self, nodes: Sequence[Node], apart: Collection[int] = ()) -> None:
        """The sets with roots in `apart` keep them."""
        for node in nodes:
            for rule in self.rules.get(node, ()):
                roots = [self.root(*each) for each in self._cut_by(node, rule)]
                kept = next((root for root in roots if root in apart), roots[0])
                for root in roots:
                    if root not in apart:
                        self._sets.join(kept, root)

    def _cut_by(self, node: Node, rule: Sharding) -> list[tuple[Node, int]]:
        """Nothing, for a rule that would cut an axis of one element."""
        pairs = (*zip(node.inputs, rule.operands, strict=True), (node, rule.result))
        cut = [(x, axis) for x, axis in pairs if isinstance(axis, int)]
        if any(not varies(size := x.type.shape[axis]) and size == 1 for x, axis in cut):
            return []
        return [(x, axis) for x, axis in cut if x in self.nodes]


def _rules(node: Node) -> Iterator[Sharding]:
    if isinstance(node.primitive, Write):
        return (Sharding((axis,), axis) for axis in range(node.type.rank))
    return shardings_of(node)


def _is_product(node: Node, operand: Node) -> bool:
    is_lookup = isinstance(node.primitive, Gather) and operand is node.inputs[0]
    return is_lookup or isinstance(node.primitive, Contraction)


def _weights(axes: _Axes) -> dict[Node, list[int]]:
    """The large variables that products read, each with the axes along which those can be split."""
    # For a variable or a view of one: the variable, and for some axes the variable's own.
    views: dict[Node, tuple[Node, dict[int, int]]] = {}
    found: defaultdict[Node, set[int]] = defaultdict(set)
    for node in axes.consumers:
        if isinstance(node.primitive, Read) and node in axes.nodes and node.type.rank > 1:
            views[node] = node, {axis: axis for axis in range(node.type.rank)}
        for at, operand in enumerate(node.inputs):
            if operand not in views or node.origin.phase is not Phase.FORWARD:
                continue
            variable, own = views[operand]
            cuts = {
                x.result: own[axis] for x in axes.rules[node] if (axis := x.operands[at]) in own
            }
            if _is_product(node, operand):
                found[variable].update(cuts.values())
            elif node.type.size == operand.type.size and node in axes.nodes:
                kept = {axis: x for axis, x in cuts.items() if isinstance(axis, int)}
                views.setdefault(node, (variable, kept))
    largest = max((x.type.nbytes for x in found), default=0)
    return {
        x: sorted(own) for x, own in found.items() if own and x.type.nbytes * _NEGLIGIBLE >= largest
    }


def _dimensions(
    axes: _Axes, forward: Sequence[Node], weights: Collection[Node]
) -> dict[int, _Dimension]:
    found: defaultdict[int, _Dimension] = defaultdict(_Dimension)
    for node in forward:
        own = [axes.root(node, axis) for axis in range(node.type.rank * (node in axes.nodes))]
        for root, size in zip(own, node.type.shape, strict=False):
            dimension = found[root]
            dimension.nodes.add(node)
            dimension.weights += node.type.nbytes if node in weights else 0
            dimension.is_usable &= own.count(root) == 1 and not varies(size)
            dimension.units = math.gcd(dimension.units, 1 if varies(size) else size)
        rules = [(axes.root_of(node, rule), rule) for rule in axes.rules.get(node, ())]
        for root, rule in rules:
            dimension = found[root]
            dimension.nodes.add(node)
            for x, axis in zip(node.inputs, rule.operands, strict=True):
                if axis is not None and x not in axes.nodes and not varies(x.type.shape[axis]):
                    dimension.units = math.gcd(dimension.units, x.type.shape[axis])
                # The gradient of an operand that every piece reads is a sum over the pieces.
                if axis is None and x in axes.nodes and isinstance(node.primitive, Contraction):
                    dimension.exchanged.add(x)
            if not isinstance(rule.result, int):
                dimension.exchanged.add(node)
        served = {root for root, _ in rules}
        for x in (x for x in node.inputs if x in axes.nodes and not node.primitive.effect):
            for root in {axes.root(x, axis) for axis in range(x.type.rank)} - served:
                found[root].exchanged.add(x)
                found[root].is_usable &= not (x in weights and _is_product(node, x))
    return found


def _cut(units: int, memories: Sequence[float]) -> Split | None:
    """None if it would leave half of the devices with nothing."""
    step = _ALIGNMENT if units % _ALIGNMENT == 0 and units >= 8 * _ALIGNMENT * len(memories) else 1
    split = Split.by_weights(0, units // step, memories)
    return split if 2 * len(split.places) > len(memories) else None


def _with_likes(axes: _Axes, weight: Node, split: Split) -> dict[Node, Split]:
    """The split of a weight, and of its views, its gradient and its optimiser's state."""
    found, pending = {weight: split}, [weight]
    for known in pending:
        for node in (known, *axes.consumers[known]):
            if isinstance(node.primitive, Contraction | Gather | ScatterAdd):
                continue
            for rule in axes.rules.get(node, ()):
                pairs = (*zip(node.inputs, rule.operands, strict=True), (node, rule.result))
                for x, axis in pairs if (known, found[known].axis) in pairs else ():
                    is_like = x in axes.nodes and x.type.size == weight.type.size
                    if not is_like or not isinstance(axis, int) or x in found:
                        continue
                    if carried := split.carried_to(axis, x.type.shape[axis]):
                        found[x] = carried
                        pending.append(x)
    return found
