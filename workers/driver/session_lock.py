"""The lock that serialises calls on a Client. It is safe against signals and forks."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import TypeVar

from dataflow.errors import DataflowError, UnavailableError

T = TypeVar("T")

# Closing the workers ends a run in another thread within this, unless one of them is stuck.
_LEAVING_SECONDS = 2.0


class ClosedSessionError(UnavailableError, RuntimeError):
    """Users catch it as either of its bases."""


class SessionLock:
    def __init__(self) -> None:
        # Re-entrant, so that a nested call gets an error and not a deadlock.
        self._lock = threading.RLock()
        self._is_taken = False
        self._pid = os.getpid()
        self.is_over = False
        self._last: list[Callable[[], object]] = []

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._pid

    def take(self, action: Callable[..., T], *arguments: object) -> T:
        """It is no context manager, since Ctrl-C can part a Python `__enter__` from its exit."""
        # The thread that held the lock at a fork does not exist in the child.
        if os.getpid() != self._pid:
            raise UnavailableError("A Session cannot be used after a fork. Use a spawned process.")
        with self._lock:
            if self._is_taken:
                raise UnavailableError(
                    "The Session was used from inside one of its own calls, as by a signal "
                    "handler. Have the handler set a flag, and act on it after `run` returns."
                )
            try:
                self._is_taken = True
                self.require_open()
                return action(*arguments)
            except DataflowError:
                # To a run in progress, closing looks like the workers' death.
                self.require_open()
                raise
            finally:
                self._is_taken = False
                if self._last:
                    self._last.pop()()

    def if_free(self, action: Callable[[], object]) -> None:
        """Call it under the lock, unless the lock is held."""
        if not self._is_taken:
            self.take(action)

    def finish(self, action: Callable[[], object]) -> None:
        """Call it once the lock is free: now, or else when its holder releases it."""
        self._last.append(action)
        if self._lock.acquire(timeout=_LEAVING_SECONDS):
            try:
                if self._last and not self._is_taken:
                    self._last.pop()()
            finally:
                self._lock.release()

    def require_open(self) -> None:
        if self.is_over:
            raise ClosedSessionError("The Session is closed.") from None
