"""Maps a function over the groups of a batch, by the primitives' batching rules.

The function is traced on values of one group's types. Each op that depends on those is then built
again by its rule, and every other op is shared. Nothing depends on the traced ops, so none runs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from dataflow.core import shapes
from dataflow.core.shapes import TensorType
from dataflow.core.tensor import Operation, Tensor
from dataflow.flow.bodies import LoopBuilder, for_user, passed_out
from dataflow.flow.branches import cond
from dataflow.primitives import lists
from dataflow.primitives.base import DeclaredType, Primitive
from dataflow.primitives.batching import Batch, Batched, Operand
from dataflow.primitives.flow import Body, Compound, Loop, Result, Switch
from dataflow.primitives.state import Assign


class NoBatchingRuleError(Exception):
    """The function can be mapped only by a loop over the groups."""


@dataclass(frozen=True)
class Tracer(DeclaredType):
    """One group's value, of which only the type is known."""

    type: TensorType


def vmap(function: Callable[..., list[Any]], batch: Batch, arguments: Sequence[Any]) -> list[Any]:
    """Arguments that are not `Batched` are shared, and so are results that depend on no other."""
    batched = [x for x in arguments if isinstance(x, Batched)]
    graph = batched[0].rows.graph
    tracers = {x: graph._add(Tracer(x._type)) for x in batched}
    first, body = len(graph._operations), graph._scope.body
    results = function(*(tracers[x] if isinstance(x, Batched) else x for x in arguments))
    traced = graph._operations[first:]
    # A write, such as a random op's count of its runs, must be made for each group.
    has_writes = any(isinstance(op._primitive, Assign) for op in traced)
    if has_writes or not all(isinstance(y, Tensor | None) for y in results):
        raise NoBatchingRuleError
    batcher = _Batcher(batch, {tracer: x for x, tracer in tracers.items()})
    for op in traced:
        if op._body is body and batcher.affects(op):
            batcher.rebuild(op)
    return [batcher.values.get(y, y) for y in results]


@dataclass
class _Batcher:
    batch: Batch
    values: dict[Tensor, Any]  # by the traced tensor; for a handle, its results by number

    def affects(self, op: Operation) -> bool:
        used = [*Primitive.needs(op._primitive, op), *_outputs(op.control_inputs)]
        return any(x in self.values for x in used)

    def rebuild(self, op: Operation) -> None:
        after = (self.values.get(x, x) for x in _outputs(op.control_inputs))
        with op.graph.control_dependencies(x.rows if isinstance(x, Batched) else x for x in after):
            self.values[op.outputs[0]] = self._rebuilt(op)

    def _rebuilt(self, op: Operation) -> Any:
        primitive, operands = op._primitive, [self.values.get(x, x) for x in op.inputs]
        if isinstance(primitive, Loop):
            return self._loop(primitive, op.inputs)
        if isinstance(primitive, Switch):
            return self._switch(primitive, self._shared(op.inputs[0]))
        if isinstance(primitive, Result):
            return operands[0][primitive.number]
        if isinstance(primitive, Compound) or op.outputs[0]._type.shape is None:
            raise NoBatchingRuleError
        primitive = primitive.map_sizes(self._shared)
        shape_operands = () if primitive.broadcasts else primitive.shape_operands
        for at, x in enumerate(operands):
            if isinstance(x, Batched) and at in shape_operands:
                operands[at] = x.zeros()
        if not any(isinstance(x, Batched) for x in operands):
            return op.graph._add(primitive, operands)
        if (result := primitive.vmap(self.batch, *operands)) is None:
            raise NoBatchingRuleError
        return result

    def _shared(self, x: Tensor) -> Tensor:
        if isinstance(value := self.values.get(x, x), Batched):
            raise NoBatchingRuleError
        return value

    def _inlined(self, body: Body) -> list[Operand]:
        if body.effects:
            raise NoBatchingRuleError
        for op in body.ops:
            if op.outputs[0] not in self.values:
                self.rebuild(op)
        return [self.values[y] for y in body.results]

    def _switch(self, switch: Switch, selector: Tensor) -> list[Batched]:
        """All the groups take one branch. Each result must have as many rows in either."""
        given: list[list[Any]] = []

        def branch(body: Body) -> list[Tensor]:
            given.append(self._inlined(body))
            for y, other in zip(given[-1], given[0], strict=True):
                if not (isinstance(y, Batched) and y.has_first(other.first)):
                    raise NoBatchingRuleError
            return [y.rows for y in given[-1]]

        if not selector.dtype.is_bool:
            raise NoBatchingRuleError
        if_false, if_true = (partial(branch, body) for body in switch.branches)
        rows = cond(selector, if_true, if_false, strict=True)
        return [Batched(self.batch, y, like.first) for y, like in zip(rows, given[0], strict=True)]

    def _loop(self, loop: Loop, operands: Sequence[Tensor]) -> dict[int, Batched]:
        """A counted loop runs once for all the groups, and carries their values stacked."""
        if loop.test is not None:
            raise NoBatchingRuleError
        graph, (counter, *parameters) = operands[0].graph, loop.body.parameters
        builder = LoopBuilder(graph)
        self.values[counter] = builder.counter
        for parameter, first in zip(parameters, operands[2:], strict=False):
            if parameter._type.shape != first._type.shape:
                raise NoBatchingRuleError
            carried = builder.carry(self._stacked(self.values.get(first, first)))
            with for_user(graph, builder.body):
                self.values[parameter] = self._from_stacked(carried)
        with for_user(graph, builder.body):
            results = map(self._stacked, self._inlined(loop.body)[1:])
            builder.body.results += map(passed_out, results)
        lasts = builder.close(self._shared(operands[0]), is_regular=loop.is_regular)
        return dict(enumerate(map(self._from_stacked, lasts), 1))

    def _stacked(self, x: Operand) -> Tensor:
        if not isinstance(x._type, lists.ListType):
            return self.batch.stack(x)
        if isinstance(x, Batched):
            return x.rows
        if not isinstance(x.op._primitive, lists.NewList):
            raise NoBatchingRuleError
        shape = (*shapes.known([self.batch.groups]), *x._type.shape)
        return x.graph._add(lists.NewList(x._type.with_shape(shape)))

    def _from_stacked(self, x: Tensor) -> Batched:
        is_list = isinstance(x._type, lists.ListType)
        return Batched(self.batch, x, None) if is_list else self.batch.from_stacked(x)


def _outputs(ops: Iterable[Operation]) -> list[Tensor]:
    return [x for op in ops for x in op.outputs]
