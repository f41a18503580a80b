"""Pipes from CSV files and from lines of text. Neither holds a file in memory."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from dataflow import dtypes, nest
from dataflow.data.pipe import Element, Pass, Pipe, from_the_top
from dataflow.errors import BadTypeError, BadValueError, InvalidArgumentError, NotFoundError
from dataflow.shapes import TensorType

_DELIMITERS = ",;\t|"
_INTEGER = re.compile(r"[-+]?[0-9]+")
_FLOAT = re.compile(r"[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|inf|infinity|nan)", re.I)
# Digits such as these are a decimal in some countries, and thousands in others.
_GROUPED = re.compile(r"[-+]?[1-9][0-9]{0,2}(,[0-9]{3})+")
_MISSING = frozenset(["", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "?"])


def _lines(path: Path, encoding: str) -> Iterator[str]:
    try:
        with path.open(encoding=encoding, newline="") as file:
            for line in file:
                if "\0" in line:
                    raise UnicodeError("it holds zero bytes, as UTF-16 does")
                yield line
    except UnicodeError as error:
        raise InvalidArgumentError(
            f"{path} is not {encoding.removesuffix('-sig')} text: {error}. Pass `encoding`, such "
            "as 'utf-16' or 'cp1252'."
        ) from None
    except (FileNotFoundError, IsADirectoryError):
        raise NotFoundError(f"There is no file {path}.") from None


def lines(paths: Sequence[Path], encoding: str) -> Pipe:
    def elements(_: Pass) -> Iterator[Element]:
        for line in chain.from_iterable(_lines(path, encoding) for path in paths):
            yield [dtypes.to_array(line.rstrip("\r\n"))]

    return Pipe(TensorType(dtypes.string, ()), from_the_top(elements))


class _Table:
    """One CSV file."""

    def __init__(
        self, path: Path, encoding: str, delimiter: str | None, names: Sequence[str] | None
    ) -> None:
        self.path, self._encoding, self._has_header = path, encoding, names is None
        with closing(_lines(path, encoding)) as text:  # type: ignore[type-var]
            first = list(islice(filter(str.strip, text), 20))
        # Excel reads, and some programs write, a first line that names the delimiter.
        named = re.fullmatch(r"sep=(.)\s*", first[0]) if first else None
        self._preamble = bool(named)
        self.delimiter = delimiter or (named[1] if named else self._delimiter(first))
        header = next((row for _, row in self._records()), None) if names is None else names
        if header is None:
            raise InvalidArgumentError(f"{path} is empty.")
        self.names = [name.strip() for name in header]
        if twice := [name for name, count in Counter(self.names).items() if name and count > 1]:
            raise InvalidArgumentError(f"{path} has two columns named {twice[0]!r}.")
        if names is None and all(
            _FLOAT.fullmatch(x.replace(",", ".")) for x in self.names[:-1] or self.names
        ):
            raise InvalidArgumentError(
                f"{path} begins with numbers, not with the names of its columns. Pass `names`."
            )

    def rows(self) -> Iterator[tuple[str, dict[str, str]]]:
        """Each row by column, after where it is."""
        for line, row in islice(self._records(), self._has_header, None):
            where = f"{self.path}, line {line}"
            if len(row) < len(self.names) or any(map(str.strip, row[len(self.names) :])):
                raise InvalidArgumentError(
                    f"{where} has {len(row)} fields between {self.delimiter!r}s, and there are "
                    f"{len(self.names)} columns."
                )
            yield where, dict(zip(self.names, map(str.strip, row), strict=False))

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        text = _lines(self.path, self._encoding)
        reader = csv.reader(text, delimiter=self.delimiter, skipinitialspace=True, strict=True)
        try:
            filled = (row for row in reader if any(map(str.strip, row)))
            for row in islice(filled, self._preamble, None):
                yield reader.line_num, row
        except csv.Error as error:
            raise InvalidArgumentError(f"{self.path}, line {reader.line_num}: {error}.") from None

    def _delimiter(self, first: Sequence[str]) -> str:
        """The one that parts the first line, and gives the lines after it as many fields."""
        widths = {
            mark: [len(row) for row in csv.reader(first, delimiter=mark, skipinitialspace=True)]
            for mark in _DELIMITERS
        }
        parting = [mark for mark, each in widths.items() if each and each[0] > 1]
        steady = [mark for mark in parting if len(set(widths[mark])) == 1] or parting
        if len(steady) > 1:
            raise InvalidArgumentError(
                f"The columns of {self.path} could be parted by {steady[0]!r} or by {steady[1]!r}. "
                "Pass `delimiter`."
            )
        return steady[0] if steady else ","


@dataclass
class _Column:
    """What has been seen of one column: the first value of each kind, with where it is."""

    name: str
    seen: dict[str, str] = field(default_factory=dict)

    def note(self, text: str, where: str, delimiter: str) -> None:
        if text in _MISSING:
            kind = "missing"
        elif _INTEGER.fullmatch(text):
            kind = "integer" if len(text) < 19 or abs(int(text[:21])) < 2**63 else "float"
        elif _FLOAT.fullmatch(text):
            kind = "point" if "." in text else "float"
        elif _GROUPED.fullmatch(text):
            kind = "grouped" if text.count(",") == 1 else "text"
        else:
            kind = "comma" if _FLOAT.fullmatch(text.replace(",", ".")) else "text"
        if kind == "grouped" and delimiter == ";":
            kind = "comma"
        if kind not in self.seen:
            self.seen[kind] = f"{text!r} ({where})"

    def dtype(self, asked: Any) -> dtypes.DType:
        seen, wanted = self.seen, None if asked is None else dtypes.as_dtype(asked)
        numbers = [seen[x] for x in ("integer", "point", "float", "comma", "grouped") if x in seen]
        if wanted is dtypes.string or (wanted is None and "text" in seen and not numbers):
            return dtypes.string
        problem = None
        if "text" in seen:
            problem = f"holds the text {seen['text']}"
            problem += f" and the number {numbers[0]}" if numbers else ""
        elif "point" in seen and (comma := seen.get("comma") or seen.get("grouped")):
            problem = f"writes numbers both as {seen['point']} and as {comma}"
        elif "grouped" in seen and "comma" not in seen:
            problem = f"has {seen['grouped']}, whose comma may mark decimals or thousands"
        if problem:
            raise InvalidArgumentError(
                f"The column {self.name!r} {problem}. Mend the file, leave the column out of "
                f"`columns`, or read it as text with dtypes={{{self.name!r}: df.string}}."
            )
        return wanted or (dtypes.int64 if seen.keys() == {"integer"} else dtypes.float32)


def _value(text: str, dtype: dtypes.DType, name: str, where: str) -> np.ndarray:
    if dtype is dtypes.string:
        return dtypes.to_array(text)
    try:
        if _INTEGER.fullmatch(text) and not dtype.is_floating:
            return dtypes.to_array(int(text), dtype)
        return dtypes.to_array(np.nan if text in _MISSING else float(text.replace(",", ".")), dtype)
    except (ValueError, BadTypeError):
        raise InvalidArgumentError(f"{where}: {text!r} in {name!r} is not {dtype}.") from None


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
    tables = [_Table(path, encoding, delimiter, names) for path in paths]
    # A column with no name is a row number, or follows a delimiter at the end of each line.
    features = [name for name in columns or tables[0].names if name and name != label]
    shape: Any = {name: name for name in features}
    shape = shape if label is None else (shape, label)
    order = nest.flatten(shape)
    for each in tables:
        if absent := [name for name in (*order, *asked) if name not in each.names]:
            raise BadValueError(f"{each.path} has no column {absent[0]!r}. It has {each.names}.")
    survey, count = [_Column(name) for name in order], 0
    for each in tables:
        for where, row in each.rows():
            count += 1
            for column in survey:
                column.note(row[column.name], where, each.delimiter)
    kinds = [column.dtype(asked.get(column.name)) for column in survey]

    def elements(_: Pass, start: int) -> Iterator[Element]:
        for where, row in islice(chain.from_iterable(x.rows() for x in tables), start, None):
            yield [_value(row[x], kind, x, where) for x, kind in zip(order, kinds, strict=True)]

    return Pipe(nest.pack_as(shape, (TensorType(kind, ()) for kind in kinds)), elements, count)
