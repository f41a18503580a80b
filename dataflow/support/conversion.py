"""NumPy arrays from the containers that `np.asarray` alone turns into arrays of objects."""

from __future__ import annotations

from numbers import Real
from typing import Any

import numpy as np

from dataflow.errors import BadValueError


def as_numpy(value: Any) -> np.ndarray:
    """`np.asarray`, but a table of unlike numeric columns and a sparse matrix give numbers too."""
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return value
    if is_sparse(value):
        return value.toarray()
    if isinstance(value, np.ndarray) and np.ma.is_masked(value):
        raise BadValueError("A tensor has no mask. Say what stands for the gaps, with `.filled`.")
    if _is_data_frame(value) and len(set(value.dtypes)) > 1:
        # By columns, since the whole would first become a Python object for each cell.
        columns = [as_numpy(column) for _, column in value.items()]
        if all(column.dtype.kind in "biuf" for column in columns):
            return np.stack(columns, 1)
    array = np.asarray(value)
    if array.dtype != object or not array.size:
        return array
    if hasattr(value, "isna"):
        array = np.where(value.isna(), np.nan, array)
    if all(issubclass(kind, Real | np.bool_) for kind in set(map(type, array.flat))):
        return np.array(array.tolist())
    return array


def is_sparse(value: Any) -> bool:
    """Whether it is one of SciPy's sparse matrices. SciPy is too slow to import just to ask."""
    return hasattr(type(value), "tocsr")


def columns_of_text(value: Any) -> list[str]:
    """The columns that keep a DataFrame from being numbers."""
    columns = value.items() if _is_data_frame(value) else ()
    return [str(name) for name, column in columns if as_numpy(column).dtype.kind not in "biuf"]


def _is_data_frame(value: Any) -> bool:
    return hasattr(type(value), "columns") and hasattr(type(value), "items")
