"""Says on a terminal what a long wait is for, and counts where the process's time goes.

    with stage("tracing"):
        ...

Stages that follow each other closely are one wait. Once it has lasted two seconds, one line on
standard error names the innermost stage, and the line is erased as the stage ends. What
is `charged` to a cause is only counted.
"""

from __future__ import annotations

import os
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ContextDecorator, contextmanager, suppress
from time import monotonic
from traceback import walk_stack
from types import FrameType
from typing import Literal, TextIO, TypeAlias

Stage: TypeAlias = Literal[
    "starting", "tracing", "planning", "compiling", "loading weights", "replaying"
]
Cause: TypeAlias = Literal[
    "input", "python", "guards", "copying", "saving", "snapshots", "recovery", "recording"
]

QUIET_SECONDS = 2.0
_REDRAW_SECONDS = 0.2
_ERASE = "\r\x1b[K"

# The time that this process has spent on each cause, and in each stage less those inside it.
seconds: defaultdict[Stage | Cause, float] = defaultdict(float)


class _Wait(threading.local):
    """Each thread has its own."""

    def __init__(self) -> None:
        self.stages: list[Stage] = []
        self.began = self.changed = 0.0
        # The time since `began` that was spent in stages, less that spent between them.
        self.lead = 0.0
        self.announced: set[Stage] = set()
        # When the cause began that this thread's time now goes to, if there is one, and its frame.
        self._charged: tuple[float, FrameType] | None = None
        # The totals as its outermost stage began.
        self.before: dict[Stage | Cause, float] = {}

    @property
    def charged_since(self) -> float | None:
        """Ctrl-C can skip a cause's `__exit__`, so it lasts only while its frame is running."""
        if self._charged and all(x is not self._charged[1] for x, _ in walk_stack(sys._getframe())):
            self._charged = None
        return self._charged[0] if self._charged else None

    def begin_cause(self, frame: FrameType) -> None:
        self._charged = monotonic(), frame

    def end_cause(self) -> float:
        """The time that it took."""
        charged, self._charged = self._charged, None
        return monotonic() - charged[0] if charged else 0.0

    def count_time(self) -> None:
        now = monotonic()
        elapsed, self.changed = now - self.changed, now
        if self.stages:
            if self.charged_since is None:
                seconds[self.stages[-1]] += elapsed
            self.lead = min(self.lead + elapsed, QUIET_SECONDS)
        elif elapsed < self.lead:
            self.lead -= elapsed
        else:
            self.began, self.lead, self.announced = now, 0.0, set()


_wait = _Wait()


@contextmanager
def stage(name: Stage) -> Iterator[None]:
    """It also decorates a function. It costs too much for a steady step."""
    wait, ended, painter = _wait, threading.Event(), None
    wait.count_time()
    if not (depth := len(wait.stages)):
        wait.before = dict(seconds)
    try:
        wait.stages.append(name)
        if not depth and _is_terminal(sys.stderr):
            state = sys.stderr, wait.stages, wait.began, wait.announced, ended
            painter = threading.Thread(target=_paint, args=state, name="dataflow", daemon=True)
            with suppress(RuntimeError):
                painter.start()
        yield
    finally:
        try:
            ended.set()
            wait.count_time()
        finally:
            # Ctrl-C must not leave it there, for every later stage to seem inside.
            del wait.stages[depth:]
        if painter and painter.is_alive():
            painter.join()


class charged(ContextDecorator):
    """Counts the time inside it, stages too, for one cause. A steady step can afford it.

    Inside a stage or another cause, it leaves the time to that.
    """

    def __init__(self, cause: Cause) -> None:
        self._cause, self._is_outermost = cause, False

    def _recreate_cm(self) -> charged:
        return charged(self._cause)

    def __enter__(self) -> None:
        self._is_outermost = _wait.charged_since is None and not _wait.stages
        if self._is_outermost:
            _wait.begin_cause(sys._getframe(1))

    def __exit__(self, *_: object) -> None:
        if self._is_outermost:
            seconds[self._cause] += _wait.end_cause()


def uncounted() -> float:
    """A clock that stands still in stages and causes."""
    wait = _wait
    return (wait.charged_since or (wait.changed if wait.stages else monotonic())) - sum(
        seconds.values()
    )


def charge_since(cause: Cause, began: float) -> None:
    """Give a cause what is still uncounted since `began`, a reading of that clock.

    Unlike `charged`, it has no state for Ctrl-C to leave behind, so it suits every step's path.
    """
    seconds[cause] += max(uncounted() - began, 0.0)


def totals_before_stage() -> dict[Stage | Cause, float]:
    """`seconds`, without what this thread's open stages have added."""
    return dict(_wait.before if _wait.stages else seconds)


def _is_terminal(stream: TextIO | None) -> bool:
    with suppress(AttributeError, ValueError):
        return bool(getattr(stream, "rich_proxied_file", stream).isatty())  # type: ignore[union-attr]
    return False


def _paint(
    stream: TextIO, stages: list[Stage], began: float, announced: set[Stage], ended: threading.Event
) -> None:
    # While a bar of rich's is shown, it takes whole lines and prints them above itself.
    redraws = os.environ.get("TERM") != "dumb" and not hasattr(stream, "rich_proxied_file")
    is_drawn = False
    with suppress(OSError, ValueError):
        while not ended.wait(_REDRAW_SECONDS):
            if monotonic() - began < QUIET_SECONDS:
                continue
            for name in stages[-1:]:
                if redraws:
                    is_drawn = True
                    # The cursor goes back, so that whatever is printed next replaces the line.
                    stream.write(f"{_ERASE}dataflow: {name} ({monotonic() - began:.0f} s)\r")
                elif name not in announced:
                    announced.add(name)
                    stream.write(f"dataflow: {name}\n")
                stream.flush()
        if is_drawn:
            stream.write(_ERASE)
            stream.flush()
