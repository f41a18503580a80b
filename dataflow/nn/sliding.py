"""The arguments that convolution and pooling share, for one, two or three spatial axes.

The primitives slide over two axes. A signal is an image of one row, and a volume is a stack of
images, of which each tap along the depth reads every `stride`th.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from dataflow.core import shapes
from dataflow.core.shapes import Size
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.ops.arrays import channels_first, channels_last, pad
from dataflow.ops.creation import of_rank
from dataflow.ops.sizes import as_axes, larger
from dataflow.primitives.elementwise import add
from dataflow.primitives.movement import WHOLE, Pad, Reshape, Slice, Span, sizes_of, spans_along
from dataflow.primitives.shaping import ExpandDims, Squeeze
from dataflow.primitives.window import Window

_AXES = {1: "W", 2: "HW", 3: "DHW"}
# TensorFlow's one-dimensional ops take the two-dimensional names too.
_IN_ONE_AXIS = {"NHWC": "NWC", "NCHW": "NCW"}


@dataclass(frozen=True)
class Layout:
    """How many spatial axes there are, and where the channels lie."""

    rank: int
    channels_first: bool

    @classmethod
    def parse(cls, rank: int, data_format: str | None) -> Layout:
        if rank not in _AXES:
            raise BadValueError(f"It takes one, two or three spatial axes, not {rank}.")
        last, first = f"N{_AXES[rank]}C", f"NC{_AXES[rank]}"
        chosen = data_format or last
        chosen = _IN_ONE_AXIS.get(chosen, chosen) if rank == 1 else chosen
        if chosen not in (last, first):
            raise BadValueError(f"`data_format` is {last!r} or {first!r}, not {data_format!r}.")
        return cls(rank, chosen == first)

    def parted(self, per_axis: Any) -> tuple[Any, tuple[Any, ...], Any]:
        """The entries for the batch, the spatial axes and the channels."""
        if self.channels_first:
            return per_axis[0], tuple(per_axis[2:]), per_axis[1]
        return per_axis[0], tuple(per_axis[1:-1]), per_axis[-1]

    def numbers(self, argument: str, value: Any) -> tuple[int, ...]:
        """One positive number for each spatial axis. None means ones."""
        numbers = (1,) if value is None else as_axes(value) or ()
        if len(numbers) == self.rank + 2:
            batch, spatial, channels = self.parted(numbers)
            numbers = spatial if batch == channels == 1 else ()
        if len(numbers) not in (1, self.rank) or min(numbers) < 1:
            raise BadValueError(
                f"`{argument}` takes a positive number, or {self.rank}, or {self.rank + 2} of "
                f"which those for the batch and the channels are 1; got {value!r}."
            )
        return (numbers * self.rank)[: self.rank]

    def padding(self, value: Any) -> Any:
        if isinstance(value, str) and value in ("SAME", "VALID"):
            return value
        if isinstance(value, list | tuple) and len(value) == self.rank + 2:
            pairs = [as_axes(pair) or () for pair in value]
            batch, spatial, channels = self.parted(pairs)
            if batch == channels == (0, 0) and all(len(p) == 2 and min(p) >= 0 for p in spatial):
                return spatial
        raise BadValueError(
            f"`padding` is 'SAME', 'VALID', or {self.rank + 2} [before, after] pairs that pad "
            f"neither the batch nor the channels; got {value!r}."
        )

    def ranked(self, x: Tensor) -> Tensor:
        x = of_rank(x, self.rank + 2)
        if x._type.rank != self.rank + 2:
            raise BadValueError(f"It takes operands with {self.rank + 2} axes, not {x._type}.")
        return x

    def around(self, x: Tensor, apply: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply a function that wants the channels last, and at least two spatial axes."""
        x = channels_last(self.ranked(x)) if self.channels_first else self.ranked(x)
        x = Squeeze((1,))(apply(ExpandDims(1)(x))) if self.rank == 1 else apply(x)
        return channels_first(x) if self.channels_first else x


@dataclass(frozen=True)
class Sliding:
    layout: Layout
    strides: tuple[int, ...]
    padding: Any  # "SAME", "VALID", or a pair for each spatial axis
    dilations: tuple[int, ...]

    @classmethod
    def parse(
        cls, rank: int, strides: Any, padding: Any, dilations: Any, data_format: str | None
    ) -> Sliding:
        layout = Layout.parse(rank, data_format)
        steps, gaps = layout.numbers("strides", strides), layout.numbers("dilations", dilations)
        return cls(layout, steps, layout.padding(padding), gaps)

    @property
    def window(self) -> Window:
        """The window over the height and the width."""
        is_named = isinstance(self.padding, str)
        padding = self.padding if is_named else in_plane(self.padding, (0, 0))
        return Window(in_plane(self.strides, 1), padding, in_plane(self.dilations, 1))

    def planes(self, volumes: Tensor, taps: int, fill: float = 0) -> Iterator[Tensor]:
        """For each tap along the depth, the volumes' planes that it reads."""
        pads, spans = self._along_depth(sizes_of(volumes)[1], taps)
        padded = pad(volumes, [(0, 0), pads, *[(0, 0)] * 3], constant_values=fill)
        return (Slice(span)(padded) for span in spans)

    def overlaid(self, parts: Sequence[Tensor], depth: Size) -> Tensor:
        """The reverse of `planes`: volumes that are the sum of each tap's planes, in place."""
        (before, after), spans = self._along_depth(depth, len(parts))
        sizes = shapes.replaced(sizes_of(parts[0]), 1, before + depth + after)
        total = reduce(add, (Pad(span, sizes)(x) for span, x in zip(spans, parts, strict=True)))
        return Slice(spans_along(5, 1, before, before + depth))(total)

    def _along_depth(self, depth: Size, taps: int) -> tuple[Any, list[tuple[Span, ...]]]:
        """The padding before and after, and the part of the padded volumes that each tap reads."""
        stride, dilation = self.strides[0], self.dilations[0]
        reach = (taps - 1) * dilation + 1
        if self.padding == "SAME":
            before, after = same_padding(depth, reach, stride)
        else:
            before, after = (0, 0) if self.padding == "VALID" else self.padding[0]
        starts = depth + before + after - reach + 1
        if isinstance(starts, int) and starts < 1:
            raise BadValueError(f"The window spans {reach} planes, but there are only {depth}.")
        ends = [(first, first + larger(starts, 0), stride) for first in range(0, reach, dilation)]
        return (before, after), [shapes.replaced([WHOLE] * 5, 1, span) for span in ends]


def same_padding(size: Size, reach: int, stride: int, more_after: bool = True) -> tuple[Size, Size]:
    """The padding before and after with which `ceil(size / stride)` windows fit."""
    return halves(larger(reach - 1 - (0 if stride == 1 else (size - 1) % stride), 0), more_after)


def halves(total: Size, more_after: bool) -> tuple[Size, Size]:
    less = total // 2
    return (less, total - less) if more_after else (total - less, less)


def in_plane(spatial: tuple[Any, ...], neutral: Any) -> tuple[Any, Any]:
    """The entries for the height and the width."""
    return (neutral, *spatial)[-2], spatial[-1]


def each_plane(volumes: Tensor, apply: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply a function of images to every plane."""
    batch, depth, *image = sizes_of(volumes)
    images = apply(Reshape((batch * depth, *image))(volumes))
    return Reshape((batch, depth, *sizes_of(images)[1:]))(images)
