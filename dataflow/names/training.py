"""Top-level names of `df`: training."""

from dataflow import initializers, layers, metrics, regularizers
from dataflow.layers import Input
from dataflow.module import Module
from dataflow.scopes import (
    AUTO_REUSE,
    VariableScope,
    get_variable,
    get_variable_scope,
    variable_scope,
)
from dataflow.train.averages import moving_average_variables
from dataflow.variables import (
    global_variables_initializer,
    local_variables,
    local_variables_initializer,
    model_variables,
)

constant_initializer = initializers.constant
glorot_normal_initializer = initializers.glorot_normal
glorot_uniform_initializer = initializers.glorot_uniform
ones_initializer = initializers.ones
orthogonal_initializer = initializers.orthogonal
random_normal_initializer = initializers.random_normal
random_uniform_initializer = initializers.random_uniform
truncated_normal_initializer = initializers.truncated_normal
variance_scaling_initializer = initializers.variance_scaling
zeros_initializer = initializers.zeros
# Many scripts still use this older spelling.
initialize_all_variables = global_variables_initializer

__all__ = [
    "AUTO_REUSE",
    "Input",
    "Module",
    "VariableScope",
    "constant_initializer",
    "get_variable",
    "get_variable_scope",
    "glorot_normal_initializer",
    "glorot_uniform_initializer",
    "initialize_all_variables",
    "initializers",
    "layers",
    "local_variables",
    "local_variables_initializer",
    "metrics",
    "model_variables",
    "moving_average_variables",
    "ones_initializer",
    "orthogonal_initializer",
    "random_normal_initializer",
    "random_uniform_initializer",
    "regularizers",
    "truncated_normal_initializer",
    "variable_scope",
    "variance_scaling_initializer",
    "zeros_initializer",
]
