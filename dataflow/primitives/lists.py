"""Lists of tensors, for TensorArray and for what a loop keeps for its gradient.

A list has no length: it maps positions to elements. Its gradient is a list too, in which a missing
element counts as zeros. Lowering resolves it, makes it a stack on the devices, or leaves it to the
driver.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from dataflow import dtypes
from dataflow.core import shapes
from dataflow.core.host_values import Items, batch_axis, with_batch
from dataflow.core.shapes import Shape, Size, TensorType, describe
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError, InvalidArgumentError
from dataflow.primitives.base import DeclaredType, Primitive, SameType, require_kinds
from dataflow.primitives.boundary import UnshardedCheck
from dataflow.primitives.movement import SizeOf, Transpose
from dataflow.primitives.shaping import BroadcastLike

if TYPE_CHECKING:
    from dataflow.core.graph import Graph
    from dataflow.primitives.batching import Batch, Operand


@dataclass(frozen=True, eq=False)
class ListType(TensorType):
    """`dtype` and `shape` describe the tensors inside, which lie `depth` lists deep."""

    depth: int = 1

    @property
    def is_fixed(self) -> bool:
        return False

    def with_shape(self, shape: Any) -> TensorType:
        return ListType(self.dtype, None if shape is None else tuple(shape), self.depth)

    def __str__(self) -> str:
        return f"{'list of ' * self.depth}{self.dtype}{describe(self.shape)}"


def list_of(element: TensorType) -> ListType:
    depth = element.depth if isinstance(element, ListType) else 0
    return ListType(element.dtype, element.shape, depth + 1)


def element_of(type: Any) -> TensorType:
    if type.depth > 1:
        return ListType(type.dtype, type.shape, type.depth - 1)
    return TensorType(type.dtype, type.shape)


def empty(graph: Graph, element: TensorType) -> Tensor:
    return graph._add(NewList(list_of(element)))


def zeros_like(x: Tensor) -> Tensor:
    if isinstance(x._type, ListType):
        return x.graph._add(NewList(x._type))
    return BroadcastLike()(x._like(0), x)


class OnLists(Primitive):
    in_driver = True


@dataclass(frozen=True)
class NewList(OnLists, DeclaredType):
    type: TensorType

    def evaluate(self, *operands: Any) -> Items:
        return Items()


@dataclass(frozen=True)
class Put(OnLists, SameType):
    """(list, position, element) -> the list with that element there; or, given none, without."""

    def evaluate(self, *operands: Any) -> Items:
        items, position, *element = operands
        return items.changed({int(position): element[0] if element else None})

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        if index == 0:
            return self(grad, operands[1])
        return take_or_zeros(grad, operands[1], operands[2])

    def vmap(self, batch: Batch, *operands: Any) -> Operand | None:
        items, position, *element = operands
        if isinstance(items, Tensor) or not isinstance(position, Tensor):
            return None
        return items.with_rows(self(items.rows, position, *map(batch.stack, element)))


@dataclass(frozen=True)
class Take(OnLists, DeclaredType):
    """(list, position[, like]) -> an element.

    A missing one is zeros, shaped as `like` is or as `type` says. If `optional`, it is absent.
    """

    type: TensorType
    optional: bool = False

    shape_operands = (2,)

    def evaluate(self, *operands: Any) -> Any:
        return operands[0].table().get(int(operands[1]))

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        return Put()(zeros_like(operands[0]), operands[1], grad) if index == 0 else None

    def vmap(self, batch: Batch, *operands: Any) -> Operand | None:
        items, position, *like = operands
        if like or not isinstance(position, Tensor) or isinstance(self.type, ListType):
            return None
        stacked = replace(self, type=element_of(items.rows._type))
        return batch.from_stacked(stacked(items.rows, position))


def take_or_zeros(items: Tensor, position: Tensor, like: Tensor) -> Tensor:
    if isinstance(like._type, ListType) or like._type.is_fixed:
        return Take(like._type)(items, position)
    return Take(like._type)(items, position, like)


@dataclass(frozen=True)
class AddLists(OnLists, SameType):
    def evaluate(self, *operands: Any) -> Items:
        return operands[0] + operands[1]

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        return grad


@dataclass(frozen=True)
class Unstack(OnLists):
    """The rows of a tensor."""

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        if x.shape == ():
            raise BadValueError("A scalar has no rows.")
        return list_of(x.with_shape(x.shape and x.shape[1:]))

    def evaluate(self, *operands: Any) -> Items:
        (x,) = operands
        axis = batch_axis(x)
        inner = axis - 1 if axis else None
        return Items({row: with_batch(x[row, ...], inner) for row in range(len(x))})

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        (x,) = operands
        return Stack(SizeOf((0,))(x), element_of(result._type))(grad, x)

    def vmap(self, batch: Batch, *operands: Any) -> Operand | None:
        (x,) = operands
        return replace(x, rows=self(_first_two_swapped(x.stacked())), first=None)


@dataclass(frozen=True)
class Stack(OnLists):
    """(list[, like]) -> its first `count` elements as rows.

    Missing ones are zeros. Where all are missing, they have the shape of the rows of `like`.
    """

    count: Size
    element: TensorType

    has_sizes = True
    shape_operands = (1,)

    def infer(self, *operands: TensorType) -> TensorType:
        shape = self.element.shape
        rows = shapes.known([self.count])
        return self.element.with_shape(None if shape is None else rows + shape)

    def row_shape(self, found: list[Shape]) -> Shape:
        """The shape of every row, given those of the elements that are there."""
        if len(distinct := list(dict.fromkeys(found))) > 1:
            raise BadValueError(
                f"Elements of the shapes {describe(distinct[0])} and {describe(distinct[1])} "
                "cannot be stacked."
            )
        if not found and self.count and not self.element.is_fixed:
            raise BadValueError("Nothing was written, so the elements' shape is unknown.")
        return found[0] if found else tuple(size or 0 for size in self.element.shape or ())

    def evaluate(self, *operands: Any) -> np.ndarray:
        rows = _present(operands[0], self.count)
        shape = self.row_shape([row.shape for row in rows.values()])
        result = np.zeros((self.count, *shape), self.element.dtype.dtype)
        if self.element.dtype is dtypes.string:
            result[...] = b""
        axis = None
        for position, row in rows.items():
            result[position, ...], axis = row, batch_axis(row) if axis is None else axis
        return with_batch(result, None if axis is None else axis + 1)

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        return Unstack()(grad) if index == 0 else None

    def vmap(self, batch: Batch, *operands: Any) -> Operand | None:
        items, *like = operands
        element = element_of(items.rows._type)
        likes = (_first_two_swapped(batch.stack(x)) for x in like)
        stacked = Stack(self.count, element)(items.rows, *likes)
        return batch.from_stacked(_first_two_swapped(stacked))


@dataclass(frozen=True)
class Join(OnLists):
    """Its first `count` elements, end to end."""

    count: Size
    element: TensorType

    has_sizes = True

    def infer(self, *operands: TensorType) -> TensorType:
        shape = self.element.shape
        return self.element.with_shape(shape and (None, *shape[1:]))

    def evaluate(self, *operands: Any) -> np.ndarray:
        parts = list(_present(operands[0], self.count).values())
        if not parts:
            rest = (size or 0 for size in (self.element.shape or ())[1:])
            return np.empty((0, *rest), self.element.dtype.dtype)
        if len({part.shape[1:] for part in parts}) > 1 or not all(part.ndim for part in parts):
            found = " and ".join(list(dict.fromkeys(describe(part.shape) for part in parts))[:3])
            raise BadValueError(f"Elements of the shapes {found} cannot be joined.")
        return np.asarray(np.concatenate(parts))

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        return Divide()(grad, Lengths(self.count)(*operands))


@dataclass(frozen=True)
class Lengths(OnLists):
    """The first size of each of its first `count` elements."""

    count: Size

    has_sizes = True

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(dtypes.int64, shapes.known([self.count]))

    def evaluate(self, *operands: Any) -> np.ndarray:
        parts = _present(operands[0], self.count)
        return np.array([len(parts.get(at, ())) for at in range(self.count)], np.int64)


@dataclass(frozen=True)
class Divide(OnLists):
    """(x, lengths) -> runs of that many rows: the reverse of `Join`."""

    def infer(self, *operands: TensorType) -> TensorType:
        x, lengths = operands
        require_kinds("iu", lengths)
        return list_of(x.with_shape(x.shape and (None, *x.shape[1:])))

    def evaluate(self, *operands: Any) -> Items:
        x, lengths = operands
        if lengths.ndim != 1 or (lengths < 0).any() or (lengths.sum(),) != x.shape[:1]:
            raise BadValueError(f"{describe(x.shape)} does not split into lengths {lengths}.")
        return Items(dict(enumerate(np.split(np.asarray(x), np.cumsum(lengths)[:-1]))))

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        x, lengths = operands
        filled = AddLists()(grad, self(zeros_like(x), lengths))
        return Join(SizeOf()(lengths), element_of(result._type))(filled)


@dataclass(frozen=True)
class Bounded(OnLists):
    """(position[, size]) -> the position, which must not be negative, nor reach the size."""

    def infer(self, *operands: TensorType) -> TensorType:
        require_kinds("iu", operands[0])
        return operands[0].with_shape(shapes.merge(operands[0].shape, ()))

    def evaluate(self, *operands: Any) -> Any:
        position, *size = map(int, operands)
        if position < 0 or (size and position >= size[0]):
            bound = size[0] if size else "size"
            raise InvalidArgumentError(f"Index {position} is outside the range [0, {bound}).")
        return operands[0]


@dataclass(frozen=True)
class CheckBounded(UnshardedCheck):
    """`Bounded`, for a position that only the devices have."""

    def infer(self, *operands: TensorType) -> TensorType:
        return super().infer(operands[0])

    def evaluate(self, *operands: Any) -> bool:
        Bounded().evaluate(*operands)
        return True


@dataclass(frozen=True)
class FromRows(OnLists):
    """(values, present) -> the list of the rows that are present. Each further axis nests it."""

    def evaluate(self, *operands: Any) -> Items:
        values, present = operands
        inner = axis - 1 if (axis := batch_axis(values)) else None
        filled = np.flatnonzero(present.any(tuple(range(1, present.ndim)))).tolist()
        rows = {at: with_batch(values[at, ...], inner) for at in filled}
        if present.ndim > 1:
            return Items({at: self.evaluate(row, present[at]) for at, row in rows.items()})
        return Items(rows)


def as_rows(items: Items) -> tuple[np.ndarray, ...] | None:
    """The reverse of `FromRows`: nothing for an empty list, and None for unlike elements."""
    given = {at: x for at, x in items.table().items() if x is not None}
    if not given:
        return ()
    if not all(isinstance(x, np.ndarray) for x in given.values()):
        return None
    if len({x.shape for x in given.values()}) > 1:
        return None
    first, count = next(iter(given.values())), max(given) + 1
    element = TensorType(dtypes.as_dtype(first.dtype), first.shape)
    return Stack(count, element).evaluate(items), np.isin(np.arange(count), list(given))


def _first_two_swapped(x: Tensor) -> Tensor:
    return Transpose((1, 0, *range(2, x._type.rank)))(x)


def _present(items: Items, count: int) -> dict[int, Any]:
    table = items.table()
    return {at: table[at] for at in range(count) if table.get(at) is not None}
