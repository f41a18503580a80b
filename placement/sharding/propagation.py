"""Sharding propagation: chooses how each node is spread over the devices.

    feeds, split by rows --> each primitive's rule carries the split forward --> partial sums
    updates with an owner <-- the owner's layout is carried back from each Write <----'

The batch is followed first, with every variable whole. That leaves the *late* nodes, on which no
work on the batch depends: the optimiser's, above all. They then follow the variables that they
update. Along a mesh's other axis, some tensors' splits are given, and are carried forward in the
batch's place. The method is GSPMD's (Xu et al., 2021), with uneven splits.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from dataflow import dtypes
from dataflow.ir.builder import Builder
from dataflow.ir.control import Merge
from dataflow.ir.nodes import Computation, Node
from dataflow.primitives import elementwise
from dataflow.primitives.base import Sharding
from dataflow.primitives.boundary import Feed, Piece, Read, Write
from dataflow.primitives.indexing import Gather, Scatter, ScatterAdd
from dataflow.primitives.movement import Transpose
from dataflow.primitives.reduction import Reduce
from dataflow.primitives.sources import Constant
from dataflow.support.symbolic.size import estimate, varies
from placement.sharding.layouts import WHOLE, Layout, Partial, Place, Single, Split, Whole
from placement.sharding.lookups import piece_of_lookup, piece_of_table, shardings_of
from placement.sharding.loops import CarriedLayouts
from placement.sharding.row_updates import scatters_of

Owner = Single | Split
# A variable's name, or that and the piece of it that another axis of the mesh has left.
Stored = str | tuple[str, Piece]
# A core reads half of this many bytes in the time that it takes to send and merge their sum.
_LEAST_DIVIDED = 512 << 10


def stored_as(access: Read | Write) -> Stored:
    return (access.variable, access.region) if access.region else access.variable


@dataclass(frozen=True)
class NodeSharding:
    """The layouts in which a node takes its operands and gives its result."""

    operands: tuple[Split | Whole | Partial, ...]
    result: Layout
    # One of the splits, if it runs in pieces. They all have their pieces in the same places.
    cut: Split | None = None

    @property
    def places(self) -> dict[int, Place]:
        """Where each piece or term is computed, if it runs in pieces."""
        cut = self.cut or self.result
        assert isinstance(cut, Split)
        return cut.places

    def emit_piece(self, emit: Builder, node: Node, piece: int, *operands: Node) -> Node:
        """One piece or term of the node, from its operands' pieces."""
        primitive, result = node.primitive, self.result
        if isinstance(result, Split):
            if isinstance(primitive, ScatterAdd) and result.axis == primitive.axis:
                return piece_of_table(emit, primitive, result, piece, *operands)
            return emit(result.primitive(node, piece), *operands)
        if isinstance(primitive, Gather) and isinstance(table := self.operands[0], Split):
            return piece_of_lookup(emit, primitive, table, piece, *operands)
        return emit(primitive, *operands)

    @classmethod
    def unsplit(cls, node: Node, result: Layout) -> NodeSharding:
        return cls((WHOLE,) * len(node.inputs), result)

    @classmethod
    def giving(cls, node: Node, split: Split) -> NodeSharding | None:
        """The sharding that computes just these pieces of the node, if it has one."""
        for rule in shardings_of(node):
            if rule.result == split.axis and (sharding := sized(node, rule, split)):
                return sharding
        return None


class Propagation:
    """`feeds` splits the batch, by the feed's number. `confined` gives ops their one device.

    In place of the batch, `given` may split weights and other nodes, for tensor parallelism. Or
    `fixed` may give some nodes' shardings outright. The nodes that are set `apart` do not follow
    the batch: each is on one device, or else follows the variables.
    """

    def __init__(
        self,
        computation: Computation,
        feeds: Mapping[int, Split],
        confined: Mapping[str, int],
        given: Mapping[Node, Split] | None = None,
        fixed: Mapping[Node, NodeSharding] | None = None,
        *,
        apart: Mapping[Node, Single | Whole] | None = None,
        first: int | None = None,
    ) -> None:
        self.fixed, self.apart = fixed or {}, apart or {}
        self.given = given or {
            node: x.result for node, x in self.fixed.items() if isinstance(x.result, Split)
        }
        self.nodes = computation.nodes
        self.consumers = computation.consumers()
        self.of: dict[Node, NodeSharding] = {}
        # Partials that are combined straight into their owner's layout.
        self.landings: dict[Node, Owner] = {}
        # Writes for which the owner computes only some rows, which each replica puts in place.
        self.by_rows: set[Node] = set()
        self._batch = next((split.devices for split in feeds.values()), (0,))
        # The device for what any one may do.
        self.first = self._batch[0] if first is None else first
        # Split nodes that a device computes again to have them whole, and does not gather.
        self.redone: Collection[Node] = ()
        carried = CarriedLayouts(self.consumers, self.of)
        self._follow_batch(feeds, confined, carried)
        while carried.need_another_pass():
            self._follow_batch(feeds, confined, carried)
        self.late: set[Node] = set()
        for node in reversed(self.nodes):
            # What a loop carries keeps its layout, so nothing in the loop can follow a variable.
            if node.primitive.closes_cycle and not isinstance(self.of[node].result, Partial):
                continue
            if all(x in self.late and not self._is_batch_work(x) for x in self.consumers[node]):
                self.late.add(node)
        # The sums over the batch that the backward pass makes for the optimiser alone.
        shared = _standing_in_for_the_model(computation)
        self.gradients = {x for x in self.late if self._is_gradient(x, shared)}

    def layout(self, node: Node) -> Layout:
        """As its readers find it."""
        return self.landings.get(node) or self.of[node].result

    def is_free(self, node: Node) -> bool:
        """Whether neither the batch nor a constraint has a say in where it runs."""
        return node in self.late and self.of[node].result == WHOLE

    def is_fed(self, node: Node) -> bool:
        """Whether the driver can give any piece of it straight to a device.

        A feed's region has one axis, which tensor parallelism leaves to the batch.
        """
        is_free = bool(self.fixed or not self.given) and not isinstance(self.layout(node), Single)
        return is_free and isinstance(node.primitive, Feed)

    def is_resharded(self, node: Node) -> bool:
        """Whether its other splits are made straight from its pieces."""
        return node in self.fixed and isinstance(self.layout(node), Split)

    def follow_variables(
        self, stored: Mapping[Stored, Owner], updated: Mapping[Stored, Owner]
    ) -> None:
        """`stored` says where variables lie, and `updated` who computes their new values."""
        owners = self._owners(stored, updated)
        for node in self.nodes:
            primitive, sharding, owner = node.primitive, self.of[node], owners.get(node)
            if isinstance(primitive, Read | Write):
                if sharding.result == WHOLE and (home := stored.get(stored_as(primitive))):
                    self.of[node] = NodeSharding.unsplit(node, home)
            elif isinstance(sharding.result, Partial) and owner:
                self.landings[node] = owner
            elif self.is_free(node) and node.inputs and not primitive.effect:
                owned = _under(node, owner) if owner else None
                self.of[node] = owned or self._following(node) or self._beside(node) or sharding

    def look_up_in_place(self, stored: Mapping[Stored, Owner]) -> None:
        """A table that is only looked up is not gathered, if its owners can send fewer bytes."""
        for node in self.nodes:
            home = self.table_of(node, stored)
            if isinstance(home, Split) and isinstance(self.of[node].result, Split):
                sent = estimate(node.type.nbytes) * len(home.places)
                if sent < node.inputs[0].type.nbytes:
                    self.look_up_at(node, home)

    def table_of(self, node: Node, stored: Mapping[Stored, Owner]) -> Owner | None:
        """For a lookup that its table's owners could answer, with no other need of it: those."""
        if not isinstance(gather := node.primitive, Gather):
            return None
        table = node.inputs[0]
        home = stored.get(stored_as(table.primitive)) if isinstance(table.primitive, Read) else None
        if isinstance(home, Split) and (home.axis != gather.axis or node.type.dtype is dtypes.bool):
            return None
        others = (x for x in self.consumers[table] if not isinstance(x.primitive, Gather))
        return (
            home if self.layout(table) in (WHOLE, home) and self.late.issuperset(others) else None
        )

    def look_up_at(self, node: Node, home: Owner) -> None:
        """Sizes are fixed, so each owner answers for every index, with zeros for others' rows."""
        if isinstance(home, Single):
            self.of[node] = NodeSharding.unsplit(node, home)
            return
        if isinstance(rows := self.of[node].result, Single | Split):
            self.landings[node] = rows
        terms = Partial(elementwise.add, tuple(home.places.values()))
        self.of[node] = NodeSharding((home, WHOLE), terms, home)

    def divide_sums(self, count: int) -> None:
        """Each device reduces one slice of a large whole value, as for a gradient's norm."""
        for node in self.nodes:
            if not (isinstance(node.primitive, Reduce) and self.is_free(node)):
                continue
            (whole,) = node.inputs
            if varies(whole.type.size) or node.type.size != 1 or whole.type.nbytes < _LEAST_DIVIDED:
                continue
            shape = whole.type.shape
            axis = next((axis for axis, size in enumerate(shape) if size >= count), None)
            if axis is None or not isinstance(self.layout(whole), Whole | Partial):
                continue
            split = Split.by_weights(axis, shape[axis], [1] * count)
            partial = Partial(node.primitive.combine, tuple(split.places.values()))
            self.of[node] = NodeSharding((split,), partial, split)
            self._divide_operands(node)

    def _divide_operands(self, node: Node) -> None:
        """What only this node reads is made in the pieces that it takes."""
        readers = [node]
        for reader in readers:
            for x, layout in zip(reader.inputs, self.of[reader].operands, strict=True):
                if (
                    isinstance(layout, Split)
                    and isinstance(x.primitive, elementwise.Elementwise)
                    and self.is_free(x)
                    and set(self.consumers[x]) == {reader}
                    and (sharding := NodeSharding.giving(x, layout))
                ):
                    self.of[x] = sharding
                    readers.append(x)

    def _follow_batch(
        self, feeds: Mapping[int, Split], confined: Mapping[str, int], carried: CarriedLayouts
    ) -> None:
        for node in self.nodes:
            primitive = node.primitive
            if (device := confined.get(node.origin.name)) is not None:
                self.of[node] = NodeSharding.unsplit(node, Single(device))
            elif layout := self.apart.get(node):
                self.of[node] = NodeSharding.unsplit(node, layout)
            elif isinstance(primitive, Feed) and primitive.index in feeds:
                self.of[node] = NodeSharding((), feeds[primitive.index])
            elif choice := carried.choice(node):
                self.of[node] = NodeSharding(*choice)
            elif node in self.fixed:
                self.of[node] = self.fixed[node]
            elif (split := self.given.get(node)) and isinstance(primitive, Read | Constant):
                self.of[node] = NodeSharding((), split)
            else:
                asked = NodeSharding.giving(node, split) if split else None
                self.of[node] = asked or self._following(node) or self._unsplit(node)

    def _owners(
        self, stored: Mapping[Stored, Owner], updated: Mapping[Stored, Owner]
    ) -> dict[Node, Owner]:
        of_variable = {**stored, **updated}
        owners: dict[Node, Owner] = {}
        everywhere: set[Node] = set()
        for node in self.nodes:
            if isinstance(write := node.primitive, Write) and stored_as(write) not in stored:
                scatters, owner = scatters_of(node), updated.get(write.variable)
                if scatters and isinstance(owner, Single) and all(map(self._only_puts, scatters)):
                    given = (x for scatter in scatters for x in scatter.inputs[1:])
                    owners |= dict.fromkeys(given, owner)
                    everywhere.update(scatters)
                    self.by_rows.add(node)
        for node in reversed(self.nodes) if of_variable else ():
            if not self.is_free(node):
                continue
            wanted: list[Layout | None] = []
            if isinstance(node.primitive, Write):
                wanted = [of_variable.get(stored_as(node.primitive))]
            elif isinstance(owner := owners.get(node), Single):
                # A scalar, such as the rate or a global norm, is shared with other owners.
                wanted = [
                    owner if min(x.type.size, node.type.size) > 1 else None for x in node.inputs
                ]
            elif owner and (sharding := NodeSharding.giving(node, owner)):
                wanted = list(sharding.operands)
            for operand, layout in zip(node.inputs, wanted, strict=False):
                follows = operand in self.late and operand not in everywhere
                if follows and isinstance(layout, Single | Split):
                    owners.setdefault(operand, layout)
        return owners

    def _is_batch_work(self, node: Node) -> bool:
        return self.of[node].cut is not None or isinstance(self.apart.get(node), Single)

    def _only_puts(self, scatter: Node) -> bool:
        """Whether it puts in place rows that can each come from one device."""
        given = scatter.inputs[1:]
        once = (self.is_free(x) or isinstance(self.layout(x), Single | Split) for x in given)
        return scatter.primitive == Scatter() and self.is_free(scatter) and all(once)

    def _is_gradient(self, node: Node, shared: set[str]) -> bool:
        if not isinstance(self.of[node].result, Partial):
            return False
        origins = [node.origin]
        while self.of[node].cut is None:
            node = node.inputs[0]
            origins.append(node.origin)
        return any(x.is_backward for x in origins) and shared.isdisjoint(x.name for x in origins)

    def _unsplit(self, node: Node) -> NodeSharding:
        is_once = node.primitive.host_only and not isinstance(node.primitive, Merge)
        return NodeSharding.unsplit(node, Single(self.first) if is_once else WHOLE)

    def _beside(self, node: Node) -> NodeSharding | None:
        """On the one device that has its large operands."""
        layouts = {self.layout(x) for x in node.inputs if x.type.size > 1}
        if len(layouts) == 1 and isinstance(layout := layouts.pop(), Single):
            return NodeSharding.unsplit(node, layout)
        return None

    def _following(self, node: Node) -> NodeSharding | None:
        if self._stays_partial(node):
            partial = self.of[node.inputs[0]].result
            assert isinstance(partial, Partial)
            return NodeSharding((partial,) * len(node.inputs), partial)
        return min(self._in_pieces(node), key=lambda x: self._bytes_moved(node, x), default=None)

    def _stays_partial(self, node: Node) -> bool:
        """Whether it can work on each term, so that one all-reduce serves for several."""
        if not node.inputs or not (node.primitive.moves_only or node.primitive is elementwise.add):
            return False
        first = self.layout(node.inputs[0])
        return (
            isinstance(first, Partial)
            and first.combine is elementwise.add
            and estimate(node.type.size - sum(x.type.size for x in node.inputs)) <= 0
            and all(self.layout(x) == first and self.consumers[x] == [node] for x in node.inputs)
            # Of the sum, a transpose joins its reader's kernel. Of a term, it is a pass of its own.
            and (not isinstance(node.primitive, Transpose) or self._is_added(node))
        )

    def _is_added(self, node: Node) -> bool:
        """Whether it is only moved about, and then added to another value."""
        while node.primitive.moves_only and len(self.consumers[node]) == 1:
            (node,) = self.consumers[node]
        return node.primitive is elementwise.add

    def _in_pieces(self, node: Node) -> Iterator[NodeSharding]:
        """The node's shardings that leave some operand split as it is."""
        splits = [
            (position, layout)
            for position, operand in enumerate(node.inputs)
            if isinstance(layout := self.layout(operand), Split)
            and not (node in self.apart and layout.devices == self._batch)
        ]
        if not splits:
            return
        rules = node.primitive.shardings(node.type, *node.operand_types)
        # To take rows of the batch, it is cheaper to gather the batch than to add up zeros.
        if self.given or isinstance(node.inputs[0].primitive, Read):
            rules = shardings_of(node)
        for rule in rules:
            for position, split in splits:
                if rule.operands[position] == split.axis and (sharding := sized(node, rule, split)):
                    yield sharding

    def _bytes_moved(self, node: Node, sharding: NodeSharding) -> tuple[int, int]:
        """First those whose split was given, as a weight's is so that no device holds it whole."""
        moved = [
            operand
            for operand, needed in zip(node.inputs, sharding.operands, strict=True)
            if isinstance(layout := self.layout(operand), Split)
            and layout != needed
            and not isinstance(operand.primitive, Feed)
        ]
        given = sum(estimate(x.type.nbytes) for x in moved if x in self.given)
        return given, sum(estimate(x.type.nbytes) for x in moved)


def _standing_in_for_the_model(computation: Computation) -> set[str]:
    """The ops whose nodes also serve an op that owes nothing to a gradient, such as a metric."""
    derived: set[str] = set()
    shared: set[str] = set()
    for name, op in computation.ops.items():
        if op.origin.is_backward or not derived.isdisjoint(op.inputs):
            derived.add(name)
            continue
        stand_in = computation.aliases.get(name)
        while stand_in is not None and stand_in not in shared:
            shared.add(stand_in)
            stand_in = computation.aliases.get(stand_in)
    return shared


def _under(node: Node, owner: Owner) -> NodeSharding | None:
    return (
        NodeSharding.unsplit(node, owner)
        if isinstance(owner, Single)
        else NodeSharding.giving(node, owner)
    )


def sized(node: Node, rule: Sharding, cut: Split) -> NodeSharding | None:
    """The rule with each of its axes cut as `cut` is, unless one cannot be cut there."""
    operands: list[Split | Whole] = []
    for operand, axis in zip(node.inputs, rule.operands, strict=True):
        layout = WHOLE if axis is None else cut.carried_to(axis, operand.type.shape[axis])
        if layout is None:
            return None
        operands.append(layout)
    if not isinstance(rule.result, int):
        return NodeSharding(tuple(operands), Partial(rule.result, tuple(cut.places.values())), cut)
    result = cut.carried_to(rule.result, node.type.shape[rule.result])
    return NodeSharding(tuple(operands), result, cut) if result else None
