"""How an operator works on all the groups of a batch at once.

A rule gives None for a use that it does not cover. That is always safe: the operator then runs in
a loop, once for each group.
"""

from __future__ import annotations

import string
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import dataflow as df
from dataflow.core.shapes import normal_axis
from dataflow.core.tensor import Tensor
from dataflow.onnx.groups import Batch, Joined
from dataflow.onnx.known import entries, length_of, value_of
from dataflow.onnx.ops.axes import listed
from dataflow.onnx.ops.gathers import positions_in
from dataflow.ops.indexing.positions import counted, merged, swapped, wide
from dataflow.primitives.axes import are_known, normal_axes
from dataflow.primitives.indexing import Gather
from dataflow.primitives.movement import Broadcast, Reshape, sizes_of

Results = Sequence[Joined | Tensor] | None


@dataclass(frozen=True)
class Use:
    """An operator with its inputs, of which at least one is Joined."""

    batch: Batch
    build: Callable[..., Any]
    inputs: Sequence[Any]
    attributes: Mapping[str, Any]

    def input(self, number: int) -> Any:
        return self.inputs[number] if number < len(self.inputs) else None

    def joined_only(self, *numbers: int) -> bool:
        """Whether the groups share all the inputs but these."""
        return all(at in numbers for at, x in enumerate(self.inputs) if isinstance(x, Joined))

    def built(self, changed: Mapping[int, Any], **attributes: Any) -> list[Tensor]:
        count = max(len(self.inputs), max(changed, default=0) + 1)
        inputs = (changed.get(at, self.input(at)) for at in range(count))
        rows = (x.rows if isinstance(x, Joined) else x for x in inputs)
        results = self.build(*rows, **{**self.attributes, **attributes})
        return results if isinstance(results, list) else [results]

    def by_rows(self, changed: Mapping[int, Any] | None = None, **attributes: Any) -> Results:
        first = next(x.first for x in self.inputs if isinstance(x, Joined))
        return [Joined(self.batch, y, first) for y in self.built(changed or {}, **attributes)]

    def apart(self, changed: Mapping[int, Any], **attributes: Any) -> Results:
        """The inputs that are `changed` have an axis for the groups, and so has each result."""
        return [self.batch.joined(y) for y in self.built(changed, **attributes)]


def _rank(x: Joined | Tensor) -> int:
    return x.rank if isinstance(x, Joined) else x._type.rank


def _have_like_rows(values: Sequence[Any]) -> bool:
    return all(isinstance(x, Joined) and x.has_first(values[0].first) for x in values)


def _suits_any_rows(x: Any, rank: int) -> bool:
    """Whether it is shared, and broadcasts along the first of that many axes."""
    if isinstance(x, Joined):
        return False
    return x is None or x._type.rank < rank or x._type.shape[0] == 1


def _broadcasting(use: Use, core: int = 0) -> Results:
    """The last `core` axes are not broadcast."""
    rank = max(_rank(x) for x in use.inputs if x is not None)
    joined = {at: x for at, x in enumerate(use.inputs) if isinstance(x, Joined)}
    shared = [x for x in use.inputs if not isinstance(x, Joined)]
    is_level = _have_like_rows([*joined.values()]) and all(x.rank == rank for x in joined.values())
    if rank > core and is_level and all(_suits_any_rows(x, rank) for x in shared):
        return use.by_rows()
    return use.apart({at: x.apart(rank) for at, x in joined.items()})


def _elementwise_with_settings(use: Use) -> Results:
    return _broadcasting(use) if use.joined_only(0) else None


def _triangle(use: Use) -> Results:
    return _broadcasting(use, core=2) if use.joined_only(0) else None


def _product(use: Use) -> Results:
    a, b = use.inputs[:2]
    if use.joined_only(0) and _rank(a) > 1 and _rank(b) <= 2:
        return use.by_rows()
    return _broadcasting(use, core=2) if min(_rank(a), _rank(b)) > 1 else None


def _row_by_row(use: Use, operands: Collection[int] = (0,)) -> Results:
    """For an operator whose own batch is the first axis of these operands."""
    given = [x for x in map(use.input, operands) if x is not None]
    return use.by_rows() if use.joined_only(*operands) and _have_like_rows(given) else None


def _gemm(use: Use) -> Results:
    is_plain = not use.attributes["transA"] and _rank(use.inputs[0]) == 2
    return _row_by_row(use) if is_plain and _suits_any_rows(use.input(2), 2) else None


def _max_pool(use: Use) -> Results:
    return None if use.attributes["node"].wants(1) else _row_by_row(use)


def _batch_normalization(use: Use) -> Results:
    """In training, its statistics are those of all the groups together."""
    if not use.joined_only(0):
        return None
    y, *statistics = use.built({})
    return [Joined(use.batch, y, use.inputs[0].first), *statistics]


def _attention(use: Use) -> Results:
    mask = use.input(3)
    if _suits_any_rows(mask, 4):
        return _row_by_row(use, (0, 1, 2, 4, 5, 6))
    return _row_by_row(use, range(7)) if _rank(mask) == 4 else None


def _quantizing(use: Use) -> Results:
    if not use.joined_only(0) or use.attributes.get("block_size"):
        return None
    x, scale = use.inputs[:2]
    axis = use.attributes.get("axis", 1)
    is_whole = scale._type.shape in ((), (1,))
    return use.apart({0: x.apart()}, axis=axis + (axis >= 0)) if not is_whole else use.by_rows()


def _measuring(use: Use) -> Results:
    return use.built({0: use.inputs[0].stand_in()})


def _cast_like(use: Use) -> Results:
    x = use.inputs[0]
    (y,) = use.built({1: df.constant(0, getattr(use.inputs[1], "rows", use.inputs[1]).dtype)})
    return [Joined(use.batch, y, x.first) if isinstance(x, Joined) else y]


def _reshaping(use: Use) -> Results:
    if not use.joined_only(0):
        return None
    x = use.inputs[0]
    return [x.reshaped(sizes_of(use.built({0: x.stand_in()})[0]))]


def _expand(use: Use) -> Results:
    if not use.joined_only(0):
        return None
    x = use.inputs[0]
    sizes = sizes_of(use.built({0: x.stand_in()})[0])
    if len(sizes) == x.rank > 0 and x.has_first(sizes[0]):
        return [Joined(use.batch, Broadcast((sizes_of(x.rows)[0], *sizes[1:]))(x.rows), x.first)]
    apart = x.apart(len(sizes))
    return [use.batch.joined(Broadcast((sizes_of(apart)[0], *sizes))(apart))]


def _tile(use: Use) -> Results:
    if not use.joined_only(0):
        return None
    x, repeats = use.inputs[0], entries(use.inputs[1])
    if x.rank and are_known(repeats[:1]) and repeats[0] == 1:
        return use.by_rows()
    return [use.batch.joined(df.tile(x.apart(), (1, *repeats)))]


def _transpose(use: Use) -> Results:
    (x,) = use.inputs
    order = normal_axes(use.attributes.get("perm") or range(x.rank)[::-1], x.rank)
    if order and order[0] == 0:
        return use.by_rows()
    return use.apart({0: x.apart()}, perm=(0, *(axis + 1 for axis in order)))


def _along_an_axis(use: Use, operands: int | None = 1) -> Results:
    """The first few inputs have the axis, or with None all of them."""
    data, others = use.inputs[:operands], use.inputs[len(use.inputs[:operands]) :]
    if not use.joined_only(*range(len(data))):
        return None
    rank = _rank(data[0])
    axis = normal_axis(use.attributes["axis"], rank)
    if axis and _have_like_rows(data) and all(_suits_any_rows(x, rank) for x in others):
        return use.by_rows()
    return use.apart(dict(enumerate(map(use.batch.apart, data))), axis=axis + 1)


def _along_axes(use: Use, axes: Any, number: int, **attributes: Any) -> Results:
    """The operator takes its axes as the input of that number."""
    x = use.inputs[0]
    if not are_known(axes):
        return None
    axes = normal_axes(axes, x.rank)
    if x.rank and 0 not in axes:
        return use.by_rows()
    shifted = df.constant([axis + 1 for axis in axes], df.int64)
    return use.apart({0: x.apart(), number: shifted}, **attributes)


def _reduction(use: Use) -> Results:
    if not use.joined_only(0):
        return None
    unlisted = () if use.attributes.get("noop_with_empty_axes") else range(use.inputs[0].rank)
    axes = listed(use.input(1), use.attributes.get("axes")) or unlisted
    return _along_axes(use, axes, 1, noop_with_empty_axes=1)


def _running_total(use: Use) -> Results:
    return _along_axes(use, entries(use.inputs[1]), 1) if use.joined_only(0) else None


def _slice(use: Use) -> Results:
    if not use.joined_only(0):
        return None
    starts = listed(use.input(1), use.attributes.get("starts")) or ()
    axes = listed(use.input(3), use.attributes.get("axes")) or range(len(starts))
    return _along_axes(use, axes, 3)


def _pad(use: Use) -> Results:
    if not use.joined_only(0):
        return None
    x, pads = use.inputs[0], listed(use.input(1), use.attributes.get("pads")) or ()
    axes = listed(use.input(3))
    if axes is None and x.rank and are_known(pads[:: x.rank]) and not any(pads[:: x.rank]):
        return use.by_rows()
    return _along_axes(use, axes or range(x.rank), 3)


def _resize(use: Use) -> Results:
    how, x = use.attributes, use.inputs[0]
    if not use.joined_only(0) or how.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        return None
    if how.get("axes"):
        return None if 0 in normal_axes(how["axes"], x.rank) else use.by_rows()
    if (sizes := use.input(3)) is not None and length_of(sizes):
        is_stretched = how.get("keep_aspect_ratio_policy", "stretch") == "stretch"
        if is_stretched and x.rank > 1 and x.has_first(entries(sizes)[0]):
            return use.by_rows({3: sizes[1:]}, axes=range(1, x.rank))
        return None
    scales = [y for y in use.inputs[1:3] if y is not None]
    first = value_of(scales[-1][0]) if scales else how.get("scales", [None])[0]
    return use.by_rows() if first == 1 else None


def _gather(use: Use) -> Results:
    x, indices = use.inputs
    if use.joined_only(0):
        axis = normal_axis(use.attributes["axis"], x.rank)
        return use.by_rows() if axis else use.apart({0: x.apart()}, axis=1)
    axis = normal_axis(use.attributes["axis"], _rank(x))
    if use.joined_only(1) and not axis:
        return use.by_rows() if indices.rank else use.apart({1: indices.apart()})
    table = use.batch.apart(x)
    positions = positions_in(indices.apart(), sizes_of(table)[axis + 1])
    return [use.batch.joined(Gather(axis + 1, 1)(table, positions))]


def _gather_nd(use: Use) -> Results:
    shared_axes = use.attributes.get("batch_dims", 0) + 1
    return use.apart(dict(enumerate(map(use.batch.apart, use.inputs))), batch_dims=shared_axes)


def _scatter_nd(use: Use) -> Results:
    x, indices, updates = map(use.batch.apart, use.inputs)
    groups, *sizes, _ = sizes_of(indices)
    own = Broadcast((groups, *sizes, 1))(Reshape((groups, *[1] * len(sizes), 1))(counted(groups)))
    return use.apart({0: x, 1: df.concat([own, wide(indices)], -1), 2: updates})


def _one_hot(use: Use) -> Results:
    rank = _rank(use.inputs[0])
    return _row_by_row(use) if rank and normal_axis(use.attributes["axis"], rank + 1) else None


def _einsum(use: Use) -> Results:
    equation = use.attributes["equation"]
    terms, arrow, result = equation.partition("->")
    letter = next((x for x in string.ascii_letters if x not in equation), None)
    if not (arrow and letter):
        return None
    apart = {at: x.apart() for at, x in enumerate(use.inputs) if isinstance(x, Joined)}
    terms = ",".join(letter * (at in apart) + term for at, term in enumerate(terms.split(",")))
    return use.apart(apart, equation=f"{terms}->{letter}{result}")


def _recurrent(use: Use) -> Results:
    """The groups go side by side, along the operator's own batch axis."""

    def beside(x: Any, axis: int) -> Tensor:
        return merged(swapped(use.batch.apart(x), 0, axis), axis, axis + 2)

    def split(y: Tensor) -> Joined:
        *leading, _, hidden = sizes_of(y)
        parts = Reshape((*leading, groups, size, hidden))(y)
        axis = len(leading)
        return use.batch.joined(df.transpose(parts, [axis, *range(axis), axis + 1, axis + 2]))

    if use.attributes.get("layout") or not use.joined_only(0, 4, 5, 6):
        return None
    groups, _, size, _ = sizes_of(use.batch.apart(use.inputs[0]))
    axes = {at: axis for at, axis in ((0, 1), (4, 0), (5, 1), (6, 1)) if use.input(at) is not None}
    return list(map(split, use.built({at: beside(use.inputs[at], axes[at]) for at in axes})))


# fmt: off
_BY_NAMES: dict[str, Callable[[Use], Results]] = {
    """Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr
    BitwiseXor Cast Ceil Clip Cos Cosh Div Elu Equal Erf Exp Expm1 Floor Gelu Greater GreaterOrEqual
    HardSigmoid Identity IsInf IsNaN LeakyRelu Less LessOrEqual Log Log1p Max Mean Min Mish Mod Mul
    Neg Not Or PRelu Pow RandomNormalLike RandomUniformLike Reciprocal Relu Round Selu Shrink
    Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Tan Tanh ThresholdedRelu Where Xor""":
        _broadcasting,
    """AveragePool Conv ConvInteger ConvTranspose DepthToSpace GlobalAveragePool GlobalLpPool
    GlobalMaxPool GroupNormalization InstanceNormalization LRN LpPool Multinomial QLinearConv STFT
    SpaceToDepth""": _row_by_row,
    """ArgMax ArgMin Hardmax LayerNormalization LogSoftmax LpNormalization RMSNormalization Softmax
    Split TopK""": _along_an_axis,
    """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare""": _reduction,
    "Concat GatherElements Scatter ScatterElements": partial(_along_an_axis, operands=None),
    "GridSample": partial(_row_by_row, operands=(0, 1)),
    "Flatten Reshape Squeeze Unsqueeze": _reshaping, "EyeLike Shape Size": _measuring,
    "DequantizeLinear QuantizeLinear": _quantizing, "CumProd CumSum": _running_total,
    "GRU LSTM RNN": _recurrent, "Resize Upsample": _resize,
    "Attention": _attention, "BatchNormalization": _batch_normalization, "CastLike": _cast_like,
    "Dropout": _elementwise_with_settings, "Einsum": _einsum, "Expand": _expand, "Gather": _gather,
    "GatherND": _gather_nd, "Gemm": _gemm, "MatMul": _product, "MaxPool": _max_pool,
    "OneHot": _one_hot, "Pad": _pad, "ScatterND": _scatter_nd, "Slice": _slice, "Tile": _tile,
    "Transpose": _transpose, "Trilu": _triangle,
}
# fmt: on
RULES = {op_type: rule for names, rule in _BY_NAMES.items() for op_type in names.split()}
