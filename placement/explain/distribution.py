"""How a strategy spread each tensor, and the collectives that join the parts.

Both are read from the placed nodes, so they tell what will run, under any strategy.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dataflow.ir.nodes import Computation, Node
from dataflow.primitives import elementwise
from dataflow.primitives.boundary import Read
from dataflow.primitives.elementwise import Cast
from dataflow.primitives.movement import Concat, Movement, Reshape
from placement.placer.grouping import is_local


def shardings(whole: Computation, placed: Computation) -> Iterator[tuple[str, dict[str, Any]]]:
    """For each op whose value is not simply in one place, how it is made."""
    value_of, pieces = _value_numbers(placed.nodes), _values_by_op(placed)
    for op, nodes in _values_by_op(whole).items():
        # Its last node may be a second result, or its value before a reshape that was saved.
        shape = own.type.shape if (own := whole.ops.get(op)) and own.type else None
        at = max((at for at, x in enumerate(nodes) if x.type.shape == shape), default=None)
        nodes = nodes if at is None else nodes[: at + 1]
        result, made = nodes[-1], _counterparts(nodes, pieces.get(op, ()))
        if len(made) < 2:
            continue
        shapes = list(dict.fromkeys(x.type.shape for x in made))
        sizes = enumerate(zip(result.type.shape, *shapes, strict=True))
        axes = [axis for axis, each in sizes if len(set(each)) > 1]
        distinct = len({value_of[x] for x in made})
        yield op, {
            "kind": "split" if axes else "partial" if distinct > 1 else "replicated",
            "axes": [] if at is None else axes,
            "shapes": [] if at is None else [list(shape) for shape in shapes],
            "parts": distinct,
            "microbatches": len({x.microbatch for x in made} - {None}) or 1,
        }  # fmt: skip


def _values_by_op(computation: Computation) -> dict[str, list[Node]]:
    nodes: dict[str, list[Node]] = defaultdict(list)
    for node in computation.nodes:
        if not node.primitive.effect:
            nodes[node.origin.name].append(node)
    return nodes


def _counterparts(nodes: Sequence[Node], pieces: Sequence[Node]) -> list[Node]:
    """What stands for the last of an op's nodes in each place. Collectives' nodes come later."""
    result = nodes[-1]

    def is_alike(node: Node) -> bool:
        kinds = ((type(x.primitive), x.type.dtype, x.type.rank) for x in (node, result))
        return len(set(kinds)) == 1

    places: dict[Hashable, list[Node]] = defaultdict(list)
    for node in filter(is_alike, pieces):
        places[node.device, node.microbatch].append(node)
    count = sum(map(is_alike, nodes))
    return [each[:count][-1] for each in places.values()]


def _value_numbers(nodes: Sequence[Node]) -> dict[Node, int]:
    """Equal for nodes that compute the same from the same, on whichever devices."""
    numbers: dict[Hashable, int] = {}
    of: dict[Node, int] = {}
    for node in nodes:
        if node.primitive is elementwise.copy:
            of[node] = of[node.inputs[0]]
        else:
            key = node.primitive, *map(of.__getitem__, node.inputs)
            of[node] = numbers.setdefault(key, len(numbers))
    return of


@dataclass(eq=False)
class Collective:
    """Its nodes, and so its kernels, bear the name of `op`."""

    op: str
    members: list[tuple[str, int]] = field(default_factory=list)  # with their bytes
    sums: list[Node] = field(default_factory=list)
    gathered: Node | None = None
    shares_sum: bool = False  # several devices end with the same sum
    # The op and the bytes of each kind of message, and the bytes of what is made of a bucket.
    messages: set[tuple[str, int]] = field(default_factory=set)
    values: set[int] = field(default_factory=set)

    @property
    def summed_on(self) -> list[int]:
        return sorted({node.device or 0 for node in self.sums})

    @property
    def kind(self) -> str:
        if not self.sums:
            return "all_gather"
        if self.shares_sum:
            return "all_reduce"
        return "reduce_scatter" if len(self.summed_on) > 1 else "reduce"


def collectives(whole: Computation, placed: Computation) -> list[Collective]:
    wholes, readers = _values_by_op(whole), placed.consumers()
    found: dict[Hashable, Collective] = {}
    bucket_of: dict[Node, Collective] = {}
    summed: set[Node] = set()
    for node in placed.nodes:
        op = node.origin.name
        own = [x for x in node.inputs if x.origin.name == op]
        if bucket := next((bucket_of[x] for x in own if x in bucket_of), None):
            bucket_of[node] = bucket
        elif members := _members(node, wholes):
            # Each device packs its own terms, and all of those are one bucket.
            bucket_of[node] = found.setdefault(tuple(members), Collective(op, members))
        if node in bucket_of:
            bucket_of[node].values.add(node.type.nbytes)
        if any(x in summed or (x.device != node.device and _combines(x, node)) for x in own):
            summed.add(node)
        others = [x for x in readers[node] if x.device != node.device]
        if not others or is_local(node) or op not in wholes:
            continue
        adders = [x for x in readers[node] if _combines(node, x)]
        sums = [x for x in adders if x.device != node.device]
        # A product may both gather its cast weights and sum its terms.
        key = op, node in summed or bool(sums)
        collective = bucket_of.get(node) or found.setdefault(key, Collective(op))
        collective.sums += sums
        collective.shares_sum |= len({x.device for x in adders}) > 1 if sums else node in summed
        collective.messages |= {(x.origin.name, x.type.nbytes) for x in _views(node)}
        for x in others:
            if isinstance(x.primitive, Concat) and x.origin.name == op:
                collective.gathered = x
    for collective in found.values():
        if collective.sums and not collective.members:
            piece, nodes = collective.sums[-1].type.size, wholes[collective.op]
            larger = [x for x in nodes if x.type.size >= piece]
            alike = [x for x in nodes if x.type.size == piece]
            collective.members = [(collective.op, (alike or larger or nodes)[-1].type.nbytes)]
        elif collective.gathered and not collective.members:
            collective.members = [_source(collective.gathered)]
    return [x for x in found.values() if x.sums or (x.gathered and len(x.members) == 1)]


def _views(node: Node) -> Iterator[Node]:
    """A reshape may travel as the tensor that it is a view of."""
    yield node
    while isinstance(node.primitive, Reshape):
        yield (node := node.inputs[0])


def _combines(value: Node, reader: Node) -> bool:
    primitive = reader.primitive
    moves = isinstance(primitive, Movement) or primitive is elementwise.copy or primitive.effect
    is_cast = isinstance(primitive, Cast) and reader.type.nbytes < value.type.nbytes
    return reader.origin.name == value.origin.name and not (moves or is_cast)


def _source(gathered: Node) -> tuple[str, int]:
    """A weight's cast bears the name of the product that reads it, so this looks through that."""
    piece = gathered.inputs[0]
    while piece.primitive is elementwise.copy or isinstance(piece.primitive, Cast):
        (piece,) = piece.inputs
    named = piece if isinstance(piece.primitive, Read) else gathered
    return named.origin.name, gathered.type.nbytes


def _members(node: Node, wholes: Mapping[str, Sequence[Node]]) -> list[tuple[str, int]]:
    """A bucket is a concatenation of several ops' values on one device, which no op asked for."""
    if not isinstance(node.primitive, Concat) or any(x.device != node.device for x in node.inputs):
        return []
    if any(isinstance(x.primitive, Concat) for x in wholes.get(node.origin.name, ())):
        return []
    terms = [x.inputs[0] if isinstance(x.primitive, Reshape) else x for x in node.inputs]
    members = [(x.origin.name, x.type.nbytes) for x in terms]
    return members if node.type.rank == 1 and len(dict(members)) > 1 else []
