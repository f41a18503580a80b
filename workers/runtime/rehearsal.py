"""Times some of a program's kernels before it has ever run, on made-up values.

They run in the program's order and on stand-ins for its buffers, so each finds in the caches about
what it would in a step. No variable is touched, and nothing is left but the compiled code.
"""

from __future__ import annotations

import math
import mmap
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from time import perf_counter

import numpy as np

from placement.fusion.kernel import Kernel
from placement.schedule.program import Commit, Launch, Program, Value, values_written
from placement.targets.sparsity import SparseMatMul
from workers.backends.base import Backend, Call, Memory
from workers.codegen.cpu.resumable import PART, log_bytes, resumable
from workers.runtime.divided import divided_launches
from workers.runtime.kept import Keeping, keeping
from workers.runtime.memory import DeviceMemory

# The first round pays for touching fresh memory. No further one begins after this long.
_SECONDS = 0.3
_MOST_ROUNDS = 100
_MOST_STATISTICS = 4
_PATTERN = 1 << 18  # elements


def rehearsed(
    program: Program, chosen: Collection[int], backend: Backend, memory: DeviceMemory
) -> dict[int, float]:
    """The seconds that each chosen step takes in a steady run, by its place in the program."""
    kept = keeping(program, backend.packs)
    with ExitStack() as stack:

        def allocate(nbytes: int) -> Memory:
            stack.callback(memory.release, [block := memory.allocate(nbytes)])
            return block.memory

        calls = dict(_calls(kept, frozenset(chosen), backend, allocate))
        divided = {at: x for at, x in divided_launches(kept.program).items() if at in calls}
        counts = {}
        for at, step in divided.items():
            calls[at], counts[at] = _first_part(calls[at], step, backend, allocate, stack)
        packed = {at: replace(calls[at], is_packed=True) for at in kept.packed & calls.keys()}
        prepared = backend.prepare([*calls.values(), *packed.values()])
        stack.callback(backend.finish)
        for launch in prepared[: len(calls)]:
            launch()
        backend.finish()
        backend.keep_code()
        steady = dict(zip([*calls, *packed], prepared, strict=True))
        steady |= {at: partial(_afresh, counts[at], steady[at]) for at in divided}
        launches = {at: launch for at, launch in steady.items() if at not in kept.skipped}
        seconds = _seconds(list(launches.values()), backend.finish) if launches else []
    timed = dict.fromkeys(calls, 0.0) | dict(zip(launches, seconds, strict=True))
    return timed | {at: timed[at] * x.division.parts for at, x in divided.items() if x.division}


def _first_part(
    call: Call, step: Launch, backend: Backend, allocate: Callable[[int], Memory], stack: ExitStack
) -> tuple[Call, np.ndarray]:
    """What a replica launches of an update that they divide, and the counts in its logs."""
    division = step.division
    assert division
    each = log_bytes(call.kernel)
    logs = np.frombuffer(mmap.mmap(-1, division.parts * division.items * each), np.uint8)
    stack.callback(backend.release, scratch := backend.wrap(logs))
    backend.write(part := allocate(PART.nbytes), np.zeros((), PART.dtype.dtype))
    kernel = resumable(call.kernel, division)
    return Call(kernel, (*call.inputs, part), call.outputs, scratch), logs.view(np.int64)[
        :: each // 8
    ]


def _afresh(counts: np.ndarray, launch: Callable[[], object]) -> None:
    counts.fill(0)
    launch()


def _calls(
    kept: Keeping, chosen: frozenset[int], backend: Backend, allocate: Callable[[int], Memory]
) -> Iterator[tuple[int, Call]]:
    """A value whose maker is left out gets a block of its own, since none may read leftovers."""
    program, is_update = kept.program, False
    shared: dict[int, Memory] = {}
    holding: dict[int, Memory] = {}

    def read(value: Value, is_sparse: bool) -> Memory:
        if value.buffer not in holding:
            buffer = program.buffers[value.buffer]
            block = holding[value.buffer] = allocate(value.type.nbytes)
            if buffer.constant is not None:
                backend.write(block, buffer.constant.value)
            else:
                _fill(backend, block, value, is_update=is_update, is_sparse=is_sparse)
        return holding[value.buffer]

    def written(value: Value, step: Launch) -> Memory:
        if all(value.buffer != x.buffer for x in step.inputs):
            if value.buffer not in shared:
                shared[value.buffer] = allocate(program.buffers[value.buffer].nbytes)
            holding[value.buffer] = shared[value.buffer]
        return holding[value.buffer]

    for at, step in enumerate(program.steps):
        is_update |= isinstance(step, Commit)
        if at in chosen and isinstance(step, Launch):
            sparse = _sparse_inputs(step.kernel)
            inputs = tuple(read(x, number in sparse) for number, x in enumerate(step.inputs))
            outputs = tuple(written(x, step) for x in step.outputs)
            scratch = written(step.scratch, step) if step.scratch else None
            yield at, Call(step.kernel, inputs, outputs, scratch)
        else:
            for value in values_written(step):
                holding.pop(value.buffer, None)


def _sparse_inputs(kernel: Kernel) -> set[int]:
    return {
        kernel.behind_reshapes(step.operands[step.primitive.sparse])
        for step in kernel.body
        if isinstance(step.primitive, SparseMatMul)
    }


def _fill(backend: Backend, block: Memory, value: Value, is_update: bool, is_sparse: bool) -> None:
    """Values that keep kernels on their usual paths: finite, half positive, and nothing masked."""
    type = value.type
    count = min(type.size, _PATTERN)
    if type.dtype.is_floating:
        # Roots are taken of an optimiser's moments, and of variances, which are a few rows.
        is_signed = type.size > _MOST_STATISTICS * max(type.shape, default=1) and not is_update
        most = math.sqrt(6 / max(type.shape)) if is_signed else 0.01
        pattern = np.random.default_rng(value.buffer).uniform(-most * is_signed, most, count)
        if is_sparse:
            pattern = np.maximum(pattern, 0)
    else:
        pattern = np.ones(count)
    pattern = pattern.astype(type.dtype.dtype)
    for start in range(0, type.size, count):
        backend.write(block, pattern[: type.size - start], start * pattern.itemsize)


def _seconds(launches: list[Callable[[], object]], finish: Callable[[], None]) -> list[float]:
    """Waiting for each kernel costs time that a step does not spend, so rounds alternate."""
    singly: list[list[float]] = []
    together: list[float] = []
    deadline = perf_counter() + _SECONDS
    while not singly or (perf_counter() < deadline and len(singly) < _MOST_ROUNDS):
        marks = [perf_counter()]
        for launch in launches:
            launch()
            finish()
            marks.append(perf_counter())
        singly.append(np.diff(marks).tolist())
        for launch in launches:
            launch()
        finish()
        together.append(perf_counter() - marks[-1])
    # A stall strikes any one kernel, so it belongs to the whole and not to that kernel.
    each, whole = np.quantile(singly, 0.25, axis=0, method="lower"), float(np.median(together))
    waiting = min(max(each.sum() - whole, 0.0) / len(each), 0.9 * each.min())
    return ((each - waiting) * (whole / (each - waiting).sum())).tolist()
