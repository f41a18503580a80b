"""How a sharded run cuts each variable and each product, and why, in words."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from dataflow.ir.nodes import Computation, Node
from dataflow.primitives.base import Contraction
from dataflow.primitives.boundary import Read
from dataflow.primitives.indexing import Gather
from placement.sharding.communication import AllGather, Reduction
from placement.topology import Topology

_PIECES_NAMED = 8


class _Texts(NamedTuple):
    summed: str
    split: str


_BY_WEIGHTS = _Texts(
    "Tensor parallelism splits what it sums over, as the weights are split. Each device of a "
    "group makes one term, and the group adds them up.",
    "Tensor parallelism splits its result along axis {axis}, as the weights are split, so each "
    "device of a group makes its own piece.",
)
_BY_SIZE = _Texts(
    "What it sums over is split to fit in memory. Each device makes one term, and they are added.",
    "Its result is split along axis {axis}, so that the run's large tensors fit in memory.",
)


def sharding_reasons(
    whole: Computation,
    in_lanes: Computation,
    placed: Computation,
    topology: Topology,
    *,
    by_size: bool = False,
) -> dict[str, str]:
    """By the op's name. `in_lanes` has only the products split, and is `whole` if none is.

    Or else it has tensors split `by_size` alone.
    """
    texts = _BY_SIZE if by_size else _BY_WEIGHTS
    reasons = {} if in_lanes is whole else _of_lanes(whole, in_lanes, texts)
    pieces: defaultdict[str, list[Node]] = defaultdict(list)
    gathered = {x.origin.name for x in placed.nodes if isinstance(x.primitive, AllGather)}
    reads = (x.primitive for x in in_lanes.nodes if isinstance(x.primitive, Read))
    by_lanes = {read.variable for read in reads if read.region}
    whole_again = {x.origin.name for x in in_lanes.nodes if isinstance(x.primitive, AllGather)}
    for node in placed.nodes:
        if isinstance(node.primitive, Read):
            pieces[node.primitive.variable].append(node)
    for variable, nodes in pieces.items():
        op = nodes[0].origin.name
        if not (text := _stored(nodes, topology)):
            continue
        if variable in by_lanes and op not in whole_again:
            text += " Its work is split along that axis too, so no device holds it whole."
        elif op in gathered:
            text += " It is gathered just before each pass uses it, and then dropped."
        reasons[op] = text
    return reasons


def folded_reasons(
    whole: Computation, in_lanes: Computation, first: Computation, groups: int
) -> dict[str, str]:
    """The same, where only the `first` of some like groups has nodes."""
    reasons = {} if in_lanes is whole else _of_lanes(whole, in_lanes, _BY_WEIGHTS)
    gathered = {x.inputs[0] for x in first.nodes if isinstance(x.primitive, AllGather)}
    by_lanes = {x.primitive for x in in_lanes.nodes if isinstance(x.primitive, Read)}
    for node in first.nodes:
        if isinstance(read := node.primitive, Read) and read.region and read not in by_lanes:
            reasons[node.origin.name] = (
                f"It is stored in pieces along axis {read.region.axis}, which the {groups} groups "
                "of devices share equally, but for any remainder, which they all keep."
            ) + " It is gathered just before each pass uses it." * (node in gathered)
    return reasons


def _stored(reads: Sequence[Node], topology: Topology) -> str | None:
    regions = [
        (x.primitive.region, topology.short_name(x.device or 0))
        for x in reads
        if isinstance(x.primitive, Read) and x.primitive.region
    ]
    if not regions:
        is_single = len(reads) == 1 and len(topology.devices) > 1
        return "It is too small to cut, so one device keeps it." if is_single else None
    regions.sort(key=lambda pair: pair[0].start)
    listed = [f"{x.start}:{x.stop} on {device}" for x, device in regions[:_PIECES_NAMED]]
    listed += [f"and {len(regions) - len(listed)} more"] * (len(regions) > len(listed))
    axis = regions[0][0].axis
    return f"It is stored in pieces along axis {axis}, by the devices' memory: {', '.join(listed)}."


def _of_lanes(whole: Computation, in_lanes: Computation, texts: _Texts) -> dict[str, str]:
    summed = {x.origin.name for x in in_lanes.nodes if isinstance(x.primitive, Reduction)}
    pieces: defaultdict[tuple[str, type], list[Node]] = defaultdict(list)
    for node in in_lanes.nodes:
        pieces[node.origin.name, type(node.primitive)].append(node)
    reasons = {}
    for node in whole.nodes:
        op = node.origin.name
        own = pieces.get((op, type(node.primitive)), [])
        if not own or any(
            (x.type, x.operand_types) == (node.type, node.operand_types) for x in own
        ):
            continue
        lengths = zip(own[0].type.shape, node.type.shape, strict=False)
        axis = next((axis for axis, (part, size) in enumerate(lengths) if part != size), None)
        if axis is None and (op in summed or isinstance(node.primitive, Contraction | Gather)):
            reasons[op] = texts.summed
        elif axis is not None and op not in reasons:
            reasons[op] = texts.split.format(axis=axis)
    return reasons
