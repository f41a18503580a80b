"""Prunes a graph to one run, and lays it out as a flat list of instructions over registers.

Each op's value has a register, and so has each variable's running value. Which write a read sees
is resolved here, so that what follows knows only values. Branches and loops become jumps:

    Branch   branch 0 ... Jump   branch 1 ... Jump   end
    EnterLoop   top: the test's ops   LoopTest   the other ops   Save ...   Move   Jump top   end
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dataflow.core.tensor import Operation, Tensor, needed
from dataflow.errors import BadValueError
from dataflow.lowering import instructions as do
from dataflow.lowering.instructions import Instruction, Register
from dataflow.lowering.sizes.from_variables import sizing_variables
from dataflow.primitives.base import Primitive
from dataflow.primitives.flow import (
    Body,
    Call,
    Compound,
    Loop,
    Output,
    Parameter,
    Result,
    Saved,
    Switch,
)
from dataflow.primitives.shaping import Identity
from dataflow.primitives.state import Assign, ReadAfter, ReadLatest

# For each variable, the last write that an op follows. That may be a branch or a loop.
Writes = Mapping[str, Operation]


def flatten(
    fetches: Sequence[Tensor],
    targets: Sequence[Operation],
    fed: Sequence[Tensor],
    ops: list[Operation] | None = None,
) -> list[Instruction]:
    """`ops` are those `needed`, if the caller has them."""
    roots = [*(tensor.op for tensor in fetches), *targets]
    for op in (*roots, *(tensor.op for tensor in fed)):
        if op._body is not None:
            raise BadValueError(
                f"{op._origin} is inside a branch or a loop, so it cannot be fetched or fed. "
                "Return it from there."
            )
    return _Flattener(ops or needed(roots, fed), fed).code(fetches)


def _latest(variable: str) -> str:
    return f"{variable}:latest"


def _snapshot(op: Operation, variable: str) -> str:
    """Holds a variable as an iteration begins, and as a branch or a loop ends."""
    return f"{variable}:{op.name}"


class _Flattener:
    def __init__(self, ops: list[Operation], fed: Sequence[Tensor]) -> None:
        self._code: list[Instruction] = []
        self._fed = {tensor.op for tensor in fed}
        self._follows: dict[Operation, Writes] = {}
        self._ops_of: dict[Body | None, list[Operation]] = defaultdict(list)
        self._outputs: dict[Operation, list[Operation]] = defaultdict(list)
        # The variables that each op with bodies assigns; for None, the whole run's.
        self._written: dict[Operation | None, dict[str, None]] = defaultdict(dict)
        self._sources: dict[Operation, Operation] = {}
        self._running: dict[str, None] = {}
        # For each variable, the index of the last op that asks which write it sees.
        self._last_read: dict[str, int] = {}
        for op in ops:
            self._ops_of[op._body].append(op)
            if op not in self._fed:
                self._note(op, op._primitive)

    def code(self, fetches: Sequence[Tensor]) -> list[Instruction]:
        self._code += [do.LoadVariable(name, _latest(name)) for name in self._running]
        ops = self._ops_of[None]
        if first := sizing_variables(ops, self._fed):
            self._block(reads := dict.fromkeys(first.values()))
            running = (_latest(name) for name in first if name in self._running)
            self._code.append(do.Sync((*reads, *running)))
            ops = [op for op in ops if op not in reads]
        self._block(ops)
        writes = {name: _latest(name) for name in self._written[None]}
        return [*self._code, do.Return(tuple(tensor.op for tensor in fetches), writes)]

    def _note(self, op: Operation, primitive: Primitive) -> None:
        if isinstance(primitive, Output):
            self._outputs[op.inputs[0].op].append(op)
        elif isinstance(primitive, ReadAfter):
            self._last_read[primitive.variable] = op._index
        elif isinstance(primitive, Assign | ReadLatest):
            self._running[primitive.variable] = None
        if isinstance(primitive, Assign):
            self._written[None][primitive.variable] = None
            body = op._body
            while body is not None:
                self._written[body.owner][primitive.variable] = None
                body = body.parent

    def _block(self, ops: Iterable[Operation]) -> None:
        for op in ops:
            if op in self._fed:
                self._code.append(do.Compute(op, Identity(), (op,), is_fed=True))
                continue
            if op._follows_write:
                self._track_writes(op)
            self._add(op, op._primitive, tuple(tensor.op for tensor in op.inputs))

    def _add(self, op: Operation, primitive: Primitive, operands: tuple[Register, ...]) -> None:
        code = self._code
        match primitive:
            case Parameter() | Output():
                pass
            case Switch():
                self._switch(op, primitive)
            case Loop():
                self._loop(op, primitive)
            case Call():
                code.append(do.CallHost(op, operands, self._results(op)))
            case Compound():
                results = self._results(op)
                sources = (primitive.behind(op, number)[0].op for number in results.values())
                code.append(do.Move(tuple(results), tuple(sources)))
            case ReadAfter():
                code.append(do.Compute(op, Identity(), (self._seen(op, primitive),)))
            case ReadLatest(variable=name):
                code.append(do.Compute(op, Identity(), (_latest(name),)))
            case Assign(variable=name, combine=combine):
                running = (_latest(name),) if combine else ()
                code.append(do.Compute(op, primitive, (*operands, *running)))
                code.append(do.Move((_latest(name),), (op,)))
            case _:
                code.append(do.Compute(op, primitive, operands))

    def _results(self, op: Operation) -> dict[Operation, int]:
        pairs = ((output, output._primitive) for output in self._outputs[op])
        return {output: kind.number for output, kind in pairs if isinstance(kind, Result)}

    def _saved(self, op: Operation) -> dict[Operation, Saved]:
        pairs = ((output, output._primitive) for output in self._outputs[op])
        return {output: kind for output, kind in pairs if isinstance(kind, Saved)}

    def _take_snapshots(self, op: Operation) -> None:
        if names := self._written[op]:
            targets = tuple(_snapshot(op, name) for name in names)
            self._code.append(do.Move(targets, tuple(map(_latest, names))))

    def _switch(self, op: Operation, switch: Switch) -> None:
        code, results, saved = self._code, self._results(op), self._saved(op)
        branch, leave = do.Branch(op, op.inputs[0].op), do.Jump()
        code += [*(do.Clear(output, is_list=False) for output in saved), branch]
        for body in switch.branches:
            branch.branches.append(len(code))
            self._block(self._ops_of[body])
            for output, kind in saved.items():
                if kind.tensor.op._body is body:
                    code.append(do.Save(output, kind.tensor.op, kind.shape_only))
            sources = tuple(body.results[number].op for number in results.values())
            code += [do.Move(tuple(results), sources), leave]
        leave.target = branch.end = len(code)
        self._take_snapshots(op)

    def _loop(self, op: Operation, loop: Loop) -> None:
        code, body, saved = self._code, loop.body, self._saved(op)
        ops, counter = self._ops_of[body], body.parameters[0].op
        carried = {x: x._primitive.number for x in ops if isinstance(x._primitive, Parameter)}
        firsts = tuple(op.inputs[1 + number].op for number in carried.values())
        code += [do.Move(tuple(carried), firsts), *(do.Clear(x, is_list=True) for x in saved)]
        test = do.LoopTest(
            op, counter, op.inputs[0].op, None if loop.test is None else loop.test.op
        )
        carried = {x: n for x, n in carried.items() if self._source(body.results[n].op) is not x}
        test.carried = (*carried, *map(_latest, self._written[op]))
        code.append(do.EnterLoop(test, loop.is_regular))
        top, for_test = len(code), loop.leading_to_test(ops)
        if for_test:
            self._take_snapshots(op)
            self._block(x for x in ops if x in for_test)
        test.top, test.position = top, len(code)
        code.append(test)
        self._take_snapshots(op)
        self._block(x for x in ops if x not in for_test)
        code += [do.Save(x, kind.tensor.op, kind.shape_only, counter) for x, kind in saved.items()]
        nexts = tuple(body.results[number].op for number in carried.values())
        code += [do.Move(tuple(carried), nexts), do.Jump(top)]
        test.inside, test.end = code[top:], len(code)
        results = self._results(op)
        code.append(do.Move(tuple(results), tuple(body.parameters[x].op for x in results.values())))
        self._take_snapshots(op)

    def _source(self, op: Operation) -> Operation:
        """The op whose value this one merely passes on, as a loop does a TensorArray's size."""
        while type(op._primitive) is Identity:
            op = op.inputs[0].op
        if isinstance(result := op._primitive, Result) and op not in self._sources:
            owner, self._sources[op] = op.inputs[0].op, op
            bodies = owner._primitive.bodies if isinstance(owner._primitive, Switch | Loop) else ()
            given = {self._source(body.results[result.number].op) for body in bodies}
            if isinstance(loop := owner._primitive, Loop):
                if given == {loop.body.parameters[result.number].op}:
                    self._sources[op] = self._source(owner.inputs[1 + result.number].op)
            elif len(given) == 1:
                self._sources[op] = given.pop()
        return self._sources.get(op, op)

    def _seen(self, op: Operation, read: ReadAfter) -> Register:
        name, body = read.variable, op._body
        write: Any = self._merged(read.before).get(name)
        if write is not None and write._body is body:
            return write if isinstance(write._primitive, Assign) else _snapshot(write, name)
        if body is None:
            return op.inputs[0].op
        if isinstance(body.owner._primitive, Loop) and name in self._written[body.owner]:
            return _snapshot(body.owner, name)
        return body.captures[op.inputs[0]].op

    def _track_writes(self, op: Operation) -> None:
        primitive = op._primitive
        writes = self._merged([*(x.op for x in Primitive.needs(primitive, op)), *op.control_inputs])
        names = [primitive.variable] if isinstance(primitive, Assign) else self._written.get(op)
        if names:
            # Dropping those that no later op asks about keeps a chain of many writes linear.
            pairs = {**writes, **dict.fromkeys(names, op)}.items()
            writes = {x: write for x, write in pairs if self._last_read.get(x, -1) > op._index}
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
