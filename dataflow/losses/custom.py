"""Calls a user's loss or metric, and refuses to broadcast one row's label against other rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from dataflow.core.tensor import Operation, Tensor
from dataflow.errors import BadTypeError, BadValueError
from dataflow.ops.arrays import expand_dims, squeeze
from dataflow.ops.math import cast
from dataflow.primitives import elementwise
from dataflow.support import nest

T = TypeVar("T")


def paired(function: Callable[[Any, Any], T], y_true: Any, y_pred: Any) -> T:
    """`function(y_true, y_pred)`, where each is a tensor or nested tensors.

    The labels go in as they are, since the function may see to their shape itself. If it cannot
    take them so, or would compare each row with all the others, they take the predictions' form.
    """
    labels, predictions = nest.flatten(y_true), nest.flatten(y_pred)
    is_pairs = len(labels) == len(predictions)
    if not is_pairs or not all(isinstance(x, Tensor) and x.shape for x in labels + predictions):
        return function(y_true, y_pred)
    graph, errors = predictions[0].graph, []
    for form in _forms(labels, predictions):
        first, discard = len(graph._operations), graph._undo_effects()
        try:
            result = function(nest.pack_as(y_true, form), y_pred)
            _require_rows_to_meet(graph._operations[first:], form, predictions)
            return result
        except (BadValueError, BadTypeError) as error:
            discard()
            errors.append(error)
    if all(a.shape == b.shape for a, b in zip(labels, predictions, strict=True)):
        # Given one shape, only a function that means to can pair every two rows.
        return function(y_true, y_pred)
    raise errors[0]


def _forms(labels: list[Tensor], predictions: list[Tensor]) -> Iterator[list[Tensor]]:
    yield labels
    yield (reshaped := list(map(_with_or_without_column, labels, predictions)))
    for form in (labels, reshaped):
        if any(a.dtype is not b.dtype for a, b in zip(form, predictions, strict=True)):
            yield [cast(a, b.dtype) for a, b in zip(form, predictions, strict=True)]


def _with_or_without_column(labels: Tensor, predictions: Tensor) -> Tensor:
    if labels._type.rank == predictions._type.rank - 1:
        return expand_dims(labels, -1)
    is_column = labels._type.rank > 1 and labels.shape[-1] == 1
    return squeeze(labels, -1) if is_column else labels


def _require_rows_to_meet(
    ops: Sequence[Operation], labels: list[Tensor], predictions: list[Tensor]
) -> None:
    """Broadcasting lines axes up from the last, so rows meet rows only where the ranks agree."""
    of_labels, of_predictions, rows = (
        set(labels),
        set(predictions),
        next(iter(predictions[0]._type.shape), 1),
    )
    for op in ops:
        if isinstance(op._primitive, elementwise.Elementwise):
            ours = [x for x in op.inputs if x in of_predictions]
            theirs = [x for x in op.inputs if x in of_labels and x not in of_predictions]
            for a, b in ((a, b) for a in theirs for b in ours if _cross(a, b, rows)):
                raise BadValueError(
                    f"{op._origin} would compare each row of the labels, {a._type}, with every row "
                    f"of the predictions, {b._type}. Give the two one rank."
                )
        for derived in (of_labels, of_predictions):
            if not derived.isdisjoint(op.inputs):
                derived.update(op.outputs)


def _cross(a: Tensor, b: Tensor, rows: int | None) -> bool:
    shorter, longer = sorted((list(x._type.shape or ()) for x in (a, b)), key=len)
    if not 0 < len(shorter) < len(longer) or not shorter[0] == longer[0] == rows != 1:
        return False
    # A matrix of every pair of rows is meant to meet a vector of them.
    return longer[-len(shorter)] != rows or (len(shorter) > 1 and longer[-1] == 1)
