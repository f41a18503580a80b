"""The ops of the file format, and the primitive that each stands for today.

A file can name nothing but what is here. The names of ops and attributes are fixed for ever: when a
primitive changes, its row changes so that old files mean what they meant. A row or an attribute
may be added at any time. An attribute that a file lacks takes its field's default.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dataflow.core.tensor import Tensor
from dataflow.errors import UnimplementedError
from dataflow.flow import branches, effects
from dataflow.image import codecs, resizing
from dataflow.linalg import lapack
from dataflow.losses import scoring
from dataflow.ops import bits, complex_numbers
from dataflow.ops.indexing import selection
from dataflow.primitives import (
    assertions,
    axes,
    boundary,
    bounds,
    convolution,
    custom,
    elementwise,
    flow,
    indexing,
    lists,
    matmul,
    movement,
    pooling,
    reduction,
    scan,
    shaping,
    sorting,
    sources,
    state,
)
from dataflow.primitives.base import Emit, SameType
from dataflow.saved_model.attributes import (
    AXES,
    AXIS,
    BODIES,
    BODY,
    COMPLAINT,
    COUNT,
    DTYPE,
    FLAG,
    FLOAT,
    FORMULA,
    IDENTIFIER,
    INT,
    OPS,
    PAIR,
    SHAPE,
    SIZE,
    SIZES,
    SPANS,
    TEMPLATE,
    TENSOR,
    TEXT,
    TYPE,
    VARIABLE,
    WINDOW,
    Kind,
    one_of,
    optional,
)  # fmt: skip
from dataflow.signal import fourier


@dataclass(frozen=True)
class LostGradient(SameType):
    """A result of a `custom_gradient` function, once the Python of its gradient is gone."""

    function: str

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        raise UnimplementedError(
            f"The custom gradient of {self.function!r} is Python, so it was not saved. Train only "
            f"what comes after '{result.name}', or build the model from its code."
        )

    def lower(self, emit: Emit, *operands: Any) -> Any:
        return operands[0]


@dataclass(frozen=True)
class Row:
    # A dataclass, or an elementwise Function.
    meaning: Any
    operands: range
    attributes: Mapping[str, Kind]
    # The field for each attribute that is not named as it is.
    fields: Mapping[str, str] = field(default_factory=dict)
    # What it can do beyond computing, for which a file must be trusted.
    power: str = ""


def _row(meaning: Any, operands: int | range, /, *, power: str = "", **attributes: Kind) -> Row:
    counts = range(operands, operands + 1) if isinstance(operands, int) else operands
    return Row(meaning, counts, attributes, power=power)


_ANY, _SOME = range(sys.maxsize), range(1, sys.maxsize)

_UNARY = """
    absolute acos acosh asin asinh atan atanh ceil copy cos cosh erf erfc exp expm1 floor lgamma log
    log1p logical_not negative relu rint sigmoid sign sin sinh sqrt tan tanh
"""
_BINARY = """
    add atan2 bitwise_and bitwise_or bitwise_xor divide equal floor_divide floor_modulo less
    less_equal logical_and logical_or maximum minimum multiply not_equal power shift_left
    shift_right subtract
"""
_FUNCTIONS = {
    name: _row(getattr(elementwise, name), count)
    for count, names in ((1, _UNARY), (2, _BINARY))
    for name in names.split()
}


def _combining(*names: str) -> Kind:
    return Kind(
        one_of(*names).stored,
        lambda writer, function: NAMES[function],
        lambda reader, name: _FUNCTIONS[name].meaning,
    )


_REDUCING = _combining("add", "multiply", "maximum", "minimum", "logical_and", "logical_or")
_UPDATING = optional(_combining("add", "subtract", "multiply", "divide", "maximum", "minimum"))
_RULE = optional(FORMULA)

# "constant" and "variable" have values, and so are written and read by code of their own.
# fmt: off
ROWS: dict[str, Row] = _FUNCTIONS | {
    # State and order
    "placeholder": _row(state.Placeholder, 0, type=TYPE),
    "no_op": _row(state.NoOp, 0),
    "assign": _row(state.Assign, 1, variable=VARIABLE, type=TYPE, combine=_UPDATING),
    "read_after": _row(state.ReadAfter, 1, variable=VARIABLE, before=OPS),
    "read_latest": _row(state.ReadLatest, 0, variable=VARIABLE, type=TYPE),
    # Elements
    "select": _row(elementwise.Select, 3),
    "cast": _row(elementwise.Cast, 1, dtype=DTYPE),
    "bitcast": _row(elementwise.Bitcast, 1, dtype=DTYPE),
    "half_bits": _row(bits.HalfBits, 1, dtype=DTYPE),
    "philox": _row(elementwise.Philox, 3),
    "iota": _row(sources.Iota, 0, dtype=DTYPE, shape=SIZES, steps=SIZES, start=SIZE),
    "complex": _row(complex_numbers.Complex, 2),
    "complex_part": _row(complex_numbers.Part, 1, imaginary=FLAG),
    # Shapes
    "identity": _row(shaping.Identity, 1, shape=SHAPE, differentiable=FLAG),
    "same_shape": _row(shaping.SameShape, 2),
    "same_sizes": _row(shaping.SameSizes, 1, sizes=SIZES, complaint=COMPLAINT),
    "has_position": _row(bounds.HasPosition, 1, axis=AXIS, index=INT),
    "has_axes": _row(axes.HasAxes, 1, axes=SIZES),
    "axes_last": _row(axes.AxesLast, 1, axes=SIZES, back=FLAG),
    "lost_gradient": _row(LostGradient, 1, function=TEXT),
    "shape": _row(shaping.ShapeOf, 1, fits=DTYPE),
    "size": _row(movement.SizeOf, 1, axes=optional(AXES), fits=DTYPE),
    "squeeze": _row(shaping.Squeeze, 1, axes=optional(AXES)),
    "expand_dims": _row(shaping.ExpandDims, 1, axis=AXIS),
    "align_rows": _row(shaping.AlignRows, 3),
    "broadcast": _row(movement.Broadcast, 1, shape=SIZES),
    "broadcast_like": _row(shaping.BroadcastLike, 2),
    "reshape": _row(movement.Reshape, 1, shape=SIZES),
    "reshape_like": _row(movement.ReshapeLike, 2),
    "transpose": _row(movement.Transpose, 1, permutation=AXES),
    "slice": _row(movement.Slice, 1, spans=SPANS, clamps=FLAG),
    "pad": _row(movement.Pad, 1, spans=SPANS, shape=SIZES),
    "concat": _row(movement.Concat, _SOME, axis=AXIS),
    # Indices
    "gather": _row(indexing.Gather, 2, axis=AXIS, batch=AXIS),
    "scatter": _row(indexing.Scatter, 3, combine=_UPDATING, axis=AXIS),
    "scatter_add": _row(indexing.ScatterAdd, 2, axis=AXIS, length=SIZE, batch=AXIS),
    "arg_sort": _row(sorting.ArgSort, 1, descending=FLAG, keep=optional(SIZE)),
    "search": _row(sorting.Search, 2, inclusive=FLAG),
    "non_zero": _row(selection.NonZero, 1),
    "distinct": _row(selection.Distinct, 1, fact=one_of("firsts", "numbers", "counts")),
    # Sums and products
    "reduce": _row(reduction.Reduce, 1, combine=_REDUCING, axes=optional(AXES)),
    "arg_reduce": _row(reduction.ArgReduce, 1, largest=FLAG, axis=AXIS),
    "sum_like": _row(reduction.SumLike, 2),
    "scan": _row(
        scan.Scan, range(1, 3), of=one_of("sum", "product", "logsumexp", "recurrence"), axis=AXIS,
        exclusive=FLAG, reverse=FLAG),
    "matmul": _row(matmul.MatMul, 2, transpose_a=FLAG, transpose_b=FLAG),
    "conv": _row(convolution.Conv, 2, window=WINDOW),
    "conv_input_grad": _row(
        convolution.ConvInputGrad, 2, window=WINDOW, image=SIZES, channels=optional(SIZE)),
    "conv_filter_grad": _row(
        convolution.ConvFilterGrad, 2, window=WINDOW, taps=SIZES, channels=optional(SIZE)),
    "pool": _row(pooling.Pool, 1, window=WINDOW, taps=PAIR, combine=_REDUCING),
    "pool_winner": _row(pooling.PoolWinner, range(1, 3), window=WINDOW, taps=PAIR),
    "pool_take": _row(pooling.PoolTake, 2, window=WINDOW, taps=PAIR),
    "unpool": _row(pooling.Unpool, range(1, 3), window=WINDOW, taps=PAIR, image=SIZES),
    # Linear algebra
    "solve": _row(lapack.Solve, 2, is_lower=optional(FLAG)),
    "cholesky": _row(lapack.Cholesky, 1),
    "determinant": _row(lapack.Determinant, 1),
    "log_determinant": _row(lapack.LogDeterminant, 1),
    "eigh": _row(lapack.Eigh, 1),
    "pseudo_inverse": _row(lapack.PseudoInverse, 1, cutoff=optional(FLOAT)),
    "qr": _row(lapack.QR, 1, is_full=FLAG),
    "svd": _row(lapack.SVD, 1, is_full=FLAG),
    "singular_values": _row(lapack.SingularValues, 1),
    # Checks
    "check_range": _row(boundary.CheckRange, 1, noun=TEXT, bound=SIZE),
    "check_divisor": _row(boundary.CheckDivisor, 1),
    "check_within": _row(bounds.CheckWithin, 1, noun=TEXT, low=optional(SIZE), high=optional(SIZE)),
    "check_coordinates": _row(bounds.CheckCoordinates, 1, shape=SIZES),
    "check_permutation": _row(bounds.CheckPermutation, 1),
    "check_segments": _row(bounds.CheckSegments, 1),
    "check_cases": _row(branches.CheckCases, 1, fewest=COUNT, most=COUNT),
    "check_probabilities": _row(scoring.CheckProbabilities, 1, advice=TEXT),
    "check_true": _row(assertions.CheckTrue, _SOME, template=TEMPLATE, edge=INT),
    "check_each": _row(assertions.CheckEach, range(2, 4), complaint=TEXT, count=INT),
    "check_finite": _row(assertions.CheckFinite, 2, message=TEXT),
    "finite_gradient": _row(assertions.FiniteGradient, 1, message=TEXT),
    # Control flow
    "switch": _row(flow.Switch, 1, branches=BODIES),
    "loop": _row(flow.Loop, _SOME, body=BODY, test=optional(TENSOR), is_regular=FLAG),
    "parameter": _row(flow.Parameter, 0, number=COUNT, type=TYPE),
    "result": _row(flow.Result, 1, number=COUNT, type=TYPE),
    "kept": _row(flow.Saved, 1, tensor=TENSOR, type=TYPE, shape_only=FLAG),
    "list_new": _row(lists.NewList, 0, type=TYPE),
    "list_put": _row(lists.Put, range(2, 4)),
    "list_take": _row(lists.Take, range(2, 4), type=TYPE, optional=FLAG),
    "list_add": _row(lists.AddLists, 2),
    "list_unstack": _row(lists.Unstack, 1),
    "list_stack": _row(lists.Stack, _SOME, count=SIZE, element=TYPE),
    "list_join": _row(lists.Join, _SOME, count=SIZE, element=TYPE),
    "list_lengths": _row(lists.Lengths, _SOME, count=SIZE),
    "list_divide": _row(lists.Divide, _SOME),
    "list_bounded": _row(lists.Bounded, _SOME),
    # Images and signals
    "decode_image": _row(codecs.Decode, 1, channels=COUNT, dtype=DTYPE, animates=FLAG),
    "encode_image": _row(
        codecs.Encode, 1, format=one_of("PNG", "JPEG"), level=INT, progressive=FLAG, optimize=FLAG,
        subsample=FLAG),
    "resize_taps": _row(
        resizing.Taps, 0, method=one_of("bilinear", "nearest", "bicubic", "area"),
        alignment=one_of("first", "corners", "edges"), old=SIZE, new=SIZE, weights=FLAG),
    "fourier": _row(
        fourier.Fourier, 1, direction=one_of("forward", "backward", "from_real", "to_real"),
        length=SIZE),
    # The user's machine
    "print": _row(effects.Printer, _ANY, template=TEMPLATE, edge=INT, to_stdout=FLAG, most=INT),
    "read_file": _row(effects.ReadFile, 1, power="reads files"),
    "write_file": _row(effects.FileWriter, 2, power="writes files"),
    "custom_kernel": _row(
        custom.CustomOp, _SOME, power="runs native code", source=TEXT, function=IDENTIFIER,
        defined_at=TEXT, shape=FORMULA, dtype=optional(DTYPE), arguments=_RULE, global_size=_RULE,
        local_size=_RULE, derivative=Kind(None), cost=_RULE, batched=AXES),
}
# fmt: on

NAMES = {row.meaning: name for name, row in ROWS.items()}
