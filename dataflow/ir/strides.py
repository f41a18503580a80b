"""Where the elements of a view lie in the tensor behind it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from dataflow.core.shapes import Shape, Size
from dataflow.ir.nodes import Node
from dataflow.primitives.elementwise import Cast
from dataflow.primitives.movement import Broadcast, Reshape, Slice, Transpose
from dataflow.support.symbolic.arithmetic import divides, surely_equal


class Run(NamedTuple):
    length: Size
    stride: Size


Axis = tuple[Run, ...]


@dataclass(frozen=True)
class Strides:
    """An axis is a few nested runs, the outermost first, as when it was merged from several.

    No run has a length of one, and no two neighbours could be one.
    """

    axes: tuple[Axis, ...]
    offset: Size = 0

    @classmethod
    def dense(cls, shape: Shape) -> Strides:
        runs = (Run(size, math.prod(shape[axis + 1 :])) for axis, size in enumerate(shape))
        return cls(tuple(_joined([run]) for run in runs))

    @property
    def shape(self) -> Shape:
        return tuple(math.prod(run.length for run in axis) for axis in self.axes)

    def transposed(self, order: Sequence[int]) -> Strides:
        return replace(self, axes=tuple(self.axes[axis] for axis in order))

    def as_rows(self) -> Strides:
        """With all its axes but the last as one."""
        return replace(self, axes=(_joined(chain(*self.axes[:-1])), self.axes[-1]))

    def reshaped(self, shape: Shape) -> Strides | None:
        runs, axes = list(_joined(chain(*self.axes))), []
        for size in reversed(shape):
            taken: list[Run] = []
            while not surely_equal(size, 1):
                if not runs:
                    return None
                length, stride = runs.pop()
                if not divides(length, size):
                    if not divides(size, length):
                        return None
                    runs.append(Run(length // size, stride * size))
                    length = size
                taken.insert(0, Run(length, stride))
                size //= length
            axes.append(tuple(taken))
        return replace(self, axes=tuple(reversed(axes)))

    def broadcast(self, shape: Shape) -> Strides:
        axes = ((),) * (len(shape) - len(self.axes)) + self.axes
        pairs = zip(axes, shape, strict=True)
        return replace(self, axes=tuple(axis or _joined([Run(size, 0)]) for axis, size in pairs))

    def sliced(self, part: Slice) -> Strides | None:
        axes, offset = list(self.axes), self.offset
        for number, (taken, size) in enumerate(
            zip(part.ranges(self.shape), self.shape, strict=True)
        ):
            if taken.is_all_of(size):
                continue
            if len(axes[number]) != 1:
                return None
            stride = axes[number][0].stride
            axes[number] = _joined([Run(taken.length, stride * taken.step)])
            offset += taken.start * stride
        return Strides(tuple(axes), offset)

    def read(self, base: np.ndarray) -> np.ndarray:
        runs, flat = list(chain(*self.axes)), np.ascontiguousarray(base).reshape(-1)
        lengths, strides = [x.length for x in runs], [x.stride * flat.itemsize for x in runs]
        view = np.ndarray(
            lengths, flat.dtype, flat.view(np.uint8), self.offset * flat.itemsize, strides
        )
        return view.reshape(self.shape)


def _joined(runs: Iterable[Run]) -> Axis:
    found: list[Run] = []
    for run in runs:
        if found and surely_equal(found[-1].stride, run.length * run.stride):
            found[-1] = Run(found[-1].length * run.length, run.stride)
        elif not surely_equal(run.length, 1):
            found.append(run)
    return tuple(found)


def views_of(
    node: Node, may_pass: Callable[[Node], bool] = lambda node: True
) -> list[tuple[Node, Strides]]:
    """Each tensor that the node is a view of, from the farthest to the node itself.

    A cast to a wider float counts as a view, since it changes no value.
    """
    path = [node]
    while len(path) < _LONGEST_PATH and _is_view(path[-1]) and may_pass(path[-1]):
        path.append(path[-1].inputs[0])
    found: list[tuple[Node, Strides]] = []
    for each in reversed(path):
        viewed = ((base, _through(each, strides)) for base, strides in found)
        found = [(base, strides) for base, strides in viewed if strides]
        found.append((each, Strides.dense(each.type.shape)))
    return found


_LONGEST_PATH = 12


def _is_view(node: Node) -> bool:
    if isinstance(node.primitive, Cast):
        narrow, wide = node.inputs[0].type.dtype, node.type.dtype
        return narrow.is_floating and wide.is_floating and narrow.size < wide.size <= 4
    return isinstance(node.primitive, Reshape | Transpose | Broadcast | Slice)


def _through(view: Node, strides: Strides) -> Strides | None:
    match view.primitive:
        case Reshape():
            return strides.reshaped(view.type.shape)
        case Transpose(permutation=order):
            return strides.transposed(order)
        case Broadcast():
            return strides.broadcast(view.type.shape)
        case Slice() as part:
            return strides.sliced(part)
    return strides
