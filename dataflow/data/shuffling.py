"""The step that shuffles elements through a buffer."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, count, islice

import numpy as np

from dataflow.data import blocks, splits
from dataflow.data.functions import Count
from dataflow.data.pipe import Element, Pass, Pipe, seekable

_DRAWS_AT_ONCE = 1024
_ROWS_AT_ONCE = 1 << 14


def shuffled(pipe: Pipe, size: Count, seed: int | None, *, anew: bool) -> Pipe:
    """Equal seeds give equal orders, which keep a dataset in step with one of its labels."""
    seeding = None if seed is None else (seed, size.key, pipe.count, anew)
    # An earlier shuffle's parts answer for the rows that are repeated after it.
    is_repeated = pipe.is_repeated and not any(part.sizes for part in pipe.parts)
    order = splits.Order(seeding, is_repeated=is_repeated)
    source, mix = (pipe.blocks, _mixed_blocks) if pipe.blocks else (pipe.elements, _mixed)

    def random(current: Pass) -> np.random.Generator:
        readers = (*current.reader, len(current.reader)) if anew else ()
        keys = (pipe.depth, *readers) if seed is None else ()
        return (current if anew else replace(current, path=())).random(seed, *keys)

    def whole(current: Pass) -> Iterator[Element]:
        held, own = size.of(current), current.pinned or current
        pinned = order.pinned(current) if anew else None
        rest = mix(source(current, 0), held, random(pinned or own))
        if pinned is None:
            return rest
        part = current.parts[order]
        take = blocks.Reader(rest).take if pipe.blocks else partial(_next, rest)
        within = mix(take(max(part.stop - part.start, 0)), held, random(own))
        return chain(take(part.start), within, take(math.inf))

    parts = (*splits.regrouped(pipe.parts), splits.Part(order))
    if not pipe.blocks:
        return pipe.then(seekable(whole), parts=parts, is_pure=pipe.is_pure)
    producer = blocks.seekable(whole)
    return pipe.then(blocks.by_row(producer), blocks=producer, parts=parts, is_pure=pipe.is_pure)


def _next(rest: Iterator[Element], most: float) -> Iterator[Element]:
    return rest if math.isinf(most) else islice(rest, int(most))


def _mixed(rest: Iterator[Element], size: int, random: np.random.Generator) -> Iterator[Element]:
    draws = chain.from_iterable(random.random(_DRAWS_AT_ONCE).tolist() for _ in count())
    held = list(islice(rest, size))
    for element in rest:
        place = int(next(draws) * len(held))
        chosen, held[place] = held[place], element
        yield chosen
    yield from map(held.__getitem__, random.permutation(len(held)).tolist())


def _mixed_blocks(
    rest: Iterator[Element], size: int, random: np.random.Generator
) -> Iterator[Element]:
    """The order that `_mixed` gives, draw for draw."""
    reader, drawn = blocks.Reader(rest), 0
    if not (held := blocks.joined(list(reader.take(size)))):
        return
    for block in reader.take():
        places = (random.random(len(block[0])) * size).astype(np.intp)
        drawn += len(places)
        # Where a place is drawn again, it gives the row that was put there the time before.
        order = np.argsort(places, kind="stable")
        is_again = np.diff(places[order]) == 0
        later, earlier = order[1:][is_again], order[:-1][is_again]
        last = order[np.append(~is_again, True)]
        chosen, replaced = [array[places] for array in held], places[last]
        for result, buffer, array in zip(chosen, held, block, strict=True):
            result[later], buffer[replaced] = array[earlier], array[last]
        yield chosen
    random.random(-drawn % _DRAWS_AT_ONCE)
    order = random.permutation(len(held[0]))
    for start in range(0, len(order), _ROWS_AT_ONCE):
        yield [array[order[start : start + _ROWS_AT_ONCE]] for array in held]
