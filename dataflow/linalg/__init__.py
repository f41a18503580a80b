"""Linear algebra. A tensor's last two axes are its matrices, and the others a batch."""

from typing import TYPE_CHECKING

from dataflow.api.namespaces import publish

if TYPE_CHECKING:
    from dataflow.linalg.contractions import einsum, matvec, tensordot
    from dataflow.linalg.matrices import (
        adjoint,
        band_part,
        cross,
        diag,
        diag_part,
        eye,
        matrix_transpose,
        set_diag,
        tensor_diag,
        tensor_diag_part,
        trace,
    )
    from dataflow.linalg.matrices import matrix_transpose as transpose
    from dataflow.linalg.norms import l2_normalize, norm, normalize
    from dataflow.linalg.solves import (
        cholesky,
        cholesky_solve,
        det,
        eigh,
        eigvalsh,
        inv,
        logdet,
        lstsq,
        pinv,
        qr,
        slogdet,
        solve,
        svd,
        triangular_solve,
    )
    from dataflow.ops.clipping import global_norm
    from dataflow.ops.linalg import matmul

__all__ = [
    "adjoint",
    "band_part",
    "cholesky",
    "cholesky_solve",
    "cross",
    "det",
    "diag",
    "diag_part",
    "eigh",
    "eigvalsh",
    "einsum",
    "eye",
    "global_norm",
    "inv",
    "l2_normalize",
    "logdet",
    "lstsq",
    "matmul",
    "matrix_transpose",
    "matvec",
    "norm",
    "normalize",
    "pinv",
    "qr",
    "set_diag",
    "slogdet",
    "solve",
    "svd",
    "tensor_diag",
    "tensor_diag_part",
    "tensordot",
    "trace",
    "transpose",
    "triangular_solve",
]

publish(__name__)
