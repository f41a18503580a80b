"""Rules for shapes, views and ranges."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dataflow.core.shapes import Size
from dataflow.onnx.exporting.indexing import scattered
from dataflow.onnx.exporting.table import rule, working
from dataflow.onnx.exporting.writer import UnexportableError, Value, Writer
from dataflow.primitives import movement, shaping
from dataflow.primitives.assertions import FiniteGradient
from dataflow.primitives.axes import AxesLast, HasAxes
from dataflow.primitives.bounds import HasPosition
from dataflow.primitives.movement import WHOLE, Span
from dataflow.primitives.sources import Iota

_END = np.iinfo(np.int64).max


def shape_of(x: Value) -> Value:
    if x.shape is not None and None not in x.shape:
        return x.writer.vector(x.shape)
    return x.writer("Shape", x, dtype=np.int64)


def sliced(x: Value, spans: Sequence[Span]) -> Value:
    """A backward span reads the reversed axis forwards: ONNX clamps it otherwise than Python."""
    w, cuts = x.writer, []
    for axis, (start, stop, step) in enumerate(spans):
        if step < 0:
            x = w("Slice", x, *(w.vector([n]) for n in (-1, -_END, axis, -1)))
            start, stop = (end if end is None else -1 - end for end in (start, stop))
        if (start, stop, abs(step)) != WHOLE:
            cuts.append((start or 0, _END if stop is None else stop, axis, abs(step)))
    return w("Slice", x, *map(w.vector, zip(*cuts, strict=True))) if cuts else x


def padded(x: Value, pads: Sequence[tuple[Size, Size]], fill: float = 0) -> Value:
    """`pads` has a pair for each of the leading axes."""
    w, axes = x.writer, [axis for axis, pair in enumerate(pads) if tuple(pair) != (0, 0)]
    if not axes:
        return x
    amounts = w.vector([pads[axis][side] for side in (0, 1) for axis in axes])
    return w("Pad", working(x, moves=True), amounts, fill, w.vector(axes)).cast(x.dtype)


def placed(x: Value, sizes: Sequence[Size], spans: Sequence[Span], shape: Sequence[Size]) -> Value:
    """Zeros of `shape`, with `x`, which has those `sizes`, at the positions selected."""
    w, sizes, pads = x.writer, list(sizes), []
    for axis, ((start, stop, step), size) in enumerate(zip(spans, shape, strict=True)):
        before = after = 0
        if step != 1:
            positions = sliced(w.range(size), [(start, stop, step)])
            blocks = 1, math.prod(sizes[:axis]), sizes[axis], math.prod(sizes[axis + 1 :])
            zeros = w.value(0, x.dtype).expanded([*blocks[:2], size, blocks[3]])
            sizes[axis] = size
            x = scattered(zeros, x, positions, blocks, "none").reshaped(sizes)
        elif (start, stop, step) != WHOLE:
            before = _clamped(w, start or 0, size)
            after = size - before - sizes[axis]
        pads.append((before, after))
    return padded(x, pads)


def _clamped(w: Writer, position: Size, size: Size) -> Size:
    if isinstance(position, Value):
        position = w.where(position < 0, position + size, position)
    elif position < 0:
        position = position + size
    return position and w.smaller(w.larger(position, 0), size)


@rule(shaping.Identity, shaping.SameShape, shaping.SameSizes, HasAxes, HasPosition, FiniteGradient)
def _identity(w: Writer, _: Any, x: Value, *others: Value) -> Value:
    return x


@rule(movement.Reshape)
def _reshape(w: Writer, reshape: movement.Reshape, x: Value) -> Value:
    return x.reshaped(reshape.shape)


@rule(movement.ReshapeLike)
def _reshape_like(w: Writer, _: Any, x: Value, like: Value) -> Value:
    return x.reshaped(shape_of(like))


@rule(movement.Broadcast)
def _broadcast(w: Writer, broadcast: movement.Broadcast, x: Value) -> Value:
    return x.expanded(broadcast.shape)


@rule(shaping.BroadcastLike)
def _broadcast_like(w: Writer, _: Any, x: Value, like: Value) -> Value:
    return w("Expand", x, shape_of(like))


@rule(movement.Transpose)
def _transpose(w: Writer, transpose: movement.Transpose, x: Value) -> Value:
    return x.transposed(*transpose.permutation)


@rule(AxesLast)
def _axes_last(w: Writer, move: AxesLast, x: Value) -> Value:
    if any(isinstance(axis, Value) for axis in move.axes):
        raise UnexportableError("Its axes are not known until it runs.")
    return x.transposed(*move._transpose(x.rank).permutation)


@rule(movement.Slice)
def _slice(w: Writer, part: movement.Slice, x: Value) -> Value:
    return sliced(x, part.spans)


@rule(movement.Pad)
def _pad(w: Writer, pad: movement.Pad, x: Value) -> Value:
    return placed(x, x.sizes, pad.spans, pad.shape)


@rule(movement.Concat)
def _concat(w: Writer, concat: movement.Concat, *parts: Value) -> Value:
    return w("Concat", *parts, axis=concat.axis)


@rule(movement.SizeOf)
def _size_of(w: Writer, size: movement.SizeOf, x: Value) -> Value:
    if size.axes is None:
        return w("Size", x, dtype=np.int64)
    sizes = [w("Gather", shape_of(x), axis) for axis in size.axes]
    return w.value(math.prod(sizes[1:], start=sizes[0]) if sizes else 1)


@rule(shaping.ShapeOf)
def _shape_of(w: Writer, _: Any, x: Value) -> Value:
    return shape_of(x)


@rule(shaping.Squeeze)
def _squeeze(w: Writer, squeeze: shaping.Squeeze, x: Value) -> Value:
    if squeeze.axes is None:
        return w("Squeeze", x)
    return w("Squeeze", x, w.vector(sorted(set(squeeze.axes)))) if squeeze.axes else x


@rule(shaping.ExpandDims)
def _expand_dims(w: Writer, expand: shaping.ExpandDims, x: Value) -> Value:
    return x.unsqueezed(expand.axis)


@rule(shaping.AlignRows)
def _align_rows(w: Writer, _: Any, x: Value, *others: Value) -> Value:
    rank = max(other.rank for other in others) if x.rank == 1 else 0
    return x.unsqueezed(*range(1, rank)) if rank > 1 else x


@rule(Iota)
def _iota(w: Writer, iota: Iota) -> Value:
    total, rank = w.value(iota.start), len(iota.shape)
    for axis, (size, step) in enumerate(zip(iota.shape, iota.steps, strict=True)):
        total += (w.range(size) * step).reshaped([size, *[1] * (rank - axis - 1)])
    return total
