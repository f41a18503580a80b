"""The rule for each primitive.

A rule takes the writer, the primitive with its tensors replaced by values, and the operands. Its
result is cast to the op's type. It raises UnexportableError for a use that it cannot express.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from dataflow.onnx.exporting.writer import Value, working_type
from dataflow.primitives.base import Primitive

Rule = TypeVar("Rule", bound=Callable[..., Value])

RULES: dict[type[Primitive], Callable[..., Value]] = {}


def rule(*kinds: type[Primitive]) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(kinds, function))
        return function

    return register


def working(x: Value, moves: bool = False) -> Value:
    return x.cast(working_type(x.dtype, moves))
