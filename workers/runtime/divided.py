"""A device's side of updates that replicas divide (`placement/schedule/division.py`).

Beside the variables, the replicas share their logs:

    for each part, the run that last began it | for each launch, each part's work-items' logs

Only a run that has been decided begins a part, so the first of these also tells that to a replica
whose leader died before it could.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np

from dataflow.primitives.sources import Constant
from placement.schedule.program import Buffer, Launch, Program, Role, Value
from workers.backends.base import Backend, Memory
from workers.codegen.cpu.resumable import PART, log_bytes, resumable
from workers.transport.base import padded

# The logs' name among the shared variables.
LOGS = ":logs"


def divided_launches(program: Program) -> dict[int, Launch]:
    """By their places among the steps, in an order that is the same on every device."""
    found = [(at, x) for at, x in enumerate(program.steps) if isinstance(x, Launch) and x.division]
    return dict(sorted(found, key=lambda pair: variables_of(pair[1], program)))


def variables_of(launch: Launch, program: Program) -> list[str]:
    return [str(program.buffers[value.buffer].variable) for value in launch.outputs]


def log_bounds(launches: Iterable[Launch]) -> list[int]:
    """Where each launch's logs begin, and then where the last ones end."""
    sizes = [
        (x.division.parts, x.division.items * log_bytes(x.kernel)) for x in launches if x.division
    ]
    return list(
        accumulate((parts * each for parts, each in sizes), initial=padded(8 * sizes[0][0]))
    )


class DividedUpdates:
    """`program` is the given one with those launches made resumable, and `buffers` its new ones."""

    def __init__(
        self,
        program: Program,
        launches: dict[int, Launch],
        backend: Backend,
        logs: np.ndarray,
    ) -> None:
        division = next(iter(launches.values())).division
        assert division
        self._backend, self._own, self.places = backend, program.device, list(launches)
        # The latest run in which this device began its updates.
        self.committed = 0
        buffers, steps = list(program.buffers), list(program.steps)
        part = Constant(np.array(self._own, PART.dtype.dtype))
        self._part = Value(len(buffers), PART)
        buffers.append(Buffer(Role.CONSTANT, PART.nbytes, constant=part))
        self.buffers: dict[int, Memory] = {self._part.buffer: backend.allocate(PART.nbytes)}
        backend.write(self.buffers[self._part.buffer], part.value)
        kernels = {x: resumable(x, division) for x in {x.kernel for x in launches.values()}}
        counts = []
        bounds = pairwise(log_bounds(launches.values()))
        for (at, launch), (start, stop) in zip(launches.items(), bounds, strict=True):
            scratch = Value(len(buffers), PART)
            buffers.append(Buffer(Role.KEPT, stop - start))
            self.buffers[scratch.buffer] = backend.wrap(logs[start:stop])
            inputs = (*launch.inputs, self._part)
            steps[at] = replace(
                launch, kernel=kernels[launch.kernel], inputs=inputs, scratch=scratch
            )
            counts.append(np.arange(start, stop, log_bytes(launch.kernel)) // 8)
        self.program = replace(program, buffers=tuple(buffers), steps=tuple(steps))
        self._words = logs.view(np.int64)
        self._runs = self._words[: division.parts]
        # By part, where its counts are among the words.
        self._counts = np.hstack([x.reshape(division.parts, -1) for x in counts])

    def commit(self, run: int) -> None:
        """Just before this device's own updates."""
        self.committed = run
        self._begin(self._own, run)

    def is_decided(self, run: int) -> bool:
        return run in self._runs

    def finish_others(self, run: int, launches: Sequence[Callable[[], object]]) -> None:
        """Do what is left of every other part. Nobody else may be working on one."""
        for part in range(len(self._runs)):
            if part != self._own:
                self._begin(part, run)
                self._choose(part)
                for launch in launches:
                    launch()
                self._backend.finish()
        self._choose(self._own)

    def release(self) -> None:
        while self.buffers:
            self._backend.release(self.buffers.popitem()[1])

    def _choose(self, part: int) -> None:
        self._backend.write(self.buffers[self._part.buffer], np.array(part, PART.dtype.dtype))

    def _begin(self, part: int, run: int) -> None:
        if self._runs[part] != run:
            self._words[self._counts[part]] = 0
            self._runs[part] = run
