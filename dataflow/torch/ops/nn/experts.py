"""The grouped product of a mixture of experts: each run of rows meets its own matrix.

The runs' lengths are data. Each is padded to whole blocks, of a size at which there are never over
twice as many blocks as experts. One batched product then does at most twice the needed arithmetic.
"""

from __future__ import annotations

from typing import Any

from dataflow.core.tensor import Tensor
from dataflow.ops.arrays import pad
from dataflow.ops.indexing.positions import as_position, counted, merged, wide
from dataflow.ops.sizes import larger
from dataflow.primitives import elementwise as each
from dataflow.primitives.elementwise import select
from dataflow.primitives.indexing import Gather
from dataflow.primitives.matmul import MatMul
from dataflow.primitives.movement import sizes_of
from dataflow.primitives.scan import Scan
from dataflow.primitives.sorting import Search
from dataflow.torch.ops.nn.gradients import applied, pulled_back
from dataflow.torch.registry import Call, converts

_take = Gather(0).densely


def _grouped(rows: Tensor, matrices: Tensor, offsets: Tensor) -> list[Tensor]:
    """`offsets` is where each run ends. Rows after the last give zeros."""
    count, experts = sizes_of(rows)[0], sizes_of(matrices)[0]
    size, ends = larger(-(-count // experts), 1), wide(offsets)
    starts = pad(ends, [(1, 0)])[:-1]
    needed = each.floor_divide(ends - starts + (size - 1), as_position(size))
    last_blocks = Scan("sum", 0)(needed)
    # What takes one of an expert's rows to its place among the blocks' rows.
    shifts = (last_blocks - needed) * size - starts

    blocks, numbers = counted(2 * experts - 1), counted(count)
    owners = Search(inclusive=True)(last_blocks, blocks)
    sources = (blocks * size - _take(shifts, owners))[:, None] + counted(size)
    is_filled = (sources < _take(ends, owners)[:, None])[..., None]
    products = MatMul()(select(is_filled, _take(rows, sources), 0), _take(matrices, owners))
    places = numbers + _take(shifts, Search(inclusive=True)(ends, numbers))
    return [select((numbers < ends[-1])[:, None], _take(merged(products, 0, 2), places), 0)]


# `transformers` calls these in place of `torch._grouped_mm` whenever it is traced in float32.
@converts("transformers::grouped_mm_fallback")
def grouped(call: Call, *operands: Tensor) -> Tensor:
    return applied(_grouped, *operands)[0]


@converts("transformers::grouped_mm_fallback_backward")
def grouped_backward(call: Call, rows: Tensor, matrices: Tensor, ends: Tensor, grad: Tensor) -> Any:
    return pulled_back(_grouped, rows, matrices, ends, grads=[grad], wanted=[True, True])
