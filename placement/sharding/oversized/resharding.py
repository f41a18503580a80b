"""An all-to-all between two splits of one value. A halo exchange is the case of one axis."""

from __future__ import annotations

from collections.abc import Mapping

from dataflow.ir.builder import Builder
from dataflow.ir.nodes import Node
from dataflow.primitives.movement import Concat, Slice, spans_along
from placement.sharding.layouts import Split


def resharded(
    emit: Builder, pieces: Mapping[int, Node], held: Split, wanted: Split
) -> dict[int, Node]:
    made = {}
    for number, place in wanted.places.items():
        parts = []
        for source, piece in pieces.items():
            start, stop = wanted.span(number)
            if held.axis == wanted.axis:
                first, last = held.span(source)
                start, stop = max(start, first) - first, min(stop, last) - first
            if start < stop:
                spans = spans_along(piece.type.rank, wanted.axis, start, stop)
                parts.append(Slice(spans).lower(emit.on(*held.places[source]), piece))
        made[number] = Concat(held.axis).lower(emit.on(*place), *parts)
    return made
