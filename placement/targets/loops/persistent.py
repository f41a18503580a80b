"""Makes a whole recurrence one kernel, in which each core or work-group takes some of the batch.

A step of a recurrent layer is a small product and a little arithmetic, so launching each costs as
much as doing it, and every product packs the same weights again. But a row of the state depends
only on that row of the last state, so the rows can go through all the steps without ever meeting.
That is read from the loop itself: it holds for any cell, and for its gradient.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from dataflow import dtypes
from dataflow.core.shapes import Size, TensorType
from dataflow.ir.builder import Builder
from dataflow.ir.control import Carried, Control, Last, Limit, OfLoop, Region
from dataflow.ir.fused import Fused
from dataflow.ir.nodes import Computation, Node
from dataflow.ir.patterns import is_scalar
from dataflow.ir.regions import has_blocks, regions_of
from dataflow.ir.reordering import substituted
from dataflow.primitives import elementwise as each
from dataflow.primitives.indexing import Gather, Scatter
from dataflow.primitives.matmul import MatMul
from dataflow.primitives.movement import Broadcast, Concat, Pad, Reshape, Slice, Transpose
from dataflow.primitives.sources import Iota
from dataflow.support import switches
from dataflow.support.symbolic.arithmetic import surely_equal
from dataflow.support.symbolic.size import estimate, varies
from dataflow.support.traversal import reachable
from placement.fusion.kernel import Group, Instruction, Kernel
from placement.targets.loops.counted import CountedLoops, Sweep, number_of
from placement.topology import Device, Topology

# Any of these can be worked out for one element, where a kernel needs it.
_VIEWS = Broadcast, Reshape, Slice, Transpose
_BY_ELEMENT = (*_VIEWS, each.Elementwise, Gather, Concat, Pad)
# These keep a kernel within the parameters that every device allows, and quick to compile.
_MOST_BUFFERS, _MOST_NODES = 48, 200
# Weights are packed into panels of at most this many columns.
PANEL_COLUMNS = 64
ALIGNMENT = 64
# Every core or work-group reads all the weights in each step, so they should stay in the cache that
# those share. Larger ones are worth a launch, which divides them among the cores.
_MOST_WEIGHT_BYTES = {"cpu": 16 << 20, "gpu": 2 << 20}
# A launch for each op lets a run be cancelled, so none should take more than a second or so.
_MOST_FLOPS = 1 << 37


class Stack(NamedTuple):
    """A result with a row for each step: a value of that step, from the first row or the last."""

    value: int
    is_reversed: bool


@dataclass(frozen=True)
class Recurrence(Fused):
    """(first states, other operands) -> the last states, and then the stacks.

    The inputs of `step` are the counter, the states and the other operands, and its outputs are
    the next states. The first axis of each state, stacked value and product is the batch.
    """

    step: Kernel
    trips: Size
    stacks: tuple[Stack, ...]

    @property
    def products(self) -> list[tuple[int, Instruction]]:
        return self.step.find_all(MatMul)

    def result_types(self, *operands: TensorType) -> tuple[TensorType, ...]:
        rows = (self.step.type_of(x.value) for x in self.stacks)
        stacks = (x.with_shape((self.trips, *x.shape)) for x in rows)
        return *map(self.step.type_of, self.step.outputs), *stacks

    def decompose(self, emit: Builder, *operands: Node) -> Sequence[Node]:
        def carried(index: int, type: TensorType, *first: Node) -> Node:
            return emit(Carried((), 1, index, type), *first)

        states, last = len(self.step.outputs), Last((), 1, False)
        emit(Limit((), 1, self.trips, True, False), emit.scalar_of(self.trips))
        firsts = emit.scalar_of(0), *operands[:states]
        values = [*(carried(at, x.type, x) for at, x in enumerate(firsts)), *operands[states:]]
        for step in self.step.body:
            values.append(emit(step.primitive, *(values[x] for x in step.operands)))
        counter = values[0]
        emit(last, counter, emit(each.add, counter, emit.scalar_of(1)))
        results = [emit(last, values[1 + at], values[x]) for at, x in enumerate(self.step.outputs)]
        positions = counter, emit(each.subtract, emit.scalar_of(self.trips - 1), counter)
        for stack, type in zip(self.stacks, self.result_types()[states:], strict=True):
            blank = carried(1 + len(results), type)
            filled = emit(Scatter(), blank, values[stack.value], positions[stack.is_reversed])
            results.append(emit(last, blank, filled))
        return results

    def has_kernel(self, schedule: str, *operands: TensorType) -> bool:
        return True

    def flops(self, result: TensorType, *operands: TensorType) -> int:
        """Any result takes all the work. It is counted with the last, which is always read."""
        is_last = self.result == len(self.step.outputs) + len(self.stacks) - 1
        return self.all_flops if is_last else 0

    @property
    def all_flops(self) -> int:
        types = self.step.type_of
        steps = (x.primitive.flops(x.type, *map(types, x.operands)) for x in self.step.body)
        return self.trips * sum(steps)

    def working_bytes(self, wanted: frozenset[int], *operands: TensorType) -> int:
        """Each state twice and, for each product, its operands and its result."""
        held = [self.step.type_of(x).nbytes for x in 2 * self.step.outputs]
        for _, product in self.products:
            rows = self.step.type_of(product.operands[0])
            held += rows.size * product.type.dtype.size, product.type.nbytes
            held.append(packed_size(rows.shape[1], product.type.shape[1]) * product.type.dtype.size)
        return sum(held) + ALIGNMENT * (len(held) + 1)


def packed_size(inner: int, columns: int) -> int:
    return inner * -(-columns // PANEL_COLUMNS) * PANEL_COLUMNS


def with_persistent_loops(placed: Computation, topology: Topology) -> Computation:
    switches_on = switches.enabled("persistent_loops") and switches.enabled("fused_ops")
    if not (switches_on and has_blocks(placed.nodes)):
        return placed
    finder, emit = _Finder(placed), Builder()
    replaced: dict[Node, Node] = {}
    for lasts in finder.candidates():
        found = finder.recurrence(lasts)
        if found and _pays(found[0], topology.devices[lasts[0].device or 0]):
            recurrence, operands, results = found
            products = (x for x in finder.body(lasts) if isinstance(x.primitive, MatMul))
            emit.on(lasts[0].device, lasts[0].microbatch).origin = next(products).origin
            replaced |= zip(results, recurrence.emit(emit, *operands), strict=True)
    return _without_idle_loops(substituted(placed, emit.nodes, replaced)) if replaced else placed


def _pays(recurrence: Recurrence, device: Device) -> bool:
    step = recurrence.step
    types = (*step.inputs, *(x.type for x in step.body))
    if not device.float64 and any(x.dtype is dtypes.float64 for x in types):
        return False
    weights = (step.type_of(x.operands[1]) for _, x in recurrence.products)
    is_cached = sum(x.nbytes for x in weights) <= _MOST_WEIGHT_BYTES[device.schedule]
    return is_cached and estimate(recurrence.all_flops) <= _MOST_FLOPS


def _without_idle_loops(computation: Computation) -> Computation:
    regions = regions_of(computation.nodes)
    busy = {block.number for region in regions.values() for block in region}

    def is_idle(node: Node) -> bool:
        return isinstance(node.primitive, Limit) and node.primitive.number not in busy

    return computation.with_nodes(x for x in computation.nodes if not is_idle(x))


class _Finder:
    def __init__(self, computation: Computation) -> None:
        self._loops, self._regions = CountedLoops(computation), regions_of(computation.nodes)
        self._order = {node: at for at, node in enumerate(computation.nodes)}
        self._readers = computation.consumers()

    def candidates(self) -> Iterator[list[Node]]:
        """The `Last` nodes of each replica's or micro-batch's part of each innermost, pure loop."""
        impure = {
            block.number
            for node, region in self._regions.items()
            if node.primitive.host_only or node.primitive.effect
            for block in (node.primitive.region if isinstance(node.primitive, Control) else region)
        }
        parts: defaultdict[object, list[Node]] = defaultdict(list)
        for carried, last in self._loops.lasts.items():
            if carried not in self._loops.inductions and number_of(last) not in impure:
                parts[number_of(last), last.device, last.microbatch].append(last)
        return iter(parts.values())

    def body(self, lasts: Sequence[Node]) -> list[Node]:
        """What their next values need within the loop, with the carried values, in order."""
        inside = _inside(lasts[0])

        def operands(node: Node) -> Iterator[Node]:
            given = () if isinstance(node.primitive, Carried) else node.inputs
            return (x for x in given if self._regions.get(x) == inside)

        return sorted(reachable(lasts, operands) - set(lasts), key=self._order.__getitem__)

    def recurrence(self, lasts: list[Node]) -> tuple[Recurrence, list[Node], list[Node]] | None:
        """With its operands, and the nodes that its results replace."""
        inside, inductions = self.body(lasts), self._loops.inductions
        counter = next((x for x in inside if x in inductions and x in self._loops.lasts), None)
        if not (counter and counter.type.dtype is dtypes.int64 and self._is_closed(lasts)):
            return None
        stacks = {x: sweep for x in lasts if (sweep := self._sweep(x))}
        unread_first = sorted(lasts, key=lambda x: bool(self._readers[x]))
        states = {x.inputs[0]: x for x in unread_first if x not in stacks}
        carried = {counter, *states, *(y for x in stacks for y in x.inputs)}
        body = [x for x in inside if x not in carried]
        rows = [x.inputs[1].inputs[1] for x in stacks]
        if not (all(x.inputs for x in states) and _are_rows(body, [counter, *states], rows)):
            return None
        stored = (*(x.inputs[1] for x in states.values()), *rows)
        body = sorted({*body, *_views(body, stored)}, key=self._order.__getitem__)
        given = {counter, *states, *body}
        read = (*(x for node in body for x in node.inputs), *stored)
        others = list(dict.fromkeys(x for x in read if x not in given))
        if len(body) > _MOST_NODES or len(others) + 2 * len(lasts) > _MOST_BUFFERS:
            return None
        step = Group(0, (counter, *states, *others), tuple(body), stored).kernel()
        ways = (x.is_reversed for x in stacks.values())
        recurrence = Recurrence(
            replace(step, outputs=step.outputs[: len(states)]),
            self._loops.limit_of(counter).trips,
            tuple(map(Stack, step.outputs[len(states) :], ways)),
        )
        return recurrence, [*(x.inputs[0] for x in states), *others], [*states.values(), *stacks]

    def _is_closed(self, lasts: Sequence[Node]) -> bool:
        """Whether one device computes them, and no other part of the loop reads their work."""
        own = [x for x in self.body(lasts) if x not in self._loops.inductions]
        readers = {reader for x in own for reader in self._readers[x]}
        return readers <= {*own, *lasts} and all(x.device == lasts[0].device for x in own)

    def _sweep(self, last: Node) -> Sweep | None:
        """If it is a stack that the loop only fills."""
        stack, scatter = last.inputs
        is_filled = scatter.primitive == Scatter() and scatter.inputs[0] is stack
        is_unread = set(self._readers[stack]) == {scatter, last}
        if not (is_filled and is_unread and self._readers[scatter] == [last]):
            return None
        sweep = self._loops.sweep(scatter)
        return sweep if sweep and number_of(sweep.counter) == number_of(last) else None


def _inside(last: Node) -> Region:
    assert isinstance(last.primitive, OfLoop)
    return last.primitive.inside


def _are_rows(body: Sequence[Node], carried: Sequence[Node], stacked: Sequence[Node]) -> bool:
    """Whether it has products by weights, and no row of the batch ever reads another.

    `carried` has the counter, and then the states.
    """
    products = [x for x in body if isinstance(x.primitive, MatMul)]
    if not products:
        return False
    batch, changing, held = products[0].type.shape[0], {*body, *carried}, set(carried[1:])

    def has_rows(node: Node) -> bool:
        shape = node.type.shape
        return bool(shape) and surely_equal(shape[0], batch) and not any(map(varies, shape[1:]))

    for node in body:
        primitive = node.primitive
        if isinstance(primitive, MatMul):
            rows, weights = node.inputs
            if primitive.transpose_a or node.type.rank != 2 or weights in changing:
                return False
            if not (has_rows(rows) and node.type.dtype in (dtypes.float32, dtypes.float64)):
                return False
        elif not isinstance(primitive, _BY_ELEMENT):
            return False
        elif held.isdisjoint(node.inputs):
            continue
        elif not any(
            way.result == 0
            and all(
                axis == 0 for x, axis in zip(node.inputs, way.operands, strict=True) if x in held
            )
            for way in primitive.shardings(node.type, *node.operand_types)
        ):
            return False
        held.add(node)
    return all(map(has_rows, (*held, *stacked)))


def _views(body: Sequence[Node], stored: Sequence[Node]) -> set[Node]:
    """The views and scalars before the loop that it can read through. Weights are stored."""
    weights = {x.inputs[1] for x in body if isinstance(x.primitive, MatMul)}
    device = next(x.device for x in body if isinstance(x.primitive, MatMul))

    def free(nodes: Sequence[Node]) -> Iterator[Node]:
        for x in nodes:
            is_view = isinstance(x.primitive, _VIEWS) and x.device == device
            if x not in weights and (is_view or is_scalar(x) or isinstance(x.primitive, Iota)):
                yield x

    return reachable([*body, *free(stored)], lambda x: free(x.inputs))
