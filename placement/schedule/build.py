"""The stages from a placed computation to its Schedule.

The placer and the strategies run them on each candidate, since only real buffers say what fits.
"""

from __future__ import annotations

from dataflow.ir.nodes import Computation
from dataflow.support.symbolic.example import estimating
from placement.schedule.blocks import with_local_control
from placement.schedule.division import with_updates_divided
from placement.schedule.extension import with_all_layers
from placement.schedule.partition import partition, with_local_sources
from placement.schedule.relays import relayed, with_epilogues
from placement.schedule.schedule import Schedule
from placement.schedule.slots import with_slots_reused
from placement.targets.specialise import fuse_for_targets, specialise
from placement.topology import Topology


@estimating(False)
def build_schedule(placed: Computation, topology: Topology, *, lean: bool = False) -> Schedule:
    """A `lean` schedule gives up speed for memory.

    Values that travel get no buffers of their own, and large gradients wait for the commit.
    """
    placed = with_local_sources(with_local_control(specialise(placed, topology, lean)))
    placed, relays = (placed, []) if lean else relayed(placed, topology)
    groups = with_epilogues(fuse_for_targets(placed, topology), relays)
    if placed.repetition:
        placed, groups, relays = with_all_layers(placed, groups, relays)
    schedule = with_slots_reused(partition(placed, groups, relays, topology, lean), topology)
    return with_updates_divided(schedule, topology)
