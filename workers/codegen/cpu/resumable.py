"""One part of an update in place, which another process can finish if this one dies at any point.

Each work-item keeps a redo log in shared memory, a vector at a time:

    compute the new values --> log them --> count them --> store them in the variables

Launched again with the same log, it passes over the vectors that were counted, stores the last of
them once more, and goes on. The log has two entries, used in turn, so the one that the count names
is always whole. A process dies between two instructions, with all its earlier stores made, so only
the compiler must be kept from reordering them. The log stays in the first cache.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from dataflow import dtypes
from dataflow.core.shapes import TensorType
from dataflow.primitives.base import Primitive
from placement.fusion.kernel import Instruction, Kernel
from placement.schedule.program import Division
from workers.codegen import arithmetic, launch, loops, mapping
from workers.codegen.elements import Elements
from workers.codegen.launch import ceil_div
from workers.codegen.scope import Scope, Store
from workers.codegen.source import ALONE, Stage, Target, c_type, render

PART = TensorType(dtypes.int32, ())
# A log is its count, and then two entries with a cell for each output. A cell holds any vector.
_CELL_BYTES = 128
# The work-items' shares differ by at most one job of about this many elements.
_JOB_ELEMENTS = 2048


@dataclass(frozen=True)
class Resumable(Primitive):
    """Ends a kernel that computes only the part whose number is this one's operand."""

    division: Division


def resumable(kernel: Kernel, division: Division) -> Kernel:
    """It takes one more input, the part, and its scratch has the logs of all parts' work-items."""
    count = len(kernel.inputs)

    def moved(values: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(value + (value >= count) for value in values)

    body = [Instruction(x.primitive, moved(x.operands), x.type) for x in kernel.body]
    body.append(Instruction(Resumable(division), (count,), PART))
    return Kernel((*kernel.inputs, PART), tuple(body), moved(kernel.outputs))


def log_bytes(kernel: Kernel) -> int:
    """Of one work-item. Its first int64 is the count, which is zero before a part is begun."""
    return _CELL_BYTES * (1 + 2 * len(kernel.outputs))


def generate(kernel: Kernel, target: Target) -> tuple[Stage, ...]:
    """The vectors' order must not depend on `target.sizes_vary`, in which replicas may differ."""
    marker = kernel.body[-1].primitive
    assert isinstance(marker, Resumable)
    elements = Elements(kernel)
    counters, stores = mapping.stores_of(kernel, elements)
    axes, across = mapping.with_transposed_axis_inside(loops.merged(counters, stores), stores)
    *outer, inner = axes
    values = [store.value for store in stores]
    width = loops.vector_width(min(target.vector_width, inner.size), inner.counter, values)
    rows, columns_each = math.prod(axis.size for axis in outer), min(inner.size, _JOB_ELEMENTS)
    rows_each = _JOB_ELEMENTS // columns_each
    if across:
        rows_each = ceil_div(rows, ceil_div(rows, mapping.TILE_ROWS))
        columns_each = mapping.TILE_COLUMNS

    scope = launch.outermost_scope(kernel, target)
    invariants = scope.hoist(values, [counter for axis in axes for counter in axis.counters])
    row = loops.coordinates(outer, "row", "i", scope) if outer else ""
    inner.name(scope, "column")
    row += "\n" + scope.hoist(values, inner.counters)
    body = render(
        "cpu_resumable.cl",
        part=f"in{len(kernel.inputs) - 1}[0]",
        division=marker.division,
        log_bytes=log_bytes(kernel),
        cell_bytes=_CELL_BYTES,
        entry_bytes=_CELL_BYTES * len(stores),
        invariants=invariants,
        row=row,
        width=width,
        vector=_statements(scope.inner(inner.counter, width), stores),
        scalar=_statements(scope.inner(), stores) if width > 1 else None,
    )
    sizes = {"rows": rows, "rows_each": rows_each, "columns": inner.size}
    sizes |= {"columns_each": columns_each, "across": ceil_div(inner.size, columns_each)}
    sizes["jobs"] = sizes["across"] * ceil_div(rows, rows_each)
    arguments = (*launch.counts(kernel, target, **sizes), *elements.arguments)
    size, helpers = (marker.division.items,), tuple(scope.helpers)
    return (Stage("update", body, size, ALONE, arguments, helpers=helpers, in_place=True),)


def _statements(scope: Scope, stores: list[Store]) -> dict[str, str]:
    lines: dict[str, list[str]] = {"compute": [], "log": [], "store": [], "redo": []}
    for number, store in enumerate(stores):
        new, dtype, width = f"new{number}", store.value.dtype, scope.width
        cell = f"((global {c_type(dtype)} *)(entry + {number * _CELL_BYTES}))"
        where = store.buffer, store.offset.c(scope.names), dtype, width
        lines["compute"].append(scope.assign(new, store.value))
        lines["log"].append(arithmetic.store(new, cell, "0", dtype, width))
        lines["store"].append(arithmetic.store(new, *where))
        lines["redo"].append(arithmetic.store(arithmetic.load(cell, "0", dtype, width), *where))
    return {name: "\n".join(each) for name, each in lines.items()}
