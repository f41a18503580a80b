"""How like groups share an axis that their number need not divide, and still run one program.

    a batch      | 0 0 | 1 1 | 2 2 | 0 | 1 |      group 2 repeats group 1's extra row
    a variable   | 0 0 | 1 1 | 2 2 |  all  |      every group keeps the remainder

Each group has an equal part, and one piece of the remainder. Where a piece is repeated, only the
first group to have it counts in a sum. In a Split, holder 0 is the first group and 1 the others.
"""

from __future__ import annotations

from typing import NamedTuple

from dataflow.support.symbolic.size import estimate
from placement.sharding.layouts import Split


class Move(NamedTuple):
    """Where each group's piece lies, against the first group's."""

    stride: int
    last: int  # the groups after this one repeat its piece

    def of(self, group: int) -> int:
        return min(group, self.last) * self.stride


def of_batch(count: int, length: int, microbatches: int) -> Split:
    """An extra row is a further micro-batch, if there are any."""
    each, remainder = divmod(length, count)
    own = Split(0, (0, each), (0,)).in_microbatches(microbatches).bounds if each else (0,)
    bounds, devices = (*own, each * count), (*[0] * (len(own) - 1), 1)
    if remainder:
        bounds, devices = (*bounds, each * count + 1, length), (*devices, 0, 1)
    return Split(0, bounds, devices, microbatched=microbatches > 1)


def of_variable(count: int, axis: int, length: int) -> Split:
    each, remainder = divmod(length, count)
    if not remainder:
        return Split(axis, (0, each, length), (0, 1))
    return Split(axis, (0, each, each * count, length), (0, 1, 0))


def own_pieces(split: Split) -> list[int]:
    return [piece for piece, place in split.places.items() if not place.device]


def even_length(split: Split) -> int:
    """How much of the axis is in equal parts."""
    return split.bounds[split.devices.index(1) + 1]


def is_of_remainder(split: Split, piece: int) -> bool:
    return piece > split.devices.index(1)


def move_of(split: Split, piece: int, count: int) -> Move:
    if not is_of_remainder(split, piece):
        return Move(split.bounds[split.devices.index(1)], count - 1)
    length, remainder = split.length(piece), split.bounds[-1] - even_length(split)
    return Move(length, estimate(remainder) // estimate(length) - 1)
