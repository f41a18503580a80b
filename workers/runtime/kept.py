"""Finds the work on weights that a program need not repeat until a variable changes.

That is a product's or a convolution's operands that are mere copies of variables (transposed,
scaled or cast), and the packing of a convolution's filters. What the other launches read of it
moves to buffers of its own, which hold it between runs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

from dataflow.primitives.convolution import Conv, ConvInputGrad
from dataflow.primitives.elementwise import Elementwise
from dataflow.primitives.movement import Movement, Reshape
from dataflow.primitives.sources import Constant
from placement.fusion.kernel import CONTRACTIONS, Kernel
from placement.schedule.program import (
    Buffer,
    Launch,
    Program,
    Role,
    Value,
    regions_of_steps,
    values_read,
    values_written,
)
from placement.targets.winograd import Winograd, WinogradConv, WinogradConvInputGrad


@dataclass(frozen=True)
class Keeping:
    program: Program
    # Positions among its steps: the launches to leave out, and those whose filters stay packed.
    skipped: frozenset[int] = frozenset()
    packed: frozenset[int] = frozenset()

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.program.buffers if x.role is Role.KEPT)


def written_buffers(program: Program) -> set[int]:
    return {value.buffer for step in program.steps for value in values_written(step)}


def keeping(program: Program, packs: Callable[[Kernel], bool]) -> Keeping:
    """`packs` tells whether the device copies a kernel's filters into its scratch."""
    steps, written = list(program.steps), written_buffers(program)
    lasting = (Role.VARIABLE, Role.CONSTANT)
    steady = {n for n, x in enumerate(program.buffers) if x.role in lasting} - written
    # Of the launches that keep their filters packed, some read only that copy.
    copies, packed, packed_alone = set[int](), set(), set()
    maker: dict[int, int] = {}
    # For a copy's position and a buffer that it writes: each reader's position, and which input.
    readers: dict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)
    for at, (step, region) in enumerate(zip(steps, regions_of_steps(steps), strict=True)):
        # A step in a block may not run, and what it writes there may be read by an earlier one.
        is_sure = isinstance(step, Launch) and not region
        copies -= {maker.get(x.buffer) for x in values_written(step)} if region else set()
        filters = (
            _filters_of(step.kernel)
            if isinstance(step, Launch) and is_sure and step.scratch
            else None
        )
        for number, value in enumerate(values_read(step)):
            if number == filters and value.buffer in steady and packs(step.kernel):  # type: ignore[union-attr]
                packed.add(at)
                # Winograd's method reads the filters again where it takes the plain sum.
                if isinstance(step, Launch) and not step.kernel.find(Winograd):
                    packed_alone.add(at)
            if value.buffer in maker:
                is_packed = number == filters and at in packed_alone
                readers[maker[value.buffer], value.buffer].append((at, -1 if is_packed else number))
        is_copy = isinstance(step, Launch) and is_sure and _is_copy(step, program, steady)
        for value in values_written(step):
            steady.discard(value.buffer)
            maker.pop(value.buffer, None)
        if is_copy:
            copies.add(at)
            maker |= {value.buffer: at for value in values_written(step)}
            steady |= maker.keys()

    buffers, skipped = list(program.buffers), set[int]()

    def own(value: Value) -> Value:
        buffers.append(Buffer(Role.KEPT, value.type.nbytes))
        return Value(len(buffers) - 1, value.type)

    def launch(at: int) -> Launch:
        step = steps[at]
        assert isinstance(step, Launch)
        return step

    for at in sorted(copies, reverse=True):
        uses = [readers[at, value.buffer] for value in launch(at).outputs]
        others = (steps[reader] for each in uses for reader, _ in each if reader not in skipped)
        if not all(isinstance(x, Launch) and x.kernel.find(*CONTRACTIONS) for x in others):
            continue
        skipped.add(at)
        outputs = list(launch(at).outputs)
        for place, each in enumerate(uses):
            if any(reader not in skipped and number >= 0 for reader, number in each):
                old, outputs[place] = outputs[place].buffer, own(outputs[place])
                for reader, _ in each:
                    inputs = (
                        replace(x, buffer=outputs[place].buffer) if x.buffer == old else x
                        for x in launch(reader).inputs
                    )
                    steps[reader] = replace(launch(reader), inputs=tuple(inputs))
        steps[at] = replace(launch(at), outputs=tuple(outputs))
    for at in sorted(packed):
        scratch = launch(at).scratch
        steps[at] = replace(launch(at), scratch=scratch and own(scratch))
    changed = replace(program, buffers=tuple(buffers), steps=tuple(steps))
    return Keeping(changed, frozenset(skipped), frozenset(packed))


def _is_copy(step: Launch, program: Program, steady: set[int]) -> bool:
    return (
        all(value.buffer in steady for value in step.inputs)
        and step.scratch is None
        and not step.kernel.is_symbolic
        and all(program.buffers[value.buffer].role is Role.TEMPORARY for value in step.outputs)
        and all(
            isinstance(x.primitive, Elementwise | Movement | Constant) for x in step.kernel.body
        )
        and max(x.type.size for x in step.outputs) <= sum(x.type.size for x in step.inputs)
    )


def _filters_of(kernel: Kernel) -> int | None:
    """The input that is a convolution's filters, and nothing else to the kernel."""
    kinds = Conv, ConvInputGrad, WinogradConv, WinogradConvInputGrad
    step = next((x for x in kernel.body if type(x.primitive) in kinds), None)
    if step is None:
        return None
    value, count = step.operands[1], len(kernel.inputs)
    used = [operand for x in kernel.body for operand in x.operands]
    while used.count(value) == 1:
        if value < count:
            return value
        if not isinstance(kernel.body[value - count].primitive, Reshape):
            break
        value = kernel.body[value - count].operands[0]
    return None
