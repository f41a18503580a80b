"""The few figures of a run from which any layout's time and memory can be estimated."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, fields
from functools import cached_property
from statistics import median

from dataflow.core.origin import Phase
from dataflow.ir.nodes import Computation, Node
from dataflow.ir.regions import has_blocks
from dataflow.ir.repetition import copies_of
from dataflow.primitives.boundary import Read, Write
from dataflow.primitives.elementwise import Cast
from dataflow.primitives.reduction import Reduce
from dataflow.support.symbolic.size import estimate
from placement.fusion.kernel import PRODUCTS
from placement.sharding.folding.fold import nodes_of_all_layers
from placement.sharding.layouts import Partial, Split
from placement.sharding.propagation import Propagation
from placement.sharding.tensor_parallel import tensor_splits
from placement.strategies.batch import batch_feeds
from placement.topology import Rates
from placement.work import WRITE_WEIGHT, Work, arithmetic_seconds


@dataclass(frozen=True)
class Tensors:
    count: float = 0
    nbytes: float = 0
    largest: float = 0

    def times(self, count: float, nbytes: float) -> Tensors:
        return Tensors(self.count * count, self.nbytes * nbytes, self.largest)


@dataclass(frozen=True)
class InLanes:
    """What tensor parallelism makes of the run."""

    exchanged: Tensors  # in the whole batch's passes
    # The share of the batch's work, and of its activations, that one lane has.
    work: float
    activations: float


class Summary:
    """Equal layers are counted for all. Sizes are those of the example."""

    def __init__(self, computation: Computation, confined: dict[str, int]) -> None:
        self._computation, self._confined = computation, confined
        self._in_lanes: dict[int, InLanes | None] = {}
        nodes, feeds = computation.nodes, batch_feeds(computation, confined)
        lengths = {x: computation.feed_types[x].shape[0] for x in feeds}
        halves = {x: Split.by_weights(0, length, [1, 1]) for x, length in lengths.items()}
        shardings = Propagation(computation, halves, confined)
        readers, late = shardings.consumers, shardings.late
        self._batched = [x for x in nodes if shardings.of[x].cut]
        others = [x for x in nodes if not shardings.of[x].cut]
        self.rows: int = estimate(next(iter(lengths.values()), 0))
        self.nodes = nodes_of_all_layers(computation)
        # Neither a loop's trips nor a branch's arm is counted.
        self.is_rough = has_blocks(nodes)

        # What is split with the batch; what each replica would repeat; what follows the variables.
        self.batch = self._work(self._batched)
        self.repeated = self._work(x for x in others if x not in late)
        self.update = self._work(x for x in others if x in late)

        accesses = {x.primitive.variable: x for x in nodes if isinstance(x.primitive, Read | Write)}
        self.state = self._tensors(accesses.values())
        self.writes = any(isinstance(x.primitive, Write) for x in nodes)
        used = [x for x in nodes if isinstance(x.primitive, Read) and x not in late]
        self.weights = self._tensors(used)
        # A weight that is only read in a narrower type travels in that.
        self.gathered = self._tensors(
            min([x, *(y for y in readers[x] if isinstance(y.primitive, Cast))], key=_nbytes)
            for x in used
        )
        self._sums = sums = _exchanged(shardings, Partial)
        self.gradients = self._tensors(x for x in sums if x in late)
        self.statistics = self._tensors(x for x in sums if x not in late)

        self._kept = _activations(computation, set(self._batched))
        self.activations = self._tensors(self._kept)
        products = [x for x in self._batched if isinstance(x.primitive, PRODUCTS)]
        forward = [x for x in products if x.origin.phase is Phase.FORWARD]
        self.trains = len(forward) < len(products)
        self.products = self._tensors(forward)
        # What a cut between two stages is likely to pass on.
        self.crossing: float = median([*map(_nbytes, forward)] or [0])
        # What is needed only for a moment. Logits, which can be far larger, go in blocks.
        self.passing = 2 * min(self.products.largest, 8 * self.crossing)
        self._longest = max(forward, key=lambda x: arithmetic_seconds(x, Rates()), default=None)

    def longest_product(self, rates: Rates) -> float:
        """With its gradients, which no stage can share with another."""
        passes = 3 if self.trains else 1
        return passes * arithmetic_seconds(self._longest, rates) if self._longest else 0.0

    @cached_property
    def serial_share(self) -> float:
        """Of all the work, what lies on the longest path."""
        rates, ends, total = Rates(), dict[Node, float](), 0.0
        for node in self._computation.nodes:
            _add(work := Work(launches=0), node)
            total += (seconds := work.seconds(rates) * copies_of(node, self._computation))
            ends[node] = seconds + max(map(ends.__getitem__, node.inputs), default=0.0)
        return max(ends.values()) / total if total else 1.0

    def in_lanes(self, lanes: int) -> InLanes | None:
        """None if no product can be split among so many."""
        if lanes not in self._in_lanes:
            splits = tensor_splits(self._computation, [1] * lanes, self._confined)
            self._in_lanes[lanes] = self._split_by(splits, lanes) if splits else None
        return self._in_lanes[lanes]

    def _split_by(self, splits: dict[Node, Split], lanes: int) -> InLanes:
        shardings = Propagation(self._computation, {}, self._confined, splits)
        exchanged = _exchanged(shardings, Split, Partial) & set(self._batched) - self._sums
        rates, whole = Rates(), [x for x in self._batched if not shardings.of[x].cut]
        work = self._work(whole).seconds(rates) / (self.batch.seconds(rates) or 1)
        unsplit = (x for x in self._kept if not isinstance(shardings.of[x].result, Split))
        kept = self._tensors(unsplit).nbytes / (self.activations.nbytes or 1)
        shares = (share + (1 - share) / lanes for share in (work, kept))
        return InLanes(self._tensors(exchanged), *shares)

    def _tensors(self, nodes: Iterable[Node]) -> Tensors:
        sizes = [(copies_of(node, self._computation), _nbytes(node)) for node in nodes]
        largest = max((nbytes for _, nbytes in sizes), default=0)
        return Tensors(sum(n for n, _ in sizes), sum(n * nbytes for n, nbytes in sizes), largest)

    def _work(self, nodes: Iterable[Node]) -> Work:
        by_copies: defaultdict[float, Work] = defaultdict(lambda: Work(launches=0))
        for node in nodes:
            _add(by_copies[copies_of(node, self._computation)], node)
        totals = (
            round(sum(copies * getattr(work, field.name) for copies, work in by_copies.items()))
            for field in fields(Work)
        )
        return Work(*totals)


def _add(work: Work, node: Node) -> None:
    """As if all but products, reductions and variables' new values were fused into those."""
    if node.inputs:
        work.add(node.primitive, node.type, *node.operand_types)
    if isinstance(node.primitive, (*PRODUCTS, Reduce, Write)):
        written = 1 if isinstance(node.primitive, Write) else WRITE_WEIGHT
        work.launches += 1
        work.nbytes += written * _nbytes(node) + sum(map(_nbytes, node.inputs))


def _nbytes(node: Node) -> int:
    nbytes: int = estimate(node.type.nbytes)
    return nbytes


def _exchanged(shardings: Propagation, *kinds: type) -> set[Node]:
    """The values with such layouts that some reader takes in another."""
    return {
        x
        for node, sharding in shardings.of.items()
        for x, needed in zip(node.inputs, sharding.operands, strict=True)
        if isinstance(held := shardings.of[x].result, kinds) and held != needed
    }


def _activations(computation: Computation, batched: set[Node]) -> set[Node]:
    """The forward pass's products, and their operands, that the backward pass builds on."""
    wanted, kept = set[Node](), set[Node]()
    for node in reversed(computation.nodes):
        is_product = isinstance(node.primitive, PRODUCTS)
        if node.origin.is_backward or (node in wanted and not is_product):
            wanted.update(node.inputs)
        if node.origin.phase is Phase.FORWARD and is_product and node in batched:
            kept.update(x for x in (node, *node.inputs) if x in batched)
    return kept & wanted
