"""Trades time for memory: the backward pass computes activations again instead of keeping them.

    forward    a -> b -> [c] -> d -> e -> [f] -> g        [kept]
    backward   g, then d' and e' from c, then a' and b' from the feeds

An activation is a stored value of the forward pass that a gradient op reads. Each is computed at
most twice, by the same primitives from the same operands, so random masks repeat too. The segments
are those of Chen et al., "Training Deep Nets with Sublinear Memory Cost" (2016). Where two equal
layers stand for all, each layer is a segment, and ever more of it is computed again.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate
from typing import NamedTuple

from dataflow.core.origin import Origin
from dataflow.ir.nodes import Computation, Node
from dataflow.ir.patterns import op, rule
from dataflow.ir.repetition import copies_of, paired
from dataflow.ir.rewriter import Rewriter, rewrite
from dataflow.primitives.base import Primitive
from dataflow.primitives.movement import Reshape
from dataflow.support import switches
from placement.fusion.kernel import PRODUCTS, Group
from placement.fusion.producers import is_given, runs_on_host, storage_of
from placement.sharding.communication import Collective, gathered_values
from placement.sharding.folding.fold import nodes_of_all_layers
from placement.targets.specialise import fuse_for_targets
from placement.topology import Topology

# Each try cuts the forward pass into about this many segments. The last one is never redone.
_SEGMENT_COUNTS = (2, 3, 4, 6, 9, 14, 24, 48, 128)
# Or each try computes again about this share of each equal layer's activations.
_LAYER_SHARES = (1 / 2, 3 / 4, 1)
# Each try at a larger run takes over a second, so those that cannot save enough are left out.
_MOST_NODES_TO_TRY_ALL = 10_000
# Statistics and scalars are kept: they are this many times smaller than the largest activation.
_NEGLIGIBLE = 64
# A cheap op does no more arithmetic than this for each element of its result. A tanh is 40.
_CHEAP_FLOPS = 64


class Recomputed(NamedTuple):
    computation: Computation
    ops: frozenset[str]  # those whose values are computed twice


def recomputations(
    computation: Computation, topology: Topology, excess: Mapping[int, int]
) -> Iterator[Recomputed]:
    """Ways to keep fewer activations on devices that are so many bytes over, by the least work."""
    if not switches.enabled("recompute"):
        return
    groups = fuse_for_targets(computation, topology)
    storage = storage_of(computation.nodes)
    passes = [_ForwardPass(computation, groups, storage, device) for device in excess]
    tried: set[frozenset[Node]] = {frozenset()}
    ways: Iterable[frozenset[Node]]
    ways = (_by_layers if computation.repetition else _by_segments)(computation, passes)
    if nodes_of_all_layers(computation) > _MOST_NODES_TO_TRY_ALL:
        ways = _hopeful(list(ways), passes, excess.values())
    for redone in ways:
        if redone not in tried:
            tried.add(redone)
            yield _rewritten(computation, redone)


def _hopeful(
    ways: Sequence[frozenset[Node]], passes: Sequence[_ForwardPass], excess: Collection[int]
) -> Iterator[frozenset[Node]]:
    """The last, and those before it that drop enough activations on every device."""
    needed = [each.peak(()) - over for each, over in zip(passes, excess, strict=True)]
    for redone in ways[:-1]:
        if all(each.peak(redone) <= most for each, most in zip(passes, needed, strict=True)):
            yield redone
    yield ways[-1]


def _by_segments(_: Computation, passes: Sequence[_ForwardPass]) -> Iterator[frozenset[Node]]:
    for count in (None, *_SEGMENT_COUNTS):
        yield frozenset(node for each in passes for node in each.redone(count))


def _by_layers(short: Computation, passes: Sequence[_ForwardPass]) -> Iterator[frozenset[Node]]:
    """The first layer decides for both. What a layer passes on is kept."""
    repetition = short.repetition
    assert repetition
    end_of, consumers = repetition.end_of, short.consumers()
    pairs = paired(short.nodes, repetition)
    layer = {first for first, _ in pairs}
    inner = [
        pair
        for pair in pairs
        if all(end_of(x) == end_of(node) for node in pair for x in consumers[node])
    ]
    for share in (None, *_LAYER_SHARES):
        redone = {node for each in passes for node in each.redone_of(layer, share)}
        yield frozenset(node for pair in inner if pair[0] in redone for node in pair)


def _is_backward(node: Node) -> bool:
    return node.origin.is_backward


def _is_cheap(node: Node) -> bool:
    flops = node.primitive.flops(node.type, *node.operand_types)
    return flops <= _CHEAP_FLOPS * node.type.size and not isinstance(node.primitive, PRODUCTS)


class _ForwardPass:
    """One device's work that gradient ops build on."""

    def __init__(
        self,
        computation: Computation,
        groups: Sequence[Group],
        storage: dict[Node, Node],
        device: int,
    ) -> None:
        needed: set[Node] = set()
        for node in reversed(computation.nodes):
            if node in needed or _is_backward(node):
                needed.update(node.inputs)
        # Weights are gathered again in any case, and a sum would keep every device's term.
        needed -= gathered_values(computation.nodes)
        self._nodes = [
            node
            for node in computation.nodes
            if node in needed and node.device == device and not _is_backward(node)
            if not (is_given(node) or runs_on_host(node) or isinstance(node.primitive, Collective))
        ]
        forward, self._storage = set(self._nodes), storage
        self._groups = [group for group in groups if not forward.isdisjoint(group.outputs)]
        self._stored = {node for group in self._groups for node in group.outputs}
        later = (group for group in groups if any(map(_is_backward, group.nodes)))
        self._activations = {storage[x] for group in later for x in group.inputs} & self._stored
        largest = max((node.type.nbytes for node in self._activations), default=0)
        # Where each activation is made and last read, among all the kernels, and its bytes.
        made = {node: at for at, group in enumerate(groups) for node in group.outputs}
        read = {storage[x]: at for at, group in enumerate(groups) for x in group.inputs}
        self._lives = {
            node: (made[node], read[node], node.type.nbytes * copies_of(node, computation))
            for node in self._activations
        }
        self._small = {node for node in self._stored if node.type.nbytes * _NEGLIGIBLE <= largest}

    def peak(self, redone: Collection[Node]) -> float:
        """The most bytes of the other activations that are kept at once."""
        changes = sorted(
            change
            for node, (first, last, nbytes) in self._lives.items()
            if node not in redone
            for change in ((first, nbytes), (last + 1, -nbytes))
        )
        return max(accumulate(nbytes for _, nbytes in changes), default=0)

    def redone(self, segments: int | None) -> set[Node]:
        """The nodes to compute again, if a gradient wants them. With None, only cheap ones."""
        return self._cheaply_redone() if segments is None else self._between(self._cuts(segments))

    def redone_of(self, layer: Collection[Node], share: float | None) -> set[Node]:
        """The same, up to where that share of a layer's activations has been made."""
        if share is None:
            return self._cheaply_redone()
        own = [at for at, group in enumerate(self._groups) if group.outputs[0] in layer]
        if not own or share == 1:
            return self._between([at + 1 for at in own[-1:]])
        held, crossing = self._held(), self._crossing_bytes()
        before = dict(zip(own, accumulate(held[at] for at in own), strict=True))
        wanted = share * before[own[-1]]
        return self._between(
            [1 + min(own, key=lambda x: crossing[x + 1] + abs(before[x] - wanted))]
        )

    def _between(self, cuts: Sequence[int]) -> set[Node]:
        cheap, last = self._cheaply_redone(), cuts[-1] if cuts else 0
        kept = self._small | {x for cut in cuts for x in self._crossing(cut)}
        early = {node for group in self._groups[:last] for node in group.nodes}
        return cheap - kept | {
            node
            for node in self._nodes
            if (node in early or isinstance(node.primitive, Reshape)) and node not in kept
        }

    def _cheaply_redone(self) -> set[Node]:
        """Those that follow, by cheap ops alone, from values that are kept anyway."""
        own, redone = set(self._nodes), set[Node]()
        for node in self._nodes:
            at_hand = (
                x not in own or x in redone or x in self._activations or x in self._small
                for x in node.inputs
            )
            if node not in self._small and _is_cheap(node) and all(at_hand):
                redone.add(node)
        return redone

    def _held(self) -> list[int]:
        """The bytes of each kernel's activations."""
        return [
            sum(x.type.nbytes for x in group.outputs if x in self._activations)
            for group in self._groups
        ]

    def _cuts(self, segments: int) -> list[int]:
        """Where segments of about equal bytes begin, each where little crosses over."""
        held = self._held()
        before, crossing = [0, *accumulate(held)], self._crossing_bytes()
        length = before[-1] / segments
        near: dict[int, list[int]] = defaultdict(list)
        for cut in range(1, len(held)) if length else ():
            near[round(before[cut] / length)].append(cut)
        return [
            min(near[n], key=lambda cut: crossing[cut] + abs(before[cut] - n * length) / 2)
            for n in sorted(near)
            if 0 < n < segments
        ]

    def _last_readers(self) -> dict[Node, int]:
        return {self._storage[x]: n for n, group in enumerate(self._groups) for x in group.inputs}

    def _crossing_bytes(self) -> list[int]:
        changes, last = [0] * (len(self._groups) + 1), self._last_readers()
        for number, group in enumerate(self._groups):
            for node in group.outputs:
                changes[number + 1] += node.type.nbytes
                changes[last.get(node, number) + 1] -= node.type.nbytes
        return list(accumulate(changes))

    def _crossing(self, cut: int) -> set[Node]:
        made = {node for group in self._groups[:cut] for node in group.outputs}
        return made & {self._storage[x] for group in self._groups[cut:] for x in group.inputs}


def _rewritten(computation: Computation, redone: frozenset[Node]) -> Recomputed:
    """Gradient ops read second copies of those nodes, each made just before it is first wanted."""
    # Under each original node, its first copy and its second.
    copies: dict[Node, tuple[Node, Node]] = {}
    again = cache(lambda origin: replace(origin, recomputed=True))

    def is_redone(operand: Node, reader: Node) -> bool:
        return operand in redone and operand.device == reader.device

    def late(emit: Rewriter, node: Node, origin: Origin) -> Node:
        inputs = (copies[x][1] if is_redone(x, node) else emit.new[x] for x in node.inputs)
        return emit.add(replace(node, inputs=tuple(inputs), origin=origin))

    @rule(op(Primitive, where=_is_backward))
    def read_second_copies(emit: Rewriter, _: Node) -> Node | None:
        node = emit.original
        if not (pending := [x for x in node.inputs if is_redone(x, node)]):
            return None
        while pending:
            wanted = pending[-1]
            missing = [x for x in wanted.inputs if is_redone(x, wanted) and x not in copies]
            pending += missing
            if not missing and pending.pop() not in copies:
                copies[wanted] = emit.new[wanted], late(emit, wanted, again(wanted.origin))
        return late(emit, node, node.origin)

    result = rewrite(computation, read_second_copies)
    live = set(result.nodes)
    twice = (
        x for x, _ in copies.values() if x in live and x.primitive.flops(x.type, *x.operand_types)
    )
    ops = {node.origin.name for node in twice}
    if repetition := computation.repetition:
        places = (repetition.places[node.origin] for node in copies)
        roles = [repetition.origins[role] for role in dict.fromkeys(role for role, _ in places)]
        ops.update(*([x.name for x in role] for role in roles if role[0].name in ops))
        origins = [*repetition.origins, *([*map(again, role)] for role in roles)]
        result = replace(result, repetition=replace(repetition, origins=origins))
    return Recomputed(result, frozenset(ops))
