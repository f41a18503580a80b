"""Kernels for matrix products, convolutions and their gradients, with a fused epilogue.

contraction/geometry   says which product a primitive is, and where its operands lie
cpu/                   chooses tiles and work-items for a CPU, and names a template
gpu/                   does the same for a GPU
depthwise              does it for either, where each group has one channel
contraction/writer     fills the template in, and adds up the partial sums of split-K
"""

from __future__ import annotations

from types import ModuleType

from dataflow.support import limits
from placement.fusion.kernel import Kernel
from placement.targets.winograd import Winograd
from workers.codegen import depthwise
from workers.codegen.contraction.geometry import Convolution, FilterGradient, Product
from workers.codegen.contraction.writer import Writer
from workers.codegen.cpu import dense, pooled, sparse, strips, winograd
from workers.codegen.cpu import depthwise as in_strips
from workers.codegen.gpu import tiled
from workers.codegen.source import Stage, Target

# With fewer channels or columns, a convolution's time goes to finding its pixels.
_FEWEST_PAIRED = 16


def generate(kernel: Kernel, target: Target) -> tuple[Stage, ...]:
    writer = Writer(kernel, target)
    geometry = writer.geometry
    schedule = dense if target.schedule == "cpu" else tiled
    if isinstance(geometry, Product):
        stages = sparse.product(writer, geometry) if schedule is dense else None
        return tuple(stages or schedule.product(writer, geometry))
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
        suits = writer.target.schedule == "cpu" and in_strips.suits(writer, geometry)
        return in_strips if suits else depthwise
    # Only a CPU is given a convolution with its pool, or its gradients with the pool's winners.
    if geometry.windows:
        return pooled
    if writer.target.schedule == "gpu" and not writer.pooling:
        return tiled
    if not writer.pooling and _pairs_pay(writer, geometry):
        return dense
    if isinstance(writer.epilogue.contraction.primitive, Winograd):
        return winograd
    return strips if writer.pooling or strips.suits(writer, geometry) else dense


def _pairs_pay(writer: Writer, geometry: Convolution | FilterGradient) -> bool:
    """They halve the multiplications, as Winograd's method does, and need no transforms."""
    is_wide = min(geometry.patches.channels, writer.group_columns) >= _FEWEST_PAIRED
    return is_wide and dense.multiplies_pairs(writer, geometry)
