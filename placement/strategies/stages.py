"""Cuts a model into consecutive stages, one for each device, so that the slowest is least slow.

The main path is the forward ops that both the data and the variables reach. Every other op takes
the position of one of those: a gradient that of its forward op, a variable that of its first
reader, an update that of its variable. A stage is a range of positions. A run that shares variables
with a larger one pays for moving them, so it mostly keeps that one's stages, and may skip some.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from dataflow.core.origin import Phase
from dataflow.ir.nodes import Computation, Node
from dataflow.primitives.boundary import Feed, Read, Write
from dataflow.primitives.reduction import Reduce
from dataflow.support.symbolic.example import estimating
from placement.explain.reasons import duration
from placement.fusion.kernel import PRODUCTS
from placement.placer.constraints import Colocation
from placement.placer.grouping import is_local
from placement.placer.residence import Residence
from placement.topology import Topology
from placement.work import Work

# The search is quadratic in the cuts that it considers.
_MOST_CUTS = 384
# A stage that would not fit counts as this many times slower, for each time that it is too large.
_OVERFLOW_PENALTY = 1e4


@dataclass(frozen=True)
class Stages:
    device_of: Mapping[str, int]  # by op name
    # Each stage's estimated work on the whole batch. Small models leave the last devices without.
    seconds: tuple[float, ...]

    def reasons(self) -> dict[str, str]:
        count, total = len(self.seconds), duration(sum(self.seconds))
        texts = [
            f"It is in stage {stage + 1} of {count}, which has {duration(seconds)} of the run's "
            f"{total} of work."
            for stage, seconds in enumerate(self.seconds)
        ]
        return {op: texts[stage] for op, stage in self.device_of.items() if stage < count}


@estimating()
def balanced(
    computation: Computation,
    topology: Topology,
    colocations: Mapping[str, Colocation],
    microbatches: int,
    residence: Residence,
    *,
    width: int = 1,
    copies: int = 1,
) -> Stages:
    """Each device may stand for `width` of them, which hold so many `copies` of the variables."""
    position = _positions(computation, colocations)
    loads = _Loads(computation, topology, position)
    loads.state *= copies
    moves = _moves(computation, position, residence, len(topology.devices))
    bounds = _best_bounds(loads, moves, topology, microbatches, width)
    device_of = {}
    for op, place in position.items():
        stage, preferred = (
            int(np.searchsorted(bounds, place, "right")) - 1,
            colocations[op].preferred,
        )
        is_wanted = any(x in preferred for x in range(stage * width, (stage + 1) * width))
        device_of[op] = stage if is_wanted else preferred[0] // width
    stages = enumerate(pairwise(bounds))
    return Stages(
        device_of, tuple(loads.seconds[s][j] - loads.seconds[s][i] for s, (i, j) in stages)
    )


def _main_path(computation: Computation) -> list[Node]:
    fed, stateful, late = set[Node](), set[Node](), set[Node]()
    for node in computation.nodes:
        starts = (
            (fed, isinstance(node.primitive, Feed) and node.type.rank),
            (stateful, isinstance(node.primitive, Read)),
            (late, node.origin.phase is not Phase.FORWARD or node.primitive.effect),
        )
        for reached, starts_here in starts:
            if starts_here or not reached.isdisjoint(node.inputs):
                reached.add(node)
    forward = [node for node in computation.nodes if node.inputs and node not in late]
    on_data = [node for node in forward if node in fed]
    return [node for node in on_data if node in stateful] or on_data or forward


def _positions(computation: Computation, colocations: Mapping[str, Colocation]) -> dict[str, int]:
    """Each op's place along the main path. Colocated ops share one."""
    place: dict[Colocation | None, int] = {}

    def group(node: Node) -> Colocation:
        return colocations[node.origin.name]

    def pull_operands() -> None:
        for node in reversed(computation.nodes):
            for operand in node.inputs if group(node) in place else ():
                if group(operand) not in settled:
                    wanted = place[group(node)]
                    place[group(operand)] = min(place.get(group(operand), wanted), wanted)

    path = _main_path(computation)
    for node in path:
        place.setdefault(group(node), len(place))
    settled = set(place)
    pull_operands()
    for node in computation.nodes:
        if group(node) in place:
            continue
        followed = colocations.get(node.origin.gradient_of or "")
        operands = [x for x in node.inputs if group(x) in place and not is_local(x)]
        if followed in place:
            place[group(node)] = place[followed]
        elif operands:
            largest = max(operands, key=lambda x: (x.type.nbytes, -place[group(x)]))
            place[group(node)] = place[group(largest)]
    settled = set(place)
    pull_operands()
    return {node.origin.name: place.get(group(node), 0) for node in computation.nodes}


class _Loads:
    """Running totals along the main path: entry `i` covers the positions before `i`."""

    def __init__(
        self, computation: Computation, topology: Topology, position: Mapping[str, int]
    ) -> None:
        count = max(position.values(), default=0) + 1
        works = [Work(launches=0) for _ in range(count)]
        state, activations, crossing = np.zeros((3, count + 1))
        # A cut anywhere else splits a kernel in two, and both stages then store its value.
        self.starts_kernel = np.zeros(count + 1, bool)
        for node, readers in computation.consumers().items():
            here, nbytes = position[node.origin.name], node.type.nbytes
            works[here].add(node.primitive, node.type, *node.operand_types)
            if isinstance(node.primitive, Read | Write):
                state[here + 1] += nbytes
            if isinstance(node.primitive, (*PRODUCTS, Reduce)):
                works[here].launches += 1
                works[here].nbytes += nbytes + sum(x.nbytes for x in node.operand_types)
            if isinstance(node.primitive, PRODUCTS) and node.origin.phase is Phase.FORWARD:
                activations[here + 1] += nbytes
                self.starts_kernel[here] = True
            if not is_local(node):
                reached = [here, *(position[reader.origin.name] for reader in readers)]
                crossing[min(reached) + 1] += nbytes
                crossing[max(reached) + 1] -= nbytes
        seconds = {
            rates: np.cumsum([0.0, *(work.seconds(rates) for work in works)])
            for rates in {device.rates for device in topology.devices}
        }
        self.seconds = [seconds[device.rates] for device in topology.devices]
        self.state, self.activations = np.cumsum(state), np.cumsum(activations)
        self.crossing = np.cumsum(crossing)

    def cuts(self) -> np.ndarray:
        """The path's ends, and the narrowest place in each short stretch between them."""
        inner = np.arange(1, len(self.crossing) - 1)
        if len(inner) > _MOST_CUTS:
            width = self.crossing * np.where(self.starts_kernel, 1, 2)
            stretches = np.array_split(inner, _MOST_CUTS)
            inner = np.array([each[np.argmin(width[each])] for each in stretches])
        return np.array([0, *inner, len(self.crossing) - 1], int)


def _moves(
    computation: Computation, position: Mapping[str, int], residence: Residence, devices: int
) -> np.ndarray:
    """For each device, running totals of the time to bring it other plans' variables."""
    seconds = np.zeros((devices, max(position.values(), default=0) + 2))
    places = {
        node.primitive.variable: position[node.origin.name]
        for node in computation.nodes
        if isinstance(node.primitive, Read | Write) and node.primitive.variable in residence.settled
    }
    for name, place in places.items():
        seconds[:, place + 1] += [residence.move_seconds(name, d) for d in range(devices)]
    return np.cumsum(seconds, axis=1)


def _best_bounds(
    loads: _Loads, moves: np.ndarray, topology: Topology, microbatches: int, width: int
) -> list[int]:
    """Where each stage begins, and the last ends, by dynamic programming over the cuts."""
    cuts, may_skip = loads.cuts(), moves.any()
    count = len(topology.devices) if may_skip else min(len(topology.devices), len(cuts) - 1)

    def between(totals: np.ndarray) -> np.ndarray:
        return totals[cuts][None, :] - totals[cuts][:, None]

    def at_ends(costs: np.ndarray) -> np.ndarray:
        halves: np.ndarray = costs[cuts] / 2
        return halves[None, :] + halves[:, None]

    # For each cut, the slowest of the stages so far if they end there, and all of their time.
    slowest = np.where(cuts == 0, 0.0, np.inf)
    total, choices = slowest.copy(), []
    for stage, device in enumerate(topology.devices[:count]):
        link = topology.link(stage, min(stage + 1, count - 1))
        copies = np.where(loads.starts_kernel, 1, 3) / device.rates.bytes_per_second
        if not device.uses_host_memory:
            copies += 2 / (width * device.rates.staging_bytes_per_second)
        # A stage's devices each have a link, unless they share a network card.
        carrying = 1 / (link.bytes_per_second * (1 if link.medium else width))
        # The link carries one micro-batch while the stage works on another.
        wire = at_ends(loads.crossing * carrying)
        seconds = np.maximum(between(loads.seconds[stage]) + at_ends(loads.crossing * copies), wire)
        in_flight = min(count - stage, microbatches) / microbatches
        nbytes = between(loads.state) + (in_flight + 1 / microbatches) * between(loads.activations)
        seconds *= np.where(nbytes > device.memory, _OVERFLOW_PENALTY * nbytes / device.memory, 1)
        seconds[np.tril_indices(len(cuts))] = np.inf
        if may_skip:
            np.fill_diagonal(seconds, 0)
            np.fill_diagonal(wire, 0)
        worst = np.maximum(slowest[:, None], seconds)
        summed = total[:, None] + seconds + wire + microbatches * between(moves[stage])
        # Filling and draining takes each stage once, and the slowest sets the pace between.
        choices.append(np.argmin(microbatches * worst + summed, axis=0))
        chosen = choices[-1], np.arange(len(cuts))
        slowest, total = worst[chosen], summed[chosen]
    ends = [len(cuts) - 1]
    for choice in reversed(choices):
        ends.append(int(choice[ends[-1]]))
    return [int(cuts[end]) for end in reversed(ends)]
