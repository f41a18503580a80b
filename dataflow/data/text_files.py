"""Reads text files, which are never held in memory, and makes a pipe of their lines."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from dataflow import dtypes
from dataflow.core.shapes import TensorType
from dataflow.data.pipe import Element, Pass, Pipe, seekable
from dataflow.errors import BadValueError, InvalidArgumentError
from dataflow.support import limits, stored


@contextmanager
def opened(path: Path, encoding: str) -> Iterator[TextIO]:
    try:
        with stored.reading(path):
            try:
                file = path.open(encoding=encoding, newline="")
            except LookupError:
                raise BadValueError(f"{encoding!r} is not an encoding of text.") from None
            with file:
                yield file
    except UnicodeError as error:
        raise InvalidArgumentError(
            f"{path} is not {encoding.removesuffix('-sig')} text: {error}. Pass `encoding`, such "
            "as 'utf-16' or 'cp1252'."
        ) from None


def whole_lines(file: TextIO, least: int = 0) -> str:
    """The next `least` characters, and on to the end of a line."""
    first, last = file.read(least), file.readline(limits.LINE.most + 1)
    limits.LINE.check(len(last), file.name)
    if "\0" in first or "\0" in last:
        raise UnicodeError("it holds zero bytes, as UTF-16 does")
    return first + last


def lines_of(file: TextIO) -> Iterator[str]:
    while line := whole_lines(file):
        yield line


def lines(paths: Sequence[Path], encoding: str) -> Pipe:
    def elements(_: Pass) -> Iterator[Element]:
        for path in paths:
            with opened(path, encoding) as file:
                for line in lines_of(file):
                    yield [dtypes.to_array(line.rstrip("\r\n"))]

    return Pipe(TensorType(dtypes.string, ()), seekable(elements))
