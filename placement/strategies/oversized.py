"""The last resort, for a run with a tensor that fits on no device however the batch is shared."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Self

from dataflow.ir.nodes import Computation
from placement.explain.shardings import sharding_reasons
from placement.placer.constraints import Colocation
from placement.placer.residence import Residence
from placement.schedule.schedule import Home
from placement.sharding.mesh import Mesh, by_large_tensors
from placement.strategies.base import Distributed, Rewrite
from placement.strategies.batch import confined_ops
from placement.topology import Topology


class LargeTensorsSplit(Rewrite):
    """Every device has a piece of each large feed, constant, variable and computed value."""

    def __init__(self) -> None:
        self._homes: Mapping[str, Home] = {}

    def _beside(self, residence: Residence) -> Self:
        knowing = copy.copy(self)
        knowing._homes = {x: home for x, home in residence.homes.items() if x in residence.settled}
        return knowing

    def _distribute(
        self, computation: Computation, topology: Topology, colocations: Mapping[str, Colocation]
    ) -> Distributed:
        count = len(topology.devices)
        confined = confined_ops(colocations, count)
        placed = by_large_tensors(computation, Mesh(topology, count), confined, self._homes)
        reasons = sharding_reasons(computation, placed, placed, topology, by_size=True)
        return Distributed(placed, reasons=reasons)
