"""Takes an output layer, its loss and their gradients through a block of rows at a time.

Only one block's logits then exist at once, and no product is done twice: each block adds its term
to the weights' gradient before the next begins. The kernels are the ordinary ones, so it serves
every device. It comes after sharding, since each device has rows of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache, partial

import numpy as np

from dataflow import dtypes
from dataflow.core.shapes import Size
from dataflow.ir.builder import Builder
from dataflow.ir.control import Control
from dataflow.ir.nodes import Computation, Node
from dataflow.ir.regions import regions_of
from dataflow.passes.rows.subsets import Subset, is_matrix_product, reduces_rows, width_of
from dataflow.primitives import elementwise as each
from dataflow.primitives.base import Primitive
from dataflow.primitives.elementwise import Elementwise, Select
from dataflow.primitives.matmul import MatMul
from dataflow.primitives.movement import WHOLE, Broadcast, Concat, Pad, Reshape, Slice
from dataflow.support import switches
from dataflow.support.symbolic.size import varies
from placement.targets.logits.rows import Rows
from placement.topology import Topology

# Each block reads the weights twice and passes over their gradient, which this many rows repay.
_ROWS = {"cpu": 1024, "gpu": 4096}
_BYTES = 16 << 20
_LEAN_ROWS, _LEAN_BYTES = 64, 1 << 20
_MOST_BLOCKS = 64
# Ops between what is stored and a wide value that does not follow from the logits.
_DEEPEST, _DEEPEST_COLUMN = 12, 3


def in_row_blocks(placed: Computation, topology: Topology, lean: bool) -> Computation:
    """If `lean`, the blocks are as small as is reasonable."""
    if not switches.enabled("logit_blocks"):
        return placed
    done: set[object] = set()
    while found := next(_rewritten(placed, topology, lean, done), None):
        placed = found
    return placed


def _rewritten(
    placed: Computation, topology: Topology, lean: bool, done: set[object]
) -> Iterator[Computation]:
    readers = cache(placed.consumers)
    position = cache(lambda: {node: at for at, node in enumerate(placed.nodes)})
    for node in filter(_widens, placed.nodes):
        is_repeated = placed.repetition and placed.repetition.end_of(node) is not None
        if is_repeated or (key := (node.origin, node.device, node.microbatch)) in done:
            continue
        if not (rows := Rows(node)).follow(readers(), position()):
            continue
        done.add(key)
        count = _block_count(node, topology.devices[node.device or 0].schedule, lean)
        if count > 1 and (found := _in_blocks(placed, rows, count, readers().__getitem__)):
            yield found


def _widens(node: Node) -> bool:
    product = node.primitive
    if not isinstance(product, MatMul) or not is_matrix_product(node) or product.transpose_a:
        return False
    depth, classes = node.inputs[0].type.shape[1], node.type.shape[1]
    return not (varies(depth) or varies(classes)) and classes > depth


def _block_count(product: Node, schedule: str, lean: bool) -> int:
    rows, classes = product.type.shape
    least, nbytes = (_LEAN_ROWS, _LEAN_BYTES) if lean else (_ROWS[schedule], _BYTES)
    height, count = max(least, nbytes // (classes * product.type.dtype.size)), 1
    if not varies(rows):
        return min(-(-rows // height), _MOST_BLOCKS)
    # Each comparison is a guard, so one plan serves rows that vary fourfold.
    while count < _MOST_BLOCKS and rows > 2 * count * height:
        count *= 4
    return count


def _in_blocks(
    placed: Computation, rows: Rows, count: int, readers: Callable[[Node], list[Node]]
) -> Computation | None:
    """None if a block would need what all the blocks give, or lies in a loop or a branch."""
    ends = {*rows.nodes, *rows.narrowed, *rows.sums}
    read_outside = [x for x in rows.nodes if not ends.issuperset(readers(x))]
    emit, total = _Emitter(rows), rows.count()
    parts: dict[Node, list[Node]] = {x: [] for x in (*read_outside, *rows.narrowed)}
    heirs: dict[Node, Node] = {}
    height = -(-total // count)
    for number in range(count):
        if number * height >= total:
            break
        stop = total if number == count - 1 else (number + 1) * height
        block = _Block(emit, rows, number * height, stop)
        for node, pieces in parts.items():
            pieces.append(block.piece(node))
        for node in rows.sums:
            term = block.term(node)
            heirs[node] = emit(node, each.accumulate, heirs[node], term) if number else term
    heirs |= {x: emit.joined(x, rows.nodes.get(x), pieces) for x, pieces in parts.items()}
    heirs = {x: emit(x, Reshape(x.type.shape), heir) for x, heir in heirs.items()}
    if not regions_of(placed.nodes).keys().isdisjoint(ends):
        return None
    return _spliced(placed, rows.product, emit.nodes, heirs, ends)


def _spliced(
    placed: Computation, product: Node, added: list[Node], heirs: dict[Node, Node], gone: set[Node]
) -> Computation | None:
    """The added nodes go together where the product was, after all that they read."""
    at = placed.nodes.index(product)
    needed = {x for node in added for x in node.inputs}
    for node in reversed(placed.nodes[at:]):
        if node in needed:
            if node in gone or isinstance(node.primitive, Control):
                return None
            needed.update(node.inputs)
    nodes = [*placed.nodes[:at], *(x for x in placed.nodes[at:] if x in needed), *added]
    new = dict(heirs)
    for node in placed.nodes[at:]:
        if node not in needed and node not in gone:
            inputs = tuple(new.get(x, x) for x in node.inputs)
            new[node] = node if inputs == node.inputs else node.reading(inputs)
            nodes.append(new[node])
    return placed.with_nodes(nodes)


class _Emitter:
    """Emits each node once, on the product's device."""

    def __init__(self, rows: Rows) -> None:
        self._builder = Builder().on(rows.product.device, rows.product.microbatch)
        self._made: dict[tuple[Primitive, tuple[Node, ...]], Node] = {}
        self._rows, self.nodes = rows, self._builder.nodes

    def __call__(self, like: Node, primitive: Primitive, *operands: Node) -> Node:
        if (key := (primitive, operands)) not in self._made:
            self._builder.origin = like.origin
            self._made[key] = primitive.lower(self._builder, *operands)
        return self._made[key]

    def constant(self, like: Node, value: np.ndarray) -> Node:
        self._builder.origin = like.origin
        return self._builder.constant(value)

    def matrix(self, like: Node, x: Node, width: Size, cut: Node | None) -> Node:
        """With a row for each of the product's, of which those that were cut are zeros."""
        if cut:
            whole = (*cut.inputs[0].type.shape[:-1], width)
            x = self(like, Reshape((*cut.type.shape[:-1], width)), x)
            x = self(like, Pad(_spans(cut), whole), x)
        return self(like, Reshape((self._rows.count(), width)), x)

    def joined(self, like: Node, cut: Node | None, pieces: list[Node]) -> Node:
        x = self(like, Concat(0), *pieces)
        if not cut:
            return x
        x = self(like, Reshape((*cut.inputs[0].type.shape[:-1], x.type.shape[1])), x)
        return self(like, Slice(_spans(cut)), x)


def _spans(cut: Node) -> tuple[tuple[Size | None, Size | None, int], ...]:
    assert isinstance(cut.primitive, Slice)
    return cut.primitive.spans


class _Block:
    """Each value of some rows, as a matrix. One that they all share has a single row."""

    def __init__(self, emit: _Emitter, rows: Rows, start: Size, stop: Size) -> None:
        self._emit, self._rows, self._height = emit, rows, stop - start
        self._taking = Slice(((start, stop, 1), WHOLE))
        self._pieces: dict[tuple[Node, Node | None], Node] = {}
        for node, cut in rows.nodes.items():
            self._pieces[node, cut] = self._computed(node, cut, 0)

    def piece(self, node: Node) -> Node:
        if node in self._rows.nodes:
            return self._pieces[node, self._rows.nodes[node]]
        return self._computed(node, None, 0)

    def term(self, node: Node) -> Node:
        """Its share of a sum over the rows."""
        return self._subset(node, None, _DEEPEST).term(node)

    def _subset(self, reader: Node, cut: Node | None, depth: int) -> Subset:
        def of(x: Node) -> Node:
            return self._of(x, reader, self._rows.nodes.get(x, cut), depth)

        return Subset(self._rows.count(cut), self._height, partial(self._emit, reader), of)

    def _computed(self, node: Node, cut: Node | None, depth: int) -> Node:
        x = self._subset(node, cut, depth).computed(node)
        if not isinstance(node.primitive, Pad):
            return x
        emit, (given,) = self._emit, node.inputs
        true = emit.constant(node, np.array(True, dtypes.bool.dtype))
        kept = emit(node, Broadcast((*given.type.shape[:-1], 1)), true)
        kept = emit(node, self._taking, emit.matrix(node, kept, 1, self._rows.nodes[given]))
        zero = emit.constant(node, np.zeros((), node.type.dtype.dtype))
        return emit(node, Select(), kept, x, zero)

    def _of(self, x: Node, reader: Node, cut: Node | None, depth: int) -> Node:
        """Wide values that do not follow from the logits, such as one-hot labels, are not stored
        whole either."""
        if (x, cut) not in self._pieces:
            rows = self._rows.count(cut)
            if depth < _DEEPEST and self._is_made_here(x, rows):
                self._pieces[x, cut] = self._computed(x, cut, depth + 1)
            else:
                whole = self._emit.matrix(reader, x, width_of(x, rows) or 1, cut)
                self._pieces[x, cut] = self._emit(reader, self._taking, whole)
        return self._pieces[x, cut]

    def _is_made_here(self, x: Node, rows: Size, depth: int = 0) -> bool:
        """A number for each row is, if it comes of something wide."""
        product, width = self._rows.product, width_of(x, rows)
        classes = product.type.shape[1]
        if x.device != product.device or x in self._rows.nodes or width not in (1, classes):
            return False
        if reduces_rows(x):
            return width == 1 and width_of(x.inputs[0], rows) == classes
        if not isinstance(x.primitive, Elementwise | Broadcast | Reshape):
            return False
        if width == classes:
            return not isinstance(x.primitive, Reshape) or width_of(x.inputs[0], rows) == classes
        return depth < _DEEPEST_COLUMN and any(
            self._is_made_here(y, rows, depth + 1) for y in x.inputs
        )
