"""Calls that may never return. A ThreadPoolExecutor's threads would keep the process alive."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_thread(
    function: Callable[[], T], *, lasting: bool = False, daemon: bool = True
) -> Future[T]:
    """A `lasting` thread stays after a success, until the process ends.

    The process waits as it exits for one that is no `daemon`.
    """
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)
        else:
            if lasting:
                threading.Event().wait()

    threading.Thread(target=run, name="dataflow", daemon=daemon).start()
    return future
