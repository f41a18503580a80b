"""Horizontal fusion before a GPU's commit: small launches that do not depend on each other join.

    cast w1 ... cast w2 ... cast w3               ->  cast w1 w2 w3 ... ...
    sum a ... sum b ... read both                 ->  parts of a ... parts of b ... add the parts

A sum down a tall matrix's columns, such as a bias's gradient, is two launches: one sums parts of
the rows, and one adds the parts. The second can wait for its first reader, in company.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import takewhile

from dataflow import dtypes
from dataflow.core.shapes import TensorType
from dataflow.primitives.elementwise import add
from dataflow.primitives.movement import Reshape
from dataflow.primitives.reduction import Reduce
from placement.fusion.kernel import Instruction, Kernel
from placement.schedule.batches import MOST_PARTS, batched, family_of, side_by_side
from placement.schedule.program import (
    Buffer,
    Commit,
    HostCall,
    Launch,
    Recv,
    Role,
    Send,
    Step,
    Value,
    regions_of_steps,
    values_read,
    values_written,
)
from placement.targets.scratch import most_parts

# What a batch may make before it is needed. An H100 takes about ten launches' time to write it.
_MOST_EARLY_BYTES = 64 << 20
# More would not stay within the registers that keep a multiprocessor full.
_MOST_SUMS, _MOST_SUMMED_INPUTS = 4, 8


def with_weights_batched(steps: Sequence[Step], slots: Sequence[Buffer]) -> list[Step]:
    """Like work on trained weights alone, such as their casts, joins the first of its kind.

    Work on frozen weights stays apart, since a worker does that once for many runs.
    """
    before = list(takewhile(lambda step: not isinstance(step, Commit), steps))
    writes = Counter(x.buffer for step in before for x in values_written(step))
    updated = {x.buffer for step in steps[len(before) :] for x in values_written(step)}
    weights = {x for x in updated if slots[x].role is Role.VARIABLE and not writes[x]}
    batches: dict[int, list[Launch]] = {}
    latest: dict[Hashable, list[Launch]] = {}
    for at, (step, region) in enumerate(zip(before, regions_of_steps(before), strict=True)):
        if region or not isinstance(step, Launch) or not step.inputs:
            continue
        if any(x.buffer not in weights for x in step.inputs) or not (kind := family_of(step)):
            continue
        if all(writes[x.buffer] == 1 and slots[x.buffer].edge is None for x in step.outputs):
            members = [*latest.get(kind, ()), step]
            made = sum(x.type.nbytes for member in members for x in member.outputs)
            if len(members) > 1 and made <= _MOST_EARLY_BYTES:
                latest[kind].append(step)
                batches[at] = []
            else:
                latest[kind] = batches[at] = [step]
    return [
        x
        for at, step in enumerate(steps)
        for x in (batched(batches[at]) if at in batches else (step,))
    ]


def with_sums_batched(
    steps: Sequence[Step], temporary: Callable[[TensorType], Value]
) -> list[Step]:
    """Sums down columns leave their parts, which one launch adds just before any is read."""
    replaced: dict[int, list[Step]] = {}
    seconds = defaultdict[int, list[Launch]](list)
    for end, sums in _unread_sums(steps):
        last: tuple[int, Launch] | None = None
        for at, (whole, parts) in sums.items() if len(sums) > 1 else ():
            first = _first_stage(whole, parts, temporary)
            for partials, total in zip(first.outputs, whole.outputs, strict=True):
                seconds[end].append(_second_stage(partials, total, whole.ops))
            if last and _may_share_pass(last[1], steps[last[0] + 1 : at], first):
                replaced[last[0]], first = [], side_by_side([last[1], first])
            replaced[at], last = [first], (at, first)
    return [
        x
        for at, step in enumerate(steps)
        for x in (*batched(seconds.get(at, ())), *replaced.get(at, (step,)))
    ]


def _unread_sums(steps: Sequence[Step]) -> Iterator[tuple[int, dict[int, tuple[Launch, int]]]]:
    """A position, and the sums before it that can end there: by position, each with its parts."""
    sums: dict[int, tuple[Launch, int]] = {}
    totals: set[int] = set()
    for at, step in enumerate(steps):
        used = (x.buffer for x in (*values_read(step), *values_written(step)))
        # Any other step is a vote, the commit, or the edge of a block.
        passes = isinstance(step, Launch | HostCall) or (
            isinstance(step, Send | Recv) and step.value
        )
        if sums and not (passes and totals.isdisjoint(used)):
            yield at, sums
            sums, totals = {}, set()
        if isinstance(step, Launch) and step.scratch and (parts := _parts(step.kernel)):
            sums[at] = step, parts
            totals.update(x.buffer for x in step.outputs)


def _parts(kernel: Kernel) -> int | None:
    """If it gives just float32 sums down a matrix's columns, the equal parts that suit its rows."""
    sums = dict(kernel.find_all(Reduce))
    if not sums or kernel.is_symbolic or sorted(kernel.outputs) != list(sums):
        return None
    if any(x in sums for step in kernel.body for x in step.operands):
        return None
    shapes = set()
    for step in sums.values():
        assert isinstance(step.primitive, Reduce)
        shape, kept = (
            kernel.type_of(step.operands[0]).shape,
            max(step.primitive.axes, default=0) + 1,
        )
        if step.primitive.combine is not add or step.type.dtype is not dtypes.float32:
            return None
        if not 1 < step.type.size == math.prod(shape[kept:]):
            return None
        shapes.add((math.prod(shape[:kept]), step.type.size))
    (rows, _), least = shapes.pop(), most_parts(kernel)
    choices = range(least, min(2 * least, MOST_PARTS) + 1)
    # With no fewer parts than the generator would take, none is long enough to be split again.
    return None if shapes else next((x for x in choices if x > 1 and rows % x == 0), None)


def _first_stage(whole: Launch, parts: int, temporary: Callable[[TensorType], Value]) -> Launch:
    kernel, body = whole.kernel, list[Instruction]()
    number = list(range(len(kernel.inputs)))
    for step in kernel.body:
        operands = tuple(number[x] for x in step.operands)
        if isinstance(step.primitive, Reduce):
            summed, columns = kernel.type_of(step.operands[0]), step.type.size
            shape = parts, summed.size // parts // columns, columns
            body.append(Instruction(Reshape(shape), operands, summed.with_shape(shape)))
            reshaped = len(kernel.inputs) + len(body) - 1
            type = step.type.with_shape((parts, 1, columns))
            body.append(Instruction(Reduce(add, (1,)), (reshaped,), type))
        else:
            body.append(replace(step, operands=operands))
        number.append(len(kernel.inputs) + len(body) - 1)
    kernel = Kernel(kernel.inputs, tuple(body), tuple(number[x] for x in kernel.outputs))
    outputs = tuple(temporary(kernel.type_of(x)) for x in kernel.outputs)
    pairs = zip(whole.kernel.body, whole.makers, strict=False)
    makers = tuple(op for x, op in pairs for _ in range(1 + isinstance(x.primitive, Reduce)))
    return Launch(kernel, whole.inputs, outputs, whole.ops, makers=makers)


def _second_stage(partials: Value, total: Value, ops: tuple[str, ...]) -> Launch:
    type = total.type.with_shape((1, 1, total.type.size))
    kernel = Kernel((partials.type,), (Instruction(Reduce(add, (0,)), (0,), type),), (1,))
    return Launch(kernel, (partials,), (Value(total.buffer, type),), ops, makers=ops[-1:])


def _may_share_pass(earlier: Launch, between: Sequence[Step], later: Launch) -> bool:
    """The earlier waits only for a step that reads the same values, and so keeps none longer.

    That joins a normalisation's sums, for its scale and offset, with that of the bias below it.
    """
    both, inputs = (earlier, later), {x.buffer for x in earlier.inputs}
    shapes = {x.kernel.type_of(y.operands[0]) for x in both for _, y in x.kernel.find_all(Reduce)}
    return (
        len(between) <= 1
        and len(shapes) == 1
        and sum(len(x.outputs) for x in both) <= _MOST_SUMS
        and sum(len(x.inputs) for x in both) <= _MOST_SUMMED_INPUTS
        and all(inputs <= {x.buffer for x in values_read(step)} for step in between)
        and inputs.isdisjoint(x.buffer for step in between for x in values_written(step))
    )
