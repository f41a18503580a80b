"""How one tensor is spread over the devices."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from dataflow.ir.nodes import Node
from dataflow.primitives.base import Primitive
from dataflow.primitives.boundary import Feed, Fetch, Piece, Read, Slab, Write
from dataflow.primitives.movement import Slice, spans_along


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
        total = sum(map(Fraction, weights))
        exact = [length * Fraction(weight) / total for weight in weights]
        sizes = [int(share) for share in exact]
        shortest = sorted(range(len(sizes)), key=lambda piece: sizes[piece] - exact[piece])
        for piece in shortest[: length - sum(sizes)]:
            sizes[piece] += 1
        holders = range(len(sizes)) if devices is None else devices
        return cls(axis, (0, *accumulate(sizes)), tuple(holders))

    def in_microbatches(self, count: int) -> Split:
        """The same rows on each device, in `count` even pieces."""
        # Pieces beyond a device's rows would be empty.
        count = max(min(count, max(map(self.length, range(len(self.devices))))), 1)
        bounds = [0]
        for piece, start in enumerate(self.bounds[:-1]):
            inner = Split.by_weights(0, self.length(piece), [1] * count).bounds
            bounds += [start + bound for bound in inner[1:]]
        devices = tuple(device for device in self.devices for _ in range(count))
        return Split(self.axis, tuple(bounds), devices, microbatched=True)

    def length(self, piece: int) -> int:
        return self.bounds[piece + 1] - self.bounds[piece]

    def slicing(self, whole: Node, piece: int) -> Slice:
        return Slice(spans_along(whole.type.rank, self.axis, *self.bounds[piece : piece + 2]))

    def primitive(self, node: Node, piece: int) -> Primitive:
        """What makes just that piece of the node, from its operands' pieces."""
        start, stop = self.bounds[piece : piece + 2]
        stored = Piece(self.axis, start, stop, self.bounds[-1])
        match primitive := node.primitive:
            case Fetch():
                return replace(primitive, region=Slab(self.axis, start, stop))
            case Write():
                return replace(primitive, region=stored)
            case Feed():
                region = Slab(self.axis, start, stop)
                return replace(primitive, type=stored.of(node.type), region=region)
            case Read():
                return replace(primitive, type=stored.of(node.type), region=stored)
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
        if any(bound * length % total for bound in self.bounds):
            return None
        return replace(self, axis=axis, bounds=tuple(x * length // total for x in self.bounds))


@dataclass(frozen=True)
class Partial:
    """Each of `places` has a tensor of its shape, and `combine` makes it from those."""

    combine: Primitive
    places: tuple[Place, ...]


Layout = Whole | Single | Split | Partial
WHOLE = Whole()
