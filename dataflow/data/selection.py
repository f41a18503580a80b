"""Steps that choose and order elements, and leave each as it is."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, count, islice
from typing import Any

from dataflow import nest
from dataflow.data.functions import Count, Function
from dataflow.data.pipe import Element, Pass, Pipe, from_the_top
from dataflow.errors import BadTypeError
from dataflow.shapes import TensorType

_DRAWS_AT_ONCE = 1024


def shuffled(pipe: Pipe, size: Count, seed: int | None, *, anew: bool) -> Pipe:
    """Equal seeds give equal orders, which keep a dataset in step with one of its labels."""

    def elements(current: Pass) -> Iterator[Element]:
        readers = (*current.reader, len(current.reader)) if anew else ()
        keys = (pipe.depth, *readers) if seed is None else ()
        random = (current if anew else replace(current, path=())).random(seed, *keys)
        draws = chain.from_iterable(random.random(_DRAWS_AT_ONCE).tolist() for _ in count())
        rest = pipe.elements(current, 0)
        held = list(islice(rest, size.of(current)))
        for element in rest:
            place = int(next(draws) * len(held))
            chosen, held[place] = held[place], element
            yield chosen
        yield from map(held.__getitem__, random.permutation(len(held)).tolist())

    return pipe.then(from_the_top(elements))


def repeated(pipe: Pipe, times: Count) -> Pipe:
    """-1 times is for ever."""

    def elements(current: Pass, start: int) -> Iterator[Element]:
        # Whole rounds are passed over unread, if their length is known.
        first, inner = divmod(start, pipe.length) if pipe.length else (0, 0)
        yield from islice(rounds(current, first, inner), 0 if pipe.length else start, None)

    def rounds(current: Pass, first: int, start: int) -> Iterator[Element]:
        last = times.of(current)
        for number in count(first) if last < 0 else range(first, last):
            element = None
            for element in pipe.elements(current.within(number), start):
                yield element
            if element is None:
                return
            start = 0

    total: float | None = None
    if 0 in (times.known, pipe.count):
        total = 0
    elif times.known == -1:
        total = math.inf
    elif times.known is not None and pipe.count is not None:
        total = times.known * pipe.count
    return pipe.then(elements, count=total)


def taken(pipe: Pipe, most: Count) -> Pipe:
    def elements(current: Pass, start: int) -> Iterator[Element]:
        stop = most.of(current)
        yield from islice(pipe.elements(current, start), None if stop < 0 else max(stop - start, 0))

    if most.known is None or pipe.count is None:
        return pipe.then(elements, count=None)
    return pipe.then(elements, count=pipe.count if most.known < 0 else min(pipe.count, most.known))


def skipped(pipe: Pipe, first: Count) -> Pipe:
    def elements(current: Pass, start: int) -> Iterator[Element]:
        return pipe.elements(current, first.of(current) + start)

    is_known = first.known is not None and pipe.count is not None
    left = max((pipe.count or 0) - (first.known or 0), 0)
    return pipe.then(elements, count=left if is_known else None)


def sharded(pipe: Pipe, shards: int, index: int) -> Pipe:
    def elements(current: Pass, start: int) -> Iterator[Element]:
        yield from islice(pipe.elements(current, index + start * shards), 0, None, shards)

    length = pipe.length
    return pipe.then(elements, count=len(range(index, length, shards)) if length else pipe.count)


def filtered(pipe: Pipe, keeps: Function) -> Pipe:
    if (
        not isinstance(keeps.types, TensorType)
        or keeps.types.shape
        or not keeps.types.dtype.is_bool
    ):
        raise BadTypeError(f"A filter gives one bool, not {nest.map_leaves(str, keeps.types)}.")

    def elements(current: Pass) -> Iterator[Element]:
        numbered = enumerate(pipe.elements(current, 0))
        return (element for number, element in numbered if keeps(element, current, number)[0])

    return pipe.then(from_the_top(elements), count=None)


def cached(pipe: Pipe) -> Pipe:
    """The first pass that reaches the end is kept."""
    kept: list[list[Element]] = []

    def elements(current: Pass, start: int) -> Iterator[Element]:
        if kept:
            yield from islice(kept[0], start, None)
            return
        seen = []
        # Whichever pass fills it, it holds what the first would, so that a resumed run agrees.
        for element in pipe.elements(replace(current, path=(), reader=()), 0):
            seen.append(element)
            if len(seen) > start:
                yield element
        kept[:] = [] if current.fed else [seen]

    return pipe.then(elements)


def require_alike(first: Pipe, second: Pipe) -> None:
    kinds = [(nest.outline(x.types), [type.dtype for type in x.leaves]) for x in (first, second)]
    if kinds[0] != kinds[1]:
        described = " and ".join(str(nest.map_leaves(str, x.types)) for x in (first, second))
        raise BadTypeError(f"Datasets of {described} cannot be concatenated.")


def joined(first: Pipe, second: Pipe) -> Pipe:
    require_alike(first, second)

    def elements(current: Pass) -> Iterator[Element]:
        yield from first.elements(current.within(0), 0)
        yield from second.elements(current.within(1), 0)

    types = nest.pack_as(first.types, map(_covering, first.leaves, second.leaves))
    total = None if first.count is None or second.count is None else first.count + second.count
    guessed = first.guessed or second.guessed
    return first.then(from_the_top(elements), types=types, count=total, guessed=guessed)


def _covering(one: TensorType, other: TensorType) -> TensorType:
    if one.shape is None or other.shape is None or one.rank != other.rank:
        return one.with_shape(None)
    return one.with_shape(
        a if a == b else None for a, b in zip(one.shape, other.shape, strict=True)
    )


def zipped(nesting: Any, pipes: Sequence[Pipe]) -> Pipe:
    def elements(current: Pass, start: int) -> Iterator[Element]:
        sides = (pipe.elements(current.beside(side), start) for side, pipe in enumerate(pipes))
        for parts in zip(*sides, strict=False):
            yield [array for part in parts for array in part]

    counts = [pipe.count for pipe in pipes if pipe.count is not None]
    return Pipe(
        nest.pack_as(nesting, (pipe.types for pipe in pipes)),
        elements,
        min(counts) if len(counts) == len(pipes) else None,
        any(pipe.guessed for pipe in pipes),
        depth=max(pipe.depth for pipe in pipes) + 1,
    )
