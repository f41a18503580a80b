"""A GPU's kernel with several members: each work-group finds its member's buffers, then maps."""

from __future__ import annotations

from itertools import accumulate

from dataflow.core.shapes import TensorType
from dataflow.primitives.elementwise import add
from dataflow.primitives.reduction import Reduce
from placement.fusion.kernel import Kernel
from workers.codegen import launch, mapping
from workers.codegen.elements import Elements
from workers.codegen.expression import Apply, Expression, Fold, Given, Literal, Load, LoopVariable
from workers.codegen.index import Counter, Index
from workers.codegen.scope import Store
from workers.codegen.source import Stage, Target, c_type, render


def generate(kernel: Kernel, target: Target) -> tuple[Stage, ...]:
    """The first member's arithmetic serves for all."""
    each = len(kernel.outputs) // kernel.members
    sizes = [kernel.type_of(value).size for value in kernel.outputs[::each]]
    lane, scope = Counter(sizes[0]), launch.outermost_scope(kernel, target)
    # Each pointer's name and type, and the parameter that it is for each member.
    pointers: list[tuple[str, str, list[str]]] = []
    loads: dict[int, Expression] = {}
    sums = kernel.find(Reduce)
    for first, *others in _inputs_by_role(kernel):
        type, name = kernel.inputs[first], f"in{first}"
        if set(others) != {first}:
            name = f"source{len(pointers)}"
            pointers.append(
                (name, f"const {c_type(type.dtype)}", [f"in{x}" for x in (first, *others)])
            )
        if sums:
            loads[sums[0]] = _sum_of_parts(name, type, lane)
        else:
            loads[first] = Load(type.dtype, name, lane.index if type.size > 1 else Index())
    elements, stores = Elements(kernel, loads), []
    for number, value in enumerate(kernel.outputs[:each]):
        own = [f"out{x}" for x in range(number, len(kernel.outputs), each)]
        pointers.append((f"target{number}", c_type(kernel.type_of(value).dtype), own))
        stores.append(Store(f"target{number}", lane.index, elements.at(value, lane.index)))
    width = min(mapping.gpu_width(target, size, lane, stores) for size in sizes)
    threads = launch.group_size(target)
    ends = list(accumulate(launch.ceil_div(size, width * threads) for size in sizes))
    scope.names[lane] = "element"
    work = scope.inner(lane, width, is_aligned=True).store(stores)
    names = {"members": kernel.members, "pointers": pointers, "threads": threads, "width": width}
    counts = {f"elements{n}": x for n, x in enumerate(sizes)}
    counts |= {f"end{n}": x for n, x in enumerate(ends[:-1])}
    stage = Stage(
        "batch",
        render("batch_gpu.cl", work=work, **names),
        global_size=(ends[-1] * threads,),
        local_size=(threads,),
        arguments=(*launch.counts(kernel, target, **counts), *elements.arguments),
        helpers=tuple(scope.helpers),
        in_place=True,
    )
    return (stage,)


def _sum_of_parts(buffer: str, parts: TensorType, lane: Counter) -> Expression:
    """Down the columns of a short matrix."""
    part, dtype = Counter(parts.shape[0]), parts.dtype
    total = Given(dtype, "total", (lane.index,))
    term = Load(dtype, buffer, part.index * lane.size + lane.index)
    step = LoopVariable(total, Literal(dtype, 0), Apply(dtype, add, (total, term)))
    return Fold(dtype, (part,), (step,))


def _inputs_by_role(kernel: Kernel) -> list[tuple[int, ...]]:
    """For each of the first member's inputs, the one that every member has in its place."""
    each = len(kernel.body) // kernel.members
    roles = (
        operands
        for number in range(each)
        for operands in zip(*(step.operands for step in kernel.body[number::each]), strict=True)
    )
    return [role for role in dict.fromkeys(roles) if role[0] < len(kernel.inputs)]
