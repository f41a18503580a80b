"""C expressions of one work-item, for the indices of the tile IR. Whatever is an int is folded."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from typing import TypeAlias

# C's order, with the tightest first.
_PRECEDENCE = {"*": 1, "/": 1, "%": 1, "+": 2, "-": 2, "<": 3, "<=": 3, "==": 4, "&&": 6}
_PRECEDENCE |= dict.fromkeys(_BITWISE := ("^", "&", "<<"), 5)
_TERNARY = 7


@dataclass(frozen=True)
class Scalar:
    """Indices are unsigned. So one comparison tests both ends of a range, and division is cheap."""

    text: str
    precedence: int = 0

    def __str__(self) -> str:
        return self.text

    def __add__(self, other: Value) -> Value:
        if isinstance(other, int) and other <= 0:
            return self - -other
        return _binary(self, "+", other)

    def __radd__(self, other: int) -> Value:
        return self + other

    def __sub__(self, other: Value) -> Value:
        return self if other == 0 else _binary(self, "-", other)

    def __rsub__(self, other: int) -> Value:
        return _binary(other, "-", self)

    def __mul__(self, other: Value) -> Value:
        return 0 if other == 0 else self if other == 1 else _binary(self, "*", other)

    def __rmul__(self, other: int) -> Value:
        return self * other

    def __floordiv__(self, other: Value) -> Value:
        return self if other == 1 else _binary(self, "/", other)

    def __rfloordiv__(self, other: int) -> Value:
        return other and _binary(other, "/", self)

    def __mod__(self, other: Value) -> Value:
        return 0 if other == 1 else _binary(self, "%", other)

    def __rmod__(self, other: int) -> Value:
        return other and _binary(other, "%", self)

    def __xor__(self, other: Value) -> Value:
        return self if other == 0 else _binary(self, "^", other)

    def __rxor__(self, other: int) -> Value:
        return self ^ other

    def __and__(self, other: Value) -> Value:
        return _binary(self, "&", other)

    def __rlshift__(self, other: int) -> Value:
        return _binary(other, "<<", self)


# A condition that is known is 0 or 1.
Value: TypeAlias = Scalar | int


def below(value: Value, limit: Value) -> Value:
    if isinstance(value, int) and isinstance(limit, int):
        return int(0 <= value < limit)
    return _binary(value, "<", limit)


def equal(a: Value, b: Value) -> Value:
    return int(a == b) if isinstance(a, int) and isinstance(b, int) else _binary(a, "==", b)


def all_of(*conditions: Value) -> Value:
    open = [x for x in dict.fromkeys(conditions) if x != 1]
    return 0 if 0 in open else reduce(lambda a, b: _binary(a, "&&", b), open) if open else 1


def choose(condition: Value, a: Value, b: Value) -> Value:
    if isinstance(condition, int):
        return a if condition else b
    parts = (_operand(x, _TERNARY - 1) for x in (condition, a, b))
    return Scalar("{} ? {} : {}".format(*parts), _TERNARY)


def least(a: Value, b: Value) -> Value:
    return choose(below(a, b), a, b)


def parts(size: Value, part: Value) -> Value:
    """How many parts of this size cover `size`."""
    return (size + (part - 1)) // part


def _binary(a: Value, operator: str, b: Value) -> Scalar:
    precedence = _PRECEDENCE[operator]
    # Few readers remember where these stand.
    left, right = (0, 0) if operator in _BITWISE else (precedence, precedence - 1)
    return Scalar(f"{_operand(a, left)} {operator} {_operand(b, right)}", precedence)


def _operand(value: Value, loosest: int) -> str:
    return f"({value})" if isinstance(value, Scalar) and value.precedence > loosest else str(value)
