"""The roofline model: how long arithmetic and memory traffic take on a device."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean

from dataflow import dtypes
from dataflow.core.shapes import TensorType
from dataflow.ir.fused import Fused
from dataflow.ir.nodes import Node
from dataflow.primitives.base import Primitive
from dataflow.primitives.indexing import Gather
from dataflow.primitives.matmul import MatMul
from dataflow.primitives.movement import Slice
from dataflow.support.symbolic.example import estimating
from dataflow.support.symbolic.size import estimate
from placement.fusion.kernel import CONTRACTIONS, PRODUCTS
from placement.targets import winograd
from placement.topology import Device, Rates, Topology

# A few small NumPy calls.
_HOST_CALL_SECONDS = 8e-6
# A cache fetches a line before it writes there, so only writing over what was just read is free.
WRITE_WEIGHT = 2
_LANES = 16


@dataclass(slots=True)
class Work:
    """What a kernel does, in the units that a device's rates measure."""

    launches: int = 1
    product_flops: float = 0
    # Of convolutions: those that take Winograd's method or skip a pool's zeros, and the others.
    convolution_flops: float = 0
    direct_flops: float = 0
    # Of products and convolutions whose operands are bfloat16.
    bfloat16_flops: float = 0
    elementwise_flops: float = 0
    nbytes: float = 0

    def add(self, primitive: Primitive, result: TensorType, *operands: TensorType) -> None:
        flops = estimate(primitive.flops(result, *operands))
        if not isinstance(primitive, PRODUCTS):
            self.elementwise_flops += flops
            return
        if isinstance(primitive, MatMul) and result.rank > 1:
            flops *= _ragged(*map(estimate, result.shape[-2:]))
        if any(operands[at].dtype is dtypes.bfloat16 for at in primitive.multiplicands):
            self.bfloat16_flops += flops
        elif isinstance(primitive, MatMul | Fused):
            self.product_flops += flops
        elif _has_shortcut(primitive, result, *operands):
            self.convolution_flops += flops
        else:
            self.direct_flops += flops

    def seconds(self, rates: Rates) -> float:
        # Elementwise arithmetic hides behind the reads, or they behind it.
        streaming = self.elementwise_flops / rates.elementwise_flops
        return (
            self.launches * rates.launch_seconds
            + self.product_flops / rates.flops
            + self.convolution_flops / rates.convolution_flops
            + self.direct_flops / min(rates.convolution_flops, rates.flops)
            + self.bfloat16_flops / (rates.flops * rates.bfloat16_speed)
            + max(streaming, self.nbytes / rates.bytes_per_second)
        )


def _ragged(rows: int, columns: int) -> float:
    """A tile computes whole vectors, along the longer side if the other is too narrow for one."""
    length = max(columns if columns >= _LANES else max(rows, columns), 1)
    return -(-length // _LANES) * _LANES / length


@estimating()
def _has_shortcut(primitive: Primitive, result: TensorType, *operands: TensorType) -> bool:
    """Each method that does less than the plain sum has a primitive of its own."""
    return type(winograd.chosen(primitive, result, *operands)) not in CONTRACTIONS


def arithmetic_seconds(node: Node, rates: Rates) -> float:
    """Launches and reads aside, since most nodes will share a kernel."""
    work = Work(launches=0)
    work.add(node.primitive, node.type, *node.operand_types)
    return work.seconds(rates)


def outweighs_factors(node: Node) -> bool:
    """Whether it is a product that is larger than its operands, as a wide layer's gradient is."""
    is_product = isinstance(node.primitive, MatMul)
    return is_product and estimate(node.type.nbytes - sum(x.nbytes for x in node.operand_types)) > 0


def bytes_read(primitive: Primitive, result: TensorType, operand: TensorType) -> int:
    """A lookup or a slice reads no more of its operand than it gives."""
    if isinstance(primitive, Gather | Slice):
        return min(operand.nbytes, result.nbytes)
    return operand.nbytes


def op_factor(ops: Iterable[str], topology: Topology) -> float:
    """How much slower than the rates say a kernel of these ops has proved to be."""
    factors = topology.op_factors
    return fmean([factors[op] for op in ops if op in factors] or [1.0]) if factors else 1.0


def staging_seconds(device: Device, nbytes: float) -> float:
    """Getting a tensor from the device to the host's memory, or back."""
    if device.uses_host_memory or not nbytes:
        return 0.0
    return device.rates.drain_seconds + nbytes / device.rates.staging_bytes_per_second


def host_seconds(device: Device, nbytes: float) -> float:
    fixed = _HOST_CALL_SECONDS + device.rates.drain_seconds
    return fixed + staging_seconds(device, nbytes) + nbytes / Rates.bytes_per_second
