"""Joins a GPU's like launches into one, as a multi-tensor optimiser does.

Most variables are so small that launching their updates takes longer than running them.
`horizontal.py` finds more such launches before the commit.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from dataflow.primitives.elementwise import Elementwise, add
from dataflow.primitives.movement import Broadcast, Reshape
from dataflow.primitives.reduction import Reduce
from dataflow.primitives.sources import Constant
from placement.fusion.kernel import Instruction, Kernel
from placement.schedule.program import Launch

# Every OpenCL device takes this many parameters of eight bytes.
_MOST_PARAMETERS = 128
# A larger update hides the next one's launch. It also keeps a batch's offsets within 32 bits.
_LARGEST_MEMBER = 1 << 23
# One work-item adds a sum's parts, in a row. So few need no compensation.
MOST_PARTS = 64


def batched(launches: Sequence[Launch]) -> Iterator[Launch]:
    """The same work in fewer launches. None of those given may write what another reads."""
    families: dict[Hashable, list[Launch]] = defaultdict(list)
    for launch in launches:
        if family := family_of(launch):
            families[family].append(launch)
        else:
            yield launch
    for members in families.values():
        batch: list[Launch] = []
        for member in members:
            if batch and _parameters([*batch, member]) > _MOST_PARAMETERS:
                yield _joined(batch)
                batch = []
            batch.append(member)
        yield _joined(batch)


def family_of(launch: Launch) -> Hashable:
    """What the members of a batch have in common, or None if it can be in no batch.

    That is all but their size, where each value is a scalar or has an element for each output's.
    Those that add a sum's parts have one size.
    """
    kernel = launch.kernel
    if kernel.is_symbolic or kernel.members > 1 or len(set(launch.inputs)) < len(launch.inputs):
        return None
    size = kernel.type_of(kernel.outputs[0]).size
    if [x.primitive for x in kernel.body] == [Reduce(add, (0,))]:
        is_short = kernel.inputs[0].shape[0] <= MOST_PARTS and size <= _LARGEST_MEMBER
        return kernel if is_short and not launch.scratch else None
    types = (*kernel.inputs, *(step.type for step in kernel.body))
    if not 1 < size <= _LARGEST_MEMBER or any(type.size not in (1, size) for type in types):
        return None
    steps: list[Hashable] = []
    for step in kernel.body:
        match step.primitive:
            case Reshape() | Broadcast():
                steps.append(step.operands)
            case Elementwise() | Constant():
                steps.append((step.primitive, step.operands))
            case _:
                return None
    return tuple(steps), tuple((type.dtype, type.size == 1) for type in types), kernel.outputs


def _parameters(members: Sequence[Launch]) -> int:
    """Each member also has two small ones: its size, and where its work-groups end."""
    inputs = {value for member in members for value in member.inputs}
    constants = len(members[0].kernel.find_all(Constant))
    return len(inputs) + sum(len(member.outputs) + 1 for member in members) + constants


def _joined(members: Sequence[Launch]) -> Launch:
    if len(members) == 1:
        return members[0]
    launch = side_by_side(members)
    return replace(launch, kernel=replace(launch.kernel, members=len(members)))


def side_by_side(members: Sequence[Launch]) -> Launch:
    """One launch with all their bodies. None may have scratch memory."""
    inputs = list(dict.fromkeys(value for member in members for value in member.inputs))
    body, outputs = list[Instruction](), list[int]()
    for member in members:
        kernel, first = member.kernel, len(inputs) + len(body)
        number = [*map(inputs.index, member.inputs), *range(first, first + len(kernel.body))]
        body += (replace(x, operands=tuple(number[y] for y in x.operands)) for x in kernel.body)
        outputs += (number[value] for value in kernel.outputs)
    return Launch(
        Kernel(tuple(value.type for value in inputs), tuple(body), tuple(outputs)),
        tuple(inputs),
        tuple(value for member in members for value in member.outputs),
        tuple(dict.fromkeys(op for member in members for op in member.ops)),
        makers=tuple(op for member in members for op in member.makers),
    )
