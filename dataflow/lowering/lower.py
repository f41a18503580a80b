"""Lowers a run, or its next segment, to a pure computation with known shapes.

Instructions are replayed on nodes. The segment ends at a Python function, where a size is still to
be computed, and at a branch or a loop that the workers cannot run by themselves (`forks.py`).
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from dataflow.core import shapes
from dataflow.core.graph import Graph
from dataflow.core.tensor import Operation, Tensor
from dataflow.errors import BadTypeError, BadValueError, InvalidArgumentError, UnimplementedError
from dataflow.ir.nodes import Node, UserOp
from dataflow.lowering import instructions as do
from dataflow.lowering.blocks import Blocks
from dataflow.lowering.capacities import Capacities
from dataflow.lowering.forks import Forks
from dataflow.lowering.frame import ABSENT, Frame
from dataflow.lowering.instructions import Code, Register
from dataflow.lowering.lists import Lists
from dataflow.lowering.partial_evaluation import GraphBreakError, PartialEvaluator
from dataflow.lowering.recompose import Recomposer
from dataflow.lowering.segment import BoundaryPolicy, Segment, SegmentBuilder
from dataflow.lowering.sizes.symbols import Symbols
from dataflow.primitives import elementwise
from dataflow.primitives.boundary import Read
from dataflow.primitives.flow import Parameter
from dataflow.primitives.lists import ListType, OnLists, Put
from dataflow.primitives.sources import Constant
from dataflow.primitives.state import Assign, Placeholder
from dataflow.support.gc_pause import collector_paused
from dataflow.support.symbolic.example import current_example


@collector_paused()
def lower(
    graph: Graph,
    code: Code,
    start: int,
    registers: Mapping[Register, Any],
    policy: BoundaryPolicy,
    fed: Sequence[Tensor] | None,
    symbols: Symbols,
) -> tuple[PartialEvaluator, Segment]:
    """The segment that begins at `start`, and what the driver evaluated for it.

    The first of a run is given `fed`, and numbers its feeds in that order.
    """
    symbols.begin()
    lowering = _Lowering(Frame(graph, registers, symbols), code, policy)
    segment = lowering.segment(start, fed)
    return lowering.frame.evaluator, segment


class _Lowering:
    def __init__(self, frame: Frame, code: Code, policy: BoundaryPolicy) -> None:
        self.frame, self._evaluator = frame, frame.evaluator
        capacities = Capacities(frame, policy.spare_bytes, policy.stack_rows)
        self._lists = Lists(frame, capacities, on_workers=policy.on_workers)
        self._blocks = Blocks(frame, self._lists, code, self._lower_range)
        blocks = self._blocks if policy.on_workers else None
        self._forks = Forks(frame, blocks, strides=policy.strides)
        self._code, self._builder = code, SegmentBuilder(frame, policy)
        self._recomposer = Recomposer(frame)
        self._at_start = True
        self._wanted: Sequence[Register] = ()

    def segment(self, start: int, fed: Sequence[Tensor] | None) -> Segment:
        for tensor in fed or ():
            self._feed(tensor)
        guards, position = len(self._evaluator.guards), start
        try:
            while not isinstance(step := self._code.instructions[position], do.Return):
                target = self._follow(step)
                position = position + 1 if target is None else target
                self._at_start = False
        except GraphBreakError:
            segment = self._cut(position, step)
        else:
            segment = self._finish(step, first=fed is not None)
        segment.start, segment.lowered = start, self._recomposer.recomposed(segment.lowered)
        if fed is None or segment.end is not None:
            batch = frozenset(self.frame.batched.values() or segment.lowered.batched_feeds)
            segment.lowered = replace(segment.lowered, is_segment=True, batched_feeds=batch)
            segment.stride = self._forks.stride
            segment.place = self._place(self._code.instructions[start], step)
        elif guards == len(self._evaluator.guards) and not (segment.before or segment.after):
            has_strings = any(x.dtype.host_only for x in segment.lowered.feed_types)
            segment.is_plain = not (has_strings or self._lists.capacities.has_guessed)
        return segment

    def _lower_range(self, position: int, end: int) -> None:
        self._at_start = False
        while position != end:
            target = self._follow(self._code.instructions[position])
            position = position + 1 if target is None else target

    def _place(self, first: do.Instruction, last: do.Instruction) -> str:
        if isinstance(last, do.Sync):
            return "its sizes"
        if not isinstance(last, do.Compute | do.Branch | do.CallHost | do.LoopTest):
            return "to the end"
        if first is last and isinstance(last, do.LoopTest) and not self._at_start:
            return f"{self._forks.stride} of the iterations of {last.op.name}"
        return f"up to {last.op.name}"

    def _feed(self, tensor: Tensor) -> None:
        frame, op, shape = self.frame, tensor.op, tensor._type.shape
        node = frame.registers[op] = frame.lift(self._evaluator.load(op), op._origin)
        # It takes part in the run only if something needs it.
        del frame.ops[op.name]
        # Where no first size varies, a strategy has its own way to find the batch.
        frame.batched_feeds.discard(len(frame.feeds) - 1)
        if node.type.rank and (shape is None or shape[0] is None):
            frame.batched_feeds.add(len(frame.feeds) - 1)

    def _finish(self, step: do.Return, first: bool) -> Segment:
        results = [self.frame[register] for register in step.fetches]
        writes = {name: self.frame[register] for name, register in step.variables.items()}
        return self._builder.finish(results, writes, first)

    def _cut(self, position: int, step: do.Instruction) -> Segment:
        live = self._code.live(position)
        if isinstance(step, do.LoopTest):
            # After an iteration, the invariants are where they should be.
            invariants = () if self._forks.has_iterated(step) else step.invariants
            segment = self._builder.cut(live, step.reads(), step.carried, invariants)
        elif not isinstance(step, do.Compute):
            segment = self._builder.cut(live, step.reads())
        elif self._at_start and all(self._evaluator.is_known(self.frame[x]) for x in self._wanted):
            raise UnimplementedError(f"{step.op._origin} is too large for the driver to work out.")
        else:
            segment = self._builder.cut(live, self._wanted)
        segment.end = position
        return segment

    def _follow(self, step: do.Instruction) -> int | None:
        """Lower one instruction. Gives the next one's position if that is not the following."""
        frame = self.frame
        match step:
            case do.Compute():
                first = len(frame.nodes)
                self._compute(step)
                self._recomposer.note(step.op, first)
            case do.Move(targets=targets, sources=sources):
                self._move(targets, sources)
            case do.LoadVariable(variable=name, target=target):
                frame.registers[target] = frame.source(frame.graph._variables[name].op)
            case do.Clear(target=target, is_list=is_list):
                frame.origin = target._origin
                frame.registers[target] = self._lists.empty() if is_list else ABSENT
            case do.Save():
                self._save(step)
            case do.Jump(target=target):
                return target
            case do.Branch():
                self._record(step.op, None, step.op.inputs[:1])
                return self._forks.branch(step)
            case do.EnterLoop():
                self._record(step.test.op, None, ())
                return self._forks.enter(step.test, step.is_regular)
            case do.LoopTest():
                return None if self._forks.continues(step, self._at_start) else step.end
            case do.Sync() if all(self._evaluator.is_known(frame[x]) for x in step.registers):
                pass
            case do.CallHost() | do.Sync():
                raise GraphBreakError
        return None

    def _compute(self, step: do.Compute) -> None:
        frame, op = self.frame, step.op
        operands = [frame[register] for register in step.operands]
        inputs = () if step.is_fed else op.inputs
        if not op.outputs:
            self._record(op, None, inputs)
            return
        frame.origin = op._origin
        if example := current_example():
            # Only one within this op can explain its error.
            example.coincidence = None
        try:
            self._bind(op, self._value(step, operands), inputs)
        except (BadValueError, BadTypeError) as error:
            if str(error).startswith(str(op._origin)):
                raise
            types = ", ".join(str(x.type) for x in operands if not isinstance(x.type, ListType))
            raise type(error)(f"{op._origin}: {types}\n{error}") from None

    def _value(self, step: do.Compute, operands: list[Node]) -> Node:
        frame, op, primitive = self.frame, step.op, step.primitive
        if primitive.has_sizes:
            self._wanted = step.sizes()
            if any(frame[register] is ABSENT for register in self._wanted):
                return ABSENT
            primitive = primitive.map_sizes(self._size)
        self._wanted = step.values()
        if isinstance(primitive, OnLists):
            return self._lists.lower(primitive, *operands)
        if ABSENT in operands:
            return ABSENT
        match primitive:
            case Placeholder():
                raise InvalidArgumentError(
                    f"{op._origin} needs a value: feed it {op.outputs[0]._type}."
                )
            case Read() | Constant():
                return frame.source(op)
            case Assign(combine=combine):
                primitive.infer(operands[0].type)
                return frame(combine, *reversed(operands)) if combine else operands[0]
        result = frame.infer(primitive, operands)
        if primitive.in_driver:
            return frame.evaluated(Node(primitive, tuple(operands), result, frame.origin))
        return primitive.lower(frame, *operands)

    def _size(self, tensor: Tensor) -> shapes.Size:
        node = self.frame[tensor.op]
        if node.type.shape != ():
            raise BadValueError(f"A size is one integer, but '{tensor.name}' is {node.type}.")
        return self.frame.size(node, tensor.name)

    def _bind(self, op: Operation, node: Node, inputs: Sequence[Tensor]) -> None:
        """Give an op its value. One that only passes it on has a node just to take it elsewhere."""
        frame, origin = self.frame, op._origin
        if isinstance(node.type, ListType):
            frame.registers[op] = node
            self._record(op, None, inputs)
            return
        if (declared := op.outputs[0]._type) is not node.type:
            shapes.merge(declared.shape, node.type.shape)
        if node.origin is not origin:
            asks = origin.is_constrained and origin.constraints != node.origin.constraints
            if asks and not node.type.dtype.host_only:
                node = frame(elementwise.copy, node)
            elif node.origin.name in frame.ops:
                frame.aliases[origin.name] = node.origin.name
        frame.registers[op] = node
        self._record(op, node, inputs)

    def _record(self, op: Operation, node: Node | None, inputs: Sequence[Tensor]) -> None:
        ops, names = self.frame.ops, []
        for tensor in inputs:
            if (name := tensor.op._origin.name) in ops or (name := f"{name}:passed") in ops:
                names.append(name)
        ops[op.name] = UserOp(op._origin, node.type if node else None, tuple(names))

    def _move(self, targets: Sequence[Register], sources: Sequence[Register]) -> None:
        frame = self.frame
        nodes = [frame[source] for source in sources]
        for target, source, node in zip(targets, sources, nodes, strict=True):
            if not isinstance(target, Operation):
                frame.registers[target] = node
                continue
            frame.origin = target._origin
            try:
                self._bind(target, node, source.outputs if isinstance(source, Operation) else ())
            except BadValueError as error:
                advice = " Allow for that in `shape_invariants`."
                is_carried = isinstance(target._primitive, Parameter)
                raise BadValueError(f"{target._origin}: {error}{advice * is_carried}") from None

    def _save(self, step: do.Save) -> None:
        frame = self.frame
        node, frame.origin = frame[step.source], step.target._origin
        if step.shape_only and not isinstance(node.type, ListType):
            node = frame.abstract(node.type)
        if step.position in self._blocks.saved:
            self._blocks.saved[step.position][step.target] = node
            return
        if step.position:
            node = self._lists.lower(Put(), frame[step.target], frame[step.position], node)
        frame.registers[step.target] = node
