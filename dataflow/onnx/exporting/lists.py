"""Rules for lists, each of which becomes one tensor with a row for each position."""

from __future__ import annotations

from typing import Any

import numpy as np

from dataflow.core.shapes import Size
from dataflow.onnx.exporting.movement import padded, shape_of, sliced
from dataflow.onnx.exporting.table import rule
from dataflow.onnx.exporting.writer import UnexportableError, Value, Writer
from dataflow.primitives import lists


def _at_least(items: Value, count: Size, row_shape: Value | None) -> Value:
    """A list that is still empty takes the rows' shape here. Unequal rows fail in the runtime."""
    w = items.writer
    length = w("Gather", w("Shape", items, dtype=np.int64), 0)
    if row_shape is not None:
        items = items.reshaped(w("Concat", w.vector([length]), row_shape, axis=0))
    return padded(items, [(0, w.larger(count - length, 0))])


def _fixed_shape(w: Writer, type: Any) -> Value | None:
    return w.vector(type.shape) if type.is_fixed else None


@rule(lists.NewList)
def _new(w: Writer, new: lists.NewList) -> Value:
    if getattr(new.type, "depth", 1) > 1:
        raise UnexportableError("ONNX has no lists of lists.")
    return w.value(np.zeros([0] * (1 + len(new.type.shape or ()))), new.type.dtype.dtype)


@rule(lists.Unstack, lists.Bounded)
def _same(w: Writer, _: Any, x: Value, *others: Value) -> Value:
    return x


@rule(lists.Put)
def _put(w: Writer, _: Any, items: Value, position: Value, element: Value | None = None) -> Value:
    if element is None:
        raise UnexportableError("It removes an element from a list.")
    row = position.cast(np.int64)
    items = _at_least(items, row + 1, shape_of(element))
    return w("ScatterND", items, row.reshaped([1, 1]), element.unsqueezed(0))


@rule(lists.Take)
def _take(
    w: Writer, take: lists.Take, items: Value, position: Value, like: Value | None = None
) -> Value:
    row = position.cast(np.int64)
    if items.shape is None:
        items = _at_least(items, row + 1, shape_of(like) if like else _fixed_shape(w, take.type))
    return w("Gather", items, row)


@rule(lists.Stack)
def _stack(w: Writer, stack: lists.Stack, items: Value, like: Value | None = None) -> Value:
    rows = _at_least(items, stack.count, _fixed_shape(w, stack.element))
    return sliced(rows, [(None, stack.count, 1)])
