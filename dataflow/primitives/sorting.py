"""Ordering along the last axis, and searching in what is ordered.

Both put NaN after every number, and take the two zeros as equal.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from dataflow import dtypes
from dataflow.core import shapes
from dataflow.core.shapes import Size, TensorType
from dataflow.errors import BadValueError
from dataflow.primitives.base import Emit, Sharding, axis_by_axis, require_kinds
from dataflow.primitives.standalone import Standalone
from dataflow.support.symbolic.arithmetic import deferred

if TYPE_CHECKING:
    from dataflow.ir.nodes import Node
    from dataflow.primitives.batching import Batch, Operand

# Moving one element through one level of a sort, or one step of a search, in additions.
_STEP_COST = 8


def sorting_bytes(x: TensorType) -> int:
    """The scratch memory that sorting takes: two copies of each element's key and position."""
    return 2 * x.size * (max(x.dtype.size, 4) + 4)


def _row_length(x: TensorType) -> Size:
    if x.rank == 0:
        raise BadValueError("It takes a tensor with at least one axis.")
    if (x.shape[-1] or 0) > dtypes.int32.max:
        raise BadValueError(f"An axis of {x.shape[-1]:,} elements is too long for int32 positions.")
    return x.shape[-1]


@dataclass(frozen=True)
class ArgSort(Standalone):
    """The int32 positions of each row's elements in sorted order, or of the first `keep` of those.

    Equal elements stay in their order, in either direction.
    """

    descending: bool = False
    keep: Size = None

    has_sizes = True

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        require_kinds("iuf", x)
        length = _row_length(x)
        (kept,) = shapes.known([length if self.keep is None else self.keep])
        if kept is not None and (kept < 0 or (length is not None and kept > length)):
            raise BadValueError(f"It cannot take {kept} elements from an axis of size {length}.")
        return TensorType(dtypes.int32, (*x.shape[:-1], kept))

    def evaluate(self, *operands: np.ndarray) -> Any:
        (x,) = operands
        if self.descending:
            order = x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1]
        else:
            order = np.argsort(x, kind="stable")
        return order[..., : self.keep]

    def flops(self, result: TensorType, *operands: TensorType) -> int:
        return _STEP_COST * operands[0].size * deferred(int.bit_length, result.shape[-1] + 1)

    def scratch_bytes(self, result: TensorType, *operands: TensorType) -> int:
        return sorting_bytes(operands[0])

    def shardings(self, result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
        return axis_by_axis(result, 1, but=[result.rank - 1])

    def vmap(self, batch: Batch, *operands: Any) -> Operand | None:
        return batch.along_last(self, operands)

    def lower(self, emit: Emit, *operands: Node) -> Node:
        whole = self.keep == operands[0].type.shape[-1]
        return emit(replace(self, keep=None) if whole else self, *operands)


@dataclass(frozen=True)
class Search(Standalone):
    """(sorted rows, values) -> for each value, how many elements of its row come before it.

    With `inclusive`, equal elements count too. The result is int32.
    """

    inclusive: bool = False

    def infer(self, *operands: TensorType) -> TensorType:
        rows, values = operands
        require_kinds("iuf", rows, values)
        for operand in operands:
            _row_length(operand)
        leading = shapes.merge(rows.shape[:-1], values.shape[:-1])
        return TensorType(dtypes.int32, (*leading, values.shape[-1]))

    def evaluate(self, *operands: np.ndarray) -> Any:
        rows, values = (x.reshape(-1, x.shape[-1]) for x in operands)
        side: Any = "right" if self.inclusive else "left"
        found = [row.searchsorted(wanted, side) for row, wanted in zip(rows, values, strict=True)]
        return np.reshape(found, operands[1].shape)

    def flops(self, result: TensorType, *operands: TensorType) -> int:
        return _STEP_COST * result.size * deferred(int.bit_length, operands[0].shape[-1])

    def shardings(self, result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
        yield from axis_by_axis(result, 2, but=[result.rank - 1])
        yield Sharding((None, result.rank - 1), result.rank - 1)

    def vmap(self, batch: Batch, *operands: Any) -> Operand | None:
        return batch.along_last(self, operands)
