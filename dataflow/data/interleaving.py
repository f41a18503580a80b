"""Steps that make a dataset of each element, and the windows that they can be given."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice, starmap
from typing import Any

from dataflow.core.graph import Graph
from dataflow.data import selection, splits, tracing, values
from dataflow.data.batching import Stacking, batch_types
from dataflow.data.pipe import SAMPLE, Element, Pass, Pipe, seekable
from dataflow.errors import BadValueError


class InnerPipe:
    """The pipe that a function makes of each element.

    It is traced once if it can be, and each element is then fed to it. Otherwise, as when it opens
    a file or draws random numbers of its own, it is given arrays.
    """

    def __init__(self, build: Callable[[Any], Pipe], outer: Pipe) -> None:
        self._build, self._outer = build, outer
        self._traced: Pipe | None = None
        try:
            trace = tracing.traced(build, outer.static_types, "flat_map")
        except Exception as untraceable:
            try:
                self.sample = self._sampled()
            except Exception as error:
                raise error from untraceable
            return
        if trace.is_repeatable:
            self._inputs, self._traced = trace.inputs, trace.result
        self.sample = self._traced or self._sampled()

    def elements(self, element: Element, current: Pass) -> Iterator[Element]:
        if self._traced is None:
            pipe = self._on_arrays(element)
            selection.require_alike(self.sample, pipe)
            return pipe.elements(current, 0)
        fed = {**current.fed, **dict(zip(self._inputs, element, strict=True))}
        return self._traced.elements(replace(current, fed=fed), 0)

    def _on_arrays(self, element: Element) -> Pipe:
        # Any ops that it builds must not pile up in the user's graph.
        with Graph().as_default():
            return self._build(self._outer.packed(element))

    def _sampled(self) -> Pipe:
        first = islice(self._outer.elements(SAMPLE, 0), values.SAMPLED)
        pipes = [self._on_arrays(element) for element in first]
        if not pipes:
            raise BadValueError("The dataset is empty, so the types of its parts are unknown.")
        for pipe in pipes[1:]:
            pipes[0] = selection.joined(pipes[0], pipe)
        return replace(pipes[0], guessed=True)


def interleaved(pipe: Pipe, inner: InnerPipe, cycle: int, block: int) -> Pipe:
    """Takes `block` elements at a time from each of `cycle` open pipes in turn."""

    sample = inner.sample
    # It stands for the shuffles within, which may be made anew for each element.
    order = splits.Order(is_repeated=sample.is_repeated)

    def elements(current: Pass) -> Iterator[Element]:
        pinned = order.pinned(current) or current.pinned

        def opened(number: int, element: Element) -> Iterator[Element]:
            within = replace(current.within(number), pinned=pinned and pinned.within(number))
            return inner.elements(element, within)

        unopened = starmap(opened, enumerate(pipe.elements(current, 0)))
        # A place that is None is filled when its turn comes.
        places: deque[Iterator[Element] | None] = deque([None] * cycle)
        while places:
            if (rest := places.popleft() or next(unopened, None)) is None:
                continue
            taken = 0
            for element in islice(rest, block):
                taken += 1
                yield element
            places.append(rest if taken == block else None)

    parts = splits.regrouped([*pipe.parts, *([splits.Part(order)] if sample.parts else [])])
    depth = max(pipe.depth, sample.depth) + 1
    return Pipe(
        sample.types,
        seekable(elements),
        guessed=sample.guessed,
        depth=depth,
        parts=parts,
        is_repeated=pipe.is_repeated or sample.is_repeated,
    )


def windows(pipe: Pipe, size: int, shift: int, stride: int, *, only_full: bool) -> Pipe:
    """Each window's elements, stacked."""
    join, span = Stacking(pipe), (size - 1) * stride + 1
    # Windows with gaps between them leave rows for another part.
    cut = tuple(x.cut("window", (size, shift, stride)) for x in pipe.parts if shift > size)

    def elements(current: Pass) -> Iterator[Element]:
        rest = pipe.elements(current.reading(cut), 0)
        held = list(islice(rest, span))
        while len(held) >= (span if only_full else 1):
            yield join(held[::stride])
            passed, held = max(shift - span, 0), held[shift:]
            held += islice(rest, passed, passed + span - len(held))

    types = batch_types(pipe, join, size if only_full else None)
    parts = splits.regrouped(cut or pipe.parts)
    return pipe.then(seekable(elements), types=types, count=None, guessed=False, parts=parts)
