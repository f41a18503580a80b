"""Top-level names of `df`: library."""

from dataflow import bitwise, compat, linalg, logging, losses, math
from dataflow.compat import (
    disable_eager_execution,
    disable_v2_behavior,
    enable_v2_tensorshape,
    executing_eagerly,
)
from dataflow.compat import disable_eager_execution as disable_control_flow_v2
from dataflow.compat import disable_eager_execution as disable_resource_variables
from dataflow.compat import disable_eager_execution as enable_control_flow_v2
from dataflow.compat import disable_eager_execution as enable_resource_variables
from dataflow.compat import disable_v2_behavior as disable_v2_tensorshape
from dataflow.dtypes import float16
from dataflow.dtypes import float16 as half
from dataflow.dtypes import float64 as double
from dataflow.linalg.contractions import einsum, tensordot
from dataflow.linalg.matrices import band_part as matrix_band_part
from dataflow.linalg.matrices import cross, eye, matrix_transpose, trace
from dataflow.linalg.matrices import diag as matrix_diag
from dataflow.linalg.matrices import diag_part as matrix_diag_part
from dataflow.linalg.matrices import set_diag as matrix_set_diag
from dataflow.linalg.matrices import tensor_diag as diag
from dataflow.linalg.matrices import tensor_diag_part as diag_part
from dataflow.linalg.norms import norm
from dataflow.linalg.solves import cholesky, cholesky_solve, qr, svd
from dataflow.linalg.solves import det as matrix_determinant
from dataflow.linalg.solves import eigh as self_adjoint_eig
from dataflow.linalg.solves import eigvalsh as self_adjoint_eigvals
from dataflow.linalg.solves import inv as matrix_inverse
from dataflow.linalg.solves import lstsq as matrix_solve_ls
from dataflow.linalg.solves import solve as matrix_solve
from dataflow.linalg.solves import triangular_solve as matrix_triangular_solve
from dataflow.logging import get_logger
from dataflow.nn.activations import log_sigmoid
from dataflow.ops.arrays import rank, reverse
from dataflow.ops.arrays import reverse as reverse_v2
from dataflow.ops.bits import bitcast, saturate_cast, to_double, to_float, to_int32, to_int64
from dataflow.ops.clipping import clip_by_global_norm, clip_by_norm, global_norm
from dataflow.ops.curvature import hessians
from dataflow.ops.grids import linspace, meshgrid, sequence_mask
from dataflow.ops.grids import linspace as lin_space
from dataflow.ops.inspection import get_static_value, is_tensor, newaxis
from dataflow.ops.math import (
    acos,
    acosh,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    cosh,
    digamma,
    div,
    erf,
    erfc,
    is_finite,
    is_inf,
    is_nan,
    lgamma,
    realdiv,
    rint,
    scalar_mul,
    sinh,
    tan,
    truncatediv,
    truncatemod,
)
from dataflow.ops.math import divide as truediv
from dataflow.ops.math import divide_no_nan as div_no_nan
from dataflow.ops.math import floordiv as floor_div
from dataflow.ops.math import floormod as mod
from dataflow.ops.random import multinomial, random_shuffle
from dataflow.ops.reductions import argmax as arg_max
from dataflow.ops.reductions import argmin as arg_min
from dataflow.ops.reductions import count_nonzero
from dataflow.ops.several import shape_n, tuple
from dataflow.ops.splitting import depth_to_space, space_to_depth, split, unstack
from dataflow.shapes import Dimension, dimension_value

__all__ = [
    "Dimension",
    "acos",
    "acosh",
    "arg_max",
    "arg_min",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "bitcast",
    "bitwise",
    "cholesky",
    "cholesky_solve",
    "clip_by_global_norm",
    "clip_by_norm",
    "compat",
    "cosh",
    "count_nonzero",
    "cross",
    "depth_to_space",
    "diag",
    "diag_part",
    "digamma",
    "dimension_value",
    "disable_control_flow_v2",
    "disable_eager_execution",
    "disable_resource_variables",
    "disable_v2_behavior",
    "disable_v2_tensorshape",
    "div",
    "div_no_nan",
    "double",
    "einsum",
    "enable_control_flow_v2",
    "enable_resource_variables",
    "enable_v2_tensorshape",
    "erf",
    "erfc",
    "executing_eagerly",
    "eye",
    "float16",
    "floor_div",
    "get_logger",
    "get_static_value",
    "global_norm",
    "half",
    "hessians",
    "is_finite",
    "is_inf",
    "is_nan",
    "is_tensor",
    "lgamma",
    "lin_space",
    "linalg",
    "linspace",
    "log_sigmoid",
    "logging",
    "losses",
    "math",
    "matrix_band_part",
    "matrix_determinant",
    "matrix_diag",
    "matrix_diag_part",
    "matrix_inverse",
    "matrix_set_diag",
    "matrix_solve",
    "matrix_solve_ls",
    "matrix_transpose",
    "matrix_triangular_solve",
    "meshgrid",
    "mod",
    "multinomial",
    "newaxis",
    "norm",
    "qr",
    "random_shuffle",
    "rank",
    "realdiv",
    "reverse",
    "reverse_v2",
    "rint",
    "saturate_cast",
    "scalar_mul",
    "self_adjoint_eig",
    "self_adjoint_eigvals",
    "sequence_mask",
    "shape_n",
    "sinh",
    "space_to_depth",
    "split",
    "svd",
    "tan",
    "tensordot",
    "to_double",
    "to_float",
    "to_int32",
    "to_int64",
    "trace",
    "truediv",
    "truncatediv",
    "truncatemod",
    "tuple",
    "unstack",
]
