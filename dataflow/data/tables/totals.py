"""Tells the rows of totals that end a spreadsheet from examples, by their words and their sums."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from dataflow.data.tables import notation
from dataflow.data.tables.records import Block
from dataflow.errors import InvalidArgumentError

# The last rows that are looked at.
TAIL = 8
_SURE = re.compile(r"(?i)((grand|sub)[ -]?)?(totals?|sum|average|summe|gesamt) ?:?")
# These also name things, so they need the sums to agree.
_POSSIBLE = re.compile(
    r"(?i)(.* )?(sub)?(totals?|totale|totaal|sum|somme|suma|summe|gesamt|average|mean|all)\b.*"
)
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


def first_worded(last: Block) -> int:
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


def are_totals(rows: Block, sums: Sequence[Sum]) -> bool:
    """Whether the rows that `first_worded` found are totals of those before, with these `sums`."""
    fields = _fields(rows, 0)
    numbers = [(x, sum) for x, sum in zip(fields, sums, strict=True) if notation.is_number(x)]
    agree = [sum.is_given_by(x) for x, sum in numbers if sum.count]
    is_sure = any(map(_SURE.fullmatch, fields))
    is_telling = any(sum.nonzero > 2 and _is_sum(x, sum.total) for x, sum in numbers)
    if agree and all(agree) and (is_sure or is_telling):
        return True
    if is_sure or is_telling:
        raise _doubt(rows, 0)
    return False


def require_example(last: Block, sums: Sequence[Sum]) -> None:
    """Refuse a last row that adds up the others, whatever it is called. The `sums` include it."""
    fields = _fields(last, len(last) - 1)
    numbers = [(x, sum) for x, sum in zip(fields, sums, strict=True) if notation.is_number(x)]
    numbers = [(x, sum) for x, sum in numbers if sum.count]
    # A few small numbers add up by chance.
    is_telling = any(sum.nonzero > 3 and abs(sum.total) >= 20 for _, sum in numbers)
    if all(map(notation.is_number, fields)):
        is_telling &= len(numbers) > 1 and any(sum.nonzero > 4 for _, sum in numbers)
    if is_telling and all(_is_sum(x, sum.total / 2) for x, sum in numbers):
        raise _doubt(last, len(last) - 1)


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


def _fields(block: Block, row: int) -> list[str]:
    return [column[row].as_py() for column in block.columns]


def _doubt(block: Block, row: int) -> InvalidArgumentError:
    shown = block.table.delimiter.join(_fields(block, row))
    return InvalidArgumentError(
        f"{block.table.where(int(block.numbers[row]))} may be a row of totals: {shown!r:.80}. Pass "
        f"skip_footer={len(block) - row} to leave it out, or skip_footer=0 if it is an example."
    )
