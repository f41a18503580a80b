"""The rows of one CSV file, in blocks of text columns."""

from __future__ import annotations

import csv
import io
import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dataflow.data import text_files
from dataflow.data.background import ReadAhead
from dataflow.errors import InvalidArgumentError
from dataflow.support import limits

# Characters in a block. Each column of each block costs about as much as a thousand fields.
_LEAST, _PER_COLUMN, _MOST = 1 << 20, 1 << 14, 1 << 23


def split(
    lines: Iterable[str], delimiter: str, path: Path, first: int = 0, *, strict: bool = True
) -> Iterator[tuple[int, list[str]]]:
    """Each record, after its last line's number. A line of spaces has no fields, unlike `""`."""
    # The module's own limit, which a long document passes, is one for the whole process.
    csv.field_size_limit(max(csv.field_size_limit(), limits.FIELD.most))
    last = ""
    reader = csv.reader(
        (last := line for line in lines), delimiter=delimiter, skipinitialspace=True, strict=strict
    )
    try:
        for row in reader:
            yield first + reader.line_num, row if len(row) > 1 or last.strip() else []
    except csv.Error as error:
        where = f"{path}, line {first + reader.line_num}"
        if "field limit" in str(error):
            raise limits.FIELD.passed_by(f"{where}, where a quote may be open,") from None
        raise InvalidArgumentError(f"{where}: {error}.") from None


@dataclass(frozen=True)
class Rows:
    """Some rows of a table, as a string array for each column."""

    table: Table
    columns: Sequence[Any]
    numbers: np.ndarray  # of each row among the table's

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: slice | np.ndarray) -> Rows:
        chosen = [x[rows] if isinstance(rows, slice) else x.filter(rows) for x in self.columns]
        return replace(self, columns=chosen, numbers=self.numbers[rows])

    def __add__(self, other: Rows) -> Rows:
        columns = [pa.concat_arrays(x) for x in zip(self.columns, other.columns, strict=True)]
        return replace(self, columns=columns, numbers=np.append(self.numbers, other.numbers))

    def filled(self) -> Rows:
        """Without the rows whose fields are all empty."""
        is_empty = np.ones(len(self), bool)
        for column in self.columns:
            is_empty &= pc.binary_length(column).to_numpy() == 0
            if not is_empty.any():
                return self
        return self[~is_empty]


@dataclass(frozen=True)
class Table:
    """Where the rows of a file are."""

    path: Path
    encoding: str
    delimiter: str
    names: Sequence[str]  # empty for a column that has none
    skipped: int  # the lines above the first row
    footer: int = 0  # the last filled rows, which may have any width

    def blocks(self) -> Iterator[Rows]:
        """Arrow parses without Python's lock, so the next is parsed while this one is converted."""
        is_long = os.path.isfile(self.path) and self.path.stat().st_size > 2 * _LEAST
        return ReadAhead(self._parsed, 1) if is_long else self._parsed()

    def _parsed(self) -> Iterator[Rows]:
        size, count = min(max(_LEAST, _PER_COLUMN * len(self.names)), _MOST), 0
        with self._opened() as file:
            while text := text_files.whole_lines(file, size):
                columns = self._regular(text) or self._irregular(text, file)
                if not text.isascii() or any(x in text for x in {" ", "\t"} - {self.delimiter}):
                    columns = [pc.utf8_trim_whitespace(column) for column in columns]
                if rows := len(columns[0]):
                    yield Rows(self, columns, np.arange(count, count + rows))
                    count += rows

    def where(self, number: int) -> str:
        """A row's place, for an error. Arrow counts no lines, so the file is read again."""
        with self._opened() as file:
            line, _ = next(islice(self._rows(text_files.lines_of(file)), number, None), ("?", []))
        return f"{self.path}, line {line}"

    @contextmanager
    def _opened(self) -> Iterator[TextIO]:
        with text_files.opened(self.path, self.encoding) as file:
            for _ in range(self.skipped):
                text_files.whole_lines(file)
            yield file

    def _regular(self, text: str) -> list[Any] | None:
        """Arrow's columns, if each line is a row of the table's width and is strictly quoted.

        Arrow would keep the quotes of a field that begins with a space, and would let a stray
        quote take in the rows after it.
        """
        mark, width = self.delimiter, len(self.names)
        if mark == " " or not mark.isascii() or len(text) > limits.FIELD.most:
            return None
        data = text.encode()
        if '"' in text or (width == 1 and (" " in text or "\t" in text)):
            ends = rf"\x{ord(mark):02x}\r\n"
            plain = rf' *[^\s"{ends}][^{ends}]*|' + (" *" if width > 1 else "")
            field = rf'(?:"(?:[^"\r\n]|"")*"|{plain})'
            whole = pa.array([data], pa.binary())
            if not pc.match_substring_regex(whole, f"^{field}(?:[{ends}]{field})*$")[0].as_py():
                return None
        names = list(map(str, range(width)))
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=len(data) + 1, column_names=names
                ),
                pyarrow.csv.ParseOptions(delimiter=mark),
                pyarrow.csv.ConvertOptions(
                    check_utf8=False, column_types=dict.fromkeys(names, pa.string())
                ),
            )
        except pa.ArrowInvalid:
            return None
        return [x.chunk(0) if x.num_chunks == 1 else x.combine_chunks() for x in table.columns]

    def _irregular(self, text: str, rest: TextIO) -> list[Any]:
        """The same for any other text. Its last row may go on in the `rest` of the file."""
        lines, rows = io.StringIO(text, newline=""), []
        try:
            for _, row in self._rows(chain(lines, text_files.lines_of(rest))):
                rows.append(row)
                if lines.tell() == len(text):
                    break
        except InvalidArgumentError:
            # Its line was counted from the block's first, so it is found again from the file's.
            try:
                self.where(sys.maxsize)
            except InvalidArgumentError as error:
                raise error from None
            raise
        columns = zip(*rows, strict=True) if rows else [()] * len(self.names)
        return [pa.array([field.strip() for field in x], pa.string()) for x in columns]

    def _rows(self, lines: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
        width = len(self.names)
        for line, row in split(lines, self.delimiter, self.path, self.skipped):
            if len(row) == width:
                yield line, row
            elif any(map(str.strip, row)):
                if not self._fits(row) and not (self.footer and self._fits_above_footer):
                    raise self._misfit(line, row)
                # What is kept of a footer must not look like a blank row.
                kept = row if any(map(str.strip, row[:width])) else ["?"]
                yield line, (kept + [""] * width)[:width]

    def _fits(self, row: Sequence[str]) -> bool:
        """Whether it lacks only unnamed columns, and has no value past the last."""
        return not any(map(str.strip, row[len(self.names) :])) and not any(self.names[len(row) :])

    @cached_property
    def _fits_above_footer(self) -> bool:
        """True, or else it raises at the first row that does not."""
        held = deque[tuple[int, list[str]]]()
        with self._opened() as file:
            for line, row in split(
                text_files.lines_of(file), self.delimiter, self.path, self.skipped
            ):
                if any(map(str.strip, row)):
                    held.append((line, row))
                if len(held) > self.footer and not self._fits((above := held.popleft())[1]):
                    raise self._misfit(*above)
        return True

    def _misfit(self, line: int, row: Sequence[str]) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"{self.path}, line {line} has {len(row)} fields between {self.delimiter!r}s, and "
            f"there are {len(self.names)} columns, of which the first is {self.names[0]!r:.80}. "
            "Mend the line. If that is not the header, pass `skip_rows`, and if the line is below "
            "the table, `skip_footer`."
        )
