"""Running totals along one axis."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from dataflow.core import shapes
from dataflow.core.shapes import TensorType
from dataflow.core.tensor import Tensor
from dataflow.primitives import elementwise as each
from dataflow.primitives.base import Emit, Sharding, axis_by_axis, require_kinds
from dataflow.primitives.elementwise import select
from dataflow.primitives.movement import Pad, Slice, sizes_of, spans_along
from dataflow.primitives.standalone import Standalone

if TYPE_CHECKING:
    from dataflow.ir.nodes import Node
    from dataflow.primitives.batching import Batch, Operand

# A kernel may cut the axis into chunks of at least this length, and scan their totals in turn.
SHORTEST_CHUNK = 32

_UFUNCS = {"sum": np.add, "product": np.multiply, "logsumexp": np.logaddexp}


@dataclass(frozen=True)
class Scan(Standalone):
    """The sum, product or log-sum-exp of the elements up to each position along `axis`.

    A "recurrence" takes two operands, and gives y[i] = a[i] * y[i - 1] + b[i], with y[0] = b[0].
    It is the gradient of the last two and of itself. With `exclusive`, each result leaves out its
    own element; with `reverse`, the scan starts at the far end.
    """

    of: Literal["sum", "product", "logsumexp", "recurrence"]
    axis: int
    exclusive: bool = False
    reverse: bool = False

    @property
    def kind(self) -> str:
        return f"cumulative_{self.of}"

    def infer(self, *operands: TensorType) -> TensorType:
        require_kinds("iuf" if self.of in ("sum", "product") else "f", *operands)
        result = operands[0].with_shape(shapes.merge(operands[0].shape, operands[-1].shape))
        if result.shape is not None:
            shapes.normal_axis(self.axis, result.rank)
        return result

    def evaluate(self, *operands: np.ndarray) -> Any:
        dtype, order = operands[0].dtype, slice(None, None, -1 if self.reverse else 1)
        wide = np.float64 if dtype.kind == "f" else dtype
        lines = [np.moveaxis(x, self.axis, 0)[order].astype(wide) for x in operands]
        if self.of == "recurrence":
            factors, totals = lines
            for position in range(1, len(totals)):
                totals[position] += factors[position] * totals[position - 1]
        else:
            totals = _UFUNCS[self.of].accumulate(lines[0], 0, wide)
        if self.exclusive:
            totals = np.roll(totals, 1, 0)
            totals[0] = {"product": 1, "logsumexp": -np.inf}.get(self.of, 0)
        return np.moveaxis(totals[order], 0, self.axis).astype(dtype)

    def gradients(
        self, wanted: Sequence[int], grad: Tensor, result: Tensor, *operands: Tensor
    ) -> list[Tensor | None]:
        x = operands[0]
        if self.of == "sum":
            return [replace(self, reverse=not self.reverse)(grad)]
        back = Scan("recurrence", self.axis, reverse=not self.reverse)
        if self.exclusive:
            grad = self._shifted(grad, later=True)
        if self.of == "product":
            before = result if self.exclusive else replace(self, exclusive=True)(x)
            return [before * back(self._shifted(x, later=True), grad)]
        total = replace(self, exclusive=False)(*operands) if self.exclusive else result
        if self.of == "logsumexp":
            # Each weight is a quotient of two sums and at most one, so that none overflows.
            kept = _weight(result if self.exclusive else replace(self, exclusive=True)(x), total)
            return [_weight(x, total) * back(self._shifted(kept, later=True), grad)]
        reaching = back(self._shifted(x, later=True), grad)
        return [reaching if i else reaching * self._shifted(total, later=False) for i in wanted]

    def vmap(self, batch: Batch, *operands: Any) -> Operand | None:
        return batch.along_axis(self, operands)

    def _shifted(self, x: Tensor, *, later: bool) -> Tensor:
        """At each position, the element scanned just after it, or just before it, or else zero."""
        rank = x._type.rank
        axis = self.axis % rank
        parts = spans_along(rank, axis, 1, None), spans_along(rank, axis, None, -1)
        source, target = parts if later != self.reverse else parts[::-1]
        return Pad(target, sizes_of(x))(Slice(source)(x))

    def flops(self, result: TensorType, *operands: TensorType) -> int:
        return result.size * (60 if self.of == "logsumexp" else 4)

    def scratch_bytes(self, result: TensorType, *operands: TensorType) -> int:
        """Two numbers for each chunk, each chunk of those, and so on."""
        length = result.shape[self.axis]
        lines, chunks = result.size // length, 0
        while length > SHORTEST_CHUNK:
            length = -(-length // SHORTEST_CHUNK)
            chunks += length
        return 2 * lines * chunks * result.dtype.size

    def shardings(self, result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
        return axis_by_axis(result, len(operands), but=[self.axis])

    def lower(self, emit: Emit, *operands: Node) -> Node:
        return emit(replace(self, axis=self.axis % operands[0].type.rank), *operands)


def _weight(part: Tensor, total: Tensor) -> Tensor:
    """exp(part - total), and zero where the total is of nothing."""
    is_empty = each.equal(total, total._like(-np.inf))
    return each.exp(part - select(is_empty, 0, total))
