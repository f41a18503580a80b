"""Writes through views, as pure operators: each gives the parent with the view's part replaced."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from dataflow.torch.capture.traced import Value, View
from dataflow.torch.state.cells import Geometry
from dataflow.torch.symbols import fixed

if TYPE_CHECKING:
    from dataflow.torch.capture.recorder import Recorder

aten = torch.ops.aten

_SAME = {aten.alias.default, aten.detach.default}
_RESHAPES = {aten.view.default, aten.unsqueeze.default, aten._reshape_alias.default}
_RESHAPES |= {aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims}
_SELF_INVERSE = {aten.t.default, aten.transpose.int, aten._conj.default, aten._neg_view.default}
_INVERSES = {
    aten.view_as_real.default: aten.view_as_complex.default,
    aten.view_as_complex.default: aten.view_as_real.default,
}
_SCATTERS = {
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.select.int: aten.select_scatter.default,
    aten.diagonal.default: aten.diagonal_scatter.default,
}


def written_through(recorder: Recorder, view: View, new: Value) -> Value:
    apply, parent, operator = recorder.apply, view.parent, view.operator
    if operator in _SAME:
        return new
    if operator in _RESHAPES:
        return reshaped(recorder, new, parent.meta.shape)
    if operator in _SELF_INVERSE:
        return apply(operator, new, *view.arguments)
    if operator in _INVERSES:
        return apply(_INVERSES[operator], _contiguous(recorder, new))
    if operator is aten.view.dtype:
        return apply(operator, _contiguous(recorder, new), parent.meta.dtype)
    if operator is aten.permute.default:
        return apply(operator, new, _undoing(view.arguments[0]))
    if operator in _SCATTERS:
        return apply(_SCATTERS[operator], parent, new, *view.arguments, **view.keywords)
    # The same view of the elements' positions says where each new element goes.
    count = math.prod(parent.meta.shape)
    positions = reshaped(recorder, apply(aten.arange.default, count), parent.meta.shape)
    places = apply(operator, positions, *view.arguments, **view.keywords)
    whole = apply(aten.index_put.default, reshaped(recorder, parent, [count]), [places], new)
    return reshaped(recorder, whole, parent.meta.shape)


def reshaped(recorder: Recorder, value: Value, shape: Any) -> Value:
    return recorder.apply(aten.view.default, _contiguous(recorder, value), list(shape))


def _contiguous(recorder: Recorder, value: Value) -> Value:
    return recorder.apply(aten.clone.default, value, memory_format=torch.contiguous_format)


def _undoing(order: Any) -> list[int]:
    return sorted(range(len(order)), key=lambda axis: order[axis] % len(order))


def _memory_order(strides: Any) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


def strided(recorder: Recorder, root: Value, shape: Any, strides: Any, offset: Any) -> Value:
    """The view of a dense tensor's memory that `as_strided` gives."""
    apply = recorder.apply
    root.memory.is_strided_read = True
    flat = apply(aten.permute.default, root, _memory_order(root.meta.strides))
    flat = apply(aten.view.default, flat, [math.prod(root.meta.shape)])
    is_fixed = None not in map(fixed, (*shape, *strides))
    if not (is_fixed and Geometry(root.meta.dtype, tuple(shape), tuple(strides)).is_dense):
        return recorder.view(aten.as_strided.default, flat, (shape, strides, offset), {})
    order = _memory_order(strides)
    part = apply(aten.slice.Tensor, flat, 0, offset, offset + math.prod(shape))
    part = apply(aten.view.default, part, [shape[axis] for axis in order])
    return apply(aten.permute.default, part, _undoing(order))


def _split(recorder: Recorder, whole: Value, size: Any, dim: int = 0) -> list[Value]:
    length = whole.meta.shape[dim]
    count = max(1, int((length + size - 1) // size)) if size else 1
    return _split_at(recorder, whole, [*[size] * (count - 1), length - size * (count - 1)], dim)


def _split_at(recorder: Recorder, whole: Value, sizes: Any, dim: int = 0) -> list[Value]:
    length, parts, start = whole.meta.shape[dim], [], 0
    torch._check(
        sum(sizes) == length,
        lambda: f"split_with_sizes expects split_sizes to sum exactly to {length}, not {sizes}",
    )
    for size in sizes:
        parts.append(recorder.apply(aten.slice.Tensor, whole, dim, start, start + size))
        start = start + size
    return parts


def _unbind(recorder: Recorder, whole: Value, dim: int = 0) -> list[Value]:
    return [recorder.apply(aten.select.int, whole, dim, x) for x in range(whole.meta.shape[dim])]


def _as_strided(recorder: Recorder, value: Value, shape: Any, strides: Any, at: Any = None) -> Any:
    return strided(recorder, value.root, shape, strides, value.meta.offset if at is None else at)


# Views that are recorded as others.
REWRITES: dict[Any, Callable[..., Any]] = {
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split_at,
    aten.unbind.int: _unbind,
    aten.as_strided.default: _as_strided,
}
