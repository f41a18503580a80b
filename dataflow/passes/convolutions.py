"""Spares convolutions the copies that PyTorch's and ONNX's forms of them would make.

Zeros that are put around images become the window's own padding. And 1 x 1 filters that are stored
as [out, in] are read as a product's transposed operand, of the pixels that their strides visit.
"""

from __future__ import annotations

from dataclasses import replace

from dataflow.core.shapes import Shape
from dataflow.ir.nodes import Computation, Node
from dataflow.ir.patterns import op, rule
from dataflow.ir.rewriter import Rewriter
from dataflow.primitives.boundary import Read, Write
from dataflow.primitives.convolution import Conv, ConvFilterGrad, ConvInputGrad
from dataflow.primitives.matmul import MatMul
from dataflow.primitives.movement import WHOLE, Pad, Reshape, Slice, Span, Transpose
from dataflow.primitives.window import Window

# From [out, in, height, width] to our order, and back.
_TAPS_FIRST, _TAPS_LAST = Transpose((2, 3, 1, 0)), Transpose((3, 2, 0, 1))
_NO_PADDING = (0, 0), (0, 0)


def _with_margins(window: Window, border: Pad | Slice, large: Shape) -> Window | None:
    """The window that pads for itself, if `border` only adds or cuts pixels at the edges."""
    if window.padding == "SAME" or (border.spans[0], border.spans[3]) != (WHOLE, WHOLE):
        return None
    own, pads = _NO_PADDING if window.padding == "VALID" else window.padding, []
    for inner, size, (before, after) in zip(
        border.ranges(large)[1:3], large[1:3], own, strict=True
    ):
        margins = inner.start, size - inner.start - inner.length
        if inner.step != 1 or not all(isinstance(margin, int) for margin in margins):
            return None
        pads.append((before + margins[0], after + margins[1]))
    return replace(window, padding=(pads[0], pads[1]))


@rule(op((Conv, ConvFilterGrad), op(Pad, "x", name="padded"), "other"), switch="fold_padding")
def _fold_pad(emit: Rewriter, node: Node, padded: Node, x: Node, other: Node) -> Node | None:
    conv, pad = node.primitive, padded.primitive
    assert isinstance(conv, Conv | ConvFilterGrad) and isinstance(pad, Pad)
    window = _with_margins(conv.window, pad, padded.type.shape)
    return None if window is None else emit(replace(conv, window=window), x, other)


@rule(op(Slice, op(ConvInputGrad, name="large")), switch="fold_padding")
def _fold_slice(emit: Rewriter, node: Node, large: Node) -> Node | None:
    conv, cut = large.primitive, node.primitive
    assert isinstance(conv, ConvInputGrad) and isinstance(cut, Slice)
    window = _with_margins(conv.window, cut, large.type.shape)
    if window is None or not _is_only_reader(emit):
        return None
    return emit.like(large)(replace(conv, window=window, image=node.type.shape[1:3]), *large.inputs)


def _is_only_reader(emit: Rewriter) -> bool:
    return len(emit.readers(emit.original.inputs[0])) == 1


def _is_product(window: Window, filters: Node, images: Node) -> bool:
    is_plain = window.padding in ("SAME", "VALID", _NO_PADDING)
    return is_plain and filters.type.shape[:3] == (1, 1, images.type.shape[3])


def _visited(window: Window) -> tuple[Span, ...]:
    """The pixels that 1 x 1 filters meet."""
    return WHOLE, *((0, None, stride) for stride in window.strides), WHOLE


def _as_rows(emit: Rewriter, images: Node) -> Node:
    batch, height, width, channels = images.type.shape
    return emit(Reshape((batch * height * width, channels)), images)


def _written(computation: Computation) -> set[str]:
    return {x.primitive.variable for x in computation.nodes if isinstance(x.primitive, Write)}


_STORED = op(_TAPS_FIRST, op(Read, name="stored"), name="filters")


@rule(op((Conv, ConvInputGrad), "x", _STORED), switch="pointwise_products")
def _read_as_stored(
    emit: Rewriter, node: Node, x: Node, filters: Node, stored: Node
) -> Node | None:
    """Only if the run changes the filters. Otherwise a worker keeps them transposed and packed."""
    conv, read = node.primitive, stored.primitive
    assert isinstance(conv, Conv | ConvInputGrad) and isinstance(read, Read)
    is_forward = isinstance(conv, Conv)
    if not _is_product(conv.window, filters, x if is_forward else node):
        return None
    if read.variable not in emit.analysis(_written):
        return None
    matrix = emit(Reshape(stored.type.shape[:2]), stored)
    spans = _visited(conv.window)
    x = Slice(spans).lower(emit, x) if is_forward else x
    product = emit(MatMul(transpose_b=is_forward), _as_rows(emit, x), matrix)
    images = emit(Reshape((*x.type.shape[:3], node.type.shape[3])), product)
    return images if is_forward else Pad(spans, node.type.shape).lower(emit, images)


@rule(op(_TAPS_LAST, op(ConvFilterGrad, "x", "grad", name="filters")), switch="pointwise_products")
def _write_as_stored(emit: Rewriter, node: Node, filters: Node, x: Node, grad: Node) -> Node | None:
    conv = filters.primitive
    assert isinstance(conv, ConvFilterGrad)
    if not _is_product(conv.window, filters, x) or not _is_only_reader(emit):
        return None
    x = Slice(_visited(conv.window)).lower(emit.like(filters), x)
    product = emit(MatMul(transpose_a=True), _as_rows(emit, grad), _as_rows(emit, x))
    return emit(Reshape(node.type.shape), product)


RULES = _fold_pad, _fold_slice, _read_as_stored, _write_as_stored
