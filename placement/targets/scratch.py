"""The device memory that matrix products and convolutions use beside their operands.

The planner reserves it before any schedule is chosen, so the limits are set here, and the kernel
generators keep within them.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from dataflow.core.shapes import TensorType
from dataflow.primitives.convolution import Conv, ConvFilterGrad, ConvInputGrad
from dataflow.primitives.matmul import MatMul
from dataflow.primitives.pooled import PooledInputGrad

if TYPE_CHECKING:
    from placement.fusion.kernel import Instruction, Kernel
    from placement.topology import Device

# A shorter sum is done sooner than a second launch could add up its splits.
_SHORTEST_SPLIT_SUM = 1024
_SHORTEST_SPLIT = 256
_MOST_SPLITS = 256
# This many sums at once, 16 to a work-item, keep a large GPU busy.
_ENOUGH_SUMS = 1 << 20
# The elements of a sparse operand that are searched for non-zeros at a time.
MOST_LISTED = 1 << 20
# The most sums that a list of non-zeros adds to at once: sixteen registers, less two.
MOST_RUN_VECTORS = 14


def contraction_scratch_bytes(kernel: Kernel, device: Device) -> int:
    """An upper bound under either schedule. It is 0 for a kernel that holds no contraction."""
    return max((_scratch_bytes(kernel, step) for step in kernel.body), default=0)


def most_splits(result: TensorType, inner: int, *operands: TensorType) -> int:
    """Into how many splits a sum of `inner` terms may be cut, each with its own copy of `result`.

    The copies never take more than a quarter of the operands' memory.
    """
    if inner < _SHORTEST_SPLIT_SUM:
        return 1
    room = min(_ENOUGH_SUMS, sum(operand.size for operand in operands) // 4)
    return max(1, min(inner // _SHORTEST_SPLIT, room // result.size, _MOST_SPLITS))


def most_packed_columns(columns: int) -> int:
    """How wide a copy of the filters may be, once padded to whole panels of vectors."""
    panel = 16 if columns <= 16 else 32 if columns <= 32 else 64
    return -(-columns // panel) * panel


def suits_winograd(channels: int, columns: int, itemsize: int) -> bool:
    """Whether the products outweigh the transforms, and a few patches fit a work-item's stack."""
    return min(channels, columns) >= 12 and channels * itemsize <= 4096


def _scratch_bytes(kernel: Kernel, step: Instruction) -> int:
    primitive, result = step.primitive, step.type
    if not isinstance(primitive, MatMul | Conv | ConvInputGrad | ConvFilterGrad):
        return 0
    operands = [kernel.type_of(value) for value in step.operands]
    if isinstance(primitive, Conv | ConvInputGrad):
        inner = operands[1].size // result.shape[3]
        copied = _packed_bytes(primitive, result, *operands[:2])
    else:
        inner, copied = primitive.flops(result, *operands) // (2 * result.size), 0
    if isinstance(primitive, MatMul) and primitive.sparse is not None:
        # Each has its value and a byte for its place, and each list has a byte for its length.
        copied = min(operands[primitive.sparse].size, MOST_LISTED) * (result.dtype.size + 2)
    splits = most_splits(result, inner, *operands)
    return max(copied, splits * result.nbytes if splits > 1 else 0)


def _packed_bytes(
    primitive: Conv | ConvInputGrad, result: TensorType, source: TensorType, filters: TensorType
) -> int:
    """The size of a CPU's copy of the filters."""
    channels = (source if isinstance(primitive, Conv) else result).shape[3]
    groups, itemsize = channels // filters.shape[2], result.dtype.size
    columns = result.shape[3] // groups
    if 1 < groups == channels:
        return 0
    if isinstance(primitive, PooledInputGrad):
        height, width, _, outputs = filters.shape
        # A row of taps is padded to whole vectors, and then to equal panels of them.
        run = width * columns + 16
        return height * outputs * (run + run // (MOST_RUN_VECTORS // 2) + 32) * itemsize
    packed = filters.nbytes // columns * most_packed_columns(columns)
    if _may_transform(primitive, result, source, filters):
        return packed // 9 * 16 + most_packed_columns(columns) * itemsize
    return packed


def rereads_filters(kernel: Kernel) -> bool:
    """Whether it needs its filters after packing them: Winograd's method may take the plain sum."""
    return any(
        _may_transform(step.primitive, step.type, *map(kernel.type_of, step.operands[:2]))
        for step in kernel.body
        if isinstance(step.primitive, Conv | ConvInputGrad)
    )


def _may_transform(
    primitive: Conv | ConvInputGrad, result: TensorType, source: TensorType, filters: TensorType
) -> bool:
    channels = (source if isinstance(primitive, Conv) else result).shape[3]
    return (
        filters.shape[:3] == (3, 3, channels)
        and primitive.window.strides == primitive.window.dilations == (1, 1)
        and suits_winograd(source.shape[3], result.shape[3], result.dtype.size)
    )
