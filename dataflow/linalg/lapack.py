"""The primitives that LAPACK computes on the host. Their gradients are made of ordinary ops.

A primitive has one result, so a factorisation stacks its factors' rows in one matrix. The
gradients are those of Giles (2008), Murray (2016) and Seeger et al. (2017).
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from dataflow.core import shapes
from dataflow.core.shapes import Shape, TensorType
from dataflow.core.tensor import Tensor
from dataflow.errors import BadTypeError, BadValueError, InvalidArgumentError, UnimplementedError
from dataflow.linalg.matrices import band_part, diag, eye, matrix_transpose
from dataflow.ops.arrays import concat
from dataflow.ops.math import reciprocal_no_nan
from dataflow.primitives.base import Emit, Primitive, Sharding, require_kinds
from dataflow.primitives.matmul import MatMul
from dataflow.primitives.movement import Broadcast, sizes_of

if TYPE_CHECKING:
    from dataflow.ir.nodes import Node

_t, _t_times, _times_t = matrix_transpose, MatMul(True, False), MatMul(False, True)


class Lapack(Primitive):
    """A function of each matrix of a batch."""

    host_only = True
    is_square: ClassVar[bool] = False
    failure: ClassVar[str] = "The factorisation did not converge. Is an element NaN or infinite?"

    def infer(self, *operands: TensorType) -> TensorType:
        x = operands[0]
        require_kinds("f", *operands)
        if x.dtype.is_half:
            raise BadTypeError(f"It takes float32 or float64, not {x.dtype}. Convert with df.cast.")
        *batch, rows, columns = x.shape
        if self.is_square:
            if None not in (rows, columns) and rows != columns:
                raise BadValueError(f"It takes square matrices, not {rows} by {columns}.")
            rows = columns = columns if rows is None else rows
        return x.with_shape((*batch, *self._shape(rows, columns)))

    def evaluate(self, *operands: np.ndarray) -> Any:
        try:
            return self._compute(*operands)
        except np.linalg.LinAlgError:
            raise InvalidArgumentError(self.failure) from None

    def flops(self, result: TensorType, *operands: TensorType) -> int:
        return 2 * sum(x.size for x in operands) * min(operands[0].shape[-2:])

    def shardings(self, result: TensorType, *operands: TensorType) -> Iterator[Sharding]:
        return (Sharding((axis,) * len(operands), axis) for axis in range(operands[0].rank - 2))

    def _shape(self, rows: Any, columns: Any) -> Shape:
        """The result's shape for one matrix."""
        return rows, columns

    def _compute(self, *operands: np.ndarray) -> Any:
        raise NotImplementedError


@dataclass(frozen=True)
class Solve(Lapack):
    """(a, b) -> x, where a @ x = b. With `is_lower` given, only that triangle of `a` is read."""

    is_lower: bool | None = None

    broadcasts = True
    is_square = True
    failure = "The matrix is not invertible."

    def infer(self, *operands: TensorType) -> TensorType:
        *batch, size, _ = super().infer(*operands).shape
        *other, rows, columns = operands[1].shape
        if None not in (size, rows) and size != rows:
            raise BadValueError(f"The matrix has {size} rows, but the right-hand side has {rows}.")
        leading = shapes.broadcast(tuple(batch), tuple(other))
        return operands[0].with_shape((*leading, rows if size is None else size, columns))

    def _compute(self, *operands: np.ndarray) -> Any:
        if self.is_lower is None:
            return np.linalg.solve(*operands)
        from scipy.linalg import solve_triangular

        return solve_triangular(*operands, lower=self.is_lower, check_finite=False)

    def gradients(
        self, wanted: Any, grad: Tensor, result: Tensor, *operands: Tensor
    ) -> list[Tensor | None]:
        for_b = Solve(None if self.is_lower is None else not self.is_lower)(_t(operands[0]), grad)
        for_a = -_times_t(for_b, result)
        if self.is_lower is not None:
            for_a = band_part(for_a, -1, 0) if self.is_lower else band_part(for_a, 0, -1)
        return [(for_a, for_b)[index] for index in wanted]

    def lower(self, emit: Emit, *operands: Node) -> Node:
        batch = shapes.broadcast(*(x.type.shape[:-2] for x in operands))
        return emit(self, *(Broadcast(batch + x.type.shape[-2:]).lower(emit, x) for x in operands))


def inverse(x: Tensor, is_lower: bool | None = None) -> Tensor:
    return Solve(is_lower)(x, eye(sizes_of(x)[-1], dtype=x.dtype))


@dataclass(frozen=True)
class Determinant(Lapack):
    is_square = True

    def _shape(self, rows: Any, columns: Any) -> Shape:
        return ()

    def _compute(self, *operands: np.ndarray) -> Any:
        return np.linalg.det(operands[0])

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        return (grad * result)[..., None, None] * _t(inverse(operands[0]))

    def over_nothing(self, result: TensorType) -> Any:
        return 1


@dataclass(frozen=True)
class LogDeterminant(Lapack):
    """The determinant's sign, and the logarithm of its size."""

    is_square = True

    def _shape(self, rows: Any, columns: Any) -> Shape:
        return (2,)

    def _compute(self, *operands: np.ndarray) -> Any:
        return np.stack(np.linalg.slogdet(operands[0]), -1)

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        return grad[..., 1:, None] * _t(inverse(operands[0]))

    def over_nothing(self, result: TensorType) -> Any:
        return [1, 0]


@dataclass(frozen=True)
class PseudoInverse(Lapack):
    """Singular values up to `cutoff` times the largest count as zero."""

    cutoff: float | None = None  # None is the type's precision, times the longer side

    def _shape(self, rows: Any, columns: Any) -> Shape:
        return columns, rows

    def _compute(self, *operands: np.ndarray) -> Any:
        (x,) = operands
        rounding = max(x.shape[-2:]) * np.finfo(x.dtype).eps
        return np.linalg.pinv(x, rounding if self.cutoff is None else self.cutoff)

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        (a,), p, flipped = operands, result, _t(grad)
        left, right = flipped @ _times_t(p, p), _t_times(p, p) @ flipped
        return left - a @ (p @ left) + right - (right @ p) @ a - _t(p @ flipped @ p)


@dataclass(frozen=True)
class Cholesky(Lapack):
    """The lower factor. Only the lower triangle is read, but the gradient is symmetric."""

    is_square = True
    failure = "The matrix is not positive definite."

    def _compute(self, *operands: np.ndarray) -> Any:
        return np.linalg.cholesky(operands[0])

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        undone = inverse(result, is_lower=True)
        whole = _t_times(undone, _lower_half(_t_times(result, grad)) @ undone)
        return (whole + _t(whole)) / 2


def _lower_half(x: Tensor) -> Tensor:
    """The lower triangle, with its diagonal halved."""
    return band_part(x, -1, 0) - band_part(x, 0, 0) / 2


def _total(*sizes: int | None) -> int | None:
    return None if None in sizes else sum(size or 0 for size in sizes)


def _inverse_gaps(values: Tensor) -> Tensor:
    """`1 / (values[j] - values[i])` at [i, j]. Equal values give zero, not NaN."""
    return reciprocal_no_nan(values[..., None, :] - values[..., None])


def _require_reduced(primitive: QR | SVD, x: Tensor) -> None:
    rows, columns = x._type.shape[-2:]
    if primitive.is_full and (rows is None or rows != columns):
        raise UnimplementedError(
            f"{primitive.kind} has no gradient with `full_matrices`, unless the matrix is known to "
            "be square: the further vectors are arbitrary."
        )


@dataclass(frozen=True)
class QR(Lapack):
    """The rows of q, then those of r's transpose."""

    is_full: bool

    def _shape(self, rows: Any, columns: Any) -> Shape:
        shorter = None if None in (rows, columns) else min(rows, columns)
        return _total(rows, columns), rows if self.is_full else shorter

    def _compute(self, *operands: np.ndarray) -> Any:
        q, r = np.linalg.qr(operands[0], "complete" if self.is_full else "reduced")
        return np.concatenate([q, r.mT], -2)

    @staticmethod
    def factors(stacked: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        rows = sizes_of(x)[-2]
        return stacked[..., :rows, :], _t(stacked[..., rows:, :])

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        (x,) = operands
        _require_reduced(self, x)
        (q, r), (dq, dr), size = (
            self.factors(result, x),
            self.factors(grad, x),
            sizes_of(result)[-1],
        )
        # A wide matrix's first columns decide q, and the others are only multiplied by it.
        dq += _times_t(x[..., size:], dr[..., size:])
        half = _lower_half(_times_t(r[..., :size], dr[..., :size]) - _t_times(dq, q))
        first = Solve(is_lower=False)(r[..., :size], _t(dq + q @ (half + _t(half))))
        return concat([_t(first), q @ dr[..., size:]], -1)


@dataclass(frozen=True)
class SingularValues(Lapack):
    def _shape(self, rows: Any, columns: Any) -> Shape:
        return (None if None in (rows, columns) else min(rows, columns),)

    def _compute(self, *operands: np.ndarray) -> Any:
        return np.linalg.svdvals(operands[0])

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        _, u, v = SVD.factors(SVD(False)(*operands), *operands)
        return _times_t(u * grad[..., None, :], v)


@dataclass(frozen=True)
class SVD(Lapack):
    """A row of singular values, the rows of u, then those of v: each padded to the widest."""

    is_full: bool

    def _shape(self, rows: Any, columns: Any) -> Shape:
        width = None if None in (rows, columns) else (max if self.is_full else min)(rows, columns)
        return _total(1, rows, columns), width

    def _compute(self, *operands: np.ndarray) -> Any:
        u, s, vt = np.linalg.svd(operands[0], self.is_full)
        parts = s[..., None, :], u, vt.mT
        width = max(part.shape[-1] for part in parts)
        leading = [(0, 0)] * (u.ndim - 1)
        return np.concatenate([np.pad(p, [*leading, (0, width - p.shape[-1])]) for p in parts], -2)

    @staticmethod
    def factors(stacked: Tensor, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rows, columns = sizes_of(x)[-2:]
        values = stacked[..., 0, :rows][..., :columns]
        return values, stacked[..., 1 : 1 + rows, :rows], stacked[..., 1 + rows :, :columns]

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        _require_reduced(self, *operands)
        (s, u, v), (ds, du, dv) = self.factors(result, *operands), self.factors(grad, *operands)
        in_u, in_v, across = _t_times(u, du), _t_times(v, dv), s[..., None, :]
        skew = (in_u - _t(in_u)) * across + s[..., None] * (in_v - _t(in_v))
        middle = diag(ds) + skew * _inverse_gaps(s) * reciprocal_no_nan(across + s[..., None])
        beyond_u, beyond_v = du - u @ in_u, dv - v @ in_v
        scale = reciprocal_no_nan(across)
        return _times_t(u @ middle + beyond_u * scale, v) + _times_t(u * scale, beyond_v)


@dataclass(frozen=True)
class Eigh(Lapack):
    """A row of rising eigenvalues, then the eigenvectors as columns, from the lower triangle."""

    is_square = True

    def _shape(self, rows: Any, columns: Any) -> Shape:
        return _total(1, rows), columns

    def _compute(self, *operands: np.ndarray) -> Any:
        values, vectors = np.linalg.eigh(operands[0])
        return np.concatenate([values[..., None, :], vectors], -2)

    @staticmethod
    def factors(stacked: Tensor) -> tuple[Tensor, Tensor]:
        return stacked[..., 0, :], stacked[..., 1:, :]

    def gradient(self, index: int, grad: Tensor, result: Tensor, *operands: Tensor) -> Any:
        (values, v), (for_values, dv) = self.factors(result), self.factors(grad)
        whole = _times_t(v @ (diag(for_values) + _inverse_gaps(values) * _t_times(v, dv)), v)
        return _lower_half(whole + _t(whole))
