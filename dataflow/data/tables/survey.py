"""Reads CSV files through once, to find their types and any fault before training."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from dataflow.core.shapes import TensorType
from dataflow.data import blocks
from dataflow.data.functions import Count
from dataflow.data.pipe import Element, Pipe
from dataflow.data.tables import layout, totals
from dataflow.data.tables.columns import Column, Field
from dataflow.data.tables.records import Rows, Table
from dataflow.errors import BadValueError, InvalidArgumentError
from dataflow.ops.sizes import as_int
from dataflow.support import nest, stored

# What pandas calls an index that it has read back as a column.
_INDEX = re.compile(r"Unnamed: 0(\.[0-9]+)*")


@dataclass
class _File:
    """What the survey found in one file. An empty row is one of bare delimiters, or `""`."""

    table: Table
    size: int
    filled: int = 0  # the examples that are not empty
    after_filled: int = 0  # the number of the row after the last of those
    stop: int = 0  # the number of the row after the last that can be an example


def pipe(
    paths: Sequence[Path],
    *,
    label: str | None,
    columns: Sequence[str] | None,
    names: Sequence[str] | None,
    dtypes: Mapping[str, Any],
    delimiter: str | None,
    decimal: str | None,
    encoding: str,
    skip_rows: int | None,
    skip_footer: int | None,
) -> Pipe:
    _check(delimiter, decimal, columns=columns, names=names)
    skip_rows, skip_footer = _count("skip_rows", skip_rows), _count("skip_footer", skip_footer)
    named = [*([] if columns is None else columns), *([] if label is None else [label]), *dtypes]
    names = None if names is None else list(names)
    options = layout.Options(encoding, delimiter, names, skip_rows, named, columns is not None)
    tables = [replace(layout.find(path, options), footer=skip_footer or 0) for path in paths]
    if columns is None:
        columns = [x for x in tables[0].names if x in dtypes or not _INDEX.fullmatch(x)]
    # A column with no name is a row number, or follows a delimiter at the end of each line.
    shape: Any = {name: name for name in columns if name and name != label}
    shape = shape if label is None else (shape, label)
    for table in tables:
        if absent := {*nest.flatten(shape), *dtypes} - set(table.names):
            raise BadValueError(
                f"{table.path} has no column {min(absent, key=str)!r}. It has {table.names!s:.400}."
            )
    if not shape:
        raise BadValueError(f"{tables[0].path} has no column with a name.")
    # Columns that are not wanted count too, so that the choice changes no row or value.
    every = {x: Column(x, dtypes.get(x), decimal) for table in tables for x in table.names if x}
    files = [_surveyed(table, every, skip_footer) for table in tables]
    keeps_empty = _settle_empty_rows(files, list(every.values()), every.get(label or ""))
    wanted = [every[name] for name in nest.flatten(shape)]
    delimiters = {table.delimiter for table in tables}
    for column in wanted:
        column.settle(every.values(), delimiters)

    def read(chosen: Sequence[Column]) -> Iterator[Element]:
        for file in files:
            places = {name: place for place, name in enumerate(file.table.names)}
            for block in _examples(file, keeps_empty):
                yield [x.read(block.columns[places[x.name]], block) for x in chosen]

    if asked := [x for x in wanted if x.asked and x.asked.dtype != object]:
        for _ in read(asked):
            pass

    producer = blocks.seekable(lambda _: read(wanted))
    types = nest.pack_as(shape, (TensorType(column.dtype, ()) for column in wanted))
    count = sum(file.stop if keeps_empty else file.filled for file in files)
    return Pipe(types, blocks.by_row(producer), count, blocks=producer)


def _check(delimiter: Any, decimal: Any, **lists: Any) -> None:
    is_mark = isinstance(delimiter, str) and len(delimiter) == 1 and delimiter not in '"\r\n\0'
    if delimiter is not None and not is_mark:
        raise BadValueError(f"`delimiter` is one character, such as ';', not {delimiter!r}.")
    if decimal not in (None, ".", ","):
        raise BadValueError(f"`decimal` is '.' or ',', not {decimal!r}.")
    for argument, given in lists.items():
        if given is not None and (isinstance(given, str) or not len(given)):
            raise BadValueError(f"`{argument}` is a list of columns' names, not {given!r}.")


def _count(argument: str, given: Any) -> int | None:
    return None if given is None else Count(argument, as_int(given), least=0).known


def _size(path: Path) -> int:
    with stored.reading(path):
        return path.stat().st_size


def _surveyed(table: Table, columns: Mapping[str, Column], footer: int | None) -> _File:
    file, sums = _File(table, _size(table.path)), [totals.Sum() for _ in table.names]

    def note(block: Rows) -> None:
        if len(block):
            file.filled, file.after_filled = file.filled + len(block), int(block.numbers[-1]) + 1
            for name, texts, sum in zip(table.names, block.columns, sums, strict=True):
                if name and (values := columns[name].note(texts, block)) is not None:
                    sum.add(values)

    seeks_subtotal = footer is None

    def note_body(block: Rows) -> None:
        """Only the first subtotal adds up all the rows above it, so no other is looked for."""
        nonlocal seeks_subtotal
        if seeks_subtotal and (row := totals.first_subtotal(block, sums)) is not None:
            seeks_subtotal = False
            note(block[:row])
            totals.require_no_subtotal(block := block[row:], sums)
        note(block)

    # The last block is held back, since it may end with a footer.
    last: Rows | None = None
    for block in table.blocks():
        file.stop, block = int(block.numbers[-1]) + 1, block.filled()
        if last is not None and len(block) < (footer or totals.TAIL):
            block = last + block
        elif last is not None:
            note_body(last)
        last = block
    if last:
        end = totals.first_worded(last) if footer is None else max(len(last) - footer, 0)
        note_body(last[:end])
        if end < len(last) and (footer or totals.are_totals(last[end:], sums)):
            file.stop = file.after_filled
        elif footer is None:
            note(last[end:])
            totals.require_example(last, sums)
    return file


def _settle_empty_rows(
    files: Sequence[_File], columns: Sequence[Column], label: Column | None
) -> bool:
    """Whether an empty row is an example with every value missing, as pandas writes one.

    Otherwise it is a spreadsheet's blank row. pandas writes the whole numbers of a column with gaps
    as floats, and a row with neither a class nor features is no example.
    """
    has_text, has_whole = any(x.is_text for x in columns), any(x.is_whole for x in columns)
    if (
        (has_text and has_whole)
        or (label is not None and (label.is_text or label.is_whole))
        or any(x.asked and (x.asked.is_integer or x.asked.is_bool) for x in columns)
    ):
        return False
    for file in files:
        if (has_text or has_whole) and len(file.table.names) > 1:
            file.stop = file.after_filled
        for column in columns if file.stop > file.filled else ():
            column.seen.setdefault("missing", Field("", file.table, 0))
    return True


def _examples(file: _File, keeps_empty: bool) -> Iterator[Rows]:
    if _size(file.table.path) != file.size:
        raise InvalidArgumentError(
            f"{file.table.path} has changed since its rows were counted. Call from_csv again."
        )
    for block in file.table.blocks():
        if block.numbers[-1] >= file.stop:
            block = block[: int(np.searchsorted(block.numbers, file.stop))]
        if block := block if keeps_empty else block.filled():
            yield block
