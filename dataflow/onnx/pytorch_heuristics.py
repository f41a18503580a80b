"""What the names and values in a file from PyTorch tell of its weights, with no metadata to say.

The exporter folds each use of a weight that is transposed into an initialiser of its own, and the
older one stores buffers as it does parameters.
"""

from __future__ import annotations

import re
from collections.abc import Collection

import numpy as np
import onnx

from dataflow.onnx.types import FLOATS, Arrays

# The older exporter's and the newer's names for the values that they fold.
_FOLDED = re.compile(r"onnx::\w+|val_\d+")
_BUFFER = re.compile(r"(.*\.)?(running_mean|running_var|inv_freq|(cos|sin)_cached)")


def is_numbered(name: str) -> bool:
    """Whether the exporter made the name up, so that it may mean another weight in another file."""
    return _FOLDED.fullmatch(name) is not None


def retie(
    model: onnx.ModelProto, trained: Collection[str], listed: Collection[str], array_of: Arrays
) -> set[str]:
    """Compute each unlisted, folded copy of a trained weight from that weight, and name them."""
    if model.producer_name != "pytorch":
        return set()
    graph = model.graph
    matrices = [x for x in _floats(graph) if len(x.dims) == 2]
    scopes = {name: node.name.rpartition("/")[0] for node in graph.node for name in node.input}
    # The weights that stay, by their shape and a sample of their values.
    kept: dict[tuple[object, ...], list[onnx.TensorProto]] = {}
    ties = []
    for x in sorted(matrices, key=lambda x: is_numbered(x.name)) if trained else ():
        value = array_of(x)
        is_copy = is_numbered(x.name) and x.name not in listed
        if is_copy and (tie := _tie(x.name, value, kept, scopes, array_of)):
            ties.append(tie)
        elif x.name in trained:
            kept.setdefault(sample(value), []).append(x)
    tied = {node.output[0] for node in ties}
    for values in (graph.initializer, graph.input):
        for at in reversed([at for at, x in enumerate(values) if x.name in tied]):
            del values[at]
    for node in ties:
        graph.node.insert(0, node)
    return tied


def _floats(graph: onnx.GraphProto) -> list[onnx.TensorProto]:
    """The conversion reports any whose data was not loaded."""
    present = (x for x in graph.initializer if x.data_location != onnx.TensorProto.EXTERNAL)
    return [x for x in present if x.data_type in FLOATS]


def sample(value: np.ndarray) -> tuple[object, ...]:
    """A key that equal arrays share."""
    return value.shape, value.dtype, value[(slice(4),) * value.ndim].tobytes()


def _tie(
    name: str,
    value: np.ndarray,
    kept: dict[tuple[object, ...], list[onnx.TensorProto]],
    scopes: dict[str, str],
    array_of: Arrays,
) -> onnx.NodeProto | None:
    """Layers that are cloned or not yet trained are equal too, so equality alone is no tie."""
    for x in kept.get(sample(value), ()):
        is_same_layer = _is_later_call(scopes.get(name, ""), scopes.get(x.name, ""))
        if is_same_layer and np.array_equal(array_of(x), value):
            return onnx.helper.make_node("Identity", [x.name], [name])
    # Zeros, ones and identities are what unrelated weights start from.
    for x in kept.get(sample(value.T), ()) if len(np.unique(value[:64, :64])) > 2 else ():
        if np.array_equal(array_of(x), value.T):
            return onnx.helper.make_node("Transpose", [x.name], [name])
    return None


def _is_later_call(scope: str, first: str) -> bool:
    """The older exporter names a module's calls `/block/linear`, `/block/linear_1` and so on."""
    pattern = "/".join(re.escape(part) + r"(_\d+)?" for part in first.split("/"))
    return bool(first) and scope != first and re.fullmatch(pattern, scope) is not None


def evident_buffers(model: onnx.ModelProto, array_of: Arrays) -> set[str]:
    """Statistics, causal masks and sinusoidal tables, in a file that does not mark its buffers."""
    if model.producer_name != "pytorch" or model.graph.metadata_props:
        return set()
    floats = _floats(model.graph)
    return {x.name for x in floats if _BUFFER.fullmatch(x.name) or _is_fixed_table(x, array_of)}


def _is_fixed_table(tensor: onnx.TensorProto, array_of: Arrays) -> bool:
    sizes = [size for size in tensor.dims if size != 1]
    # A layer's own weight is a parameter, whatever it starts from.
    if len(sizes) != 2 or min(sizes) < 3 or tensor.name.rpartition(".")[2] == "weight":
        return False
    table = array_of(tensor).reshape(sizes)[:16]
    return _is_causal(table) or _is_sinusoidal(table.astype(np.float64))


def _is_causal(table: np.ndarray) -> bool:
    seen, hidden = table[0, 0], table[0, -1]
    mask = np.where(np.tri(*table.shape, dtype=np.bool_), seen, hidden)
    return bool(seen != hidden) and np.array_equal(table, mask)


def _is_sinusoidal(table: np.ndarray) -> bool:
    """Each sine has its cosine beside it or half a row on, and the first row's angles are 0."""
    if table.shape[1] % 2 or set(table[0]) != {0, 1}:
        return False
    layouts = (table[:, ::2], table[:, 1::2]), np.hsplit(table, 2)
    is_on_circle = any(np.allclose(np.hypot(*pair), 1, atol=2e-3) for pair in layouts)
    return is_on_circle and len(np.unique(table)) > 3
