"""The gradient of a lookup, kept as the rows that it touches."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from dataflow.core.tensor import Tensor, _op
from dataflow.dtypes import DType, int64
from dataflow.errors import BadValueError
from dataflow.ops.sizes import as_size
from dataflow.primitives.boundary import CheckRange
from dataflow.primitives.elementwise import Cast
from dataflow.primitives.indexing import Gather, Scatter, ScatterAdd
from dataflow.primitives.movement import sizes_of
from dataflow.primitives.shaping import BroadcastLike
from dataflow.primitives.sorting import ArgSort, Search

if TYPE_CHECKING:
    from dataflow.core.graph import Graph


class IndexedSlicesValue(NamedTuple):
    """What fetching an IndexedSlices gives."""

    values: Any
    indices: Any
    dense_shape: Any


class IndexedSlices:
    """A tensor of `dense_shape` that is zero but for `values[i]`, added at row `indices[i]`.

    Ops accept it in place of a tensor, and make it dense.
    """

    def __init__(self, values: Tensor, indices: Tensor, dense_shape: Tensor | None = None) -> None:
        self.values = values
        self.indices = indices
        self.dense_shape = dense_shape

    @property
    def dtype(self) -> DType:
        """The type of its values."""
        return self.values.dtype

    @property
    def graph(self) -> Graph:
        """The graph that holds it."""
        return self.values.graph

    def _dense(self) -> Tensor:
        if self.dense_shape is None:
            raise BadValueError("An IndexedSlices with no dense_shape cannot be made dense.")
        rows = as_size(self.dense_shape[0])
        with self.graph.control_dependencies([CheckRange("Index", rows)(self.indices)]):
            return ScatterAdd(0, rows)(self.values, self.indices)

    def _firsts(self) -> Tensor:
        """For each value, the position of the first that has its row."""
        rows = _op("creation", "convert_to_tensor")(self.indices)
        order = ArgSort()(rows)
        return Gather(0)(order, Search()(Gather(0)(rows, order), rows))

    def _totals(self, values: Tensor) -> Tensor:
        """Each row's sum of `values` at its first position, and zeros at its others."""
        firsts = self._firsts()
        return ScatterAdd(0, sizes_of(firsts)[0])(values, firsts)

    def _mapped(self, function: Callable[[Tensor], Tensor]) -> IndexedSlices:
        """With a function of each row's sum in that sum's place."""
        changed, firsts = function(self._totals(self.values)), self._firsts()
        zeros = BroadcastLike()(changed._like(0), changed)
        values = Scatter()(zeros, Gather(0)(changed, firsts), firsts)
        return IndexedSlices(values, self.indices, self.dense_shape)

    def _summed(self) -> tuple[Tensor, Tensor]:
        """Values and int64 rows, of the same shapes, in which no row appears twice.

        The positions left over have zeros and row -1, which a `Scatter` drops.
        """
        checks = []
        if self.dense_shape is not None:
            checks.append(CheckRange("Index", as_size(self.dense_shape[0]))(self.indices))
        with self.graph.control_dependencies(checks):
            slots = Search()(Gather(0)(self.indices, ArgSort()(self.indices)), self.indices)
        rows = Cast(int64)(self.indices)
        values = ScatterAdd(0, sizes_of(rows)[0])(self.values, slots)
        return values, Scatter()(BroadcastLike()(rows._like(-1), rows), rows, slots)

    def __repr__(self) -> str:
        return f"<df.IndexedSlices values={self.values!r} indices={self.indices!r}>"
