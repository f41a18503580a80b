"""Backup workers: the servers go on with the first workers' results, scaled to the whole batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from dataflow import dtypes
from dataflow.core.origin import Origin
from dataflow.ir.builder import Builder
from dataflow.ir.nodes import Computation, Node
from dataflow.ir.patterns import op, rule
from dataflow.ir.rewriter import Rewriter, rewrite
from dataflow.primitives import elementwise as each
from dataflow.primitives.boundary import Fetch, FirstOf
from dataflow.primitives.indexing import ScatterAdd
from dataflow.primitives.movement import Concat, Reshape, Slice, spans_along
from dataflow.primitives.reduction import identity_of
from dataflow.support.symbolic.size import varies
from placement.sharding.collectives import combining
from placement.sharding.communication import Join, Reduction
from placement.sharding.ordering import ordered
from placement.strategies.servers.roles import descendants, is_gradient


class Arrivals:
    def __init__(self, rows: Mapping[int, int], needed: int, origin: Origin) -> None:
        """`rows` has each worker's rows of the batch."""
        self._rows = rows
        first = FirstOf(tuple(rows), needed)
        self._node = Node(first, (), first.infer(), origin, 0)
        self._came: dict[tuple[int | None, int], Node] = {}

    def needing_every_row(self, step: Computation) -> list[Node]:
        """The nodes that a step without some worker's rows would make no sense of."""
        readers, found = step.consumers(), []
        for node in step.nodes:
            primitive, is_worker = node.primitive, node.device in self._rows
            if not any(x.device in self._rows for x in node.inputs):
                continue
            if isinstance(primitive, Reduction):
                is_bad = is_worker or primitive.combine is each.multiply
            elif isinstance(primitive, Join):
                is_bad = is_worker or not _is_sparse_gradient(node, readers[node])
            else:
                is_bad = isinstance(primitive, Fetch)
            found += [node] * is_bad
        return found

    def applied(self, step: Computation) -> Computation:
        """The same step, going on with the first workers.

        Its collectives are written out here, as direct messages, since the usual schemes pass some
        workers' values through others.
        """

        @rule(op((Join, Reduction)))
        def write_out(emit: Rewriter, node: Node) -> Node:
            primitive, parts = node.primitive, [*node.inputs]
            may_miss = parts[0].device in self._rows
            if isinstance(primitive, Join):
                parts = [self._or_else(emit, x, 0) if may_miss else x for x in parts]
                whole = emit(Concat(primitive.axis), *parts) if parts[1:] else parts[0]
                return self._rescaled(emit, whole) if may_miss else whole
            assert isinstance(primitive, Reduction) and isinstance(primitive.combine, each.Function)
            if region := primitive.region:
                cut = Slice(spans_along(node.type.rank, region.axis, region.start, region.stop))
                parts = [cut.lower(emit.on(x.device), x) for x in parts]
            nothing, emit = identity_of(primitive.combine, node.type.dtype), emit.like(node)
            parts = [self._or_else(emit, x, nothing) if may_miss else x for x in parts]
            total = combining(primitive.combine)(emit, parts)
            is_estimate = may_miss and primitive.combine is each.add
            return self._rescaled(emit, total) if is_estimate else total

        direct = rewrite(replace(step, nodes=(self._node, *step.nodes)), write_out)
        return self._awaited(replace(direct, nodes=tuple(ordered(direct))))

    def _or_else(self, emit: Builder, value: Node, fill: object) -> Node:
        """A worker's value, or `fill` if that worker was dropped."""
        assert value.device is not None
        other = emit.constant(np.array(fill, value.type.dtype.dtype))
        return emit(each.Select(), self._has_come(emit, value.device), value, other)

    def _rescaled(self, emit: Builder, total: Node) -> Node:
        """A sum over the rows that came, as an estimate of that over them all."""
        is_floating = total.type.dtype.is_floating
        narrow = total.type.dtype is not dtypes.float64
        wide = (dtypes.float32 if narrow else dtypes.float64) if is_floating else dtypes.int64

        def number(value: int) -> Node:
            if varies(value):
                return each.Cast(wide).lower(emit, emit.scalar_of(value))
            return emit.constant(np.array(value, wide.dtype))

        counted = (
            emit(each.Select(), self._has_come(emit, worker), number(rows), number(0))
            for worker, rows in self._rows.items()
        )
        came = reduce(lambda a, b: emit(each.add, a, b), counted)
        everyone, result = number(sum(self._rows.values())), each.Cast(wide).lower(emit, total)
        if is_floating:
            result = emit(each.multiply, result, emit(each.divide, everyone, came))
        else:
            half = emit(each.floor_divide, came, number(2))
            rounded = emit(each.add, emit(each.multiply, result, everyone), half)
            result = emit(each.floor_divide, rounded, came)
        return each.Cast(total.type.dtype).lower(emit, result)

    def _awaited(self, computation: Computation) -> Computation:
        """The same step, waiting for the first workers to have computed all their part."""
        nodes = [node for node in computation.nodes if node is not self._node]
        later = descendants([self._node, *nodes], lambda node: node is self._node)
        given = (
            x for node in nodes if node in later for x in node.inputs if x.device in self._rows
        )
        waiting = self._node.reading(tuple(dict.fromkeys(given)))
        in_order = sorted((self._node, *nodes), key=later.__contains__)
        wait = rule(op(FirstOf))(lambda emit, _: emit.add(waiting))
        return rewrite(replace(computation, nodes=tuple(in_order)), wait)

    def _has_come(self, emit: Builder, worker: int) -> Node:
        if (emit.device, worker) not in self._came:
            place = list(self._rows).index(worker)
            flag = Slice(((place, place + 1, 1),)).lower(emit, self._node)
            self._came[emit.device, worker] = Reshape(()).lower(emit, flag)
        return self._came[emit.device, worker]


def _is_sparse_gradient(node: Node, readers: Sequence[Node]) -> bool:
    """Whether it is rows that are only added up, so that the missing ones may be zeros."""
    uses = (x.primitive for x in readers if is_gradient(x))
    return is_gradient(node) and all(x.moves_only or isinstance(x, ScatterAdd) for x in uses)
