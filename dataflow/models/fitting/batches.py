"""Users' arrays, checked, as batches of inputs, labels and sample weights."""

from __future__ import annotations

import math
from collections.abc import Mapping
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from dataflow.core.tensor import Tensor
from dataflow.dtypes import kind_of
from dataflow.errors import BadTypeError, BadValueError
from dataflow.models.tracing import is_array
from dataflow.support import nest
from dataflow.support.conversion import as_numpy, columns_of_text, is_sparse


class Batch(NamedTuple):
    """Each part is arrays, alone or nested, or None."""

    x: Any
    y: Any = None
    sample_weight: Any = None

    @property
    def rows(self) -> int:
        return nest.flatten(self.x)[0].shape[0]

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in nest.flatten(self) if x is not None)


def holds_arrays(data: Batch) -> bool:
    """A list is several inputs, or the rows of one. A list of tuples of arrays is batches."""
    x = data.x
    if isinstance(x, list):
        return data.y is not None or not x or not isinstance(x[0], tuple | list) or _is_numbers(x)
    return is_array(x) or isinstance(x, tuple | Mapping | Tensor)


def as_arrays(data: Batch, advice: str = "") -> Batch:
    """A sparse matrix stays so, until `dense` is given a batch of its rows."""
    batch = Batch(*map(_converted, data))
    shapes = [x.shape for x in nest.flatten(batch) if x is not None]
    if batch.x is None or () in shapes or len({shape[0] for shape in shapes}) != 1:
        listed = ", ".join(map(str, shapes))
        raise BadValueError(
            f"Each array needs a row for each example, but they are {listed}.{advice}"
        )
    return batch


def rows_of(batch: Batch, rows: Any) -> Batch:
    return nest.map_leaves(lambda x: None if x is None else x[rows], batch)


def dense(batch: Batch) -> Batch:
    return nest.map_leaves(lambda x: x.toarray() if is_sparse(x) else x, batch)


def split(data: Batch, share: float) -> tuple[Batch, Batch]:
    """The rows to train on, and the last `share` of them to validate on."""
    if not holds_arrays(data):
        raise BadValueError("`validation_split` needs arrays. Give an iterable `validation_data`.")
    whole = as_arrays(data)
    cut = math.floor(whole.rows * (1 - share))
    if not 0 < cut < whole.rows:
        raise BadValueError(f"validation_split={share} leaves a part of {whole.rows} rows empty.")
    return rows_of(whole, slice(cut)), rows_of(whole, slice(cut, None))


def validation_set(data: Any) -> Batch:
    is_parts = isinstance(data, tuple) or (isinstance(data, list) and holds_arrays(Batch(data)))
    return _parts(data) if is_parts else Batch(data)


def nothing_to(purpose: str) -> BadValueError:
    return BadValueError(
        f"There are no rows to {purpose}. If the data is an iterator or a generator, it may be "
        "used up: give something that can be iterated again, such as a list or a Dataset."
    )


def unpacked(item: Any) -> Batch:
    """What an iterable of batches gave."""
    parts = _parts(item) if isinstance(item, list | tuple) else Batch(item)
    advice = " The data must give whole batches, as a Dataset does after `batch`."
    return dense(as_arrays(parts, advice))


def _parts(items: Any) -> Batch:
    if not 1 <= len(items) <= 3:
        raise BadValueError(f"Data is x, (x, y) or (x, y, sample_weight), not {len(items)} parts.")
    return Batch(*items)


def _is_numbers(value: Any) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, Number | np.generic)


def _converted(value: Any) -> Any:
    if value is None:
        return None
    # One of SciPy's formats is a dict as well.
    if is_sparse(value):
        array = value.tocsr()
    elif isinstance(value, Mapping):
        return {key: _converted(item) for key, item in value.items()}
    elif isinstance(value, list | tuple) and value and not _is_numbers(value):
        return (
            tuple(map(_converted, value)) if isinstance(value, tuple) else [*map(_converted, value)]
        )
    else:
        array = as_numpy(value)
    if kind_of(array.dtype) not in "biuf":
        columns = ", ".join(map(repr, columns_of_text(value)))
        advice = f" Encode or drop the columns {columns:.200}." if columns else ""
        raise BadTypeError(f"A Model takes arrays of numbers, not of {array.dtype}.{advice}")
    return array
