"""Solves and factorisations. LAPACK computes them on the host, as it does for `df.linalg`."""

from __future__ import annotations

from typing import Any

from dataflow import dtypes
from dataflow.core.tensor import Tensor
from dataflow.errors import UnimplementedError
from dataflow.linalg import routines, solves
from dataflow.linalg.matrices import band_part, diag_part, eye
from dataflow.linalg.routines import Substitution
from dataflow.ops import complex_numbers as pairs
from dataflow.ops.creation import zeros
from dataflow.ops.indexing.positions import counted
from dataflow.ops.linalg import matmul
from dataflow.ops.sizes import smaller
from dataflow.primitives import elementwise as each
from dataflow.primitives.elementwise import select
from dataflow.primitives.indexing import Gather
from dataflow.primitives.movement import sizes_of
from dataflow.primitives.shaping import ExpandDims, Squeeze
from dataflow.primitives.sorting import ArgSort
from dataflow.signal.transforms import resized
from dataflow.torch.ops.elementwise import equals
from dataflow.torch.ops.numbers import require
from dataflow.torch.ops.reductions import reduced
from dataflow.torch.ops.shapes import expanded, moved, part, same_shape
from dataflow.torch.registry import Call, converts


def _t(x: Tensor) -> Tensor:
    return moved(x, -1, -2)


def _split(stacked: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """A routine's matrix, and the row below it, which is as long as the diagonal."""
    row = Squeeze((-2,))(part(stacked, -2, -1, None))
    return part(stacked, -2, 0, -1), part(row, -1, 0, smaller(*sizes_of(x)[-2:]))


def _identity(call: Call, number: int = 0) -> Tensor:
    *batch, rows, columns = call.shape(number)
    return eye(rows, columns, batch, call.dtype)


@converts("_linalg_check_errors", is_check=True)
def check_errors(call: Call, info: Tensor, name: str, *, is_matrix: bool = True) -> None:
    fault = "is not positive definite" if "cholesky" in name else "is singular"
    require(call, equals(info, 0), f"{name}: A matrix {fault}.")


def _checked(call: Call, info: Tensor, is_wanted: bool) -> Tensor:
    if is_wanted:
        check_errors(call, info, str(call.node.target))
    return info


@converts("linalg_lu_factor_ex")
def lu_factor(
    call: Call, x: Tensor, *, pivot: bool = True, check_errors: bool = False
) -> list[Tensor]:
    if not pivot:
        raise UnimplementedError("It always pivots. Leave `pivot` as it is.")
    factors, swaps = _split(routines.PivotedLU()(x), x)
    # The place of the first zero on the diagonal, from 1.
    length = sizes_of(swaps)[-1]
    places = select(equals(diag_part(factors), 0), counted(length, 1), dtypes.int64.max)
    first = reduced(each.minimum, places, -1, False)
    return [factors, swaps, _checked(call, select(first <= length, first, 0), check_errors)]


def _row_order(call: Call, factors: Tensor, swaps: Tensor) -> Tensor:
    *batch, rows, _ = sizes_of(factors)
    if 0 in swaps._type.shape:
        return expanded(counted(rows), (*batch, rows))
    order = routines.RowOrder(rows)(ExpandDims(-2)(call.operand(swaps, factors.dtype)))
    return call.operand(Squeeze((-2,))(order), dtypes.int64)


@converts("lu_unpack")
def lu_unpack(call: Call, factors: Tensor, swaps: Tensor, data: bool, pivots: bool) -> list[Tensor]:
    rows, columns = sizes_of(factors)[-2:]
    shorter, nothing = smaller(rows, columns), zeros([0], call.dtype)
    order = each.equal(
        ExpandDims(1)(counted(rows)), ExpandDims(-2)(_row_order(call, factors, swaps))
    )
    below = ExpandDims(1)(counted(rows)) > counted(shorter)
    lower = select(below, part(factors, -1, 0, shorter), eye(rows, shorter, dtype=call.dtype))
    upper = band_part(part(factors, -2, 0, shorter), 0, -1)
    return [order if pivots else nothing, *((lower, upper) if data else (nothing, nothing))]


@converts("linalg_lu")
def lu(call: Call, x: Tensor, *, pivot: bool = True) -> list[Tensor]:
    factors, swaps, _ = lu_factor(call, x, pivot=pivot)
    return lu_unpack(call, factors, swaps, True, True)


def _rows_in_order(x: Tensor, order: Tensor, batch: Any) -> Tensor:
    table = expanded(x, (*batch, *sizes_of(x)[-2:]))
    return Gather(len(batch), len(batch))(table, expanded(order, (*batch, sizes_of(order)[-1])))


def _lu_solved(
    call: Call, factors: Tensor, swaps: Tensor, b: Tensor, batch: Any, adjoint: bool
) -> Tensor:
    order = _row_order(call, factors, swaps)
    if adjoint:
        x = Substitution(False, True)(_t(factors), Substitution(True)(_t(factors), b))
        return _rows_in_order(x, ArgSort()(order), batch)
    y = Substitution(True, True)(factors, _rows_in_order(b, order, batch))
    return Substitution(False)(factors, y)


@converts("linalg_lu_solve")
def lu_solve(
    call: Call,
    factors: Tensor,
    swaps: Tensor,
    b: Tensor,
    *,
    left: bool = True,
    adjoint: bool = False,
) -> Tensor:
    batch = call.shape()[:-2]
    if left:
        return _lu_solved(call, factors, swaps, b, batch, adjoint)
    return _t(_lu_solved(call, factors, swaps, _t(b), batch, not adjoint))


@converts("_linalg_solve_ex")
def solve(
    call: Call, a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False
) -> list[Tensor]:
    factors, swaps, info = lu_factor(call, a, check_errors=check_errors)
    if b._type.rank == 1 or same_shape(call.example(0).shape[:-1], call.example(1).shape):
        x = _lu_solved(call, factors, swaps, ExpandDims(-1)(b), call.shape()[:-1], not left)
        return [Squeeze((-1,))(x), factors, swaps, info]
    return [lu_solve(call, factors, swaps, b, left=left), factors, swaps, info]


@converts("linalg_inv_ex")
def inverse(call: Call, a: Tensor, *, check_errors: bool = False) -> list[Tensor]:
    factors, swaps, info = lu_factor(call, a, check_errors=check_errors)
    return [lu_solve(call, factors, swaps, _identity(call)), info]


def _signed_diagonal(factors: Tensor, swaps: Tensor) -> Tensor:
    """Its product is the determinant."""
    is_swapped = each.not_equal(each.Cast(dtypes.int64)(swaps), counted(sizes_of(swaps)[-1], 1))
    return select(is_swapped, -diag_part(factors), diag_part(factors))


@converts("_linalg_det")
def det(call: Call, a: Tensor) -> list[Tensor]:
    factors, swaps, _ = lu_factor(call, a)
    return [reduced(each.multiply, _signed_diagonal(factors, swaps), -1, False), factors, swaps]


@converts("_linalg_slogdet")
def slogdet(call: Call, a: Tensor) -> list[Tensor]:
    factors, swaps, _ = lu_factor(call, a)
    diagonal = _signed_diagonal(factors, swaps)
    sign = reduced(each.multiply, each.sign(diagonal), -1, False)
    return [sign, reduced(each.add, each.log(abs(diagonal)), -1, False), factors, swaps]


@converts("linalg_solve_triangular")
def solve_triangular(
    call: Call, a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    if left:
        return Substitution(not upper, unitriangular)(a, b)
    return _t(Substitution(upper, unitriangular)(_t(a), _t(b)))


@converts("triangular_solve")
def triangular_solve(
    call: Call, b: Tensor, a: Tensor, upper: bool, transpose: bool, unitriangular: bool
) -> list[Tensor]:
    x = Substitution(upper == transpose, unitriangular)(_t(a) if transpose else a, b)
    return [x, expanded(a, call.shape(1))]


@converts("linalg_cholesky_ex")
def cholesky_ex(
    call: Call, a: Tensor, *, upper: bool = False, check_errors: bool = False
) -> list[Tensor]:
    factor, row = _split(routines.PartialCholesky()(_t(a) if upper else a), a)
    info = _checked(call, reduced(each.add, row, -1, False), check_errors)
    return [_t(factor) if upper else factor, info]


@converts("cholesky")
def cholesky(call: Call, a: Tensor, upper: bool) -> Tensor:
    return cholesky_ex(call, a, upper=upper, check_errors=True)[0]


@converts("cholesky_solve")
def cholesky_solve(call: Call, b: Tensor, factor: Tensor, upper: bool) -> Tensor:
    lower = _t(factor) if upper else factor
    return Substitution(False)(_t(lower), Substitution(True)(lower, b))


@converts("cholesky_inverse")
def cholesky_inverse(call: Call, factor: Tensor, upper: bool) -> Tensor:
    return cholesky_solve(call, _identity(call), factor, upper)


@converts("linalg_qr")
def qr(call: Call, a: Tensor, mode: str) -> list[Tensor]:
    q, r = solves.qr(a, mode == "complete")
    if mode == "r":
        return [zeros([0], call.dtype), r]
    return [_identity(call) if 0 in a._type.shape else q, r]


@converts("geqrf")
def geqrf(call: Call, a: Tensor) -> list[Tensor]:
    return list(_split(routines.Reflectors()(a), a))


@converts("linalg_householder_product")
def householder_product(call: Call, vectors: Tensor, scales: Tensor) -> Tensor:
    # A reflection with a scale of zero does nothing.
    padded = resized(scales, sizes_of(vectors)[-1])
    return routines.ReflectorProduct()(vectors, ExpandDims(-2)(padded))


@converts("ormqr")
def ormqr(
    call: Call, vectors: Tensor, scales: Tensor, other: Tensor, left: bool, transpose: bool
) -> Tensor:
    q = householder_product(call, resized(vectors, sizes_of(vectors)[-2]), scales)
    return matmul(q, other, transpose) if left else matmul(other, q, False, transpose)


@converts("_linalg_svd")
def svd(
    call: Call, a: Tensor, full_matrices: bool, compute_uv: bool, *, driver: Any = None
) -> list[Tensor]:
    if not compute_uv:
        return [zeros([0], call.dtype), solves.svd(a, compute_uv=False), zeros([0], call.dtype)]
    values, u, v = solves.svd(a, full_matrices)
    if 0 in a._type.shape:
        return [_identity(call), values, _identity(call, 2)]
    return [u, values, _t(v)]


@converts("_linalg_eigh")
def eigh(call: Call, a: Tensor, triangle: str, compute_v: bool) -> list[Tensor]:
    values, vectors = solves.eigh(_t(a) if triangle.upper() == "U" else a)
    return [values, vectors if compute_v else zeros([0], call.dtype)]


@converts("linalg_eig", on_complex=True)
def eig(call: Call, a: Tensor) -> list[Tensor]:
    if a.dtype.is_complex:
        raise UnimplementedError("It takes only real matrices.")
    both = routines.Eig()(a)
    return [
        pairs.complex(both[..., 0, rows, :], both[..., 1, rows, :]) for rows in (0, slice(1, None))
    ]


@converts("_linalg_eigvals", "linalg_eigvals", on_complex=True)
def eigvals(call: Call, a: Tensor) -> Tensor:
    return eig(call, a)[0]


@converts("linalg_matrix_exp")
def matrix_exp(call: Call, a: Tensor) -> Tensor:
    return routines.MatrixExponential()(call.operand(a))
