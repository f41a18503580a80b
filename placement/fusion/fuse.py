"""Joins each device's nodes into kernels.

    nodes -> producer fusion: one stored result each -> multi-output fusion: several share one loop

Fusions merge where one reads another's result at the very position that it writes, which gives
kernels with several outputs, and epilogues. Then they merge where they work on the same rows, and
last where they reduce the same tensor. Each has a time, later than that of all it reads; two are
merged only if such a time exists, which rules out cycles without a search.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Container

from dataflow.ir.control import Carried
from dataflow.ir.fused import Fused
from dataflow.ir.nodes import Computation, Node
from dataflow.ir.regions import stretches_of
from dataflow.ir.repetition import FIRST, LAST, Repetition
from dataflow.primitives.elementwise import Elementwise, accumulate, add
from dataflow.primitives.matmul import MatMul
from dataflow.primitives.movement import Reshape
from dataflow.primitives.pooling import Pool, PoolWinner
from dataflow.primitives.reduction import Reduce
from dataflow.primitives.standalone import Standalone
from dataflow.support import switches
from dataflow.support.symbolic.arithmetic import surely_equal
from dataflow.support.symbolic.size import estimate
from placement.fusion.kernel import Group
from placement.fusion.multi_output import (
    MultiOutput,
    by_element,
    by_row,
    fit_together,
    side_by_side,
)
from placement.fusion.producers import (
    Access,
    Fusion,
    fuse_producers,
    is_given,
    runs_on_host,
    storage_of,
)
from placement.fusion.repetition import carried_values

# A value with more readers than this is not delayed, which keeps the pass linear.
_MOST_READERS = 64
# Nor does a reduction look for a partner among more earlier ones than this.
_MOST_SIBLINGS = 6
# Fusing work on so few elements saves only its launches, a few microseconds each. PoCL takes about
# 20 ms to compile each op of a kernel that it has not seen, so this many unlike ops are enough.
_SMALL = 1 << 14
_MOST_UNLIKE_SMALL_OPS = 2000


def fuse(computation: Computation, gpus: Container[int | None] = ()) -> list[Group]:
    """Group the nodes of a placed computation. Those devices that are `gpus` recompute more.

    - Every value that a group, an effect, a host op or another device reads is in memory: it is a
      Feed, a Read, a Constant, a host op's result, the output of exactly one group, or a Reshape
      of such a value, which shares its buffer.
    - Groups keep the order of the nodes where they can, and make no cycle, across devices either.
    - A variable's update is kept apart from whatever else the run needs, so that it can run in
      place after the commit.
    """
    fusing = switches.enabled("fusion")
    groups = _groups(computation, lambda root: fusing, gpus)
    if fusing and switches.enabled("fusion_budget") and _compiles_too_long(groups):
        groups = _groups(computation, _is_large, gpus)
    return groups


def fused_groups(computation: Computation, fusing: bool) -> list[Group]:
    """What fuses on any kind of device. Nodes that have no device yet count as sharing one."""
    return _groups(computation, lambda root: fusing, ())


def _groups(
    computation: Computation, grows: Callable[[Node], bool], gpus: Container[int | None]
) -> list[Group]:
    nodes, carried = computation.nodes, carried_values(computation)
    storage = storage_of(nodes)
    fusions = fuse_producers(nodes, storage, grows, carried, gpus)
    merger = _Merger(nodes, storage, fusions)
    if computation.repetition:
        merger.keep_apart(computation.repetition, carried)
    _merge_results(fusions, merger)
    growing = [fusion for fusion in fusions if grows(fusion.root)]
    _merge_elements(growing, merger)
    if switches.enabled("row_fusion"):
        _merge_rows(growing, merger)
    if switches.enabled("sibling_fusion"):
        _merge_siblings(growing, merger)
    return merger.groups()


def _adds_product(nodes: list[Node]) -> bool:
    """Such a kernel can add to a running sum in place, as to a weight's gradient."""
    *first, last = (x for x in nodes if not isinstance(x.primitive, Reshape))
    adds = last.primitive in (add, accumulate)
    return adds and len(first) == 1 and isinstance(first[0].primitive, MatMul)


def _is_large(node: Node) -> bool:
    return any(estimate(x.type.size) > _SMALL for x in (node, *node.inputs))


def _compiles_too_long(groups: list[Group]) -> bool:
    """Layers repeat their kernels, but a long irregular chain makes a new one every few ops."""
    if sum(len(group.nodes) for group in groups) <= _MOST_UNLIKE_SMALL_OPS:
        return False
    unlike = {
        tuple(x.primitive.kind for x in group.nodes if isinstance(x.primitive, Elementwise))
        for group in groups
        if not any(map(_is_large, group.nodes))
    }
    return sum(map(len, unlike)) > _MOST_UNLIKE_SMALL_OPS


def _merge_results(fusions: list[Fusion], merger: _Merger) -> None:
    """The results of one call of a fused op."""
    calls: defaultdict[object, dict[int, Node]] = defaultdict(dict)
    for root in (fusion.root for fusion in fusions):
        if isinstance(fused := root.primitive, Fused):
            place = root.device, root.microbatch, root.origin, merger.stretch_of(root)
            results = calls[fused.call, root.inputs, place]
            if results and fused.result not in results:
                merger.join(next(iter(results.values())), root)
            results.setdefault(fused.result, root)


def _merge_elements(fusions: list[Fusion], merger: _Merger) -> None:
    latest: dict[object, Node] = {}
    for fusion in fusions:
        keys = [(merger.layer_of(fusion.root), work) for work in _shared_work(fusion)]
        twins = dict.fromkeys(latest[key] for key in keys if key in latest)
        for other in (*fusion.reads, *twins):
            merger.merge(other, fusion.root, by_element)
        latest |= dict.fromkeys(keys, fusion.root)


def _shared_work(fusion: Fusion) -> list[object]:
    """What it may have in common with a fusion that it does not read."""
    pools: list[object] = [
        (node.device, node.inputs, node.primitive.window, node.primitive.taps)
        for node in fusion.nodes
        if isinstance(node.primitive, (Pool, PoolWinner))
    ]
    rematerialised = [x for x in fusion.nodes if isinstance(x.primitive, Elementwise)]
    return pools if fusion.anchored else [*pools, *rematerialised]


def _merge_rows(fusions: list[Fusion], merger: _Merger) -> None:
    for fusion in fusions:
        # One merge may bring the reduction that an earlier one lacked, or the time for it.
        for _ in range(2):
            if not sum(merger.merge(other, fusion.root, by_row) for other in fusion.reads):
                break


def _merge_siblings(fusions: list[Fusion], merger: _Merger) -> None:
    sweeping: defaultdict[object, list[Node]] = defaultdict(list)
    for fusion in fusions:
        root = fusion.root
        if isinstance(root.primitive, Reduce):
            for value in (
                x for x in fusion.reads if surely_equal(x.type.size, root.inputs[0].type.size)
            ):
                siblings = sweeping[merger.layer_of(root), value]
                for other in siblings[-_MOST_SIBLINGS:]:
                    merger.merge(other, root, side_by_side)
                siblings.append(root)


class _Merger:
    def __init__(
        self, nodes: tuple[Node, ...], storage: dict[Node, Node], fusions: list[Fusion]
    ) -> None:
        self._order = {node: number for number, node in enumerate(nodes)}
        self._storage, self._stretches = storage, stretches_of(nodes)
        self.layer_of: Callable[[Node], int | None] = lambda node: None
        # The values whose readers never join their kernels.
        self._final: set[Node] = set()
        self._of = {r.root: MultiOutput([r], self._order[r.root], r.reads) for r in fusions}
        # For each stored value, the roots of the fusions and the host's nodes that read it.
        self._readers: defaultdict[Node, list[Node]] = defaultdict(list)
        for fusion in fusions:
            for value in fusion.reads:
                self._readers[value].append(fusion.root)
        for node in filter(runs_on_host, nodes):
            for operand in node.inputs:
                self._readers[storage[operand]].append(node)

    def keep_apart(self, repetition: Repetition, carried: set[Node]) -> None:
        """Let no kernel gather the work of several layers, which could not then be repeated."""
        self.layer_of = repetition.end_of
        self._final = {self._storage[node] for node in carried}
        for value, readers in self._readers.items():
            if repetition.end_of(value) is None and {FIRST, LAST} <= set(
                map(repetition.end_of, readers)
            ):
                self._final.add(value)

    def merge(
        self, earlier: Node, later: Node, rule: Callable[[MultiOutput, MultiOutput], bool]
    ) -> bool:
        """Put two roots in one kernel, if the rule allows it."""
        first, second = self._of.get(earlier), self._of[later]
        if first is None or first is second or earlier in self._final:
            return False
        if self.stretch_of(earlier) != self.stretch_of(later):
            return False
        if not rule(first, second) or not fit_together(first, second):
            return False
        if self._delays_send(*sorted((first, second), key=lambda merged: merged.time)):
            return False
        fusions = first.fusions + second.fusions
        roots = {fusion.root for fusion in fusions}
        reads = {
            value: min(how, first.reads.get(value, how))
            for value, how in (first.reads | second.reads).items()
            if value not in roots
        }
        ready = max(map(self._time, reads), default=-1)
        time = min(first.time, second.time)
        if time <= ready:
            deadline = self._deadline(roots)
            time = (ready + min(deadline, ready + 1)) / 2
            if not ready < time < deadline:
                return False
        self._of.update(dict.fromkeys(roots, MultiOutput(fusions, time, reads)))
        return True

    def join(self, earlier: Node, later: Node) -> None:
        """Put in one kernel two roots that read the same values, which makes no cycle."""
        first = self._of[earlier]
        joined = MultiOutput(first.fusions + self._of[later].fusions, first.time, first.reads)
        self._of.update((fusion.root, joined) for fusion in joined.fusions)

    def stretch_of(self, node: Node) -> object:
        return self._stretches.get(node)

    def _delays_send(self, earlier: MultiOutput, later: MultiOutput) -> bool:
        """Whether a value that another device waits for would wait for one in turn."""
        device = earlier.fusions[0].root.device
        readers = (reader for fusion in earlier.fusions for reader in self._readers[fusion.root])
        awaits = any(x.device != device and x not in earlier.reads for x in later.reads)
        return awaits and any(reader.device != device for reader in readers)

    def _time(self, node: Node) -> float:
        if node in self._of:
            return self._of[node].time
        return -1 if is_given(node) else self._order[node]

    def _deadline(self, roots: set[Node]) -> float:
        """The time of the first outside reader that has readers of its own."""
        if any(len(self._readers[root]) > _MOST_READERS for root in roots):
            return -math.inf
        readers = (reader for root in roots for reader in self._readers[root])
        outside = (r for r in readers if r not in roots and not r.primitive.effect)
        return min(map(self._time, outside), default=math.inf)

    def groups(self) -> list[Group]:
        in_order = sorted(dict.fromkeys(self._of.values()), key=lambda merged: merged.time)
        return list(map(self._group, in_order))

    def _group(self, merged: MultiOutput) -> Group:
        members = {node for fusion in merged.fusions for node in fusion.nodes}
        nodes = sorted(members, key=self._order.__getitem__)
        inputs = dict.fromkeys(x for node in nodes for x in node.inputs if x not in members)
        roots = {fusion.root for fusion in merged.fusions}
        outputs = [x for x in nodes if x in roots and not roots.issuperset(self._readers[x])]
        sharing = Counter(self._storage[x] for x in inputs)
        anchor = next(iter(merged.anchors), None)
        aligned = (x for x in inputs if merged.reads.get(x) is Access.ALIGNED)
        overwritable = (x for x in aligned if anchor is None and sharing[x] == 1)
        if _adds_product(nodes):
            is_sum = nodes[-1].primitive is accumulate
            running = (x for x in aligned if is_sum or isinstance(x.primitive, Carried))
            overwritable = (x for x in running if sharing[x] == 1)
        if anchor and isinstance(anchor.primitive, Standalone):
            held = [self._storage[x] for x in anchor.inputs]
            table = (
                None if anchor.primitive.overwrites is None else held[anchor.primitive.overwrites]
            )
            overwritable = (
                x for x in inputs if self._storage[x] is table and held.count(table) == 1
            )
        device = nodes[0].device or 0
        return Group(device, tuple(inputs), tuple(nodes), tuple(outputs), frozenset(overwritable))
