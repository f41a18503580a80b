# The names of `df`. lazy_loader reads only relative imports, so names from outside the package
# are assigned here, and given to `publish_stub` too.

# ruff: noqa: E402
# fmt: off
import placement.distribute
import tensorboardX.proto.summary_pb2
import workers.cluster.discovery
import workers.config
import workers.devices.selection
import workers.session

__version__: str

# Namespaces
from . import (
    bitwise as bitwise, callbacks as callbacks, compat as compat, data as data,
    debugging as debugging, dtypes as dtypes, errors as errors, image as image,
    initializers as initializers, io as io, layers as layers, linalg as linalg, logging as logging,
    losses as losses, math as math, metrics as metrics, nn as nn, onnx as onnx, random as random,
    regularizers as regularizers, saved_model as saved_model, signal as signal, summary as summary,
    torch as torch,
    test as test, train as train,
)
distribute = placement.distribute

# Sessions and devices
from .core.default_graph import (
    colocate_with as colocate_with, device as device, get_default_session as get_default_session,
)
ConfigProto = workers.config.ConfigProto
GPUOptions = workers.config.GPUOptions
LogicalDevice = workers.devices.selection.LogicalDevice
list_devices = workers.cluster.discovery.list_devices
InteractiveSession = workers.session.InteractiveSession
Session = workers.session.Session

# Models and functions
from .core.module import Module as Module
from .layers import Input as Input
from .models.function import function as function
from .models.model import Model as Model, Sequential as Sequential

# Graphs
from .core.default_graph import (
    add_to_collection as add_to_collection, add_to_collections as add_to_collections,
    control_dependencies as control_dependencies, get_collection as get_collection,
    get_collection_ref as get_collection_ref, init_scope as init_scope, name_scope as name_scope,
)
from .core.graph import (
    Graph as Graph, GraphKeys as GraphKeys, get_default_graph as get_default_graph,
    reset_default_graph as reset_default_graph,
)
from .ops.control import (
    ensure_shape as ensure_shape, group as group, identity as identity, no_op as no_op,
)
from .ops.several import tuple as tuple

# Tensors and their shapes
from .core.shapes import (
    Dimension as Dimension, TensorShape as TensorShape, dimension_value as dimension_value,
)
from .core.sparse import IndexedSlices as IndexedSlices
from .core.specs import TensorSpec as TensorSpec
from .core.tensor import Operation as Operation, Tensor as Tensor
from .ops.inspection import (
    get_static_value as get_static_value, is_tensor as is_tensor, newaxis as newaxis,
)

# Element types and conversions
from .dtypes import (
    DType as DType, as_dtype as as_dtype, bfloat16 as bfloat16, bool as bool,
    complex128 as complex128, complex64 as complex64, double as double, float16 as float16,
    float32 as float32, float64 as float64, half as half, int16 as int16, int32 as int32,
    int64 as int64, int8 as int8, string as string, uint16 as uint16, uint32 as uint32,
    uint64 as uint64, uint8 as uint8,
)
from .ops.bits import (
    bitcast as bitcast, saturate_cast as saturate_cast, to_double as to_double,
    to_float as to_float, to_int32 as to_int32, to_int64 as to_int64,
)
from .ops.math import cast as cast

# Variables
from .aliases import (
    constant_initializer as constant_initializer,
    glorot_normal_initializer as glorot_normal_initializer,
    glorot_uniform_initializer as glorot_uniform_initializer, ones_initializer as ones_initializer,
    orthogonal_initializer as orthogonal_initializer,
    random_normal_initializer as random_normal_initializer,
    random_uniform_initializer as random_uniform_initializer,
    truncated_normal_initializer as truncated_normal_initializer,
    variance_scaling_initializer as variance_scaling_initializer,
    zeros_initializer as zeros_initializer,
)
from .core.scopes import (
    AUTO_REUSE as AUTO_REUSE, VariableScope as VariableScope, get_variable as get_variable,
    get_variable_scope as get_variable_scope, make_template as make_template,
    variable_scope as variable_scope,
)
from .core.variables import (
    Variable as Variable, assign as assign, assign_add as assign_add, assign_sub as assign_sub,
    global_variables as global_variables,
    global_variables_initializer as global_variables_initializer,
    local_variables as local_variables, local_variables_initializer as local_variables_initializer,
    model_variables as model_variables, trainable_variables as trainable_variables,
    variables_initializer as variables_initializer,
)
from .train.averages import moving_average_variables as moving_average_variables

# Making tensors
from .ops.arrays import one_hot as one_hot, range as range
from .ops.creation import (
    constant as constant, convert_to_tensor as convert_to_tensor, fill as fill, ones as ones,
    ones_like as ones_like, placeholder as placeholder,
    placeholder_with_default as placeholder_with_default, zeros as zeros, zeros_like as zeros_like,
)
from .ops.grids import linspace as linspace, meshgrid as meshgrid, sequence_mask as sequence_mask

# Random numbers
from .image import random_crop as random_crop
from .ops.random import (
    multinomial as multinomial, random_normal as random_normal, random_shuffle as random_shuffle,
    random_uniform as random_uniform, set_random_seed as set_random_seed,
    truncated_normal as truncated_normal,
)

# Elementwise maths
from .math import (
    abs as abs, acos as acos, acosh as acosh, add as add, add_n as add_n, angle as angle,
    asin as asin, asinh as asinh, atan as atan, atan2 as atan2, atanh as atanh, ceil as ceil,
    conj as conj, cos as cos, cosh as cosh, digamma as digamma, divide as divide, equal as equal,
    erf as erf, erfc as erfc, exp as exp, expm1 as expm1, floor as floor, floordiv as floordiv,
    floormod as floormod, greater as greater, greater_equal as greater_equal, imag as imag,
    is_finite as is_finite, is_inf as is_inf, is_nan as is_nan, less as less,
    less_equal as less_equal, lgamma as lgamma, log as log, log1p as log1p,
    log_sigmoid as log_sigmoid, logical_and as logical_and, logical_not as logical_not,
    logical_or as logical_or, logical_xor as logical_xor, maximum as maximum, minimum as minimum,
    mod as mod, multiply as multiply, negative as negative, not_equal as not_equal, pow as pow,
    real as real, reciprocal as reciprocal, rint as rint, round as round, rsqrt as rsqrt,
    scalar_mul as scalar_mul, sigmoid as sigmoid, sign as sign, sin as sin, sinh as sinh,
    sqrt as sqrt, square as square, squared_difference as squared_difference, subtract as subtract,
    tan as tan, tanh as tanh, truediv as truediv,
)
from .ops.math import (
    div as div, realdiv as realdiv, truncatediv as truncatediv, truncatemod as truncatemod,
    where as where, where_v2 as where_v2,
)
from .ops.complex_numbers import complex as complex

# Reductions, scans and segments
from .math import (
    argmax as argmax, argmin as argmin, bincount as bincount, confusion_matrix as confusion_matrix,
    count_nonzero as count_nonzero, cumprod as cumprod, cumsum as cumsum, reduce_all as reduce_all,
    reduce_any as reduce_any, reduce_logsumexp as reduce_logsumexp, reduce_max as reduce_max,
    reduce_mean as reduce_mean, reduce_min as reduce_min, reduce_prod as reduce_prod,
    reduce_sum as reduce_sum, segment_max as segment_max, segment_mean as segment_mean,
    segment_min as segment_min, segment_prod as segment_prod, segment_sum as segment_sum,
    unsorted_segment_max as unsorted_segment_max, unsorted_segment_mean as unsorted_segment_mean,
    unsorted_segment_min as unsorted_segment_min, unsorted_segment_prod as unsorted_segment_prod,
    unsorted_segment_sqrt_n as unsorted_segment_sqrt_n,
    unsorted_segment_sum as unsorted_segment_sum,
)

# Rearranging
from .ops.arrays import (
    broadcast_to as broadcast_to, concat as concat, expand_dims as expand_dims, pad as pad,
    rank as rank, reshape as reshape, reverse as reverse, shape as shape, size as size,
    squeeze as squeeze, stack as stack, tile as tile, transpose as transpose,
)
from .ops.indexing.slicing import slice as slice, strided_slice as strided_slice
from .ops.indexing.splitting import (
    depth_to_space as depth_to_space, space_to_depth as space_to_depth, split as split,
    unstack as unstack,
)
from .ops.several import shape_n as shape_n

# Gathering, scattering and sorting
from .ops.indexing.gathers import (
    batch_gather as batch_gather, gather as gather, gather_nd as gather_nd, repeat as repeat,
    reverse_sequence as reverse_sequence, roll as roll,
)
from .ops.indexing.scatters import (
    invert_permutation as invert_permutation, scatter_add as scatter_add,
    scatter_div as scatter_div, scatter_max as scatter_max, scatter_min as scatter_min,
    scatter_mul as scatter_mul, scatter_nd as scatter_nd, scatter_nd_add as scatter_nd_add,
    scatter_nd_sub as scatter_nd_sub, scatter_nd_update as scatter_nd_update,
    scatter_sub as scatter_sub, scatter_update as scatter_update,
    tensor_scatter_nd_add as tensor_scatter_nd_add, tensor_scatter_nd_max as tensor_scatter_nd_max,
    tensor_scatter_nd_min as tensor_scatter_nd_min, tensor_scatter_nd_sub as tensor_scatter_nd_sub,
    tensor_scatter_nd_update as tensor_scatter_nd_update,
)
from .ops.indexing.selection import (
    boolean_mask as boolean_mask, dynamic_partition as dynamic_partition, unique as unique,
    unique_with_counts as unique_with_counts,
)
from .ops.indexing.scatters import (
    dynamic_stitch as dynamic_stitch,
    sparse_to_dense as sparse_to_dense,
)
from .ops.sorting import argsort as argsort, searchsorted as searchsorted, sort as sort

# Linear algebra and Fourier transforms
from .linalg import (
    cholesky as cholesky, cholesky_solve as cholesky_solve, cross as cross, einsum as einsum,
    eye as eye, matmul as matmul, matrix_transpose as matrix_transpose, norm as norm, qr as qr,
    svd as svd, tensordot as tensordot, trace as trace,
)
from .signal import fft as fft, fft2d as fft2d, ifft as ifft, ifft2d as ifft2d

# Control flow
from .flow.branches import case as case, cond as cond, switch_case as switch_case
from .flow.functional import foldl as foldl, foldr as foldr, map_fn as map_fn, scan as scan
from .flow.loops import while_loop as while_loop
from .flow.tensor_array import TensorArray as TensorArray

# Gradients and clipping
from .autodiff.gradients import gradients as gradients, hessians as hessians
from .flow.custom import custom_gradient as custom_gradient
from .ops.clipping import (
    clip_by_global_norm as clip_by_global_norm, clip_by_norm as clip_by_norm,
    global_norm as global_norm,
)
from .ops.control import stop_gradient as stop_gradient
from .ops.math import clip_by_value as clip_by_value

# Your own code as an op
from .flow.hosted import numpy_function as numpy_function, py_func as py_func
from .ops.custom import custom_kernel as custom_kernel

# Checks, messages and files
from .debugging import (
    Assert as Assert, Print as Print, assert_equal as assert_equal,
    assert_greater as assert_greater, assert_greater_equal as assert_greater_equal,
    assert_less as assert_less, assert_less_equal as assert_less_equal, assert_near as assert_near,
    assert_negative as assert_negative, assert_non_negative as assert_non_negative,
    assert_non_positive as assert_non_positive, assert_none_equal as assert_none_equal,
    assert_positive as assert_positive, assert_rank as assert_rank,
    assert_rank_at_least as assert_rank_at_least, check_numerics as check_numerics, print as print,
)
from .io import read_file as read_file, write_file as write_file
from .logging import get_logger as get_logger
Summary = tensorboardX.proto.summary_pb2.Summary

# TensorFlow 1's switches
from .compat import (
    disable_control_flow_v2 as disable_control_flow_v2,
    disable_eager_execution as disable_eager_execution,
    disable_resource_variables as disable_resource_variables,
    disable_v2_behavior as disable_v2_behavior, disable_v2_tensorshape as disable_v2_tensorshape,
    enable_control_flow_v2 as enable_control_flow_v2,
    enable_resource_variables as enable_resource_variables,
    enable_v2_tensorshape as enable_v2_tensorshape, executing_eagerly as executing_eagerly,
)

# Older spellings
from .aliases import (
    all_variables as all_variables, diag as diag, diag_part as diag_part, div_no_nan as div_no_nan,
    floor_div as floor_div, initialize_all_variables as initialize_all_variables,
    initialize_local_variables as initialize_local_variables,
    initialize_variables as initialize_variables, lin_space as lin_space,
    matrix_band_part as matrix_band_part, matrix_determinant as matrix_determinant,
    matrix_diag as matrix_diag, matrix_diag_part as matrix_diag_part,
    matrix_inverse as matrix_inverse, matrix_set_diag as matrix_set_diag,
    matrix_solve as matrix_solve, matrix_solve_ls as matrix_solve_ls,
    matrix_triangular_solve as matrix_triangular_solve, reverse_v2 as reverse_v2,
    self_adjoint_eig as self_adjoint_eig, self_adjoint_eigvals as self_adjoint_eigvals,
    tensor_scatter_add as tensor_scatter_add, tensor_scatter_sub as tensor_scatter_sub,
    tensor_scatter_update as tensor_scatter_update,
    verify_tensor_all_finite as verify_tensor_all_finite,
)
from .ops.reductions import arg_max as arg_max, arg_min as arg_min
