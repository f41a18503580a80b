"""What each column of a CSV file holds, the type of tensor that can hold it, and its values."""

from __future__ import annotations

import bisect
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dataflow import dtypes
from dataflow.data.tables import notation
from dataflow.data.tables.records import Rows, Table
from dataflow.data.tables.rounding import EXACT, Rounding
from dataflow.dtypes import DType
from dataflow.errors import BadTypeError, InvalidArgumentError

_MISSING = pa.array(notation.MISSING)
_NULL = pa.scalar(None, pa.string())
_SWAPPED_MARKS = bytes.maketrans(b".,", b",.")
_TRUTHS = {"true", "false"}
# The kinds of number that show each mark to be the decimal one, and that use it for thousands.
_DECIMALS = {".": {"1.5", "1,234.5"}, ",": {"1,5", "1.234,5"}}
_THOUSANDS = {".": {"1,234", "1,234.5"}, ",": {"1.234", "1.234,5"}}
_GROUPED, _FRACTION = {"1,234.5", "1.234,5"}, r",.*\.|\..*,"
# An address or a list can look like a number in thousands, so these alone count as numbers in text.
_PLAIN = ("integer", "1.234", "1,234", "1.5", "1,5", "float")


@dataclass(frozen=True)
class Field:
    """One field, as an error quotes it."""

    text: str
    table: Table
    row: int

    @staticmethod
    def at(texts: Any, block: Rows, row: int) -> Field:
        return Field(texts[row].as_py(), block.table, int(block.numbers[row]))

    def __str__(self) -> str:
        return f"{self.text!r:.80} ({self.table.where(self.row)})"


class Column:
    """One column of all the files. `note` each block, then `settle` its type, then `read`."""

    def __init__(self, name: str, asked: Any, decimal: str | None) -> None:
        self.name, self.asked = name, None if asked is None else dtypes.as_dtype(asked)
        self._decimal = decimal
        # The first field of each kind. "long" is past float64's digits, and "unfit" past any type.
        self.seen: dict[str, Field] = {}
        self._rounding = Rounding()
        self._has_fractions = False  # among the numbers that are written in thousands
        self.dtype: DType = dtypes.string

    @property
    def is_text(self) -> bool:
        return self.asked is dtypes.string or "text" in self.seen

    @property
    def is_whole(self) -> bool:
        """Whether it has only whole numbers, and no gaps."""
        return bool(self.seen) and self.seen.keys() <= {"integer", "long", "unfit"}

    @property
    def marks(self) -> set[str]:
        """The decimal marks that it surely uses."""
        return {
            x for x, kinds in _DECIMALS.items() if kinds & self.seen.keys() and not self.is_text
        }

    def note(self, texts: Any, block: Rows) -> np.ndarray | None:
        """Gives the block's numbers, if the column has no text."""
        if self.asked is dtypes.string:
            return None
        if not self.seen:
            for row, text in enumerate(texts[:8].to_pylist()):
                self.seen.setdefault(notation.kind_of(text), Field.at(texts, block, row))
        values = None if self.is_text else self._as_before(texts)
        if values is None:
            self._classify(texts, block)
            with suppress(pa.ArrowInvalid):
                values = None if self.is_text else self._numbers(texts, pa.float64())
        if not self._has_fractions and self.seen.keys() & _GROUPED and not self.is_text:
            self._has_fractions = pc.any(pc.match_substring_regex(texts, _FRACTION)).as_py()
        if values is not None and not self.asked:
            self._measure(values, texts, block)
        return values

    def settle(self, others: Collection[Column], delimiters: Collection[str]) -> None:
        seen, asked = self.seen, self.asked
        numbers = [seen[kind] for kind in _PLAIN if kind in seen]
        if asked is dtypes.string or (self.is_text and not asked and not numbers):
            return
        if self.is_text and not (asked is dtypes.bool and seen["text"].text.lower() in _TRUTHS):
            problem = f"holds the text {seen['text']}"
            problem += f" and the number {numbers[0]}" if numbers else ""
            raise self._refusal(problem, " pass `skip_rows` if that text is in the header,")
        self._decimal = self._settled_mark(others, delimiters)
        kinds = seen.keys() - {"long", "unfit"} - _THOUSANDS[self._mark]
        is_int = bool(seen) and kinds <= {"integer"} and not self._has_fractions
        unfit = seen.get("unfit") or (seen.get("long") if kinds == {"integer", "missing"} else None)
        if unfit and not asked:
            problem = f"has {unfit}, which {'int64' if is_int else 'float64'} cannot hold"
            raise self._refusal(problem, " give it another type in `dtypes`,")
        floats = dtypes.float64 if self._rounding.is_harmful else dtypes.float32
        self.dtype = asked or (dtypes.int64 if is_int else floats)

    def read(self, texts: Any, block: Rows) -> np.ndarray:
        if self.dtype is dtypes.string:
            return texts.cast(pa.binary()).to_numpy(zero_copy_only=False)
        if (values := self._converted(texts)) is None:
            rows = range(len(texts))
            row = bisect.bisect(rows, False, key=lambda x: self._converted(texts[: x + 1]) is None)
            problem = f"has {Field.at(texts, block, row)}, which {self.dtype} cannot hold"
            raise self._refusal(problem, " give it another type in `dtypes`,")
        return values

    @property
    def _mark(self) -> str:
        """The decimal mark, as far as is known."""
        return self._decimal or min(self.marks, default="," if "1,234" in self.seen else ".")

    def _as_before(self, texts: Any) -> np.ndarray | None:
        """The numbers, if converting them is enough to show that they are of no new kind."""
        kinds = self.seen.keys()
        with suppress(pa.ArrowInvalid):
            if kinds <= {"integer", "missing", "long"} and "integer" in kinds:
                # Arrow reads hexadecimal as an integer, but not as a float.
                self._numbers(texts, pa.int64())
                return self._numbers(texts, pa.float64())
            if self.marks and not kinds & _THOUSANDS[self._mark]:
                return self._numbers(texts, pa.float64())
        return None

    def _classify(self, texts: Any, block: Rows) -> None:
        plain = _in_ascii(texts)
        while not self.is_text:
            known = pc.match_substring_regex(plain, notation.pattern(self.seen))
            if (row := pc.index(known, False).as_py()) < 0:
                return
            field = Field.at(texts, block, row)
            kind = notation.kind_of(field.text)
            self.seen["text" if kind in self.seen else kind] = field
        if not self.seen.keys() & _PLAIN:
            numbers = pc.and_not(
                pc.match_substring_regex(plain, notation.pattern(_PLAIN)), pc.is_in(plain, _MISSING)
            )
            if (row := pc.index(numbers, True).as_py()) >= 0:
                self.seen["float"] = Field.at(texts, block, row)

    def _numbers(self, texts: Any, type: Any) -> np.ndarray:
        """A missing one is NaN."""
        texts, mark = _in_ascii(texts), self._mark
        if mark == ",":
            _, offsets, data = texts.buffers()
            swapped = pa.py_buffer(data.to_pybytes().translate(_SWAPPED_MARKS))
            texts = pa.StringArray.from_buffers(len(texts), offsets, swapped, offset=texts.offset)
        if self.seen.keys() & _THOUSANDS[mark]:
            texts = pc.replace_substring(texts, ",", "")
        if pa.types.is_integer(type) and b"+" in texts.buffers()[2].to_pybytes():
            texts = pc.ascii_ltrim(texts, "+")
        if "missing" in self.seen:
            texts = pc.if_else(pc.is_in(texts, _MISSING), _NULL, texts)
        return texts.cast(type).to_numpy(zero_copy_only=False)

    def _converted(self, texts: Any) -> np.ndarray | None:
        """None if the column's type cannot hold them all."""
        dtype = self.dtype
        with suppress(pa.ArrowInvalid):
            if dtype.is_integer or dtype.is_bool:
                values = self._numbers(texts, pa.from_numpy_dtype(dtype.dtype))
                return values.copy() if values.dtype == dtype.dtype else None
        with suppress(pa.ArrowInvalid, BadTypeError, FloatingPointError), np.errstate(over="raise"):
            values = dtypes.to_array(self._numbers(texts, pa.float64()), dtype)
            return None if _past_float64(texts, np.isinf(values)) else np.require(values, None, "W")
        return None

    def _measure(self, values: np.ndarray, texts: Any, block: Rows) -> None:
        """Learn what float32, float64 and int64 would do to the numbers."""
        self._rounding.note(values)
        size = np.abs(values)
        if self.seen.keys() <= {"integer", "missing", "long"}:
            if (size >= EXACT).any():
                self._note_long(texts, block, np.flatnonzero(size >= EXACT))
        elif rows := _past_float64(texts, (size == 0) | (size == np.inf)):
            self.seen.setdefault("unfit", Field.at(texts, block, rows[0]))

    def _note_long(self, texts: Any, block: Rows, rows: np.ndarray) -> None:
        self.seen.setdefault("long", Field.at(texts, block, rows[0]))
        try:
            self._numbers(texts, pa.int64())
        except pa.ArrowInvalid:
            fields = (Field.at(texts, block, row) for row in rows)
            unfit = (x for x in fields if len(x.text) > 30 or not _fits_int64(x.text))
            self.seen.setdefault("unfit", next(unfit))

    def _settled_mark(self, others: Collection[Column], delimiters: Collection[str]) -> str:
        seen, own = self.seen, self.marks | ({self._decimal} if self._decimal else set())
        if len(own) > 1:
            fields = [seen[x] for mark in ".," for x in sorted(_DECIMALS[mark] & seen.keys())[:1]]
            if len(fields) == 1:
                raise self._refusal(f"has {fields[0]}, and `decimal` is {self._decimal!r}")
            raise self._refusal(f"writes numbers both as {fields[0]} and as {fields[1]}")
        doubtful = seen.keys() & {"1.234", "1,234"}
        if self._decimal or not doubtful:
            return self._mark
        marks = own or {mark for column in others for mark in column.marks}
        # Spreadsheets part fields by semicolons where the comma marks decimals.
        if not marks and doubtful == {"1.234"} and ";" not in delimiters:
            return "."
        if doubtful == {"1.234"} and not own and self.asked and self.asked.is_floating:
            marks = marks or {"."}
        if len(marks) == 1:
            (mark,) = marks
            sure = _DECIMALS[mark] & _GROUPED
            has_thousands = any(sure & x.seen.keys() for x in others if not x.is_text)
            is_usual = mark == "." and set(delimiters) == {","}
            if has_thousands or is_usual or not doubtful & _THOUSANDS[mark]:
                return mark
        field = seen[min(doubtful & _THOUSANDS[min(marks, default=".")] or doubtful)]
        problem = f"has {field}, whose mark may be of decimals or thousands"
        if own:
            first = seen[min(_DECIMALS[min(own)] & seen.keys())]
            problem = f"writes numbers both as {first} and as {field}"
        raise self._refusal(problem, " say which marks decimals with decimal='.' or decimal=',',")

    def _refusal(self, problem: str, advice: str = "") -> InvalidArgumentError:
        return InvalidArgumentError(
            f"The column {self.name!r} {problem}. Mend the file,{advice} leave the column out "
            f"of `columns`, or read it as text with dtypes={{{self.name!r}: df.string}}."
        )


def _in_ascii(texts: Any) -> Any:
    if texts.buffers()[2].to_pybytes().isascii():
        return texts
    texts = pc.replace_substring(texts, notation.MINUS, "-")
    return pc.replace_substring_regex(texts, f"[{notation.GROUPING_SPACES}]", "")


def _fits_int64(text: str) -> bool:
    return -(2**63) <= int(notation.in_ascii(text)) < 2**63


def _past_float64(texts: Any, extreme: np.ndarray) -> list[int]:
    """Among the rows that were read as zero or infinity, those that were written otherwise."""
    rows = np.flatnonzero(extreme)
    if not len(rows):
        return []
    has_digits = pc.match_substring_regex(texts.take(rows), "^[^eE]*[1-9]")
    return rows[has_digits.to_numpy(zero_copy_only=False)].tolist()
