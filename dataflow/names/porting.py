"""Top-level names of `df` that mostly older scripts use."""

from dataflow import test
from dataflow.ops.placing import dynamic_stitch, sparse_to_dense
from dataflow.scopes import make_template
from dataflow.variables import global_variables as all_variables
from dataflow.variables import local_variables_initializer as initialize_local_variables
from dataflow.variables import variables_initializer as initialize_variables

__all__ = [
    "all_variables",
    "dynamic_stitch",
    "initialize_local_variables",
    "initialize_variables",
    "make_template",
    "sparse_to_dense",
    "test",
]
