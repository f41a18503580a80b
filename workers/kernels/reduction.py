"""Reductions, with the work that produces their operand and the work that follows them.

Floats are added plainly in short blocks, and the blocks with Kahan's compensation, so the error
does not grow with the length. Where the results are too few to fill the device, a first stage
reduces parts of the length into scratch memory, and a second reduces those in a fixed order.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from dataflow.dtypes import DType
from dataflow.primitives import elementwise as each
from dataflow.primitives.reduction import ArgReduce, Reduce, identity_of
from placement.kernel import Kernel, most_parts
from workers.kernels import arithmetic, launch, loops
from workers.kernels.elements import Elements
from workers.kernels.expression import Expression, Given, Load
from workers.kernels.index import Counter
from workers.kernels.launch import ceil_div
from workers.kernels.loops import Axis
from workers.kernels.scope import Scope, Store
from workers.kernels.source import Stage, Target, c_type, render

# A plain sum of this many equal floats is off by less than one part in a million.
_BLOCK = 64
# Vectors of columns that a work-item adds at once, so that it reads whole cache lines in runs.
_TILE = 8


@dataclass(frozen=True)
class _Pass:
    """One launch: it combines `element` over `reduced`, and does `stores` with the result."""

    kernel: Kernel
    target: Target
    primitive: Reduce | ArgReduce
    element: Expression
    kept: list[Counter]
    reduced: list[Counter]
    stores: list[Store]
    # The counter with the largest stride, which may be the batch, and the one with the smallest.
    outermost: Counter | None
    innermost: Counter | None
    parts: int = 1

    @property
    def results(self) -> int:
        return math.prod(counter.size for counter in self.kept)

    @property
    def length(self) -> int:
        return math.prod(counter.size for counter in self.reduced)

    def axes(self, counters: list[Counter]) -> list[Axis]:
        return loops.merged(counters, self.stores, self.element)


def generate(kernel: Kernel, target: Target) -> tuple[Stage, ...]:
    found = kernel.find(Reduce, ArgReduce)
    assert found is not None
    value, step = found
    assert isinstance(step.primitive, Reduce | ArgReduce)
    by_axis = loops.counters_for(kernel.type_of(step.operands[0]).shape, kernel)
    counters = [counter for axis in by_axis for counter in axis]
    kept = [
        c for axis, size in zip(by_axis, step.type.shape, strict=True) if size > 1 for c in axis
    ]
    offset = loops.offset_of(kept)
    result = Given(step.type.dtype, "result", (offset,))
    elements = Elements(kernel, {value: result})
    whole = _Pass(
        kernel,
        target,
        step.primitive,
        element=elements.at(step.operands[0], loops.offset_of(counters)),
        kept=kept,
        reduced=[counter for counter in counters if counter not in kept],
        stores=[
            Store(f"out{n}", offset, elements.at(x, offset)) for n, x in enumerate(kernel.outputs)
        ],
        outermost=counters[0] if counters else None,
        innermost=counters[-1] if counters else None,
    )
    passes = [whole]
    if (parts := min(_parts_wanted(whole), most_parts(kernel))) > 1:
        part = Counter(parts)
        partial = Load(result.dtype, "partials", part.index * whole.results + offset)
        passes = [
            replace(whole, stores=[Store("partials", offset, result)], parts=parts),
            replace(
                whole, element=partial, reduced=[part], outermost=part, innermost=[part, *kept][-1]
            ),
        ]
    stages = []
    for number, one in enumerate(passes):
        if target.schedule == "gpu":
            stage = _on_gpu(one)
        else:
            stage = _down_columns(one) if one.innermost in kept else _along_rows(one)
        body = stage.body
        if parts > 1:
            pointer = f"global {c_type(result.dtype)} *"
            own = "" if number else " + get_global_id(1) * results"
            body = f"{pointer}partials = ({pointer})scratch{own};\n{body}"
        arguments = (*stage.arguments, *launch.counts(kernel, target, results=one.results))
        stages.append(replace(stage, body=body, arguments=(*arguments, *elements.arguments)))
    return tuple(stages)


def _parts_wanted(whole: _Pass) -> int:
    target = whole.target
    if target.schedule == "gpu":
        # Several work-groups a compute unit hide the latency of memory.
        threads = 8 * target.compute_units * launch.group_size(target)
        groups = ceil_div(whole.results, _results_a_group(whole))
        return min(
            threads // (groups * launch.group_size(target)),
            whole.length * _results_a_group(whole) // (8 * launch.group_size(target)),
        )
    items = whole.results
    if whole.innermost in whole.kept:
        items = ceil_div(items, _TILE * target.vector_width)
    return launch.cpu_items(target, whole.results * whole.length) // items


class _Accumulator:
    """Writes the C that combines values, for the templates."""

    def __init__(self, combine: each.Function, dtype: DType, scope: Scope) -> None:
        self._combine, self._dtype, self._helpers = combine, dtype, scope.helpers
        self.compensated = combine is each.add and dtype.is_floating

    def type(self, width: int = 1) -> str:
        return arithmetic.register_type(self._dtype, width)

    def identity(self, width: int = 1) -> str:
        value = arithmetic.literal(identity_of(self._combine, self._dtype), self._dtype)
        return arithmetic.splat(value, self._dtype, width)

    def combine(self, a: str, b: str, width: int = 1) -> str:
        return arithmetic.apply(self._combine, (a, b), self._dtype, width, self._helpers)

    def lane(self, scalar: str) -> str:
        """A scalar as a vector's lane, or the reverse."""
        return f"-{scalar}" if self._dtype.is_bool else scalar

    def collect(self, total: str, error: str, block: str, width: int = 1) -> str:
        """The statement that adds a block's result to the total."""
        if not self.compensated:
            return f"{total} = {self.combine(total, block, width)};"
        self._helpers[render("compensated.cl", type=self.type(width))] = None
        return f"add_compensated_{self.type(width)}(&{total}, &{error}, {block});"


def _render(template: str, one: _Pass, scope: Scope, **names: Any) -> str:
    if isinstance(one.primitive, Reduce):
        combine = one.primitive.combine
    else:
        combine = each.maximum if one.primitive.largest else each.minimum
    accumulator = _Accumulator(combine, one.element.dtype, scope)
    return render(template, acc=accumulator, block=_BLOCK, **names)


def _reduced_loops(one: _Pass, axes: list[Axis], scope: Scope) -> list[tuple[str, str, str]]:
    """Each loop's variable, start and end. The outermost is the one that parts share."""
    found = []
    for number, axis in enumerate(axes):
        axis.name(scope, f"r{number}")
        varies = number == 0 and (one.parts > 1 or one.outermost in axis.counters)
        found.append((f"r{number}", *(("begin", "end") if varies else ("0", str(axis.size)))))
    return found


def _cpu_stage(one: _Pass, body: str, scope: Scope, items: int, length: int, step: int) -> Stage:
    sharing = ceil_div(launch.cpu_items(one.target, one.results * one.length), one.parts)
    items_each = ceil_div(items, sharing)
    length_each = ceil_div(length, one.parts * step) * step
    sizes = {"items": items, "items_each": items_each, "length": length, "length_each": length_each}
    return Stage(
        one.primitive.kind,
        body,
        global_size=(ceil_div(items, items_each), one.parts),
        local_size=(1, 1),
        arguments=launch.counts(one.kernel, one.target, **sizes),
        helpers=tuple(scope.helpers),
    )


def _along_rows(one: _Pass) -> Stage:
    """For a CPU, where the innermost axis is reduced: vectors run along it."""
    scope = launch.outermost_scope(one.kernel, one.target)
    kept, reduced = one.axes(one.kept), one.axes(one.reduced)
    inner = reduced[-1]
    invariants = scope.hoist([one.element], one.kept + one.reduced)
    where = loops.coordinates(kept, "item", "i", scope)
    where += "\n" + scope.hoist([one.element], one.reduced)
    nest = _reduced_loops(one, reduced, scope)
    is_fixed = nest[-1][1] == "0"
    most = min(one.target.vector_width, inner.size) if is_fixed else one.target.vector_width
    width = loops.vector_width(most, inner.counter, [one.element])
    has_tail = width > 1 and (not is_fixed or inner.size % width > 0)
    body = _render(
        "reduce_rows.cl",
        one,
        scope,
        invariants=invariants,
        where=where,
        nest=nest,
        width=width,
        vector=scope.inner(inner.counter, width).assign("value", one.element),
        scalar=scope.inner().assign("value", one.element) if has_tail else "",
        finish=scope.inner().store(one.stores),
    )
    step = width if len(reduced) == 1 else 1
    return _cpu_stage(one, body, scope, one.results, reduced[0].size, step)


def _down_columns(one: _Pass) -> Stage:
    """For a CPU, where the innermost axis is kept: each lane has a result of its own."""
    scope = launch.outermost_scope(one.kernel, one.target)
    *outer, inner = one.axes(one.kept)
    reduced = one.axes(one.reduced)
    roots = [one.element, *(store.value for store in one.stores)]
    width = loops.vector_width(min(one.target.vector_width, inner.size), inner.counter, roots)
    tiles = ceil_div(inner.size, _TILE * width)
    invariants = scope.hoist([one.element], one.kept + one.reduced)
    where = loops.coordinates(outer, "row", "i", scope) if outer else ""
    inner.name(scope, "column")
    nest = _reduced_loops(one, reduced, scope)
    body = _render(
        "reduce_columns.cl",
        one,
        scope,
        invariants=invariants,
        where=where,
        nest=nest,
        width=width,
        columns=inner.size,
        tiles=tiles,
        vectors=ceil_div(inner.size, tiles * width),
        vector=scope.inner(inner.counter, width).assign("value", one.element),
        finish=scope.inner(inner.counter, width).store(one.stores),
    )
    return _cpu_stage(one, body, scope, one.results // inner.size * tiles, reduced[0].size, 1)


def _results_a_group(one: _Pass) -> int:
    """A power of two. The rest of a work-group shares the length of each of them."""
    size = launch.group_size(one.target)
    sharing = min(size, 1 << max(one.length // 4, 1).bit_length() - 1)
    if one.innermost not in one.kept:
        return size // sharing
    # 32 neighbours read one run of memory together.
    return max(size // sharing, min(32, size, 1 << (one.results - 1).bit_length()))


def _on_gpu(one: _Pass) -> Stage:
    scope = launch.outermost_scope(one.kernel, one.target)
    size, width = launch.group_size(one.target), _results_a_group(one)
    where = loops.coordinates(one.axes(one.kept), "item", "i", scope)
    body = scope.inner()
    invariants = body.hoist([one.element], one.reduced)
    place = loops.coordinates(one.axes(one.reduced), "place", "r", body)
    is_position = isinstance(one.primitive, ArgReduce)
    text = _render(
        "arg_reduce_gpu.cl" if is_position else "reduce_gpu.cl",
        one,
        scope,
        index=scope.index_type,
        size=size,
        columns=one.innermost in one.kept,
        beats="<" if isinstance(one.primitive, ArgReduce) and not one.primitive.largest else ">",
        where=where,
        invariants=invariants,
        element=place + "\n" + body.assign("value", one.element),
        finish=scope.inner().store(one.stores),
    )
    sizes = {
        "results_each": width,
        "length": one.length,
        "length_each": ceil_div(one.length, one.parts),
    }
    return Stage(
        one.primitive.kind,
        text,
        global_size=(ceil_div(one.results, width) * size, one.parts),
        local_size=(size, 1),
        arguments=launch.counts(one.kernel, one.target, **sizes),
        helpers=tuple(scope.helpers),
    )
