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
from dataflow.lowering.foresight import DISTANCE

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
        elements,
        types=function.types,
        guessed=not function.is_traced,
        parts=pipe.parts,
        is_pure=pipe.is_pure and function.is_pure,
    )


def prefetched(pipe: Pipe, count: int) -> Pipe:
    return pipe.then(lambda *at: ReadAhead(partial(pipe.elements, *at), count), parts=pipe.parts)


def may_take_early(pipe: Pipe, rest: Iterator[Element] | None) -> bool:
    """Whether the next element of this pass can be had now, unnoticed by the user's code."""
    return not pipe.remote and (rest.has_next() if isinstance(rest, ReadAhead) else pipe.is_pure)


class ReadAhead(Iterator[T]):
    """The items, none of which is None, from a thread that is up to `count` of them ahead."""

    def __init__(self, items: Callable[[], Iterator[T]], count: int) -> None:
        self._room, self._loaded, self._spare = threading.Semaphore(count), deque[None](), DISTANCE
        # The thread must not refer to this object, whose end is what stops it.
        self._rest = _read_ahead(items, self._room, self._loaded)

    def __next__(self) -> T:
        return next(self._rest)

    def has_next(self) -> bool:
        """Whether an item is ready. For a reader that looks ahead, the thread loads a few more."""
        if self._spare:
            self._room.release(self._spare)
            self._spare = 0
        return bool(self._loaded)


def _read_ahead(
    items: Callable[[], Iterator[T]], room: threading.Semaphore, loaded: deque[None]
) -> Iterator[T]:
    """`loaded` has a mark for each item that is ready."""
    # After the items comes None, or an error.
    ready: queue.SimpleQueue[T | BaseException | None] = queue.SimpleQueue()
    unwanted = threading.Event()

    def load() -> None:
        try:
            rest = items()
            while room.acquire() and not unwanted.is_set():
                if (item := next(rest, None)) is None:
                    ready.put(None)
                    return
                loaded.append(None)
                ready.put(item)
        except BaseException as error:
            ready.put(error)

    threading.Thread(target=load, name="dataflow-prefetch", daemon=True).start()
    try:
        while (item := ready.get()) is not None:
            if isinstance(item, BaseException):
                raise item
            loaded.popleft()
            room.release()
            yield item
    finally:
        unwanted.set()
        room.release()
