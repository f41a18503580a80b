"""Learning rates that follow from the count of steps. Each is a scalar tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from dataflow import dtypes
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.ops.composite import composite
from dataflow.ops.creation import convert_to_tensor, convert_together
from dataflow.ops.math import cast, ceil, cos, exp, floor, log, maximum, minimum, where_v2
from dataflow.ops.precision import widened


def _operands(learning_rate: Any, global_step: Any, length: Any, *more: Any) -> list[Tensor]:
    """The rate, and the rest in its type. float16 cannot count steps."""
    if global_step is None:
        raise BadValueError("It needs a `global_step`: see df.train.get_or_create_global_step.")
    if not isinstance(length, Tensor) and not length > 0:
        raise BadValueError(f"The number of steps must be positive, not {length}.")
    rate = convert_to_tensor(learning_rate)
    rate = widened(rate) if rate.dtype.is_floating else cast(rate, dtypes.float32)
    return [rate, *(cast(value, rate.dtype) for value in (global_step, length, *more))]


def _periods(step: Tensor, length: Tensor, staircase: bool) -> Tensor:
    return floor(step / length) if staircase else step / length


def _half_cosine(progress: Tensor) -> Tensor:
    return (1 + cos(math.pi * progress)) / 2


@composite("ExponentialDecay")
def exponential_decay(
    learning_rate: Any,
    global_step: Any,
    decay_steps: Any,
    decay_rate: Any,
    staircase: bool = False,
    name: str | None = None,
) -> Tensor:
    """`learning_rate * decay_rate ** (global_step / decay_steps)`.

    With `staircase`, here and in the other schedules, that quotient is rounded down.
    """
    rate, step, length, factor = _operands(learning_rate, global_step, decay_steps, decay_rate)
    return rate * factor ** _periods(step, length, staircase)


@composite("NaturalExpDecay")
def natural_exp_decay(
    learning_rate: Any,
    global_step: Any,
    decay_steps: Any,
    decay_rate: Any,
    staircase: bool = False,
    name: str | None = None,
) -> Tensor:
    """`learning_rate * exp(-decay_rate * global_step / decay_steps)`."""
    rate, step, length, factor = _operands(learning_rate, global_step, decay_steps, decay_rate)
    return rate * exp(-factor * _periods(step, length, staircase))


@composite("InverseTimeDecay")
def inverse_time_decay(
    learning_rate: Any,
    global_step: Any,
    decay_steps: Any,
    decay_rate: Any,
    staircase: bool = False,
    name: str | None = None,
) -> Tensor:
    """`learning_rate / (1 + decay_rate * global_step / decay_steps)`."""
    rate, step, length, factor = _operands(learning_rate, global_step, decay_steps, decay_rate)
    return rate / (1 + factor * _periods(step, length, staircase))


@composite("PolynomialDecay")
def polynomial_decay(
    learning_rate: Any,
    global_step: Any,
    decay_steps: Any,
    end_learning_rate: Any = 0.0001,
    power: Any = 1.0,
    cycle: bool = False,
    name: str | None = None,
) -> Tensor:
    """A fall to `end_learning_rate` over `decay_steps`, as a power of the share that remains.

    It then stays there. With `cycle`, it aims for the next multiple of `decay_steps` instead.
    """
    rate, step, length, end, exponent = _operands(
        learning_rate, global_step, decay_steps, end_learning_rate, power
    )
    if cycle:
        length *= maximum(ceil(step / length), 1)
    return (rate - end) * (1 - minimum(step, length) / length) ** exponent + end


@composite("CosineDecay")
def cosine_decay(
    learning_rate: Any,
    global_step: Any,
    decay_steps: Any,
    alpha: Any = 0.0,
    name: str | None = None,
) -> Tensor:
    """A fall along half a cosine to `alpha * learning_rate` over `decay_steps`."""
    rate, step, length, least = _operands(learning_rate, global_step, decay_steps, alpha)
    return rate * ((1 - least) * _half_cosine(minimum(step, length) / length) + least)


@composite("SGDRDecay")
def cosine_decay_restarts(
    learning_rate: Any,
    global_step: Any,
    first_decay_steps: Any,
    t_mul: Any = 2.0,
    m_mul: Any = 1.0,
    alpha: Any = 0.0,
    name: str | None = None,
) -> Tensor:
    """Cosine falls, each `t_mul` times as long as the last and `m_mul` times as high."""
    rate, step, length, longer, lower, least = _operands(
        learning_rate, global_step, first_decay_steps, t_mul, m_mul, alpha
    )
    elapsed, is_steady = step / length, (longer <= 1) & (longer >= 1)

    def start(fall: Tensor) -> Tensor:
        return where_v2(is_steady, fall, (1 - longer**fall) / (1 - longer))

    # At a restart the logarithms may round either way, so the nearest one is tested directly.
    estimate = where_v2(is_steady, elapsed, log(1 - elapsed * (1 - longer)) / log(longer))
    nearest = floor(estimate + 0.5)
    fall = where_v2((start(nearest) - elapsed) * length < 0.01, nearest, nearest - 1)
    height = lower**fall * _half_cosine((elapsed - start(fall)) / longer**fall)
    return rate * ((1 - least) * height + least)


@composite("PiecewiseConstant")
def piecewise_constant(
    x: Any, boundaries: Sequence[Any], values: Sequence[Any], name: str | None = None
) -> Tensor:
    """`values[0]` while `x <= boundaries[0]`, then `values[1]` while `x <= boundaries[1]`, ..."""
    if len(values) != len(boundaries) + 1:
        raise BadValueError(
            f"{len(boundaries)} boundaries take {len(boundaries) + 1} values, not {len(values)}."
        )
    plain = [boundary for boundary in boundaries if not isinstance(boundary, Tensor)]
    if plain != sorted(plain):
        raise BadValueError(f"The boundaries must increase, but they are {plain}.")
    if any(isinstance(value, float) for value in values):
        values = [float(value) if isinstance(value, int) else value for value in values]
    step, (*earlier, result) = convert_to_tensor(x), convert_together(*values)
    for boundary, value in zip(boundaries[::-1], earlier[::-1], strict=True):
        limit = cast(boundary, step.dtype) if isinstance(boundary, Tensor) else boundary
        result = where_v2(step <= limit, value, result)
    return result


@composite("LinearWarmup")
def linear_warmup(
    learning_rate: Any,
    global_step: Any,
    warmup_steps: Any,
    initial_learning_rate: Any = 0.0,
    name: str | None = None,
) -> Tensor:
    """A rise from `initial_learning_rate` to `learning_rate` over `warmup_steps`.

    `learning_rate` may be another schedule. To begin that one's fall after the rise, give it
    `df.maximum(global_step - warmup_steps, 0)` as its step.
    """
    rate, step, length, first = _operands(
        learning_rate, global_step, warmup_steps, initial_learning_rate
    )
    return where_v2(step < length, first + (rate - first) * step / length, rate)
