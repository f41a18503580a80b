"""Prunes a graph to one run, fixes its shapes, and turns its state into values.

Ops are replayed in building order. A write becomes the variable's running value, a read picks the
value that its dependencies entitle it to, and each variable's last value gets one `Write`.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from dataflow import shapes
from dataflow.builder import Builder
from dataflow.errors import (
    BadTypeError,
    BadValueError,
    InvalidArgumentError,
    UnimplementedError,
)
from dataflow.graph import Graph
from dataflow.ir import Computation, Node, UserOp
from dataflow.primitives import elementwise
from dataflow.primitives.boundary import Feed, Fetch, Read, Write
from dataflow.primitives.state import Assign, NoOp, Placeholder, ReadAfter, ReadLatest
from dataflow.reference import evaluate_primitive
from dataflow.tensor import Operation, Tensor

# For each variable, the last write that an op follows.
Writes = Mapping[str, Operation]


def lower(
    graph: Graph,
    fetches: Sequence[Tensor],
    targets: Sequence[Operation],
    feeds: Mapping[Tensor, np.ndarray],
) -> Computation:
    """The run that gives `fetches` and runs `targets`. Feeds are numbered in their given order."""
    lowering = _Lowering(graph, feeds)
    for op in needed([*(tensor.op for tensor in fetches), *targets], feeds):
        lowering.add(op)
    return lowering.finish(fetches)


def needed(roots: Iterable[Operation], fed: Iterable[Tensor] = ()) -> list[Operation]:
    """The ops that running `roots` takes, in building order. A fed tensor's op needs no other."""
    given = {tensor.op for tensor in fed}
    found = set(roots)
    pending = list(found)
    while pending:
        op = pending.pop()
        if op not in given:
            fresh = set(_dependencies(op)) - found
            found |= fresh
            pending += fresh
    return sorted(found, key=lambda op: op._index)


def _dependencies(op: Operation) -> list[Operation]:
    tensors = list(op.inputs)
    op._primitive.map_sizes(tensors.append)
    return [*(tensor.op for tensor in tensors), *op.control_inputs]


class _Lowering:
    def __init__(self, graph: Graph, feeds: Mapping[Tensor, np.ndarray]) -> None:
        self._graph = graph
        self._fed = list(feeds)
        self._arrays = list(feeds.values())
        self._feed_number = {tensor.op: number for number, tensor in enumerate(feeds)}
        self._emit = Builder()
        self._node_of: dict[Operation, Node] = {}
        self._at_start: dict[str, Node] = {}
        self._latest: dict[str, Node] = {}
        self._follows: dict[Operation, Writes] = {}
        self._known: dict[Node, np.ndarray] = {}
        self._decisive: set[int] = set()
        self._ops: dict[str, UserOp] = {}
        self._aliases: dict[str, str] = {}

    def add(self, op: Operation) -> None:
        is_fed = op in self._feed_number
        inputs = () if is_fed else op.inputs
        operands = [self._node_of[tensor.op] for tensor in inputs]
        if op._follows_write and not is_fed:
            self._track_writes(op)
        node = None
        if op.outputs:
            self._emit.origin = op._origin
            try:
                node = self._feed(op) if is_fed else self._value(op, operands)
                shapes.merge(op.outputs[0]._type.shape, node.type.shape)
            except (BadValueError, BadTypeError) as error:
                types = ", ".join(str(operand.type) for operand in operands)
                raise type(error)(f"{op._origin}: {types}\n{error}") from None
            self._node_of[op] = node = self._own(op, node)
        names = tuple(tensor.op.name for tensor in inputs)
        self._ops[op.name] = UserOp(op._origin, node.type if node else None, names)

    def finish(self, fetches: Sequence[Tensor]) -> Computation:
        results = [self._node_of[tensor.op] for tensor in fetches]
        for number, node in enumerate(results):
            self._emit.origin = node.origin
            self._emit(Fetch(number), node)
        for name, node in self._latest.items():
            variable = self._graph._variables[name]
            self._emit.origin = variable.op._origin
            self._emit(Write(name), node)
            self._ops.setdefault(name, UserOp(variable.op._origin, node.type, ()))
        fed = list(zip(self._fed, self._arrays, strict=True))
        batched = (
            number
            for number, (tensor, array) in enumerate(fed)
            if array.ndim and (tensor._type.shape is None or tensor._type.shape[0] is None)
        )
        return Computation(
            (),
            tuple(tensor._type.with_shape(array.shape) for tensor, array in fed),
            tuple(node.type for node in results),
            frozenset(batched),
            frozenset(self._decisive),
            self._ops,
            self._aliases,
        ).with_nodes(self._emit.nodes)

    def _feed(self, op: Operation) -> Node:
        number = self._feed_number[op]
        return self._emit(Feed(number, op.outputs[0]._type.with_shape(self._arrays[number].shape)))

    def _value(self, op: Operation, operands: list[Node]) -> Node:
        primitive = op._primitive.map_sizes(self._size)
        match primitive:
            case Placeholder():
                raise InvalidArgumentError(
                    f"{op._origin} needs a value: feed it a {op.outputs[0]._type}."
                )
            case Read(variable=name):
                return self._read(name)
            case ReadAfter(variable=name, before=before):
                write = self._merged(before).get(name)
                return self._node_of[write] if write else operands[0]
            case ReadLatest(variable=name):
                return self._current(name)
            case Assign(variable=name, combine=combine):
                primitive.infer(operands[0].type)
                if combine:
                    operands = [self._emit(combine, self._current(name), *operands)]
                self._latest[name] = operands[0]
                return operands[0]
        assert not isinstance(primitive, NoOp)
        primitive.infer(*(operand.type for operand in operands))
        return primitive.lower(self._emit, *operands)

    def _own(self, op: Operation, node: Node) -> Node:
        """An op that passes a value on needs a node only to take that value where it asked."""
        origin = op._origin
        if node.origin is origin:
            return node
        if origin.is_constrained and origin.constraints != node.origin.constraints:
            return self._emit(elementwise.copy, node)
        self._aliases[origin.name] = node.origin.name
        return node

    def _current(self, name: str) -> Node:
        return self._latest.get(name) or self._read(name)

    def _read(self, name: str) -> Node:
        if name not in self._at_start:
            op = self._graph._variables[name].op
            reader, self._emit.origin = self._emit.origin, op._origin
            self._at_start[name] = self._emit(op._primitive)
            self._ops.setdefault(name, UserOp(op._origin, op.outputs[0]._type, ()))
            self._emit.origin = reader
        return self._at_start[name]

    def _track_writes(self, op: Operation) -> None:
        writes = self._merged(_dependencies(op))
        if isinstance(op._primitive, Assign):
            writes = {**writes, op._primitive.variable: op}
        self._follows[op] = writes

    def _merged(self, ops: Iterable[Operation]) -> Writes:
        # Most ops follow the very same writes as an operand, and then share its mapping.
        distinct = {id(writes): writes for op in ops if (writes := self._follows.get(op))}
        if len(distinct) == 1:
            return next(iter(distinct.values()))
        merged: dict[str, Operation] = {}
        for writes in distinct.values():
            for name, write in writes.items():
                if name not in merged or merged[name]._index < write._index:
                    merged[name] = write
        return merged

    def _size(self, tensor: Tensor) -> int:
        """Work out, now, a value that decides a shape."""
        wanted = self._node_of[tensor.op]
        pending = [wanted]
        while pending:
            node = pending[-1]
            missing = [operand for operand in node.inputs if operand not in self._known]
            pending += missing
            if not missing and pending.pop() not in self._known:
                self._known[node] = self._evaluated(node)
        if wanted.type.shape != ():
            raise BadValueError(f"A size is one integer, but '{tensor.name}' is {wanted.type}.")
        return int(self._known[wanted])

    def _evaluated(self, node: Node) -> np.ndarray:
        match node.primitive:
            case Feed(index=number):
                self._decisive.add(number)
                return self._arrays[number]
            case Read():
                raise UnimplementedError(
                    f"A shape in {self._emit.origin} depends on {node.origin}. Shapes may depend "
                    "on feeds and constants, but not on variables or random numbers."
                )
        return evaluate_primitive(node.primitive, node.type, [self._known[x] for x in node.inputs])
