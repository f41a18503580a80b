"""A copy of a run's ops with only the first and last of its equal layers, joined to each other.

    before -> first -> second -> ... -> last -> after        before -> first -> last -> after

The copy is lowered and planned like any run, and `dataflow/ir/repetition.py` extends its plan.
That is right only if no pass can learn anything from the two layers that is untrue of the others:

- A constant that differs between layers becomes a variable, whose value no pass knows.
- An op outside the repetition reads a missing layer through `InLayer`, which no pass sees through.
- Nothing is handed from layer to layer by ops that a pass could evaluate or cancel, as a counter or
  a chain of transposes would be.
- The two layers' values have the same types once the feeds' are known.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from itertools import chain, count
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np

from dataflow.core.graph import Graph
from dataflow.core.tensor import Operation, Tensor
from dataflow.errors import DataflowError
from dataflow.ir.high_level import CallSite, CallSites
from dataflow.ir.nodes import Computation, UserOp
from dataflow.ir.repetition import Extension, InLayer, IrregularError, Repetition
from dataflow.lowering.flatten import flatten
from dataflow.lowering.instructions import Code
from dataflow.lowering.partial_evaluation import PartialEvaluator
from dataflow.lowering.repetition.matching import FEWEST_LAYERS, Matching
from dataflow.lowering.repetition.periods import stretches
from dataflow.lowering.segment import Segment
from dataflow.primitives.base import Primitive
from dataflow.primitives.boundary import Read
from dataflow.primitives.flow import Compound
from dataflow.primitives.state import Assign, Placeholder, ReadAfter, ReadLatest
from dataflow.support import switches
from dataflow.support.gc_pause import collector_paused
from dataflow.support.traversal import topological_order, unvisited

Lowered: TypeAlias = tuple[PartialEvaluator, Segment]

# A smaller run is planned in a few milliseconds.
_FEWEST_OPS = 200
_MOST_GUESSES = 3
# The layers at the ends differ from the others, if not in their ops then in how they fuse.
_MARGIN = 1

_origin_of, _index_of = attrgetter("_origin"), attrgetter("_index")


@collector_paused()
def shortened(
    ops: Sequence[Operation],
    fetches: Sequence[Tensor],
    targets: Sequence[Operation],
    fed: Sequence[Tensor],
) -> ShortRun | None:
    """The run of these ops with its longest repetition shortened, if it has one."""
    if len(ops) < _FEWEST_OPS or not switches.enabled("repeated_layers"):
        return None
    guesses = stretches(ops, FEWEST_LAYERS + 2 * _MARGIN)[:_MOST_GUESSES]
    if not guesses or any(op._body or isinstance(op._primitive, Compound) for op in ops):
        return None
    for start, period, repeats in guesses:
        inner = ops[start + _MARGIN * period : start + (repeats - _MARGIN) * period]
        seeds = [tuple(inner[at::period]) for at in range(period)]
        with suppress(IrregularError):
            matching = Matching(ops, [x.op for x in fed], seeds)
            return ShortRun(ops, matching, fetches, targets, fed)
    return None


class ShortRun:
    """The copies have the origins of the ops that they stand for. Raises IrregularError."""

    def __init__(
        self,
        ops: Sequence[Operation],
        matching: Matching,
        fetches: Sequence[Tensor],
        targets: Sequence[Operation],
        fed: Sequence[Tensor],
    ) -> None:
        self._ops, self._roles, self._fed = (
            ops,
            matching.roles,
            {x.op: n for n, x in enumerate(fed)},
        )
        self._layers = len(self._roles[0])
        self._members = dict(zip(chain(*self._roles), count()))
        self._varying = [self._roles[number] for number in sorted(matching.varying)]
        if len(self._members) < len(self._roles) * self._layers:
            raise IrregularError
        self._opaque = {op for role in self._varying for op in (role[0], role[-1])}
        self._copies: dict[Operation, Operation] = {}
        self._in_layers: dict[Operation, Tensor] = {}
        self._built: list[Operation] = []
        self._original: Graph = ops[0].graph
        self._copy_all()
        self._require_no_recurrence()
        values = [self._value(x.op, None) for x in fetches]
        effects = [self._copies[self._stand_in(op, None)] for op in targets]
        self._code = Code(flatten(values, effects, fed))
        # Lowering asks a graph for its variables and its high-level ops.
        self._graph = object.__new__(Graph)
        vars(self._graph).update(vars(self._original), _attachments={CallSites: self._call_sites()})

    def lowered(self, lower: Callable[[Graph, Code], Lowered]) -> Lowered | None:
        """What `lower` makes of it, as a segment that stands for the whole run, if it can."""
        try:
            evaluator, segment = lower(self._graph, self._code)
            if not segment.is_plain:
                raise IrregularError
            repetition = self._repetition(segment.lowered)
            segment.lowered = replace(segment.lowered, repetition=repetition)
            Extension(segment.computation.nodes, repetition)
        except (IrregularError, DataflowError):
            # Lowering the whole run finds the first op that is in error.
            return None
        return evaluator, segment

    def _repetition(self, lowered: Computation) -> Repetition:
        types = {name: op.type for name, op in lowered.ops.items()}.get
        feeds = [[*map(self._fed.get, role)] for role in self._roles if role[0] in self._fed]
        for numbers in feeds:
            if None in numbers or len({lowered.feed_types[x] for x in numbers}) > 1:  # type: ignore[index]
                raise IrregularError
        for role in self._roles:
            first, last = (self._copies.get(op, op) for op in (role[0], role[-1]))
            pairs = zip(first.inputs, last.inputs, strict=True)
            for a, b in ((first, last), *((x.op, y.op) for x, y in pairs)):
                if types(a.name) is not types(b.name):
                    raise IrregularError
        reads = (role for role in self._roles if isinstance(role[0]._primitive, Read))
        variables = [[op._primitive.variable for op in role] for role in reads]  # type: ignore[attr-defined]
        variables += ([op.name for op in role] for role in self._varying)
        return Repetition(
            [tuple(map(_origin_of, role)) for role in self._roles],
            {names[0]: names for names in variables},
            {op.name: op._primitive for role in self._varying for op in role},  # type: ignore[misc]
            {numbers[0]: numbers for numbers in feeds},  # type: ignore[misc]
            lambda: self._all_ops(lowered),
        )

    def _all_ops(self, lowered: Computation) -> dict[str, UserOp]:
        listed: dict[str, UserOp] = {}
        for op in sorted({*self._ops, *self._members}, key=_index_of):
            if like := lowered.ops.get(self._stand_in(op, None).name):
                operands = () if op in self._fed else (x.op.name for x in op.inputs)
                inputs = tuple(name for name in operands if name in listed)
                listed[op.name] = UserOp(op._origin, like.type, inputs)
        return listed | {name: op for name, op in lowered.ops.items() if name not in listed}

    def _layer(self, op: Operation) -> int | None:
        number = self._members.get(op)
        return None if number is None else number % self._layers

    def _is_left_out(self, op: Operation) -> bool:
        return self._layer(op) not in (None, 0, self._layers - 1)

    def _stand_in(self, op: Operation, reader_layer: int | None) -> Operation:
        """The op that is kept in its place, for a reader in this layer or in none."""
        if (number := self._members.get(op)) is None:
            return op
        role, layer = divmod(number, self._layers)
        if reader_layer is None:
            return op if layer == self._layers - 1 else self._roles[role][0]
        if abs(layer - reader_layer) > 1:
            raise IrregularError
        is_first = layer == 0 or layer == self._layers - 2
        return self._roles[role][0 if is_first else -1]

    def _value(self, op: Operation, reader_layer: int | None) -> Tensor:
        tensor = self._copies[self._stand_in(op, reader_layer)].outputs[0]
        if reader_layer is not None or not self._is_left_out(op):
            return tensor
        if op not in self._in_layers:
            primitive = InLayer(self._members[op] % self._layers)
            # An origin of its own keeps it out of the layers.
            passing = self._add(op, primitive, (tensor,), (), copy.copy(op._origin))
            self._in_layers[op] = passing.outputs[0]
        return self._in_layers[op]

    def _in_order(self) -> list[Operation]:
        """The ops that are kept, in the order in which two layers would have been built.

        Their own order is not that, since a layer's last ops may follow the next one's first.
        """
        outside = [op for op in self._ops if op not in self._members]
        indices = np.fromiter(map(_index_of, chain(outside, self._members)), np.intp)
        ranks = np.argsort(np.argsort(indices, kind="stable"), kind="stable")
        inside = ranks[len(outside) :].reshape(-1, self._layers)
        kept = np.concatenate([ranks[: len(outside)], inside[:, 0], inside[:, -1]])
        # Where each op's neighbour outside the repetition would be. No missing op is near that.
        beyond = 2 * inside[:, 0] - inside[:, 1], 2 * inside[:, -1] - inside[:, -2]
        clear = np.concatenate([ranks[: len(outside)], *beyond])
        places = kept - np.searchsorted(np.sort(inside[:, 1:-1], axis=None), clear)
        ops = [*outside, *(role[0] for role in self._roles), *(role[-1] for role in self._roles)]
        return [ops[at] for at in np.argsort(places, kind="stable").tolist()]

    def _copy_all(self) -> None:
        for root in self._in_order():
            if root not in self._copies:
                try:
                    self._copy(root)
                except KeyError:
                    for op in unvisited(root, self._copies.__contains__, self._operands):
                        self._copy(op)
        latest: dict[str, int] = {}
        for op in self._copies:
            if isinstance(op._primitive, Assign | ReadLatest):
                if latest.get(op._primitive.variable, -1) > op._index:
                    raise IrregularError
                latest[op._primitive.variable] = op._index

    def _operands(self, op: Operation) -> list[Operation]:
        found: list[Any] = []
        _mapped((op._primitive, op.inputs, op.control_inputs), found.append, found.append)
        ops = (x.op if isinstance(x, Tensor) else x for x in found)
        return [] if op in self._fed else [self._stand_in(x, self._layer(op)) for x in ops]

    def _copy(self, op: Operation) -> None:
        """Raises KeyError while an operand has no copy."""
        primitive, layer, origin = op._primitive, self._layer(op), op._origin
        if layer is None:
            self._require_outside(op)
        if op in self._opaque:
            primitive = Read(op.name, op.outputs[0]._type)
        elif op in self._fed or isinstance(primitive, Read | Placeholder):
            self._copies[op] = op
            return

        def value(tensor: Tensor) -> Tensor:
            return self._value(tensor.op, layer)

        def control(other: Operation) -> Operation:
            return self._copies[self._stand_in(other, layer)]

        if primitive.has_sizes or isinstance(primitive, ReadAfter):
            primitive = _mapped(primitive, value, control)
        controls = (
            tuple(dict.fromkeys(map(control, op.control_inputs))) if op.control_inputs else ()
        )
        self._copies[op] = self._add(op, primitive, tuple(map(value, op.inputs)), controls, origin)

    def _add(
        self,
        like: Operation,
        primitive: Primitive,
        inputs: tuple[Tensor, ...],
        controls: tuple[Operation, ...],
        origin: Any,
    ) -> Operation:
        # After every op of the graph, since its sources serve the copy too.
        index = len(self._original._operations) + len(self._built)
        op = Operation(self._original, index, primitive, inputs, controls, origin)
        op._follows_write = like._follows_write
        if like.outputs:
            op.outputs = (Tensor(op, like.outputs[0]._type),)
        self._built.append(op)
        return op

    def _require_outside(self, op: Operation) -> None:
        """An op outside the repetition has no way to a missing layer's variable or device."""
        ties = [self._original._by_name[x.name] for x in op._origin.colocated_with]
        if name := getattr(op._primitive, "variable", None):
            ties.append(self._original._variables[name].op)
        if any(map(self._members.__contains__, ties)):
            raise IrregularError

    def _require_no_recurrence(self) -> None:
        """Each cycle among the roles needs an op that joins two computed values, as those last."""
        role_of = {self._copies[x[end]]: n for n, x in enumerate(self._roles) for end in (0, -1)}
        computed = {op for op, its_copy in self._copies.items() if op is its_copy}
        needs: list[set[int]] = [set() for _ in self._roles]
        joining = set()
        for op in self._built:
            unread = op._primitive.shape_operands
            operands = {x.op for at, x in enumerate(op.inputs) if at not in unread}
            sources = len(operands & computed)
            if sources or isinstance(op._primitive, Read | ReadLatest):
                computed.add(op)
            if (role := role_of.get(op)) is not None and sources > 1:
                joining.add(role)
            elif role is not None:
                needs[role].update(role_of[x] for x in operands if x in role_of)
        if len(topological_order([x - joining for x in needs])) < len(needs):
            raise IrregularError

    def _call_sites(self) -> CallSites:
        """A call that begins in one of the two layers and ends in the other is still one call."""
        sites, copies = self._original._attached(CallSites), CallSites()
        by_result: dict[Operation, CallSite] = {}
        for op in (op for op in self._copies if op in sites):
            site, layer = sites[op], self._layer(op)
            with suppress(KeyError, IrregularError):
                operands, results = (
                    [self._copies[self._stand_in(x.op, layer)].outputs[0] for x in tensors]
                    for tensors in (site.operands, site.results)
                )
                site = CallSite(site.primitive, operands, results)
                copies[self._copies[op]] = by_result.setdefault(results[0].op, site)
        return copies


def _mapped(value: Any, tensor: Callable[[Tensor], Any], op: Callable[[Operation], Any]) -> Any:
    """The same value, with each tensor and each op in it replaced."""
    if isinstance(value, Tensor):
        return tensor(value)
    if isinstance(value, Operation):
        return op(value)
    if isinstance(value, tuple):
        return tuple([_mapped(item, tensor, op) for item in value])
    if isinstance(value, Primitive) and (value.has_sizes or isinstance(value, ReadAfter)):
        held: Any = value  # Each primitive is a dataclass, though their base is not.
        parts = {x.name: _mapped(getattr(held, x.name), tensor, op) for x in fields(held)}
        return replace(held, **parts)
    return value
