"""Convolutions and pools in strips of an image.

    image     . a b c | d e f .      a strip of the outputs reads its own pixels and a *halo*
    outputs     0 1 2 | 3 4 5        of its neighbours'. Only the ends are padded

A strip of an image's gradient likewise reads every output whose window meets it.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

from dataflow.core.shapes import replaced
from dataflow.ir.builder import Builder
from dataflow.ir.nodes import Node
from dataflow.primitives.base import Primitive
from dataflow.primitives.convolution import Conv, ConvFilterGrad, ConvInputGrad
from dataflow.primitives.elementwise import add
from dataflow.primitives.pooling import Pool, PoolTake, PoolWinner, Unpool
from placement.sharding.layouts import WHOLE, Overlapping, Partial, Split
from placement.sharding.propagation import NodeSharding

# What each operand is, and then the result: Images, Outputs with a pixel a window, or Filters.
_ROLES: dict[type, str] = {
    Conv: "IFO",
    ConvInputGrad: "OFI",
    ConvFilterGrad: "IOF",
    Pool: "IO",
    PoolWinner: "IO",
    PoolTake: "IOO",
    Unpool: "OOI",
}


@dataclass(frozen=True)
class _InStrips(NodeSharding):
    primitives: tuple[Primitive, ...] = ()  # by the piece

    def emit_piece(self, emit: Builder, node: Node, piece: int, *operands: Node) -> Node:
        return emit(self.primitives[piece], *operands)


class _Strip(NamedTuple):
    image: tuple[int, int]
    outputs: tuple[int, int]
    pads: tuple[int, int]


class Windows:
    """A node's windows along axis 1 or 2 of its images."""

    def __init__(self, node: Node, axis: int) -> None:
        self._primitive = cast(Any, node.primitive)
        roles, self._axis = _ROLES[type(node.primitive)], axis
        self._roles, self._result = roles[: len(node.inputs)], roles[-1]
        values = zip(self._roles + self._result, (*node.inputs, node), strict=True)
        shapes = {role: x.type.shape for role, x in values}
        window, taps = self._primitive.window, shapes.get("F") or self._primitive.taps
        self._pads = window.pads(shapes["I"][1:3], taps)
        self._stride = window.strides[axis - 1]
        self._reach = (taps[axis - 1] - 1) * window.dilations[axis - 1] + 1
        self._pixels, self._outputs = shapes["I"][axis], shapes["O"][axis]
        # Of the axis whose strips do not overlap.
        self.length: int = self._pixels if self._result == "I" else self._outputs

    @classmethod
    def of(cls, node: Node) -> list[Windows]:
        return [cls(node, axis) for axis in (1, 2) if type(node.primitive) in _ROLES]

    def sharding(self, cut: Split) -> NodeSharding | None:
        """None if the cut falls inside a pixel, or leaves a strip with nothing but padding."""
        if not (own := cut.carried_to(self._axis, self.length)):
            return None
        strip_of = self._of_image if self._result == "I" else self._of_outputs
        strips = [strip_of(*own.span(piece)) for piece in range(len(own.devices))]
        if any(strips[x].image[0] >= strips[x].image[1] for x in own.places):
            return None
        images = _layout(own, self._pixels, tuple(x.image for x in strips))
        outputs = _layout(own, self._outputs, tuple(x.outputs for x in strips))
        operands = tuple({"I": images, "O": outputs}.get(role, WHOLE) for role in self._roles)
        result = Partial(add, tuple(own.places.values())) if self._result == "F" else own
        return _InStrips(operands, result, own, tuple(map(self._piece, strips)))

    def _start(self, output: int) -> int:
        """The first pixel of an output's window, which is negative in the padding."""
        start: int = output * self._stride - self._pads[self._axis - 1][0]
        return start

    def _of_outputs(self, first: int, stop: int) -> _Strip:
        low, high = self._start(first), self._start(stop - 1) + self._reach
        pads = max(-low, 0), max(high - self._pixels, 0)
        return _Strip((low + pads[0], high - pads[1]), (first, stop), pads)

    def _of_image(self, start: int, stop: int) -> _Strip:
        """Padding takes the place of the neighbours' pixels, whose gradients are theirs to make."""

        def last_from(pixel: int) -> int:
            return int(min(max((pixel - self._start(0)) // self._stride, 0), self._outputs - 1))

        # Where windows leave gaps, one that ends before the strip keeps the padding positive.
        first = min(last_from(start - self._reach + self._stride), last_from(start))
        last = last_from(stop - 1)
        pads = start - self._start(first), max(self._start(last) + self._reach - stop, 0)
        return _Strip((start, stop), (first, last + 1), pads)

    def _piece(self, strip: _Strip) -> Primitive:
        whole, at = self._primitive, self._axis - 1
        pads = (strip.pads, self._pads[1]) if at == 0 else (self._pads[0], strip.pads)
        piece: Primitive = replace(whole, window=replace(whole.window, padding=pads))
        if isinstance(piece, ConvInputGrad | Unpool):
            return replace(piece, image=replaced(piece.image, at, strip.image[1] - strip.image[0]))
        return piece


def _layout(own: Split, length: int, spans: tuple[tuple[int, int], ...]) -> Split:
    """A plain split where the spans abut, as they do for a window that is as wide as its stride."""
    bounds = (*(start for start, _ in spans), length)
    plain = replace(own, bounds=bounds)
    is_plain = bounds[0] == 0 and plain.places == own.places
    if is_plain and all(plain.span(piece) == span for piece, span in enumerate(spans)):
        return plain
    return Overlapping(own.axis, own.bounds, own.devices, spans=spans)
