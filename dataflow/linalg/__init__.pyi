from .aliases import global_norm as global_norm, matmul as matmul, transpose as transpose
from .contractions import einsum as einsum, matvec as matvec, tensordot as tensordot
from .matrices import (
    adjoint as adjoint,
    band_part as band_part,
    cross as cross,
    diag as diag,
    diag_part as diag_part,
    eye as eye,
    matrix_transpose as matrix_transpose,
    set_diag as set_diag,
    tensor_diag as tensor_diag,
    tensor_diag_part as tensor_diag_part,
    trace as trace,
)
from .norms import l2_normalize as l2_normalize, norm as norm, normalize as normalize
from .solves import (
    cholesky as cholesky,
    cholesky_solve as cholesky_solve,
    det as det,
    eigh as eigh,
    eigvalsh as eigvalsh,
    inv as inv,
    logdet as logdet,
    lstsq as lstsq,
    pinv as pinv,
    qr as qr,
    slogdet as slogdet,
    solve as solve,
    svd as svd,
    triangular_solve as triangular_solve,
)
