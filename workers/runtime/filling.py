"""Computes Fills in a device's memory, a part at a time.

One kernel serves all the Fills that have the same steps. NumPy gives the same bits, and is used
where it would be done before that kernel had been built.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack
from typing import TypeAlias

import numpy as np

from dataflow import dtypes
from dataflow.core.shapes import TensorType
from dataflow.dtypes import as_dtype
from dataflow.errors import UnimplementedError
from dataflow.lowering.fills import rejection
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
# Mending has a fixed cost of over a millisecond, which this many elements hide.
_MENDED_PART = 1 << 21

_Job: TypeAlias = tuple[Memory, Fill]


def fill_all(backend: Backend, jobs: Sequence[_Job]) -> None:
    alike: dict[Hashable, list[_Job]] = defaultdict(list)
    for memory, fill in jobs:
        alike[tuple(x.dtype for x in fill.scalars), fill.steps].append((memory, fill))
    for group in alike.values():
        # A kernel's result for a uniform Fill would be one element.
        varying = [fill.flops for _, fill in group if not fill.is_uniform]
        is_large = bool(varying) and sum(varying) >= WORTH_A_KERNEL
        if not is_large or isinstance(backend, NumpyBackend) or not _by_kernel(backend, group):
            for memory, fill in group:
                _by_numpy(backend, memory, fill)


def _by_numpy(backend: Backend, memory: Memory, fill: Fill) -> None:
    is_uniform, part = fill.is_uniform, np.empty(0)
    for start in range(0, fill.type.size, _HOST_PART):
        stop = min(start + _HOST_PART, fill.type.size)
        part = part[: stop - start] if start and is_uniform else fill.elements(start, stop)
        backend.write(memory, part, start * part.itemsize)


def _by_kernel(backend: Backend, jobs: Sequence[_Job]) -> bool:
    """False if the device lacks one of the types."""
    with ExitStack() as cleanup:
        # On a CPU, NumPy then mends the few elements that need more draws. It is twice as fast.
        first = rejection.first_draws(jobs[0][1]) if backend.uses_host_memory else None
        if first and not rejection.seldom_rejects(first):
            first = None
        try:
            kernel = _BoundKernel(backend, first or jobs[0][1], cleanup)
        except UnimplementedError:
            return False
        for memory, fill in jobs:
            if first:
                _mended(backend, kernel, memory, fill)
                continue
            kernel.take_scalars(fill)
            width = fill.type.dtype.size
            for start, count in kernel.parts(0, fill.type.size):
                backend.copy(kernel.result, memory, start * width, count * width)
        backend.keep_code()
    return True


def _mended(backend: Backend, kernel: _BoundKernel, memory: Memory, fill: Fill) -> None:
    kernel.take_scalars(rejection.first_draws(fill) or fill)
    for begin in range(0, fill.type.size, _MENDED_PART):
        values = np.empty(min(_MENDED_PART, fill.type.size - begin), fill.type.dtype.dtype)
        for start, count in kernel.parts(begin, begin + values.size):
            backend.read(kernel.result, values[start - begin :][:count])
        rejected = np.flatnonzero(np.isnan(values))
        values[rejected] = fill.at(begin + rejected)
        backend.write(memory, values, begin * values.itemsize)


class _BoundKernel:
    """Computes parts of any Fill that is like this one, each in turn in `result`."""

    def __init__(self, backend: Backend, like: Fill, cleanup: ExitStack) -> None:
        def scratch(type: TensorType) -> Memory:
            cleanup.callback(backend.release, memory := backend.allocate(type.nbytes))
            return memory

        self._backend, self._size = backend, _HOST_PART if backend.uses_host_memory else _GPU_PART
        kernel = _kernel(like, self._size)
        self._inputs, self.result = (
            tuple(map(scratch, kernel.inputs)),
            scratch(kernel.body[-1].type),
        )
        (self._launch,) = backend.prepare([Call(kernel, self._inputs, (self.result,))])

    def take_scalars(self, fill: Fill) -> None:
        for memory, value in zip(self._inputs[1:], fill.scalars, strict=True):
            self._backend.write(memory, value)

    def parts(self, begin: int, end: int) -> Iterator[tuple[int, int]]:
        """Queues each, and gives its first position and its length."""
        for start in range(begin, end, self._size):
            self._backend.write(self._inputs[0], np.array(start, np.int64))
            self._launch()
            yield start, min(self._size, end - start)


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
