"""Computes Fills in a device's memory, a part at a time.

One kernel serves all the Fills that have the same steps. NumPy gives the same bits, and is used
where it would be done before that kernel had been built.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from typing import TypeAlias

import numpy as np

from dataflow import dtypes
from dataflow.core.shapes import TensorType
from dataflow.dtypes import as_dtype
from dataflow.errors import UnimplementedError
from dataflow.lowering.fills.fill import Fill
from dataflow.primitives import elementwise
from dataflow.primitives.sources import Iota
from placement.fusion.kernel import Instruction, Kernel
from workers.backends.base import Backend, Call, Memory
from workers.backends.numpy import NumpyBackend

# NumPy takes about a tenth of a second over these, and so does a build.
WORTH_A_KERNEL = 200_000_000
# In elements. On a CPU a part stays in the cache, and few are computed past a variable's end.
_HOST_PART, _GPU_PART = 1 << 17, 1 << 20

_Job: TypeAlias = tuple[Memory, Fill]


def fill_all(backend: Backend, jobs: Sequence[_Job]) -> None:
    alike: dict[Hashable, list[_Job]] = defaultdict(list)
    for memory, fill in jobs:
        alike[tuple(x.dtype for x in fill.scalars), fill.steps].append((memory, fill))
    for group in alike.values():
        is_large = sum(fill.flops for _, fill in group) >= WORTH_A_KERNEL
        if not (is_large and not isinstance(backend, NumpyBackend) and _by_kernel(backend, group)):
            for memory, fill in group:
                _by_numpy(backend, memory, fill)


def _by_numpy(backend: Backend, memory: Memory, fill: Fill) -> None:
    is_constant, part = bool(fill.scalars) and not fill.steps, np.empty(0)
    for start in range(0, fill.type.size, _HOST_PART):
        stop = min(start + _HOST_PART, fill.type.size)
        part = part[: stop - start] if start and is_constant else fill.elements(start, stop)
        backend.write(memory, part, start * part.itemsize)


def _by_kernel(backend: Backend, jobs: Sequence[_Job]) -> bool:
    """False if the device lacks one of the types."""
    size = _HOST_PART if backend.uses_host_memory else _GPU_PART
    kernel = _kernel(jobs[0][1], size)
    with ExitStack() as cleanup:

        def scratch(type: TensorType) -> Memory:
            cleanup.callback(backend.release, memory := backend.allocate(type.nbytes))
            return memory

        first, *scalars = map(scratch, kernel.inputs)
        part = scratch(kernel.body[-1].type)
        try:
            (launch,) = backend.prepare([Call(kernel, (first, *scalars), (part,))])
        except UnimplementedError:
            return False
        for memory, fill in jobs:
            for block, value in zip(scalars, fill.scalars, strict=True):
                backend.write(block, value)
            width = fill.type.dtype.size
            for start in range(0, fill.type.size, size):
                backend.write(first, np.array(start, np.int64))
                launch()
                backend.copy(part, memory, start * width, min(size, fill.type.size - start) * width)
        backend.keep_code()
    return True


def _kernel(fill: Fill, size: int) -> Kernel:
    """Its inputs are the first position and the scalars."""
    inputs = [
        TensorType(dtypes.int64, ()),
        *(TensorType(as_dtype(x.dtype), ()) for x in fill.scalars),
    ]
    positions, count = TensorType(dtypes.int64, (size,)), len(inputs)
    body = [
        Instruction(Iota(dtypes.int64, (size,), (1,)), (), positions),
        Instruction(elementwise.add, (count, 0), positions),
    ]
    types, numbers = [*inputs, positions, positions], [count + 1, *range(1, count)]
    for primitive, operands, _ in fill.steps:
        own = tuple(numbers[operand] for operand in operands)
        numbers.append(len(types))
        types.append(primitive.infer(*(types[operand] for operand in own)))
        body.append(Instruction(primitive, own, types[-1]))
    return Kernel(tuple(inputs), tuple(body), (numbers[-1],))
