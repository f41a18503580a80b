"""Frees a model that was exported for one batch size.

An exporter bakes that size into shapes, masks, indices and initial states, where nothing tells it
from any other number. So none is rewritten: the model is applied to many groups of examples at once
(`groups.py`), and sees only its own size.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import onnx

from dataflow.core.tensor import Tensor
from dataflow.flow.functional import iterate
from dataflow.onnx import types
from dataflow.onnx.context import Conversion, Scope
from dataflow.onnx.group_rules import RULES, Use
from dataflow.onnx.groups import Batch, Joined
from dataflow.onnx.known import value_of
from dataflow.onnx.protos import captured_by
from dataflow.onnx.types import UnsupportedError
from dataflow.primitives.movement import sizes_of
from dataflow.primitives.shaping import provided_equal

_SIZED_BY_DATA = {"NonMaxSuppression", "NonZero", "Unique"}


def fixed_batch(inputs: list[onnx.ValueInfoProto]) -> int | None:
    """The first size of the first input that has any, if it is a number."""
    return next((shape[0] for x in inputs if (shape := types.shape_of(x.type))), None)


class FreeBatch(Conversion):
    """The inputs that the model declares with the first size `batch` may have any."""

    def __init__(self, model: onnx.ModelProto, batch: int, **options: Any) -> None:
        super().__init__(model, **options)
        self._size = batch
        # Each tensor that holds a value of every group. The groups share all the others.
        self._joined: dict[Tensor, Joined] = {}
        self._apart: dict[Tensor, Tensor] = {}

    def tensor(self, name: str) -> Tensor:
        """One whose first size is not the batch has a new first axis, for the groups."""
        x = super().tensor(name)
        if x not in self._joined or self._joined[x].has_first(self._size):
            return x
        if x not in self._apart:
            with self._graph.as_default():
                self._apart[x] = self._joined[x].apart()
        return self._apart[x]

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
            admitted[name] = self._held(Joined(batch, x, self._size))
        return admitted

    def _held(self, value: Joined | Tensor) -> Tensor:
        if not isinstance(value, Joined):
            return value
        if value.rows._type.shape is None:
            raise UnsupportedError("a result whose rank varies, under dynamic_batch")
        self._joined[value.rows] = value
        return value.rows

    def _found(self, value: Any) -> Any:
        return self._joined.get(value, value) if isinstance(value, Tensor) else value

    def _built(
        self,
        node: onnx.NodeProto,
        scope: Scope,
        build: Callable[..., Any],
        inputs: Sequence[Any],
        keywords: Mapping[str, Any],
    ) -> Any:
        operands = list(map(self._found, inputs))
        captured = sorted(captured_by(node))
        named = dict(zip(node.input, operands, strict=True))
        named |= {name: self._found(scope.values.get(name)) for name in captured}
        joined = {name: x for name, x in named.items() if isinstance(x, Joined)}
        # Such a branch is converted as if its nodes stood here.
        is_settled = node.op_type == "If" and value_of(inputs[0]) is not None
        if not joined or (is_settled and node.input[0] not in joined):
            return build(*inputs, **keywords)
        batch = next(iter(joined.values())).batch
        rule = RULES.get(node.op_type)
        if rule and (results := rule(Use(batch, build, operands, keywords))) is not None:
            return list(map(self._held, results))

        def for_one(_: Any, values: list[Tensor]) -> tuple[Any, list[Tensor]]:
            own = dict(zip(joined, values, strict=True))
            how = dict(keywords)
            if "node" in how:
                inner = replace(scope, values=scope.values.new_child(own))
                how["node"] = replace(how["node"], inline=partial(self._inline, inner))
            built = build(*map(own.get, node.input, inputs), **how)
            built = (built if isinstance(built, list) else [built])[: len(node.output)]
            if not all(isinstance(y, Tensor) and y._type.shape is not None for y in built):
                raise UnsupportedError("a sequence or an unknown rank, under dynamic_batch")
            if node.op_type in _SIZED_BY_DATA:
                raise UnsupportedError("a size that each example decides, under dynamic_batch")
            return (), built

        _, stacks = iterate(for_one, (), [x.apart() for x in joined.values()])
        return [self._held(batch.joined(y)) for y in stacks]
