"""Other spellings in `df.nn`, and the names that it takes from other packages."""

from dataflow.linalg import norms
from dataflow.nn import activations, normalization
from dataflow.ops import math, reductions, sorting
from dataflow.ops.indexing import splitting

depth_to_space = splitting.depth_to_space
in_top_k = sorting.in_top_k
l2_normalize = norms.l2_normalize
lrn = normalization.local_response_normalization
sigmoid = math.sigmoid
silu = activations.swish
space_to_depth = splitting.space_to_depth
tanh = math.tanh
top_k = sorting.top_k
zero_fraction = reductions.zero_fraction
