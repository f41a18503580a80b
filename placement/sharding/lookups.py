"""Lookups in a table that is split by the very axis that they index, as a vocabulary is.

A piece gives the rows that it has and zeros for the others, so the pieces' results add up to the
lookup's. In the gradient, each piece drops the updates that are not its own.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from dataflow import dtypes
from dataflow.core.shapes import Size
from dataflow.ir.builder import Builder
from dataflow.ir.nodes import Node
from dataflow.primitives import elementwise as each
from dataflow.primitives.base import Sharding
from dataflow.primitives.indexing import Gather, ScatterAdd
from dataflow.primitives.movement import Reshape
from placement.sharding.layouts import Split


def shardings_of(node: Node) -> Iterator[Sharding]:
    """The primitive's own, and then that by the indexed axis."""
    primitive = node.primitive
    yield from primitive.shardings(node.type, *node.operand_types)
    if isinstance(primitive, Gather) and node.type.dtype is not dtypes.bool:
        yield Sharding((primitive.axis, None), each.add)
    elif isinstance(primitive, ScatterAdd):
        yield Sharding((None, None), primitive.axis)


def piece_of_lookup(
    emit: Builder,
    gather: Gather,
    split: Split,
    piece: int,
    table: Node,
    indices: Node,
    offset: Node | None = None,
) -> Node:
    """The piece begins later than the split says, by any `offset`."""
    # An index out of range reads the nearest row of the whole table.
    rows = emit(each.maximum, each.Cast(dtypes.int64).lower(emit, indices), emit.scalar_of(0))
    rows = emit(each.minimum, rows, emit.scalar_of(split.bounds[-1] - 1))
    rows = counted_from(emit, rows, split.bounds[piece])
    rows = emit(each.subtract, rows, offset) if offset else rows
    is_before = emit(each.less, rows, emit.scalar_of(split.length(piece)))
    is_own = emit(each.logical_and, emit(each.less, emit.scalar_of(-1), rows), is_before)
    sizes, batch = indices.type.shape, gather.batch
    before, after = (1,) * (gather.axis - batch), (1,) * (table.type.rank - gather.axis - 1)
    is_own = Reshape((*sizes[:batch], *before, *sizes[batch:], *after)).lower(emit, is_own)
    zero = emit.constant(np.zeros((), table.type.dtype.dtype))
    return emit(each.Select(), is_own, emit(gather, table, rows), zero)


def piece_of_table(
    emit: Builder, scatter: ScatterAdd, split: Split, piece: int, updates: Node, indices: Node
) -> Node:
    rows = counted_from(emit, indices, split.bounds[piece])
    return emit(replace(scatter, length=split.length(piece)), updates, rows)


def counted_from(emit: Builder, indices: Node, start: Size) -> Node:
    return emit(each.subtract, each.Cast(dtypes.int64).lower(emit, indices), emit.scalar_of(start))
