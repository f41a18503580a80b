"""Keeps a GPU's queue full: the host queues more kernels while it awaits a download."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from math import inf
from time import monotonic

import numpy as np

from workers.backends.base import Memory, OverlappingBackend, Reading

# A run that is over within this time is not worth stopping halfway.
_BRIEF_SECONDS = 1.0


class Overlap:
    """The downloads in progress, each with what follows it: a send, or a check of indices.

    They end in order, so nothing is sent before the checks that came earlier have passed.
    """

    def __init__(self, backend: OverlappingBackend) -> None:
        self.backend = backend
        self._pending: deque[tuple[Sequence[Reading], Callable[[], object]]] = deque()
        self._began, self._last_seconds = 0.0, inf

    def download(
        self, reads: Iterable[tuple[Memory, np.ndarray]], then: Callable[[], object]
    ) -> None:
        self._pending.append(([self.backend.start_read(*read) for read in reads], then))

    def poll(self) -> None:
        """End those downloads that need no wait."""
        while self._pending and all(x.is_done() for x in self._pending[0][0]):
            self._end_first()

    def flush(self) -> None:
        """Before the host blocks. With a send held back, two devices could deadlock."""
        self.backend.flush()
        while self._pending:
            self._end_first()

    def drop(self) -> None:
        """After a run that failed."""
        self._pending.clear()

    def begin_run(self) -> None:
        self._began = monotonic()

    def end_run(self) -> None:
        self._last_seconds = monotonic() - self._began

    def drain_if_slow(self) -> None:
        """Only a host that keeps pace with its GPU can stop it, but each drain leaves it idle."""
        if self._last_seconds > _BRIEF_SECONDS:
            self.flush()
            self.backend.finish()

    def _end_first(self) -> None:
        readings, then = self._pending.popleft()
        for reading in readings:
            reading.wait()
        then()
