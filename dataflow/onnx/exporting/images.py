"""Rules for convolution, pooling and resizing. ONNX wants the channels first."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np

from dataflow.core.shapes import Size
from dataflow.image.resizing import Taps
from dataflow.ir.builder import Builder
from dataflow.onnx.exporting.movement import padded, placed, sliced
from dataflow.onnx.exporting.table import rule, working
from dataflow.onnx.exporting.writer import UnexportableError, Value, Writer
from dataflow.primitives import elementwise as each
from dataflow.primitives.convolution import Conv, ConvFilterGrad, ConvInputGrad
from dataflow.primitives.movement import WHOLE, Span
from dataflow.primitives.pooling import Pool, Pooling, PoolTake, PoolWinner, Unpool
from dataflow.primitives.window import Window

_CHANNELS_FIRST, _CHANNELS_LAST, _FILTERS = (0, 3, 1, 2), (0, 2, 3, 1), (3, 2, 0, 1)
_NONE = (0, 0)


def _extents(window: Window, taps: Sequence[Size]) -> list[Size]:
    return [(count - 1) * gap + 1 for count, gap in zip(taps, window.dilations, strict=True)]


def _pads(w: Writer, window: Window, image: Sequence[Size], taps: Sequence[Size]) -> list[Any]:
    if window.padding != "SAME":
        return list(window.pads(image, taps))
    pairs = []
    for size, reach, stride in zip(image, _extents(window, taps), window.strides, strict=True):
        total = w.larger(reach - 1 - ((size - 1) % stride if stride > 1 else 0), 0)
        before = total / 2 if isinstance(total, Value) else total // 2
        pairs.append((before, total - before))
    return pairs


def _windowed(
    kind: str,
    x: Value,
    pads: Sequence[tuple[Size, Size]],
    *others: Value,
    fill: float = 0,
    **attributes: Any,
) -> Value:
    """Padding is an attribute where it is known and, for a pool, less than the window."""
    flat = [pair[side] for side in (0, 1) for pair in pads]
    most = min(attributes.get("kernel_shape", [np.inf]))
    if any(isinstance(amount, Value) or amount >= most for amount in flat):
        x, flat = padded(x, [_NONE, _NONE, *pads], fill), [0] * 4
    return x.writer(kind, x, *others, pads=flat, **attributes)


def _groups(channels: Size, taken: Size) -> int:
    if isinstance(channels, Value) or isinstance(taken, Value):
        raise UnexportableError("The number of channels is unknown. State it with df.ensure_shape.")
    return channels // taken


def _steps(window: Window) -> dict[str, Any]:
    return {"strides": window.strides, "dilations": window.dilations}


@rule(Conv)
def _convolution(w: Writer, conv: Conv, images: Value, filters: Value) -> Value:
    pads = _pads(w, conv.window, images.sizes[1:3], filters.sizes[:2])
    x, kernel = working(images).transposed(*_CHANNELS_FIRST), working(filters.transposed(*_FILTERS))
    groups = _groups(images.sizes[3], filters.sizes[2])
    outputs = _windowed("Conv", x, pads, kernel, group=groups, **_steps(conv.window))
    return outputs.transposed(*_CHANNELS_LAST)


@rule(ConvInputGrad)
def _transposed_convolution(w: Writer, conv: ConvInputGrad, grad: Value, filters: Value) -> Value:
    window, taps = conv.window, filters.sizes[:2]
    groups = 1 if conv.channels is None else _groups(conv.channels, filters.sizes[2])
    x, kernel = working(grad).transposed(*_CHANNELS_FIRST), working(filters.transposed(*_FILTERS))
    full = w("ConvTranspose", x, kernel, group=groups, **_steps(window))
    # The last pixels may be in no window.
    full = padded(full, [_NONE, _NONE, *((0, stride - 1) for stride in window.strides)])
    pairs = zip(_pads(w, window, conv.image, taps), conv.image, strict=True)
    spans = [(before, before + size, 1) for (before, _), size in pairs]
    return sliced(full, [WHOLE, WHOLE, *spans]).transposed(*_CHANNELS_LAST)


@rule(ConvFilterGrad)
def _filter_gradient(w: Writer, conv: ConvFilterGrad, images: Value, grad: Value) -> Value:
    """A convolution that sums over the batch, with strides and dilations exchanged."""
    window, (batch, height, width, channels) = conv.window, images.sizes
    taken = channels if conv.channels is None else conv.channels
    groups = 1 if conv.channels is None else _groups(channels, taken)
    x = working(images).reshaped([batch, height, width, groups, taken]).transposed(4, 3, 0, 1, 2)
    sums = _windowed(
        "Conv",
        x.reshaped([taken, groups * batch, height, width]),
        _pads(w, window, (height, width), conv.taps),
        working(grad).transposed(3, 0, 1, 2),
        group=groups,
        strides=window.dilations,
        dilations=window.strides,
    )
    return sliced(sums.transposed(2, 3, 0, 1), [(None, count, 1) for count in conv.taps])


@rule(Pool)
def _pool(w: Writer, pool: Pool, images: Value) -> Value:
    x = working(images).transposed(*_CHANNELS_FIRST)
    pads = _pads(w, pool.window, images.sizes[1:3], pool.taps)
    shared = {"kernel_shape": pool.taps, **_steps(pool.window)}
    if pool.combine is each.add:
        means = _windowed("AveragePool", x, pads, count_include_pad=1, **shared)
        return (means * (pool.taps[0] * pool.taps[1])).transposed(*_CHANNELS_LAST)
    return _windowed("MaxPool", x, pads, fill=-np.inf, **shared).transposed(*_CHANNELS_LAST)


@rule(Taps)
def _resizing(w: Writer, taps: Taps) -> Value:
    if isinstance(taps.old, Value) or isinstance(taps.new, Value):
        raise UnexportableError("It resizes images from or to a size that is unknown.")
    return w.initialiser(taps.lower(Builder()).primitive.evaluate(), w.stem)


def _tap_spans(pool: Pooling) -> Iterator[list[Span]]:
    """For each tap, what it reads of the padded images."""
    for tap in np.ndindex(*pool.taps):
        axes = zip(tap, pool.taps, pool.window.dilations, pool.window.strides, strict=True)
        spans = [(at * gap, (at + 1 - count) * gap or None, step) for at, count, gap, step in axes]
        yield [WHOLE, *spans, WHOLE]


def _taps(w: Writer, pool: Pooling, images: Value, fill: float) -> Value:
    pads = _pads(w, pool.window, images.sizes[1:3], pool.taps)
    x = padded(working(images), [_NONE, *pads], fill)
    return w("Concat", *(sliced(x, spans).unsqueezed(0) for spans in _tap_spans(pool)), axis=0)


@rule(PoolWinner)
def _winner(w: Writer, pool: PoolWinner, images: Value) -> Value:
    return w("ArgMax", _taps(w, pool, images, -np.inf), dtype=np.int64, axis=0, keepdims=0)


@rule(PoolTake)
def _take(w: Writer, pool: PoolTake, images: Value, winners: Value) -> Value:
    taken = w("GatherElements", _taps(w, pool, images, 0), winners.cast(np.int64).unsqueezed(0))
    return w("Squeeze", taken, w.vector([0]))


@rule(Unpool)
def _unpool(w: Writer, pool: Unpool, pooled: Value, winners: Value | None = None) -> Value:
    sizes, x = pooled.sizes, working(pooled)
    pairs = list(zip(_pads(w, pool.window, pool.image, pool.taps), pool.image, strict=True))
    shape = [sizes[0], *(before + size + after for (before, after), size in pairs), sizes[3]]
    parts = (
        placed(w.where(working(winners).equals(tap), x, 0) if winners else x, sizes, spans, shape)
        for tap, spans in enumerate(_tap_spans(pool))
    )
    inside = [(before, before + size, 1) for (before, _), size in pairs]
    return sliced(reduce(lambda a, b: a + b, parts), [WHOLE, *inside])
