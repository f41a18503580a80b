"""Steps that choose and order elements, and leave each as it is."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from dataflow.core.shapes import TensorType
from dataflow.data import blocks, splits, values
from dataflow.data.functions import Count, Function
from dataflow.data.pipe import Element, Pass, Pipe, Producer, seekable
from dataflow.errors import BadTypeError
from dataflow.support import nest


def taken(pipe: Pipe, most: Count) -> Pipe:
    left = None if most.known is None else pipe.count
    if most.known is not None and most.known >= 0 and left is not None:
        left = min(left, most.known)

    def bounds(current: Pass, start: int) -> tuple[int, int | None]:
        stop = most.of(current)
        return start, None if stop < 0 else max(stop - start, 0)

    parts = pipe.parts if most.known == -1 else _cut(pipe, "take", most.key)
    return _sliced(pipe, bounds, left, parts)


def skipped(pipe: Pipe, first: Count) -> Pipe:
    def bounds(current: Pass, start: int) -> tuple[int, None]:
        return first.of(current) + start, None

    is_known = first.known is not None and pipe.count is not None
    left = max((pipe.count or 0) - (first.known or 0), 0)
    return _sliced(pipe, bounds, left if is_known else None, _cut(pipe, "skip", first.key))


def sharded(pipe: Pipe, shards: int, index: int) -> Pipe:
    def bounds(_: Pass, start: int) -> tuple[int, None]:
        return index + start * shards, None

    left = len(range(index, pipe.length, shards)) if pipe.length else pipe.count
    return _sliced(pipe, bounds, left, _cut(pipe, "shard", (shards, index)), shards)


def _cut(pipe: Pipe, step: str, argument: Hashable) -> tuple[splits.Part, ...]:
    return tuple(part.cut(step, argument) for part in pipe.parts)


def _sliced(
    pipe: Pipe,
    bounds: Callable[[Pass, int], tuple[int, int | None]],
    left: float | None,
    parts: tuple[splits.Part, ...],
    step: int = 1,
) -> Pipe:
    """`bounds` gives the first of the pipe's elements to read, and the most."""

    def elements(current: Pass, start: int) -> Iterator[Element]:
        first, most = bounds(current, start)
        yield from islice(pipe.elements(current.reading(parts), first), 0, most, step)

    def in_blocks(producer: Producer, current: Pass, start: int) -> Iterator[Element]:
        first, most = bounds(current, start)
        yield from blocks.strided(
            blocks.sliced(producer(current.reading(parts), first), 0, most), step
        )

    producer = pipe.blocks and partial(in_blocks, pipe.blocks)
    return pipe.then(elements, count=left, blocks=producer, parts=parts, is_pure=pipe.is_pure)


def filtered(pipe: Pipe, keeps: Function) -> Pipe:
    if (
        not isinstance(keeps.types, TensorType)
        or keeps.types.shape
        or not keeps.types.dtype.is_bool
    ):
        raise BadTypeError(f"A filter gives one bool, not {nest.map_leaves(str, keeps.types)}.")

    parts = tuple(x.cut("filter", object()) if x.is_numbered else x for x in pipe.parts)

    def elements(current: Pass) -> Iterator[Element]:
        cut = [part for part in parts if part.is_numbered]
        numbered = enumerate(pipe.elements(current.reading(cut), 0))
        return (element for number, element in numbered if keeps(element, current, number)[0])

    return pipe.then(seekable(elements), count=None, parts=splits.regrouped(parts))


def cached(pipe: Pipe) -> Pipe:
    """The first pass that reaches the end is kept."""
    kept: list[list[Element]] = []
    producer = pipe.blocks or pipe.elements
    # A DataLoader has no order that a later pass could repeat, so it is read whole at once.
    is_eager = any(
        isinstance(part.order, splits.LoaderOrder) and not part.sizes for part in pipe.parts
    )

    def whole(current: Pass) -> Iterator[Element]:
        if is_eager and not (kept or current.fed or current.is_sample):
            kept.append(list(producer(replace(current, path=(), reader=()), 0)))
        if kept:
            yield from kept[0]
            return
        seen = []
        # Whichever pass fills it, it holds what the first would, so that a resumed run agrees.
        for element in producer(replace(current, path=(), reader=()), 0):
            seen.append(element)
            yield element
        kept[:] = [] if current.fed else [seen]

    if not pipe.blocks:
        return pipe.then(seekable(whole), parts=(), is_pure=pipe.is_pure)
    in_blocks = blocks.seekable(whole)
    return pipe.then(blocks.by_row(in_blocks), blocks=in_blocks, parts=(), is_pure=pipe.is_pure)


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

    types = nest.pack_as(first.types, map(values.covering, first.leaves, second.leaves))
    total = None if first.count is None or second.count is None else first.count + second.count
    guessed = first.guessed or second.guessed
    parts = splits.regrouped([*first.parts, *second.parts])
    return first.then(seekable(elements), types=types, count=total, guessed=guessed, parts=parts)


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
        parts=tuple(part for pipe in pipes for part in pipe.parts),
        is_pure=all(pipe.is_pure for pipe in pipes),
        is_repeated=all(pipe.is_repeated for pipe in pipes),
    )
