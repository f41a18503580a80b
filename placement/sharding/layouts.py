"""How one tensor is spread over the devices."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import NamedTuple

from dataflow.ir.nodes import Node
from dataflow.primitives.base import Primitive
from dataflow.primitives.boundary import Feed, Fetch, Piece, Read, Slab, Write
from dataflow.primitives.movement import Slice, spans_along
from dataflow.support.symbolic.arithmetic import deferred_tuple, divides, larger


class Place(NamedTuple):
    device: int
    microbatch: int | None = None


@dataclass(frozen=True)
class Whole:
    """Every device that needs it has all of it."""


@dataclass(frozen=True)
class Single:
    """One device has all of it."""

    device: int


@dataclass(frozen=True)
class Split:
    """Piece `i` is positions `bounds[i]` up to `bounds[i + 1]` along `axis`: perhaps none.

    It lies on `devices[i]`. Only micro-batches may be several to a device.
    """

    axis: int
    bounds: tuple[int, ...]
    devices: tuple[int, ...]
    microbatched: bool = False

    @classmethod
    def by_weights(
        cls, axis: int, length: int, weights: Sequence[float], devices: Iterable[int] | None = None
    ) -> Split:
        """The nearest split to these proportions. A tie goes to the earlier piece."""
        # A piece with no weight is empty at any length, which its bounds should show.
        used = tuple(filter(None, weights))
        inner = deferred_tuple(_inner_bounds, len(used) - 1, length, used) if used[1:] else ()
        bounds = [(0, *inner, length)[count] for count in accumulate(map(bool, weights), initial=0)]
        return cls(axis, tuple(bounds), tuple(range(len(weights)) if devices is None else devices))

    def in_microbatches(self, count: int) -> Split:
        """The same rows on each device, in `count` even pieces."""
        # Pieces beyond a device's rows would be empty.
        count = max(min(count, larger(*map(self.length, range(len(self.devices))))), 1)
        bounds = [0]
        for piece, start in enumerate(self.bounds[:-1]):
            inner = Split.by_weights(0, self.length(piece), [1] * count).bounds
            bounds += [start + bound for bound in inner[1:]]
        devices = tuple(device for device in self.devices for _ in range(count))
        return Split(self.axis, tuple(bounds), devices, microbatched=True)

    def length(self, piece: int) -> int:
        return self.bounds[piece + 1] - self.bounds[piece]

    def span(self, piece: int) -> tuple[int, int]:
        return self.bounds[piece], self.bounds[piece + 1]

    def slab(self, piece: int) -> Slab:
        return Slab(self.axis, *self.span(piece))

    def slicing(self, whole: Node, piece: int) -> Slice:
        return Slice(spans_along(whole.type.rank, self.axis, *self.span(piece)))

    def primitive(self, node: Node, piece: int) -> Primitive:
        """What makes just that piece of the node, from its operands' pieces."""
        start, stop = self.span(piece)
        stored = Piece(self.axis, start, stop, self.bounds[-1])
        match primitive := node.primitive:
            case Fetch():
                offset = primitive.region.start if primitive.region else 0
                return replace(primitive, region=Slab(self.axis, offset + start, offset + stop))
            case Write():
                return replace(primitive, region=_within(primitive.region, stored))
            case Feed():
                return replace(primitive, type=stored.of(node.type), region=self.slab(piece))
            case Read():
                return replace(
                    primitive, type=stored.of(node.type), region=_within(primitive.region, stored)
                )
        return primitive.piece(stored.of(node.type).shape, self.axis, start)

    @cached_property
    def places(self) -> dict[int, Place]:
        """Where each piece that is not empty lies."""
        places, seen = {}, Counter[int]()
        for piece, device in enumerate(self.devices):
            if self.length(piece):
                places[piece] = Place(device, seen[device] if self.microbatched else None)
            seen[device] += 1
        return places

    @cached_property
    def holders(self) -> frozenset[int]:
        return frozenset(place.device for place in self.places.values())

    def carried_to(self, axis: int, length: int) -> Split | None:
        """The split of another axis at the same fractions, if they fall between elements."""
        total = self.bounds[-1]
        if (axis, length) == (self.axis, total):
            return self
        if not all(divides(total, bound * length) for bound in self.bounds):
            return None
        return replace(self, axis=axis, bounds=tuple(x * length // total for x in self.bounds))


@dataclass(frozen=True)
class Overlapping(Split):
    """Pieces with halos, as an operand is read. The bounds, the reader's, give the places."""

    spans: tuple[tuple[int, int], ...] = ()

    def span(self, piece: int) -> tuple[int, int]:
        return self.spans[piece]

    def carried_to(self, axis: int, length: int) -> None:
        return None


def _within(region: Piece | None, piece: Piece) -> Piece:
    """A piece of a region, as a piece of the whole. A mesh cuts a variable on one axis."""
    if region is None:
        return piece
    assert region.axis == piece.axis
    return replace(region, start=region.start + piece.start, stop=region.start + piece.stop)


def _inner_bounds(length: int, weights: tuple[float, ...]) -> list[int]:
    """By the method of largest remainders."""
    whole = _as_ints(weights)
    total = sum(whole)
    sizes, remainders = zip(*(divmod(length * x, total) for x in whole), strict=True)
    shortest = sorted(range(len(sizes)), key=lambda piece: -remainders[piece])
    longer = set(shortest[: length - sum(sizes)])
    return list(accumulate(size + (piece in longer) for piece, size in enumerate(sizes[:-1])))


@lru_cache(256)
def _as_ints(weights: tuple[float, ...]) -> list[int]:
    exact = list(map(Fraction, weights))
    scale = math.lcm(*(x.denominator for x in exact))
    return [int(x * scale) for x in exact]


@dataclass(frozen=True)
class Partial:
    """Each of `places` has a tensor of its shape, and `combine` makes it from those."""

    combine: Primitive
    places: tuple[Place, ...]


Layout = Whole | Single | Split | Partial
WHOLE = Whole()
