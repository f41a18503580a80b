"""Kernels for matrix products, convolutions and their gradients, with a fused epilogue.

geometry      says which product a primitive is, and where its operands lie
cpu, gpu      choose tiles and work-items for any of them, and name a template
cpu_sparse    does the same for a product with many zeros,
cpu_winograd  for a 3 x 3 convolution,
cpu_strips    for one with short sums,
cpu_pooled    for the gradients of one that a max-pool follows,
depthwise     and for one in which each group has one channel
writer        fills the template in, and adds up a sum that was cut into pieces
"""

from __future__ import annotations

from types import ModuleType

from dataflow import limits
from placement.kernel import Kernel
from workers.kernels.contraction import (
    cpu,
    cpu_pooled,
    cpu_sparse,
    cpu_strips,
    cpu_winograd,
    depthwise,
    gpu,
)
from workers.kernels.contraction.geometry import Convolution, FilterGradient, Product
from workers.kernels.contraction.writer import Writer
from workers.kernels.source import Stage, Target


def generate(kernel: Kernel, target: Target) -> tuple[Stage, ...]:
    writer = Writer(kernel, target)
    geometry = writer.geometry
    schedule = cpu if target.schedule == "cpu" else gpu
    if isinstance(geometry, Product):
        sparse = cpu_sparse.product(writer, geometry) if schedule is cpu else None
        return tuple(sparse or schedule.product(writer, geometry))
    patches = geometry.patches
    limits.IMAGE_SIDE.check(max(patches.y.span, patches.x.span), "A convolution's padded image")
    limits.FILTER_WEIGHTS.check(patches.depth, "A convolution's filter")
    if patches.are_plain and not (writer.pooling or geometry.windows):
        return tuple(schedule.product(writer, geometry.as_product()))
    if isinstance(geometry, Convolution):
        return tuple(_method(writer, geometry).convolution(writer, geometry))
    return tuple(_method(writer, geometry).filter_gradient(writer, geometry))


def _method(writer: Writer, geometry: Convolution | FilterGradient) -> ModuleType:
    if geometry.is_depthwise:
        return depthwise
    # Only a CPU is given a convolution with its pool, though it may be told to act as a GPU.
    if writer.target.schedule == "gpu" and not writer.pooling:
        return gpu
    if geometry.windows:
        return cpu_pooled
    if cpu_winograd.suits(writer, geometry.patches):
        return cpu_winograd
    return cpu_strips if writer.pooling or cpu_strips.suits(writer, geometry) else cpu
