"""LAPACK's routines as they are, for importers that bring their own gradients.

None raises for a matrix that has no answer: its result shows that. As in `lapack`, a routine with
several results stacks their rows. Pivots and codes are held as floats.
"""

from __future__ import annotations

from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np

from dataflow.core.shapes import Shape, Size, known
from dataflow.linalg.lapack import Lapack, Solve


def _routine(library: str, name: str, x: np.ndarray) -> Any:
    prefix = "d" if x.dtype == np.float64 else "s"
    return getattr(import_module(f"scipy.linalg.{library}"), prefix + name)


def _with_row(matrix: np.ndarray, row: Any) -> np.ndarray:
    last = np.zeros((1, matrix.shape[1]), matrix.dtype)
    last[0, : np.size(row)] = row
    return np.concatenate([matrix, last])


class _OneByOne(Lapack):
    def _compute(self, *operands: np.ndarray) -> Any:
        batch = operands[0].shape[:-2]
        results = [self._one(*(x[at] for x in operands)) for at in np.ndindex(batch)]
        return np.reshape(results, (*batch, *results[0].shape))

    def _one(self, *operands: np.ndarray) -> np.ndarray:
        raise NotImplementedError


class _WithRow(_OneByOne):
    def _shape(self, rows: Any, columns: Any) -> Shape:
        return None if rows is None else rows + 1, columns


@dataclass(frozen=True)
class PivotedLU(_WithRow):
    """Both triangles in one matrix, and then the row that each row was swapped with, from 1."""

    def _one(self, *operands: np.ndarray) -> np.ndarray:
        factors, swaps, _ = _routine("lapack", "getrf", *operands)(*operands)
        return _with_row(factors, swaps + 1)


@dataclass(frozen=True)
class RowOrder(_OneByOne):
    """From a row of such swaps to the order that they leave `length` rows in."""

    length: Size

    has_sizes = True

    def _shape(self, rows: Any, columns: Any) -> Shape:
        return known([1, self.length])

    def _one(self, *operands: np.ndarray) -> np.ndarray:
        order = np.arange(self.length)
        for row, other in enumerate((operands[0][0] - 1).astype(int).clip(0, self.length - 1)):
            order[[row, other]] = order[[other, row]]
        return order[None]


@dataclass(frozen=True)
class Substitution(_OneByOne, Solve):
    """A triangular solve. With `is_unit`, the diagonal is taken to be ones."""

    is_unit: bool = False

    def _one(self, *operands: np.ndarray) -> np.ndarray:
        solve = _routine("blas", "trsm", operands[0])
        return solve(1.0, *operands, lower=self.is_lower, diag=self.is_unit)


@dataclass(frozen=True)
class PartialCholesky(_WithRow):
    """The lower factor, and then the order of the first minor that is not positive, or 0."""

    is_square = True

    def _one(self, *operands: np.ndarray) -> np.ndarray:
        factor, failed = _routine("lapack", "potrf", *operands)(*operands, lower=True)
        # OpenBLAS lets a NaN through.
        undefined = np.flatnonzero(np.isnan(factor.diagonal())) + 1
        return _with_row(factor, failed or undefined[:1])


@dataclass(frozen=True)
class Reflectors(_WithRow):
    """QR's triangle with Householder's vectors below it, and then their scales."""

    def _one(self, *operands: np.ndarray) -> np.ndarray:
        return _with_row(*_routine("lapack", "geqrf", *operands)(*operands)[:2])


@dataclass(frozen=True)
class ReflectorProduct(_OneByOne):
    """(vectors, a row of scales) -> the first columns of the product of those reflections."""

    def _one(self, *operands: np.ndarray) -> np.ndarray:
        vectors, scales = operands
        return _routine("lapack", "orgqr", vectors)(vectors, scales[0])[0]


@dataclass(frozen=True)
class Eig(Lapack):
    """For the real parts and then the imaginary: a row of eigenvalues, above their vectors."""

    is_square = True

    def _shape(self, rows: Any, columns: Any) -> Shape:
        return 2, None if rows is None else rows + 1, columns

    def _compute(self, *operands: np.ndarray) -> Any:
        values, vectors = np.linalg.eig(operands[0])
        both = np.concatenate([values[..., None, :], vectors], -2)
        return np.stack([both.real, both.imag], -3)


@dataclass(frozen=True)
class MatrixExponential(Lapack):
    is_square = True

    def _compute(self, *operands: np.ndarray) -> Any:
        return import_module("scipy.linalg").expm(operands[0].astype(np.float64))
