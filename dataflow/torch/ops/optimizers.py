"""The operators on lists of tensors that optimisers use. Each becomes plain elementwise chains."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from dataflow import dtypes
from dataflow.core.tensor import Tensor
from dataflow.primitives import elementwise as each
from dataflow.primitives.elementwise import select
from dataflow.torch.ops import creation, elementwise, reductions
from dataflow.torch.ops.elementwise import equals, is_number, lerp, scaled, truncated
from dataflow.torch.ops.shapes import reshaped
from dataflow.torch.registry import CONVERTERS, Call, converts

Tensors = Sequence[Tensor]


def _for_each(name: str, build: Callable[..., Tensor]) -> None:
    @converts(f"_foreach_{name}")
    def convert(call: Call, *arguments: Any, **keywords: Any) -> list[Tensor]:
        return [
            build(
                replace(call, result=result, member=member),
                *(x[member] if isinstance(x, list) else x for x in arguments),
                **keywords,
            )
            for member, result in enumerate(call.result)
        ]


def _with_value(build: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def convert(call: Call, x: Tensor, a: Tensor, b: Tensor, value: Any) -> Tensor:
        is_vector = isinstance(value, Tensor) and value._type.rank
        return build(call, x, a, b, value=value[call.member] if is_vector else value)

    return convert


def _sum_of_powers(call: Call, x: Tensor, order: Any, dtype: Any = None) -> Tensor:
    powers = elementwise.power(call, abs(call.operand(x)), order)
    return reductions.reduced(each.add, powers, None, False)


_SAME_NAME = """
    abs acos add asin atan ceil clamp_max clamp_min cos cosh div erf erfc exp expm1 floor lerp
    lgamma log log10 log1p log2 maximum minimum mul neg pow reciprocal round rsqrt sigmoid sign sin
    sinh sqrt sub tan tanh trunc
"""
for _name in _SAME_NAME.split():
    _for_each(_name, CONVERTERS[f"aten::{_name}"].build)
_for_each("addcdiv", _with_value(elementwise.addcdiv))
_for_each("addcmul", _with_value(elementwise.addcmul))
_for_each("clone", lambda call, x: x)
_for_each("copy", creation.copy)
_for_each("frac", lambda call, x: x - truncated(x))
_for_each("max", CONVERTERS["aten::amax"].build)
_for_each("norm", lambda call, x, order, dtype=None: reductions.vector_norm(call, x, order))
_for_each("powsum", _sum_of_powers)
_for_each("zero", creation.zeros)


def _fused(name: str, update: Callable[..., list[Tensor]]) -> None:
    """`update` takes one weight, its gradient and its state, and gives the weight and the state."""

    @converts(name)
    def convert(
        call: Call,
        weights: Tensors,
        grads: Tensors,
        *state: Tensors,
        maximize: bool,
        grad_scale: Tensor | None = None,
        found_inf: Tensor | None = None,
        **settings: Any,
    ) -> list[list[Tensor]]:
        results: list[list[Tensor]] = [[] for _ in call.result]
        for member, example in enumerate(call.result[0]):
            one = replace(call, result=example)
            old: list[Any] = [
                one.operand(x[member]) if x else None for x in (weights, grads, *state)
            ]
            weight, grad, *held = old
            grad = grad if grad_scale is None else grad / reshaped(one.operand(grad_scale), ())
            weight, *held = update(one, weight, -grad if maximize else grad, *held, **settings)
            for result, before, after in zip(results, old, (weight, grad, *held), strict=False):
                if before is not None and found_inf is not None:
                    after = select(equals(reshaped(found_inf, ()), 1), before, after)
                result += [] if before is None else [after]
        return results


def _decayed(call: Call, grad: Tensor, weight: Tensor, decay: Any) -> Tensor:
    return grad if is_number(decay, 0) else grad + scaled(call, weight, decay)


def _rate(call: Call, lr: Any) -> Tensor:
    return reshaped(call.operand(lr), ())


def _bias_correction(call: Call, beta: Any, step: Tensor) -> Tensor:
    """`1 - beta**step`, in a form that needs no float64 to be accurate."""
    logarithm = call.operand(each.log(call.operand(beta, dtypes.float64)))
    return -each.expm1(reshaped(step, ()) * logarithm)


def _adam(
    call: Call,
    weight: Tensor,
    grad: Tensor,
    mean: Tensor,
    square: Tensor,
    largest: Tensor | None,
    step: Tensor,
    *,
    lr: Any,
    beta1: Any,
    beta2: Any,
    weight_decay: Any,
    eps: Any,
    amsgrad: bool,
) -> list[Any]:
    grad = _decayed(call, grad, weight, weight_decay)
    mean = lerp(call, mean, grad, 1 - beta1)
    divisor = square = scaled(call, square, beta2) + scaled(call, grad, 1 - beta2) * grad
    if amsgrad and largest is not None:
        divisor = largest = each.maximum(largest, square)
    root = each.sqrt(divisor) / each.sqrt(_bias_correction(call, beta2, step)) + call.operand(eps)
    size = _rate(call, lr) / _bias_correction(call, beta1, step)
    return [weight - size * mean / root, mean, square, largest]


def _adamw(
    call: Call, weight: Tensor, *others: Any, lr: Any, weight_decay: Any, **settings: Any
) -> list[Any]:
    if not is_number(weight_decay, 0):
        weight = weight * (1 - scaled(call, _rate(call, lr), weight_decay))
    return _adam(call, weight, *others, lr=lr, weight_decay=0, **settings)


def _sgd(
    call: Call,
    weight: Tensor,
    grad: Tensor,
    velocity: Tensor | None,
    *,
    weight_decay: Any,
    momentum: Any,
    lr: Any,
    dampening: Any,
    nesterov: bool,
    is_first_step: bool,
) -> list[Any]:
    grad = _decayed(call, grad, weight, weight_decay)
    if velocity is not None:
        kept = scaled(call, velocity, momentum)
        velocity = grad if is_first_step else kept + scaled(call, grad, 1 - dampening)
        grad = grad + scaled(call, velocity, momentum) if nesterov else velocity
    return [weight - _rate(call, lr) * grad, velocity]


def _adagrad(
    call: Call,
    weight: Tensor,
    grad: Tensor,
    total: Tensor,
    step: Tensor,
    *,
    lr: Any,
    lr_decay: Any,
    weight_decay: Any,
    eps: Any,
) -> list[Any]:
    grad = _decayed(call, grad, weight, weight_decay)
    total = total + grad * grad
    size = _rate(call, lr) / (1 + scaled(call, reshaped(step, ()) - 1, lr_decay))
    return [weight - size * grad / (each.sqrt(total) + call.operand(eps)), total, step]


_fused("_fused_adam", _adam)
_fused("_fused_adamw", _adamw)
_fused("_fused_sgd", _sgd)
_fused("_fused_adagrad", _adagrad)
