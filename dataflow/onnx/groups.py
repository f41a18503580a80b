"""The values of a model that has a fixed batch size, for any number of examples at once.

The examples come in groups of the model's own size, and the model gives each group what it would
give it alone. The groups' values are held joined along their first axis, which for most values is
simply the batch:

    one group    [first, ...]
    joined       [groups * first, ...]
    apart        [groups, first, ...]

Operators that treat all rows alike work on the joined form, and so take a last group that is short.
"""

from __future__ import annotations

from dataclasses import dataclass

import dataflow as df
from dataflow.core.shapes import Size
from dataflow.core.tensor import Tensor
from dataflow.ops.indexing.positions import merged
from dataflow.primitives.movement import Broadcast, Reshape, sizes_of
from dataflow.primitives.shaping import provided_equal


@dataclass(frozen=True)
class Batch:
    size: int  # the model's own
    count: Size  # of the examples in a run

    @property
    def groups(self) -> Size:
        return self.count if self.size == 1 else self.count // self.size

    def joined(self, apart: Tensor) -> Joined:
        if apart._type.rank == 1:
            return Joined(self, df.identity(apart), None)
        return Joined(self, merged(apart, 0, 2), sizes_of(apart)[1])

    def apart(self, x: Joined | Tensor) -> Tensor:
        """Of a value that the groups share, too."""
        if isinstance(x, Joined):
            return x.apart()
        return Broadcast((self.groups, *sizes_of(x)))(x)

    def whole(self, x: Tensor) -> Tensor:
        """`x`, provided that no group is short."""
        if self.size == 1:
            return x
        complaint = (
            f"Here the model needs its {self.size} examples together, so a batch must be a "
            f"multiple of {self.size}. Export the model with a batch of 1, or with a dynamic one."
        )
        return provided_equal(x, self.count % self.size, 0, complaint)


@dataclass(frozen=True, eq=False)
class Joined:
    batch: Batch
    rows: Tensor
    first: Size | None  # None for scalars, which take a row each

    @property
    def rank(self) -> int:
        """Of one group's value."""
        return 0 if self.first is None else self.rows._type.rank

    @property
    def sizes(self) -> tuple[Size, ...]:
        """Of one group's value."""
        return () if self.first is None else (self.first, *sizes_of(self.rows)[1:])

    def has_first(self, size: Size | None) -> bool:
        is_known = isinstance(size, int) and isinstance(self.first, int)
        return size == self.first if is_known else size is not None and size is self.first

    def stand_in(self) -> Tensor:
        """Something of one group's type and shape."""
        return Broadcast(self.sizes)(df.constant(0, self.rows.dtype))

    def apart(self, rank: int = 0) -> Tensor:
        """With ones before a group's sizes, if it has fewer than `rank`."""
        ones = (1,) * (rank - self.rank)
        return Reshape((self._groups(), *ones, *self.sizes))(self.batch.whole(self.rows))

    def reshaped(self, sizes: tuple[Size, ...]) -> Joined:
        """With those sizes for each group."""
        size, firsts = self.batch.size, (self.first, *sizes[:1])
        if sizes and self.has_first(sizes[0]):
            rows = Reshape((sizes_of(self.rows)[0], *sizes[1:]))(self.rows)
        elif sizes and all(isinstance(n, int) and n and not n % size for n in firsts):
            count = sizes_of(self.rows)[0] * sizes[0] // self.first
            rows = Reshape((count, *sizes[1:]))(self.rows)
        else:
            return self.batch.joined(Reshape((self._groups(), *sizes))(self.apart()))
        return Joined(self.batch, rows, sizes[0])

    def _groups(self) -> Size:
        """From the rows where they tell, so that a run may feed them and leave out the inputs."""
        if self.first is None or self.has_first(1):
            return sizes_of(self.rows)[0]
        if isinstance(self.first, int) and self.first:
            return sizes_of(self.rows)[0] // self.first
        return self.batch.groups
