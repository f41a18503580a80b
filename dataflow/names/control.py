"""Top-level names of `df`: control."""

from dataflow.dtypes import complex64, complex128, string
from dataflow.flow.branches import case, cond, switch_case
from dataflow.flow.custom import custom_gradient
from dataflow.flow.functional import foldl, foldr, map_fn, scan
from dataflow.flow.hosted import numpy_function, py_func
from dataflow.flow.loops import while_loop
from dataflow.flow.selection import boolean_mask, dynamic_partition, unique, unique_with_counts
from dataflow.flow.tensor_array import TensorArray
from dataflow.graph import add_to_collections, get_collection_ref, get_default_session, init_scope

__all__ = [
    "TensorArray",
    "add_to_collections",
    "boolean_mask",
    "case",
    "complex64",
    "complex128",
    "cond",
    "custom_gradient",
    "dynamic_partition",
    "foldl",
    "foldr",
    "get_collection_ref",
    "get_default_session",
    "init_scope",
    "map_fn",
    "numpy_function",
    "py_func",
    "scan",
    "string",
    "switch_case",
    "unique",
    "unique_with_counts",
    "while_loop",
]
