"""The values that batching rules work on. `flow/vmap.py` applies the rules.

A computation that was built for `size` examples is mapped over groups of that many. A batched value
holds the groups' values concatenated along their first axis, which for most values is the batch:

    one group    [first, ...]
    rows         [groups * first, ...]
    stacked      [groups, first, ...]

A primitive that treats all rows alike works on the rows, and so takes a last group that is short.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dataflow.core import shapes
from dataflow.core.shapes import Size, TensorType
from dataflow.core.tensor import Tensor
from dataflow.primitives.base import Primitive
from dataflow.primitives.movement import Broadcast, Reshape, sizes_of
from dataflow.primitives.shaping import Identity, provided_equal


@dataclass(frozen=True)
class Batch:
    size: int  # of a group
    count: Size  # of the examples in a run

    @property
    def groups(self) -> Size:
        return self.count if self.size == 1 else self.count // self.size

    def stack(self, x: Operand) -> Tensor:
        """The stacked form, of a value that the groups share too."""
        if isinstance(x, Batched):
            return x.stacked()
        return Broadcast((self.groups, *sizes_of(x)))(x)

    def from_stacked(self, x: Tensor) -> Batched:
        groups, *sizes = sizes_of(x)
        if not sizes:
            return Batched(self, Identity()(x), None)
        return Batched(self, Reshape((groups * sizes[0], *sizes[1:]))(x), sizes[0])

    def on_stacked(self, primitive: Primitive, operands: Sequence[Operand]) -> Batched:
        """Apply a primitive that takes a first axis for the groups, on every operand."""
        return self.from_stacked(primitive(*map(self.stack, operands)))

    def on_rows(
        self, primitive: Primitive, operands: Sequence[Operand], which: Collection[int] = ()
    ) -> Batched | None:
        """Apply one that works by rows on these operands, or on all, if just they are batched."""
        batched = {at: x for at, x in enumerate(operands) if isinstance(x, Batched)}
        x = next(iter(batched.values()))
        is_aligned = all(y.has_first(x.first) for y in batched.values())
        if not is_aligned or batched.keys() != set(which or range(len(operands))):
            return None
        return x.with_rows(primitive(*(y.rows if isinstance(y, Batched) else y for y in operands)))

    def along_axis(self, primitive: Any, operands: Sequence[Operand]) -> Batched:
        """Apply one that works along its `axis`, which all the operands have."""
        axis = shapes.normal_axis(primitive.axis, operands[0]._type.rank)
        by_rows = self.on_rows(primitive, operands) if axis else None
        return by_rows or self.on_stacked(replace(primitive, axis=axis + 1), operands)

    def along_last(
        self, primitive: Primitive, operands: Sequence[Operand], core: int = 1
    ) -> Batched:
        """Apply one that works on the last `core` axes, whatever comes before them."""
        by_rows = self.on_rows(primitive, operands) if operands[0]._type.rank > core else None
        return by_rows or self.on_stacked(primitive, operands)

    def broadcasting(
        self, primitive: Primitive, operands: Sequence[Operand], core: int = 0
    ) -> Batched:
        """Apply one whose operands broadcast, but for their last `core` axes."""
        rank = max(x._type.rank for x in operands)
        spanning = [
            at
            for at, x in enumerate(operands)
            if x._type.rank == rank > core and (isinstance(x, Batched) or x._type.shape[0] != 1)
        ]
        if spanning and (by_rows := self.on_rows(primitive, operands, spanning)):
            return by_rows
        aligned = (x.stacked(rank) if isinstance(x, Batched) else x for x in operands)
        return self.from_stacked(primitive(*aligned))

    def divisible(self, x: Tensor, *firsts: Size) -> Tensor:
        """`x`, provided that no group is short, or that each example has whole rows of `firsts`."""
        if self.size == 1 or all(isinstance(n, int) and not n % self.size for n in firsts):
            return x
        complaint = (
            f"Here the model needs its {self.size} examples together, so a batch must be a "
            f"multiple of {self.size}. Export the model with a batch of 1, or with a dynamic one."
        )
        left_over = sum(n % self.size for n in firsts)
        return provided_equal(x, self.count % self.size * left_over, 0, complaint)


@dataclass(frozen=True, eq=False)
class Batched:
    batch: Batch
    rows: Tensor
    # None for scalars, which take a row each, and for a list, whose elements are stacked.
    first: Size | None

    @property
    def _type(self) -> TensorType:
        """Of one group's value."""
        type = self.rows._type
        return type.with_shape(
            () if self.first is None else (*shapes.known([self.first]), *type.shape[1:])
        )

    @property
    def sizes(self) -> tuple[Size, ...]:
        """Of one group's value."""
        return () if self.first is None else (self.first, *sizes_of(self.rows)[1:])

    def has_first(self, size: Size | None) -> bool:
        is_known = isinstance(size, int) and isinstance(self.first, int)
        return size == self.first if is_known else size is not None and size is self.first

    def with_rows(self, rows: Tensor) -> Batched:
        return replace(self, rows=rows)

    def zeros(self) -> Tensor:
        """Of one group's type and shape."""
        return Broadcast(self.sizes)(self.rows._like(0))

    def stacked(self, rank: int = 0) -> Tensor:
        """With ones before a group's sizes, if it has fewer than `rank`."""
        sizes = (self._counted().groups, *[1] * (rank - self._type.rank), *self.sizes)
        return Reshape(sizes)(self.batch.divisible(self.rows, 1))

    def reshaped(self, sizes: Sequence[Size]) -> Batched:
        """With those sizes for each group."""
        if not sizes or self.first is None:
            stacked = Reshape((self._counted().groups, *sizes))(self.stacked())
            return self.batch.from_stacked(stacked)
        if self.has_first(sizes[0]):
            return self.with_rows(Reshape((sizes_of(self.rows)[0], *sizes[1:]))(self.rows))
        batch = self._counted()
        rows = batch.divisible(self.rows, self.first, sizes[0])
        count = batch.count * sizes[0] // batch.size
        return Batched(batch, Reshape((count, *sizes[1:]))(rows), sizes[0])

    def _counted(self) -> Batch:
        """From the rows where they tell, so that a run may feed them and leave out the inputs."""
        size, first = self.batch.size, 1 if self.first is None else self.first
        if not isinstance(first, int) or not first:
            return self.batch
        rows = sizes_of(self.rows)[0]
        return Batch(size, rows if first == size else rows * size // first)


Operand = Batched | Tensor
