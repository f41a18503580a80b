"""Kernels for matrix products, convolutions and their gradients, with a fused epilogue.

geometry    says which product a primitive is, and where its operands lie
cpu, gpu    choose tiles and work-items for it, and name a template
depthwise   does the same where each group has one channel, which no product suits
writer      fills the template in, and adds up a sum that was cut into pieces
"""

from __future__ import annotations

from dataflow.errors import UnimplementedError
from placement.kernel import Kernel
from workers.kernels.contraction import cpu, cpu_sparse, depthwise, gpu
from workers.kernels.contraction.geometry import Convolution, Product
from workers.kernels.contraction.writer import Writer
from workers.kernels.source import Stage, Target

# Offsets are 64 bits wide where they need to be, but positions along one axis of an image are not.
_LONGEST_AXIS = 1 << 30


def generate(kernel: Kernel, target: Target) -> tuple[Stage, ...]:
    writer = Writer(kernel, target)
    primitive, geometry = writer.epilogue.contraction.primitive, writer.geometry
    schedule = cpu if target.schedule == "cpu" else gpu
    if isinstance(geometry, Product):
        sparse = cpu_sparse.product(writer, geometry) if schedule is cpu else None
        return tuple(sparse or schedule.product(writer, geometry))
    patches = geometry.patches
    if max(patches.y.span, patches.x.span, patches.depth) >= _LONGEST_AXIS:
        raise UnimplementedError(
            f"{primitive.kind} takes images of fewer than {_LONGEST_AXIS:,} pixels a side, "
            "padding included, and filters that have fewer weights than that for each output."
        )
    kernels = depthwise if geometry.is_depthwise else schedule
    if isinstance(geometry, Convolution):
        return tuple(kernels.convolution(writer, geometry))
    return tuple(kernels.filter_gradient(writer, geometry))
