"""Rules for gathers, scatters, sorts and selections."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dataflow.core import shapes
from dataflow.core.shapes import Size
from dataflow.dtypes import kind_of
from dataflow.onnx.exporting.table import rule, working
from dataflow.onnx.exporting.writer import Value, Writer
from dataflow.ops.indexing.selection import Distinct, NonZero
from dataflow.primitives import elementwise as each
from dataflow.primitives.indexing import Gather, Scatter, ScatterAdd
from dataflow.primitives.sorting import ArgSort, Search

_COMBINED = {
    None: "none",
    each.add: "add",
    each.subtract: "add",
    each.multiply: "mul",
    each.divide: "mul",
    each.maximum: "max",
    each.minimum: "min",
}


def _blocks(sizes: Sequence[Size], batch: int, start: int, stop: int) -> list[Size]:
    """Four sizes: the shared axes, those before `start`, those up to `stop`, and the rest."""
    parts = sizes[:batch], sizes[batch:start], sizes[start:stop], sizes[stop:]
    return [math.prod(part[1:], start=part[0]) if part else 1 for part in parts]


def scattered(table: Value, updates: Value, rows: Value, blocks: Sequence[Size], how: str) -> Value:
    """A table of four axes, with updates that have the sizes `blocks` put along its third."""
    places = rows.reshaped([blocks[0], 1, blocks[2], 1]).expanded(blocks)
    operands = working(table, moves=True), places, working(updates, moves=True).reshaped(blocks)
    return table.writer("ScatterElements", *operands, axis=2, reduction=how).cast(table.dtype)


def _dropping(
    table: Value, length: Size, updates: Value, rows: Value, blocks: Sequence[Size], how: str
) -> Value:
    """The same, with a spare row that takes the updates that are out of range."""
    w = table.writer
    spare = w.value(0, table.dtype).expanded([*blocks[:2], 1, blocks[3]])
    rows = w.where((rows >= 0) & (rows < length), rows, length)
    longer = scattered(w("Concat", table, spare, axis=2), updates, rows, blocks, how)
    return w("Slice", longer, *(w.vector([n]) for n in (0, -1, 2)))


def gathered(w: Writer, gather: Gather, table: Value, indices: Value, *, clamps: bool) -> Value:
    rows = indices.cast(np.int64)
    if clamps:
        rows = w("Max", w("Min", rows, table.sizes[gather.axis] - 1), 0)
    if not gather.batch:
        return w("Gather", table, rows, axis=gather.axis)
    blocks = _blocks(table.sizes, gather.batch, gather.axis, gather.axis + 1)
    own = indices.sizes[gather.batch :]
    count = math.prod(own)
    places = rows.reshaped([blocks[0], 1, count, 1]).expanded(shapes.replaced(blocks, 2, count))
    found = w("GatherElements", table.reshaped(blocks), places, axis=2)
    return found.reshaped(shapes.replaced(table.sizes, gather.axis, *own))


@rule(Gather)
def _gather(w: Writer, gather: Gather, table: Value, indices: Value) -> Value:
    return gathered(w, gather, table, indices, clamps=True)


@rule(ScatterAdd)
def _scatter_add(w: Writer, scatter: ScatterAdd, updates: Value, indices: Value) -> Value:
    sizes, axis, length = updates.sizes, scatter.axis, scatter.length
    stop = axis + indices.rank - scatter.batch
    blocks = _blocks(sizes, scatter.batch, axis, stop)
    zeros = w.value(0, updates.dtype).expanded(shapes.replaced(blocks, 2, length))
    table = _dropping(zeros, length, updates, indices.cast(np.int64), blocks, "add")
    return table.reshaped([*sizes[:axis], length, *sizes[stop:]])


@rule(Scatter)
def _scatter(w: Writer, scatter: Scatter, table: Value, updates: Value, indices: Value) -> Value:
    sizes, axis = table.sizes, scatter.axis
    whole = _blocks(sizes, 0, axis, axis + 1)
    blocks = shapes.replaced(whole, 2, math.prod(indices.sizes))
    if scatter.combine is each.subtract:
        updates = 0 - working(updates, moves=True)
    elif scatter.combine is each.divide:
        updates = w("Reciprocal", working(updates))
    rows, how = indices.cast(np.int64) - scatter.start, _COMBINED[scatter.combine]
    return _dropping(table.reshaped(whole), sizes[axis], updates, rows, blocks, how).reshaped(sizes)


@rule(ArgSort)
def _argsort(w: Writer, sort: ArgSort, x: Value) -> Value:
    count, keys = x.sizes[-1] if sort.keep is None else sort.keep, working(x)
    if count == 0:
        return w.value(0).expanded([*x.sizes[:-1], 0])
    if keys.dtype == np.uint64:
        keys = w("BitwiseXor", keys.cast(np.int64), np.iinfo(np.int64).min)
    kept = w.vector([count])
    return w.node("TopK", [keys, kept], [keys.dtype, np.int64], largest=int(sort.descending))[1]


@rule(Search)
def _search(w: Writer, search: Search, rows: Value, values: Value) -> Value:
    held, wanted = working(rows).unsqueezed(-2), working(values).unsqueezed(-1)
    before = held <= wanted if search.inclusive else held < wanted
    if kind_of(rows.dtype) == "f":
        is_last = w("IsNaN", wanted)
        before |= is_last if search.inclusive else is_last & ~w("IsNaN", held)
    return w("ReduceSum", before.cast(np.int32), w.vector([values.rank]), keepdims=0)


@rule(NonZero)
def _nonzero(w: Writer, _: Any, x: Value) -> Value:
    # With a leading axis, a scalar is no special case.
    found = w("NonZero", x.cast(bool).unsqueezed(0), dtype=np.int64)
    return w("Slice", found, w.vector([1]), w.vector([x.rank + 1])).transposed(1, 0)


@rule(Distinct)
def _distinct(w: Writer, distinct: Distinct, x: Value) -> Value:
    keys = x.cast(np.int64) if x.dtype.kind in "biu" else working(x)
    _, *facts = w.node("Unique", [keys], [keys.dtype, *[np.int64] * 3], sorted=0)
    return dict(zip(("firsts", "numbers", "counts"), facts, strict=True))[distinct.fact]
