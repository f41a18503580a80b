"""TensorArray: tensors by position, for loops to fill and to read."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

from dataflow import dtypes
from dataflow.core import shapes
from dataflow.core.graph import Graph
from dataflow.core.shapes import Size, TensorShape, TensorType
from dataflow.core.tensor import Tensor
from dataflow.dtypes import DType
from dataflow.errors import BadValueError
from dataflow.flow.bodies import LoopBuilder, inside
from dataflow.ops.composite import graph_of
from dataflow.ops.creation import constant, convert_to_tensor
from dataflow.ops.indexing.gathers import gather
from dataflow.ops.sizes import as_size
from dataflow.primitives import lists
from dataflow.primitives.elementwise import Cast, maximum
from dataflow.primitives.movement import SizeOf
from dataflow.primitives.shaping import Identity


class TensorArray:
    """A sequence of tensors of one type. Each change gives a new TensorArray: use that one.

    An element may be read any number of times, and written again. One that was never written reads
    as zeros. With `infer_shape=False` the elements' shapes may differ.
    """

    def __init__(
        self,
        dtype: Any,
        size: Any = None,
        dynamic_size: bool | None = None,
        clear_after_read: bool | None = None,
        tensor_array_name: str | None = None,
        *,
        infer_shape: bool = True,
        element_shape: Any = None,
        colocate_with_first_write_call: bool = True,
        name: str | None = None,
    ) -> None:
        if size is None:
            raise BadValueError("A TensorArray needs a `size`. With `dynamic_size`, it may be 0.")
        self._graph: Graph = graph_of([size])
        self._element = TensorType(dtypes.as_dtype(dtype), shapes.as_shape(element_shape))
        self._grows, self._infers_shape = bool(dynamic_size), infer_shape
        self._is_new = True
        with self._graph.as_default(), self._graph.name_scope(name or "TensorArray"):
            count = as_size(size)
            if isinstance(count, int) and count < 0:
                raise BadValueError(f"A TensorArray cannot have {count} elements.")
            self._fixed_size = count if isinstance(count, int) and not dynamic_size else None
            self._size = constant(count, dtypes.int64) if isinstance(count, int) else count
            self._items = lists.empty(self._graph, self._element.with_shape(None))

    @property
    def dtype(self) -> DType:
        """The type of its elements."""
        return self._element.dtype

    @property
    def element_shape(self) -> TensorShape:
        """What is known of the shape of each element."""
        return TensorShape(self._element.shape)

    @property
    def dynamic_size(self) -> bool:
        """Whether a write past its end makes it longer."""
        return self._grows

    def size(self, name: str | None = None) -> Tensor:
        """How many elements it has, as an int32."""
        with self._scope(name, "TensorArraySize"):
            return Cast(dtypes.int32)(self._size)

    def read(self, index: Any, name: str | None = None) -> Tensor:
        """The element at `index`."""
        with self._scope(name, "TensorArrayRead"):
            return lists.Take(self._element)(self._items, self._position(index, self._size))

    def write(self, index: Any, value: Any, name: str | None = None) -> TensorArray:
        """The array with `value` at `index`."""
        with self._scope(name, "TensorArrayWrite"):
            position = self._position(index, None if self._grows else self._size)
            element = self._converted(value)
            items = lists.Put()(self._items, position, element)
            size = maximum(self._size, position + 1) if self._grows else self._size
            return self._with([items, size], element._type.shape)

    def stack(self, name: str | None = None) -> Tensor:
        """All the elements, as the rows of one tensor."""
        with self._scope(name, "TensorArrayStack"):
            return lists.Stack(self._count, self._element)(self._items)

    def unstack(self, value: Any, name: str | None = None) -> TensorArray:
        """The array with the rows of `value` as its first elements."""
        with self._scope(name, "TensorArrayUnstack"):
            rows = self._converted(value)
            return self._filled(lists.Unstack()(rows), SizeOf((0,))(rows))

    def concat(self, name: str | None = None) -> Tensor:
        """All the elements, joined along their first axis."""
        with self._scope(name, "TensorArrayConcat"):
            return lists.Join(self._count, self._element)(self._items)

    def split(self, value: Any, lengths: Any, name: str | None = None) -> TensorArray:
        """The array with runs of `lengths` rows of `value` as its first elements."""
        with self._scope(name, "TensorArraySplit"), self._graph.as_default():
            counts = convert_to_tensor(lengths)
            return self._filled(lists.Divide()(self._converted(value), counts), SizeOf()(counts))

    def gather(self, indices: Any, name: str | None = None) -> Tensor:
        """The elements at `indices`, as rows."""
        return gather(self.stack(), indices, name=name)

    def scatter(self, indices: Any, value: Any, name: str | None = None) -> TensorArray:
        """The array with each row of `value` at its index."""
        with self._scope(name, "TensorArrayScatter"), self._graph.as_default():
            rows, positions = self._converted(value), convert_to_tensor(indices)
            return self._copied(lists.Unstack()(rows), SizeOf((0,))(rows), positions)

    def identity(self) -> TensorArray:
        """The same array, after the enclosing control dependencies."""
        return self._with([Identity()(part) for part in self._parts])

    def __repr__(self) -> str:
        return f"<df.TensorArray of {self._element}>"

    @property
    def _parts(self) -> list[Tensor]:
        """What a branch or a loop passes on for it."""
        return [self._items, self._size]

    @property
    def _count(self) -> Size:
        return self._size if self._fixed_size is None else self._fixed_size

    def _with(self, parts: Sequence[Tensor], written: Any = None) -> TensorArray:
        """Another version, to which an element of the shape `written` may have been written."""
        other = copy.copy(self)
        other._items, other._size = parts
        other._is_new = False
        try:
            shape = shapes.merge(self._element.shape, written)
        except BadValueError as error:
            raise BadValueError(
                f"The elements of a TensorArray share one shape, unless infer_shape=False. {error}"
            ) from None
        if self._infers_shape:
            other._element = self._element.with_shape(shape)
        return other

    def _scope(self, name: str | None, default: str) -> Any:
        return self._graph.name_scope(name or default)

    def _converted(self, value: Any) -> Tensor:
        with self._graph.as_default():
            return convert_to_tensor(value, self.dtype)

    def _position(self, index: Any, size: Tensor | None) -> Tensor:
        with self._graph.as_default():
            position = convert_to_tensor(index)
        checked = lists.Bounded()(position, *([] if size is None else [size]))
        return Cast(dtypes.int64)(checked)

    def _filled(self, items: Tensor, count: Tensor) -> TensorArray:
        if not self._is_new:
            return self._copied(items, count, None)
        if self._grows:
            return self._with([items, maximum(self._size, count)], items._type.shape)
        one = count._like(1)
        fits = self._position(maximum(count, one) - 1, maximum(self._size, one))
        with self._graph.control_dependencies([fits]):
            return self._with([Identity()(items), self._size], items._type.shape)

    def _copied(self, items: Tensor, count: Tensor, positions: Tensor | None) -> TensorArray:
        loop = LoopBuilder(self._graph)
        places = None if positions is None else lists.Unstack()(positions)
        array = self._with([loop.carry(part) for part in self._parts])
        with inside(self._graph, loop.body):
            element = lists.Take(lists.element_of(items._type))(items, loop.counter)
            place = loop.counter
            if places is not None:
                place = lists.Take(lists.element_of(places._type), True)(places, loop.counter)
            array = array.write(place, element)
            loop.body.results += map(Identity(), array._parts)
        return array._with(loop.close(as_size(count)))
