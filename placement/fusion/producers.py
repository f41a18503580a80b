"""Producer fusion: which values need never be stored.

Walking backwards, each node either joins the fusions that read it or becomes the root of a fusion
of its own. A view joins every reader; arithmetic joins a sole reader that would not repeat it, or
every reader if it can be rematerialised.
"""

from __future__ import annotations

import enum
import math
from collections import defaultdict
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import NamedTuple

from dataflow.core.shapes import Shape
from dataflow.ir.nodes import Node
from dataflow.ir.regions import regions_of
from dataflow.primitives.boundary import Feed, Read, Write
from dataflow.primitives.elementwise import Elementwise, RunningSum, add
from dataflow.primitives.indexing import Gather
from dataflow.primitives.movement import Broadcast, Concat, Movement, Reshape, Slice, Transpose
from dataflow.primitives.pooling import Pooling, Unpool
from dataflow.primitives.reduction import ArgReduce, Dot, Reduce
from dataflow.primitives.sources import Constant, Iota, SizeConstant
from dataflow.support.symbolic.arithmetic import surely_equal
from dataflow.support.symbolic.size import estimate
from placement.fusion.rematerialisation import rematerialisable

# The operands that one kernel may read, counting each reading. With its outputs, this keeps a
# kernel within the 128 parameters that every OpenCL device allows.
MOST_OPERANDS = 96
# A reader evaluates every piece of a concatenation for each element, and then chooses.
_MOST_PIECES = 4
# Additions that a kernel may redo for each element, to save a launch.
_MOST_REPEATS = 4
# Reshapes between changes of position, on the way to a value. Each can triple its offset's text.
_MOST_REGROUPINGS = 4
# Readers that may each rematerialise a value.
_MOST_COPIES = 12


class Access(enum.IntEnum):
    """How a fusion reads a stored value, from the least orderly way to the most."""

    SCATTERED = 0
    # Each element in turn, for a run of the positions that it writes or reduces.
    IN_ORDER = 1
    ALIGNED = 2  # only at the position being written


class Use(NamedTuple):
    """How a fusion reads a value."""

    # The operands through which the position changed. With none, it is the position being written.
    path: tuple[tuple[Node, int], ...] = ()
    repeated: bool = False  # each element is wanted several times
    from_memory: bool = False
    regrouped: frozenset[int] = frozenset()  # the places in the path that a reshape follows
    in_order: bool = True


ALIGNED = frozenset({Use()})
_FROM_MEMORY = Use(from_memory=True, in_order=False)


@dataclass(eq=False)
class Fusion:
    root: Node
    # Its root needs loops of its own, where any other is computed element by element.
    anchored: bool
    # It serves only to give variables their next values, element by element.
    updates: bool
    nodes: list[Node] = field(default_factory=list)
    reads: dict[Node, Access] = field(default_factory=dict)
    operands: int = 0
    repeats: int = 0


def is_given(node: Node) -> bool:
    """Whether it is in memory before any kernel runs."""
    return isinstance(node.primitive, (Feed, Read, Constant))


def runs_on_host(node: Node) -> bool:
    return node.primitive.effect or node.primitive.host_only


def storage_of(nodes: tuple[Node, ...]) -> dict[Node, Node]:
    """For each node, the one whose buffer it shares."""
    storage: dict[Node, Node] = {}
    for node in nodes:
        storage[node] = storage[node.inputs[0]] if isinstance(node.primitive, Reshape) else node
    return storage


def fuse_producers(
    nodes: tuple[Node, ...],
    storage: dict[Node, Node],
    grows: Callable[[Node], bool],
    stored: set[Node],
    gpus: Container[int | None],
) -> list[Fusion]:
    """The fusions, in the order of their roots. `grows` says which roots others may join."""
    fusions: list[Fusion] = []
    uses: defaultdict[Node, dict[Fusion, set[Use]]] = defaultdict(dict)
    exported = set(stored)  # and whatever is read by the host, or from another device
    early: set[Node] = set()  # read by more than variables' updates
    recomputable, regions = rematerialisable(nodes, gpus), regions_of(nodes)

    def include(fusion: Fusion, node: Node, how: set[Use]) -> None:
        fusion.nodes.append(node)
        fusion.operands += len(how) * len(node.inputs)
        for number, operand in enumerate(node.inputs):
            found = uses[operand].setdefault(fusion, set())
            for use in how:
                found.add(_operand_use(fusion, node, number, use))
            if operand.device != node.device:
                exported.add(operand)

    for node in reversed(nodes):
        readers = uses.pop(node, {})
        is_reshape = isinstance(node.primitive, Reshape)
        on_host, fusing = runs_on_host(node), not readers and grows(node)
        for fusion in readers:
            fusing = fusing or grows(fusion.root)
            if not fusion.updates or fusion.root.device != node.device:
                early.add(node)
        if on_host:
            exported.update(node.inputs)
            if not isinstance(node.primitive, Write) or node.inputs[0].device != node.device:
                early.update(node.inputs)

        may_join = fusing and not on_host and is_elementwise(node)
        if isinstance(node.primitive, RunningSum):
            may_join = False
            early.add(node)
        if may_join and regions and not _is_free(node):
            # Arithmetic that was hoisted out of a loop stays out.
            may_join = all(regions.get(x.root) == regions.get(node) for x in readers)
        joins = may_join and _joins(node, readers, node in exported, node in recomputable)
        for fusion, how in readers.items():
            if joins and fusion.root.device == node.device:
                if how != ALIGNED and not _is_free(node):
                    fusion.repeats += any(use.repeated for use in how)
                include(fusion, node, how)
            else:
                access = Access.SCATTERED if is_reshape else _access(how)
                fusion.reads[storage[node]] = min(fusion.reads.get(storage[node], access), access)

        if is_reshape:
            if node in exported or not joins:
                exported.update(node.inputs)
                if node in early or node.inputs[0].device != node.device:
                    early.update(node.inputs)
        elif not (joins or on_host or is_given(node)):
            anchored = not is_elementwise(node) or isinstance(node.primitive, Concat)
            fusions.append(Fusion(node, anchored, updates=not anchored and node not in early))
            include(fusions[-1], node, set(ALIGNED))
    return fusions[::-1]


def _access(how: set[Use]) -> Access:
    if how == ALIGNED:
        return Access.ALIGNED
    return Access.IN_ORDER if all(use.in_order for use in how) else Access.SCATTERED


def _is_free(node: Node) -> bool:
    """Whether it does no arithmetic, so that any number of kernels may redo it."""
    return isinstance(node.primitive, (Movement, Iota, Constant, SizeConstant))


def is_elementwise(node: Node) -> bool:
    """Whether any one of its elements can be computed alone, in a short time."""
    if isinstance(node.primitive, Concat):
        return len(node.inputs) <= _MOST_PIECES
    return isinstance(node.primitive, (Elementwise, Gather, Pooling)) or _is_free(node)


def _joins(
    node: Node, readers: dict[Fusion, set[Use]], exported: bool, rematerialised: bool
) -> bool:
    """Whether it joins the fusions on its device that read it. It joins all of them or none."""
    uses: set[Use] = set()
    for fusion, how in readers.items():
        if fusion.operands + len(how) * len(node.inputs) > MOST_OPERANDS:
            return False
        uses |= how
    if isinstance(node.primitive, Reshape):
        return True
    if _FROM_MEMORY in uses:
        return False
    if isinstance(node.primitive, Constant):
        return node.type.size == 1
    if exported or any(len(use.regrouped) >= _MOST_REGROUPINGS for use in uses):
        return False
    if _is_free(node):
        return True
    if node.microbatch is not None and any(r.root.microbatch != node.microbatch for r in readers):
        return False
    if len(readers) > 1:
        if _is_whole_only_in_update(node, readers):
            return True
        # An update that read the source instead might find it already overwritten.
        return (
            rematerialised
            and len(readers) <= _MOST_COPIES
            and not any(r.updates or len(how) > 1 for r, how in readers.items())
            and all(map(_may_rematerialise, uses))
        )
    ((fusion, how),) = readers.items()
    if len(how) == 1 and not any(use.repeated for use in how):
        return True
    if isinstance(fusion.root.primitive, Dot):
        return False
    light = isinstance(node.primitive, Elementwise) and (
        node.primitive.flops(node.type, *node.operand_types) <= node.type.size
    )
    small = estimate(node.type.size) < estimate(fusion.root.type.size)
    return light and small and len(how) == 1 and fusion.repeats < _MOST_REPEATS


def _is_whole_only_in_update(node: Node, readers: dict[Fusion, set[Use]]) -> bool:
    """Whether it adds a gradient's terms, and its one other reader takes only a slice of it."""
    if node.primitive is not add or not node.origin.is_backward or len(readers) != 2:
        return False
    others = [how for reader, how in readers.items() if not reader.updates]
    return len(others) == 1 and all(
        not use.repeated and any(isinstance(x.primitive, Slice) for x, _ in use.path)
        for use in others[0]
    )


def _may_rematerialise(use: Use) -> bool:
    """A pool and its winners would each redo it, in loops of their own."""
    return not use.repeated and not any(isinstance(x.primitive, Pooling) for x, _ in use.path)


def _operand_use(fusion: Fusion, node: Node, number: int, use: Use) -> Use:
    """How a fusion reads an operand of a node that it reads in this way."""
    primitive, operand = node.primitive, node.inputs[number]
    in_order = isinstance(primitive, Reduce)
    match primitive:
        case Reshape() if use.path:
            return use._replace(regrouped=use.regrouped | {len(use.path)})
        case Elementwise() | Reshape() | Broadcast():
            if surely_equal(node.type.size, operand.type.size):
                return use
            repeated, in_order = True, _stretches(operand.type.shape, node.type.shape)
        case Transpose() | Slice() | Reduce() | ArgReduce():
            repeated = False
        case _ if node is fusion.root and fusion.anchored:
            return _FROM_MEMORY
        case Movement():
            repeated = 2 * estimate(node.type.size) > 3 * estimate(operand.type.size)
        case Pooling() if not isinstance(primitive, Unpool):
            repeated = math.prod(primitive.taps) > math.prod(primitive.window.strides)
        case _:
            repeated = True
    path, repeated = (*use.path, (node, number)), use.repeated or repeated
    return Use(path, repeated, regrouped=use.regrouped, in_order=use.in_order and in_order)


def _stretches(small: Shape, large: Shape) -> bool:
    """Whether it is broadcast along the innermost axes only."""
    small = (1,) * (len(large) - len(small)) + small
    last = max((axis for axis, size in enumerate(small) if size > 1), default=0)
    return math.prod(small) == 1 or small[: last + 1] == large[: last + 1]
