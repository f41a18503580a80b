"""Operators of our own, which stand in a trace for what PyTorch would break up or do a CPU's way.

One is a function of our tensors. PyTorch knows only the shapes of its results, and that its
backward operator gives the gradients. That has a backward operator in turn, to any order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import torch

from dataflow.core.tensor import Tensor
from dataflow.torch.ops.nn.gradients import applied, pulled_back
from dataflow.torch.registry import Call, converts

_LIBRARY = torch.library.Library("dataflow", "FRAGMENT")


@dataclass(frozen=True)
class _Derivative:
    """A function, pulled back once for each mask.

    A mask has a "1" for each operand whose gradient is wanted. Those gradients are the results, and
    the earlier results' gradients are further operands.
    """

    function: Callable[..., Sequence[Tensor]]
    attributes: tuple[Any, ...]
    masks: tuple[str, ...] = ()

    def __call__(self, *operands: Any) -> Sequence[Any]:
        if not self.masks:
            return self.function(*operands, *self.attributes)
        inner, wanted = replace(self, masks=self.masks[:-1]), _flags(self.masks[-1])
        given, grads = operands[: len(wanted)], operands[len(wanted) :]
        return list(compress(pulled_back(inner, *given, grads=grads, wanted=wanted), wanted))


def _flags(mask: str) -> list[bool]:
    return [digit == "1" for digit in mask]


class WholeOperator:
    """`function` takes the operands, any of which may be None, and then the attributes.

    `attributes` is their part of the schema. `examples` takes the same, as PyTorch's tensors, and
    gives empty tensors like the results.
    """

    def __init__(
        self,
        name: str,
        attributes: str,
        function: Callable[..., Sequence[Tensor]],
        examples: Callable[..., Sequence[torch.Tensor]],
    ) -> None:
        def fake(operands: Sequence[Any], masks: str, *how: Any) -> list[torch.Tensor]:
            if not masks:
                return list(examples(*operands, *how))
            return [torch.empty_like(x) for x in compress(operands, _flags(masks.split()[-1]))]

        def convert(call: Call, operands: Sequence[Any], masks: str, *how: Any) -> Any:
            fixed = tuple(tuple(x) if isinstance(x, list) else x for x in how)
            derivative = _Derivative(function, fixed, tuple(masks.split()))
            # Only by the very operands that it was given is the forward call found again.
            return derivative(*operands) if masks else applied(derivative, *operands)

        self._names = name, f"{name}_backward"
        for each in self._names:
            _LIBRARY.define(f"{each}(Tensor?[] operands, str masks, {attributes}) -> Tensor[]")
            torch.library.register_fake(f"dataflow::{each}", fake, lib=_LIBRARY)
            converts(f"dataflow::{each}")(convert)

    def __call__(self, operands: Sequence[torch.Tensor | None], *attributes: Any) -> Any:
        return _Traced.apply(self._names, "", attributes, *operands)


class _Traced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, names: Sequence[str], masks: str, how: Any, *operands: Any) -> Any:
        ctx.arguments = names, masks, how
        ctx.save_for_backward(*operands)
        operator = getattr(torch.ops.dataflow, names[bool(masks)]).default
        return tuple(operator(list(operands), masks, *how))

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        (names, masks, how), wanted = ctx.arguments, ctx.needs_input_grad[3:]
        mask = "".join(str(int(flag)) for flag in wanted)
        found = iter(_Traced.apply(names, f"{masks} {mask}", how, *ctx.saved_tensors, *grads))
        return None, None, None, *(next(found) if flag else None for flag in wanted)
