"""Tells the rows of totals in a spreadsheet from examples, by their words and their sums."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from dataflow.data.tables import notation
from dataflow.data.tables.records import Rows
from dataflow.errors import InvalidArgumentError

# The last rows that are looked at.
TAIL = 8
_SURE = re.compile(r"(?i)((grand|sub)[ -]?)?(totals?|sum|average|summe|gesamt) ?:?")
# These also name things, so they need the sums to agree.
_POSSIBLE = re.compile(
    r"(?i)(.* )?(sub)?(totals?|totale|totaal|sum|somme|suma|summe|gesamt|average|mean|all)\b.*"
)
_SUBTOTAL = r"(?i)^(.{1,30} )?((sub-?)?totals?|(zwischen)?summe)( .{1,30}|:)?$"
_FOOTNOTE = re.compile(r"[*†#]|\w+( \w+)?: ")
# A spreadsheet saves a total rounded, as it shows it.
_SHOWN = 1e-3


@dataclass
class Sum:
    """Of one column's numbers so far."""

    total: float = 0.0
    count: int = 0
    nonzero: int = 0

    def add(self, values: np.ndarray) -> None:
        present = values[np.isfinite(values)]
        with np.errstate(over="ignore", invalid="ignore"):
            self.total += float(present.sum())
        self.count += len(present)
        self.nonzero += int(np.count_nonzero(present))

    def is_given_by(self, field: str) -> bool:
        both = self.total, self.total / max(self.count, 1)
        return any(math.isclose(x, y, rel_tol=_SHOWN) for x in _readings(field) for y in both)


def first_worded(last: Rows) -> int:
    """Where the rows that are called totals begin in a file's last block. Notes may follow them."""
    first = len(last)
    for row in reversed(range(max(len(last) - TAIL, 0), len(last))):
        fields = _fields(last, row)
        words = [(at, x) for at, x in enumerate(fields) if _is_word(x)]
        # A word that comes earlier in its column is a category.
        if any(pc.index(last.columns[at], x).as_py() == row for at, x in words):
            first = row if any(map(notation.is_number, fields)) else first
        elif any(map(notation.is_number, fields)):
            break
    return first


def are_totals(rows: Rows, sums: Sequence[Sum]) -> bool:
    """Whether the rows that `first_worded` found are totals of those before, with these `sums`."""
    fields = _fields(rows, 0)
    numbers = _numbers(fields, sums)
    agree = [sum.is_given_by(x) for x, sum in numbers]
    is_sure = any(map(_SURE.fullmatch, fields))
    # Each column that adds up is evidence, as is each further term.
    is_telling = sum(max(x.nonzero - 1, 0) for field, x in numbers if _is_sum(field, x.total)) > 1
    is_telling &= all(agree) or any(x.nonzero > 2 and _is_sum(y, x.total) for y, x in numbers)
    if agree and all(agree) and (is_sure or is_telling):
        return True
    if is_sure or is_telling:
        raise _doubt(rows, 0)
    return False


def require_example(last: Rows, sums: Sequence[Sum]) -> None:
    """Refuse a last row that is a note, or adds up the others. The `sums` include it."""
    fields = _fields(last, len(last) - 1)
    if len(fields) > 1 and not any(fields[1:]) and _FOOTNOTE.match(fields[0]):
        raise _doubt(last, len(last) - 1, kind="a note")
    numbers = _numbers(fields, sums)
    # A few small numbers add up by chance.
    is_telling = any(sum.nonzero > 3 and abs(sum.total) >= 20 for _, sum in numbers)
    if all(map(notation.is_number, fields)):
        is_telling &= len(numbers) > 1 and any(sum.nonzero > 4 for _, sum in numbers)
    elif not fields[0] and not any(map(notation.is_text, fields)):
        # Where the rows above have names, the lack of one is evidence too.
        is_named = len(last) > 1 and notation.is_text(last.columns[0][-2].as_py())
        is_telling |= is_named and any(sum.nonzero > 2 for _, sum in numbers)
    if is_telling and all(_is_sum(x, sum.total / 2) for x, sum in numbers):
        raise _doubt(last, len(last) - 1)


def first_subtotal(block: Rows, sums: Sequence[Sum]) -> int | None:
    """The first row that is called a total. Columns that have given numbers are passed over."""
    texts = (x for x, sum in zip(block.columns, sums, strict=True) if not sum.count)
    rows = (pc.index(pc.match_substring_regex(x, _SUBTOTAL), True).as_py() for x in texts)
    return min((row for row in rows if row >= 0), default=None)


def require_no_subtotal(rows: Rows, sums: Sequence[Sum]) -> None:
    """Refuse the first of these rows if it adds up those before, which have these `sums`."""
    numbers = _numbers(_fields(rows, 0), sums)
    if any(sum.nonzero > 1 for _, sum in numbers) and all(sum.is_given_by(x) for x, sum in numbers):
        raise _doubt(rows, 0, "Remove such rows, or pass skip_footer=0 to read them and `filter`.")


def _numbers(fields: Sequence[str], sums: Sequence[Sum]) -> list[tuple[str, Sum]]:
    pairs = zip(fields, sums, strict=True)
    return [(field, sum) for field, sum in pairs if sum.count and notation.is_number(field)]


def _is_word(field: str) -> bool:
    return len(field) < 40 and bool(_SURE.fullmatch(field) or _POSSIBLE.fullmatch(field))


def _is_sum(field: str, total: float) -> bool:
    return any(math.isclose(x, total, rel_tol=1e-6) for x in _readings(field))


def _readings(field: str) -> list[float]:
    """With each decimal mark."""
    found, field = [], notation.in_ascii(field)
    for plain in field.replace(",", ""), field.replace(".", "").replace(",", "."):
        with suppress(ValueError):
            found.append(float(plain))
    return found


def _fields(block: Rows, row: int) -> list[str]:
    return [column[row].as_py() for column in block.columns]


def _doubt(
    block: Rows, row: int, advice: str | None = None, kind: str = "a row of totals"
) -> InvalidArgumentError:
    shown = block.table.delimiter.join(_fields(block, row))
    advice = advice or (
        f"Pass skip_footer={len(block) - row} to leave it out, or skip_footer=0 to keep it."
    )
    where = block.table.where(int(block.numbers[row]))
    return InvalidArgumentError(f"{where} may be {kind}: {shown!r:.80}. {advice}")
