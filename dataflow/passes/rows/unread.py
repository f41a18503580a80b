"""Leaves out the rows that nothing reads, and those of a gradient that are sure to be zero.

    layer -> first token -> classifier        first token -> layer -> classifier

A classifier takes one token of each text, and a decoder the last. The slice moves back through
whatever treats the rows apart, and its gradient's padding moves forward to the same place.
"""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dataflow.core.shapes import Shape, Size
from dataflow.ir.nodes import Computation, Node
from dataflow.ir.patterns import is_scalar, op, rule
from dataflow.ir.rewriter import Rewriter, rewrite
from dataflow.passes.rows.subsets import Subset, is_matrix_product, maps_rows, sums_rows, width_of
from dataflow.primitives import elementwise as each
from dataflow.primitives.base import Primitive
from dataflow.primitives.elementwise import Cast, Elementwise, Select
from dataflow.primitives.indexing import Gather, ScatterAdd
from dataflow.primitives.movement import WHOLE, Broadcast, Pad, Reshape, Slice, Span, spans_along
from dataflow.primitives.reduction import ArgReduce, Reduce
from dataflow.support import switches
from dataflow.support.symbolic.size import estimate

# Taking more of the rows would cost about as much in copies as it saves.
_LARGEST_SHARE = 0.5


class _Cut(NamedTuple):
    spans: tuple[Span, ...]
    # The leading axes of all the rows, and of those that are kept.
    whole: Shape
    kept: Shape


@rule(op(Gather, "x", "index"), switch="unread_rows")
def _gather_of_one(emit: Rewriter, node: Node, x: Node, index: Node) -> Node | None:
    """ONNX files take a token so."""
    spans = _one_position(node, x.type.shape, index)
    return Reshape(node.type.shape).lower(emit, Slice(spans).lower(emit, x)) if spans else None


@rule(op(ScatterAdd, "x", "index"), switch="unread_rows")
def _scatter_of_one(emit: Rewriter, node: Node, x: Node, index: Node) -> Node | None:
    if not (spans := _one_position(node, node.type.shape, index)):
        return None
    part = Reshape(Slice(spans).infer(node.type).shape).lower(emit, x)
    return Pad(spans, node.type.shape).lower(emit, part)


def _one_position(node: Node, table: Shape, index: Node) -> tuple[Span, ...]:
    assert isinstance(node.primitive, Gather | ScatterAdd)
    axis = node.primitive.axis
    if node.primitive.batch or not (0 < axis < len(table) - 1 and is_scalar(index)):
        return ()
    at = index.primitive.evaluate().item()
    return spans_along(len(table), axis, at, at + 1) if 0 <= at < table[axis] else ()


RULES = _gather_of_one, _scatter_of_one


def drop_unread_rows(computation: Computation) -> Computation:
    cuts: defaultdict[_Cut, list[Node]] = defaultdict(list)
    for node in computation.nodes if switches.enabled("unread_rows") else ():
        if cut := _cut_by(node):
            cuts[cut].append(node)
    if not cuts:
        return computation
    readers, position = computation.consumers(), {x: n for n, x in enumerate(computation.nodes)}
    repetition, site_of = computation.repetition, dict[Node, _Site]()
    if repetition:
        # Equal layers must stay equal.
        position = {x: at for x, at in position.items() if repetition.end_of(x) is None}
    for cut, seeds in cuts.items():
        site = _Site(cut, readers, position)
        site.grow([x for x in seeds if x in position])
        nodes = {*site.slices, *site.sums, *site.reduced}
        if any(map(is_matrix_product, nodes)) and site_of.keys().isdisjoint(nodes):
            site_of |= dict.fromkeys(nodes, site)

    @rule(op(Primitive))
    def on_fewer_rows(emit: Rewriter, _: Node) -> Node | None:
        site = site_of.get(emit.original)
        return site.replacement(emit) if site else None

    return rewrite(computation, on_fewer_rows) if site_of else computation


def _cut_by(node: Node) -> _Cut | None:
    """The batch's axis stays whole, so that a strategy can still split it."""
    if not isinstance(node.primitive, Slice | Pad) or node.type.rank < 3:
        return None
    spans, shapes = node.primitive.spans, (node.inputs[0].type.shape[:-1], node.type.shape[:-1])
    whole, kept = shapes if isinstance(node.primitive, Slice) else shapes[::-1]
    is_small = estimate(math.prod(kept)) <= _LARGEST_SHARE * estimate(math.prod(whole))
    return _Cut(spans, whole, kept) if is_small and spans[0] == spans[-1] == WHOLE else None


@dataclass(eq=False)
class _Site:
    cut: _Cut
    readers: Mapping[Node, Sequence[Node]]
    position: Mapping[Node, int]  # of the nodes that may change
    slices: set[Node] = field(default_factory=set)
    # The nodes that are zero in the other rows, and the sums over their rows.
    zeros: set[Node] = field(default_factory=set)
    sums: set[Node] = field(default_factory=set)
    # Those zeros, and the nodes whose other rows nothing reads.
    reduced: set[Node] = field(default_factory=set)
    _made: dict[Node, Node] = field(default_factory=dict)

    @property
    def rows(self) -> Size:
        return math.prod(self.cut.whole)

    def grow(self, seeds: Sequence[Node]) -> None:
        self.slices = {x for x in seeds if isinstance(x.primitive, Slice)}
        pending = [(self.position[x], x) for x in seeds if x not in self.slices]
        seen = set(seeds)
        while pending:
            _, node = heapq.heappop(pending)
            if node in seeds or self._is_zero(node):
                self.zeros.add(node)
                self._queue(pending, seen, self.readers[node], 1)
            elif any(x in self.zeros and sums_rows(node, x, self.rows) for x in node.inputs):
                self.sums.add(node)
        self.reduced, seen = set(self.zeros), set(self.zeros)
        for node in (*self.slices, *self.sums, *self.zeros.difference(seeds)):
            self._queue(pending, seen, node.inputs, -1)
        while pending:
            _, node = heapq.heappop(pending)
            is_mapped = any(maps_rows(node, x, self.rows) for x in node.inputs)
            if is_mapped and all(self._needs_few(x, node) for x in self.readers[node]):
                self.reduced.add(node)
                self._queue(pending, seen, node.inputs, -1)

    def _queue(
        self, pending: list[tuple[int, Node]], seen: set[Node], nodes: Sequence[Node], order: int
    ) -> None:
        for node in nodes:
            if node not in seen and node in self.position:
                seen.add(node)
                heapq.heappush(pending, (order * self.position[node], node))

    def _needs_few(self, reader: Node, x: Node) -> bool:
        if reader in self.reduced:
            return maps_rows(reader, x, self.rows)
        return reader in self.slices or reader in self.sums

    def _is_zero(self, node: Node) -> bool:
        primitive = node.primitive
        zero = [x in self.zeros and maps_rows(node, x, self.rows) for x in node.inputs]
        if isinstance(primitive, Select):
            choices = zip(zero[1:], map(_is_nought, node.inputs[1:]), strict=True)
            return any(zero[1:]) and all(map(any, choices))
        if primitive is each.multiply:
            return any(zero)
        if primitive is each.divide or isinstance(primitive, Cast):
            return zero[0]
        if isinstance(primitive, Elementwise):
            return primitive in (each.add, each.subtract, each.negative) and all(zero)
        if isinstance(primitive, Reduce):
            return primitive.combine is each.add and zero[0]
        return zero[0] and not isinstance(primitive, ArgReduce)

    def replacement(self, rewriter: Rewriter) -> Node | None:
        node, (spans, whole, kept) = rewriter.original, self.cut
        height = math.prod(kept)

        def emit(primitive: Primitive, *operands: Node) -> Node:
            return primitive.lower(rewriter, *operands)

        def new(x: Node) -> Node:
            return rewriter.new.get(x, x)

        def of(x: Node) -> Node:
            if x not in self._made:
                width = width_of(x, self.rows) or 1
                part = emit(Slice(spans), emit(Reshape((*whole, width)), new(x)))
                self._made[x] = emit(Reshape((height, width)), part)
            return self._made[x]

        subset = Subset(self.rows, height, emit, of, new)
        if node in self.slices or node in self.sums:
            x = subset.term(node) if node in self.sums else of(node.inputs[0])
            return emit(Reshape(node.type.shape), x)
        if isinstance(node.primitive, Pad):
            self._made[node] = emit(Reshape((height, node.type.shape[-1])), new(node.inputs[0]))
            return None
        x = self._made[node] = subset.computed(node)
        if node not in self.zeros:
            return None
        width = x.type.shape[1]
        padded = emit(Pad(spans, (*whole, width)), emit(Reshape((*kept, width)), x))
        return emit(Reshape(node.type.shape), padded)


def _is_nought(node: Node) -> bool:
    node = node.inputs[0] if isinstance(node.primitive, Broadcast) else node
    return is_scalar(node) and not node.primitive.evaluate().item()
