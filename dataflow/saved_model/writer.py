"""Turns the part of a graph that some outputs need into records."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import msgspec
import numpy as np

from dataflow.core.graph import Graph, GraphKeys
from dataflow.core.tensor import Operation, Tensor, needed
from dataflow.errors import BadValueError, UnimplementedError
from dataflow.flow.custom import Custom
from dataflow.flow.effects import Act
from dataflow.lowering.streams import Drawn
from dataflow.primitives.boundary import Read
from dataflow.primitives.custom import CustomOp
from dataflow.primitives.elementwise import Function
from dataflow.primitives.flow import Body, Call, Loop, Parameter, Result, Switch
from dataflow.primitives.shaping import Identity
from dataflow.primitives.sources import Constant
from dataflow.primitives.state import Assign, Placeholder, ReadAfter, ReadLatest
from dataflow.saved_model import records
from dataflow.saved_model.formulas import traced
from dataflow.saved_model.table import NAMES, ROWS, LostGradient

# Those that a loaded variable joins again, if it was in them.
COLLECTIONS = (
    GraphKeys.GLOBAL_VARIABLES,
    GraphKeys.LOCAL_VARIABLES,
    GraphKeys.MODEL_VARIABLES,
    GraphKeys.METRIC_VARIABLES,
    GraphKeys.GLOBAL_STEP,
)


class Writer:
    """In `tensors`, each of the variables in `unread` has zeros, which take no memory."""

    def __init__(
        self,
        graph: Graph,
        inputs: Mapping[str, Tensor],
        outputs: Mapping[str, Tensor],
        frozen: bool,
    ) -> None:
        self.graph = graph
        self._cut = {x.op: x for x in inputs.values() if not _has_default(x)}
        found = needed([x.op for x in (*outputs.values(), *inputs.values())], self._cut.values())
        uncut = [op for op in found if op not in self._cut]
        written = {
            graph._variables[op._primitive.variable].op: op
            for op in uncut
            if isinstance(op._primitive, Assign | ReadLatest)
        }
        for variable in written.keys() & self._cut:
            raise BadValueError(f"{written[variable]._origin} writes the input '{variable.name}'.")
        kept = {*written, *self._cut, *(x for x in uncut if not isinstance(x._primitive, Custom))}
        self._ops = sorted(kept, key=lambda op: op._index)
        self.number = {op: number for number, op in enumerate(self._ops)}
        reads = [x for x in self._ops if isinstance(x._primitive, Read) and x not in self._cut]
        self._variables = {op for op in reads if op in written or not frozen}
        self._frozen = frozen
        self._members = {key: set(graph.get_collection(key)) for key in COLLECTIONS}
        # For each branching op and loop, the new numbers of the results that are still used.
        self._slots: dict[Operation, dict[int, int]] = defaultdict(dict)
        for op in uncut:
            self._note_slot(op, op._primitive)
        self._slots.update(
            {op: {old: new for new, old in enumerate(sorted(x))} for op, x in self._slots.items()}
        )
        self._bodies: dict[Body, int] = {}
        self.tensors: dict[str, np.ndarray] = {}
        ops = tuple(map(self._record, self._ops))
        self.model = records.Model(
            {name: self.number[x.op] for name, x in inputs.items()},
            {name: self.number[x.op] for name, x in outputs.items()},
            ops,
            tuple(map(self._body_record, self._bodies)),
        )
        self.unread = [op.name for op in reads]
        for op in reads:
            type = op.outputs[0]._type
            zeros = np.broadcast_to(np.zeros((), type.dtype.dtype), type.shape)
            self.tensors[records.key_of(op.name)] = zeros

    def body(self, body: Body) -> int:
        if body not in self._bodies:
            if body.parent is not None:
                self.body(body.parent)
            self._bodies[body] = len(self._bodies)
        return self._bodies[body]

    def _note_slot(self, op: Operation, primitive: Any) -> None:
        if isinstance(primitive, Parameter):
            self._slots[op._body.owner][primitive.number] = 0
        elif isinstance(primitive, Result) and isinstance(op.inputs[0].op._primitive, Switch):
            self._slots[op.inputs[0].op][primitive.number] = 0

    def _body_record(self, body: Body) -> records.Body:
        slots = self._slots[body.owner]
        return records.Body(
            None if body.parent is None else self._bodies[body.parent],
            tuple(self.number[body.parameters[x].op] for x in slots) if body.parameters else (),
            tuple(self.number[body.results[x].op] for x in slots),
            tuple(self.number[op] for op in body.effects if op in self.number),
        )

    def _record(self, op: Operation) -> records.Op:
        inputs, after, label = op.inputs, op.control_inputs, op._origin.kind
        primitive: Any = op._primitive
        attributes: dict[str, Any] = {}
        if op in self._cut:
            inputs, after, label = (), (), "placeholder"
            name, attributes = self._described(op, Placeholder(self._cut[op]._type))
        elif op in self._variables:
            name, attributes = "variable", self._of_variable(op.outputs[0])
        elif isinstance(primitive, Read):
            name, label = "constant", "constant"
        elif isinstance(primitive, Constant):
            name = "constant"
            self.tensors |= records.tensors_for(op.name, primitive.value)
        else:
            primitive, inputs, after = self._savable(op, primitive)
            name, attributes = self._described(op, primitive)
        return records.Op(
            op.name,
            name,
            label,
            records.Type.of(op.outputs[0]._type) if op.outputs else None,
            tuple(self.number[x.op] for x in inputs),
            tuple(self.number[x] for x in after),
            {key: msgspec.Raw(_JSON.encode(value)) for key, value in attributes.items()},
            None if op._body is None else self.body(op._body),
            op._origin.gradient_of,
            op._was_folded,
        )

    def _of_variable(self, variable: Any) -> dict[str, Any]:
        return {
            "trainable": variable.trainable and not self._frozen,
            "counts_runs": variable._counts_runs,
            "collections": [key for key in COLLECTIONS if variable in self._members[key]],
        }

    def _savable(self, op: Operation, primitive: Any) -> tuple[Any, Any, Any]:
        """What stands for an op in the file, with its operands and its control inputs."""
        inputs, after = op.inputs, op.control_inputs
        owner: Any = inputs[0].op if inputs else None
        match primitive:
            case Drawn():
                raise BadValueError(
                    f"The outputs need {op._origin}, and a dataset cannot be saved. Give what "
                    "get_next gave among the `inputs`."
                )
            case Placeholder():
                raise BadValueError(f"The outputs need {op._origin}. Give it among the `inputs`.")
            case Act():
                primitive = primitive.function
            case Call():
                raise UnimplementedError(
                    f"{op._origin} is Python, which a saved model cannot hold. Give its result "
                    "among the `inputs`, or compute it with ops."
                )
            case CustomOp():
                primitive = _with_formulas(op, primitive)
            case ReadAfter() if owner not in self._variables:
                primitive = Identity()
            case Switch():
                inputs = inputs[:1]
            case Loop():
                inputs = inputs[0], *(inputs[1 + x] for x in self._slots[op])
            case Parameter(number=number):
                primitive = replace(primitive, number=self._slots[op._body.owner][number])
            case Result(number=number) if isinstance(owner._primitive, Custom):
                primitive = LostGradient(owner._primitive.name)
                inputs, after = (owner.inputs[number],), owner.control_inputs
            case Result(number=number):
                primitive = replace(primitive, number=self._slots[owner].get(number, number))
        return primitive, inputs, after

    def _described(self, op: Operation, primitive: Any) -> tuple[str, dict[str, Any]]:
        is_function = isinstance(primitive, Function)
        if (name := NAMES.get(primitive if is_function else type(primitive))) is None:
            raise UnimplementedError(f"{op._origin} cannot be saved.")
        row = ROWS[name]
        stored = {row.fields.get(key, key): key for key in row.attributes}
        for x in () if is_function else fields(primitive):
            if x.init and x.name not in stored and getattr(primitive, x.name) != x.default:
                raise UnimplementedError(f"The `{x.name}` of {op._origin} cannot be saved.")
        return name, {
            key: row.attributes[key].dump(self, getattr(primitive, attribute))
            for attribute, key in stored.items()
        }


_JSON = msgspec.json.Encoder(enc_hook=lambda number: number.item())


def _has_default(x: Tensor) -> bool:
    """Whether it is a placeholder_with_default that needs nothing else fed."""
    if x.op._origin.kind != "placeholder_with_default":
        return False
    return not any(isinstance(op._primitive, Placeholder | Call) for op in needed([x.op]))


def _with_formulas(op: Operation, kernel: CustomOp) -> CustomOp:
    shapes, formulas = [x._type.shape for x in op.inputs], dict[str, Any]()
    for argument in ("shape", "arguments", "global_size", "local_size", "cost"):
        rule = getattr(kernel, argument)
        try:
            formulas[argument] = None if rule is None else traced(rule, shapes)
        except Exception as error:
            if argument != "cost":
                raise UnimplementedError(
                    f"The `{argument}` of {op._origin} cannot be saved: {error}. With sizes that "
                    "vary, use only + - * / // %, math.ceil, math.floor and products."
                ) from None
            formulas[argument] = None
    return replace(kernel, derivative=None, **formulas)
