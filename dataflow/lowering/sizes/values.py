"""Follows arithmetic on shapes, and on the driver's integers, to the sizes that it gives."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from dataflow.core.shapes import Size
from dataflow.ir.nodes import Node
from dataflow.lowering.partial_evaluation import PartialEvaluator
from dataflow.lowering.sizes.signatures import Reading
from dataflow.lowering.sizes.symbols import Symbols
from dataflow.primitives import elementwise as each
from dataflow.primitives.base import Primitive
from dataflow.primitives.boundary import CheckDivisor
from dataflow.primitives.indexing import Gather
from dataflow.primitives.movement import Broadcast, Concat, Reshape, Slice, Transpose
from dataflow.primitives.reduction import Reduce
from dataflow.primitives.sources import Iota
from dataflow.support.symbolic.example import Example, SpecialisationError
from dataflow.support.symbolic.size import estimate, symbols_in, varies
from dataflow.support.traversal import unvisited

# A tensor's elements in row-major order. A bool is 0 or 1.
Elements = tuple[Size, ...]

# A shape, or the pads of one, with room to spare.
_LONGEST = 256
_FUNCTIONS: dict[Primitive, Callable[..., Any]] = {
    each.copy: lambda x: x,
    each.negative: operator.neg,
    each.absolute: abs,
    each.sign: lambda x: 1 if x > 0 else -(x < 0),
    each.relu: lambda x: max(x, 0),
    each.add: operator.add,
    each.subtract: operator.sub,
    each.multiply: operator.mul,
    each.floor_divide: lambda a, b: a // b if b else 0,
    each.floor_modulo: lambda a, b: a % b if b else 0,
    each.maximum: max,
    each.minimum: min,
    # Only a comparison with zero is guarded.
    each.equal: lambda a, b: not a - b,
    each.not_equal: lambda a, b: bool(a - b),
    each.less: operator.lt,
    each.less_equal: operator.le,
    each.logical_and: operator.and_,
    each.logical_or: operator.or_,
    each.logical_not: operator.not_,
    each.Select(): lambda chosen, a, b: a if chosen else b,
}
_FOLLOWED = Iota, Broadcast, Concat, Reshape, Slice, Transpose, Gather, Reduce, each.Cast


class SizeValues:
    def __init__(self, evaluator: PartialEvaluator, symbols: Symbols) -> None:
        self._evaluator, self._symbols = evaluator, symbols
        # Of the nodes that have some symbolic element, or have been followed.
        self._known: dict[Node, Elements] = {}

    def note(self, node: Node, elements: Elements) -> None:
        self._known[node] = elements

    def unguarded(self, node: Node) -> Elements | None:
        """A new node's elements, if they follow from symbolic sizes in the same way at any size.

        Where they do not, the devices can compute them, and the segment needs no guard for that.
        """
        primitive, known = node.primitive, self._known
        if not (isinstance(primitive, Iota) or any(x in known for x in node.inputs)):
            return None
        if not (_is_followed(node) or isinstance(primitive, CheckDivisor)):
            return None
        operands = [known.get(x) or self._constant(x) for x in node.inputs]
        if None in operands:
            return None
        try:
            with Example(self._symbols.sizes) as trial:
                elements = _elements(node, operands)  # type: ignore[arg-type]
        except SpecialisationError:
            return None
        if trial.conditions or elements is None or not (node.inputs or symbols_in(elements)):
            return None
        return elements if _are_held(node, elements) else None

    def exact(self, node: Node) -> Size | None:
        """The value of an integer scalar that follows from constants and shapes alone."""
        elements = self._known.get(node) or self._constant(node)
        return elements[0] if elements else None

    def size(self, node: Node, name: str) -> Size:
        """The value of an integer scalar that the driver can evaluate, with the guards it takes."""
        evaluator, symbols = self._evaluator, self._symbols
        if elements := self._known.get(node) or self._constant(node):
            symbols.has_varied(name, estimate(elements[0]))
            return elements[0]
        has_varied = symbols.has_varied(name, int(evaluator.slots[evaluator.slot(node)].item()))
        if (has_varied or self._known) and self._follow(node, has_varied):
            return self._known[node][0]
        return evaluator.observed(node, int)

    def _constant(self, node: Node) -> Elements | None:
        value = self._evaluator.constant(node) if _is_short(node) else None
        return None if value is None else tuple(map(int, value.flat))

    def _follow(self, root: Node, has_varied: bool) -> bool:
        """Where the arithmetic can be followed no further, a value is read in each run."""
        evaluator, known = self._evaluator, self._known

        def is_source(node: Node) -> bool:
            return not _is_followed(node) or evaluator.constant(node) is not None

        seen: dict[Node, None] = {}
        for node in unvisited(
            root, seen.__contains__, lambda x: () if x in known or is_source(x) else x.inputs
        ):
            seen[node] = None
        read: dict[Node, Elements] = {}
        for node in seen:
            if node not in known and is_source(node) and not self._constant(node):
                read[node] = tuple(map(int, evaluator.slots[evaluator.slot(node)].flat))
                if has_varied:
                    read[node] = self._symbols.choose(f"{node.origin.name}:", read[node], vary=True)
        if not symbols_in([*read.values(), *(known.get(node) for node in seen)]):
            return False
        for node, elements in read.items():
            evaluator.guard(evaluator.slot(node), Reading.of(elements, elements=True), again=True)
        known |= read
        for node in (node for node in seen if node not in known):
            found = self._constant(node) or _elements(node, [known[x] for x in node.inputs])
            if found is None or not _are_held(node, found):
                raise SpecialisationError(self._symbols.expected()[-1])
            known[node] = found
        return True


def _is_short(node: Node) -> bool:
    type = node.type
    is_whole = type.shape is not None and type.dtype.dtype.kind in "biu"
    return is_whole and not varies(type.size) and 0 < type.size <= _LONGEST


def _is_followed(node: Node) -> bool:
    primitive = node.primitive
    is_listed = isinstance(primitive, _FOLLOWED) or primitive in _FUNCTIONS
    return is_listed and all(map(_is_short, (node, *node.inputs)))


def _are_held(node: Node, elements: Elements) -> bool:
    """Whether none wraps in the node's type."""
    dtype = node.type.dtype
    return dtype.is_bool or all(int(dtype.min) <= x <= int(dtype.max) for x in elements)


def _elements(node: Node, operands: Sequence[Elements]) -> Elements | None:
    primitive, shape = node.primitive, node.type.shape
    listed = [element for operand in operands for element in operand]
    # NumPy rearranges each operand's positions in that list.
    positions, start = [], 0
    for type in node.operand_types:
        positions.append(np.arange(start, start + type.size).reshape(type.shape))
        start += type.size

    def picked(array: Any) -> Elements:
        return tuple(listed[at] for at in np.ravel(array))

    results: Any
    match primitive:
        case CheckDivisor():
            return (1,) if all(listed) else None
        case Iota(steps=steps, start=first):
            results = (first + sum(map(operator.mul, at, steps)) for at in np.ndindex(shape))
        case each.Cast():
            results = map(bool, listed) if node.type.dtype.is_bool else listed
        case each.Elementwise():
            columns = (picked(np.broadcast_to(x, shape)) for x in positions)
            results = map(_FUNCTIONS[primitive], *columns)
        case Reduce(combine=combine, axes=axes):
            length = math.prod(positions[0].shape[axis] for axis in axes)
            rows = np.moveaxis(positions[0], axes, range(-len(axes), 0)).reshape(-1, length)
            results = (reduce(_FUNCTIONS[combine], picked(row)) for row in rows)
        case Gather():
            indices = np.array(list(map(int, operands[1]))).reshape(positions[1].shape)
            results = picked(primitive.evaluate(positions[0], indices))
        case _:
            results = picked(primitive.evaluate(*positions))
    return tuple(x if varies(x) else int(x) for x in results)
