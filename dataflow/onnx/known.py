"""Partial constant folding of a model's values while it is converted.

Exporters compute shapes with ordinary operators. Following that arithmetic element by element keeps
every size static that can be: of `[batch, 12, 64]`, only the first waits for the feeds.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dataflow import dtypes
from dataflow.core.shapes import Size
from dataflow.core.tensor import Tensor
from dataflow.ir.evaluator import evaluate_primitive
from dataflow.onnx.expected import expected_type
from dataflow.onnx.types import UnsupportedError
from dataflow.ops.precision import as_type
from dataflow.primitives.elementwise import Elementwise
from dataflow.primitives.indexing import Gather
from dataflow.primitives.movement import Movement, Reshape, SizeOf, Slice
from dataflow.primitives.reduction import Reduce
from dataflow.primitives.shaping import ExpandDims, Identity, ShapeOf, Squeeze
from dataflow.primitives.sources import Constant, Iota
from dataflow.support import limits
from dataflow.support.traversal import unvisited

# Shapes, pads and the like are short. Longer arithmetic is left to the simplifier.
_LONGEST = 256
_FOLLOWED = Elementwise | Movement | Gather | Reduce | Squeeze | ExpandDims | Iota


@dataclass(frozen=True)
class _PartialValue:
    values: np.ndarray  # ones where they are not known
    is_known: np.ndarray
    # It depends on nothing but constants and shapes, so each plan has one value for it.
    is_planned: bool


class _Memo(dict[Tensor, _PartialValue | None]):
    """Of each tensor that has been asked about. None stands for one that is too large."""


def value_of(x: Tensor) -> np.ndarray | None:
    """Its value, if that is the same in every run."""
    if isinstance(x.op._primitive, Constant):
        x.op._was_folded = True
        return x.op._primitive.value
    folded = _partial_value(x)
    return folded.values if folded and folded.is_known.all() else None


def is_planned(x: Tensor) -> bool:
    folded = _partial_value(x)
    return folded is not None and folded.is_planned


def unrolled(count: int) -> int:
    """A number of parts that a converter goes through one by one."""
    limits.ONNX_PARTS.check(count, f"{count:,}")
    return count


def length_of(x: Tensor) -> int:
    if not (type := expected_type(x)).is_fixed:
        raise UnsupportedError("a list of sizes or axes whose length varies")
    return unrolled(type.size)


def with_length(x: Tensor, length: int | None = None) -> Tensor:
    """A list whose length is fixed. One that varied must have `length`, or else the expected."""
    if x._type.is_fixed:
        return x
    return Reshape((length_of(x) if length is None else length,))(x)


def entries(x: Tensor, length: int | None = None) -> tuple[Size, ...]:
    """Each element as an int where it is known, and otherwise as an int64 scalar tensor.

    `length` is how many the operator takes, where that follows from its other inputs.
    """
    x = with_length(x, length)
    count, folded = length_of(x), _partial_value(x)
    if folded and folded.is_known.all():
        return tuple(map(int, folded.values.flat))
    flat = Reshape((count,))(as_type(x, dtypes.int64))
    return tuple(
        int(folded.values.flat[at])
        if folded and folded.is_known.flat[at]
        else Reshape(())(Slice(((at, at + 1, 1),))(flat))
        for at in range(count)
    )


def entry(x: Tensor) -> Size:
    """`entries`, of a tensor that has one element."""
    return entries(Reshape(())(x))[0]


def _partial_value(root: Tensor) -> _PartialValue | None:
    memo = root.graph._attached(_Memo)
    for x in unvisited(root, memo.__contains__, _operands):
        folded = memo[x] = _derived(x, [memo[operand] for operand in _operands(x)])
        x.op._was_folded |= bool(folded and folded.is_known.any())
    return memo[root]


def _is_short(x: Tensor) -> bool:
    return x._type.is_fixed and x._type.size <= _LONGEST


def _is_followed(x: Tensor) -> bool:
    op = x.op
    if type(op._primitive) is Identity:
        return not op.control_inputs and op._origin.kind != "placeholder_with_default"
    return isinstance(op._primitive, _FOLLOWED) and len(op._primitive.needs(op)) == len(op.inputs)


def _operands(x: Tensor) -> tuple[Tensor, ...]:
    return x.op.inputs if _is_short(x) and _is_followed(x) else ()


def _derived(x: Tensor, operands: list[_PartialValue | None]) -> _PartialValue | None:
    primitive, shape = x.op._primitive, x._type.shape
    if not _is_short(x):
        return None
    if isinstance(primitive, Constant):
        return _PartialValue(primitive.value, np.ones(shape, bool), True)
    if isinstance(primitive, ShapeOf | SizeOf):
        of = x.op.inputs[0]._type
        sizes = np.array(primitive.value(of) if isinstance(primitive, SizeOf) else of.shape, object)
        is_known = np.asarray(np.not_equal(sizes, np.array(None)))
        return _PartialValue(np.where(is_known, sizes, 1).astype(np.int64), is_known, True)
    parts = [part for part in operands if part]
    if not _is_followed(x) or len(parts) < len(operands):
        return _PartialValue(np.ones(shape, x.dtype), np.zeros(shape, bool), False)
    if isinstance(primitive, Squeeze | ExpandDims | Identity):
        primitive = Reshape(shape)
    masks = [part.is_known for part in parts]
    if isinstance(primitive, Elementwise):
        mask = np.all(np.broadcast_arrays(*masks), axis=0)
    elif isinstance(primitive, Movement):
        mask = primitive.evaluate(*masks)
    elif isinstance(primitive, Gather) and masks[0].size and masks[1].all():
        mask = primitive.evaluate(masks[0], parts[1].values)
    else:
        mask = np.full(shape, all(mask.size and mask.all() for mask in masks))
    values = np.ones(shape, x.dtype)
    if np.any(mask):
        values = evaluate_primitive(primitive, x._type, [part.values for part in parts])
    return _PartialValue(values, np.asarray(mask), all(part.is_planned for part in parts))
