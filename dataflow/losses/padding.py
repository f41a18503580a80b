"""Rebuilds a user's loss or metric that gives one scalar, so that masked steps do not count."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from dataflow import dtypes
from dataflow.core.tensor import Operation, Tensor
from dataflow.layers.masks import mask_of
from dataflow.losses.scoring import weights_for
from dataflow.ops.math import cast, maximum, where_v2
from dataflow.ops.reductions import reduce_any, reduce_sum
from dataflow.primitives import elementwise
from dataflow.primitives.flow import Compound
from dataflow.primitives.movement import Concat, Pad, Reshape, SizeOf, Slice, Transpose
from dataflow.primitives.reduction import Reduce
from dataflow.primitives.shaping import ExpandDims, Identity, SameShape, Squeeze

# If one of these keeps the size of the first axis, it keeps each row in its place.
_ROW_BY_ROW = (elementwise.Elementwise, Reduce, Squeeze, ExpandDims, Identity, SameShape)
_NEVER_CHOSEN = {elementwise.maximum: -np.inf, elementwise.minimum: np.inf}


def over_unmasked(function: Callable[[], Tensor], y_pred: Tensor) -> Tensor:
    """What `function` gives. If that is a scalar, its reductions skip the masked steps."""
    graph, mask = y_pred.graph, mask_of(y_pred)
    first = len(graph._operations)
    result = function()
    if mask is None or result.shape != ():
        return result
    ops = [op for op in graph._operations[first:] if op.outputs]
    if any(isinstance(op._primitive, Compound) for op in ops):
        return result
    copies: dict[Tensor, Tensor] = {}
    # The masks of tensors that lack the mask's own axes, as when they have been flattened.
    row_masks: dict[Tensor, Tensor] = {}
    # Where steps are unknown, shapes cannot tell the mask's from others, such as a shifted copy's.
    predicted = {y_pred} | _derived(ops, lambda op: y_pred in op.inputs)
    displaced = _derived(ops, lambda op: _displaces_steps(op, mask._type.rank))

    def latest(x: Tensor) -> Tensor:
        return copies.get(x, x)

    def mask_for(op: Operation) -> Tensor | None:
        x, is_total = op.inputs[0], getattr(op._primitive, "axes", ()) is None
        if x in displaced or not (is_total or x in predicted):
            return None
        shape, steps = x._type.shape, mask._type.shape
        return mask if shape and steps and shape[: len(steps)] == steps else row_masks.get(x)

    for op, following in zip(ops, [*ops[1:], None], strict=True):
        primitive, inputs = op._primitive.map_sizes(latest), list(map(latest, op.inputs))
        made, own = op.outputs[0], mask_for(op) if inputs else None
        if own is not None and isinstance(primitive, Reshape) and made._type.shape:
            moved = graph._add(primitive, [_spread(own, inputs[0])])
            row_masks[made] = reduce_any(moved, list(range(1, made._type.rank)))
        elif own is not None and _reduces_steps(op, own):
            kept = _spread(own, inputs[0])
            if isinstance(primitive, Reduce):
                row_masks[made] = _rows_left(kept, primitive)
                if primitive.combine is elementwise.add:
                    inputs = [where_v2(kept, inputs[0], 0)]
                elif primitive.axes is None and made.dtype.is_floating:
                    inputs = [where_v2(kept, inputs[0], _NEVER_CHOSEN.get(primitive.combine, 1))]
            elif primitive == SizeOf(None):
                copies[made] = reduce_sum(cast(kept, dtypes.int64))
                continue
            elif following and _is_mean(op, following):
                copies[made] = maximum(following._primitive(cast(kept, dtypes.int64)), 1)
                continue
        elif isinstance(primitive, _ROW_BY_ROW):
            row_masks.update(
                (made, row_masks[x]) for x in op.inputs if x in row_masks and _keeps_rows(x, made)
            )
        if inputs != list(op.inputs):
            copies[made] = graph._add(primitive, inputs)
    return latest(result)


def _derived(ops: list[Operation], is_source: Callable[[Operation], bool]) -> set[Tensor]:
    """What the sources give, and all that follows from it but by way of a scalar."""
    found: set[Tensor] = set()
    for op in ops:
        if is_source(op) or not found.isdisjoint(op.inputs):
            found.update(x for x in op.outputs if x.shape != ())
    return found


def _displaces_steps(op: Operation, rank: int) -> bool:
    """Whether it cuts, extends or reorders one of the first `rank` axes."""
    primitive = op._primitive
    if isinstance(primitive, Slice):
        return any(span != (None, None, 1) for span in primitive.spans[:rank])
    if isinstance(primitive, Transpose):
        return list(primitive.permutation[:rank]) != list(range(rank))
    if isinstance(primitive, Concat):
        return primitive.axis < rank
    return isinstance(primitive, Pad)


def _spread(mask: Tensor, x: Tensor) -> Tensor:
    """The mask in the shape of `x`."""
    return weights_for(cast(x, dtypes.int64), mask) > 0


def _rows_left(kept: Tensor, reduction: Reduce) -> Tensor:
    """Which rows of a reduction's result have had any step."""
    reduced = Reduce(elementwise.logical_or, reduction.axes)(kept)
    return reduce_any(reduced, list(range(1, reduced._type.rank)))


def _reduces_steps(op: Operation, mask: Tensor) -> bool:
    """Whether it combines, or counts, along one of the mask's axes."""
    if not isinstance(op._primitive, Reduce | SizeOf):
        return False
    axes, rank = op._primitive.axes, op.inputs[0]._type.rank
    return axes is None or any(axis % rank < mask._type.rank for axis in axes)


def _is_mean(size: Operation, following: Operation) -> bool:
    """A mean counts its operand, and then sums it. A size that is used otherwise must stay."""
    primitive = size._primitive
    assert isinstance(primitive, SizeOf)
    is_sum = following._primitive == Reduce(elementwise.add, primitive.axes)
    return is_sum and following.inputs[0] is size.inputs[0]


def _keeps_rows(x: Tensor, made: Tensor) -> bool:
    before, after = x._type.shape, made._type.shape
    return bool(before and after and before[0] == after[0])
