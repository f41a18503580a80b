"""Write the model once, for one device. It runs on whatever devices there are.

`__all__` is the whole public interface, here and in each namespace that it names. Each name loads
when it is first used, from where the imports below say (see `namespaces.py`).
"""

# ruff: noqa: I001, RUF022

from typing import TYPE_CHECKING

from dataflow.api.namespaces import publish

__version__ = "0.1.0"

# fmt: off
__all__ = [
    # Namespaces
    "bitwise", "callbacks", "compat", "data", "debugging", "distribute", "dtypes", "errors",
    "image", "initializers", "io", "layers", "linalg", "logging", "losses", "math", "metrics", "nn",
    "onnx", "random", "regularizers", "saved_model", "signal", "summary", "test", "train",
    # Sessions and devices
    "ConfigProto", "GPUOptions", "InteractiveSession", "LogicalDevice", "Session", "colocate_with",
    "device", "get_default_session", "list_devices",
    # Models and functions
    "Input", "Model", "Module", "Sequential", "function",
    # Graphs
    "Graph", "GraphKeys", "add_to_collection", "add_to_collections", "control_dependencies",
    "ensure_shape", "get_collection", "get_collection_ref", "get_default_graph", "group",
    "identity", "init_scope", "name_scope", "no_op", "reset_default_graph", "tuple",
    # Tensors and their shapes
    "Dimension", "IndexedSlices", "Operation", "Tensor", "TensorShape", "TensorSpec",
    "dimension_value", "get_static_value", "is_tensor", "newaxis",
    # Element types and conversions
    "DType", "as_dtype", "bitcast", "bool", "cast", "complex64", "complex128", "double", "float16",
    "float32", "float64", "half", "int8", "int16", "int32", "int64", "saturate_cast", "string",
    "to_double", "to_float", "to_int32", "to_int64", "uint8", "uint16", "uint32", "uint64",
    # Variables
    "AUTO_REUSE", "Variable", "VariableScope", "assign", "assign_add", "assign_sub",
    "constant_initializer", "get_variable", "get_variable_scope", "global_variables",
    "global_variables_initializer", "glorot_normal_initializer", "glorot_uniform_initializer",
    "local_variables", "local_variables_initializer", "make_template", "model_variables",
    "moving_average_variables", "ones_initializer", "orthogonal_initializer",
    "random_normal_initializer", "random_uniform_initializer", "trainable_variables",
    "truncated_normal_initializer", "variable_scope", "variables_initializer",
    "variance_scaling_initializer", "zeros_initializer",
    # Making tensors
    "constant", "convert_to_tensor", "fill", "linspace", "meshgrid", "one_hot", "ones", "ones_like",
    "placeholder", "placeholder_with_default", "range", "sequence_mask", "zeros", "zeros_like",
    # Random numbers
    "multinomial", "random_crop", "random_normal", "random_shuffle", "random_uniform",
    "set_random_seed", "truncated_normal",
    # Elementwise maths
    "abs", "acos", "acosh", "add", "add_n", "angle", "asin", "asinh", "atan", "atan2", "atanh",
    "ceil", "complex", "conj", "cos", "cosh", "digamma", "div", "divide", "equal", "erf", "erfc",
    "exp", "expm1", "floor", "floordiv", "floormod", "greater", "greater_equal", "imag",
    "is_finite", "is_inf", "is_nan", "less", "less_equal", "lgamma", "log", "log1p", "log_sigmoid",
    "logical_and", "logical_not", "logical_or", "logical_xor", "maximum", "minimum", "mod",
    "multiply", "negative", "not_equal", "pow", "real", "realdiv", "reciprocal", "rint", "round",
    "rsqrt", "scalar_mul", "sigmoid", "sign", "sin", "sinh", "sqrt", "square", "squared_difference",
    "subtract", "tan", "tanh", "truediv", "truncatediv", "truncatemod", "where", "where_v2",
    # Reductions, scans and segments
    "argmax", "argmin", "bincount", "confusion_matrix", "count_nonzero", "cumprod", "cumsum",
    "reduce_all", "reduce_any", "reduce_logsumexp", "reduce_max", "reduce_mean", "reduce_min",
    "reduce_prod", "reduce_sum", "segment_max", "segment_mean", "segment_min", "segment_prod",
    "segment_sum", "unsorted_segment_max", "unsorted_segment_mean", "unsorted_segment_min",
    "unsorted_segment_prod", "unsorted_segment_sqrt_n", "unsorted_segment_sum",
    # Rearranging
    "broadcast_to", "concat", "depth_to_space", "expand_dims", "pad", "rank", "reshape", "reverse",
    "shape", "shape_n", "size", "slice", "space_to_depth", "split", "squeeze", "stack",
    "strided_slice", "tile", "transpose", "unstack",
    # Gathering, scattering and sorting
    "argsort", "batch_gather", "boolean_mask", "dynamic_partition", "dynamic_stitch", "gather",
    "gather_nd", "invert_permutation", "repeat", "reverse_sequence", "roll", "scatter_add",
    "scatter_div", "scatter_max", "scatter_min", "scatter_mul", "scatter_nd", "scatter_nd_add",
    "scatter_nd_sub", "scatter_nd_update", "scatter_sub", "scatter_update", "searchsorted", "sort",
    "sparse_to_dense", "tensor_scatter_nd_add", "tensor_scatter_nd_max", "tensor_scatter_nd_min",
    "tensor_scatter_nd_sub", "tensor_scatter_nd_update", "unique", "unique_with_counts",
    # Linear algebra and Fourier transforms
    "cholesky", "cholesky_solve", "cross", "einsum", "eye", "fft", "fft2d", "ifft", "ifft2d",
    "matmul", "matrix_transpose", "norm", "qr", "svd", "tensordot", "trace",
    # Control flow
    "TensorArray", "case", "cond", "foldl", "foldr", "map_fn", "scan", "switch_case", "while_loop",
    # Gradients and clipping
    "clip_by_global_norm", "clip_by_norm", "clip_by_value", "custom_gradient", "global_norm",
    "gradients", "hessians", "stop_gradient",
    # Your own code as an op
    "custom_kernel", "numpy_function", "py_func",
    # Checks, messages and files
    "Assert", "Print", "Summary", "assert_equal", "assert_greater", "assert_greater_equal",
    "assert_less", "assert_less_equal", "assert_near", "assert_negative", "assert_non_negative",
    "assert_non_positive", "assert_none_equal", "assert_positive", "assert_rank",
    "assert_rank_at_least", "check_numerics", "get_logger", "print", "read_file", "write_file",
    # TensorFlow 1's switches
    "disable_control_flow_v2", "disable_eager_execution", "disable_resource_variables",
    "disable_v2_behavior", "disable_v2_tensorshape", "enable_control_flow_v2",
    "enable_resource_variables", "enable_v2_tensorshape", "executing_eagerly",
    # Older spellings
    "all_variables", "arg_max", "arg_min", "diag", "diag_part", "div_no_nan", "floor_div",
    "initialize_all_variables", "initialize_local_variables", "initialize_variables", "lin_space",
    "matrix_band_part", "matrix_determinant", "matrix_diag", "matrix_diag_part", "matrix_inverse",
    "matrix_set_diag", "matrix_solve", "matrix_solve_ls", "matrix_triangular_solve", "reverse_v2",
    "self_adjoint_eig", "self_adjoint_eigvals", "tensor_scatter_add", "tensor_scatter_sub",
    "tensor_scatter_update", "verify_tensor_all_finite",
]

if TYPE_CHECKING:
    # Namespaces
    from dataflow import (
        bitwise, compat, data, debugging, dtypes, errors, image, initializers, io, layers, linalg,
        logging, losses, math, metrics, nn, onnx, random, regularizers, saved_model, signal,
        summary, test, train,
    )
    from placement import distribute
    from dataflow import callbacks

    # Sessions and devices
    from workers.config import ConfigProto, GPUOptions
    from workers.devices.selection import LogicalDevice
    from workers.cluster.discovery import list_devices
    from workers.session import InteractiveSession, Session
    from dataflow.core.default_graph import colocate_with, device, get_default_session

    # Models and functions
    from dataflow.layers import Input
    from dataflow.core.module import Module
    from dataflow.models.function import function
    from dataflow.models.model import Model, Sequential

    # Graphs
    from dataflow.core.default_graph import (
        add_to_collection, add_to_collections, control_dependencies, get_collection,
        get_collection_ref, init_scope, name_scope,
    )
    from dataflow.core.graph import Graph, GraphKeys, get_default_graph, reset_default_graph
    from dataflow.ops.control import ensure_shape, group, identity, no_op
    from dataflow.ops.several import tuple

    # Tensors and their shapes
    from dataflow.ops.inspection import get_static_value, is_tensor, newaxis
    from dataflow.core.shapes import Dimension, TensorShape, dimension_value
    from dataflow.core.sparse import IndexedSlices
    from dataflow.core.specs import TensorSpec
    from dataflow.core.tensor import Operation, Tensor

    # Element types and conversions
    from dataflow.dtypes import (
        DType, as_dtype, bool, complex64, complex128, double, float16, float32, float64, half, int8,
        int16, int32, int64, string, uint8, uint16, uint32, uint64,
    )
    from dataflow.ops.bits import bitcast, saturate_cast, to_double, to_float, to_int32, to_int64
    from dataflow.ops.math import cast

    # Variables
    from dataflow.core.scopes import (
        AUTO_REUSE, VariableScope, get_variable, get_variable_scope, make_template, variable_scope,
    )
    from dataflow.train.averages import moving_average_variables
    from dataflow.core.variables import (
        Variable, assign, assign_add, assign_sub, global_variables, global_variables_initializer,
        local_variables, local_variables_initializer, model_variables, trainable_variables,
        variables_initializer,
    )
    from dataflow.initializers import (
        constant as constant_initializer, glorot_normal as glorot_normal_initializer,
        glorot_uniform as glorot_uniform_initializer, ones as ones_initializer,
        orthogonal as orthogonal_initializer, random_normal as random_normal_initializer,
        random_uniform as random_uniform_initializer,
        truncated_normal as truncated_normal_initializer,
        variance_scaling as variance_scaling_initializer, zeros as zeros_initializer,
    )

    # Making tensors
    from dataflow.ops.arrays import one_hot, range
    from dataflow.ops.creation import (
        constant, convert_to_tensor, fill, ones, ones_like, placeholder, placeholder_with_default,
        zeros, zeros_like,
    )
    from dataflow.ops.grids import linspace, meshgrid, sequence_mask

    # Random numbers
    from dataflow.image import random_crop
    from dataflow.ops.random import (
        multinomial, random_normal, random_shuffle, random_uniform, set_random_seed,
        truncated_normal,
    )

    # Elementwise maths
    from dataflow.math import (
        abs, acos, acosh, add, add_n, angle, asin, asinh, atan, atan2, atanh, ceil, conj, cos, cosh,
        digamma, divide, equal, erf, erfc, exp, expm1, floor, floordiv, floormod, greater,
        greater_equal, imag, is_finite, is_inf, is_nan, less, less_equal, lgamma, log, log1p,
        log_sigmoid, logical_and, logical_not, logical_or, logical_xor, maximum, minimum, mod,
        multiply, negative, not_equal, pow, real, reciprocal, rint, round, rsqrt, scalar_mul,
        sigmoid, sign, sin, sinh, sqrt, square, squared_difference, subtract, tan, tanh, truediv,
    )
    from dataflow.ops.math import div, realdiv, truncatediv, truncatemod, where, where_v2
    from dataflow.ops.pairs import complex

    # Reductions, scans and segments
    from dataflow.math import (
        argmax, argmin, bincount, confusion_matrix, count_nonzero, cumprod, cumsum, reduce_all,
        reduce_any, reduce_logsumexp, reduce_max, reduce_mean, reduce_min, reduce_prod, reduce_sum,
        segment_max, segment_mean, segment_min, segment_prod, segment_sum, unsorted_segment_max,
        unsorted_segment_mean, unsorted_segment_min, unsorted_segment_prod, unsorted_segment_sqrt_n,
        unsorted_segment_sum,
    )

    # Rearranging
    from dataflow.ops.arrays import (
        broadcast_to, concat, expand_dims, pad, rank, reshape, reverse, shape, size, squeeze, stack,
        tile, transpose,
    )
    from dataflow.ops.several import shape_n
    from dataflow.ops.indexing.slicing import slice, strided_slice
    from dataflow.ops.indexing.splitting import depth_to_space, space_to_depth, split, unstack

    # Gathering, scattering and sorting
    from dataflow.ops.indexing.selection import (
        boolean_mask, dynamic_partition, unique, unique_with_counts,
    )
    from dataflow.ops.indexing.gathers import (
        batch_gather, gather, gather_nd, repeat, reverse_sequence, roll,
    )
    from dataflow.ops.placing import dynamic_stitch, sparse_to_dense
    from dataflow.ops.indexing.scatters import (
        invert_permutation, scatter_add, scatter_div, scatter_max, scatter_min, scatter_mul,
        scatter_nd, scatter_nd_add, scatter_nd_sub, scatter_nd_update, scatter_sub, scatter_update,
        tensor_scatter_nd_add, tensor_scatter_nd_max, tensor_scatter_nd_min, tensor_scatter_nd_sub,
        tensor_scatter_nd_update,
    )
    from dataflow.ops.sorting import argsort, searchsorted, sort

    # Linear algebra and Fourier transforms
    from dataflow.linalg import (
        cholesky, cholesky_solve, cross, einsum, eye, matmul, matrix_transpose, norm, qr, svd,
        tensordot, trace,
    )
    from dataflow.signal import fft, fft2d, ifft, ifft2d

    # Control flow
    from dataflow.flow.branches import case, cond, switch_case
    from dataflow.flow.functional import foldl, foldr, map_fn, scan
    from dataflow.flow.loops import while_loop
    from dataflow.flow.tensor_array import TensorArray

    # Gradients and clipping
    from dataflow.autodiff.gradients import gradients
    from dataflow.flow.custom import custom_gradient
    from dataflow.ops.clipping import clip_by_global_norm, clip_by_norm, global_norm
    from dataflow.ops.control import stop_gradient
    from dataflow.autodiff.gradients import hessians
    from dataflow.ops.math import clip_by_value

    # Your own code as an op
    from dataflow.flow.hosted import numpy_function, py_func
    from dataflow.ops.custom import custom_kernel

    # Checks, messages and files
    from dataflow.debugging import (
        Assert, Print, assert_equal, assert_greater, assert_greater_equal, assert_less,
        assert_less_equal, assert_near, assert_negative, assert_non_negative, assert_non_positive,
        assert_none_equal, assert_positive, assert_rank, assert_rank_at_least, check_numerics,
        print,
    )
    from dataflow.io import read_file, write_file
    from dataflow.logging import get_logger
    from tensorboardX.proto.summary_pb2 import Summary

    # TensorFlow 1's switches
    from dataflow.compat import (
        disable_control_flow_v2, disable_eager_execution, disable_resource_variables,
        disable_v2_behavior, disable_v2_tensorshape, enable_control_flow_v2,
        enable_resource_variables, enable_v2_tensorshape, executing_eagerly,
    )

    # Older spellings
    from dataflow.debugging import assert_all_finite as verify_tensor_all_finite
    from dataflow.linalg import (
        band_part as matrix_band_part, det as matrix_determinant, diag as matrix_diag,
        diag_part as matrix_diag_part, eigh as self_adjoint_eig, eigvalsh as self_adjoint_eigvals,
        inv as matrix_inverse, lstsq as matrix_solve_ls, set_diag as matrix_set_diag,
        solve as matrix_solve, tensor_diag as diag, tensor_diag_part as diag_part,
        triangular_solve as matrix_triangular_solve,
    )
    from dataflow.math import divide_no_nan as div_no_nan, floordiv as floor_div
    from dataflow.ops.arrays import reverse as reverse_v2
    from dataflow.ops.grids import linspace as lin_space
    from dataflow.ops.reductions import arg_max, arg_min
    from dataflow.ops.indexing.scatters import (
        tensor_scatter_nd_add as tensor_scatter_add, tensor_scatter_nd_sub as tensor_scatter_sub,
        tensor_scatter_nd_update as tensor_scatter_update,
    )
    from dataflow.core.variables import (
        global_variables as all_variables, global_variables_initializer as initialize_all_variables,
        local_variables_initializer as initialize_local_variables,
        variables_initializer as initialize_variables,
    )
# fmt: on

publish(__name__)
