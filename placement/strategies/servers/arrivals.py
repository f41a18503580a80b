"""Backup workers: the servers go on with the first workers' results, scaled to the whole batch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import reduce

import numpy as np

from dataflow import dtypes
from dataflow.core.origin import Origin
from dataflow.ir.builder import Builder
from dataflow.ir.nodes import Computation, Node
from dataflow.ir.patterns import op, rule
from dataflow.ir.rewriter import rewrite
from dataflow.primitives import elementwise as each
from dataflow.primitives.boundary import FirstOf
from dataflow.primitives.movement import Reshape, Slice
from dataflow.support.symbolic.size import varies
from placement.strategies.servers.roles import descendants


class Arrivals:
    def __init__(self, rows: Mapping[int, int], needed: int, origin: Origin) -> None:
        """`rows` has each worker's rows of the batch."""
        self._rows = rows
        first = FirstOf(tuple(rows), needed)
        self._node = Node(first, (), first.infer(), origin, 0)
        self._came: dict[tuple[int | None, int], Node] = {}

    def or_else(self, emit: Builder, value: Node, fill: object) -> Node:
        """A worker's value, or `fill` if that worker was dropped."""
        assert value.device is not None
        other = emit.constant(np.array(fill, value.type.dtype.dtype))
        return emit(each.Select(), self._has_come(emit, value.device), value, other)

    def rescaled(self, emit: Builder, total: Node) -> Node:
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

    def awaited(self, computation: Computation) -> Computation:
        """The same step, waiting for the first workers to have computed all their part."""
        nodes = computation.nodes
        later = descendants([self._node, *nodes], lambda node: node is self._node)
        given = (
            x for node in nodes if node in later for x in node.inputs if x.device in self._rows
        )
        waiting = self._node.reading(tuple(dict.fromkeys(given)))
        ordered = sorted((self._node, *nodes), key=later.__contains__)
        wait = rule(op(FirstOf))(lambda emit, _: emit.add(waiting))
        return rewrite(replace(computation, nodes=tuple(ordered)), wait)

    def _has_come(self, emit: Builder, worker: int) -> Node:
        if (emit.device, worker) not in self._came:
            place = list(self._rows).index(worker)
            flag = Slice(((place, place + 1, 1),)).lower(emit, self._node)
            self._came[emit.device, worker] = Reshape(()).lower(emit, flag)
        return self._came[emit.device, worker]
