"""What a function is called with while it is traced."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import torch
from torch.fx import Node

from dataflow.torch.capture import arguments, nesting, shadowing
from dataflow.torch.capture.arguments import Arguments
from dataflow.torch.capture.arrays import TracedArray
from dataflow.torch.capture.real import RealTensors
from dataflow.torch.capture.recorder import Recorder
from dataflow.torch.capture.traced import Traced, Value
from dataflow.torch.guards import unread
from dataflow.torch.state import cells
from dataflow.torch.symbols import SYMBOLIC


class Symbolic(IntEnum):
    """Which numbers a trace takes as symbols. If it fails, it is taken again with fewer."""

    NOTHING = 0
    OPTIMISER_SETTINGS = 1
    ALL = 2


@dataclass
class Freedom:
    """What a trace leaves open, so that it serves other calls."""

    symbolic: Symbolic = Symbolic.ALL
    # The indexes of the numbers among the arguments that have been seen to change.
    numbers: set[int] = field(default_factory=set)
    # And those of the images whose other sizes have.
    images: set[int] = field(default_factory=set)
    # The built-in functions that it must shadow, and those that it may.
    shadows: list[shadowing.Place] = field(default_factory=list)
    optional_shadows: list[shadowing.Place] = field(default_factory=list)


def is_stand_in(value: Any) -> bool:
    return type(value) in (Traced, TracedArray, *SYMBOLIC) or unread.is_unread(value)


class StandIns:
    """Its lists are in the order of the real call's."""

    def __init__(
        self, recorder: Recorder, real: RealTensors, call: Arguments, freedom: Freedom
    ) -> None:
        self._recorder, self._real, self._call, self._freedom = recorder, real, call, freedom
        # The first value of each tensor that is fed, and the index of each one's placeholder.
        self.values: dict[int, Value] = {}
        self.feeds: dict[Node, int] = {}
        self.numbers = [self._number(at, x) for at, x in enumerate(call.numbers)]
        self.tensors = [self._tensor(at, x) for at, x in enumerate(call.tensors)]
        self.arrays = list(map(TracedArray, self.tensors))
        self.texts = list(map(unread.stand_in, call.hidden))
        leaves = arguments.leaves(self.tensors, self.arrays, self.numbers, self.texts)
        self.containers: list[Any] = []
        self.arguments = nesting.built(call.outline, leaves, self.containers)
        self.extra = [nesting.built(x, leaves, self.containers) for x in call.extra]
        self.first_contents = list(map(nesting.contents, self.containers))

    def strided(self) -> list[int]:
        """The indexes of the tensors whose layout in memory has mattered."""
        return [at for at, value in self.values.items() if value.memory.is_strided_read]

    def read_texts(self) -> list[int]:
        return [at for at, text in enumerate(self.texts) if text.is_read]

    def _number(self, at: int, number: float) -> Any:
        varies = at in self._freedom.numbers or at >= self._call.own_numbers
        if self._freedom.symbolic is Symbolic.ALL and varies and math.isfinite(number):
            return self._recorder.numbers.input(
                number if type(number) is int else float(number), at
            )
        return number

    def _tensor(self, at: int, tensor: torch.Tensor) -> Any:
        if self._call.is_state[at]:
            self._real.movable.add(id(tensor))
            self._real.lift(tensor)
            return tensor
        recorder, numbers = self._recorder, self._recorder.numbers
        if problem := cells.unsupported(tensor):
            recorder.refuse(f"An argument {problem}")
        # An image's sides seldom change, and would make each size after a convolution a formula.
        free = 1 if tensor.dim() > 3 and at not in self._freedom.images else tensor.dim()
        free *= self._freedom.symbolic is Symbolic.ALL
        shape = [*map(numbers.size, tensor.shape[:free]), *tensor.shape[free:]]
        value = self.values[at] = recorder.placeholder(tensor.dtype, shape)
        self.feeds[node := recorder.read(value)] = at
        for axis, size in enumerate(shape):
            if isinstance(size, torch.SymInt):
                numbers.sizes[size.node.expr] = node, axis
        return Traced(value, recorder).requires_grad_(tensor.requires_grad)
