"""Joins a GPU's like updates into one launch, as a multi-tensor optimiser does.

Most variables are so small that launching their updates takes longer than running them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from dataflow.primitives.elementwise import Elementwise
from dataflow.primitives.movement import Broadcast, Reshape
from dataflow.primitives.sources import Constant
from placement.fusion.kernel import Instruction, Kernel
from placement.schedule.program import Launch

# Every OpenCL device takes this many parameters of eight bytes.
_MOST_PARAMETERS = 128
# A larger update hides the next one's launch. It also keeps a batch's offsets within 32 bits.
_LARGEST_MEMBER = 1 << 23


def batched(launches: Sequence[Launch]) -> Iterator[Launch]:
    """The same work in fewer launches. None of those given may write what another reads."""
    families: dict[Hashable, list[Launch]] = defaultdict(list)
    for launch in launches:
        if len(set(launch.inputs)) == len(launch.inputs) and (family := _family(launch.kernel)):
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


def _family(kernel: Kernel) -> Hashable:
    """All but its size, if each of its values is a scalar or has an element for each output's."""
    if kernel.is_symbolic:
        return None
    size = kernel.type_of(kernel.outputs[0]).size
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
    inputs = list(dict.fromkeys(value for member in members for value in member.inputs))
    body, outputs = list[Instruction](), list[int]()
    for member in members:
        kernel, first = member.kernel, len(inputs) + len(body)
        number = [*map(inputs.index, member.inputs), *range(first, first + len(kernel.body))]
        body += (replace(x, operands=tuple(number[y] for y in x.operands)) for x in kernel.body)
        outputs += (number[value] for value in kernel.outputs)
    return Launch(
        Kernel(tuple(value.type for value in inputs), tuple(body), tuple(outputs), len(members)),
        tuple(inputs),
        tuple(value for member in members for value in member.outputs),
        tuple(dict.fromkeys(op for member in members for op in member.ops)),
    )
