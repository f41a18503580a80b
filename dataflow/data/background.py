"""Steps that work on threads. They keep the elements' order, and raise an error in its place."""

from __future__ import annotations

import queue
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from dataflow.data.functions import Function
from dataflow.data.pipe import Element, Pass, Pipe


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


def prefetched(pipe: Pipe, ahead: int) -> Pipe:
    def elements(current: Pass, start: int) -> Iterator[Element]:
        # After the elements comes None, or an error.
        ready: queue.SimpleQueue[Element | BaseException | None] = queue.SimpleQueue()
        room, unwanted = threading.Semaphore(ahead), threading.Event()

        def load() -> None:
            try:
                rest = pipe.elements(current, start)
                while room.acquire() and not unwanted.is_set():
                    ready.put(element := next(rest, None))
                    if element is None:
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

    return pipe.then(elements, parts=pipe.parts)
