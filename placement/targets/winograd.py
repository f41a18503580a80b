"""Which convolutions a CPU does by Winograd's method, F(2 x 2, 3 x 3), and the room that takes.

`workers/codegen/cpu/winograd.py` explains the method, and writes the kernels.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from dataflow.core.shapes import TensorType
from dataflow.ir.nodes import Node
from dataflow.ir.patterns import op, rule
from dataflow.ir.rewriter import Rewriter
from dataflow.primitives.base import Primitive
from dataflow.primitives.convolution import Conv, ConvFilterGrad, ConvInputGrad
from dataflow.support.symbolic.size import estimate

# With fewer channels the transforms outweigh the products.
_FEWEST_CHANNELS = 12
# A few patches of such pixels fit a work-item's stack.
_MOST_PIXEL_BYTES = 4096
# With fewer squares, transforming the filters costs more than the method saves.
_FEWEST_SQUARES = 48


class Winograd(Primitive):
    """Marks a convolution, or a gradient of one. Its value is the same."""

    @property
    def kind(self) -> str:
        return super().kind.removeprefix("winograd")


@dataclass(frozen=True)
class WinogradConv(Winograd, Conv):
    pass


@dataclass(frozen=True)
class WinogradConvInputGrad(Winograd, ConvInputGrad):
    pass


@dataclass(frozen=True)
class WinogradConvFilterGrad(Winograd, ConvFilterGrad):
    pass


_MARKED: dict[type[Primitive], type[Winograd]] = {
    Conv: WinogradConv,
    ConvInputGrad: WinogradConvInputGrad,
    ConvFilterGrad: WinogradConvFilterGrad,
}


@rule(op(tuple(_MARKED), "source", "other"), switch="winograd")
def transform(emit: Rewriter, node: Node, source: Node, other: Node) -> Node | None:
    marked = chosen(node.primitive, node.type, source.type, other.type)
    return None if marked is node.primitive else emit(marked, source, other)


def chosen(primitive: Primitive, result: TensorType, *operands: TensorType) -> Primitive:
    """The primitive, marked if the method suits it."""
    if type(primitive) not in _MARKED:
        return primitive
    assert isinstance(primitive, Conv | ConvInputGrad | ConvFilterGrad)
    source, other = operands
    filters, tiled = (result, other) if isinstance(primitive, ConvFilterGrad) else (other, result)
    images = result if isinstance(primitive, ConvInputGrad) else source
    suits = (
        filters.shape[:3] == (3, 3, images.shape[3])
        and primitive.window.strides == primitive.window.dilations == (1, 1)
        and min(filters.shape[2:]) >= _FEWEST_CHANNELS
        and source.shape[3] * result.dtype.size <= _MOST_PIXEL_BYTES
        and all(size >= 4 for size in tiled.shape[1:3])
        and estimate(math.prod(tiled.shape[:3])) >= 4 * _FEWEST_SQUARES
    )
    return _MARKED[type(primitive)](**vars(primitive)) if suits else primitive


def packed_rows(rows: int) -> int:
    """Nine taps become sixteen, and a last row says whether the filters' taps are uneven."""
    return rows // 9 * 16 + 1
