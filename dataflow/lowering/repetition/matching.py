"""Proves that layers are equal, by giving each of their ops a role.

A role has one op in each layer. A layer is all that repeats: its forward ops, their gradients, its
variables and their updates. The ops of a role have equal primitives, types and requests, and each
operand is either one op for all of them, or an op of one role in the same or a neighbouring layer.
Only variables, feeds and the values of constants may differ.

The walk takes a whole role at each step, so it does little for each op in Python. Where the layers
at either end do not match, they leave the repetition.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from itertools import compress, filterfalse, repeat
from operator import attrgetter
from typing import Any, TypeAlias

from dataflow.core.tensor import Operation, Tensor
from dataflow.ir.repetition import IrregularError
from dataflow.primitives.base import Primitive
from dataflow.primitives.boundary import Read
from dataflow.primitives.sources import Constant
from dataflow.primitives.state import Assign, Placeholder, ReadLatest

Role: TypeAlias = tuple[Operation, ...]

FEWEST_LAYERS = 6
# Two small constants are compared sooner than either is hashed.
_SMALL_CONSTANT = 1024

_op_of, _primitive_of = attrgetter("op"), attrgetter("_primitive")
_operands_of, _controls_of = attrgetter("inputs"), attrgetter("control_inputs")
_colocated_of, _gradient_of = (
    attrgetter("_origin.colocated_with"),
    attrgetter("_origin.gradient_of"),
)
_outline_of = attrgetter(
    "_primitive.__class__", "_origin.request", "_origin.phase", "_origin.precision"
)


class _Narrowed(Exception):
    """Layers have left the repetition, so the role in hand must be looked at again."""


class Matching:
    """Grows `roles` from some seeds, along operands and readers. Raises IrregularError."""

    def __init__(
        self, ops: Sequence[Operation], fed: Collection[Operation], seeds: Sequence[Role]
    ) -> None:
        self.roles: list[Role] = []
        # The roles, by number, whose constants differ from layer to layer.
        self.varying: set[int] = set()
        self._ops, self._fed, self._graph = ops, set(fed), ops[0].graph
        self._middle, self._visited = len(seeds[0]) // 2, 0
        # For the ops of the middle layer and its neighbours: the role, and the distance from there.
        self._places: dict[Operation, tuple[int, int]] = {}
        # Each variable's ops whose order matters.
        self._ordered: dict[str, tuple[Operation, ...]] = defaultdict(tuple)
        are_ordered = map(isinstance, map(_primitive_of, ops), repeat((Assign, ReadLatest)))
        for op in compress(ops, are_ordered):
            self._ordered[_primitive_of(op).variable] += (op,)
        for seed in seeds:
            self._link(seed)
        self._link_gradients(len(seeds))
        self._visit_all()
        self._link_readers()
        self._leave_margin()

    def _retrying(self, step: Callable[..., None], number: int, *more: Any) -> None:
        while True:
            with suppress(_Narrowed):
                return step(number, *more)

    def _link_gradients(self, seeds: int) -> None:
        """A gradient that names its op is in that op's layer, and need not be a neighbour's."""
        gradients: dict[str, tuple[Operation, ...]] = defaultdict(tuple)
        for op in filter(_gradient_of, self._ops):
            gradients[op._origin.gradient_of] += (op,)  # type: ignore[index]

        def link(number: int) -> None:
            self._match([gradients[op._origin.name] for op in self.roles[number]])

        for number in range(seeds if gradients else 0):
            self._retrying(link, number)

    def _visit_all(self) -> None:
        while self._visited < len(self.roles):
            self._retrying(self._visit, self._visited)
            self._visited += 1

    def _visit(self, number: int) -> None:
        role = self.roles[number]
        op = role[self._middle]
        self._require_equal([*map(_outline_of, role)])
        if op.outputs:
            self._require_equal([x.outputs[0]._type for x in role])
        if isinstance(op._primitive, Placeholder):
            return
        if not self._fed.isdisjoint(role):
            self._require([x not in self._fed for x in role])
        if isinstance(op._primitive, Constant):
            self._match_constants(number)
        elif hasattr(op._primitive, "variable"):
            self._match_state(role)
        else:
            self._match([*map(_primitive_of, role)])
        self._match([*map(_operands_of, role)])
        self._match([*map(_controls_of, role)])
        self._match_colocations([*map(_colocated_of, role)])

    def _match(self, values: Sequence[Any]) -> None:
        """One value for each layer: all equal, or alike but for the ops in them."""
        value = values[self._middle]
        if value == values[self._middle + 1]:
            self._require_equal(values)
            return
        self._require_equal([*map(type, values)])
        if isinstance(value, Tensor):
            self._link(tuple(map(_op_of, values)))
        elif isinstance(value, Operation):
            self._link(tuple(values))
        elif isinstance(value, tuple):
            self._require_equal([*map(len, values)])
            for part in zip(*values, strict=True):
                self._match(part)
        elif isinstance(value, Primitive) and is_dataclass(value):
            self._match_fields(values)
        else:
            raise IrregularError

    def _match_fields(self, primitives: Sequence[Any], but: str = "") -> None:
        for each in fields(primitives[0]):
            if each.name != but:
                self._match([*map(attrgetter(each.name), primitives)])

    def _match_constants(self, number: int) -> None:
        constants = [*map(_primitive_of, self.roles[number])]
        type = constants[self._middle].type
        is_small = type.size <= _SMALL_CONSTANT and not type.dtype.host_only
        values = [x.value.tobytes() for x in constants] if is_small else constants
        self._require_equal([x.value.shape for x in constants])
        if any(map(values[0].__ne__, values)):
            if type.dtype.host_only:
                raise IrregularError
            self.varying.add(number)

    def _match_state(self, role: Role) -> None:
        primitives = [*map(_primitive_of, role)]
        self._match_fields(primitives, but="variable")
        names = [x.variable for x in primitives]
        if isinstance(primitives[0], Read):
            self._match([self._ordered[name] for name in names])
        elif names[self._middle] != names[self._middle + 1]:
            if self._link(tuple(self._graph._variables[name].op for name in names)):
                raise IrregularError
        else:
            # Its writes would tie the layers to one another by no operand.
            self._require_equal(names)
            first, last = sorted((role[0]._index, role[-1]._index))
            writes = (x for x in self._ordered[names[0]] if isinstance(x._primitive, Assign))
            if any(first <= x._index <= last for x in writes):
                raise IrregularError

    def _match_colocations(self, anchors: Sequence[tuple[Any, ...]]) -> None:
        if anchors[self._middle] == anchors[self._middle + 1]:
            self._require_equal(anchors)
            return
        self._require_equal([*map(len, anchors)])
        for origins in zip(*anchors, strict=True):
            if origins[self._middle] is origins[self._middle + 1]:
                self._require_equal(origins)
            elif self._link(tuple(self._graph._by_name[x.name] for x in origins)):
                raise IrregularError

    def _link(self, ops: Role) -> int:
        """Make these a role, unless they are one. Gives by how many layers they are shifted."""
        middle = self._middle
        if (place := self._places.get(ops[middle])) is None:
            # Without this bound, an operand from many layers away would start a role at each.
            if len(self.roles) * len(ops) > 2 * len(self._ops):
                raise IrregularError
            number = len(self.roles)
            self._places.update({ops[middle + x]: (number, x) for x in (-1, 0, 1)})
            self.roles.append(ops)
            return 0
        number, shift = place
        role = self.roles[number]
        expected = (*role[1:], ops[-1]) if shift > 0 else (ops[0], *role[:-1]) if shift else role
        if ops != expected:
            self._require([x is y for x, y in zip(ops, expected, strict=True)])
        return shift

    def _link_readers(self) -> None:
        """Find the roles that lead to no other, such as a step of a sum over all the layers."""
        members = self._fed.union(*self.roles)
        readers: dict[Operation, tuple[Operation, ...]] = defaultdict(tuple)
        for op in filterfalse(members.__contains__, self._ops):
            for tensor in op.inputs:
                readers[tensor.op] += (op,)

        def link(number: int) -> None:
            self._match([readers.get(op, ()) for op in self.roles[number]])

        number = 0
        while number < len(self.roles):
            if self.roles[number][self._middle] in readers:
                self._retrying(link, number)
                self._visit_all()
            number += 1

    def _leave_margin(self) -> None:
        """Give up the last layer if it has ops of the very beginning of the backward pass.

        A pass merges equal nodes into the first, which must so be outside the layers.
        """
        ops = self._graph._operations
        for role in self.roles:
            third, second, first = (op._index for op in role[-3:])
            if 0 < second - first == third - second and role[-1].inputs:
                before = ops[max(2 * first - second, 0)]
                if _outline_of(before) != _outline_of(role[-1]):
                    with suppress(_Narrowed):
                        self._require([op is not role[-1] for op in role])
                    return

    def _require_equal(self, values: Sequence[Any]) -> None:
        if values.count(usual := values[self._middle]) < len(values):
            self._require([x == usual for x in values])

    def _require(self, holds: Iterable[bool]) -> None:
        """Keep only the layers around the middle one for which something holds."""
        failing = [layer for layer, held in enumerate(holds) if not held]
        start = max((x + 1 for x in failing if x <= self._middle), default=0)
        stop = min((x for x in failing if x > self._middle), default=len(self.roles[0]))
        if stop - start < FEWEST_LAYERS or not start < self._middle < stop - 1:
            raise IrregularError
        self.roles = [role[start:stop] for role in self.roles]
        self._middle -= start
        raise _Narrowed
