"""Python's subscripts, and `slice`."""

from __future__ import annotations

import builtins
from typing import Any

from dataflow.errors import BadTypeError, BadValueError
from dataflow.ops.arrays import gather
from dataflow.ops.composite import composite
from dataflow.ops.creation import convert_to_tensor
from dataflow.ops.sizes import as_int, as_size, as_sizes
from dataflow.primitives.elementwise import equal, select
from dataflow.primitives.movement import WHOLE, Slice, Span, sizes_of
from dataflow.primitives.shaping import ExpandDims, Identity, Squeeze
from dataflow.shapes import Size, known
from dataflow.tensor import Tensor


@composite("strided_slice")
def subscript(x: Tensor, key: Any, name: str | None = None) -> Tensor:
    """`x[key]`, where the key holds ints, slices, None, `...` and scalar integer tensors."""
    spans: list[Span] = []
    picked: list[int] = []
    looked_up: list[tuple[int, Tensor]] = []
    added: list[int] = []
    kept = 0
    for item in _spelt_out(key, x._type.rank):
        if item is None:
            added.append(kept + len(added))
        elif isinstance(item, builtins.slice):
            spans.append(_span(item))
            kept += 1
        elif isinstance(index := _index(item), Tensor):
            length = sizes_of(x)[len(spans)]
            looked_up.append((len(spans) - len(picked), select(index < 0, index + length, index)))
            spans.append(WHOLE)
        else:
            length = x._type.shape[len(spans)]
            if length is not None and not -length <= index < length:
                raise BadValueError(f"Index {index} is out of range for an axis of size {length}.")
            picked.append(len(spans))
            spans.append((index, index + 1 or None, 1))
    result = Slice(tuple(spans))(x)
    if picked:
        result = Squeeze(tuple(picked))(result)
    for axis, index in reversed(looked_up):
        result = gather(result, index, axis=axis)
    for axis in added:
        result = ExpandDims(axis)(result)
    return result


def _spelt_out(key: Any, rank: int) -> list[Any]:
    """The key with one item for each axis, and the Nones."""
    items = list(key) if isinstance(key, tuple) else [key]
    dots = [position for position, item in enumerate(items) if item is Ellipsis]
    missing = rank - sum(item is not None and item is not Ellipsis for item in items)
    if missing < 0 or len(dots) > 1:
        raise BadValueError(f"Too many subscripts for a tensor with {rank} axes.")
    position = dots[0] if dots else len(items)
    items[position : position + 1] = [builtins.slice(None)] * missing
    return items


def _index(item: Any) -> Size:
    if isinstance(item, list | bool) or getattr(item, "shape", ()) not in ((), None):
        raise BadTypeError("A subscript picks one position or a slice. For several, use df.gather.")
    return as_size(item)


def _span(part: Any) -> Span:
    step = 1 if part.step is None else as_int(part.step)
    if step == 0:
        raise BadValueError("A slice's step cannot be zero.")
    start, stop = (None if end is None else as_size(end) for end in (part.start, part.stop))
    return start, stop, step


@composite("Slice")
def slice(input_: Any, begin: Any, size: Any, name: str | None = None) -> Tensor:
    """`size[axis]` elements from `begin[axis]` along each axis. A size of -1 takes the rest."""
    x, starts, lengths = convert_to_tensor(input_), as_sizes(begin), as_sizes(size)
    if not len(starts) == len(lengths) == x._type.rank:
        raise BadValueError(f"`begin` and `size` each take {x._type.rank} numbers.")
    spans = tuple(
        (start, _stop(start, length, whole), 1)
        for start, length, whole in zip(starts, lengths, sizes_of(x), strict=True)
    )
    shape = tuple(None if length == -1 else length for length in known(lengths))
    return Identity(shape)(Slice(spans, clamps=False)(x))


def _stop(start: Size, length: Size, whole: Size) -> Size:
    if isinstance(length, Tensor):
        return select(equal(length, length._like(-1)), whole, start + length)
    return None if length == -1 else start + length
