"""Batches that are taken a little early, so that a GPU can have them before their steps."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator

from dataflow.lowering.foresight import DISTANCE
from dataflow.models.fitting.batches import Batch


class Lookahead(Iterator[Batch]):
    """It takes none early unless it is asked to, and an error waits for its turn."""

    def __init__(self, batches: Iterator[Batch], may_take: Callable[[], bool]) -> None:
        """`may_take` tells whether the next can be had at once, unnoticed by the user's code."""
        self._batches, self._may_take = batches, may_take
        self._early: deque[Batch] = deque()
        self._ending: Exception | None = None

    def __next__(self) -> Batch:
        if self._early:
            return self._early.popleft()
        if ending := self._ending:
            self._ending = None
            raise ending
        return next(self._batches)

    def later(self) -> Batch | None:
        """The batch after the next, if it is known."""
        while len(self._early) < DISTANCE and not self._ending and self._may_take():
            try:
                self._early.append(next(self._batches))
            except Exception as ending:
                self._ending = ending
        return self._early[-1] if len(self._early) == DISTANCE else None


class Narrowing:
    """Converts each batch once, so that the arrays that were foreseen are those that are fed."""

    def __init__(self, later: Callable[[], Batch | None], narrow: Callable[[Batch], Batch]) -> None:
        self._later, self._narrow = later, narrow
        self._done: deque[tuple[Batch, Batch]] = deque(maxlen=DISTANCE)

    def __call__(self, batch: Batch) -> Batch:
        return next((y for x, y in self._done if x is batch), None) or self._narrow(batch)

    def later(self) -> Batch | None:
        if (batch := self._later()) is None:
            return None
        self._done.append((batch, self(batch)))
        return self._done[-1][1]
