"""Turns one device's steps into a Program, giving each value a buffer by liveness.

While a program is built each value has a slot of its own, and a `Value` holds the slot's number.
Then temporaries whose live ranges do not overlap are assigned the same buffer.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

from dataflow import dtypes
from dataflow.core.shapes import TensorType
from dataflow.ir.control import Choose, Last, Limit, Merge, Region
from dataflow.ir.nodes import Node
from dataflow.primitives.base import Primitive
from dataflow.primitives.boundary import Feed, Piece, Read, Write
from dataflow.primitives.indexing import Gather, Scatter
from dataflow.primitives.sources import Constant
from dataflow.support import switches
from dataflow.support.symbolic.size import varies
from placement.fusion.kernel import Group, Instruction, Kernel
from placement.schedule.batches import batched
from placement.schedule.buffers import assign_buffers, with_buffers
from placement.schedule.coalescing import coalesced
from placement.schedule.horizontal import with_sums_batched, with_weights_batched
from placement.schedule.program import (
    Buffer,
    Commit,
    End,
    HostCall,
    Launch,
    Program,
    ReceiveFirst,
    Recv,
    Repeat,
    Role,
    Select,
    Send,
    Step,
    Undo,
    Value,
    When,
    values_read,
    values_written,
)
from placement.schedule.updates import Updates
from placement.targets.float64 import HostKernel
from placement.targets.scratch import scratch_bytes
from placement.topology import Device


class ProgramBuilder:
    """One device's program, as it is written."""

    def __init__(
        self,
        index: int,
        device: Device,
        storage: Mapping[Node, Node],
        written_over: Mapping[Node, Node],
        regions: Mapping[Node, Region],
        *,
        zero_copy: bool,
        may_lag: bool,
    ) -> None:
        """`written_over` gives, for some values, the value whose buffer each takes.

        One that `may_lag` copies what it receives, since the next run refills those slots.
        """
        self._written_over = written_over
        self._may_lag = may_lag
        # The whole type of each variable here, and the region that this device holds.
        self.variables: dict[tuple[str, Piece | None], TensorType] = {}
        self._index, self._schedule = index, device.schedule
        self._storage = storage
        self._zero_copy = zero_copy and device.uses_host_memory and switches.enabled("zero_copy")
        self._batches = device.schedule == "gpu" and switches.enabled("batched_updates")
        self._fuses_across = device.schedule == "gpu" and switches.enabled("horizontal_fusion")
        self._steps: list[Step] = []
        self._slots: list[Buffer] = []
        self._slot_of: dict[Node, int] = {}
        self._lasting: dict[tuple[str, Piece | None] | Constant, int] = {}
        self._kernels: dict[Kernel, tuple[Kernel, int]] = {}
        # Hashing a kernel is slow. Those that have been met are kept, so that no id is reused.
        self._by_identity: dict[int, tuple[Kernel, int]] = {}
        self._met: list[Kernel] = []
        self._received: dict[int, int] = {}
        self._uploads = not device.uses_host_memory and switches.enabled("feeds_ahead")
        self._uploaded: list[int] = []
        self._staged: dict[Node, Value] = {}
        # For a launch, by its place among the steps, the slots that its outputs may overwrite.
        self._overwritable: dict[int, list[Value]] = {}
        self._undos: list[Undo] = []
        self._regions = regions
        # The blocks that are open, the places of the copies into and out of blocks, and the slots
        # that those fill.
        self._open: Region = ()
        self._moves: set[int] = set()
        self._moved_to: set[int] = set()

    def has(self, node: Node) -> bool:
        return node in self._slot_of

    def keep(self, node: Node) -> None:
        """Take in a Read or a Constant: a value that is there when the run begins."""
        primitive = node.primitive
        if isinstance(primitive, Constant):
            buffer = Buffer(Role.CONSTANT, node.type.nbytes, constant=primitive)
            self._slot_of[node] = self._lasting_slot(primitive, buffer)
        else:
            self._slot_of[node] = self._variable(node).buffer

    def receive(self, edge: int, node: Node | None, *, decision: bool = False) -> None:
        self._enter_at(node)
        if node is None:
            self._steps.append(Recv(edge, None, decision))
        elif edge in self._received:
            self._slot_of[node] = self._received[edge]
        else:
            value = self._new(node)
            self._received[edge] = value.buffer
            if self._uploads and isinstance(node.primitive, Feed):
                self._uploaded.append(value.buffer)
            if not self._may_lag:
                self._offer_to(edge, value)
            self._steps.append(Recv(edge, value))

    def receive_first(self, edges: tuple[int, ...], count: int, node: Node) -> None:
        self._steps.append(ReceiveFirst(edges, count, self._new(node)))

    def send(self, edge: int, node: Node | None) -> None:
        self._enter_at(node)
        value = None if node is None else self._value(node)
        if value:
            self._offer_to(edge, value)
        self._steps.append(Send(edge, value))

    def launch(self, group: Group, outputs: tuple[Value, ...] = ()) -> None:
        self._enter_at(group.outputs[0])
        (kernel, nbytes), inputs = (
            self._shared(group.kernel()),
            tuple(map(self._value, group.inputs)),
        )
        if group.overwritable:
            pairs = zip(group.inputs, inputs, strict=True)
            needed = {value.buffer for node, value in pairs if node not in group.overwritable}
            self._overwritable[len(self._steps)] = [v for v in inputs if v.buffer not in needed]
        scratch = self._scratch(nbytes)
        outputs = outputs or tuple(map(self._new, group.outputs))
        about = group.makers, group.outputs[0].microbatch
        self._steps.append(Launch(kernel, inputs, outputs, group.ops, scratch, None, *about))

    def launch_early(self, group: Group, write: Node) -> None:
        """A scatter into a variable before the commit, with the means to take it back."""
        kernel = group.kernel()
        ((_, scatter),) = kernel.find_all(Scatter)
        assert isinstance(scatter.primitive, Scatter)
        table, rows, indices = (
            Value(self._value(group.inputs[kernel.behind_reshapes(x)]).buffer, kernel.type_of(x))
            for x in scatter.operands
        )
        old, axis, ops = self._temporary(rows.type), scatter.primitive.axis, group.ops[-1:]
        self._enter(())
        self._steps.append(_alone(Gather(axis), (table, indices), old, ops))
        undo = _alone(Scatter(axis=axis), (table, old, indices), table, ops)
        self._undos.append(Undo(replace(undo, scratch=self._scratch(scratch_bytes(undo.kernel)))))
        self._slot_of[group.outputs[0]] = self._variable(write).buffer
        self.launch(group, (self._value(group.outputs[0]),))

    def call_host(self, node: Node) -> None:
        primitive, origin = node.primitive, node.origin
        inputs = tuple(map(self._value, node.inputs))
        if isinstance(primitive, Merge):
            merged = self._new(node)
            for arm, value in enumerate(inputs):
                self._enter(primitive.reads_in(arm))
                self._move(node, value, merged)
            return
        self._enter_at(node)
        if isinstance(primitive, Choose):
            self._steps.append(Select(primitive.number, inputs[0], primitive.count, (origin.name,)))
            return
        outputs = () if node.primitive.effect else (self._new(node),)
        ops = primitive.ops if isinstance(primitive, HostKernel) else (origin.name,)
        self._steps.append(HostCall(primitive, inputs, outputs, ops, str(origin)))

    def begin_loop(self, limit: Node, carried: Sequence[Node]) -> None:
        loop = limit.primitive
        assert isinstance(loop, Limit)
        self._enter(loop.region)
        values = {node: self._new(node) for node in carried}
        self._moved_to.update(value.buffer for value in values.values())
        for node, value in values.items():
            if node.inputs:
                self._move(node, self._value(node.inputs[0]), value)
        blank = tuple(value for node, value in values.items() if not node.inputs)
        count, ops = self._value(limit.inputs[0]), (limit.origin.name,)
        self._steps.append(Repeat(loop.number, count, loop.trips, loop.is_exact, ops, blank))
        self._open = loop.inside

    def signal(self, step: Send | Recv) -> None:
        """As an iteration begins."""
        self._steps.append(step)

    def end_loop(self, limit: Node, lasts: Sequence[Node]) -> None:
        """Every next value is set aside before any is stored, since one may be another's last."""
        assert isinstance(limit.primitive, Limit)
        asides = [self._temporary(node.type) for node in lasts]
        for node, aside in zip(lasts, asides, strict=True):
            assert isinstance(node.primitive, Last)
            self._enter(node.primitive.reads_in(1))
            self._move(node, self._value(node.inputs[1]), aside)
        for node, aside in zip(lasts, asides, strict=True):
            self._move(node, aside, carried := self._value(node.inputs[0]))
            self._slot_of[node] = carried.buffer
        self._enter(limit.primitive.region)

    def stage(self, write: Node) -> None:
        self._staged[write] = self._temporary(write.type)
        self._copy(write, self._value(write.inputs[0]), self._staged[write])

    def commit(self, updates: Updates) -> None:
        self._enter(())
        self._steps += [*self._undos, Commit()]
        # An update that only one arm makes must stay in it.
        independent = defaultdict[Region, list[Launch]](list)
        for group, writes in updates.in_place.items():
            if group.device == self._index:
                for feeder in updates.deferred[group]:
                    if feeder in updates.chained:
                        self._slot_of[feeder.outputs[0]] = self._variable(writes[0]).buffer
                        self.launch(feeder, (self._value(feeder.outputs[0]),))
                    else:
                        self.launch(feeder)
                pairs = zip(writes, group.outputs, strict=True)
                self.launch(group, tuple(Value(self._variable(w).buffer, x.type) for w, x in pairs))
                if self._batches and not updates.deferred[group]:
                    self._overwritable.pop(len(self._steps) - 1, None)
                    independent[self._open].append(cast(Launch, self._steps.pop()))
        for region, launches in independent.items():
            self._enter(region)
            self._steps += batched(launches)
        for write in updates.copied:
            if write.device == self._index:
                source = self._staged.get(write) or self._value(write.inputs[0])
                self._copy(write, source, self._variable(write))

    def program(self, *, lean: bool) -> Program:
        self._enter(())
        if self._fuses_across and not lean:
            steps = with_weights_batched(self._steps, self._slots)
            self._replace_steps(with_sums_batched(steps, self._temporary))
        steps, overwritable = self._steps, self._overwritable
        uploaded = [] if lean else self._uploaded
        if self._moves:
            slot_of = coalesced(self._slots, steps, overwritable, self._moves)
            steps = [with_buffers(step, slot_of.__getitem__) for step in steps]
            uploaded = [slot_of[x] for x in uploaded]
            overwritable = {
                at: [Value(slot_of[x.buffer], x.type) for x in values]
                for at, values in overwritable.items()
            }
        buffers, buffer_of = assign_buffers(self._slots, steps, overwritable, uploaded)
        steps = [with_buffers(step, buffer_of.__getitem__) for step in steps]
        idle = {at for at in self._moves if _copies_onto_itself(steps[at])}
        needed = (step for at, step in enumerate(steps) if at not in idle)
        return Program(self._index, tuple(buffers), tuple(needed))

    def _replace_steps(self, steps: list[Step]) -> None:
        """What is known of a step by its place moves with it."""
        new = {id(step): at for at, step in enumerate(steps)}
        moved = {at: new[id(step)] for at, step in enumerate(self._steps) if id(step) in new}
        self._overwritable = {moved[at]: x for at, x in self._overwritable.items() if at in moved}
        self._moves = {moved[at] for at in self._moves}
        self._steps = [
            replace(step, kernel=self._shared(step.kernel)[0]) if isinstance(step, Launch) else step
            for step in steps
        ]

    def _enter_at(self, node: Node | None) -> None:
        if self._regions or self._open:
            self._enter(self._regions.get(node, ()) if node else ())

    def _enter(self, region: Region) -> None:
        """End and begin blocks, so that the next step lies in this region."""
        while self._open != region[: len(self._open)]:
            self._steps.append(End(self._open[-1]))
            self._open = self._open[:-1]
        for block in region[len(self._open) :]:
            assert block.arm is not None, "a loop's steps were not kept together"
            self._steps.append(When(block))
        self._open = region

    def _move(self, node: Node, source: Value, target: Value) -> None:
        """A copy that `coalesced` may make needless."""
        self._moves.add(len(self._steps))
        self._moved_to.add(target.buffer)
        self._overwritable[len(self._steps)] = [source]
        kernel = Kernel.copying(node.type)
        self._steps.append(Launch(kernel, (source,), (target,), (node.origin.name,)))

    def _value(self, node: Node) -> Value:
        return Value(self._slot_of[self._storage[node]], node.type)

    def _temporary(self, type: TensorType) -> Value:
        self._slots.append(Buffer(Role.TEMPORARY, type.nbytes))
        return Value(len(self._slots) - 1, type)

    def _shared(self, kernel: Kernel) -> tuple[Kernel, int]:
        """One object for all equal kernels, which is stored and sent once, and its scratch."""
        if (found := self._by_identity.get(id(kernel))) is None:
            if (found := self._kernels.get(kernel)) is None:
                found = self._kernels[kernel] = kernel, scratch_bytes(kernel, self._schedule)
            self._by_identity[id(kernel)] = found
            self._met.append(kernel)
        return found

    def _scratch(self, nbytes: int) -> Value | None:
        is_needed = varies(nbytes) or nbytes
        return self._temporary(TensorType(dtypes.uint8, (nbytes,))) if is_needed else None

    def _new(self, node: Node) -> Value:
        old = self._written_over.get(node)
        value = self._value(old) if old else self._temporary(node.type)
        self._slot_of[node] = value.buffer
        return value

    def _lasting_slot(self, key: tuple[str, Piece | None] | Constant, buffer: Buffer) -> int:
        if key not in self._lasting:
            self._lasting[key] = len(self._slots)
            self._slots.append(buffer)
        return self._lasting[key]

    def _variable(self, node: Node) -> Value:
        assert isinstance(node.primitive, Read | Write), f"{node.origin} was never computed"
        name, region = node.primitive.variable, node.primitive.region
        if (key := (name, region)) not in self.variables:
            self.variables[key] = region.whole(node.type) if region else node.type
            self._lasting_slot(key, Buffer(Role.VARIABLE, node.type.nbytes, name, region=region))
        return Value(self._lasting[key], node.type)

    def _offer_to(self, edge: int, value: Value) -> None:
        slot = self._slots[value.buffer]
        if self._zero_copy and slot.role is Role.TEMPORARY and value.buffer not in self._moved_to:
            self._slots[value.buffer] = replace(slot, role=Role.EDGE, edge=edge)

    def _copy(self, write: Node, source: Value, target: Value) -> None:
        self._enter_at(write)
        kernel = Kernel.copying(write.type)
        self._steps.append(Launch(kernel, (source,), (target,), (write.origin.name,)))


def _alone(
    primitive: Primitive, inputs: tuple[Value, ...], output: Value, ops: tuple[str, ...]
) -> Launch:
    body = Instruction(primitive, tuple(range(len(inputs))), output.type)
    return Launch(
        Kernel(tuple(x.type for x in inputs), (body,), (len(inputs),)), inputs, (output,), ops
    )


def _copies_onto_itself(move: Step) -> bool:
    return values_read(move)[0].buffer == values_written(move)[0].buffer
