"""Takes a run through its segments, and remembers them for later runs.

    registers --> check guards, down a tree --> a segment --> the devices --> registers

A run that the tree does not know may share a segment with other sizes (`shared_segments.py`).
Most runs are one segment. What a device or a worker must do is left to a `SegmentRunner`.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Protocol

import numpy as np

from dataflow.core import shapes
from dataflow.core.graph import Graph
from dataflow.core.host_values import batch_axis, with_batch
from dataflow.core.tensor import Operation, Tensor, needed
from dataflow.errors import BadValueError, ResourceExhaustedError
from dataflow.ir.control import StackOverflowError
from dataflow.ir.regions import has_blocks
from dataflow.lowering.capacities import rounded_up
from dataflow.lowering.flatten import flatten
from dataflow.lowering.instructions import CallHost, Code, Instruction, Register
from dataflow.lowering.live_values import AbstractValue
from dataflow.lowering.lower import lower
from dataflow.lowering.partial_evaluation import Guard, run_steps
from dataflow.lowering.repetition.shortening import Lowered, ShortRun, shortened
from dataflow.lowering.segment import BoundaryPolicy, Segment
from dataflow.lowering.shared_segments import Prepare, SharedSegments
from dataflow.lowering.sizes.symbols import Place, Symbols, VaryingFeeds
from dataflow.support import switches
from dataflow.support.gc_pause import collector_paused
from dataflow.support.progress import stage
from dataflow.support.symbolic.example import Example
from dataflow.support.symbolic.size import bound

_KEPT_RUNS = 64
_KEPT_SEGMENTS = 256
# The position of a run that has not begun. It may come back to instruction 0, but never to this.
_BEGINNING = -1
# A stack that overflows gets this many times what it was seen to need, rounded up.
_GROWTH = 2


class SegmentRunner(Protocol):
    def execute(self, segment: Segment, feeds: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        """Run a segment's computation, which may have no nodes, and give its fetches."""

    def call(self, op: Operation, operands: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        """Run a host call."""


@dataclass(eq=False)
class _Fork:
    guard: Guard
    answers: dict[Hashable, _Fork | Segment] = field(default_factory=dict)


# The way down to a segment: each table, and the key taken in it.
_Path = list[tuple[dict[Any, Any], Hashable]]


class SegmentCache:
    """The lowered forms of one graph's runs."""

    def __init__(
        self, graph: Graph, policy: BoundaryPolicy, prepare: Prepare | None = None
    ) -> None:
        """With `prepare`, runs of different sizes may share a segment."""
        self.graph, self.policy, self._prepare = graph, policy, prepare
        # The least recently used come first. Ctrl-C may come between any two changes, so a segment
        # has a path before it is in a tree, and until it has left.
        self._flattened: OrderedDict[Hashable, FlattenedRun] = OrderedDict()
        self._paths: OrderedDict[Segment, _Path] = OrderedDict()

    def start(
        self,
        fetches: Sequence[Tensor],
        targets: Sequence[Operation],
        fed: Mapping[Tensor, np.ndarray],
    ) -> Run:
        key = tuple(fetches), tuple(targets), tuple(fed)
        if (flattened := self._flattened.get(key)) is None:
            flattened = self._flattened[key] = FlattenedRun.of(*key, self.policy)
        self._flattened.move_to_end(key)
        while len(self._flattened) > _KEPT_RUNS:
            self._flattened.popitem(last=False)
        batch = _batch(fed) if self.policy.splits else ()
        arrays = {x.op: with_batch(array, 0 if x in batch else None) for x, array in fed.items()}
        return Run(self, flattened, dict(arrays.items()))

    def segment(
        self, flattened: FlattenedRun, position: int, registers: Mapping[Register, Any]
    ) -> tuple[Segment, list[Any]]:
        """The segment that a run takes from here, and its slots up to its feeds."""
        slots: list[Any] = [registers]
        found = flattened.trees.get(position)
        while type(found) is _Fork:
            guard = found.guard
            run_steps(guard.steps, slots)
            found = found.answers.get(guard.observe(slots[guard.slot]))
        if not isinstance(found, Segment):
            return self._shared_or_new(flattened, position, registers)
        run_steps(found.before, slots)
        self._paths.move_to_end(found)
        return found, slots

    def _shared_or_new(
        self, flattened: FlattenedRun, position: int, registers: Mapping[Register, Any]
    ) -> tuple[Segment, list[Any]]:
        shared, prepare = flattened.shared[position], self._prepare
        found = shared.find(registers, prepare) if prepare else None
        if found and not found.is_steady:
            self._paths.move_to_end(found.segment)
            return found.segment, found.slots
        fed = flattened.fed if position == _BEGINNING else None
        rest = max(position, 0), registers, flattened.policy, fed

        @stage("planning")
        def lowered(symbols: Symbols) -> Lowered:
            return flattened.lowered(
                self.graph, lambda graph, code: lower(graph, code, *rest, symbols)
            )

        if prepare and not found and switches.enabled("symbolic_sizes"):
            undeclared = _undeclared(fed or (), registers)
            will_vary = not self.graph._attached(VaryingFeeds).isdisjoint(x.op for x in fed or ())
            evaluator, segment, signature = shared.lowered(lowered, undeclared, will_vary, prepare)
        else:
            (evaluator, segment), signature = lowered(Symbols()), None
        if signature:
            self._paths[segment] = [(shared.signatures, segment)]
            shared.signatures[segment] = signature
        else:
            self._remember(flattened.trees, position, evaluator.guards, segment)
        while len(self._paths) > _KEPT_SEGMENTS:
            self._forget(next(iter(self._paths)))
        return segment, evaluator.slots

    def _remember(
        self,
        table: dict[Any, Any],
        key: Hashable,
        guards: Sequence[tuple[Guard, Hashable]],
        segment: Segment,
    ) -> None:
        path = self._paths[segment] = [(table, key)]
        for guard, answer in guards:
            table, key = table.setdefault(key, _Fork(guard)).answers, answer
            path.append((table, key))
        table[key] = segment

    def _forget(self, segment: Segment) -> None:
        for table, key in reversed(self._paths[segment]):
            entry = table.get(key)
            if (
                key is segment
                or entry is segment
                or (isinstance(entry, _Fork) and not entry.answers)
            ):
                table.pop(key, None)
        del self._paths[segment]


@dataclass(eq=False)
class FlattenedRun:
    """All the runs with the same fetches and the same tensors fed."""

    flatten: Callable[[], list[Instruction]]
    fed: tuple[Tensor, ...]
    policy: BoundaryPolicy
    # The same run with only two of its equal layers, for as long as that can stand for it.
    short: ShortRun | None = None
    # By position: the segments whose sizes are ints, and those with symbolic ones.
    trees: dict[int, _Fork | Segment] = field(default_factory=dict)
    shared: dict[int, SharedSegments] = field(default_factory=partial(defaultdict, SharedSegments))

    @cached_property
    def in_driver(self) -> FlattenedRun:
        """The same runs with all control flow cut, and what loops save in the driver's memory.

        If it was cut already, each iteration has a segment of its own.
        """
        policy = replace(self.policy, on_workers=False, strides=self.policy.on_workers)
        return FlattenedRun(self.flatten, self.fed, policy)

    def grow(self, stack: str, rows: int) -> None:
        """A stack needed this many rows, which was more than had been guessed."""
        known = self.policy.stack_rows
        more = {stack: _GROWTH * rounded_up(max(rows, known.get(stack, 0)))}
        self.shared.clear()
        self.trees, self.policy = {}, replace(self.policy, stack_rows={**known, **more})

    @classmethod
    def of(
        cls,
        fetches: Sequence[Tensor],
        targets: Sequence[Operation],
        fed: tuple[Tensor, ...],
        policy: BoundaryPolicy,
    ) -> FlattenedRun:
        ops = needed([*(x.op for x in fetches), *targets], fed)
        short = shortened(ops, fetches, targets, fed) if policy.shortens else None
        return cls(partial(flatten, fetches, targets, fed, ops), fed, policy, short)

    @cached_property
    @collector_paused()
    def code(self) -> Code:
        return Code(self.flatten())

    def lowered(self, graph: Graph, lower: Callable[[Graph, Code], Lowered]) -> Lowered:
        if self.short and (found := self.short.lowered(lower)):
            return found
        found, self.short = lower(graph, self.code), None
        return found

    def segments(self) -> list[Segment]:
        found, pending = [], list(self.trees.values())
        while pending:
            if isinstance(item := pending.pop(), Segment):
                found.append(item)
            else:
                pending += item.answers.values()
        return found


class Run:
    """One run in progress. `segment` is the one to execute next."""

    def __init__(
        self,
        segment_cache: SegmentCache,
        flattened: FlattenedRun,
        registers: dict[Register, Any],
        position: int = _BEGINNING,
    ) -> None:
        self._segment_cache, self.flattened, self.registers = segment_cache, flattened, registers
        self.go_to(position)

    @property
    def feeds(self) -> list[np.ndarray]:
        return [self._slots[slot] for slot in self.segment.feeds]

    def complete(self, runner: SegmentRunner) -> list[np.ndarray]:
        while True:
            try:
                fetches = runner.execute(self.segment, self.feeds)
            except StackOverflowError as overflow:
                # A segment that fails has changed nothing.
                self.flattened.grow(*overflow.args)
                self.go_to(self.position)
            except ResourceExhaustedError:
                if not self.gives_up_blocks():
                    raise
            else:
                if self.segment.end is None:
                    return self.results(fetches)
                self.go_to(self.advance(fetches, runner))

    def gives_up_blocks(self) -> bool:
        """The segment does not fit. Whether it had blocks or iterations, and is now cut at them."""
        if not (has_blocks(self.segment.lowered.nodes) or self.segment.stride > 1):
            return False
        self.segment.too_large.add(self._shapes())
        self.go_to(self.position)
        return True

    def advance(self, fetches: Sequence[np.ndarray], runner: SegmentRunner) -> int:
        """Take the fetches of a segment that is not the last. Gives the position after it."""
        segment, position = self.segment, self.segment.end
        assert position is not None
        slots = self._after(fetches)
        if position != segment.start:
            live = self.flattened.code.live(position)
            self.registers = {x: value for x, value in self.registers.items() if x in live}
        self.registers.update(self._described())
        self.registers.update({x: slots[slot] for x, slot in segment.from_slots.items()})
        if isinstance(step := self.flattened.code.instructions[position], CallHost):
            self._invoke(step, runner)
            position += 1
        return position

    def go_to(self, position: int) -> None:
        # Infinities and wrapped integers are results like any other, as they are in a kernel.
        with np.errstate(all="ignore"):
            self.segment, self._slots = self._segment_cache.segment(
                self.flattened, position, self.registers
            )
        self.position, self.sizes = position, self.segment.sizes
        if self.segment.too_large and self._shapes() in self.segment.too_large:
            self.flattened = self.flattened.in_driver
            self.go_to(position)

    def fork(self, position: int, changes: Mapping[Register, Any]) -> Run:
        """The run as it would go on from a position, were some registers different."""
        return Run(self._segment_cache, self.flattened, {**self.registers, **changes}, position)

    def results(self, fetches: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The run's results, given the last segment's fetches."""
        first_fetch, slots = len(self._slots), self._after(fetches)
        # What the driver had already may be a feed, a constant, or another result.
        fresh = range(first_fetch, first_fetch + len(fetches))
        return [slots[x] if x in fresh else np.array(slots[x]) for x in self.segment.results]

    def _shapes(self) -> Hashable:
        return tuple(x.shape for x in self.feeds)

    def _after(self, fetches: Sequence[np.ndarray]) -> list[Any]:
        slots = [*self._slots, *fetches]
        with np.errstate(all="ignore"), Example(self.sizes):
            run_steps(self.segment.after, slots)
        return slots

    def _described(self) -> Mapping[Register, Any]:
        described = self.segment.described
        if not self.sizes:
            return described
        shaped = {x: y for x, y in described.items() if isinstance(y, AbstractValue)}
        return {**described, **{x: bound(y, self.sizes) for x, y in shaped.items()}}

    def _invoke(self, step: CallHost, runner: SegmentRunner) -> None:
        operands = [self.registers[register] for register in step.operands]
        rows = {len(x) for x in operands if batch_axis(x) == 0}
        results = runner.call(step.op, [np.asarray(x) for x in operands])
        for op, number in step.results.items():
            result = results[number]
            try:
                shapes.merge(op.outputs[0]._type.shape, result.shape)
            except BadValueError as error:
                raise BadValueError(
                    f"{step.op._origin} gave a result that is not as declared. {error}"
                ) from None
            holds_batch = result.ndim and len(result) in rows
            self.registers[op] = with_batch(result, 0 if holds_batch else None)


def _undeclared(fed: Sequence[Tensor], registers: Mapping[Register, Any]) -> dict[Place, int]:
    """The sizes of the feeds that were None while building."""
    return {
        Place(tensor.op._origin.name, 0, axis): size
        for tensor in fed
        for axis, size in enumerate(registers[tensor.op].shape)
        if tensor._type.shape is None or tensor._type.shape[axis] is None
    }


def _batch(fed: Mapping[Tensor, np.ndarray]) -> list[Tensor]:
    """The feeds whose first size was None or, failing any, those as long as the largest."""
    arrays = {tensor: array for tensor, array in fed.items() if array.ndim}
    varying = [x for x in arrays if x._type.shape is None or x._type.shape[0] is None]
    rows = len(max(arrays.values(), key=lambda array: array.nbytes, default=()))
    return varying or [tensor for tensor, array in arrays.items() if len(array) == rows]
