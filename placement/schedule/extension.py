"""Repeats the kernels of two equal layers for all the others.

Only stored values matter from here on, so each kernel becomes one node, and those are extended.
Equal layers share their Kernel objects.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import cast

from dataflow.ir.nodes import Computation, Node
from dataflow.ir.repetition import FIRST, LAST, Extension, InLayer, IrregularError, Repetition
from dataflow.primitives.base import Primitive
from dataflow.support.traversal import inherited_ranks, reachable, topological_order
from placement.fusion.kernel import Group, Kernel
from placement.schedule.relays import Relay
from placement.targets.float64 import HostKernel


@dataclass(frozen=True)
class _Launched(Primitive):
    """A kernel's first output. The others are its operands' numbers."""

    kernel: Kernel
    overwritable: tuple[int, ...]
    # The operand whose buffer the output takes, if it is the sum in a relay.
    relayed: int | None


@dataclass(frozen=True)
class _Output(Primitive):
    """Another output of the kernel that makes its operand."""

    number: int
    relayed: int | None


@dataclass(frozen=True, eq=False)
class _Repeated(Group):
    """Its `nodes` are those of the group that it repeats."""

    shared: Kernel | None = None
    names: tuple[str, ...] = ()

    def kernel(self) -> Kernel:
        assert self.shared
        return self.shared

    @property
    def makers(self) -> tuple[str, ...]:
        return self.names


def with_all_layers(
    placed: Computation, groups: Sequence[Group], relays: Sequence[Relay]
) -> tuple[Computation, list[Group], list[Relay]]:
    """What partitioning needs, for all the layers. Raises IrregularError."""
    repetition = placed.repetition
    assert repetition
    if any(isinstance(node.primitive, HostKernel) for node in placed.nodes):
        raise IrregularError
    nodes, group_of = _contracted(placed, _shared_first(groups, repetition), relays)
    extension = Extension(nodes, repetition)
    new, order = extension.built()
    outputs: dict[Node, list[Node]] = defaultdict(list)
    for node in order:
        if isinstance(node.primitive, _Output):
            outputs[node.inputs[0]].append(node)
    made: dict[Node, Group] = {}
    sums: list[Relay] = []
    for like, names in _launches(extension, group_of, repetition):
        group, launched = group_of[like], like.primitive
        assert isinstance(launched, _Launched)
        for at, ops in zip(extension.numbers(like), names, strict=True):
            node = new[at]
            others = sorted(outputs[node], key=_number) if len(group.outputs) > 1 else ()
            results, inputs = (node, *others), node.inputs
            overwritable = frozenset(map(inputs.__getitem__, launched.overwritable))
            made[node] = _Repeated(
                group.device, inputs, group.nodes, results, overwritable, launched.kernel, ops
            )
            for result in results if relays else ():
                if (operand := cast(_Launched | _Output, result.primitive).relayed) is not None:
                    sums.append(Relay(inputs[operand], result, result))
    whole = replace(placed, nodes=tuple(order), repetition=None)
    return whole, [made[node] for node in order if node in made], sums


def _shared_first(groups: Sequence[Group], repetition: Repetition) -> list[Group]:
    """What every layer's kernel computes again comes first in each, wherever it was first built."""
    in_layer: dict[int | None, set[Node]] = defaultdict(set)
    for group in groups:
        in_layer[repetition.end_of(group.outputs[0])].update(group.nodes)
    shared = {x for x in in_layer[FIRST] & in_layer[LAST] if repetition.end_of(x) is None}

    def reordered(group: Group) -> Group:
        nodes = tuple(sorted(group.nodes, key=lambda node: node not in shared))
        if nodes == group.nodes or repetition.end_of(group.outputs[0]) is None:
            return group
        inputs = dict.fromkeys(x for node in nodes for x in node.inputs if x not in nodes)
        return replace(group, inputs=tuple(inputs), nodes=nodes)

    return list(map(reordered, groups))


def _number(node: Node) -> int:
    assert isinstance(node.primitive, _Output)
    return node.primitive.number


def _launches(
    extension: Extension, group_of: dict[Node, Group], repetition: Repetition
) -> Iterator[tuple[Node, list[tuple[str, ...]]]]:
    """Each kernel outside the layers or in the first, with the makers of each of its launches."""
    for node in filter(group_of.__contains__, extension.outside):
        yield node, [group_of[node].makers]
    for first, last in extension.pairs:
        if first in group_of:
            origins = ([x.origin for x in group_of[node].nodes] for node in (first, last))
            names = (repetition.in_each_layer(*pair) for pair in zip(*origins, strict=True))
            yield first, list(zip(*names, strict=True))


def _contracted(
    placed: Computation, groups: Sequence[Group], relays: Sequence[Relay]
) -> tuple[list[Node], dict[Node, Group]]:
    """A node for each stored value, in the order of the work, and the group behind each kernel."""
    maker = {node: group for group in groups for node in group.outputs}
    position = {node: at for at, node in enumerate(placed.nodes)}
    first_terms = {relay.total: relay.first for relay in relays}

    def operands(node: Node) -> Sequence[Node]:
        if (group := maker.get(node)) is None:
            return node.inputs
        return group.inputs if node is group.outputs[0] else group.outputs[:1]

    def rank(at: int) -> int:
        group = maker.get(stored[at])
        return max(map(position.__getitem__, group.outputs)) if group else position[stored[at]]

    roots = [*maker, *(node for node in placed.nodes if node.primitive.effect)]
    stored = sorted(reachable(roots, operands), key=position.__getitem__)
    number = {node: at for at, node in enumerate(stored)}
    new: dict[Node, Node] = {}
    group_of: dict[Node, Group] = {}
    needs = [{number[x] for x in operands(node)} for node in stored]
    ranks = inherited_ranks(needs, [*map(rank, range(len(stored)))])
    for at in topological_order(needs, ranks.__getitem__):
        node, primitive = stored[at], stored[at].primitive
        if (group := maker.get(node)) and not isinstance(primitive, InLayer):
            first = first_terms.get(node)
            relayed = group.inputs.index(first) if first in group.overwritable else None
            if node is group.outputs[0]:
                free = (n for n, x in enumerate(group.inputs) if x in group.overwritable)
                primitive = _Launched(group.kernel(), tuple(free), relayed)
            else:
                primitive = _Output(group.outputs.index(node), relayed)
        inputs = tuple(map(new.__getitem__, operands(node)))
        new[node] = Node(primitive, inputs, node.type, node.origin, node.device, node.microbatch)
        if group and isinstance(primitive, _Launched):
            group_of[new[node]] = group
    return list(new.values()), group_of
