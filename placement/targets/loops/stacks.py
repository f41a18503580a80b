"""Takes out of a loop what a stack can do once, before or after it.

- A stack whose every row is written needs no clearing, and equal stacks are one.
- A position that follows from the counter is not saved for the gradient.
- A stack of gradients that is only read is not carried, and so not copied.
- A weight's gradient is not added up step by step. Its factors are stacked, and one product after
  the loop sums over the steps and the batch together. So does one reduction for a bias.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import count

from dataflow.ir.control import Carried, Last
from dataflow.ir.nodes import Computation, Node
from dataflow.ir.patterns import Rule, is_zeros, op
from dataflow.ir.regions import has_blocks
from dataflow.ir.rewriter import Rewriter, rewrite
from dataflow.primitives import elementwise as each
from dataflow.primitives.indexing import Gather, Scatter
from dataflow.primitives.matmul import MatMul
from dataflow.primitives.movement import Concat, Pad, Reshape, Transpose
from dataflow.primitives.reduction import Reduce
from dataflow.support.traversal import reachable
from placement.targets.loops.counted import CountedLoops, Sweep, number_of

# A sum over the steps may be taken before any of these.
_LINEAR = Concat, Pad, Reshape, Transpose


def with_stacks(placed: Computation, lean: bool) -> Computation:
    """A `lean` schedule gets no stack that it did not have."""
    if not has_blocks(placed.nodes) or not (loops := CountedLoops(placed)).limits:
        return placed
    stacks = _Stacks(placed, loops)
    rules = [
        Rule(op(Gather(0)), stacks.count_again, switch="loop_stacks"),
        Rule(op(Gather(0)), stacks.read_first, switch="loop_stacks"),
        Rule(op(Last), stacks.fill_blank, switch="loop_stacks"),
        Rule(op(Last), stacks.sum_afterwards, switch="stacked_gradients"),
    ]
    return rewrite(placed, *(rules[:-1] if lean else rules))


class _Stacks:
    """Its rules look at the original nodes, of which `loops` tells."""

    def __init__(self, computation: Computation, loops: CountedLoops) -> None:
        self._loops = loops
        carried = (x.primitive for x in computation.nodes)
        self._indices = count(1 + max((x.index for x in carried if type(x) is Carried), default=0))
        self._made: dict[tuple[Node, Sweep, int | None], Node] = {}
        # For each loop that is a gradient's, and each device, the way that it reads its tapes.
        self._of_tapes = {
            (number_of(sweep.counter), x.device): sweep
            for x in computation.nodes
            if x.origin.is_backward
            and (sweep := loops.sweep(x))
            and isinstance(x.inputs[0].primitive, Last)
        }

    def count_again(self, emit: Rewriter, node: Node) -> Node | None:
        found = self._loops.inductions.get(emit.original)
        if not (found and found.counter and abs(found.step) == 1):
            return None
        cast, counter = each.Cast(node.type.dtype), emit.new[found.counter]
        operands = (cast.lower(emit, x) for x in (emit.scalar_of(found.start), counter))
        return emit(each.add if found.step > 0 else each.subtract, *operands)

    def read_first(self, emit: Rewriter, node: Node) -> Node | None:
        """No row is read after it has been changed, and nothing reads the stack after the loop."""
        stack, sweep = emit.original.inputs[0], self._loops.sweep(emit.original)
        if not (sweep and (last := self._loops.lasts.get(stack)) and stack.inputs):
            return None
        if emit.readers(last) or last.inputs[1].inputs[:1] != (stack,):
            return None
        accesses = (x for x in emit.readers(stack) if x is not last)
        if number_of(stack) != number_of(sweep.counter) or any(
            self._loops.sweep(x) != sweep for x in accesses
        ):
            return None
        return emit(node.primitive, emit.new[stack.inputs[0]], node.inputs[1])

    def fill_blank(self, emit: Rewriter, node: Node) -> Node | None:
        stack, scatter = emit.original.inputs
        if not self._is_only_changed(emit) or not isinstance(scatter.primitive, Scatter):
            return None
        sweep = self._loops.sweep(scatter)
        if not sweep or scatter.inputs[0] is not stack:
            return None
        if number_of(sweep.counter) != number_of(stack):
            return None
        if scatter.primitive.combine and not (stack.inputs and is_zeros(stack.inputs[0])):
            return None
        return self._stacked(emit, scatter.inputs[1], sweep)

    def sum_afterwards(self, emit: Rewriter, node: Node) -> Node | None:
        total, following = emit.original.inputs
        sweep = self._of_tapes.get((number_of(total), node.device))
        if not (sweep and total.inputs and self._is_only_changed(emit)):
            return None
        terms = [x for x in following.inputs if x is not total]
        if following.primitive is not each.add or [x.type for x in terms] != [total.type]:
            return None
        parts = reachable(terms, lambda x: x.inputs if _is_linear(x) else ())
        if not all(
            x.device == node.device
            and set(emit.readers(x)) <= {*parts, following}
            and (_is_linear(x) or _sums_rows(x))
            for x in parts
        ):
            return None
        summed = self._summed(emit, terms[0], sweep)
        first = total.inputs[0]
        return summed if is_zeros(first) else emit.like(node)(each.add, emit.new[first], summed)

    def _is_only_changed(self, emit: Rewriter) -> bool:
        """Whether the carried value of this `Last` is read only to make the next."""
        last = emit.original
        carried, following = last.inputs
        is_alone = set(emit.readers(carried)) == {following, last}
        return carried in self._loops.lasts and is_alone and emit.readers(following) == [last]

    def _summed(self, emit: Rewriter, term: Node, sweep: Sweep) -> Node:
        if _is_linear(term):
            operands = [self._summed(emit, x, sweep) for x in term.inputs]
            return emit.like(term)(term.primitive, *operands)
        stacks = [self._stacked(emit.like(term), x, sweep) for x in term.inputs]
        shapes = ((x.type.shape[0] * x.type.shape[1], *x.type.shape[2:]) for x in stacks)
        return emit(term.primitive, *map(emit, map(Reshape, shapes), stacks))

    def _stacked(self, emit: Rewriter, row: Node, sweep: Sweep) -> Node:
        """A row for each step, as it is after the loop."""
        if isinstance(row.primitive, Gather) and self._loops.sweep(row) == sweep:
            table = emit.new[row].inputs[0]
            if isinstance(table.primitive, Last) and table.device == emit.device:
                return table
        if (key := (row, sweep, emit.device)) not in self._made:
            limit, position = self._loops.limit_of(sweep.counter), emit.new[sweep.counter]
            if sweep.is_reversed:
                end = each.Cast(position.type.dtype).lower(emit, emit.scalar_of(limit.trips - 1))
                position = emit(each.subtract, end, position)
            type = replace(row.type, shape=(limit.trips, *row.type.shape))
            blank = emit(Carried(limit.region, limit.number, next(self._indices), type))
            filled = emit(Scatter(), blank, emit.new[row], position)
            self._made[key] = emit(Last(limit.region, limit.number, False), blank, filled)
        return self._made[key]


def _is_linear(node: Node) -> bool:
    if node.primitive is each.add:
        return all(x.type == node.type for x in node.inputs)
    return isinstance(node.primitive, _LINEAR)


def _sums_rows(node: Node) -> bool:
    primitive = node.primitive
    if isinstance(primitive, MatMul):
        return node.type.rank == 2 and primitive.transpose_a and not primitive.transpose_b
    return primitive == Reduce(each.add, (0,))
