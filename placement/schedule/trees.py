"""The tree by which one party's word reaches many devices, and their answers come back.

    root --> the first device of some hosts --> those of the other hosts --> each host's others

A message occupies its sender, so a wide node is slow, and each level adds a link's latency. The
shape is the one that the links make quickest. A run has two such trees: the driver's, for its start
and its reports, and the leader's, for the votes and the decision.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from dataflow.support import switches
from placement.topology import DRIVER, Topology

# With so few, a relay saves less than it costs to wake one, whatever the links say.
_MOST_WITHOUT_RELAYS = 4


class Signal(NamedTuple):
    source: int
    destinations: tuple[int, ...]
    is_decision: bool  # or else a vote


@dataclass(frozen=True)
class Tree:
    root: int
    # Of each party that has any, in the order in which it tells them. Parents come first.
    children: Mapping[int, tuple[int, ...]]

    @property
    def is_flat(self) -> bool:
        return len(self.children) < 2

    def below(self, party: int) -> tuple[int, ...]:
        return self.children.get(party, ())

    def subtree(self, party: int) -> list[int]:
        """The party, and all those that it speaks for, each after its parent."""
        found = [party]
        for each in found:
            found += self.below(each)
        return found

    def parents(self) -> dict[int, int]:
        return {child: parent for parent, children in self.children.items() for child in children}

    def seconds(self, topology: Topology) -> float:
        """Until the last device has the root's word."""
        heard = {self.root: 0.0}
        for parent, children in self.children.items():
            now = heard[parent]
            for child in children:
                now += sending_seconds(topology, parent, child)
                link = topology.link(parent, child)
                heard[child] = now + link.latency + link.handling_seconds
        return max(heard.values())


def spanning_tree(root: int, devices: Sequence[int], topology: Topology) -> Tree:
    """From the root, which may be DRIVER, to these other devices."""
    flat = Tree(root, {root: tuple(devices)} if devices else {})
    if len(devices) <= _MOST_WITHOUT_RELAYS or not switches.enabled("control_tree"):
        return flat
    hosts = defaultdict(list, {topology.task_of(root): [root]})
    for device in devices:
        hosts[topology.task_of(device)].append(device)
    children = defaultdict[int, tuple[int, ...]](tuple)
    for first, *others in ([group[0] for group in hosts.values()], *hosts.values()):
        for parent, below in _quickest(first, others, topology).children.items():
            children[parent] += below
    ordered = {x: children[x] for x in Tree(root, children).subtree(root) if x in children}
    return min(flat, Tree(root, ordered), key=lambda tree: tree.seconds(topology))


def start_tree(devices: Sequence[int], topology: Topology) -> Tree | None:
    """None if the driver had best tell each device itself."""
    tree = spanning_tree(DRIVER, devices, topology)
    return None if tree.is_flat else tree


def agreement(
    writers: Sequence[int], voters: Sequence[int], topology: Topology
) -> tuple[Tree | None, list[Signal]]:
    """Votes go up a tree to the first writer, whose decision comes down it to the others."""
    if not writers:
        return None, []
    tree = spanning_tree(writers[0], [x for x in voters if x != writers[0]], topology)
    waiting, signals = set(writers), []
    for parent, children in reversed(list(tree.children.items())):
        # Those with the fewest levels under them are ready first.
        by_size = sorted(children, key=lambda child: len(tree.subtree(child)))
        signals += [Signal(child, (parent,), False) for child in by_size]
        if not waiting.isdisjoint(children):
            waiting.add(parent)
    for parent, children in tree.children.items():
        if followers := tuple(sorted(waiting.intersection(children))):
            signals.append(Signal(parent, followers, True))
    return tree, signals


def sending_seconds(topology: Topology, source: int, destination: int) -> float:
    """How long a message with no tensor occupies its sender."""
    if source == DRIVER:
        return topology.driver.device_seconds
    return topology.link(source, destination).handling_seconds


def _quickest(root: int, members: Sequence[int], topology: Topology) -> Tree:
    depths = range(1, max(len(members).bit_length(), 2))
    trees = (Tree(root, dict(_levels(root, members, depth))) for depth in depths)
    return min(trees, key=lambda tree: tree.seconds(topology))


def _levels(root: int, members: Sequence[int], depth: int) -> Iterator[tuple[int, tuple[int, ...]]]:
    if not members:
        return
    width = math.ceil(len(members) ** (1 / depth))
    # The children that hear first have the most to tell.
    bounds = [-(-n * len(members) // width) for n in range(width + 1)]
    groups = [members[start:stop] for start, stop in pairwise(bounds)]
    yield root, tuple(group[0] for group in groups)
    for first, *others in groups:
        yield from _levels(first, others, depth - 1)
