"""OpenCL launches whose sizes differ from run to run.

One compiled formula gives the distinct numbers that all of a program's kernels need, and they are
remembered for each size. Binding a size then sets the launches' arguments from one table.
"""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, TypeAlias

import numpy as np

from dataflow.core.shapes import Size
from dataflow.support.symbolic.example import Example
from dataflow.support.symbolic.formulas import REMEMBERED_SIZES, compiled
from dataflow.support.symbolic.size import varies
from placement.fusion.kernel import Kernel
from workers.backends.base import Call
from workers.backends.pyopencl_internals import scalar_setter
from workers.codegen.functions import Stages, Variant
from workers.codegen.source import Stage, SymbolicScalar

# A function with its arguments set, its global size and its local size.
Bound: TypeAlias = tuple[Any, Any, tuple[int, ...]]
# Builds and binds each call's stages. It gives None if the kernels must be written again.
BindAll: TypeAlias = Callable[[Sequence[Call], Sequence[Stages]], list[list[Bound]] | None]

_MOST_TABLES = 32
# A program that outgrows its buffers is bound again, and needs the same formula.
_compiled = lru_cache(_MOST_TABLES)(compiled)


def is_due(call: Call, stage: Stage) -> bool:
    if stage.copies and stage.inputs and call.inputs[stage.inputs[0]] is call.outputs[0]:
        return False
    return not (call.is_packed and stage.packs)


class _Table:
    """The numbers that the calls need while each keeps one variant of its kernel."""

    def __init__(
        self, calls: Sequence[Call], variants: Sequence[Variant], bound: Sequence[list[Bound]]
    ) -> None:
        self.variants, self.bound = variants, bound
        self._places: dict[Size, int] = {}
        # Calls of one stage share the list of its global size.
        self._global_sizes: dict[int, list[int]] = {}
        self._dimensions: list[tuple[list[int], int, int]] = []
        arguments = []
        self.queued: list[list[Bound]] = []
        for call, variant, functions in zip(calls, variants, bound, strict=True):
            due = (pair for pair in variant.stages if is_due(call, pair[0]))
            self.queued.append([])
            for (stage, definition), (function, _, local) in zip(due, functions, strict=True):
                self.queued[-1].append((function, self._global_size(stage), local))
                for number, argument in enumerate(stage.arguments, len(definition.buffers)):
                    if isinstance(value := argument.value, SymbolicScalar):
                        arguments.append(
                            (function, number, f"u{value.dtype.itemsize}", self._place(value.size))
                        )
        conditions = (x for variant in dict.fromkeys(variants) for x in variant.conditions)
        self.formula = _compiled(tuple(self._places), tuple(dict.fromkeys(conditions)))
        self._columns = {x: np.empty(len(self._places), x) for x in {x[2] for x in arguments}}
        self._setters = [
            partial(scalar_setter(function), number, self._columns[dtype].data[at : at + 1])
            for function, number, dtype, at in arguments
        ]

    def set(self, numbers: np.ndarray) -> None:
        for column in self._columns.values():
            column[:] = numbers
        deque(map(operator.call, self._setters), maxlen=0)
        listed = numbers.tolist()
        for global_size, axis, at in self._dimensions:
            global_size[axis] = listed[at]

    def _place(self, size: Size) -> int:
        return self._places.setdefault(size, len(self._places))

    def _global_size(self, stage: Stage) -> list[int]:
        if id(stage) not in self._global_sizes:
            shared = self._global_sizes[id(stage)] = list(stage.global_size)
            varying = (pair for pair in enumerate(shared) if varies(pair[1]))
            self._dimensions += [(shared, axis, self._place(size)) for axis, size in varying]
        return self._global_sizes[id(stage)]


class ResizableLaunches:
    def __init__(
        self,
        calls: Sequence[Call],
        variants_of: Callable[[Sequence[Kernel], Sequence[int]], list[Variant]],
        bind_all: BindAll,
    ) -> None:
        self._calls, self._variants_of, self._bind_all = calls, variants_of, bind_all
        # What each call launches. The lists change in place.
        self.queued: list[list[Bound]] = [[] for _ in calls]
        numbers: dict[Kernel, int] = {}
        self._kernel_of = [numbers.setdefault(call.kernel, len(numbers)) for call in calls]
        self._kernels = list(numbers)
        self._tables: list[_Table] = []
        self._current: _Table | None = None
        self._known: dict[Sequence[int], tuple[_Table, np.ndarray]] = {}

    def resize(self, sizes: Sequence[int]) -> bool:
        """Whether a call that relies on packed filters has changed to another variant."""
        table, numbers = self._known.get(sizes) or self._worked_out(sizes)
        table.set(numbers)
        if table is self._current:
            return False
        for queued, bound in zip(self.queued, table.queued, strict=True):
            queued[:] = bound
        before, self._current = self._current, table
        changes = zip(self._calls, (before or table).variants, table.variants, strict=True)
        return any(call.is_packed and old is not new for call, old, new in changes)

    def _worked_out(self, sizes: Sequence[int]) -> tuple[_Table, np.ndarray]:
        if len(self._known) >= REMEMBERED_SIZES:
            self._known.clear()
        for table in reversed(self._tables):
            if (numbers := table.formula(sizes)) is not None:
                break
        else:
            table = self._new_table(sizes)
            numbers = table.formula(sizes)
        found = self._known[sizes] = table, np.array(numbers, np.int64)
        return found

    def _new_table(self, sizes: Sequence[int]) -> _Table:
        """It shares the functions of the calls whose variants an earlier one has."""
        chosen = self._variants_of(self._kernels, sizes)
        variants = [chosen[number] for number in self._kernel_of]
        bound = {
            at: table.bound[at]
            for table in self._tables
            for at, variant in enumerate(variants)
            if table.variants[at] is variant
        }
        new = [at for at in range(len(variants)) if at not in bound]
        calls, stages = [self._calls[at] for at in new], [variants[at].stages for at in new]
        # Tuning weighs the kernels at these sizes.
        with Example(sizes):
            made = self._bind_all(calls, stages)
        if made is None:
            return self._new_table(sizes)
        bound.update(zip(new, made, strict=True))
        if len(self._tables) >= _MOST_TABLES:
            del self._tables[0]
            self._known.clear()
        self._tables.append(_Table(self._calls, variants, [bound[at] for at in sorted(bound)]))
        return self._tables[-1]
