"""Finds the table in a CSV file, below any title or comments, or says what is ambiguous.

A line is passed over only on evidence, since a row that is taken for a title is lost unseen.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, takewhile
from pathlib import Path

from dataflow.data import text_files
from dataflow.data.tables import records
from dataflow.data.tables.notation import is_number, is_text, kind_of
from dataflow.data.tables.records import Table
from dataflow.errors import BadValueError, InvalidArgumentError
from dataflow.support import stored

_DELIMITERS = ",;\t|"
# The lines that are looked at, besides comments and blank ones, and the most comments.
_SAMPLED, _COMMENTS = 50, 10_000
_YEAR = re.compile("(?:19|20)[0-9]{2}")


@dataclass(frozen=True)
class Options:
    """What the user has said of the files."""

    encoding: str
    delimiter: str | None
    names: Sequence[str] | None
    skip_rows: int | None
    asked: Collection[str]  # the columns that other arguments name
    has_columns: bool  # whether those are all that is wanted


@dataclass(frozen=True)
class _Row:
    line: int
    fields: list[str]
    follows_blank: bool

    @cached_property
    def filled(self) -> list[int]:
        return [place for place, field in enumerate(self.fields) if field]

    @property
    def is_comment(self) -> bool:
        return self.fields[0].startswith("#")

    def is_narrower_than(self, other: _Row) -> bool:
        return len(self.filled) < len(other.filled) or self.filled[-1] < other.filled[-1]


class _Reading:
    """The first lines of a file, as one delimiter parts them."""

    def __init__(self, path: Path, lines: Sequence[str], delimiter: str, options: Options) -> None:
        self.delimiter, self._options = delimiter, options
        self.rows: list[_Row] = []
        follows_blank = False
        for line, fields in records.split(lines, delimiter, path, strict=False):
            # The sample may end within a quoted field.
            if self.rows and line == len(lines) and fields and fields[-1].endswith(("\r", "\n")):
                break
            if any(fields := [field.strip() for field in fields]):
                self.rows.append(_Row(line, fields, follows_blank))
            follows_blank = not any(fields)
        # The header's place among the rows or, in a file that has none, that of the first row.
        self.first = 0 if options.skip_rows is not None else self._first()

    @property
    def rank(self) -> tuple[int, ...] | None:
        """How well the delimiter fits, or None if it makes no table."""
        widths = [len(row.fields) for row in self.rows[self.first :]]
        if not widths or widths[0] == 1:
            return None
        is_typed = self._options.names is None and self.heads_numbers(self.first)
        line = self.rows[self.first].line
        return (1, -line, is_typed) if len(set(widths)) == 1 else (0, is_typed, -line)

    def below(self, at: int, column: int) -> list[str]:
        rows = islice(self.rows, at + 1, at + 1 + _SAMPLED)
        return [row.fields[column] if column < len(row.fields) else "" for row in rows]

    def heads_numbers(self, at: int) -> bool:
        """Whether the row stands out as a header: it has text, years or a count above numbers."""
        fields = self.rows[at].fields
        for column in self.rows[at].filled:
            if is_text(fields[column]):
                below = self.below(at, column)
                if sum(map(is_number, below)) > sum(map(is_text, below)):
                    return True
        columns = [column for column, field in enumerate(fields) if is_number(field)]
        if not columns or not all(re.fullmatch("[0-9]{1,4}", fields[x]) for x in columns):
            return False
        numbers = [int(fields[column]) for column in columns]
        below = [field for column in columns for field in self.below(at, column)]
        if all(_YEAR.fullmatch(fields[column]) for column in columns):
            return not any(map(_YEAR.fullmatch, below[:1])) and numbers == sorted(set(numbers))
        # pandas numbers the columns of an array, and leaves its index unnamed.
        has_fractions = len(numbers) > 1 and any(kind_of(x) in ("1.5", "1,5") for x in below)
        return numbers == list(range(len(numbers))) and (not fields[0] or has_fractions)

    def _first(self) -> int:
        if names := self._options.names:
            title = takewhile(
                lambda row: (
                    (row.is_comment or len(row.fields) == 1) and len(row.fields) < len(names)
                ),
                self.rows[:-1],
            )
            return len(list(title))
        header, above = 0, list[_Row]()
        for at in range(1, len(self.rows)):
            if not (previous := self.rows[at - 1]).is_comment:
                if is_number(previous.fields[0]):
                    break
                above.append(previous)
            if self._is_header(at, self.rows[header], above):
                header = at
        return header

    def _is_header(self, at: int, so_far: _Row, above: Sequence[_Row]) -> bool:
        """`above` are the rows before it that are no comments."""
        row, asked = self.rows[at], set(self._options.asked)
        is_named, was_named = (bool(asked) and asked <= set(x.fields) for x in (row, so_far))
        if was_named and not is_named:
            return False
        is_apart = row.follows_blank and not any(x.follows_blank for x in self.rows[at + 1 :][:1])
        if not all(x.is_narrower_than(row) for x in above):
            return (
                (is_apart or (is_named and not was_named))
                and not any(is_number(field) for x in above for field in x.fields)
                and self.heads_numbers(at)
            )
        is_titled = all(x.filled == [0] for x in above) and so_far.is_narrower_than(row)
        is_padded = len(row.filled) > 2 and all(len(x.fields) == len(row.fields) for x in above)
        is_likely = (is_padded or is_apart or not above) and not any(map(is_number, row.fields))
        return (is_titled and (is_likely or is_named)) or self.heads_numbers(at)


def find(path: Path, options: Options) -> Table:
    lines, skipped = _first_lines(path, options), options.skip_rows or 0
    delimiter = options.delimiter
    # Excel reads, and some programs write, a first line that names the delimiter.
    at = next((at for at, line in enumerate(lines) if line.strip()), 0)
    if named := lines and re.fullmatch(r'"?sep=([^\w"\r\n])"?\s*', lines[at]):
        delimiter, lines[at] = delimiter or named[1], "\n"
    readings = [_Reading(path, lines, mark, options) for mark in delimiter or _DELIMITERS]
    reading = readings[0] if delimiter else _best(path, readings, options)
    if options.names is not None:
        names = [name.strip() for name in options.names]
        # The lines of a title, and a header that `names` only repeats.
        first = reading.rows[reading.first : reading.first + 1]
        above = [*reading.rows[: reading.first], *(x for x in first if x.fields == names)]
        skipped += above[-1].line if above else at + 1 if named else 0
    elif reading.rows:
        names = reading.rows[reading.first].fields
        skipped += reading.rows[reading.first].line
        _require_header(f"{path}, line {skipped}", reading, options)
    else:
        raise InvalidArgumentError(f"{path} is empty.")
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InvalidArgumentError(
            f"{path} has two columns named {twice[0]!r:.80}. Rename one or, if the header is "
            "further down, pass `skip_rows`."
        )
    return Table(path, options.encoding, reading.delimiter, names, skipped)


def _first_lines(path: Path, options: Options) -> list[str]:
    with stored.reading(path):
        if path.is_fifo():
            raise BadValueError(f"{path} is a pipe, and a CSV file is read more than once.")

    def sampled(lines: Iterator[str]) -> Iterator[str]:
        count = 0
        for line in islice(lines, _COMMENTS):
            yield line.removeprefix("\N{BYTE ORDER MARK}")
            count += bool(line.strip()) and not line.startswith("#")
            if count == _SAMPLED:
                return

    with text_files.opened(path, options.encoding) as file:
        return list(sampled(islice(text_files.lines_of(file), options.skip_rows, None)))


def _best(path: Path, readings: Sequence[_Reading], options: Options) -> _Reading:
    ranks = {reading: rank for reading in readings if (rank := reading.rank)}
    best = [reading for reading, rank in ranks.items() if rank == max(ranks.values())]
    if len(best) > 1:
        raise InvalidArgumentError(
            f"The columns of {path} could be parted by {best[0].delimiter!r} or by "
            f"{best[1].delimiter!r}. Pass `delimiter`."
        )
    if best:
        return best[0]
    # It has one column, which a spreadsheet saves with its decimal commas unquoted.
    commas, semicolons, *_ = readings
    rows = semicolons.rows[semicolons.first :]
    if any(len(row.fields) > 1 for row in commas.rows[commas.first :]) and not (
        rows[0].is_comment or any(len(x.fields) > 1 or is_text(x.fields[0]) for x in rows[1:])
    ):
        return semicolons
    for reading in readings if options.skip_rows is None else ():
        widths = [len(row.fields) for row in reading.rows[reading.first + 1 :]]
        if len(widths) > 1 and widths[-2] == widths[-1] > 1:
            raise InvalidArgumentError(
                f"{path} begins with {reading.rows[0].fields[0]!r:.80}, and its later lines have "
                f"{widths[-1]} fields between {reading.delimiter!r}s. If that is a title, pass "
                "`skip_rows`. If it has one column, pass a `delimiter` that it does not use."
            )
    return commas


def _require_header(where: str, reading: _Reading, options: Options) -> None:
    at = reading.first
    header = reading.rows[at]
    advice = "If the header is further down, pass `skip_rows`."
    for column in range(header.filled[0], len(header.fields)):
        if not header.fields[column] and not options.has_columns:
            below = reading.below(at, column)
            if 2 * sum(map(bool, below)) > len(below):
                raise InvalidArgumentError(
                    f"{where} gives no name to column {column + 1}, which holds values. Name it, "
                    f"or leave it out with `columns`. {advice}"
                )
    is_named = bool(options.asked) and set(options.asked) <= set(header.fields)
    if is_named or options.skip_rows is not None or reading.heads_numbers(at):
        return
    if any(map(is_number, header.fields)):
        raise InvalidArgumentError(
            f"{where} has numbers, like a row, and not only the names of columns. Pass `names` or, "
            "if those are its names, choose among them with `label` or `columns`."
        )
    if header.fields[0].startswith("# "):
        raise InvalidArgumentError(
            f"{where} could be a comment or the header. Pass `skip_rows`, the number of lines "
            "above the header."
        )
