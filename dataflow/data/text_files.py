"""Pipes from CSV files and from lines of text. Neither holds a file in memory."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

from dataflow import dtypes, limits, nest, stored
from dataflow.data.columns import Column, is_number, typed, value_of
from dataflow.data.pipe import Element, Pass, Pipe, from_the_top
from dataflow.errors import BadValueError, InvalidArgumentError
from dataflow.shapes import TensorType

_DELIMITERS = ",;\t|"
_SAMPLED_LINES = 20


def _lines(path: Path, encoding: str) -> Generator[str, None, None]:
    try:
        with stored.reading(path), path.open(encoding=encoding, newline="") as file:
            while line := file.readline(limits.LINE.most + 1):
                limits.LINE.check(len(line), path)
                if "\0" in line:
                    raise UnicodeError("it holds zero bytes, as UTF-16 does")
                yield line
    except UnicodeError as error:
        raise InvalidArgumentError(
            f"{path} is not {encoding.removesuffix('-sig')} text: {error}. Pass `encoding`, such "
            "as 'utf-16' or 'cp1252'."
        ) from None
    except LookupError:
        raise BadValueError(f"{encoding!r} is not an encoding of text.") from None


def lines(paths: Sequence[Path], encoding: str) -> Pipe:
    def elements(_: Pass) -> Iterator[Element]:
        for line in chain.from_iterable(_lines(path, encoding) for path in paths):
            yield [dtypes.to_array(line.rstrip("\r\n"))]

    return Pipe(TensorType(dtypes.string, ()), from_the_top(elements))


class _Table:
    """One CSV file. `asked` are the columns that the user has named."""

    def __init__(
        self,
        path: Path,
        encoding: str,
        delimiter: str | None,
        names: Sequence[str] | None,
        asked: Sequence[str],
    ) -> None:
        self.path, self._encoding, self._has_header = path, encoding, names is None
        with stored.reading(path):
            if path.is_fifo():
                raise BadValueError(f"{path} is a pipe, and a CSV file is read more than once.")
        with closing(_lines(path, encoding)) as text:
            first = list(islice(filter(str.strip, text), _SAMPLED_LINES))
        # Excel reads, and some programs write, a first line that names the delimiter.
        named = re.fullmatch(r'sep=([^\w"\r\n])\s*', first[0]) if first else None
        self._preamble = bool(named)
        self.delimiter = delimiter or (named[1] if named else self._delimiter(first))
        header = next((row for _, row in self._records()), None) if names is None else names
        if header is None:
            raise InvalidArgumentError(f"{path} is empty.")
        self.names = [name.strip() for name in header]
        # pandas numbers the columns that have no names, and a user who asks for one knows that.
        is_vouched_for = names is not None or (asked and set(asked) <= set(self.names))
        if not is_vouched_for and all(map(is_number, self.names[:-1] or self.names)):
            raise InvalidArgumentError(
                f"{path} begins with numbers, not with the names of its columns. Pass `names` or, "
                "if those are its names, choose among them with `label` or `columns`."
            )
        if twice := [name for name, count in Counter(self.names).items() if name and count > 1]:
            raise InvalidArgumentError(f"{path} has two columns named {twice[0]!r:.80}.")

    def rows(self) -> Iterator[tuple[str, dict[str, str]]]:
        """Each row by column, after where it is."""
        for line, row in islice(self._records(), self._has_header, None):
            where = f"{self.path}, line {line}"
            if len(row) < len(self.names) or any(map(str.strip, row[len(self.names) :])):
                raise InvalidArgumentError(
                    f"{where} has {len(row)} fields between {self.delimiter!r}s, and there are "
                    f"{len(self.names)} columns, of which the first is {self.names[0]!r:.80}."
                )
            yield where, dict(zip(self.names, map(str.strip, row), strict=False))

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        text = _lines(self.path, self._encoding)
        reader = csv.reader(text, delimiter=self.delimiter, skipinitialspace=True, strict=True)
        with self._parsing(reader):
            if self._preamble:
                next(row for row in reader if "".join(row).strip())
            for row in reader:
                if any(map(str.strip, row)):
                    yield reader.line_num, row

    @contextmanager
    def _parsing(self, reader: Any) -> Iterator[None]:
        # The module's own limit, which a long document passes, is one for the whole process.
        csv.field_size_limit(max(csv.field_size_limit(), limits.FIELD.most))
        try:
            yield
        except csv.Error as error:
            where = f"{self.path}, line {reader.line_num}"
            if "field limit" in str(error):
                raise limits.FIELD.passed_by(f"{where}, where a quote may be open,") from None
            raise InvalidArgumentError(f"{where}: {error}.") from None

    def _delimiter(self, first: Sequence[str]) -> str:
        """The one that parts the first line, and gives the lines after it as many fields."""
        widths = {}
        for mark in _DELIMITERS:
            reader = csv.reader(first, delimiter=mark, skipinitialspace=True)
            with self._parsing(reader):
                widths[mark] = [len(row) for row in reader]
        parting = [mark for mark, each in widths.items() if each and each[0] > 1]
        steady = [mark for mark in parting if len(set(widths[mark])) == 1] or parting
        if len(steady) > 1:
            raise InvalidArgumentError(
                f"The columns of {self.path} could be parted by {steady[0]!r} or by {steady[1]!r}. "
                "Pass `delimiter`."
            )
        for mark, each in () if steady else widths.items():
            if len(each) > 2 and each[-2] == each[-1] > 1:
                raise InvalidArgumentError(
                    f"{self.path} begins with {first[0].strip()!r:.80}, and its later lines have "
                    f"{each[-1]} fields between {mark!r}s. Delete any title above the columns' "
                    "names or, if it has one column, pass a `delimiter` that it does not use."
                )
        return steady[0] if steady else ","


def table(
    paths: Sequence[Path],
    label: str | None,
    columns: Sequence[str] | None,
    names: Sequence[str] | None,
    asked: Mapping[str, Any],
    delimiter: str | None,
    encoding: str,
) -> Pipe:
    """The files are read through once here, to find the types and any fault before training."""
    is_mark = isinstance(delimiter, str) and len(delimiter) == 1 and delimiter not in '"\r\n'
    if delimiter is not None and not is_mark:
        raise BadValueError(f"`delimiter` is one character, such as ';', not {delimiter!r}.")
    for argument, given in (("columns", columns), ("names", names)):
        if given is not None and (isinstance(given, str) or not len(given)):
            raise BadValueError(f"`{argument}` is a list of columns' names, not {given!r}.")
    named = [*([] if columns is None else columns), *([] if label is None else [label]), *asked]
    tables = [_Table(path, encoding, delimiter, names, named) for path in paths]
    # A column with no name is a row number, or follows a delimiter at the end of each line.
    chosen = tables[0].names if columns is None else columns
    shape: Any = {name: name for name in chosen if name and name != label}
    shape = shape if label is None else (shape, label)
    order = nest.flatten(shape)
    for each in tables:
        if absent := {*order, *asked} - set(each.names):
            raise BadValueError(
                f"{each.path} has no column {min(absent, key=str)!r}. It has {each.names!s:.400}."
            )
    survey, count = [Column(name, asked.get(name)) for name in order], 0
    for each in tables:
        for where, row in each.rows():
            count += 1
            for column in survey:
                column.note(row[column.name], where)
    kinds = typed(survey, any(each.delimiter == ";" for each in tables))

    def elements(_: Pass, start: int) -> Iterator[Element]:
        for where, row in islice(chain.from_iterable(x.rows() for x in tables), start, None):
            yield [value_of(row[x], kind, x, where) for x, kind in zip(order, kinds, strict=True)]

    return Pipe(nest.pack_as(shape, (TensorType(kind, ()) for kind in kinds)), elements, count)
