"""Steps that work on threads. They keep the elements' order, and raise an error in its place."""

from __future__ import annotations

import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from dataflow.data.functions import Function
from dataflow.data.pipe import Element, Pass, Pipe

T = TypeVar("T")


def mapped(pipe: Pipe, function: Function, threads: int) -> Pipe:
    def in_turn(current: Pass, start: int) -> Iterator[Element]:
        for number, element in enumerate(pipe.elements(current, start), start):
            yield function(element, current, number)

    def at_once(current: Pass, start: int) -> Iterator[Element]:
        pool = ThreadPoolExecutor(threads, "dataflow-map")
        started: deque[Future[Element]] = deque()
        numbered = enumerate(pipe.elements(current, start), start)
        try:
            while True:
                try:
                    number, element = next(numbered)
                except StopIteration:
                    break
                except Exception as error:
                    started.append(Future())
                    started[-1].set_exception(error)
                    break
                started.append(pool.submit(function, element, current, number))
                if len(started) >= 2 * threads:
                    yield started.popleft().result()
            while started:
                yield started.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    elements = at_once if threads > 1 else in_turn
    return pipe.then(
        elements, types=function.types, guessed=not function.is_traced, parts=pipe.parts
    )


def prefetched(pipe: Pipe, count: int) -> Pipe:
    return pipe.then(lambda *at: read_ahead(partial(pipe.elements, *at), count), parts=pipe.parts)


def read_ahead(items: Callable[[], Iterator[T]], count: int) -> Iterator[T]:
    """The items, none of which is None, from a thread that is up to `count` of them ahead."""
    # After the items comes None, or an error.
    ready: queue.SimpleQueue[T | BaseException | None] = queue.SimpleQueue()
    room, unwanted = threading.Semaphore(count), threading.Event()

    def load() -> None:
        try:
            rest = items()
            while room.acquire() and not unwanted.is_set():
                ready.put(item := next(rest, None))
                if item is None:
                    return
        except BaseException as error:
            ready.put(error)

    threading.Thread(target=load, name="dataflow-prefetch", daemon=True).start()
    try:
        while (item := ready.get()) is not None:
            if isinstance(item, BaseException):
                raise item
            room.release()
            yield item
    finally:
        unwanted.set()
        room.release()
