"""Builds a saved model's ops in a graph, through the same checks as any other op."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from dataflow.core import shapes
from dataflow.core.graph import Graph
from dataflow.core.tensor import Operation, Tensor
from dataflow.core.variables import Variable
from dataflow.errors import DataLossError, InvalidArgumentError, UnimplementedError
from dataflow.flow.bodies import own
from dataflow.flow.effects import Act
from dataflow.primitives import lists
from dataflow.primitives.assertions import CheckFinite
from dataflow.primitives.base import Primitive
from dataflow.primitives.elementwise import Function
from dataflow.primitives.flow import Body, Loop, Output, Parameter, Result, Saved, Switch
from dataflow.primitives.lists import ListType
from dataflow.primitives.shaping import Identity
from dataflow.primitives.sources import Constant
from dataflow.primitives.state import Assign, NoOp, ReadAfter, ReadLatest
from dataflow.saved_model import records
from dataflow.saved_model.attributes import FLAG, Kind, one_of
from dataflow.saved_model.table import ROWS
from dataflow.saved_model.writer import COLLECTIONS
from dataflow.support import limits

_OF_VARIABLE = {
    "trainable": FLAG,
    "counts_runs": FLAG,
    "collections": Kind(tuple[one_of(*COLLECTIONS).stored, ...]),  # type: ignore[misc]
}
# What a shape rule, or a look-up here, raises for a malformed record.
_MALFORMED = (
    *(InvalidArgumentError, ValueError, TypeError, LookupError, ArithmeticError),
    *(AttributeError, AssertionError, RecursionError, msgspec.DecodeError),
)


def _require(holds: object, complaint: str) -> None:
    if not holds:
        raise ValueError(complaint)


def _is_plain(x: Tensor) -> bool:
    """It is neither a list nor the tuple of a branch's or a loop's results."""
    return not isinstance(x._type, ListType) and not isinstance(x.op._primitive, Switch | Loop)


def _check_operands(primitive: Any, operands: list[Tensor]) -> None:
    """Which must be lists, and which single integers. No user's call can get these wrong."""
    listed, counts = [], []
    match primitive:
        case lists.Put() | lists.Take():
            listed, counts = operands[:1], operands[1:2]
        case lists.Stack() | lists.Join() | lists.Lengths():
            listed = operands[:1]
            _require(all(map(_is_plain, operands[1:])), "its rows are no tensor")
        case lists.AddLists():
            listed = operands
        case lists.Bounded():
            counts = operands
        case CheckFinite():
            _require(all(set(x._type.shape or ()) <= {1} for x in operands), "it takes two counts")
        case Switch() | Loop() | Output() | Identity():
            pass
        case _:
            _require(all(map(_is_plain, operands)), "an operand is no plain tensor")
    _require(all(isinstance(x._type, ListType) for x in listed), "an operand is no list")
    for x in counts:
        _require(_is_plain(x) and x.dtype.is_integer, "an operand is no integer")
        shapes.merge(x._type.shape, ())


class Reader:
    """`wired` gives the tensors that stand for some of the ops, by their numbers."""

    def __init__(
        self,
        file: Path,
        model: records.Model,
        tensors: Mapping[str, np.ndarray],
        graph: Graph,
        wired: Mapping[int, Tensor],
    ) -> None:
        self._file, self._model, self._tensors, self._graph = file, model, tensors, graph
        self._outer = graph._scope
        self.ops: list[Operation] = []
        self._bodies: list[Body] = []
        self._finished: set[int] = set()
        place = "its list of ops"
        try:
            self._open_bodies()
            _require(len({op.name for op in model.ops}) == len(model.ops), "a name is repeated")
            # Reserved first, so that the name that an op has on its way takes no other's.
            names = [x.op == "variable" or graph._unique_name(x.name) for x in model.ops]
            for number, (record, name) in enumerate(zip(model.ops, names, strict=True)):
                place = f"the op {record.name!r:.200}"
                self.ops.append(self._built(record, name, wired.get(number)))
            place = "its inputs, outputs and bodies"
            _require(len(self._finished) == len(self._bodies), "a body has no owner")
            self.inputs, self.outputs = self._named(model.inputs), self._named(model.outputs)
        except limits.LimitError as error:
            raise limits.LimitError(f"{file}, in {place}: {error}") from None
        except _MALFORMED as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise DataLossError(f"{file} is damaged, in {place}: {cause!s:.400}") from None

    def tensor(self, number: int) -> Tensor:
        _require(number < len(self.ops) and self.ops[number].outputs, f"op {number} has no value")
        return self.ops[number].outputs[0]

    def variable(self, number: int) -> Tensor:
        _require(self._model.ops[number].op == "variable", f"op {number} is no variable")
        return self.tensor(number)

    def finished_body(self, number: int) -> Body:
        _require(number not in self._finished, "a body has two owners")
        self._finished.add(number)
        body, record = self._bodies[number], self._model.bodies[number]
        body.parameters = [self.tensor(x) for x in record.parameters]
        body.results = [self.tensor(x) for x in record.results]
        body.effects = [self.ops[x] for x in record.effects]
        inside = [*(x.op for x in body.parameters + body.results), *body.effects]
        _require(all(op._body is body for op in inside), "a body lists another's op")
        return body

    def _named(self, numbers: Mapping[str, int]) -> dict[str, Tensor]:
        found = {name: self.tensor(number) for name, number in numbers.items()}
        _require(all(self._model.ops[x].body is None for x in numbers.values()), "one is in a body")
        _require(all(map(_is_plain, found.values())), "one is no plain tensor")
        return found

    def _open_bodies(self) -> None:
        for record in self._model.bodies:
            at = record.parent
            self._bodies.append(Body(self._outer.body if at is None else self._bodies[at]))
            self._graph._has_bodies = True

    def _built(self, record: records.Op, name: Any, stand_in: Tensor | None) -> Operation:
        graph, outer = self._graph, self._outer
        declared: Any = record.type and record.type.restored()
        if record.op == "variable":
            return self._variable(record, declared).op
        after = tuple(self.ops[x] for x in record.after)
        with graph._within(
            prefix=name + "/",
            body=outer.body if record.body is None else self._bodies[record.body],
            control_inputs=(*outer.control_inputs, *after) if record.body is None else after,
            forward=outer.forward or (record.gradient_of and outer.prefix + record.gradient_of),
            program=None,
        ):
            if stand_in is not None:
                op = Identity(declared.shape)(stand_in).op
            elif record.op == "constant":
                value = records.value_from(self._tensors, record.name, declared)
                op = graph._add(Constant(value)).op
            else:
                op = self._added(record)
        graph._rename(op, name, record.label)
        op._was_folded = record.is_fixed
        for tensor in op.outputs:
            found = tensor._type
            _require(type(found) is type(declared), f"it gives {found}, not {declared}")
            if not isinstance(found, ListType):
                _require(found.dtype is declared.dtype, f"it gives {found}, not {declared}")
                shapes.merge(found.shape, declared.shape)
            tensor._type = declared
        return op

    def _variable(self, record: records.Op, type: Any) -> Variable:
        given = self._attributes(record, _OF_VARIABLE)
        value = Constant(records.value_from(self._tensors, record.name, type))
        _require(not type.dtype.host_only and record.body is None, "it cannot be a variable")
        variable = Variable(
            lambda: self._graph._add(value),
            given["trainable"],
            given["collections"],
            name=record.name,
        )
        variable._counts_runs = given["counts_runs"]
        return variable

    def _attributes(self, record: records.Op, kinds: Mapping[str, Kind]) -> dict[str, Any]:
        for unknown in record.attributes.keys() - kinds.keys():
            raise self._too_new(f"the attribute {unknown!r:.80} of {record.op}")
        return {
            key: kinds[key].load(self, msgspec.json.decode(raw, type=kinds[key].stored))
            for key, raw in record.attributes.items()
        }

    def _too_new(self, what: str) -> UnimplementedError:
        return UnimplementedError(f"{self._file} uses {what}. Upgrade dataflow-cl to read it.")

    def _added(self, record: records.Op) -> Operation:
        if (row := ROWS.get(record.op)) is None:
            raise self._too_new(f"the op {record.op!r:.80}")
        _require(len(record.inputs) in row.operands, f"it has {len(record.inputs)} operands")
        graph, operands = self._graph, [self.tensor(x) for x in record.inputs]
        given = self._attributes(record, row.attributes)
        primitive = row.meaning
        if not isinstance(primitive, Function):
            primitive = primitive(**{row.fields.get(key, key): x for key, x in given.items()})
        _check_operands(primitive, operands)
        self._check(primitive, operands)
        if isinstance(primitive, Switch | Loop):
            return own(graph, primitive, operands)
        if isinstance(primitive, NoOp):
            return graph._add_operation(primitive)
        primitive = primitive if isinstance(primitive, Primitive) else Act(primitive)
        op = graph._add(primitive, operands).op
        op._follows_write |= isinstance(primitive, Assign)
        return op

    def _check(self, primitive: Any, operands: list[Tensor]) -> None:
        """What the functions that build these ops make sure of, and no shape rule does."""
        here = self._graph._scope.body
        owner: Any = operands[0].op._primitive if operands else None
        if isinstance(primitive, Assign | ReadLatest):
            variable = self._graph._variables[primitive.variable]
            _require(primitive.type == variable._type, "its type is not its variable's")
        elif isinstance(primitive, ReadAfter):
            _require(operands[0].op.name == primitive.variable, "it reads another variable")
        elif isinstance(primitive, Parameter):
            _require(here is not self._outer.body and here and not here.owner, "it is in no loop")
        elif isinstance(primitive, Output):
            _require(isinstance(owner, Switch | Loop), "it comes from no branch or loop")
            if isinstance(primitive, Result):
                _require(primitive.number < len(owner.bodies[0].results), "there is no such result")
            elif isinstance(primitive, Saved):
                _require(primitive.tensor.op._body in owner.bodies, "it keeps another's tensor")
        elif isinstance(primitive, Switch | Loop):
            first = primitive.bodies[0]
            for body in primitive.bodies:
                _require(body.parent is here, "its body lies elsewhere")
                _require(len(body.results) == len(first.results), "its branches' results differ")
                carried = [op for op in body.ops if isinstance(op._primitive, Parameter)]
                numbers = [getattr(x.op._primitive, "number", None) for x in body.parameters]
                count = len(operands) - 1
                _require(
                    numbers == list(range(count)) and len(carried) == count, "it carries amiss"
                )
            if isinstance(primitive, Loop):
                _require(0 < len(first.results) == len(first.parameters), "it carries amiss")
                _require(
                    primitive.test is None or primitive.test.op._body is first, "its test is amiss"
                )
