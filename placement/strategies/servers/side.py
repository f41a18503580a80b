"""Emits one side of a step on demand: a node whole on some device, or one piece of it.

Only what is asked for is emitted, so a table that is only looked up is never put together. A graph
may be any depth, so the methods are generators on a trampoline, `finish`, and do not recurse.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Hashable, Mapping
from functools import reduce, wraps
from typing import Any, TypeAlias, TypeVar

import numpy as np

from dataflow import dtypes
from dataflow.ir.builder import Builder
from dataflow.ir.nodes import Node
from dataflow.primitives import elementwise
from dataflow.primitives.base import Primitive
from dataflow.primitives.boundary import Feed, Read, Write
from dataflow.primitives.indexing import Gather
from dataflow.primitives.movement import Concat, Reshape
from dataflow.support.symbolic.size import estimate
from placement.sharding.layouts import WHOLE, Layout, Partial, Single, Split, Whole
from placement.sharding.lookups import counted_from
from placement.sharding.propagation import NodeSharding, Owner, Propagation
from placement.strategies.servers.roles import is_source

T = TypeVar("T")
# It yields each call that it makes, and is sent that call's result.
Call: TypeAlias = Generator["Call[Any]", Any, T]
Method = TypeVar("Method", bound=Callable[..., Call[Any]])


def finish(call: Call[T]) -> T:
    stack: list[Call[Any]] = [call]
    result: Any = None
    while stack:
        try:
            stack.append(stack[-1].send(result))
            result = None
        except StopIteration as done:
            stack.pop()
            result = done.value
    return result


def each_of(calls: list[Call[T]]) -> Call[list[T]]:
    results = []
    for call in calls:
        results.append((yield call))
    return results


def _once(method: Method) -> Method:
    @wraps(method)
    def remembering(side: Side, *arguments: Hashable) -> Call[Any]:
        key = method, arguments
        if key not in side.made:
            side.made[key] = yield method(side, *arguments)
        return side.made[key]

    return remembering  # type: ignore[return-value]


class Store:
    """The variables as the run finds them. Both sides read the same nodes."""

    def __init__(self, stored: Mapping[str, Owner]) -> None:
        self.stored = stored
        self.emit = Builder()
        self._reads: dict[str, list[Node]] = {}

    def read(self, node: Node, read: Read) -> list[Node]:
        if read.variable not in self._reads:
            self.emit.origin, owner = node.origin, self.stored[read.variable]
            self._reads[read.variable] = (
                [self.emit.on(owner.device)(read)]
                if isinstance(owner, Single)
                else [self.emit.on(*at)(owner.primitive(node, x)) for x, at in owner.places.items()]
            )
        return self._reads[read.variable]


class Side:
    def __init__(self, shardings: Propagation, store: Store) -> None:
        self.shardings, self.store = shardings, store
        self.emit = Builder()
        self.made: dict[tuple[object, tuple[Any, ...]], Any] = {}

    def at(self, node: Node, device: int | None) -> Builder:
        self.emit.origin = node.origin
        return self.emit.on(device)

    @_once
    def whole(self, node: Node, device: int) -> Call[Node]:
        """All of it, for that device to read. It may lie on another."""
        return (yield self._whole(node, device))

    @_once
    def piece(self, node: Node, split: Split, index: int) -> Call[Node]:
        return (yield self._piece(node, split, index))

    @_once
    def terms(self, node: Node) -> Call[list[Node]]:
        """Those of a Partial."""
        sharding = self.shardings.of[node]
        if sharding.cut:
            return (yield each_of([self._cut(node, sharding, index) for index in sharding.places]))
        operands = yield each_of([self.terms(operand) for operand in node.inputs])
        groups = zip(*operands, strict=True)
        return [self.at(node, group[0].device)(node.primitive, *group) for group in groups]

    def pieces(self, node: Node, split: Split) -> Call[list[Node]]:
        return each_of([self.piece(node, split, index) for index in split.places])

    def deliver(self, node: Node, device: int) -> Call[None]:
        """Emit a Write where its variable lies, or a Fetch where its value does."""
        (value,), primitive = node.inputs, node.primitive
        owner = self.store.stored[primitive.variable] if isinstance(primitive, Write) else None
        if isinstance(split := owner or self._layout(value), Split):
            for index, part in zip(split.places, (yield self.pieces(value, split)), strict=True):
                at = split.devices[index] if owner else part.device
                self.at(node, at)(split.primitive(node, index), part)
        else:
            device = owner.device if isinstance(owner, Single) else device
            whole = yield self.whole(value, device)
            self.at(node, device if owner else whole.device)(primitive, whole)

    def sliced(self, node: Node, whole: Node, split: Split, index: int) -> Node:
        """Cut where the whole lies, so that only the piece travels."""
        return split.slicing(node, index).lower(self.at(node, whole.device), whole)

    def combined(self, node: Node, terms: list[Node], combine: Primitive, device: int) -> Node:
        return reduce(lambda total, term: self.at(node, device)(combine, total, term), terms)

    def _layout(self, node: Node) -> Layout:
        if isinstance(node.primitive, Read):
            return self.store.stored[node.primitive.variable]
        return self.shardings.of[node].result

    def _whole(self, node: Node, device: int) -> Call[Node]:
        layout = self._layout(node)
        if isinstance(node.primitive, Read):
            parts = self.store.read(node, node.primitive)
            return Concat(0).lower(self.at(node, device), *parts) if parts[1:] else parts[0]
        if isinstance(layout, Single) and layout.device != device and not is_source(node):
            return (yield self.whole(node, layout.device))
        if isinstance(layout, Split) and node.inputs:
            parts = yield self.pieces(node, layout)
            return Concat(layout.axis).lower(self.at(node, device), *parts)
        if isinstance(layout, Partial):
            return self.combined(node, (yield self.terms(node)), layout.combine, device)
        return (yield self._computed(node, device))

    def _computed(self, node: Node, device: int) -> Call[Node]:
        if rows := (yield self._looked_up(node, device, None)):
            return rows
        operands = yield each_of([self.whole(operand, device) for operand in node.inputs])
        return self.at(node, device)(node.primitive, *operands)

    def _piece(self, node: Node, split: Split, index: int) -> Call[Node]:
        primitive, layout, device = node.primitive, self._layout(node), split.devices[index]
        if isinstance(primitive, Feed):
            return self.at(node, device)(split.primitive(node, index))
        if isinstance(primitive, Read) and layout == split:
            return self.store.read(node, primitive)[list(split.places).index(index)]
        if layout == split:
            return (yield self._cut(node, self.shardings.of[node], index))
        if layout == WHOLE and (sharding := NodeSharding.giving(node, split)):
            return (yield self._cut(node, sharding, index))
        return self.sliced(node, (yield self.whole(node, device)), split, index)

    def _cut(self, node: Node, sharding: NodeSharding, index: int) -> Call[Node]:
        """One piece or one term, computed from its operands'."""
        device = sharding.places[index].device
        match sharding.operands:
            case Whole(), Split() as split:
                if rows := (yield self._looked_up(node, device, (split, index))):
                    return rows
        operands = yield each_of(
            [
                self.piece(x, layout, index) if isinstance(layout, Split) else self.whole(x, device)
                for x, layout in zip(node.inputs, sharding.operands, strict=True)
            ]
        )
        return sharding.emit_piece(self.at(node, device), node, index, *operands)

    def _indices(
        self, node: Node, part: tuple[Split, int] | None, reader: int, holder: int
    ) -> Call[Node | None]:
        """The indices that `reader` looks up, for a holder of the table. None if it cannot know."""
        whole = yield self.whole(node, holder)
        return self.sliced(node, whole, *part) if part else whole

    def _looked_up(
        self, node: Node, device: int, part: tuple[Split, int] | None
    ) -> Call[Node | None]:
        """A lookup done where its table lies, if that moves fewer bytes than the table has.

        Sizes are fixed, so each holder answers for every index, and the reader picks among them.
        """
        gather = node.primitive
        if not isinstance(gather, Gather) or gather.axis:
            return None
        table, indices = node.inputs
        while table.primitive is elementwise.copy and self._layout(table) == WHOLE:
            (table,) = table.inputs
        layout, share = self._layout(table), 1.0
        if part:
            share = estimate(part[0].length(part[1])) / estimate(part[0].bounds[-1])
        if isinstance(layout, Split) and layout.axis == 0 and self._is_stored(table):
            starts = {layout.bounds[index]: place.device for index, place in layout.places.items()}
        elif isinstance(layout, Single) and layout.device != device:
            starts = {0: layout.device}
        else:
            return None
        if estimate(node.type.nbytes) * share * len(starts) >= table.type.nbytes:
            return None
        asked = yield each_of([self._indices(indices, part, device, x) for x in starts.values()])
        if None in asked:
            return None
        if isinstance(layout, Single):
            held = yield self.whole(table, layout.device)
            return self.at(node, layout.device)(gather, held, asked[0])
        shards = yield self.pieces(table, layout)
        own = yield self.piece(indices, *part) if part else self.whole(indices, device)
        rows = None
        for start, shard, wanted in zip(starts, shards, asked, strict=True):
            emit = self.at(node, shard.device)
            answer = emit(gather, shard, counted_from(emit, wanted, start))
            rows = _from_row(emit.on(device), own, start, answer, rows) if rows else answer
        return rows

    def _is_stored(self, node: Node) -> bool:
        """Whether its pieces lie on the servers."""
        return True


def _from_row(emit: Builder, indices: Node, start: int, rows: Node, others: Node) -> Node:
    """`rows` where the index is `start` or more, and elsewhere `others`."""
    wide = elementwise.Cast(dtypes.int64).lower(emit, indices)
    is_here = emit(elementwise.less_equal, emit.constant(np.array(start, np.int64)), wide)
    shape = (*indices.type.shape, *[1] * (rows.type.rank - indices.type.rank))
    return emit(elementwise.Select(), Reshape(shape).lower(emit, is_here), rows, others)
