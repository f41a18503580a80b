"""Decides which devices compute each variable's new value, and which keep an optimiser's state.

Nothing here knows an optimiser by name. An *update* is a connected set of late nodes of one shape.
Among the variables that it writes, the *weights* are those that the model reads, and the rest are
its *state*. All of an update has one owner: a device, or a split if it is large.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dataflow.core.shapes import TensorType
from dataflow.ir.nodes import Computation, Node
from dataflow.ir.patterns import op, rule
from dataflow.ir.rewriter import Rewriter, rewrite
from dataflow.primitives.boundary import Read, Write
from dataflow.primitives.elementwise import Elementwise
from dataflow.support.union_find import DisjointSets
from placement.sharding.layouts import Single, Split
from placement.sharding.propagation import Owner, Propagation, Stored

# A smaller piece costs more in messages and launches than it saves.
_LEAST_PIECE_BYTES = 16 << 10
# Every device sends to every piece, so on many devices a variable is cut only finely enough to
# balance them: into pieces of at most 1 / _SLACK of a device's fair share.
_USUAL_PIECES = 8
_SLACK = 2
# An axis with this many positions for each piece is cut evenly to within an eighth.
_LONG_ENOUGH = 8


class Holding(NamedTuple):
    """Variables of one shape that are to have one owner."""

    type: TensorType
    nbytes: int  # of them all
    axis: int | None = None  # the one that may be cut, if not any
    is_dense: bool = True  # or else none may


@dataclass(frozen=True, eq=False)
class Update:
    type: TensorType
    written: list[str]
    state: list[str]
    # It works on its variables element by element, so it can be cut anywhere.
    is_dense: bool
    # Those written whose new values come from float arithmetic, in which drivers may differ.
    inexact: list[str]

    @property
    def holding(self) -> Holding:
        return Holding(self.type, self.type.nbytes * len(self.written), is_dense=self.is_dense)


def updates(shardings: Propagation) -> list[Update]:
    nodes = shardings.nodes
    number = {node: index for index, node in enumerate(nodes)}
    reads = {x.primitive.variable: x for x in nodes if isinstance(x.primitive, Read)}
    sets = DisjointSets(len(nodes))
    inexact: set[Node] = set()
    stateful = set(reads.values())
    for node in nodes:
        rounds = any(x.type.dtype.is_floating for x in node.inputs) and not (
            node.primitive.moves_only or node.primitive.effect
        )
        if rounds or node.primitive.closes_cycle or not inexact.isdisjoint(node.inputs):
            inexact.add(node)
        if not shardings.is_free(node):
            continue
        if isinstance(node.primitive, Write) and node.primitive.variable in reads:
            sets.join(number[node], number[reads[node.primitive.variable]])
        for operand in node.inputs:
            if operand.type.shape == node.type.shape and (
                operand in stateful or shardings.is_free(operand)
            ):
                sets.join(number[node], number[operand])
                if operand in stateful:
                    stateful.add(node)
    found = []
    for members in ([nodes[index] for index in each] for each in sets.sets()):
        writes = {x.primitive.variable: x for x in members if isinstance(x.primitive, Write)}
        if not (writes := {name: x for name, x in writes.items() if shardings.is_free(x)}):
            continue
        state = [name for name in writes if name in reads and reads[name] in shardings.late]
        has_weights = any(name in reads and name not in state for name in writes)
        is_dense = all(
            isinstance(x.primitive, Elementwise | Read | Write) for x in members if x in stateful
        )
        found.append(
            Update(
                members[0].type,
                list(writes),
                state if has_weights and members[0].type.size > 1 else [],
                is_dense,
                [name for name, write in writes.items() if write in inexact],
            )
        )
    return found


def owners(holdings: Sequence[Holding], weights: Sequence[float], finest: float = 1) -> list[Owner]:
    """An owner for each, so that each device's bytes are in proportion to its weight.

    However small, one that is more than the share `finest` of them all is cut.
    """
    loads, total = [0.0] * len(weights), sum(x.nbytes for x in holdings)
    chosen: dict[int, Owner] = {}
    for index, holding in sorted(enumerate(holdings), key=lambda pair: -pair[1].nbytes):
        type, nbytes = holding.type, holding.nbytes
        needed = max(math.ceil(_SLACK * len(weights) * nbytes / total), _USUAL_PIECES)
        count = max(
            min(type.nbytes // _LEAST_PIECE_BYTES, needed), math.ceil(nbytes / total / finest)
        )
        longest = max(type.shape, default=1) if holding.axis is None else type.shape[holding.axis]
        count = min(count, len(weights), longest) if holding.is_dense else 1
        idlest = sorted(range(len(weights)), key=lambda d: (loads[d] + nbytes / count) / weights[d])
        devices = sorted(idlest[:count])
        if count == 1:
            chosen[index] = Single(devices[0])
            loads[devices[0]] += nbytes
            continue
        parts = [weights[d] for d in devices]
        if count < len(weights):
            level = (nbytes + sum(loads[d] for d in devices)) / sum(parts)
            parts = [max(level * weights[d] - loads[d], 0) for d in devices]
        axis = _axis(type, count) if holding.axis is None else holding.axis
        chosen[index] = split = Split.by_weights(axis, type.shape[axis], parts, devices)
        for piece, device in enumerate(devices):
            loads[device] += nbytes * split.length(piece) / type.shape[axis]
    return [chosen[index] for index in range(len(holdings))]


def with_state_apart(computation: Computation, state: Collection[Stored]) -> Computation:
    """Rematerialises the state's new values, for their Writes alone.

    New weights are sent before the commit. Were the moments behind them stored then, the state
    would need a second copy. This way they stay in registers, and are redone in place afterwards.
    """
    nodes = computation.nodes
    stateful = {x for x in nodes if isinstance(x.primitive, Read) and x.primitive.variable in state}
    for node in nodes:
        if isinstance(node.primitive, Elementwise) and not stateful.isdisjoint(node.inputs):
            stateful.add(node)
    # A function of the gradient alone, such as its square, would else be stored beside it.
    redone = set(stateful)
    for node in reversed(nodes):
        if node in redone:
            redone.update(filter(_follows_from_one_value, node.inputs))
    twins: dict[Node, Node] = {}

    @rule(op((Elementwise, Write)))
    def duplicate(emit: Rewriter, node: Node) -> Node | None:
        twin = node.reading(tuple(twins.get(x, x) for x in node.inputs))
        if node in redone:
            twins[node] = emit.add(twin)
        writes_state = isinstance(node.primitive, Write) and node.primitive.variable in state
        return emit.add(twin) if writes_state else None

    return rewrite(computation, duplicate)


def _follows_from_one_value(node: Node) -> bool:
    large = {x for x in node.inputs if x.type.size > 1}
    return (
        isinstance(node.primitive, Elementwise)
        and len(large) == 1
        and all(x.device == node.device and x.microbatch is None for x in large)
    )


def _axis(type: TensorType, count: int) -> int:
    """The outermost that can be cut evenly, whose pieces are the longest runs of memory."""
    even = (a for a, n in enumerate(type.shape) if n % count == 0 or n >= _LONG_ENOUGH * count)
    return next(even, type.shape.index(max(type.shape)))
