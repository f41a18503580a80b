"""Reductions, with the work that produces their operand and the work that follows them.

A kernel may hold several of one element type over the same axes, which then share one pass.

Floats are added plainly in short blocks, and the blocks with Kahan's compensation, so the error
does not grow with the length. Where the results are too few to fill the device, a first stage
reduces parts of the length into scratch memory, and a second reduces those in a fixed order.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from dataflow.primitives.base import Primitive
from dataflow.primitives.reduction import ArgReduce, Reduce
from dataflow.support.symbolic.arithmetic import deferred, smaller
from dataflow.support.symbolic.size import varies
from placement.fusion.kernel import Kernel
from placement.targets.scratch import most_parts
from workers.codegen import launch, loops, rowwise
from workers.codegen.accumulator import BLOCK, Accumulator
from workers.codegen.elements import Elements
from workers.codegen.expression import Expression, Given, Load
from workers.codegen.gpu import subgroups
from workers.codegen.index import Counter
from workers.codegen.launch import ceil_div
from workers.codegen.loops import Axis
from workers.codegen.scope import Scope, Store
from workers.codegen.source import ALONE, Stage, Target, c_type, render, size

# Vectors of columns that a work-item adds at once, so that it reads whole cache lines in runs.
_TILE = 8
# So many, when their sums are kept in the first cache and not in registers.
_STREAMED_TILE = 128


@dataclass(frozen=True)
class _Pass:
    """One launch: it combines each element over `reduced`, and does `stores` with the results."""

    kernel: Kernel
    target: Target
    primitives: list[Primitive]
    elements: list[Expression]
    kept: list[Counter]
    reduced: list[Counter]
    stores: list[Store]
    # The counter with the largest stride, which may be the batch, and the one with the smallest.
    outermost: Counter | None
    innermost: Counter | None
    parts: int = 1
    of_parts: bool = False  # it is the second launch

    @property
    def results(self) -> int:
        return math.prod(counter.size for counter in self.kept)

    @property
    def length(self) -> int:
        return math.prod(counter.size for counter in self.reduced)

    def axes(self, counters: list[Counter]) -> list[Axis]:
        return loops.merged(counters, self.stores, *self.elements)


def generate(kernel: Kernel, target: Target) -> tuple[Stage, ...]:
    if rowwise.is_rowwise(kernel):
        return rowwise.generate(kernel, target)
    found = kernel.find_all(Reduce, ArgReduce)
    step = found[0][1]
    by_axis = loops.counters_for(kernel.type_of(step.operands[0]).shape, kernel)
    counters = [counter for axis in by_axis for counter in axis]
    kept = [c for axis, n in zip(by_axis, step.type.shape, strict=True) if n > 1 for c in axis]
    offset = loops.offset_of(kept)
    results: dict[int, Expression] = {
        value: Given(each.type.dtype, f"result{n}", (offset,))
        for n, (value, each) in enumerate(found)
    }
    elements = Elements(kernel, results)
    whole = _Pass(
        kernel,
        target,
        [each.primitive for _, each in found],
        elements=[elements.at(each.operands[0], loops.offset_of(counters)) for _, each in found],
        kept=kept,
        reduced=[counter for counter in counters if counter not in kept],
        stores=[
            Store(f"out{n}", offset, elements.at(x, offset)) for n, x in enumerate(kernel.outputs)
        ],
        outermost=counters[0] if counters else None,
        innermost=counters[-1] if counters else None,
    )
    passes = [whole]
    kept_by_parts: dict[str, Expression] = {}
    if (parts := smaller(_parts_wanted(whole), most_parts(kernel))) > 1:
        part = Counter(parts)
        values = list(results.values())
        if isinstance(step.primitive, ArgReduce):
            kept_by_parts["positions"], values = values[0], [Given(whole.elements[0].dtype, "best")]
        partials = {f"partials{n}": value for n, value in enumerate(values)}
        kept_by_parts |= partials
        # A part's tables lie one after another, each as large as the results.
        pitch = len(kept_by_parts) * whole.results * step.type.dtype.size // values[0].dtype.size
        at = part.index * pitch + offset
        stores = [Store(name, offset, value) for name, value in kept_by_parts.items()]
        passes = [
            replace(whole, stores=stores, parts=parts),
            replace(
                whole,
                of_parts=True,
                elements=[Load(value.dtype, name, at) for name, value in partials.items()],
                reduced=[part],
                outermost=part,
                innermost=[part, *kept][-1],
            ),
        ]
    stages = []
    for one in passes:
        if target.schedule == "gpu":
            stage = _on_gpu(one)
        else:
            stage = _down_columns(one) if one.innermost in kept else _along_rows(one)
        body = stage.body
        number = "id1" if target.schedule == "cpu" else "get_global_id(1)"
        own = "" if one.of_parts else f"{number} * {len(kept_by_parts)} + "
        for n, (name, value) in enumerate(kept_by_parts.items()):
            pointer = f"global {c_type(value.dtype)} *"
            start = f"({own}{n}) * results * {step.type.dtype.size}"
            body = f"{pointer}{name} = ({pointer})(scratch + {start});\n{body}"
        arguments = (*stage.arguments, *launch.counts(kernel, target, results=one.results))
        stages.append(replace(stage, body=body, arguments=(*arguments, *elements.arguments)))
    return tuple(stages)


def _parts_wanted(whole: _Pass) -> int:
    target = whole.target
    if target.schedule == "gpu":
        # Several work-groups a compute unit hide the latency of memory.
        threads = 8 * target.compute_units * launch.group_size(target)
        groups = ceil_div(whole.results, _results_a_group(whole))
        return smaller(
            threads // (groups * launch.group_size(target)),
            whole.length * _results_a_group(whole) // (8 * launch.group_size(target)),
        )
    items = whole.results
    if whole.innermost in whole.kept:
        items = ceil_div(items, _TILE * target.vector_width)
    return launch.cpu_items(target, whole.results * whole.length) // items


def _sums(one: _Pass, scope: Scope) -> list[Accumulator]:
    return [
        Accumulator(primitive, element.dtype, number, scope.helpers)
        for number, (primitive, element) in enumerate(
            zip(one.primitives, one.elements, strict=True)
        )
    ]


def _render(template: str, one: _Pass, scope: Scope, **names: Any) -> str:
    return render(template, sums=_sums(one, scope), block=BLOCK, **names)


def _values(one: _Pass, scope: Scope) -> str:
    return "\n".join(scope.assign(f"value{n}", each) for n, each in enumerate(one.elements))


def _reduced_loops(one: _Pass, axes: list[Axis], scope: Scope) -> list[tuple[str, str, str]]:
    """Each loop's variable, start and end. The outermost is the one that parts share."""
    found = []
    for number, axis in enumerate(axes):
        axis.name(scope, f"r{number}")
        is_shared = number == 0 and (one.parts > 1 or one.outermost in axis.counters)
        found.append(
            (f"r{number}", *(("begin", "end") if is_shared else ("0", size(axis.size, "end"))))
        )
    return found


def _cpu_stage(one: _Pass, body: str, scope: Scope, items: int, length: int, step: int) -> Stage:
    sharing = ceil_div(launch.cpu_items(one.target, one.results * one.length), one.parts)
    items_each = ceil_div(items, sharing)
    length_each = ceil_div(length, one.parts * step) * step
    sizes = {"items": items, "items_each": items_each, "length": length, "length_each": length_each}
    return Stage(
        one.primitives[0].kind,
        body,
        global_size=(ceil_div(items, items_each), one.parts),
        local_size=ALONE,
        arguments=launch.counts(one.kernel, one.target, **sizes),
        helpers=tuple(scope.helpers),
    )


def _along_rows(one: _Pass) -> Stage:
    """For a CPU, where the innermost axis is reduced: vectors run along it."""
    scope = launch.outermost_scope(one.kernel, one.target)
    kept, reduced = one.axes(one.kept), one.axes(one.reduced)
    inner = reduced[-1]
    invariants = scope.hoist(one.elements, one.kept + one.reduced)
    where = loops.coordinates(kept, "item", "i", scope)
    where += "\n" + scope.hoist(one.elements, one.reduced)
    nest = _reduced_loops(one, reduced, scope)
    is_fixed = nest[-1][1] == "0" and not varies(inner.size)
    most = min(one.target.vector_width, inner.size) if is_fixed else one.target.vector_width
    width = loops.vector_width(most, inner.counter, one.elements)
    has_tail = width > 1 and (not is_fixed or one.target.sizes_vary or inner.size % width > 0)
    body = _render(
        "reduce_rows.cl",
        one,
        scope,
        invariants=invariants,
        where=where,
        nest=nest,
        width=width,
        vector=_values(one, scope.inner(inner.counter, width)),
        scalar=_values(one, scope.inner()) if has_tail else "",
        finish=scope.inner().store(one.stores),
    )
    step = width if len(reduced) == 1 else 1
    return _cpu_stage(one, body, scope, one.results, reduced[0].size, step)


def _down_columns(one: _Pass) -> Stage:
    """For a CPU, where the innermost axis is kept: each lane has a result of its own."""
    scope = launch.outermost_scope(one.kernel, one.target)
    *outer, inner = one.axes(one.kept)
    reduced = one.axes(one.reduced)
    roots = [*one.elements, *(store.value for store in one.stores)]
    lanes, any_size = one.target.vector_width, one.target.sizes_vary or varies(inner.size)
    if varies(inner.size):
        lanes = lanes if inner.size >= lanes else 1
    width = loops.vector_width(launch.power_of_two(inner.size, lanes), inner.counter, roots)
    most = _TILE if len(one.elements) < 3 and not any_size else _TILE // 2
    # Where one work-item would take every tile, it does better to read each row straight through.
    streams = one.target.compute_units == 1 and not any_size
    unrolled = not streams or inner.size <= most * width
    most = most if unrolled else _STREAMED_TILE
    tiles = ceil_div(inner.size, most * width)
    vectors = most if any_size else ceil_div(inner.size, tiles * width)
    invariants = scope.hoist(one.elements, one.kept + one.reduced)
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
        columns=size(inner.size, "columns"),
        tiles=size(tiles, "tiles"),
        vectors=vectors,
        unrolled=unrolled,
        ragged=any_size or tiles * vectors * width != inner.size,
        vector=_values(one, scope.inner(inner.counter, width)),
        finish=scope.inner(inner.counter, width).store(one.stores),
    )
    return _cpu_stage(one, body, scope, one.results // inner.size * tiles, reduced[0].size, 1)


def _results_a_group(one: _Pass) -> int:
    """A power of two. The rest of a work-group shares the length of each of them."""
    sizes = launch.group_size(one.target), one.length, one.results
    return deferred(_side_by_side, *sizes, one.innermost in one.kept, least=1)


def _side_by_side(threads: int, length: int, results: int, are_adjacent: bool) -> int:
    fewest = threads // launch.sharers(threads, length)
    # 32 neighbours read one run of memory together.
    return (
        max(fewest, min(32, threads, 1 << (results - 1).bit_length())) if are_adjacent else fewest
    )


def _on_gpu(one: _Pass) -> Stage:
    scope = launch.outermost_scope(one.kernel, one.target)
    threads, width = launch.group_size(one.target), _results_a_group(one)
    where = loops.coordinates(one.axes(one.kept), "item", "i", scope)
    body = scope.inner()
    invariants = body.hoist(one.elements, one.reduced)
    place = loops.coordinates(one.axes(one.reduced), "place", "r", body)
    primitive, columns = one.primitives[0], one.innermost in one.kept
    shuffle = None
    if not (columns or isinstance(primitive, ArgReduce)):
        shuffle = subgroups.shuffle_for(one.target, threads, _sums(one, scope))
    text = _render(
        "arg_reduce_gpu.cl" if isinstance(primitive, ArgReduce) else "reduce_gpu.cl",
        one,
        scope,
        index=scope.index_type,
        size=threads,
        columns=columns,
        shuffle=shuffle,
        of_parts=one.of_parts,
        beats="<" if isinstance(primitive, ArgReduce) and not primitive.largest else ">",
        where=where,
        invariants=invariants,
        work=place + "\n" + _values(one, body),
        finish=scope.inner().store(one.stores),
    )
    sizes = {
        "results_each": width,
        "length": one.length,
        "length_each": ceil_div(one.length, one.parts),
    }
    stage = Stage(
        one.primitives[0].kind,
        text,
        global_size=(ceil_div(one.results, width) * threads, one.parts),
        local_size=(threads, 1),
        arguments=launch.counts(one.kernel, one.target, **sizes),
        helpers=tuple(scope.helpers),
    )
    return subgroups.using(stage, shuffle, one.target)
