"""Write the model once, for one device. It runs on whatever devices there are."""

from typing import TYPE_CHECKING, Any

from dataflow import errors, nn, random, summary, train
from dataflow.autodiff import gradients
from dataflow.dtypes import (
    DType,
    as_dtype,
    bool,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from dataflow.graph import (
    Graph,
    GraphKeys,
    add_to_collection,
    colocate_with,
    control_dependencies,
    device,
    get_collection,
    get_default_graph,
    name_scope,
    reset_default_graph,
)
from dataflow.ops.arrays import (
    broadcast_to,
    concat,
    expand_dims,
    gather,
    one_hot,
    pad,
    range,
    reshape,
    shape,
    size,
    squeeze,
    stack,
    tile,
    transpose,
)
from dataflow.ops.control import ensure_shape, group, identity, no_op, stop_gradient
from dataflow.ops.creation import (
    constant,
    convert_to_tensor,
    fill,
    ones,
    ones_like,
    placeholder,
    placeholder_with_default,
    zeros,
    zeros_like,
)
from dataflow.ops.linalg import matmul
from dataflow.ops.math import (
    abs,
    add,
    add_n,
    cast,
    ceil,
    clip_by_value,
    cos,
    divide,
    equal,
    exp,
    expm1,
    floor,
    floordiv,
    floormod,
    greater,
    greater_equal,
    less,
    less_equal,
    log,
    log1p,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    maximum,
    minimum,
    multiply,
    negative,
    not_equal,
    pow,
    reciprocal,
    round,
    rsqrt,
    sigmoid,
    sign,
    sin,
    sqrt,
    square,
    squared_difference,
    subtract,
    tanh,
    where,
    where_v2,
)
from dataflow.ops.random import random_normal, random_uniform, set_random_seed, truncated_normal
from dataflow.ops.reductions import (
    argmax,
    argmin,
    reduce_all,
    reduce_any,
    reduce_logsumexp,
    reduce_max,
    reduce_mean,
    reduce_min,
    reduce_prod,
    reduce_sum,
)
from dataflow.ops.slicing import slice
from dataflow.shapes import TensorShape
from dataflow.sparse import IndexedSlices
from dataflow.tensor import Operation, Tensor
from dataflow.upper_layers import load as _load
from dataflow.variables import (
    Variable,
    assign,
    assign_add,
    assign_sub,
    global_variables,
    global_variables_initializer,
    trainable_variables,
    variables_initializer,
)

# isort: split
from dataflow import names as _names
from dataflow.names.control import *  # noqa: F403
from dataflow.names.hosted import *  # noqa: F403
from dataflow.names.indexing import *  # noqa: F403
from dataflow.names.inputs import *  # noqa: F403
from dataflow.names.library import *  # noqa: F403
from dataflow.names.training import *  # noqa: F403

if TYPE_CHECKING:
    from placement import distribute
    from workers.devices import LogicalDevice, list_devices
    from workers.session import ConfigProto, Session

# Names from the layers above this one. They load on first use, so that importing this package
# loads neither Ray nor OpenCL, and a worker can import its own modules first.
_LAZY = {
    "ConfigProto": "workers.session:ConfigProto",
    "LogicalDevice": "workers.devices:LogicalDevice",
    "Model": "workers.model:Model",
    "Sequential": "workers.model:Sequential",
    "callbacks": "workers.callbacks",
    "function": "workers.function:function",
    "Session": "workers.session:Session",
    "distribute": "placement.distribute",
    "list_devices": "workers.devices:list_devices",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'dataflow' has no attribute {name!r}")
    return _load(_LAZY[name])


def __dir__() -> list[str]:
    return __all__


__all__ = [
    "ConfigProto",
    "DType",
    "Graph",
    "GraphKeys",
    "IndexedSlices",
    "LogicalDevice",
    "Operation",
    "Session",
    "Tensor",
    "TensorShape",
    "Variable",
    "abs",
    "add",
    "add_n",
    "add_to_collection",
    "argmax",
    "argmin",
    "as_dtype",
    "assign",
    "assign_add",
    "assign_sub",
    "bool",
    "broadcast_to",
    "cast",
    "ceil",
    "clip_by_value",
    "colocate_with",
    "concat",
    "constant",
    "control_dependencies",
    "convert_to_tensor",
    "cos",
    "device",
    "distribute",
    "divide",
    "ensure_shape",
    "equal",
    "errors",
    "exp",
    "expand_dims",
    "expm1",
    "fill",
    "float32",
    "float64",
    "floor",
    "floordiv",
    "floormod",
    "gather",
    "get_collection",
    "get_default_graph",
    "global_variables",
    "global_variables_initializer",
    "gradients",
    "greater",
    "greater_equal",
    "group",
    "identity",
    "int8",
    "int16",
    "int32",
    "int64",
    "less",
    "less_equal",
    "list_devices",
    "log",
    "log1p",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "matmul",
    "maximum",
    "minimum",
    "multiply",
    "name_scope",
    "negative",
    "nn",
    "no_op",
    "not_equal",
    "one_hot",
    "ones",
    "ones_like",
    "pad",
    "placeholder",
    "placeholder_with_default",
    "pow",
    "random",
    "random_normal",
    "random_uniform",
    "range",
    "reciprocal",
    "reduce_all",
    "reduce_any",
    "reduce_logsumexp",
    "reduce_max",
    "reduce_mean",
    "reduce_min",
    "reduce_prod",
    "reduce_sum",
    "reset_default_graph",
    "reshape",
    "round",
    "rsqrt",
    "set_random_seed",
    "shape",
    "sigmoid",
    "sign",
    "sin",
    "size",
    "slice",
    "sqrt",
    "square",
    "squared_difference",
    "squeeze",
    "stack",
    "stop_gradient",
    "subtract",
    "summary",
    "tanh",
    "tile",
    "train",
    "trainable_variables",
    "transpose",
    "truncated_normal",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "variables_initializer",
    "where",
    "where_v2",
    "zeros",
    "zeros_like",
]
__all__ += [
    name
    for area in ("control", "hosted", "indexing", "inputs", "library", "training")
    for name in getattr(_names, area).__all__
    if name not in __all__
]
