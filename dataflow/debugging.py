"""Checks and printing.

A check that fails raises InvalidArgumentError, and its run changes no variable. A check or a print
happens only in a run that fetches it or has it among its control dependencies, but outside branches
and loops a comparison of constants or known sizes fails while building.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dataflow.api.namespaces import publish
from dataflow.core.shapes import Size, plain_sizes
from dataflow.core.sparse import IndexedSlices
from dataflow.core.tensor import Operation, Tensor
from dataflow.dtypes import finfo
from dataflow.errors import BadTypeError, BadValueError
from dataflow.flow.effects import Printer, act
from dataflow.ir.evaluator import evaluate_primitive
from dataflow.ops import math
from dataflow.ops.arrays import rank as rank_of
from dataflow.ops.complex_numbers import real_type
from dataflow.ops.composite import composite, graph_of
from dataflow.ops.control import ensure_shape, group, identity
from dataflow.ops.creation import convert_to_tensor, convert_together
from dataflow.ops.math import is_finite, is_inf, is_nan
from dataflow.ops.sizes import as_int, partly_known
from dataflow.primitives.assertions import CheckEach, CheckTrue, finite
from dataflow.primitives.elementwise import Elementwise
from dataflow.primitives.movement import sizes_of
from dataflow.support.formatting import Template

__all__ = [
    "Assert",
    "assert_all_finite",
    "assert_equal",
    "assert_greater",
    "assert_greater_equal",
    "assert_less",
    "assert_less_equal",
    "assert_near",
    "assert_negative",
    "assert_non_negative",
    "assert_non_positive",
    "assert_none_equal",
    "assert_positive",
    "assert_rank",
    "assert_rank_at_least",
    "assert_shapes",
    "check_numerics",
    "is_finite",
    "is_inf",
    "is_nan",
]

_SHOWN = 3


@composite("CheckNumerics")
def check_numerics(tensor: Any, message: str, name: str | None = None) -> Tensor:
    """`tensor`, unless it holds a NaN or an infinity. Its gradient is checked too."""
    return finite(convert_to_tensor(tensor), str(message))


@composite("VerifyFinite", x="t", message="msg")
def assert_all_finite(t: Any = None, msg: str = "", name: str | None = None) -> Tensor:
    """`check_numerics`, by another name."""
    return check_numerics(t, msg)


@composite("Assert")
def Assert(
    condition: Any, data: Sequence[Any], summarize: int | None = None, name: str | None = None
) -> Operation:
    """An op that fails unless `condition` holds, and then shows `data`: strings and tensors.

    It shows `summarize` elements from each end of an axis; by default 3, and with -1 all.
    """
    listed = data if isinstance(data, list | tuple) else [data]
    template, values = _template(["Assertion failed:", *listed], " ")
    return CheckTrue(template, _count(summarize))(convert_to_tensor(condition), *values).op


def _count(summarize: Any) -> int:
    return _SHOWN if summarize is None else as_int(summarize)


def _require(
    holds: Tensor, rule: str, values: Sequence[Tensor], data: Any, summarize: Any, message: Any
) -> Operation:
    if holds.graph._scope.body is None:
        _fail_if_known(holds, rule, values, message)
    if data is not None or isinstance(message, Tensor):
        shown = [f"{rule} does not hold for", *values] if data is None else list(data)
        return Assert(holds, [message, *shown] if message is not None else shown, summarize)
    return CheckEach(_complaint(rule, message), _count(summarize))(holds, *values).op


def _complaint(rule: str, message: Any) -> str:
    opening = "" if isinstance(message, Tensor) else message or ""
    return f"{opening} The condition {rule} does not hold.".lstrip()


def _fail_if_known(holds: Tensor, rule: str, values: Sequence[Tensor], message: Any) -> None:
    """Scripts build such checks and never run them, since TensorFlow's fail at once."""
    operands, shown = _known(holds.op.inputs), _known(values)
    if operands and shown and isinstance(holds.op._primitive, Elementwise):
        outcome = evaluate_primitive(holds.op._primitive, holds._type, operands)
        CheckEach(_complaint(rule, message), _SHOWN).evaluate(outcome, *shown)


def _known(tensors: Sequence[Tensor]) -> list[np.ndarray] | None:
    found = [partly_known(x, folds=False) for x in tensors]
    arrays = [x[0] for x in found if x and x[1].all()]
    return arrays if len(arrays) == len(tensors) else None


def _comparison(public: str, sign: str, compare: Callable[..., Tensor]) -> Any:
    def op(
        x: Any,
        y: Any,
        data: Any = None,
        summarize: int | None = None,
        message: Any = None,
        name: str | None = None,
    ) -> Operation:
        pair = convert_together(x, y)
        return _require(compare(*pair), f"x {sign} y", pair, data, summarize, message)

    op.__name__ = op.__qualname__ = public
    op.__doc__ = (
        f"An op that fails unless `x {sign} y` everywhere, and shows `data`, or else where."
    )
    return composite(public)(op)


def _sign_check(public: str, sign: str, compare: Callable[..., Tensor]) -> Any:
    def op(
        x: Any,
        data: Any = None,
        summarize: int | None = None,
        message: Any = None,
        name: str | None = None,
    ) -> Operation:
        x = convert_to_tensor(x)
        return _require(compare(x, 0), f"x {sign} 0", [x], data, summarize, message)

    op.__name__ = op.__qualname__ = public
    op.__doc__ = (
        f"An op that fails unless `x {sign} 0` everywhere, and shows `data`, or else where."
    )
    return composite(public)(op)


assert_equal = _comparison("assert_equal", "==", math.equal)
assert_none_equal = _comparison("assert_none_equal", "!=", math.not_equal)
assert_less = _comparison("assert_less", "<", math.less)
assert_less_equal = _comparison("assert_less_equal", "<=", math.less_equal)
assert_greater = _comparison("assert_greater", ">", math.greater)
assert_greater_equal = _comparison("assert_greater_equal", ">=", math.greater_equal)
assert_positive = _sign_check("assert_positive", ">", math.greater)
assert_non_negative = _sign_check("assert_non_negative", ">=", math.greater_equal)
assert_negative = _sign_check("assert_negative", "<", math.less)
assert_non_positive = _sign_check("assert_non_positive", "<=", math.less_equal)


@composite("assert_near")
def assert_near(
    x: Any,
    y: Any,
    rtol: Any = None,
    atol: Any = None,
    data: Any = None,
    summarize: int | None = None,
    message: Any = None,
    name: str | None = None,
) -> Operation:
    """An op that fails unless `|x - y| <= atol + rtol * |y|`. Each is 10 epsilons by default."""
    x, y = convert_together(x, y)
    if not real_type(x.dtype).is_floating:
        raise BadTypeError(f"It takes floats, not {x.dtype}. Use assert_equal.")
    default = 10 * float(finfo(x.dtype).eps)
    rtol, atol = (default if tolerance is None else tolerance for tolerance in (rtol, atol))
    holds = abs(x - y) <= atol + rtol * abs(y)
    return _require(holds, "|x - y| <= atol + rtol * |y|", [x, y], data, summarize, message)


def _rank_check(public: str, words: str, compare: Callable[..., Any]) -> Any:
    def op(
        x: Any,
        rank: int,
        data: Any = None,
        summarize: int | None = None,
        message: str | None = None,
        name: str | None = None,
    ) -> Operation:
        x, wanted = convert_to_tensor(x), as_int(rank)
        complaint = f"{message or ''} '{x.name}' must have rank {words}{wanted}, not".lstrip()
        if x.ndim is not None and not compare(x.ndim, wanted):
            raise BadValueError(f"{complaint} {x.ndim}.")
        found = rank_of(x)
        holds = found >= wanted if words else math.equal(found, wanted)
        return Assert(holds, [complaint, found] if data is None else data, summarize)

    op.__name__ = op.__qualname__ = public
    op.__doc__ = f"An op that fails unless `x` has {words}`rank` axes. A known rank fails at once."
    return composite(public)(op)


assert_rank = _rank_check("assert_rank", "", int.__eq__)
assert_rank_at_least = _rank_check("assert_rank_at_least", "at least ", int.__ge__)


def assert_shapes(
    shapes: Iterable[tuple[Any, Iterable[Any]]],
    data: Any = None,
    summarize: int | None = None,
    message: str | None = None,
    name: str | None = None,
) -> Operation:
    """An op that fails unless each tensor has its shape, as in `[(x, "NC"), (y, ["N", 10])]`.

    A size is a number, None or "." for any, or a symbol that stands for one size throughout. A
    shape that begins with `...` or "*" allows more axes before. What is known fails at once.
    """
    pairs = list(shapes.items() if isinstance(shapes, Mapping) else shapes)
    return _assert_shapes(
        [x for x, _ in pairs], [plain_sizes(s) for _, s in pairs], data, summarize, message, name
    )


def _shape_checks(
    tensors: list[Any], shapes: list[Any], data: Any, summarize: Any, message: Any, name: Any = None
) -> Operation:
    bound: dict[Any, Size] = {}
    checks = []
    for x, shape in zip(map(convert_to_tensor, tensors), map(list, shapes), strict=True):
        is_open = shape[:1] in ([...], ["*"])
        wanted = shape[is_open:]
        sizes = sizes_of(x if is_open else ensure_shape(x, [None] * len(wanted)))
        if len(sizes) < len(wanted):
            raise BadValueError(f"'{x.name}' has fewer than {len(wanted)} axes.")
        for axis, symbol in enumerate(wanted, len(sizes) - len(wanted)):
            if symbol is None or symbol == ".":
                continue
            size = sizes[axis]
            other = int(symbol) if str(symbol).isdecimal() else bound.setdefault(symbol, size)
            words = [f"{message or ''} Axis {axis} of '{x.name}' has size".lstrip(), size]
            words += [f"but {symbol!r} is", other]
            if isinstance(size, Tensor) or isinstance(other, Tensor):
                checks.append(Assert(math.equal(size, other), data or words, summarize))
            elif size != other:
                raise BadValueError(" ".join(map(str, words)) + ".")
    return group(checks)


_shape_checks.__name__ = "assert_shapes"
_assert_shapes = composite("assert_shapes")(_shape_checks)


@composite("PrintV2")
def print(
    *inputs: Any,
    output_stream: Any = None,
    summarize: int | None = None,
    sep: str = " ",
    end: str = "\n",
    name: str | None = None,
) -> Operation:
    """An op that prints tensors, other values, and lists and dicts of them.

    It prints whole tensors, once, in the user's own process, under any strategy. `output_stream`
    is `sys.stderr`, the default, or `sys.stdout`. `summarize` is as for `Assert`.
    """
    to_stdout = output_stream is not None and output_stream in (sys.stdout, sys.__stdout__)
    if not to_stdout and output_stream not in (None, sys.stderr, sys.__stderr__):
        raise BadValueError(f"It prints to sys.stdout or sys.stderr, not to {output_stream!r:.80}.")
    template, values = _template(inputs, sep)
    with graph_of(values).as_default():
        return act(Printer((*template, end), _count(summarize), to_stdout), values)


@composite("Print")
def Print(
    input_: Any,
    data: Sequence[Any],
    message: str | None = None,
    first_n: int | None = None,
    summarize: int | None = None,
    name: str | None = None,
) -> Tensor:
    """`input_`, which prints `message` and `data` to standard error the first `first_n` times."""
    x = convert_to_tensor(input_)
    template, values = _template(data if isinstance(data, list | tuple) else [data], " ")
    most = -1 if first_n is None else as_int(first_n)
    printer = Printer((message or "", *template, "\n"), _count(summarize), most=most)
    with x.graph.control_dependencies([act(printer, values)]):
        return identity(x)


def _template(items: Iterable[Any], separator: str) -> tuple[Template, list[Tensor]]:
    pieces = list(_joined(items, separator, str))
    template = tuple(None if isinstance(x, Tensor) else x for x in pieces)
    return template, [x for x in pieces if isinstance(x, Tensor)]


def _joined(items: Iterable[Any], separator: str, as_text: Any) -> Iterator[str | Tensor]:
    for number, item in enumerate(items):
        yield from [separator] * bool(number)
        if isinstance(item, Tensor | IndexedSlices):
            yield convert_to_tensor(item)
        elif isinstance(item, Mapping):
            yield "{"
            for at, (key, value) in enumerate(item.items()):
                yield from (f"{', ' * bool(at)}{key!r}: ", *_joined([value], "", repr))
            yield "}"
        elif isinstance(item, list | tuple):
            opening, closing = "[]" if isinstance(item, list) else "()"
            yield from (opening, *_joined(item, ", ", repr), closing)
        else:
            yield as_text(item)


publish(__name__)
