"""Shapes and tensor types.

While a graph is built a size may be `None`, and so may a whole shape, when even the rank is
unknown. Lowering fixes them all: in a `Computation` every size is an int, or else a `Symbolic` that
each run gives a value.
"""

from __future__ import annotations

import math
import operator
import threading
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, zip_longest
from typing import Any, ClassVar, TypeAlias
from weakref import WeakValueDictionary

from dataflow.dtypes import DType
from dataflow.errors import BadValueError
from dataflow.support.symbolic.size import Symbolic, varies

# A tuple of known sizes once lowered. Before that it may hold None, or be None.
Shape: TypeAlias = Any
# An int or a Symbolic once lowered. Before that it may be a scalar Tensor.
Size: TypeAlias = Any


class _Interned(type):
    """Equal instances are one object, so comparing and hashing them take no time."""

    _instances: ClassVar[WeakValueDictionary[Hashable, Any]] = WeakValueDictionary()
    _lock = threading.RLock()

    def __call__(cls, *given: Any, **named: Any) -> Any:
        found = None if named else _Interned._instances.get((cls, given))
        if found is None:
            made = super().__call__(*given, **named)
            with _Interned._lock:
                found = _Interned._instances.setdefault(made.__reduce__(), made)
        return found


@dataclass(frozen=True, eq=False)
class TensorType(metaclass=_Interned):
    dtype: DType
    shape: Shape

    def __post_init__(self) -> None:
        # A NumPy integer equals an int, and would otherwise reach all who ask for this type.
        if self.shape is not None:
            sizes = tuple(
                size if size is None or varies(size) else int(size) for size in self.shape
            )
            object.__setattr__(self, "shape", sizes)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, name) for name in self.__match_args__)

    @cached_property
    def rank(self) -> int:
        if self.shape is None:
            raise BadValueError(
                "The rank of an operand is unknown. Give its placeholder a shape, with None for "
                "the sizes that vary, or call set_shape."
            )
        return len(self.shape)

    @property
    def is_fixed(self) -> bool:
        return self.shape is not None and None not in self.shape

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def nbytes(self) -> int:
        return self.size * self.dtype.size

    def with_shape(self, shape: Iterable[int | None] | None) -> TensorType:
        return TensorType(self.dtype, None if shape is None else tuple(shape))

    def __str__(self) -> str:
        return f"{self.dtype}{describe(self.shape)}"


def describe(shape: Shape) -> str:
    if shape is None:
        return "[...]"
    return f"[{','.join('?' if size is None else str(size) for size in shape)}]"


def is_known(size: Size) -> bool:
    return isinstance(size, int | Symbolic)


def known(sizes: Iterable[Size]) -> Shape:
    """What can be said of `sizes` before the feeds are known."""
    return tuple(size if is_known(size) else None for size in sizes)


def replaced(shape: Sequence[Size], axis: int, *sizes: Size) -> Shape:
    """`shape` with one axis replaced by any number of others."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def merge(a: Shape, b: Shape) -> Shape:
    """All that two descriptions of one shape say together."""
    if a is None or b is None or a == b:
        return b if a is None else a
    if len(a) != len(b) or any(None not in pair and pair[0] != pair[1] for pair in zip(a, b)):  # noqa: B905
        raise BadValueError(f"The shapes {describe(a)} and {describe(b)} differ.")
    return tuple(y if x is None else x for x, y in zip(a, b, strict=True))


def either_shape(a: Shape, b: Shape) -> Shape:
    """All that can be said of a shape that is one of two."""
    if a is None or b is None or len(a) != len(b):
        return None
    return tuple(x if x == y else None for x, y in zip(a, b, strict=True))


def broadcast(*shapes: Shape) -> Shape:
    if None in shapes:
        return None
    if len(distinct := set(shapes) - {()}) <= 1:
        return distinct.pop() if distinct else ()
    result = []
    for sizes in zip_longest(*map(reversed, shapes), fillvalue=1):
        stretched = set(sizes) - {1, None}
        # Unlike the set, a comparison notes symbolic sizes that may have to be one.
        if any(a != b for a, b in pairwise(stretched)):
            listed = " and ".join(map(describe, shapes))
            raise BadValueError(f"The shapes {listed} do not broadcast together.")
        result.append(stretched.pop() if stretched else None if None in sizes else 1)
    return tuple(reversed(result))


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise BadValueError(f"Axis {axis} is out of range for rank {rank}.")
    return axis % rank


def require_held(size: int, dtype: DType) -> None:
    """Check that a size or a position can be given as `dtype`, in which it would otherwise wrap."""
    if dtype.is_integer and size > int(dtype.max):
        raise BadValueError(f"{dtype} cannot hold {size:,}. Ask for int64.")


def as_shape(value: Any) -> Shape:
    """Check a shape that a user wrote."""
    if isinstance(value, TensorShape):
        return value._sizes
    if value is None:
        return None
    sizes = value if isinstance(value, Iterable) else [value]
    try:
        shape = tuple(map(dimension_value, sizes))
    except TypeError:
        raise BadValueError(f"A shape holds whole numbers and None, not {value!r}.") from None
    if any(size is not None and size < 0 for size in shape):
        raise BadValueError(f"The shape {describe(shape)} has a negative size; None means any.")
    return shape


def plain_sizes(sizes: Any) -> Any:
    """A TensorShape as ints and None. Any other argument is left as it is."""
    return sizes.as_list() if isinstance(sizes, TensorShape) else sizes


def dimension_value(dimension: Any) -> int | None:
    """A size from a TensorShape, as a plain int or None."""
    return None if dimension is None or dimension is _UNKNOWN else operator.index(dimension)


class Dimension(int):
    """A size from a TensorShape. A known one is an int, and has the `value` of older scripts."""

    def __new__(cls, value: Any) -> Any:
        size = dimension_value(value)
        return _UNKNOWN if size is None else super().__new__(cls, size)

    @property
    def value(self) -> int:
        """The size, as an int."""
        return int(self)


class _UnknownDimension:
    value = None

    def __mul__(self, other: Any) -> _UnknownDimension:
        return self

    __rmul__ = __add__ = __radd__ = __sub__ = __rsub__ = __floordiv__ = __mul__

    def __repr__(self) -> str:
        return "?"


_UNKNOWN = _UnknownDimension()


class TensorShape:
    """A tensor's shape as far as it is known while building. It compares with lists and tuples."""

    # Whether a script gets an unknown size as an object, as it did from TensorFlow 1.
    _wraps_unknown: ClassVar[bool] = False

    def __init__(self, dims: Any) -> None:
        self._sizes = as_shape(dims)

    @property
    def rank(self) -> int | None:
        """The number of axes, or None if that is unknown."""
        return None if self._sizes is None else len(self._sizes)

    ndims = rank

    @property
    def dims(self) -> list[Any] | None:
        """Each size as an object that has a `value`."""
        return None if self._sizes is None else [Dimension(size) for size in self._sizes]

    def as_list(self) -> list[int | None]:
        """The sizes, with None for each that is unknown. The rank must be known."""
        if self._sizes is None:
            raise BadValueError("The shape's rank is unknown.")
        return list(self._sizes)

    def is_fully_defined(self) -> bool:
        """Whether every size is known."""
        return self._sizes is not None and None not in self._sizes

    def num_elements(self) -> int | None:
        """The product of the sizes, or None if one is unknown."""
        return math.prod(self._sizes) if self.is_fully_defined() else None

    def is_compatible_with(self, other: Any) -> bool:
        """Whether some tensor could have both shapes."""
        sizes = as_shape(other)
        try:
            merge(self._sizes, sizes)
        except BadValueError:
            return False
        return True

    def merge_with(self, other: Any) -> TensorShape:
        """All that the two shapes say together. It is an error if they disagree."""
        return TensorShape(merge(self._sizes, as_shape(other)))

    def assert_is_compatible_with(self, other: Any) -> None:
        """Raise an error unless some tensor could have both shapes."""
        self.merge_with(other)

    def with_rank(self, rank: int) -> TensorShape:
        """The shape, known to have this many axes."""
        return self.merge_with([None] * rank)

    def with_rank_at_least(self, rank: int) -> TensorShape:
        """The shape itself, unless it is known to have fewer axes."""
        if self._sizes is not None and len(self._sizes) < rank:
            raise BadValueError(f"The shape {describe(self._sizes)} has fewer than {rank} axes.")
        return self

    def assert_has_rank(self, rank: int) -> None:
        """Raise an error if it is known to have another number of axes."""
        self.with_rank(rank)

    def concatenate(self, other: Any) -> TensorShape:
        """These sizes, and then the other's."""
        sizes = as_shape(other)
        return TensorShape(None if self._sizes is None or sizes is None else self._sizes + sizes)

    __add__ = concatenate

    def __radd__(self, other: Any) -> TensorShape:
        return TensorShape(other).concatenate(self)

    def __len__(self) -> int:
        return len(self.as_list())

    def __bool__(self) -> bool:
        return self._sizes is not None

    def __iter__(self) -> Iterator[Any]:
        return map(self._shown, self.as_list())

    def __getitem__(self, key: int | slice) -> Any:
        sizes = self.as_list()
        return TensorShape(sizes[key]) if isinstance(key, slice) else self._shown(sizes[key])

    def _shown(self, size: int | None) -> Any:
        """A size as scripts get it. The library reads `Tensor._type.shape`, for ints and None."""
        return None if size is None and not self._wraps_unknown else Dimension(size)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, TensorShape):
            return self._sizes == other._sizes
        return isinstance(other, list | tuple) and self._sizes == tuple(other)

    def __hash__(self) -> int:
        return hash(self._sizes)

    def __str__(self) -> str:
        return "<unknown>" if self._sizes is None else str(self._sizes)

    def __repr__(self) -> str:
        return f"TensorShape({None if self._sizes is None else list(self._sizes)})"
