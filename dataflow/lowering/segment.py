"""A segment: the part of a run between two values that the driver must see, and its outputs.

Each live value passes to the next segment in the cheapest way:

    only its shape matters, or it is a constant or a variable   as a description
    a counter, a list, a string                                 evaluated by the driver
    large, and not split among replicas                         in a hidden variable
    otherwise                                                   fetched, and fed again

Users' variables are written by the last segment alone, so a run has one commit point.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from dataflow.core.host_values import with_batch
from dataflow.core.tensor import Operation
from dataflow.ir.control import Carried, Last
from dataflow.ir.nodes import Computation, Node, UserOp
from dataflow.lowering.frame import Frame
from dataflow.lowering.instructions import Register, Uses
from dataflow.lowering.live_values import AbstractValue, Resident
from dataflow.lowering.partial_evaluation import Step, at_example, host_function, stays_in_driver
from dataflow.passes.simplify import simplify
from dataflow.primitives.boundary import Fetch, Read, Write
from dataflow.primitives.lists import ListType
from dataflow.primitives.sources import Constant
from dataflow.support.progress import stage
from dataflow.support.symbolic.size import estimate, varies
from dataflow.support.traversal import unvisited

# Up to here, a copy to the driver and back costs less than the vote that writing a variable takes.
LARGEST_FETCHED = 1 << 16


@dataclass(frozen=True)
class BoundaryPolicy:
    """Where a Session wants a run cut, and how live values are to pass between the segments."""

    holds: bool = True  # it can keep hidden variables
    splits: bool = False  # its strategy splits the batch
    on_workers: bool = False  # they run the loops and branches that they can
    strides: bool = True  # iterations of a loop that the driver runs may share a segment
    # The memory that a stack may take for rows that perhaps no run fills.
    spare_bytes: int = 4 << 20
    # By its op's name, the rows of each stack that has overflowed.
    stack_rows: Mapping[str, int] = field(default_factory=dict)
    shortens: bool = False  # it plans computations that have a `repetition`


@dataclass(eq=False)
class Segment:
    lowered: Computation
    # Steps to run once its guards have passed, and the slots of its feeds.
    before: Sequence[Step]
    feeds: Sequence[int]
    # Its fetches take the next slots, and then these steps.
    after: Sequence[Step]
    # The ops that the driver evaluates.
    in_driver: frozenset[str]
    start: int = 0
    # Where the next one starts, and with what. For the last, the slots of the run's results.
    end: int | None = None
    from_slots: Mapping[Register, int] = field(default_factory=dict)
    described: Mapping[Register, Any] = field(default_factory=dict)
    results: Sequence[int] = ()
    # It is the whole run, for any feeds of these shapes, and leaves the driver nothing to do.
    is_plain: bool = False
    # Where it lies in the run, in words.
    place: str = ""
    # The iterations that it makes of the loop in which it begins.
    stride: int = 0
    # The shapes of the feeds with which its loops did not fit on the devices.
    too_large: set[Hashable] = field(default_factory=set)
    # If it has symbolic sizes, their values in the latest run to reach it.
    sizes: tuple[int, ...] = ()

    @cached_property
    def computation(self) -> Computation:
        with stage("planning"):
            return simplify(self.lowered)

    @cached_property
    def writes(self) -> bool:
        return any(isinstance(node.primitive, Write) for node in self.lowered.nodes)

    @cached_property
    def held(self) -> tuple[Resident, ...]:
        return tuple(x for x in self.described.values() if isinstance(x, Resident))


class SegmentBuilder:
    def __init__(self, frame: Frame, policy: BoundaryPolicy) -> None:
        self._frame, self._evaluator, self._policy = frame, frame.evaluator, policy
        self._fetched: list[Node] = []

    def finish(self, results: Sequence[Node], writes: Mapping[str, Node], first: bool) -> Segment:
        frame = self._frame
        for name, node in writes.items():
            op = frame.graph._variables[name].op
            if frame.described.get(node) is not op:
                frame.origin = op._origin
                frame(Write(name), node)
                frame.ops.setdefault(name, UserOp(op._origin, node.type, ()))
        here = [stays_in_driver(x) or (not first and x in self._evaluator.slot_of) for x in results]
        if first and not any(here):
            self._fetched = list(results)
            segment, _ = self._segment([])
            first_fetch = len(self._evaluator.slots)
            segment.results = range(first_fetch, first_fetch + len(results))
            return segment
        fetched = [node for node, is_here in zip(results, here, strict=True) if not is_here]
        self._fetched = list(dict.fromkeys(fetched))
        segment, segment.results = self._segment(results)
        return segment

    def cut(
        self,
        live: Uses,
        wanted: Collection[Register],
        carried: Collection[Register] = (),
        invariants: Collection[Register] = (),
    ) -> Segment:
        """End here, with the `wanted` values in the driver.

        What a loop has `carried` takes the form that it will have after each iteration, so that
        one plan serves them all. Its large `invariants` go to the devices once.
        """
        frame = self._frame
        in_loop = {*carried, *invariants}
        for register in (*wanted, *(x for x in (*carried, *invariants) if x in live)):
            frame[register]
        for register in carried if self._batch_axes else ():
            if isinstance(register, Operation) and register in live:
                self._expect_batch(register, frame[register])
        described: dict[Register, Any] = {}
        passed: dict[Register, Node] = {}
        for register, node in frame.registers.items():
            if register not in live:
                continue
            if register in wanted or isinstance(node.type, ListType):
                passed[register] = node
            elif not live[register]:
                described[register] = AbstractValue(node.type)
            elif node in frame.described and register not in carried:
                described[register] = frame.described[node]
            elif self._is_held(node, register in in_loop):
                described[register] = self._hold(register, node)
            else:
                passed[register] = node
        segment, slots = self._segment(list(passed.values()))
        segment.from_slots, segment.described = dict(zip(passed, slots, strict=True)), described
        return segment

    def _expect_batch(self, op: Operation, node: Node) -> None:
        """A first state is often zeros, which are sharded only once combined with the batch."""
        declared, rows = op.outputs[0]._type.shape, {x.type.shape[0] for x in self._frame.batched}
        if isinstance(node.type, ListType) or not declared or node in self._evaluator.slot_of:
            return
        axes = [axis for axis, size in enumerate(declared) if size is None]
        for axis in axes or [0] * (not op._origin.is_backward):
            if node.type.shape[axis] in rows:
                self._batch_axes.setdefault(node, axis)

    def _is_held(self, node: Node, in_loop: bool) -> bool:
        if not self._policy.holds or stays_in_driver(node) or node in self._batch_axes:
            return False
        # A variable has one shape, and a copy costs less than a plan for each size.
        if varies(nbytes := node.type.nbytes) and not self._frame.symbols.is_speculative(nbytes):
            return False
        is_here = node in self._evaluator.slot_of or isinstance(node.primitive, Constant)
        return estimate(nbytes) > LARGEST_FETCHED and (in_loop or not is_here)

    def _hold(self, register: Register, node: Node) -> Resident:
        """Each register has hidden variables of its own, so no other's write can change it."""
        held = Resident.of(
            register.name if isinstance(register, Operation) else register, node.type
        )
        if node.primitive != Read(held.name, held.type):
            self._frame.origin = self._frame.hidden(held)
            self._frame(Write(held.name), node)
        return held

    @cached_property
    def _batch_axes(self) -> dict[Node, int]:
        """Where the batch is in each node that a strategy would split."""
        axes = dict.fromkeys(self._frame.batched if self._policy.splits else (), 0)
        for node in self._frame.nodes if axes else ():
            split = [(at, axes[x]) for at, x in enumerate(node.inputs) if x in axes]
            if split and isinstance(node.primitive, Carried | Last):
                axes[node] = split[-1][1]
            for rule in node.primitive.shardings(node.type, *node.operand_types) if split else ():
                if any(rule.operands[at] == axis for at, axis in split):
                    if isinstance(rule.result, int):
                        axes[node] = rule.result
                    break
        return axes

    def _segment(self, nodes: Sequence[Node]) -> tuple[Segment, list[int]]:
        """The segment after which the driver has these values, and their slots."""
        frame, evaluator = self._frame, self._evaluator
        fetched, seen, on_host = self._fetched, set(self._fetched), []
        for root in nodes:
            for node in unvisited(root, seen.__contains__, self._driver_operands):
                seen.add(node)
                if node in evaluator.slot_of:
                    continue
                if isinstance(frame.described.get(node), AbstractValue) or stays_in_driver(node):
                    on_host.append(node)
                elif self._is_host_scalar(node):
                    evaluator.slot(node)
                else:
                    fetched.append(node)
        for number, node in enumerate(fetched):
            frame.origin = node.origin
            frame(Fetch(number), node)
        first = len(evaluator.slots)
        slot_of = evaluator.slot_of | {node: first + at for at, node in enumerate(fetched)}
        after: list[Step] = []

        def add(node: Node, function: Any, *arguments: int) -> None:
            slot_of[node] = first + len(fetched) + len(after)
            after.append((function, arguments))

        for node in fetched if nodes else ():
            if node in self._batch_axes:
                add(node, partial(with_batch, axis=self._batch_axes[node]), slot_of[node])
        for node in on_host:
            if isinstance(abstract := frame.described.get(node), AbstractValue):
                add(node, partial(at_example, abstract))
            else:
                add(node, host_function(node), *(slot_of[x] for x in node.inputs))
        names = frozenset({*evaluator.ops, *(node.origin.name for node in on_host)})
        feeds = [slot for slot, _ in frame.feeds]
        segment = Segment(self._computation(), evaluator.steps, feeds, after, names)
        return segment, [slot_of[node] for node in nodes]

    def _driver_operands(self, node: Node) -> Sequence[Node]:
        is_done = node in self._evaluator.slot_of or node in self._frame.described
        return node.inputs if stays_in_driver(node) and not is_done else ()

    def _is_host_scalar(self, node: Node) -> bool:
        """Whether the driver should evaluate it. Floats are left to the devices."""
        if isinstance(node.primitive, Constant):
            return True
        is_exact = not node.type.dtype.is_floating and not node.origin.is_constrained
        return is_exact and node.type.size == 1 and self._evaluator.is_known(node)

    def _computation(self) -> Computation:
        frame = self._frame
        own = {node.origin.name for node in frame.nodes} if frame.aliases else set()
        return Computation(
            (),
            tuple(type for _, type in frame.feeds),
            tuple(node.type for node in self._fetched),
            frozenset(frame.batched_feeds),
            frame.ops,
            {name: other for name, other in frame.aliases.items() if name not in own},
        ).with_nodes(frame.nodes)
