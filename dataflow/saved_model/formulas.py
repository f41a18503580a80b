"""A custom kernel's rules, as arithmetic on its inputs' sizes that a file can hold.

A rule is a Python function. It is called once, with a symbol for each size that varies, and what
it does with the symbols is recorded.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NoReturn

import numpy as np
from msgspec import Meta

from dataflow.core.shapes import Shape
from dataflow.saved_model.records import Record
from dataflow.support.stored import Count, Int

_LONGEST = 1000


def _same(a: Any, b: Any) -> Any:
    if a == b:
        return a
    raise ValueError(f"The sizes {a} and {b} must be equal.")


_STEPS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "ceil": math.ceil,
    "floor": math.floor,
    "same": _same,
}


class Step(Record, frozen=True, array_like=True):
    """A "number", the "size" of an input and an axis, or arithmetic on earlier steps."""

    op: str
    operands: Annotated[tuple[Int | float, ...], Meta(min_length=1, max_length=2)]


class Formula(Record, frozen=True):
    steps: Annotated[tuple[Step, ...], Meta(max_length=_LONGEST)]
    results: Annotated[tuple[Count, ...], Meta(max_length=_LONGEST)] | Count

    def __call__(self, *shapes: Shape) -> Any:
        values: list[Any] = []
        for step in self.steps:
            at: Any = step.operands
            if step.op == "number":
                values.append(at[0])
            elif step.op == "size":
                values.append(shapes[at[0]][at[1]])
            else:
                values.append(_STEPS[step.op](*(values[x] for x in at)))
            if isinstance(values[-1], int) and abs(values[-1]) >= 2**63:
                raise OverflowError("A size is too large.")
        if isinstance(self.results, int):
            return values[self.results]
        return [values[x] for x in self.results]


class _Symbol:
    def __init__(self, steps: list[Step], op: str, *operands: Any) -> None:
        self.steps, self.position = steps, len(steps)
        steps.append(Step(op, operands))

    def _step(self, op: str, *operands: Any) -> _Symbol:
        return _Symbol(self.steps, op, *(_position(self.steps, x) for x in operands))

    def _refuse(self, *others: Any) -> NoReturn:
        raise TypeError("it tests or converts a size that varies")

    __lt__ = __le__ = __gt__ = __ge__ = __bool__ = __index__ = __float__ = _refuse

    def __eq__(self, other: object) -> bool:
        """A rule may check that two sizes agree. The formula then checks it too."""
        if not isinstance(other, _Symbol):
            self._refuse()
        self._step("same", self, other)
        return True

    def __neg__(self) -> _Symbol:
        return self._step("-", 0, self)

    def __ceil__(self) -> _Symbol:
        return self._step("ceil", self)

    def __floor__(self) -> _Symbol:
        return self._step("floor", self)


for _op in ("+", "-", "*", "/", "//", "%"):
    _name = _STEPS[_op].__name__
    setattr(_Symbol, f"__{_name}__", lambda a, b, op=_op: a._step(op, a, b))
    setattr(_Symbol, f"__r{_name}__", lambda a, b, op=_op: a._step(op, b, a))


def _position(steps: list[Step], value: Any) -> int:
    if isinstance(value, _Symbol):
        return value.position
    number = float(value) if isinstance(value, float | np.floating) else int(value)
    if not math.isfinite(number):
        raise ValueError(f"it gives {number}")
    return _Symbol(steps, "number", number).position


def traced(rule: Any, shapes: Sequence[Shape]) -> Formula:
    """Raises whatever the rule does, if that cannot be recorded. A rule may also be a constant."""
    if None in shapes:
        raise ValueError("an input's rank is unknown")
    steps: list[Step] = []
    symbolic = [
        tuple(_Symbol(steps, "size", at, axis) if n is None else n for axis, n in enumerate(shape))
        for at, shape in enumerate(shapes)
    ]
    given = rule(*symbolic) if callable(rule) else rule
    is_listed = isinstance(given, list | tuple | np.ndarray)
    results = tuple(_position(steps, x) for x in (given if is_listed else [given]))
    if len(steps) > _LONGEST:
        raise ValueError(f"it takes more than {_LONGEST} steps")
    return Formula(tuple(steps), results if is_listed else results[0])
