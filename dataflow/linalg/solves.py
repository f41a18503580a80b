"""Solves and factorisations. They run on the host, and a matrix that has none is an error."""

from __future__ import annotations

from typing import Any

from dataflow.core.tensor import Tensor
from dataflow.linalg import lapack
from dataflow.linalg.lapack import QR, SVD, Eigh, Solve
from dataflow.linalg.matrices import as_matrices, diag_part, eye, matrix_transpose
from dataflow.ops.arrays import concat
from dataflow.ops.composite import composite
from dataflow.ops.creation import convert_together
from dataflow.ops.math import log, sqrt
from dataflow.ops.precision import as_type
from dataflow.ops.reductions import reduce_sum
from dataflow.primitives.movement import sizes_of


def _system(matrix: Any, rhs: Any, adjoint: bool = False) -> tuple[Tensor, Tensor]:
    a, b = map(as_matrices, convert_together(matrix, rhs))
    return matrix_transpose(a) if adjoint else a, b


@composite("MatrixSolve")
def solve(matrix: Any, rhs: Any, adjoint: bool = False, name: str | None = None) -> Tensor:
    """The `x` for which `matrix @ x` is `rhs`. With `adjoint` the matrix is transposed first."""
    return Solve()(*_system(matrix, rhs, adjoint))


@composite("triangular_solve")
def triangular_solve(
    matrix: Any, rhs: Any, lower: bool = True, adjoint: bool = False, name: str | None = None
) -> Tensor:
    """`solve`, reading only the matrix's lower triangle, or its upper."""
    return Solve(bool(lower) != bool(adjoint))(*_system(matrix, rhs, adjoint))


@composite("cholesky_solve")
def cholesky_solve(chol: Any, rhs: Any, name: str | None = None) -> Tensor:
    """`solve`, given the matrix's `cholesky` factor."""
    return triangular_solve(chol, triangular_solve(chol, rhs), adjoint=True)


@composite("matrix_solve_ls")
def lstsq(
    matrix: Any, rhs: Any, l2_regularizer: Any = 0.0, fast: bool = True, name: str | None = None
) -> Tensor:
    """The smallest `x` that minimises `|matrix @ x - rhs|**2 + l2_regularizer * |x|**2`.

    The matrix may have any rank. As in TensorFlow, the regulariser counts only when `fast`.
    """
    a, b = _system(matrix, rhs)
    if not fast or (not isinstance(l2_regularizer, Tensor) and l2_regularizer == 0):
        inverse = lapack.PseudoInverse()(a)
    else:
        *batch, rows, columns = sizes_of(a)
        penalty = eye(columns, None, batch, a.dtype) * sqrt(as_type(l2_regularizer, a.dtype))
        inverse = lapack.PseudoInverse()(concat([a, penalty], -2))[..., :rows]
    with a.graph._within(precision="float32"):
        return inverse @ b


@composite("MatrixInverse")
def inv(input: Any, adjoint: bool = False, name: str | None = None) -> Tensor:
    """The inverse of each matrix, or of its transpose."""
    return lapack.inverse(matrix_transpose(input) if adjoint else as_matrices(input))


@composite("pinv", validate_args=None)
def pinv(a: Any, rcond: float | None = None, *, name: str | None = None) -> Tensor:
    """The pseudo-inverse. Singular values up to `rcond` times the largest count as zero."""
    return lapack.PseudoInverse(None if rcond is None else float(rcond))(as_matrices(a))


@composite("MatrixDeterminant")
def det(input: Any, name: str | None = None) -> Tensor:
    """The determinant of each matrix."""
    return lapack.Determinant()(as_matrices(input))


@composite("LogMatrixDeterminant")
def slogdet(input: Any, name: str | None = None) -> tuple[Tensor, Tensor]:
    """The sign of each determinant, and the logarithm of its size."""
    both = lapack.LogDeterminant()(as_matrices(input))
    return both[..., 0], both[..., 1]


@composite("logdet")
def logdet(matrix: Any, name: str | None = None) -> Tensor:
    """The logarithm of the determinant of each symmetric, positive definite matrix."""
    return 2 * reduce_sum(log(diag_part(cholesky(matrix))), -1)


@composite("Cholesky")
def cholesky(input: Any, name: str | None = None) -> Tensor:
    """The lower triangular `l` for which `l @ l.T` is the symmetric, positive definite input."""
    return lapack.Cholesky()(as_matrices(input))


@composite("Qr")
def qr(input: Any, full_matrices: bool = False, name: str | None = None) -> tuple[Tensor, Tensor]:
    """`q` with orthonormal columns and upper triangular `r`, whose product is the input."""
    x = as_matrices(input)
    return QR.factors(QR(bool(full_matrices))(x), x)


@composite("Svd")
def svd(
    tensor: Any, full_matrices: bool = False, compute_uv: bool = True, name: str | None = None
) -> Any:
    """Falling singular values `s`, then `u` and `v`, where the input is `u @ diag(s) @ v.T`.

    Without `compute_uv` it gives `s` alone.
    """
    x = as_matrices(tensor)
    return SVD.factors(SVD(bool(full_matrices))(x), x) if compute_uv else lapack.SingularValues()(x)


@composite("SelfAdjointEigV2")
def eigh(tensor: Any, name: str | None = None) -> tuple[Tensor, Tensor]:
    """Rising eigenvalues, and eigenvectors as columns, from a symmetric matrix's lower triangle."""
    return Eigh.factors(Eigh()(as_matrices(tensor)))


@composite("SelfAdjointEigV2")
def eigvalsh(tensor: Any, name: str | None = None) -> Tensor:
    """The eigenvalues of `eigh`."""
    return eigh(tensor)[0]
