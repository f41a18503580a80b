"""Gives a dynamic batch size to a model that was exported with a static one.

An exporter bakes that size into shapes, masks, indices and initial states, where nothing tells it
from any other number. So none is rewritten: each node is vmapped over groups of examples, and sees
only the model's own size. Where a primitive has no batching rule, the node runs in a loop.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import onnx

from dataflow.core.tensor import Tensor
from dataflow.flow.functional import iterate
from dataflow.flow.vmap import NoBatchingRuleError, vmap
from dataflow.onnx import types
from dataflow.onnx.context import Conversion, Scope
from dataflow.onnx.known import value_of
from dataflow.onnx.protos import captured_by
from dataflow.onnx.registry import Converter
from dataflow.onnx.types import UnsupportedError
from dataflow.primitives.batching import Batch, Batched
from dataflow.primitives.movement import sizes_of
from dataflow.primitives.shaping import provided_equal


def fixed_batch(inputs: list[onnx.ValueInfoProto]) -> int | None:
    """The first size of the first input that has any, if it is a number."""
    return next((shape[0] for x in inputs if (shape := types.shape_of(x.type))), None)


class DynamicBatch(Conversion):
    """The inputs that the model declares with the first size `batch` may have any."""

    def __init__(self, model: onnx.ModelProto, batch: int, **options: Any) -> None:
        super().__init__(model, **options)
        self._size = batch
        # Each tensor that holds a value of every group. The groups share all the others.
        self._batched: dict[Tensor, Batched] = {}
        self._stacked: dict[Tensor, Tensor] = {}

    def tensor(self, name: str) -> Tensor:
        """One whose first size is not the batch has a new first axis, for the groups."""
        x = super().tensor(name)
        if x not in self._batched or self._batched[x].has_first(self._size):
            return x
        if x not in self._stacked:
            with self._graph.as_default():
                self._stacked[x] = self._batched[x].stacked()
        return self._stacked[x]

    def _admitted(self, inputs: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        declared = (x for x in self._model.graph.input if x.name in inputs)
        names = [x.name for x in declared if (types.shape_of(x.type) or ())[:1] == (self._size,)]
        if not names:
            return inputs
        batch, admitted = Batch(self._size, sizes_of(inputs[names[0]])[0]), dict(inputs)
        for name in names:
            x = inputs[name]
            if name != names[0]:
                complaint = "This input has {} examples, but the first has {}."
                x = provided_equal(x, sizes_of(x)[0], batch.count, complaint)
            admitted[name] = self._held(Batched(batch, x, self._size))
        return admitted

    def _held(self, value: Batched | Tensor) -> Tensor:
        if not isinstance(value, Batched):
            return value
        self._batched[value.rows] = value
        return value.rows

    def _found(self, value: Any) -> Any:
        return self._batched.get(value, value) if isinstance(value, Tensor) else value

    def _built(
        self,
        node: onnx.NodeProto,
        scope: Scope,
        converter: Converter,
        inputs: Sequence[Any],
        keywords: Mapping[str, Any],
    ) -> Any:
        def build(*values: Any, **changed: Any) -> list[Any]:
            built = converter.build(*values, **{**keywords, **changed})
            return (built if isinstance(built, list) else [built])[: len(node.output)]

        def for_one(_: Any, values: list[Tensor]) -> tuple[Any, list[Tensor]]:
            own, changed = dict(zip(batched, values, strict=True)), {}
            if has_body:
                inner = replace(scope, values=scope.values.new_child(own))
                changed["node"] = replace(keywords["node"], inline=partial(self._inline, inner))
            built = build(*map(own.get, node.input, inputs), **changed)
            if not all(isinstance(y, Tensor) and y._type.shape is not None for y in built):
                raise UnsupportedError("a sequence or an unknown rank, under dynamic_batch")
            return (), built

        operands = list(map(self._found, inputs))
        named = dict(zip(node.input, operands, strict=True))
        named |= {name: self._found(scope.values.get(name)) for name in sorted(captured_by(node))}
        batched = {name: x for name, x in named.items() if isinstance(x, Batched)}
        # Such a branch is converted as if its nodes stood here.
        is_settled = node.op_type == "If" and value_of(inputs[0]) is not None
        if not batched or (is_settled and node.input[0] not in batched):
            return build(*inputs)
        if converter.sized_by_data:
            raise UnsupportedError("a size that each example decides, under dynamic_batch")
        batch = next(iter(batched.values())).batch
        has_body = any(x.HasField("g") for x in node.attribute)
        if converter.whole_batch and list(batched) == [node.input[0]]:
            results = enumerate(build(*inputs))
            rows = converter.whole_batch
            return [self._held(operands[0].with_rows(y) if at in rows else y) for at, y in results]
        if not (converter.whole_batch or has_body):
            with suppress(NoBatchingRuleError):
                return list(map(self._held, vmap(build, batch, operands)))
        _, stacks = iterate(for_one, (), [x.stacked() for x in batched.values()])
        return [self._held(batch.from_stacked(y)) for y in stacks]
