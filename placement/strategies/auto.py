"""Leaves the choice of a strategy to the simulator."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from dataflow.errors import ResourceExhaustedError
from dataflow.ir.nodes import Computation
from dataflow.primitives.boundary import Write
from placement.explain.reasons import Rival
from placement.placer.constraints import Colocation
from placement.placer.residence import Residence
from placement.plan import Plan
from placement.strategies.base import Distributed, Rewrite, Strategy
from placement.strategies.mirrored import MirroredStrategy
from placement.strategies.pipelined import PipelineStrategy
from placement.topology import Device, Topology
from placement.work import Work

# A simpler plan is kept against one that is ahead by less than the prediction can tell.
_CLEAR_GAIN = 0.02


class Candidate(NamedTuple):
    name: str
    rewrite: Rewrite | None  # None leaves the run to the placer
    # It is slower by design, so it is planned only while memory is short.
    saves_memory: bool = False


class AutoStrategy(Strategy):
    """Plans each kind of run in every exact way, and takes the one predicted to be fastest.

    The ways are one device, placement, mirrored, mirrored with a sharded optimiser, and pipelined.
    Those that do not fit in memory drop out. `Plan.explain` gives each one's predicted time.
    """

    _adapts = True

    def __repr__(self) -> str:
        return "AutoStrategy()"


def candidates(computation: Computation, topology: Topology) -> Iterator[Candidate]:
    """The simplest come first."""
    several = len(topology.devices) > 1
    yield Candidate("one device", _OneDevice())
    if several:
        yield Candidate("placement", None)
        yield Candidate("mirrored", MirroredStrategy(shares="auto"))
        if any(isinstance(node.primitive, Write) for node in computation.nodes):
            yield Candidate("sharded", MirroredStrategy(shares="auto", shard_optimizer=True))
        yield Candidate("pipelined", PipelineStrategy())
    for count in (4, 16):
        lean = MirroredStrategy(shares="auto", shard_optimizer=True, microbatches=count)
        yield Candidate(f"sharded in {count} micro-batches", lean, saves_memory=True)
    if several:
        staged = PipelineStrategy(microbatches=32)
        yield Candidate("pipelined in 32 micro-batches", staged, saves_memory=True)


def fastest(
    candidates: Iterable[Candidate], planned: Callable[[Rewrite | None], Plan], residence: Residence
) -> Plan:
    """The best of their plans, which records them all. One must beat those before it clearly."""
    rivals: list[Rival] = []
    refusals: list[ResourceExhaustedError] = []
    best: tuple[float, int, Plan] | None = None
    is_memory_short = True
    for name, rewrite, saves_memory in candidates:
        if saves_memory and not is_memory_short:
            continue
        try:
            plan = planned(rewrite)
        except ResourceExhaustedError as error:
            refusals.append(error)
            rivals.append(Rival(name, refused="does not fit in memory"))
            continue
        is_memory_short &= bool(plan._decided.recomputed)
        moving = residence.charge(plan._schedule)
        seconds = plan.predicted_seconds + moving
        if best is None or seconds < (1 - _CLEAR_GAIN) * best[0]:
            best = seconds, len(rivals), plan
        rivals.append(Rival(name, plan.predicted_seconds, moving=moving))
    if best is None:
        tried = ", ".join(rival.name for rival in rivals)
        raise ResourceExhaustedError(f"No plan fits: {tried}. For the last:\n{refusals[-1]}")
    _, index, plan = best
    rivals[index] = replace(rivals[index], chosen=True)
    return replace(plan, _decided=replace(plan._decided, rivals=tuple(rivals), warning=None))


class _OneDevice(Rewrite):
    """Everything on the fastest device that holds the variables, but for what may not run there."""

    def _treats_layers_alike(self, topology: Topology) -> bool:
        return True

    def _distribute(
        self, computation: Computation, topology: Topology, colocations: Mapping[str, Colocation]
    ) -> Distributed:
        work = Work(launches=0)
        for node in computation.nodes:
            work.add(node.primitive, node.type, *node.operand_types)
        state = sum(x.type.nbytes for x in computation.nodes if isinstance(x.primitive, Write))

        def cost(device: Device) -> tuple[bool, float, int]:
            return device.memory < state, work.seconds(device.rates), -device.memory

        best = topology.devices.index(min(topology.devices, key=cost))
        chosen = {
            op: best if best in each.preferred else each.preferred[0]
            for op, each in colocations.items()
        }
        reasons = dict.fromkeys(chosen, "Spreading the run is not predicted to make it faster.")
        placed = computation.on_devices(lambda node: chosen[node.origin.name])
        return Distributed(placed, reasons=reasons)
