"""Other spellings in `df.linalg`, and the names that it takes from other packages."""

from dataflow.linalg import matrices
from dataflow.ops import clipping, linalg

global_norm = clipping.global_norm
matmul = linalg.matmul
transpose = matrices.matrix_transpose
