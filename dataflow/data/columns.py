"""What the columns of a CSV file hold, and their values."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from dataflow import dtypes
from dataflow.dtypes import DType
from dataflow.errors import BadTypeError, InvalidArgumentError

_MISSING = frozenset(["", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "?"])
_MINUS = "\N{MINUS SIGN}"
_SIGN, _EXPONENT = f"[-+{_MINUS}]?", "(?:e[-+]?[0-9]+)?"
# The first that matches counts. "1.234" and "1,234" are a decimal in some countries, and
# thousands in others.
_KINDS = {
    "integer": "[0-9]+",
    "dotted": r"[1-9][0-9]{0,2}\.[0-9]{3}",
    "grouped": "[1-9][0-9]{0,2},[0-9]{3}",
    "point": rf"(?:[0-9]+\.[0-9]*|\.[0-9]+){_EXPONENT}",
    "comma": f"(?:[0-9]+,[0-9]*|,[0-9]+){_EXPONENT}",
    "float": f"[0-9]+{_EXPONENT}|inf|infinity|nan",
}
_NUMBER = re.compile(
    "|".join(f"(?P<{kind}>{_SIGN}(?:{pattern}))" for kind, pattern in _KINDS.items()),
    re.IGNORECASE | re.ASCII,
)
# With fewer characters and no exponent, a number fits both int64 and float32.
_SHORT = 19
# The least that would be rounded to infinity.
_OVERFLOWS = {dtypes.float16: 65520.0, dtypes.float32: 2.0**128 - 2.0**103, dtypes.float64: np.inf}


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


class Column:
    """What has been seen of one column: the first value of each kind, with where it is."""

    def __init__(self, name: str, asked: Any) -> None:
        self.name, self.asked = name, None if asked is None else dtypes.as_dtype(asked)
        self.seen: dict[str, str] = {}

    def note(self, text: str, where: str) -> None:
        if self.asked is dtypes.string:
            return
        match = _NUMBER.fullmatch(text)
        kind = str(match.lastgroup) if match else "missing" if text in _MISSING else "text"
        if kind != "text" and (self.asked or len(text) >= _SHORT or "e" in text.lower()):
            try:
                is_long = kind == "integer" and not self.asked
                value_of(text, self.asked or (dtypes.int64 if is_long else dtypes.float32), "", "")
            except InvalidArgumentError:
                kind = "unfit"
        if kind not in self.seen:
            self.seen[kind] = f"{text!r:.80} ({where})"

    def dtype(self, decimals: set[str], has_semicolons: bool) -> DType:
        """`decimals` are the marks, "point" and "comma", that the files surely use for decimals."""
        seen = self.seen
        numbers = [seen[kind] for kind in _KINDS if kind in seen]
        if self.asked is dtypes.string or ("text" in seen and not self.asked and not numbers):
            return dtypes.string
        point = seen.get("point") or seen.get("dotted")
        comma = seen.get("comma") or seen.get("grouped")
        # Spreadsheets part fields by semicolons where the comma marks decimals.
        marks = decimals & seen.keys() or decimals or {"comma" if has_semicolons else "point"}
        problem, advice = None, ""
        if "text" in seen:
            problem = f"holds the text {seen['text']}"
            problem += f" and the number {numbers[0]}" if numbers else ""
        elif "unfit" in seen:
            problem = f"has {seen['unfit']}, which {self.asked or 'int64 or float32'} cannot hold"
            advice = " give it another type in `dtypes`,"
        elif point and comma:
            problem = f"writes numbers both as {point} and as {comma}"
        elif "grouped" in seen and marks != {"comma"}:
            problem = f"has {seen['grouped']}, whose comma may mark decimals or thousands"
        elif "dotted" in seen and marks != {"point"} and not self.asked:
            problem = f"has {seen['dotted']}, whose point may mark decimals or thousands"
            advice = " say that it marks decimals by giving the column a type in `dtypes`,"
        if problem:
            raise InvalidArgumentError(
                f"The column {self.name!r} {problem}. Mend the file,{advice} leave the column out "
                f"of `columns`, or read it as text with dtypes={{{self.name!r}: df.string}}."
            )
        return self.asked or (dtypes.int64 if seen.keys() == {"integer"} else dtypes.float32)


def typed(columns: Sequence[Column], has_semicolons: bool) -> list[DType]:
    numeric = (column for column in columns if "text" not in column.seen)
    decimals = {kind for column in numeric for kind in column.seen.keys() & {"point", "comma"}}
    return [column.dtype(decimals, has_semicolons) for column in columns]


def value_of(text: str, dtype: DType, name: str, where: str) -> np.ndarray:
    if dtype is dtypes.string:
        return dtypes.to_array(text)
    plain = "nan" if text in _MISSING else text.replace(",", ".").replace(_MINUS, "-")
    try:
        if not dtype.is_floating and plain.lstrip("+-").isdigit():
            return dtypes.to_array(int(plain), dtype)
        number = float(plain)
        if dtype.is_floating and abs(number) >= _OVERFLOWS[dtype] and "inf" not in plain.lower():
            raise ValueError(text)
        return dtypes.to_array(number, dtype)
    except (ValueError, BadTypeError):
        raise InvalidArgumentError(f"{where}: {text!r:.80} in {name!r} is not {dtype}.") from None
