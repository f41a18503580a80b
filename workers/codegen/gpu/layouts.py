"""Where the elements of a tile lie: in a work-group's registers, or in its local memory.

Every size is a power of two, so a layout only says which bit of a coordinate each bit of a
work-item's number, and of an element's place among that item's registers, stands for.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from dataflow.dtypes import DType
from workers.codegen.gpu.scalars import Value

# The axes of a result, and of either operand: a line is a row of `a` or a column of `b`.
ROW, COLUMN = 0, 1
LINE, INNER = 0, 1
# Work-items that differ only along this axis hold the same elements.
COPY = 2

Point: TypeAlias = tuple[Value, Value]


class Bit(NamedTuple):
    axis: int
    step: int


Bits: TypeAlias = tuple[Bit, ...]


def along(axis: int, start: int, stop: int) -> Bits:
    """The bits that count along an axis in steps of `start`, up to `stop`."""
    powers = range(start.bit_length() - 1, stop.bit_length() - 1)
    return tuple(Bit(axis, 1 << power) for power in powers)


def coordinate(bits: Sequence[Bit], number: Value, axis: int) -> Value:
    """Where a number with these bits, the lowest first, lies along an axis."""
    total: Value = 0
    first = 0
    for end, bit in enumerate(bits, 1):
        if end < len(bits) and bits[end] == (bit.axis, 2 * bit.step):
            continue
        if bit.axis == axis:
            field = number // (1 << first)
            total += (field % (1 << end - first) if end < len(bits) else field) * bits[first].step
        first = end
    return total


def point(bits: Sequence[Bit], number: Value) -> Point:
    return coordinate(bits, number, 0), coordinate(bits, number, 1)


def swapped(bits: Bits) -> Bits:
    return tuple(bit if bit.axis == COPY else Bit(1 - bit.axis, bit.step) for bit in bits)


@dataclass(frozen=True)
class Layout:
    """Each work-item holds an array of fragments, and a fragment is one C vector."""

    items: Bits
    fragment: Bits
    array: Bits = ()

    @property
    def width(self) -> int:
        return 1 << len(self.fragment)

    @property
    def length(self) -> int:
        return 1 << len(self.array)

    def extent(self, axis: int) -> int:
        return 1 << sum(bit.axis == axis for bit in (*self.items, *self.fragment, *self.array))

    def transposed(self) -> Layout:
        return Layout(*map(swapped, (self.items, self.fragment, self.array)))


def copying(shape: tuple[int, int], items: int, axis: int, run: int, sector: int) -> Layout:
    """For loading an operand that is contiguous along `axis`, `run` elements at a time.

    The first `sector` elements along that axis go to neighbouring items. If that is less than all,
    the rest of a warp goes across, so that it meets in no bank when it stores the tile transposed.
    An item's loads then share their place in the sum, which a convolution works hard to find.
    """
    lanes = along(axis, run, min(sector, shape[axis]))
    lanes += along(1 - axis, 1, shape[1 - axis])[: max(5 - len(lanes), 0)]
    every = (along(x, run if x == axis else 1, shape[x]) for x in (INNER, LINE))
    order = tuple(dict.fromkeys(sum(every, lanes)))
    count = items.bit_length() - 1
    assert count <= len(order)
    return Layout(order[:count], along(axis, 1, run), order[count:])


@dataclass(frozen=True)
class LocalTile:
    """A matrix in local memory, whose elements are adjacent along the `minor` axis.

    Reading down it must not meet in a bank. So lines of half floats are swizzled, 16 bytes at a
    time, and other lines are padded.
    """

    name: str
    dtype: DType
    shape: tuple[int, int]
    minor: int
    start: Value = 0  # in elements

    @property
    def pitch(self) -> int:
        return self.shape[self.minor] + (0 if self.dtype.is_half else 4)

    @property
    def size(self) -> int:
        return self.shape[1 - self.minor] * self.pitch

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.size

    @property
    def run(self) -> int:
        """How many elements are adjacent and aligned."""
        return 8 if self.dtype.is_half else 4

    def transposed(self) -> LocalTile:
        return replace(self, shape=(self.shape[1], self.shape[0]), minor=1 - self.minor)

    def slot(self, number: Value) -> LocalTile:
        """One of several that follow each other."""
        return replace(self, start=self.start + number * self.size)

    def terms(self, at: Point) -> tuple[Value, Value]:
        """For points that share no bit, the offset of their sum is the XOR of the first terms plus
        the sum of the second. Most of an address is thus a constant."""
        major, minor = at[1 - self.minor], at[self.minor]
        if not self.dtype.is_half:
            return 0, major * self.pitch + minor
        # The 32 banks hold 64 elements.
        swizzled = min(self.pitch, 64)
        turn = major // (64 // swizzled) % (swizzled // 8)
        chunk = (minor // 8 % (swizzled // 8)) ^ turn
        rest = minor // swizzled * swizzled if swizzled < self.pitch else 0
        return chunk * 8, major * self.pitch + rest + minor % 8
