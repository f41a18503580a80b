"""Other spellings in `df`, which TensorFlow 1 has."""

from dataflow import debugging, initializers, linalg, math
from dataflow.core import variables
from dataflow.ops import arrays, grids
from dataflow.ops.indexing import scatters

all_variables = variables.global_variables
constant_initializer = initializers.constant
diag = linalg.tensor_diag
diag_part = linalg.tensor_diag_part
div_no_nan = math.divide_no_nan
floor_div = math.floordiv
glorot_normal_initializer = initializers.glorot_normal
glorot_uniform_initializer = initializers.glorot_uniform
initialize_all_variables = variables.global_variables_initializer
initialize_local_variables = variables.local_variables_initializer
initialize_variables = variables.variables_initializer
lin_space = grids.linspace
matrix_band_part = linalg.band_part
matrix_determinant = linalg.det
matrix_diag = linalg.diag
matrix_diag_part = linalg.diag_part
matrix_inverse = linalg.inv
matrix_set_diag = linalg.set_diag
matrix_solve = linalg.solve
matrix_solve_ls = linalg.lstsq
matrix_triangular_solve = linalg.triangular_solve
ones_initializer = initializers.ones
orthogonal_initializer = initializers.orthogonal
random_normal_initializer = initializers.random_normal
random_uniform_initializer = initializers.random_uniform
reverse_v2 = arrays.reverse
self_adjoint_eig = linalg.eigh
self_adjoint_eigvals = linalg.eigvalsh
tensor_scatter_add = scatters.tensor_scatter_nd_add
tensor_scatter_sub = scatters.tensor_scatter_nd_sub
tensor_scatter_update = scatters.tensor_scatter_nd_update
truncated_normal_initializer = initializers.truncated_normal
variance_scaling_initializer = initializers.variance_scaling
verify_tensor_all_finite = debugging.assert_all_finite
zeros_initializer = initializers.zeros
