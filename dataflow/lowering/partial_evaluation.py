"""Partial evaluation: the values that the driver computes with NumPy, around a segment.

Lowering specialises on a run's values only through guards: on a register's type, a size, the way
that a predicate goes. A segment holds for every run whose guards give the same answers, so they are
its cache key. The work is recorded as steps, each of which appends one value to a list of slots.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any, TypeAlias, TypeVar

import numpy as np

from dataflow.errors import DataflowError
from dataflow.ir.nodes import Node
from dataflow.lowering.instructions import Register
from dataflow.primitives.base import Primitive
from dataflow.primitives.boundary import Read
from dataflow.primitives.lists import ListType
from dataflow.primitives.sources import Constant
from dataflow.primitives.standalone import needs_opencl
from dataflow.support.symbolic.example import current_example
from dataflow.support.symbolic.size import bound, estimate, symbols_in
from dataflow.support.traversal import unvisited

T = TypeVar("T")

# A function, and the slots of its arguments. Slot 0 holds the registers.
Step: TypeAlias = tuple[Callable[..., Any], tuple[int, ...]]

# Beyond these, NumPy takes longer than a round trip to a device.
_MOST_ELEMENTS = 1 << 14
_DEEPEST = 100
_NEVER = 1 << 30


class GraphBreakError(Exception):
    """The value is on the devices, or is for them to compute. The segment must end first."""


@dataclass(frozen=True)
class Guard:
    steps: tuple[Step, ...]  # those to run first
    slot: int
    observe: Callable[[Any], Hashable]


def run_steps(steps: Sequence[Step], slots: list[Any]) -> None:
    for function, arguments in steps:
        if len(arguments) == 1:
            slots.append(function(slots[arguments[0]]))
        else:
            slots.append(function(*[slots[x] for x in arguments]))


def stays_in_driver(node: Node) -> bool:
    """Whether it is something that no device could hold or compute."""
    if isinstance(node.type, ListType) or node.primitive.in_driver:
        return True
    return any(x.type.dtype.host_only for x in (node, *node.inputs))


class PartialEvaluator:
    def __init__(self, registers: Mapping[Register, Any]) -> None:
        self.slots: list[Any] = [registers]
        self.guards: list[tuple[Guard, Hashable]] = []
        # The steps since the last guard.
        self.steps: list[Step] = []
        self.slot_of: dict[Node, int] = {}
        # The ops that it has evaluated.
        self.ops: set[str] = set()
        self._answers: dict[Hashable, Hashable] = {}
        self._taken: dict[Hashable, int] = {}
        self._depth: dict[Node, int] = {}
        self._constants: dict[Node, np.ndarray] = {}

    def load(self, register: Register) -> int:
        return self.step(itemgetter(register), 0)

    def step(self, function: Callable[..., Any], *arguments: int, key: Hashable = None) -> int:
        """Run a step, unless one with this key has run on these arguments."""
        if (key, arguments) in self._taken:
            return self._taken[key, arguments]
        self.steps.append((function, arguments))
        run_steps(self.steps[-1:], self.slots)
        if key is not None:
            self._taken[key, arguments] = len(self.slots) - 1
        return len(self.slots) - 1

    def guard(self, slot: int, observe: Callable[[Any], Hashable], again: bool = False) -> Any:
        if again or (slot, observe) not in self._answers:
            answer = self._answers[slot, observe] = observe(self.slots[slot])
            self.guards.append((Guard(tuple(self.steps), slot, observe), answer))
            self.steps = []
        return self._answers[slot, observe]

    def observed(self, node: Node, observe: Callable[[Any], Hashable]) -> Any:
        """A property of a node's value, on which the segment is then guarded."""
        value = self.constant(node)
        return self.guard(self.slot(node), observe) if value is None else observe(value)

    def is_known(self, node: Node) -> bool:
        """Whether its value can be had cheaply before the segment runs."""
        for each in unvisited(node, self._depth.__contains__, self._operands):
            self._depth[each] = self._depth_of(each)
        return self._depth[node] <= _DEEPEST

    def constant(self, node: Node) -> np.ndarray | None:
        """Its value, if that is cheap to get and the same in every run."""
        if not self.is_known(node) or self._depth[node]:
            return None
        for each in unvisited(node, self._constants.__contains__, lambda x: x.inputs):
            self._constants[each] = host_function(each)(*(self._constants[x] for x in each.inputs))
        return self._constants[node]

    def slot(self, node: Node) -> int:
        if not self.is_known(node):
            raise GraphBreakError
        for each in unvisited(node, self.slot_of.__contains__, self._varying_operands):
            if (value := self.constant(each)) is not None:
                self.slot_of[each] = self.step(partial(same, value), key=Constant(value))
                continue
            operands = [self.slot_of[x] for x in each.inputs]
            # It was found cheap at the example's sizes. This guards on that.
            if not stays_in_driver(each) and any(x > _MOST_ELEMENTS for x in _sizes(each)):
                raise GraphBreakError
            key = None if each.primitive.effect else each.primitive
            self.slot_of[each] = self.step(host_function(each), *operands, key=key)
            self.ops.add(each.origin.name)
        return self.slot_of[node]

    def _operands(self, node: Node) -> Sequence[Node]:
        return node.inputs if node not in self.slot_of and _is_cheap(node) else ()

    def _varying_operands(self, node: Node) -> Sequence[Node]:
        return node.inputs if self._depth[node] else ()

    def _depth_of(self, node: Node) -> int:
        """How many small steps lie behind it, one after another. A constant has none."""
        if node in self.slot_of:
            return 1
        if not _is_cheap(node):
            return _NEVER
        deepest = max((self._depth[x] for x in node.inputs), default=0)
        if isinstance(node.type, ListType) or node.primitive.effect or _is_symbolic(node):
            return max(deepest, 1)
        return deepest + (deepest > 0 and not stays_in_driver(node))


def _is_cheap(node: Node) -> bool:
    primitive = node.primitive
    if isinstance(primitive, Constant) or stays_in_driver(node):
        return True
    if primitive.host_only or isinstance(primitive, Read) or needs_opencl(primitive):
        return False
    is_defined = type(primitive).evaluate is not Primitive.evaluate
    return is_defined and all(estimate(size) <= _MOST_ELEMENTS for size in _sizes(node))


def _sizes(node: Node) -> list[int]:
    """A constant may be of any size, but its readers may not."""
    return (
        [] if isinstance(node.primitive, Constant) else [x.type.size for x in (node, *node.inputs)]
    )


def _is_symbolic(node: Node) -> bool:
    example = current_example()
    return bool(example and example.sizes and symbols_in(node.primitive))


def at_example(value: T) -> T:
    """With the sizes of the run in progress in place of any symbols."""
    example = current_example()
    return bound(value, example.sizes) if example and example.sizes else value


def host_function(node: Node) -> Callable[..., Any]:
    primitive, origin = node.primitive, node.origin
    is_symbolic = _is_symbolic(node)
    dtype = None if primitive.in_driver else node.type.dtype.dtype

    def evaluate(*operands: Any) -> Any:
        try:
            value = (at_example(primitive) if is_symbolic else primitive).evaluate(*operands)
        except DataflowError as error:
            raise type(error)(f"{origin}: {error}") from None
        return value if dtype is None else np.asarray(value, dtype)

    return evaluate


def same(value: Any) -> Any:
    return value
