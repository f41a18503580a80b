"""Arithmetic on symbolic numbers while a trace runs: more of it, and faster."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from dataflow.support import switches
from dataflow.torch import internals
from dataflow.torch.capture.patches import on_this_thread, patched
from dataflow.torch.capture.recorder import Recorder
from dataflow.torch.capture.traced import Traced
from dataflow.torch.symbols import fixed

_SYMBOLIC_FORMS = "acos asin atan cos cosh log2 sin sinh sqrt tan tanh"
_log2 = internals.symbolic_function("log2")


def _log(x: Any, base: Any = math.e) -> Any:
    return _log2(torch.sym_float(x)) / math.log2(base)


_MATH: dict[str, Callable[..., Any]] = {
    **{
        name: lambda x, name=name: internals.symbolic_function(name)(torch.sym_float(x))
        for name in _SYMBOLIC_FORMS.split()
    },
    "exp": lambda x: math.e ** torch.sym_float(x),
    "pow": lambda x, y: torch.sym_float(x) ** torch.sym_float(y),
    "fabs": lambda x: abs(torch.sym_float(x)),
    "log": _log,
    "log10": partial(_log, base=10),
}


def _either(plain: Callable[..., Any], symbolic: Callable[..., Any]) -> Callable[..., Any]:
    def function(*given: Any) -> Any:
        numbers = [x.item() if type(x) is Traced else x for x in given]
        varies = any(
            type(x) in (torch.SymInt, torch.SymFloat) and fixed(x) is None for x in numbers
        )
        return symbolic(*numbers) if varies else plain(*numbers)

    return function


def _test(recorder: Recorder, name: str, number: Any) -> Any:
    """SymPy takes each symbol to be finite, so the test is made on the tensor that it came from."""
    if (holder := recorder.scalars.holder(number)) is not None:
        return getattr(torch, name)(recorder.tensor_at(holder)).item()
    return getattr(np, name)(float(number)).item()


def _power(base: Any, exponent: Any) -> Any:
    """PyTorch's own refuses a negative base, even to square it."""
    if not isinstance(exponent, int | float | torch.SymInt | torch.SymFloat):
        return NotImplemented
    return base.__float_pow__(exponent)


@contextmanager
def symbolic_arithmetic(recorder: Recorder) -> Iterator[None]:
    """`math`'s own functions ask for a float, which would fix a step count in the trace."""
    with ExitStack() as stack:
        tests = {x: partial(_test, recorder, x) for x in ("isfinite", "isinf", "isnan")}
        for name, symbolic in (_MATH | tests).items():
            stack.enter_context(patched(math, name, _either(getattr(math, name), symbolic)))
        stack.enter_context(patched(torch.SymFloat, "__pow__", _power))
        # Each layer, and each parameter's update, repeats the last one's arithmetic on symbols.
        for kind, names in (
            internals.PURE_METHODS.items() if switches.enabled("trace_memos") else ()
        ):
            for name in names:
                method = internals.remembered(getattr(kind, name), recorder.numbers.environment)
                stack.enter_context(patched(kind, name, method))
        yield


def symbolic_momentum() -> AbstractContextManager[None]:
    return patched(torch, "batch_norm", on_this_thread(torch.batch_norm, _batch_norm))


def _batch_norm(original: Any, *args: Any, **kwargs: Any) -> Any:
    """The operator would fix a momentum that changes, as that of a cumulative average does."""
    if len(args) < 7 or not isinstance(args[6], torch.SymFloat):
        return original(*args, **kwargs)
    x, weight, bias, mean, variance, is_training, momentum, *rest = args
    if not is_training or mean is None:
        return original(*args[:6], 0.0, *rest, **kwargs)
    latest = torch.zeros_like(mean), torch.zeros_like(variance)
    result = original(x, weight, bias, *latest, True, 1.0, *rest, **kwargs)
    # As with the operator's own writes, autograd must not count these.
    for running, new in zip((mean.data, variance.data), latest, strict=True):
        running.copy_(running * (1 - momentum) + new * momentum)
    return result
