"""The device memory that a kernel uses beside its operands and results.

The planner reserves it before a driver is known, so the limits are set here, and the kernel
generators keep within them.
"""

from __future__ import annotations

from dataflow.core.shapes import TensorType
from dataflow.ir.fused import Fused
from dataflow.primitives.convolution import Conv, ConvInputGrad
from dataflow.primitives.matmul import MatMul
from dataflow.primitives.reduction import ArgReduce, Reduce
from dataflow.primitives.standalone import Standalone
from dataflow.support.symbolic.arithmetic import deferred, larger, surely_less
from dataflow.support.symbolic.size import varies
from placement.fusion.kernel import CONTRACTIONS, Instruction, Kernel
from placement.targets import winograd
from placement.targets.pooled import PooledInputGrad
from placement.targets.sparsity import SparseMatMul

# A shorter sum is done sooner than a second launch could add up its partial sums.
_SHORTEST_SPLIT_SUM = 1024
_SHORTEST_SPLIT = 256
_SHORTEST_ROW_SPLIT = 64
_MOST_SPLITS = 256
_CACHED_BYTES = 1 << 20
# By schedule, how many partial sums are ever of use. A large GPU's tiles hold half as many at once.
_ENOUGH_SUMS = {"cpu": 1 << 20, "gpu": 1 << 23}


def scratch_bytes(kernel: Kernel, schedule: str = "gpu") -> int:
    """The most device memory that the kernel uses beside its inputs and outputs.

    What a GPU's schedule is given is enough for either.
    """
    if own := kernel.find(Standalone):
        step = own[1]
        operands = map(kernel.type_of, step.operands)
        if isinstance(step.primitive, Fused):
            wanted = frozenset(kernel.fused_results)
            return deferred(_fused_bytes, step.primitive, wanted, *operands)
        return deferred(_standalone_bytes, step.primitive, step.type, *operands)
    if sizes := [step.type.nbytes for _, step in kernel.find_all(Reduce, ArgReduce)]:
        # Beside each part's position goes the value found there.
        each = sum(sizes) * (2 if kernel.find(ArgReduce) else 1)
        return deferred(_partial_bytes, most_parts(kernel), each)
    found = kernel.find(*CONTRACTIONS)
    return _contraction_bytes(kernel, found[1], schedule) if found else 0


def most_parts(kernel: Kernel) -> int:
    """Into how many parts a reduction may be split, so that few results still fill a device."""
    found = kernel.find(Reduce, ArgReduce)
    if found is None:
        return 1
    results = found[1].type.size
    length = kernel.type_of(found[1].operands[0]).size // results
    return 1 if surely_less(length, 1024) else deferred(_most_parts, results, length, least=1)


def _most_parts(results: int, length: int) -> int:
    return max(min(256, length // 512, (1 << 18) // results), 1)


def most_splits(schedule: str, result: TensorType, inner: int, *operands: TensorType) -> int:
    """The largest split-K factor for `inner` terms. Each split has its own copy of `result`.

    The copies never take more than a quarter of the operands' memory.
    """
    if surely_less(inner, _SHORTEST_SPLIT_SUM):
        return 1
    sizes = result.size, inner, sum(x.size for x in operands)
    return deferred(_most_splits, _ENOUGH_SUMS[schedule], *sizes, least=1)


def most_row_splits(result: TensorType, inner: int) -> int:
    """The same on a CPU, for one row times a matrix too large to stay in a core's own cache."""
    if varies(result.size) or varies(inner) or result.size != result.shape[-1]:
        return 1
    is_streamed = inner * result.nbytes > _CACHED_BYTES
    return max(1, min(inner // _SHORTEST_ROW_SPLIT, _MOST_SPLITS)) if is_streamed else 1


def _most_splits(enough: int, results: int, inner: int, operands: int) -> int:
    if inner < _SHORTEST_SPLIT_SUM:
        return 1
    room = min(enough, operands // 4)
    return max(1, min(inner // _SHORTEST_SPLIT, room // results, _MOST_SPLITS))


def _partial_bytes(parts: int, each: int) -> int:
    return parts * each if parts > 1 else 0


def _standalone_bytes(primitive: Standalone, result: TensorType, *operands: TensorType) -> int:
    return primitive.scratch_bytes(result, *operands)


def _fused_bytes(primitive: Fused, wanted: frozenset[int], *operands: TensorType) -> int:
    return primitive.working_bytes(wanted, *operands)


def most_packed_columns(columns: int) -> int:
    """How wide a copy of the filters may be, once padded to whole panels of vectors."""
    panel = 16 if columns <= 16 else 32 if columns <= 32 else 64
    return -(-columns // panel) * panel


def _contraction_bytes(kernel: Kernel, step: Instruction, schedule: str) -> int:
    primitive, result = step.primitive, step.type
    operands = [kernel.type_of(value) for value in step.operands]
    if isinstance(primitive, Conv | ConvInputGrad):
        inner = operands[1].size // result.shape[3]
        copied = _packed_bytes(primitive, result, *operands[:2])
    else:
        inner = primitive.flops(result, *operands) // (2 * result.size)
        copied = primitive.list_bytes(*operands) if isinstance(primitive, SparseMatMul) else 0
    splits = most_splits(schedule, result, inner, *operands)
    if isinstance(primitive, MatMul):
        splits = larger(splits, most_row_splits(result, inner))
    return larger(copied, deferred(_partial_bytes, splits, result.nbytes))


def _packed_bytes(
    primitive: Conv | ConvInputGrad, result: TensorType, source: TensorType, filters: TensorType
) -> int:
    """The size of a CPU's copy of the filters."""
    if isinstance(primitive, PooledInputGrad):
        return primitive.packed_bytes(filters)
    channels = (source if isinstance(primitive, Conv) else result).shape[3]
    groups = channels // filters.shape[2]
    if 1 < groups == channels:
        return 0
    columns = result.shape[3] // groups
    rows = filters.size // columns
    if isinstance(primitive, winograd.Winograd):
        rows = winograd.packed_rows(rows)
    return rows * most_packed_columns(columns) * result.dtype.size
