"""Small models written in ONNX's text. Inputs are a, b, c ... and outputs are y, z and w."""

from dataclasses import dataclass

import numpy as np
import onnx
import onnx.parser
from onnx import helper, numpy_helper

from tests.dataflow.onnx.runtime import on_onnxruntime

_RANDOM = np.random.default_rng(0)


@dataclass(frozen=True)
class Stored:
    """An initializer, where a plain array is an input."""

    value: np.ndarray


def real(*shape):
    return _RANDOM.normal(size=shape).astype(np.float32)


def weights(*shape):
    return Stored(real(*shape) / 2)


def fed(value, dtype=np.int64):
    return np.array(value, dtype)


def ints(*values):
    return Stored(fed(values))


def floats(*values):
    return Stored(fed(values, np.float32))


def scalar(value, dtype=np.int64):
    return Stored(fed(value, dtype))


def octets(*shape):
    return _RANDOM.integers(0, 256, shape, np.uint8)


def _declared(name, array, shape):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)


def written(opset, text, *operands, varying=lambda array: ()):
    """A model, its feeds and onnxruntime's outputs. `varying` gives an input's symbolic axes."""
    graph = onnx.parser.parse_graph(f"written () => () {{ {text} }}")
    feeds = {}
    for name, x in zip("abcdefghi", operands, strict=False):
        if isinstance(x, Stored):
            graph.initializer.append(numpy_helper.from_array(x.value, name))
        else:
            feeds[name] = x
            shape = [None if axis in varying(x) else n for axis, n in enumerate(x.shape)]
            graph.input.append(_declared(name, x, shape))
    outputs = [name for name in "yzw" if any(name in node.output for node in graph.node)]
    graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    expected = on_onnxruntime(model, feeds)
    for declared, y in zip(model.graph.output, expected, strict=True):
        declared.CopyFrom(_declared(declared.name, y, [None] * y.ndim))
    return model, feeds, expected
