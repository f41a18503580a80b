"""A Model's inference graph, under the names that a saved model gives its inputs and outputs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from dataflow.core.specs import TensorSpec
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.ops.creation import placeholder
from dataflow.support import nest

if TYPE_CHECKING:
    from dataflow.models.model import Model


def signature(model: Model, specs: Any) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """`specs` are nested as the inputs are. The default is its Inputs, or its first call's."""
    call, graph = model._layer_state.first_call, model._model_state.graph
    if specs is None and getattr(model, "inputs", None):
        specs = {x.op.name.rpartition("/")[2]: x for x in model.inputs}
    elif specs is None and call and call.args:
        specs = call.args[0]
    elif isinstance(specs, list | tuple) and len(specs) == 1:
        (specs,) = specs
    if not all(isinstance(x, Tensor | TensorSpec) for x in nest.flatten(specs)):
        raise BadValueError(
            f"The inputs of '{model.name}' are unknown. Give `input_signature` their TensorSpecs."
        )
    with graph.as_default(), graph._outside(), graph.name_scope(f"{model.name}/export"):
        inputs = nest.map_leaves(lambda x: placeholder(x.dtype, x.shape), specs)
        return _named("input", inputs), _named("output", model(inputs, training=False))


def _named(stem: str, nested: Any) -> dict[str, Tensor]:
    if isinstance(nested, Mapping):
        return dict(nested)
    leaves = nest.flatten(nested)
    return {f"{stem}_{n}" if len(leaves) > 1 else stem: x for n, x in enumerate(leaves)}
