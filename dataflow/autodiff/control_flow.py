"""Gradients through branches and loops, which are branches and loops themselves.

A gradient's body is built by the usual rules. Where one of those uses a tensor of the forward body,
that is a residual: rematerialised if it is the same in every iteration, and otherwise saved.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from dataflow import dtypes
from dataflow.autodiff.backpropagation import Gradient, backpropagate, is_differentiable, upstream
from dataflow.core.shapes import TensorType
from dataflow.core.sparse import IndexedSlices
from dataflow.core.tensor import Operation, Tensor
from dataflow.flow.bodies import LoopBuilder, inside, open_body, output, own, passed_out, unplaced
from dataflow.ops.creation import convert_to_tensor, zeros
from dataflow.primitives import elementwise, lists
from dataflow.primitives.base import Primitive
from dataflow.primitives.flow import Body, Compound, Loop, Output, Parameter, Result, Saved, Switch
from dataflow.primitives.lists import ListType
from dataflow.primitives.movement import Broadcast, sizes_of
from dataflow.primitives.shaping import ShapeOf
from dataflow.primitives.sources import Constant
from dataflow.primitives.state import Assign, ReadAfter, ReadLatest

# Computing a tensor again recurses through the ops behind it.
_DEEPEST_RECOMPUTED = 16
_NOT_RECOMPUTED = Parameter, Output, Compound, Assign, ReadLatest

Seeds = list[tuple[Tensor, Callable[[], Gradient]]]


def through_compound(op: Operation, wanted: list[int], grads: dict[Tensor, Any]) -> dict[int, Any]:
    """Differentiating a body recurses, so its rule is here rather than on the primitive."""
    primitive = op._primitive
    assert isinstance(primitive, Compound)
    if isinstance(primitive, Switch):
        return _through_switch(op, wanted, grads)
    if isinstance(primitive, Loop):
        return _through_loop(op, wanted, grads)
    return primitive.backward(op, wanted, grads)


class _Residuals:
    """Gives a forward body's tensors to the gradient body that is being built."""

    def __init__(self, forward: Body, iteration: Tensor | None) -> None:
        self._forward, self._iteration = forward, iteration
        self._graph = forward.owner.graph
        self._known: dict[tuple[Tensor, bool], Tensor] = {}
        self._depths = self._recomputable()
        self.scope = self._graph._scope

    def __call__(self, tensor: Tensor, shape_only: bool) -> Tensor:
        shape_only &= (tensor, False) not in self._known and not isinstance(tensor._type, ListType)
        if (tensor, shape_only) not in self._known:
            with self._graph._scopes.holding(self.scope), unplaced(self._graph):
                self._known[tensor, shape_only] = self._fresh(tensor, shape_only)
        return self._known[tensor, shape_only]

    def _fresh(self, tensor: Tensor, shape_only: bool) -> Tensor:
        graph, forward, op, type = self._graph, self._forward, tensor.op, tensor._type
        if shape_only and type.is_fixed and type.dtype is not dtypes.string:
            return zeros(type.shape, type.dtype)
        if op in self._depths and isinstance(op._primitive, ReadAfter):
            return graph._visible(forward.captures[op.inputs[0]])
        if op in self._depths:
            again = graph._add(op._primitive, op.inputs)
            again._type = type
            return again
        if self._iteration is None:
            return graph._visible(output(forward.owner, Saved(tensor, type, shape_only)))
        if tensor is forward.parameters[0]:
            return self._iteration
        tape = output(forward.owner, Saved(tensor, lists.list_of(type), shape_only))
        return lists.Take(type, optional=True)(tape, self._iteration)

    def _recomputable(self) -> dict[Operation, int]:
        """The ops that are not worth saving, each with the length of the chain behind it."""
        depths: dict[Operation, int] = {}
        for op in self._forward.ops:
            primitive = op._primitive
            if isinstance(primitive, ReadAfter):
                if primitive.variable not in self._forward.writes:
                    depths[op] = 0
            elif isinstance(primitive, Constant):
                depths[op] = 0
            elif self._iteration is not None and not isinstance(primitive, _NOT_RECOMPUTED):
                inner = [x.op for x in primitive.needs(op) if x.op._body is self._forward]
                depth = 1 + max((depths.get(x, _DEEPEST_RECOMPUTED) for x in inner), default=0)
                if depth < _DEEPEST_RECOMPUTED and not (primitive.effect or primitive.host_only):
                    depths[op] = depth
        return depths


@contextmanager
def _mirroring(forward: Body, body: Body, iteration: Tensor | None = None) -> Iterator[None]:
    graph = forward.owner.graph
    residuals = _Residuals(forward, iteration)
    with inside(graph, body, residuals={**graph._scope.residuals, forward: residuals}):
        residuals.scope = graph._scope
        yield


def _through(forward: Body, seeds: Seeds, sources: Collection[Tensor]) -> dict[Tensor, Gradient]:
    scope = forward.owner.graph._scope
    colocate = forward.owner in scope.colocated_with
    return backpropagate(
        seeds, set(sources), through_compound, scope.prefix, colocate, within=forward
    )


def _by_kind(grads: Mapping[Tensor, Any]) -> tuple[dict[int, Tensor], list[tuple[Tensor, Tensor]]]:
    """The gradients of an op's results, by number, and of the tensors saved from its bodies."""
    results: dict[int, Tensor] = {}
    saved = []
    for tensor, grad in grads.items():
        kind = tensor.op._primitive
        if isinstance(kind, Result):
            results[kind.number] = convert_to_tensor(grad)
        elif isinstance(kind, Saved) and not kind.shape_only:
            saved.append((kind.tensor, convert_to_tensor(grad)))
    return results, saved


def _wanted_captures(op: Operation, body: Body, wanted: list[int]) -> dict[Tensor, int]:
    numbered = enumerate(body.captures, len(op.inputs) - len(body.captures))
    chosen = set(wanted)
    return {tensor: index for index, tensor in numbered if index in chosen}


def _through_switch(op: Operation, wanted: list[int], grads: dict[Tensor, Any]) -> dict[int, Any]:
    assert isinstance(op._primitive, Switch)
    graph, branches = op.graph, op._primitive.branches
    results, saved = _by_kind(grads)
    sources = _wanted_captures(op, branches[0], wanted)
    bodies = [open_body(graph) for _ in branches]
    found: list[dict[Tensor, Gradient]] = []
    for forward, body in zip(branches, bodies, strict=True):
        pairs = [(forward.results[number], grad) for number, grad in results.items()]
        pairs += [(tensor, grad) for tensor, grad in saved if tensor.op._body is forward]
        with _mirroring(forward, body):
            seeds: Seeds = [(y, partial(convert_to_tensor, grad)) for y, grad in pairs]
            found.append(_through(forward, seeds, sources))
    # A gradient stays sparse if it is sparse, or nothing, in every branch.
    is_sparse = {
        x: all(isinstance(part, IndexedSlices) for part in given)
        for x in sources
        if (given := [each[x] for each in found if x in each])
    }
    if not is_sparse:
        return {}
    for body, each in zip(bodies, found, strict=True):
        with inside(graph, body):
            for x, sparse in is_sparse.items():
                body.results += map(passed_out, _pieces(each.get(x), x, sparse))
    owner = own(graph, Switch(tuple(bodies)), op.inputs[:1])
    gradients: dict[int, Any] = {}
    number = 0
    for x, sparse in is_sparse.items():
        types = _sparse_types(x) if sparse else [x._type]
        parts = [output(owner, Result(number + at, type)) for at, type in enumerate(types)]
        gradients[sources[x]] = _sparse(parts, x) if sparse else parts[0]
        number += len(types)
    return gradients


def _sparse_types(x: Tensor) -> list[TensorType]:
    """Those of the values and the indices of a sparse gradient for `x`."""
    return [x._type.with_shape((None, *x._type.shape[1:])), TensorType(dtypes.int64, (None,))]


def _sparse(parts: list[Tensor], x: Tensor) -> IndexedSlices:
    return IndexedSlices(parts[0], parts[1], ShapeOf()(x))


def _pieces(grad: Gradient | None, x: Tensor, sparse: bool) -> list[Tensor]:
    if not sparse:
        return [lists.zeros_like(x) if grad is None else convert_to_tensor(grad)]
    if isinstance(grad, IndexedSlices):
        return [grad.values, elementwise.Cast(dtypes.int64)(grad.indices)]
    return [Broadcast((0, *sizes_of(x)[1:]))(x._like(0)), zeros([0], dtypes.int64)]


def _through_loop(op: Operation, wanted: list[int], grads: dict[Tensor, Any]) -> dict[int, Any]:
    """A loop that goes back through the iterations, and adds up the captured tensors' gradients."""
    assert isinstance(op._primitive, Loop)
    graph, forward = op.graph, op._primitive.body
    results, saved = _by_kind(grads)
    active = _active(forward, results, [tensor for tensor, _ in saved])
    sources = _wanted_captures(op, forward, wanted)
    loop = LoopBuilder(graph)

    def last(number: int) -> Tensor:
        return output(op, Result(number, forward.parameters[number]._type))

    with unplaced(graph):
        count = graph._visible(last(0))
        carried = {
            number: loop.carry(
                results[number] if number in results else lists.zeros_like(last(number)),
                forward.parameters[number]._type,
            )
            for number in active
        }
        with inside(graph, loop.body):
            iteration = count - 1 - loop.counter
    with _mirroring(forward, loop.body, iteration):
        seeds: Seeds = [(forward.results[n], partial(passed_out, x)) for n, x in carried.items()]
        seeds += [(y, partial(lists.take_or_zeros, grad, iteration, y)) for y, grad in saved]
        parameters = [forward.parameters[number] for number in active]
        found = _through(forward, seeds, [*parameters, *sources])
        for x in parameters:
            loop.body.results.append(passed_out(_pieces(found.get(x), x, sparse=False)[0]))
    summed = [x for x in sources if x in found]
    for x in summed:
        _accumulate(loop, x, found[x])
    lasts = iter(loop.close(count, is_regular=op._primitive.is_regular))
    gradients: dict[int, Any] = {1 + number: next(lasts) for number in active}
    for x in summed:
        if isinstance(found[x], IndexedSlices):
            parts = [lists.Join(count, type)(next(lasts)) for type in _sparse_types(x)]
            gradients[sources[x]] = _sparse(parts, x)
        else:
            gradients[sources[x]] = next(lasts)
    return {index: gradients[index] for index in wanted if index in gradients}


def _active(forward: Body, numbers: Collection[int], saved: list[Tensor]) -> list[int]:
    """The carried values that a gradient reaches, in any number of iterations."""
    active = set(numbers)
    while True:
        behind = upstream([*saved, *(forward.results[number] for number in active)], forward)
        reached = {n for n, x in enumerate(forward.parameters) if x in behind}
        if not (fresh := {n for n in reached - active if is_differentiable(forward.parameters[n])}):
            return sorted(active)
        active |= fresh


def _accumulate(loop: LoopBuilder, x: Tensor, part: Gradient) -> None:
    """Carry the sum of a gradient. One that is sparse is kept as lists of its rows."""
    graph = loop.graph
    if isinstance(part, IndexedSlices):
        totals = [loop.carry(lists.empty(graph, type)) for type in _sparse_types(x)]
        with inside(graph, loop.body):
            for total, piece in zip(totals, _pieces(part, x, sparse=True), strict=True):
                loop.body.results.append(lists.Put()(total, loop.counter, piece))
        return
    with unplaced(graph):
        total = loop.carry(lists.zeros_like(x), x._type)
        add: Primitive = lists.AddLists() if isinstance(x._type, ListType) else elementwise.add
        with inside(graph, loop.body):
            loop.body.results.append(add(total, part))
