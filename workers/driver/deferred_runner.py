"""A Runner whose workers are still starting, so that tracing and planning need not wait."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import cached_property
from typing import Any

from workers.driver.runner import Runner
from workers.driver.variables import Initial
from workers.driver.worker_group import WorkerGroup


def _once_connected(name: str) -> Any:
    """An attribute that connecting sets. From then on it is an ordinary one."""

    def connected(runner: DeferredRunner) -> Any:
        runner.connect()
        return vars(runner)[name]

    return cached_property(connected)


class DeferredRunner(Runner):
    """It connects at the first use of anything that involves the workers."""

    worker_group = _once_connected("worker_group")
    loader = _once_connected("loader")
    pending = _once_connected("pending")
    _transport = _once_connected("_transport")

    def __init__(
        self,
        connect: Callable[[], None],
        release: Callable[[], None],
        initial: Initial,
        timeout: float | None,
    ) -> None:
        """`connect` is a method that calls `rebind`. `release` lets go of the workers instead."""
        # A Client's finaliser holds this, and must not hold the plans.
        self._connect, self._release = weakref.WeakMethod(connect), release
        super().__init__(WorkerGroup((), ()), None, initial, timeout)

    def connect(self) -> None:
        if not self.is_connected and (connect := self._connect()):
            connect()

    def close(self) -> None:
        self._release()
        super().close()
