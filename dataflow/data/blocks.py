"""Steps on many elements at once. A block is some elements, stacked, and is never empty.

Each gives just what the same step gives one element at a time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from dataflow.data.pipe import Element, Pass, Producer


class Reader:
    """Hands out the rows of some blocks in stretches."""

    def __init__(self, blocks: Iterable[Element]) -> None:
        self._blocks = iter(blocks)
        self._left: Element | None = None

    def take(self, rows: float = math.inf) -> Iterator[Element]:
        while rows > 0 and (block := self._left or next(self._blocks, None)):
            self._left = None
            if rows < len(block[0]):
                end = int(rows)
                block, self._left = [x[:end] for x in block], [x[end:] for x in block]
            rows -= len(block[0])
            yield block


def sliced(blocks: Iterable[Element], start: int, most: int | None = None) -> Iterator[Element]:
    reader = Reader(blocks)
    for _ in reader.take(start):
        pass
    yield from reader.take(math.inf if most is None else most)


def seekable(blocks: Callable[[Pass], Iterator[Element]]) -> Producer:
    """A producer that can reach a block only by way of those before it."""
    return lambda current, start: sliced(blocks(current), start)


def by_row(producer: Producer) -> Producer:
    """The producer of the elements, from that of their blocks."""

    def elements(current: Pass, start: int) -> Iterator[Element]:
        for block in producer(current, start):
            for row in range(len(block[0])):
                yield [array[row, ...] for array in block]

    return elements


def strided(blocks: Iterable[Element], step: int) -> Iterator[Element]:
    first = 0
    for block in blocks:
        if first < len(block[0]):
            yield [array[first::step] for array in block]
        first = (first - len(block[0])) % step


def batches(blocks: Iterable[Element], rows: int, *, only_full: bool) -> Iterator[Element]:
    """They are cut from a copy, so that changing one changes no block that is kept."""
    waiting: list[Element] = []
    count = 0
    for block in blocks:
        waiting.append(block)
        if (count := count + len(block[0])) >= rows:
            whole, full = joined(waiting), count - count % rows
            cut = [x[:full].reshape(full // rows, rows, *x.shape[1:]) for x in whole]
            yield from zip(*cut, strict=True)
            waiting, count = [[array[full:] for array in whole]], count - full
    if count and not only_full:
        yield joined(waiting)


def joined(blocks: Sequence[Element]) -> Element:
    return [np.concatenate(arrays) for arrays in zip(*blocks, strict=True)]
