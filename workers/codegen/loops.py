"""Chooses the axes that a kernel loops over: enough to avoid dividing, and no more."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from dataflow.core.shapes import Shape
from dataflow.support.symbolic.arithmetic import divides, surely_equal
from placement.fusion.kernel import Kernel
from workers.codegen.expression import Expression, Given, Lookup, walk
from workers.codegen.index import Counter, Index, ravel, unravel
from workers.codegen.scope import Scope, Store


@dataclass(frozen=True)
class Axis:
    """Adjacent counters that move as one. The innermost stands for them all."""

    counters: tuple[Counter, ...]

    @property
    def counter(self) -> Counter:
        return self.counters[-1]

    @property
    def size(self) -> int:
        return math.prod(counter.size for counter in self.counters)

    def name(self, scope: Scope, name: str) -> None:
        scope.names.update(dict.fromkeys(self.counters, "") | {self.counter: name})


def counters_for(shape: Shape, kernel: Kernel) -> list[list[Counter]]:
    """For each axis, its counters: several where the kernel sees the elements in a finer shape."""
    size = math.prod(shape)
    strides = {1, *itertools.accumulate(reversed(shape), operator.mul)}
    for step in reversed(kernel.body):
        if surely_equal(step.type.size, size):
            for stride in itertools.accumulate(reversed(step.type.shape), operator.mul):
                if all(divides(other, stride) or divides(stride, other) for other in strides):
                    strides.add(stride)
    falling = sorted(strides, key=lambda stride: sum(divides(stride, x) for x in strides))
    counters = []
    for axis in range(len(shape)):
        low, high = math.prod(shape[axis + 1 :]), math.prod(shape[axis:])
        cuts = [x for x in falling if divides(low, x) and divides(x, high)]
        counters.append([Counter(outer // inner) for outer, inner in itertools.pairwise(cuts)])
    return counters


def offset_of(counters: Sequence[Counter]) -> Index:
    return ravel([counter.index for counter in counters], [counter.size for counter in counters])


def merged(counters: Sequence[Counter], stores: Iterable[Store], *others: Expression) -> list[Axis]:
    """The fewest axes that the stores and the other expressions can be written in; at least one."""
    stores = list(stores)
    indices = [store.offset for store in stores]
    for expression in walk((*others, *(store.value for store in stores))):
        indices += () if isinstance(expression, Given) else expression.indices
    sums = {each for index in indices for each in index.sums()}
    axes = [Axis((counters[0] if counters else Counter(1),))]
    for outer, inner in itertools.pairwise(counters):
        if all(surely_equal(each.step(outer), each.step(inner) * inner.size) for each in sums):
            axes[-1] = Axis((*axes[-1].counters, inner))
        else:
            axes.append(Axis((inner,)))
    return axes


def coordinates(axes: Sequence[Axis], flat: str, prefix: str, scope: Scope) -> str:
    """Name the axes, given the C variable that counts through them all. Returns declarations."""
    if len(axes) == 1:
        axes[0].name(scope, flat)
        return ""
    counter, lines = Counter(math.prod(axis.size for axis in axes)), []
    for number, index in enumerate(unravel(counter.index, [axis.size for axis in axes])):
        axes[number].name(scope, f"{prefix}{number}")
        lines.append(f"const {scope.index_type} {prefix}{number} = {index.c({counter: flat})};")
    return "\n".join(lines)


def vector_width(most: int, lane: Counter, roots: Iterable[Expression]) -> int:
    """The widest vector of at most this many lanes. A position that is looked up has only one."""
    counters = (counter for root in roots for counter in root.counters)
    if any(isinstance(each, Lookup) and lane in each.position.counters for each in counters):
        return 1
    return 1 << (most.bit_length() - 1)
