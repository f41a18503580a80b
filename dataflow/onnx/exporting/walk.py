"""Writes the ops that some tensors need, in building order.

Arithmetic on small constants is folded, so a flag that has its default leaves only the branch that
it chooses. Checks and printing are left out.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from dataflow.core.tensor import Operation, Tensor, needed
from dataflow.errors import BadValueError
from dataflow.ir.evaluator import evaluate_primitive
from dataflow.onnx.exporting import arithmetic, images, lists, movement, signal  # noqa: F401
from dataflow.onnx.exporting.indexing import gathered
from dataflow.onnx.exporting.table import RULES
from dataflow.onnx.exporting.writer import UnexportableError, Value, Writer
from dataflow.primitives import flow
from dataflow.primitives.base import Primitive
from dataflow.primitives.boundary import CheckRange, Read
from dataflow.primitives.elementwise import Elementwise, Select, divide
from dataflow.primitives.indexing import Gather
from dataflow.primitives.lists import ListType, Unstack
from dataflow.primitives.movement import Movement, SizeOf
from dataflow.primitives.sources import Constant
from dataflow.primitives.state import Assign, Placeholder, ReadAfter, ReadLatest

_LARGEST_FOLDED = 16


class Walk:
    def __init__(
        self,
        writer: Writer,
        given: Mapping[Tensor, Value],
        wanted: Iterable[Tensor],
        read: Callable[[Collection[str]], Mapping[str, np.ndarray]],
    ) -> None:
        self._w, self.values = writer, dict(given)
        self.writes: list[str] = []  # complaints about assignments, which are never left out
        self._ops_of: dict[flow.Body | None, list[Operation]] = defaultdict(list)
        self._results: dict[Operation, dict[int, Tensor]] = defaultdict(dict)
        names = set()
        for op in needed([x.op for x in wanted], given):
            if op.outputs and op.outputs[0] not in given:
                self._ops_of[op._body].append(op)
                if isinstance(op._primitive, flow.Result):
                    self._results[op.inputs[0].op][op._primitive.number] = op.outputs[0]
                elif isinstance(op._primitive, Read | ReadAfter | ReadLatest):
                    names.add(op._primitive.variable)
        arrays = read(sorted(names)) if names else {}
        self._weights = {name: writer.initialiser(x, name, True) for name, x in arrays.items()}
        self._block(self._ops_of[None])

    def _block(self, ops: Iterable[Operation]) -> None:
        for op in ops:
            self._w.stem, primitive = op.name, op._primitive
            if isinstance(primitive, flow.Switch):
                self._bind_results(op, self._branches(op, primitive.branches))
            elif isinstance(primitive, flow.Loop):
                self._bind_results(op, self._loop(op, primitive))
            elif isinstance(primitive, flow.Compound) and not primitive.effect:
                behind = (primitive.behind(op, number)[0] for number in self._results[op])
                self._bind_results(op, [self.values[x] for x in behind])
            elif isinstance(primitive, flow.Call):
                reason, results = "It calls Python.", self._results[op].values()
                self._bind_results(op, [self._refused(op, x, reason) for x in results])
            elif not isinstance(primitive, flow.Result | flow.Parameter):
                try:
                    value = self._value(op, primitive)
                except (UnexportableError, BadValueError) as error:
                    value = self._refused(op, op.outputs[0], str(error))
                self._bind(op.outputs[0], value)

    def _bind(self, tensor: Tensor, value: Value) -> None:
        shape = tensor._type.shape
        if isinstance(tensor._type, ListType):
            # Only a list that is a whole tensor has one, and so is known to lack no element.
            shape = value.shape if isinstance(tensor.op._primitive, Unstack) else None
        elif value.array is not None:
            shape = value.array.shape
        self.values[tensor] = replace(value.cast(tensor.dtype.dtype), shape=shape)

    def _bind_results(self, op: Operation, values: Sequence[Value]) -> None:
        for tensor, value in zip(self._results[op].values(), values, strict=True):
            self._bind(tensor, value)

    def _refused(self, op: Operation, tensor: Tensor, reason: str) -> Value:
        operands = [self.values[x] for x in op.inputs if x in self.values]
        return self._w.impossible(f"{op._origin}: {reason}", tensor.dtype.dtype, operands)

    def _value(self, op: Operation, primitive: Primitive) -> Value:
        w, type = self._w, op.outputs[0]._type
        if type.dtype.host_only:
            raise UnexportableError(f"Its type is {type.dtype}.")
        match primitive:
            case Constant(value=array):
                return w.initialiser(array, op.name)
            case Read(variable=name) | ReadAfter(variable=name) | ReadLatest(variable=name):
                return self.values.get(op.graph._variables[name]) or self._weights[name]
            case Placeholder():
                raise UnexportableError("It is not among `inputs`, and has no default.")
            case Assign(variable=name):
                if not op.graph._variables[name]._counts_runs:
                    self.writes.append(f"{op._origin}: It writes the variable {name!r}.")
                return self.values[op.inputs[0]]
            case SizeOf() if (size := primitive.value(op.inputs[0]._type)) is not None:
                return w.value(size)
            case Select() if kept := self._all_kept(op):
                return kept
            case flow.Saved():
                raise UnexportableError("It is a gradient through a branch or a loop.")
        if primitive.__class__ not in RULES:
            raise UnexportableError(f"ONNX has no {primitive.kind}.")
        operands = [self.values[x] for x in op.inputs]
        primitive = primitive.map_sizes(self._size)
        if isinstance(primitive, Gather) and _is_checked(op.inputs[1]):
            # Unclamped, an index past the end is an error in the runtime, as it is here.
            return gathered(w, primitive, *operands, clamps=False)
        arrays = [x.array for x in operands if x.array is not None and not x.is_weight]
        is_small = type.is_fixed and type.size <= _LARGEST_FOLDED and len(arrays) == len(operands)
        if is_small and isinstance(primitive, Elementwise | Movement) and not _has_size_ops(op):
            return w.value(evaluate_primitive(primitive, type, arrays), type.dtype.dtype)
        return RULES[primitive.__class__](w, primitive, *operands)

    def _size(self, tensor: Tensor) -> int | Value:
        value = self.values[tensor]
        return value.cast(np.int64) if value.array is None else int(value.array.item())

    def _all_kept(self, select: Operation) -> Value | None:
        """What a dropout takes, if it keeps everything."""
        scaling = select.inputs[1].op
        if select._origin.kind != "dropout" or scaling._primitive is not divide:
            return None
        x, share = (self.values.get(operand) for operand in scaling.inputs)
        return x if share and share.array is not None and (share.array == 1).all() else None

    def _branch(self, op: Operation, body: flow.Body) -> list[Value]:
        self._block(self._ops_of[body])
        self._w.stem = op.name
        return [self.values[body.results[number]] for number in self._results[op]]

    def _branches(self, op: Operation, bodies: Sequence[flow.Body], first: int = 0) -> list[Value]:
        """The results of the branch that is chosen among those from `first` on."""
        w, selector = self._w, self.values[op.inputs[0]]
        if selector.array is not None:
            number = int(selector.array.item())
            return self._branch(op, bodies[number if 0 <= number < len(bodies) else -1])
        if first == len(bodies) - 1:
            return self._branch(op, bodies[first])
        w.open()
        chosen = w.close_with([], self._branch(op, bodies[first]))
        w.open()
        others = w.close_with([], self._branches(op, bodies, first + 1))
        if not self._results[op]:
            return []
        dtypes = [x.dtype.dtype for x in self._results[op].values()]
        test = selector.cast(np.int64).equals(first)
        return w.node("If", [test], dtypes, then_branch=chosen, else_branch=others)

    def _loop(self, op: Operation, loop: flow.Loop) -> list[Value]:
        """ONNX tests at an iteration's end, so the test is also written once before the loop."""
        w, body = self._w, loop.body
        ops = self._ops_of[body]
        numbers = [x._primitive.number for x in ops if isinstance(x._primitive, flow.Parameter)]
        for_test = list(filter(loop.leading_to_test(ops).__contains__, ops))

        def begin(values: Sequence[Value], block: Sequence[Operation]) -> None:
            for number, value in zip(numbers, values, strict=True):
                self._bind(body.parameters[number], value)
            self._block(block)
            w.stem = op.name

        def test(values: Sequence[Value]) -> Value:
            begin(values, for_test)
            return w.value(True, bool) if loop.test is None else self.values[loop.test].reshaped([])

        firsts = [self.values[op.inputs[1 + number]] for number in numbers]
        limit, starts = self.values[op.inputs[0]].cast(np.int64), test(firsts)
        w.open()
        carried = [w.fresh(x.dtype) for x in firsts]
        begin(carried, ops)
        nexts = [self.values[body.results[number]] for number in numbers]
        own = [replace(w.fresh(dtype), shape=()) for dtype in (np.int64, bool)]
        graph = w.close_with([*own, *carried], [test(nexts), *nexts])
        lasts = w.node("Loop", [limit, starts, *firsts], [x.dtype for x in firsts], body=graph)
        return [lasts[numbers.index(number)] for number in self._results[op]]


def _has_size_ops(op: Operation) -> bool:
    return len(Primitive.needs(op._primitive, op)) > len(op.inputs)


def _is_checked(indices: Tensor) -> bool:
    return any(isinstance(op._primitive, CheckRange) for op in indices.op.control_inputs)
