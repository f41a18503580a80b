"""Multi-output fusion: sets of fusions that share a kernel, and the three rules that merge them."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from dataflow.ir.nodes import Node
from dataflow.primitives.indexing import Gather
from dataflow.primitives.pooling import Pooling
from dataflow.primitives.reduction import ArgReduce, Reduce
from dataflow.support.symbolic.size import estimate
from placement.fusion.kernel import CONTRACTIONS
from placement.fusion.producers import MOST_OPERANDS, Access, Fusion, is_given

_MOST_OUTPUTS = 16
# Each takes registers on a CPU, and local memory on a GPU.
_MOST_REDUCTIONS = 8
# One core or work-group passes over each row, so rows longer than this must be many.
_LONG_ROW, _MANY_ROWS = 1 << 14, 64


@dataclass(eq=False)
class MultiOutput:
    fusions: list[Fusion]
    time: float
    reads: dict[Node, Access]  # as in a Fusion, less its own roots
    anchors: list[Node] = field(init=False)
    sizes: set[int] = field(init=False)  # those of its roots
    frames: set[tuple[int, int] | None] = field(init=False)  # its anchors' rows and lengths

    def __post_init__(self) -> None:
        self.anchors = [fusion.root for fusion in self.fusions if fusion.anchored]
        self.sizes = {fusion.root.type.size for fusion in self.fusions}
        self.frames = set(map(_rows_and_length, self.anchors))

    @property
    def awaited(self) -> set[Node]:
        """What it needs from other devices. Waiting for that must not hold up other work."""
        device = self.fusions[0].root.device
        return {value for value in self.reads if value.device != device and not is_given(value)}

    def holds(self, *kinds: type) -> bool:
        return any(isinstance(x.primitive, kinds) for fusion in self.fusions for x in fusion.nodes)


def fit_together(first: MultiOutput, second: MultiOutput) -> bool:
    """What every kind of merge needs."""
    fusions = first.fusions + second.fusions
    settings = {
        (r.root.device, r.root.microbatch, r.root.origin.recomputed, r.updates) for r in fusions
    }
    if len(settings) > 1 or len(fusions) > _MOST_OUTPUTS:
        return False
    if len(first.anchors + second.anchors) > _MOST_REDUCTIONS:
        return False
    if sum(fusion.operands for fusion in fusions) <= MOST_OPERANDS:
        return True
    # Fusions may share nodes. The first sum bounds the parameters, and the second the text.
    nodes = {node for fusion in fusions for node in fusion.nodes}
    return (
        sum(len(node.inputs) for node in nodes) <= MOST_OPERANDS
        and sum(fusion.operands for fusion in fusions) <= 3 * MOST_OPERANDS
    )


def by_element(first: MultiOutput, second: MultiOutput) -> bool:
    """Further outputs of one loop, or the epilogue of a reduction or a contraction."""
    if not _same_size(first, second) or _access(first, second) < Access.ALIGNED:
        return False
    if not first.anchors and not second.anchors:
        return True
    anchored, epilogue = (first, second) if first.anchors else (second, first)
    return isinstance(anchored.anchors[0].primitive, (*CONTRACTIONS, Reduce, ArgReduce)) and not (
        epilogue.anchors or epilogue.awaited or epilogue.holds(Gather, Pooling)
    )


def by_row(first: MultiOutput, second: MultiOutput) -> bool:
    """Reductions of the same rows, with work on those rows' elements and on their results."""
    frames = first.frames | second.frames
    if len(frames) != 1 or (frame := frames.pop()) is None:
        return False
    rows, length = frame
    return (
        first.sizes | second.sizes <= {rows, rows * length}
        and (estimate(length) <= _LONG_ROW or estimate(rows) >= _MANY_ROWS)
        and _access(first, second) >= Access.IN_ORDER
        and first.awaited == second.awaited
        and not (first.holds(Pooling) or second.holds(Pooling))
    )


def side_by_side(first: MultiOutput, second: MultiOutput) -> bool:
    """Reductions over the same axes, neither of which needs the other."""
    anchors = first.anchors + second.anchors
    return (
        _access(first, second) is Access.ALIGNED
        and all(isinstance(anchor.primitive, Reduce) for anchor in anchors)
        and len({(anchor.type, anchor.operand_types) for anchor in anchors}) == 1
        and _same_size(first, second)
        and first.awaited == second.awaited
    )


def _access(first: MultiOutput, second: MultiOutput) -> Access:
    """The least orderly access by either to a root of the other."""
    pairs = (first, second), (second, first)
    return min([a.reads.get(x.root, Access.ALIGNED) for a, b in pairs for x in b.fusions])


def _same_size(first: MultiOutput, second: MultiOutput) -> bool:
    return len(first.sizes | second.sizes) == 1


def _rows_and_length(anchor: Node) -> tuple[int, int] | None:
    """Those of a reduction of the innermost axes."""
    if not isinstance(anchor.primitive, Reduce) or not anchor.primitive.axes:
        return None
    (operand,) = anchor.operand_types
    length = math.prod(operand.shape[min(anchor.primitive.axes) :])
    return (anchor.type.size, length) if 1 < length == operand.size // anchor.type.size else None
