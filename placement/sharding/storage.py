"""Divides every variable among devices, by their memory.

A weight and its optimiser's state get one layout, so that the update needs no message. The batch
has no say, so state stays where it is when speeds or sizes change.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

from dataflow.core.shapes import TensorType
from dataflow.ir.control import Merge
from dataflow.ir.nodes import Computation, Node
from dataflow.primitives.boundary import Piece, Read, Write
from dataflow.primitives.elementwise import Elementwise
from dataflow.primitives.indexing import Scatter
from dataflow.support.symbolic.size import varies
from dataflow.support.union_find import DisjointSets
from placement.schedule.schedule import Home
from placement.sharding import ownership
from placement.sharding.layouts import Single, Split
from placement.sharding.propagation import Owner, Stored, stored_as

# Counters and random keys smaller than this stay on every device.
_LEAST_INTEGER_BYTES = 1 << 10
# Even a small variable is cut if it is more than this share of the state.
_FINEST_SHARE = 1 / 64


@dataclass(frozen=True)
class Holders:
    """The devices along one axis of the mesh. Each holder may be several devices."""

    memories: Sequence[float]
    # The holder that each device of the Session belongs to.
    of_device: Mapping[int, int]


def divided(
    computation: Computation,
    nodes: Sequence[Node],
    holders: Holders,
    homes: Mapping[str, Home],
    *,
    replicates: bool,
    but: Collection[Stored] = (),
) -> dict[Stored, Owner]:
    """Where the variables lie that these of its nodes use. Those with `homes` stay there.

    Unless it `replicates`, even a scalar has one owner, since unlike devices may round differently.
    """
    repetition = computation.repetition
    layers = repetition.variables if repetition else {}
    like = {names[-1]: names[0] for names in layers.values()}
    constants = repetition.constants if repetition else {}
    found: dict[Stored, Owner] = {}
    waiting: list[tuple[list[Stored], ownership.Holding]] = []
    for family in _families(nodes, like):
        accesses = {
            stored_as(access): access
            for node in family
            if isinstance(access := node.primitive, Read | Write)
            and access.variable not in constants
            and stored_as(access) not in but
        }
        type = family[0].type
        if not accesses or varies(type.size) or (replicates and _is_slight(type)):
            continue
        region = next(iter(accesses.values())).region
        settled = (
            _layout_at(homes[x.variable], holders, region)
            for x in accesses.values()
            if x.variable in homes
        )
        if owner := next(filter(None, settled), None):
            found |= dict.fromkeys(accesses, owner)
            continue
        count = sum(
            len(layers.get(x.variable, [0])) for x in accesses.values() if x.variable not in like
        )
        holding = ownership.Holding(
            type, max(count, 1) * type.nbytes, region.axis if region else None
        )
        waiting.append((list(accesses), holding))
    owners = ownership.owners([holding for _, holding in waiting], holders.memories, _FINEST_SHARE)
    for (keys, _), owner in zip(waiting, owners, strict=True):
        found |= dict.fromkeys(keys, owner)
    return found


def _is_slight(type: TensorType) -> bool:
    return type.size == 1 or (not type.dtype.is_floating and type.nbytes < _LEAST_INTEGER_BYTES)


def _families(nodes: Sequence[Node], like: Mapping[str, str]) -> list[list[Node]]:
    """The Reads and Writes of variables that are updated together, or are alike in equal layers."""
    sets, number = DisjointSets(len(nodes)), dict[Node, int]()
    first: dict[tuple[str, Piece | None], int] = {}
    for at, node in enumerate(nodes):
        primitive = node.primitive
        if isinstance(primitive, Read | Write):
            name = like.get(primitive.variable, primitive.variable)
            number[node] = at
            sets.join(first.setdefault((name, primitive.region), at), at)
        if isinstance(primitive, Elementwise | Scatter | Merge | Write):
            for x in node.inputs:
                if x in number and x.type.shape == node.type.shape:
                    sets.join(number[x], number.setdefault(node, at))
    families: dict[tuple[int, Piece | None], list[Node]] = {}
    for node, at in number.items():
        if isinstance(node.primitive, Read | Write):
            families.setdefault((sets.find(at), node.primitive.region), []).append(node)
    return list(families.values())


def _layout_at(home: Home, holders: Holders, region: Piece | None) -> Owner | None:
    """How the holders have the variable now, or that region, if each element is with just one."""
    copies = [copy for copy in home.copies if copy.device in holders.of_device]
    if len(own := {holders.of_device[copy.device] for copy in copies}) == 1:
        return Single(*own)
    pieces = [(x.region, holders.of_device[x.device]) for x in copies if x.region]
    if not pieces or len(pieces) < len(copies) or len({x.axis for x, _ in pieces}) > 1:
        return None
    pieces.sort(key=lambda pair: pair[0].start)
    first, last = pieces[0][0], pieces[-1][0]
    whole = region or Piece(first.axis, 0, first.length, first.length)
    runs = [[x for x, _ in run] for _, run in groupby(pieces, key=lambda pair: pair[1])]
    if (
        (first.axis, first.start, last.stop) != (whole.axis, whole.start, whole.stop)
        or any(a.stop != b.start for (a, _), (b, _) in pairwise(pieces))
        or len(runs) > len(own)
    ):
        return None
    bounds = (0, *(run[-1].stop - whole.start for run in runs))
    return Split(first.axis, bounds, tuple(dict.fromkeys(holder for _, holder in pieces)))
