"""Kernels that pass over each row several times: softmax, layer normalisation, their gradients.

A pass does every reduction and every store whose needs the earlier passes have met. The row is in
cache by then, so a pass redoes cheap arithmetic. On a CPU, what was costly is kept on the stack.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field

from dataflow.core.shapes import TensorType
from dataflow.primitives.elementwise import Elementwise
from dataflow.primitives.reduction import Reduce
from dataflow.support.symbolic.arithmetic import deferred, divides, surely_less
from dataflow.support.symbolic.size import varies
from placement.fusion.kernel import Kernel
from workers.codegen import arithmetic, launch, loops
from workers.codegen.accumulator import BLOCK, Accumulator
from workers.codegen.elements import Elements
from workers.codegen.expression import Apply, Expression, Given, walk
from workers.codegen.gpu import subgroups
from workers.codegen.launch import ceil_div
from workers.codegen.loops import Axis
from workers.codegen.scope import Scope, Store
from workers.codegen.source import ALONE, Stage, Target, render, size

# The longest row, and the most values of each element, that are kept between passes.
_LONGEST_KEPT, _MOST_KEPT = 4096, 4


@dataclass
class _Pass:
    sums: list[tuple[Accumulator, Expression]] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)

    @property
    def roots(self) -> list[Expression]:
        return [*(value for _, value in self.sums), *(store.value for store in self.stores)]


def is_rowwise(kernel: Kernel) -> bool:
    """Whether it does more than reduce once and finish the results."""
    reductions = kernel.find_all(Reduce)
    if not reductions:
        return False
    if any(kernel.type_of(x).size != reductions[0][1].type.size for x in kernel.outputs):
        return True
    later: set[int] = set()
    for value, step in enumerate(kernel.body, len(kernel.inputs)):
        is_reduction, follows = isinstance(step.primitive, Reduce), later & set(step.operands)
        if is_reduction and follows:
            return True
        if is_reduction or follows:
            later.add(value)
    return False


def generate(kernel: Kernel, target: Target) -> tuple[Stage, ...]:
    rows = _Rows(kernel, target)
    return (rows.on_cpu() if target.schedule == "cpu" else rows.on_gpu(),)


class _Rows:
    def __init__(self, kernel: Kernel, target: Target) -> None:
        self._kernel, self._target = kernel, target
        self._scope = launch.outermost_scope(kernel, target)
        reductions = kernel.find_all(Reduce)
        self._count = reductions[0][1].type.size
        self._length = kernel.type_of(reductions[0][1].operands[0]).size // self._count
        outer, self._inner = loops.counters_for((self._count, self._length), kernel)
        row, offset = loops.offset_of(outer), loops.offset_of(outer + self._inner)
        results: dict[int, Expression] = {
            value: Given(step.type.dtype, f"result{number}", (row,))
            for number, (value, step) in enumerate(reductions)
        }
        self._elements = elements = Elements(kernel, results)

        self._passes: list[_Pass] = []
        found_after: dict[Expression, int] = {}

        def earliest(expression: Expression) -> int:
            number = max(found_after.get(part, 0) for part in walk([expression]))
            self._passes += (_Pass() for _ in range(len(self._passes), number + 1))
            return number

        for number, (value, step) in enumerate(reductions):
            element = elements.at(step.operands[0], offset)
            found_after[results[value]] = (turn := earliest(element)) + 1
            accumulator = Accumulator(step.primitive, element.dtype, number, self._scope.helpers)
            self._passes[turn].sums.append((accumulator, element))
        self._last_stores = []
        for number, value in enumerate(kernel.outputs):
            if kernel.type_of(value).size == self._count:
                self._last_stores.append(Store(f"out{number}", row, elements.at(value, row)))
            else:
                element = elements.at(value, offset)
                self._passes[earliest(element)].stores.append(
                    Store(f"out{number}", offset, element)
                )

        stores = [*self._last_stores, *(store for one in self._passes for store in one.stores)]
        summed = [element for one in self._passes for _, element in one.sums]
        self._row_axes = loops.merged(outer, stores, *summed)
        self._axes = loops.merged(self._inner, stores, *summed)

    def on_cpu(self) -> Stage:
        target, (*outer, inner) = self._target, self._axes
        # A lone row may be the batch.
        is_fixed, lanes = self._count > 1 or bool(outer), 1 << target.vector_width.bit_length() - 1
        widths = [lanes >> shift for shift in range(lanes.bit_length())]
        if not varies(inner.size):
            widths = [launch.power_of_two(inner.size, lanes)]
        elif is_fixed:
            # Each takes time to compile, and short rows take little to run.
            del widths[1:-1]
        body = self._body_on_cpu(widths.pop(), is_fixed)
        # A vector may be no longer than the row, and no length should need a new function.
        for width in reversed(widths):
            test = f"{size(inner.size, 'columns')} >= {width}"
            body = f"if ({test}) {{\n{self._body_on_cpu(width, is_fixed)}\n}} else {{\n{body}\n}}"
        items_each = ceil_div(self._count, launch.cpu_items(target, self._count * self._length))
        return self._stage(body, (ceil_div(self._count, items_each),), ALONE, items_each=items_each)

    def _body_on_cpu(self, lanes: int, is_fixed: bool) -> str:
        scope, target, (*outer, inner) = self._scope.inner(), self._target, self._axes
        where = loops.coordinates(self._row_axes, "item", "i", scope)
        for number, axis in enumerate(outer):
            axis.name(scope, f"r{number}")
        inner.name(scope, "column")
        kept = self._worth_keeping(inner)
        place = loops.offset_of(self._inner).c(scope.names)
        passes, held = [], set[Expression]()
        for one in self._passes:
            width = loops.vector_width(lanes, inner.counter, one.roots)
            invariants = scope.hoist(one.roots, self._inner)
            body = scope.inner(inner.counter, width)
            for value in (value for value in kept if value in held):
                body.recall(value, arithmetic.load(kept[value], place, value.dtype, width))
            fresh = [value for value in walk(one.roots) if value in kept and value not in held]
            held.update(fresh)
            work = [body.assign(accumulator.value, value) for accumulator, value in one.sums]
            saves = (Store(kept[x], loops.offset_of(self._inner), x) for x in fresh)
            work.append(body.store([*one.stores, *saves]))
            is_even = is_fixed and not target.sizes_vary and divides(width, inner.size)
            text = render(
                "row_pass_cpu.cl",
                sums=[accumulator for accumulator, _ in one.sums],
                outer=[size(axis.size, "outer") for axis in outer],
                columns=size(inner.size, "columns") if is_fixed else "length",
                width=width,
                ragged=width > 1 and not is_even,
                block=None if surely_less(self._length - 1, BLOCK * width) else BLOCK,
                work="\n".join(work),
            )
            passes.append(f"{invariants}\n{text}")
        return render(
            "rows_cpu.cl",
            arrays=[(arithmetic.register_type(value.dtype), name) for value, name in kept.items()],
            capacity=_LONGEST_KEPT,
            where=where,
            passes=passes,
            finish=scope.store(self._last_stores),
        )

    def _worth_keeping(self, inner: Axis) -> dict[Expression, str]:
        """The costly values that several passes need, each with the name of its array."""
        if self._length > _LONGEST_KEPT:
            return {}
        seen: set[Expression] = set()
        shared: dict[Expression, None] = {}
        for one in self._passes:
            needed = [x for x in walk(one.roots) if inner.counter in x.counters and _is_costly(x)]
            shared |= dict.fromkeys(x for x in needed if x in seen)
            seen.update(needed)
        return {value: f"kept{n}" for n, value in enumerate(list(shared)[-_MOST_KEPT:])}

    def on_gpu(self) -> Stage:
        scope, threads = self._scope, launch.group_size(self._target)
        sharers = deferred(launch.sharers, threads, self._length, least=1)
        where = loops.coordinates(self._row_axes, "item", "i", scope)
        sums = [accumulator for one in self._passes for accumulator, _ in one.sums]
        shuffle = subgroups.shuffle_for(self._target, threads, sums)
        passes = [self._pass_on_gpu(one, scope, threads, shuffle) for one in self._passes]
        # Long rows take a whole work-group. Told so, a compiler drops the tests between shuffles.
        is_whole = not (self._target.sizes_vary or varies(sharers)) and sharers == threads
        body = render(
            "rows_gpu.cl",
            is_whole=is_whole,
            index=scope.index_type,
            threads=threads,
            sums=sums,
            where=where,
            passes=passes,
            finish=scope.inner().store(self._last_stores),
        )
        launched = (ceil_div(self._count, threads // sharers) * threads,)
        stage = self._stage(
            body, launched, (threads,), **({} if is_whole else {"sharers": sharers})
        )
        return subgroups.using(stage, shuffle, self._target)

    def _pass_on_gpu(
        self, one: _Pass, scope: Scope, threads: int, shuffle: subgroups.Shuffle | None
    ) -> str:
        invariants = scope.hoist(one.roots, self._inner)
        if self._target.driver == "intel":
            # Its optimiser for CPUs can lose a value that is used on both sides of a barrier.
            invariants = re.sub(r"(?m)^const ", "const volatile ", invariants)
        body = scope.inner()
        work = [loops.coordinates(self._axes, "place", "r", body)]
        work += [body.assign(accumulator.value, value) for accumulator, value in one.sums]
        return render(
            "row_pass_gpu.cl",
            index=scope.index_type,
            threads=threads,
            shuffle=shuffle,
            block=BLOCK,
            sums=[accumulator for accumulator, _ in one.sums],
            invariants=invariants,
            work="\n".join((*work, body.store(one.stores))),
        )

    def _stage(
        self, body: str, launched: tuple[int, ...], local_size: tuple[int, ...], **sizes: int
    ) -> Stage:
        length = math.prod(axis.size for axis in self._axes)
        counts = launch.counts(
            self._kernel, self._target, items=self._count, length=length, **sizes
        )
        arguments = (*counts, *self._elements.arguments)
        return Stage(
            "rows", body, launched, local_size, arguments, helpers=tuple(self._scope.helpers)
        )


def _is_costly(expression: Expression) -> bool:
    if not isinstance(expression, Apply) or expression.dtype.size < 4:
        return False
    assert isinstance(expression.primitive, Elementwise)
    scalars = [TensorType(each.dtype, ()) for each in (expression, *expression.operands)]
    return expression.primitive.flops(*scalars) > 2
