"""Two devices that share the host's memory sum a large product in one buffer.

    direct:  each writes its term --> each reads both terms
    relay:   one writes its term --> the other adds its own, in place --> each reads the sum

That halves the memory that weight gradients take, and the bytes of them that an update reads. The
sum has the same bits. A device makes the products that it adds only when it would next wait anyway,
and the two take turns to go first, so that neither is idle.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import cycle, pairwise
from typing import NamedTuple

from dataflow.ir.nodes import Computation, Node
from dataflow.ir.regions import regions_of
from dataflow.ir.repetition import Repetition
from dataflow.primitives import elementwise
from dataflow.primitives.boundary import Fetch
from dataflow.primitives.movement import Reshape
from dataflow.support import switches
from dataflow.support.symbolic.size import estimate
from placement.fusion.kernel import Group
from placement.topology import Rates, Topology
from placement.work import arithmetic_seconds, outweighs_factors


class Relay(NamedTuple):
    """`total` is `first` plus `second`. It is made beside `second`, in the buffer of `first`."""

    first: Node
    second: Node
    total: Node


def relayed(computation: Computation, topology: Topology) -> tuple[Computation, list[Relay]]:
    """The same run, with relays in place of those direct exchanges that gain by it."""
    if not all(map(switches.enabled, ("relays", "fusion", "zero_copy"))):
        return computation, []
    if not (exchanges := _exchanges(computation, topology)):
        return computation, []
    order: list[Node] = []
    relays: list[Relay] = []
    for stretch in _stretches(computation.nodes):
        within = set(stretch)
        pairs = [
            exchanges[x] for x in stretch if x in exchanges and exchanges[x][0].second in within
        ]
        chosen = _worthwhile(_in_turn(pairs, computation.repetition), stretch, topology)
        order += _reordered(stretch, chosen)
        relays += chosen
    stands_for = {
        either.total: relay.total
        for relay in relays
        for either in exchanges.get(relay.first) or exchanges[relay.second]
    }
    new: dict[Node, Node] = {}
    for node in order:
        if node not in new and stands_for.get(node, node) is node:
            new[node] = replace(node, inputs=tuple(new[stands_for.get(x, x)] for x in node.inputs))
    return computation.with_nodes(new.values()), [Relay(*map(new.__getitem__, x)) for x in relays]


def with_epilogues(groups: Sequence[Group], relays: Sequence[Relay]) -> list[Group]:
    """Each second product takes in its sum. Fusion never lets a product wait for a message."""
    alone = {group.nodes[-1]: group for group in groups if group.outputs == group.nodes[-1:]}
    replaced: dict[Group, Group | None] = {}
    for first, second, total in relays:
        product, addition = alone.get(second), alone.get(total)
        if product and addition and addition.nodes == (total,):
            inputs, nodes = (*product.inputs, first), (*product.nodes, total)
            replaced[product] = None
            replaced[addition] = Group(product.device, inputs, nodes, (total,), frozenset([first]))
    return [kept for group in groups if (kept := replaced.get(group, group))]


def _exchanges(computation: Computation, topology: Topology) -> dict[Node, tuple[Relay, Relay]]:
    """By its first term, each direct exchange that could be a relay, as one in either direction."""
    # A product that is put off keeps its factors, which must not cost more memory than it saves.
    products = set(filter(outweighs_factors, computation.nodes))
    if len({node.device for node in products}) < 2:
        return {}
    products -= regions_of(computation.nodes).keys()
    consumers, found = computation.consumers(), {}
    for node in computation.nodes:
        if node.primitive is not elementwise.add or not products.issuperset(node.inputs):
            continue
        one, other = node.inputs
        sums = {x.device: x for x in consumers[one] if x.primitive is elementwise.add}
        if (
            consumers[one] == consumers[other] == list(sums.values())
            and len(sums) == 2
            and sums.keys() == {one.device, other.device}
            and all(_stays(x, consumers) for x in sums.values())
            and (one.origin, one.type) == (other.origin, other.type)
            and other not in found
            and _share_memory(node.inputs, topology)
        ):
            found[one] = Relay(one, other, sums[other.device]), Relay(other, one, sums[one.device])
    return found


def _stays(node: Node, consumers: Mapping[Node, Sequence[Node]]) -> bool:
    """Whether its own device works on it and no other does, be it through reshapes.

    Those share its buffer. A sum that is only fetched needs no edge, so it has none to take over.
    """
    readers = list(consumers[node])
    for reader in readers:
        if isinstance(reader.primitive, Reshape):
            readers += consumers[reader]
    is_used = not all(isinstance(reader.primitive, Fetch | Reshape) for reader in readers)
    return is_used and all(reader.device == node.device for reader in readers)


def _share_memory(nodes: Sequence[Node], topology: Topology) -> bool:
    devices = [topology.devices[node.device or 0] for node in nodes]
    return all(x.uses_host_memory and x.name.task == devices[0].name.task for x in devices)


def _stretches(nodes: Sequence[Node]) -> Iterator[Sequence[Node]]:
    """The nodes, cut before each that waits for another device."""
    waits = (n for n, node in enumerate(nodes) if any(x.device != node.device for x in node.inputs))
    return (nodes[start:stop] for start, stop in pairwise([0, *waits, len(nodes)]))


def _in_turn(pairs: Sequence[tuple[Relay, Relay]], repetition: Repetition | None) -> list[Relay]:
    """Relays in turn each way. Each of the equal layers begins again, so that they repeat."""
    turns: dict[int | None, Iterator[int]] = defaultdict(lambda: cycle((0, 1)))
    layers = (repetition.end_of(one.first) if repetition else None for one, _ in pairs)
    return [pair[next(turns[layer])] for pair, layer in zip(pairs, layers, strict=True)]


def _worthwhile(offered: list[Relay], stretch: Sequence[Node], topology: Topology) -> list[Relay]:
    """All but the last few, if those would be waited for."""
    for count in range(len(offered), 0, -1):
        relays = offered[:count]
        saved = sum(
            estimate(x.total.type.nbytes) / _rates(x.total, topology).bytes_per_second
            for x in relays
        )
        if _idle_seconds(stretch, relays, topology) < saved:
            return relays
    return []


def _reordered(stretch: Sequence[Node], relays: Sequence[Relay]) -> list[Node]:
    """With first terms as early as their factors allow, and the rest of each relay at the end."""
    position: dict[Node, float] = {node: number for number, node in enumerate(stretch)}
    for first, second, _ in relays:
        position[first] = max(position.get(x, -1) for x in first.inputs) + 0.5
        del position[second]
    return [*sorted(position, key=position.__getitem__), *(x for each in relays for x in each[1:])]


def _idle_seconds(stretch: Sequence[Node], relays: Sequence[Relay], topology: Topology) -> float:
    """How much later the devices end for waiting, if they would else end together."""
    order, awaited = _reordered(stretch, relays), {x.second: x.first for x in relays}
    seconds = {node: arithmetic_seconds(node, _rates(node, topology)) for node in order}
    clock: dict[int | None, float] = defaultdict(float)
    for node in order:
        clock[node.device] -= seconds[node]
    made: dict[Node, float] = {}
    for node in order:
        if node in awaited:
            clock[node.device] = max(clock[node.device], made[awaited[node]])
        clock[node.device] = made[node] = clock[node.device] + seconds[node]
    return max(clock.values())


def _rates(node: Node, topology: Topology) -> Rates:
    return topology.devices[node.device or 0].rates
