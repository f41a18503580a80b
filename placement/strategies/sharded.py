"""Every variable in pieces, on a mesh whose axes split the batch and the large products."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Self

from dataflow.errors import BadValueError
from dataflow.ir.nodes import Computation
from dataflow.support.symbolic.size import estimate
from placement.explain.shardings import folded_reasons, sharding_reasons
from placement.placer.capacity import state_bytes
from placement.placer.constraints import Colocation
from placement.placer.residence import Residence, variables_of
from placement.schedule.schedule import Home, Schedule
from placement.sharding.folding.fold import folded
from placement.sharding.folding.symmetry import Symmetry
from placement.sharding.layouts import Split
from placement.sharding.mesh import Mesh, across_groups, across_lanes, stored_by_groups
from placement.sharding.propagation import Propagation
from placement.sharding.shares import balanced
from placement.strategies.base import Distributed, whole_number
from placement.strategies.batch import batch_feeds, confined_ops
from placement.strategies.data_parallel import DataParallel
from placement.topology import Topology

_RETRIES = 2


class ShardedStrategy(DataParallel):
    """Divides each weight, its gradient and its optimiser's state among the devices, by memory.

    A layer's weights are gathered just before use, and then dropped. The result is that of one
    device, for any graph and any batch size.

    - `shares` divides the batch, as in `MirroredStrategy`.
    - With `tensor_parallel=k`, each `k` consecutive devices work on the same rows and split each
      large product, so that no device holds such a weight whole. Where a run does not fit, the
      groups grow until it does.
    - `microbatches` has each device work through its share in that many pieces.
    """

    def __init__(
        self,
        *,
        shares: str | Sequence[float] = "auto",
        tensor_parallel: int = 1,
        microbatches: int = 1,
    ) -> None:
        super().__init__(shares, microbatches)
        self._lanes = whole_number("tensor_parallel", tensor_parallel, least=1)
        # The homes of the variables that another plan relies on.
        self._homes: Mapping[str, Home] = {}
        # What each device has left for variables, once its whole memory has proved a bad guide.
        self._room: tuple[float, ...] = ()
        self._retries = _RETRIES

    def __repr__(self) -> str:
        given = [f"shares={self._shares!r}"]
        given += [f"tensor_parallel={self._lanes}"] * (self._lanes > 1)
        given += [f"microbatches={self._microbatches}"] * (self._microbatches > 1)
        return f"ShardedStrategy({', '.join(given)})"

    def _among(self, kept: Sequence[int]) -> Self:
        left = copy.copy(super()._among(kept))
        left._lanes = max(k for k in range(1, self._lanes + 1) if len(kept) % k == 0)
        return left

    def _require(self, count: int) -> None:
        super()._require(count)
        if count % self._lanes:
            raise BadValueError(
                f"`tensor_parallel` is {self._lanes}, but {count} devices cannot make groups of "
                "that many."
            )

    def _beside(self, residence: Residence) -> Self:
        knowing = copy.copy(self)
        knowing._homes = {x: home for x, home in residence.homes.items() if x in residence.settled}
        return knowing

    def _wider(self, count: int) -> Iterator[Self]:
        """The same with ever larger groups, on this many devices."""
        for lanes in (x for x in range(self._lanes + 1, count + 1) if count % x == 0):
            wider = copy.copy(self)
            wider._lanes = lanes
            yield wider

    def _after(self, closest: Schedule, topology: Topology) -> Self | None:
        """Every device needs room to work in, which takes more of a small one's memory."""
        room = [float(device.memory) for device in topology.devices]
        if not self._retries or len(set(room)) == 1:
            return None
        for program in closest.programs:
            room[program.device] -= estimate(program.nbytes) - state_bytes(program)
        if min(room) <= 0 or sum(room) < sum(map(state_bytes, closest.programs)):
            return None
        again = copy.copy(self)
        again._room, again._retries = tuple(room), self._retries - 1
        return again

    def _treats_layers_alike(self, topology: Topology) -> bool:
        return True

    def _distribute(
        self, computation: Computation, topology: Topology, colocations: Mapping[str, Colocation]
    ) -> Distributed:
        count = len(topology.devices)
        self._require(count)
        confined = confined_ops(colocations, count)
        batch = batch_feeds(computation, confined)
        lengths = {x: computation.feed_types[x].shape[0] for x in batch}
        mesh = Mesh(topology, self._lanes, self._room)
        in_lanes = (
            across_lanes(computation, mesh, confined, self._homes) if mesh.lanes > 1 else None
        )
        if in_lanes is None:
            mesh, in_lanes = Mesh(topology, 1, self._room), computation
        symmetry, is_even = Symmetry(topology, mesh.groups), isinstance(self._shares, str)
        if is_even and not confined:
            used = {x: self._homes[x] for x in variables_of(computation) if x in self._homes}
            if first := folded(in_lanes, symmetry, lengths, self._microbatches, used, shards=True):
                even = Split.by_weights(0, next(iter(lengths.values())), [1] * len(mesh.groups))
                each = tuple(even.length(d // mesh.lanes) for d in range(count))
                reasons = folded_reasons(computation, in_lanes, first[0], len(mesh.groups))
                return Distributed(first[0], each, reasons, folding=first[1])
        stored = stored_by_groups(in_lanes, mesh, self._homes)

        def splits(weights: Sequence[float]) -> dict[int, Split]:
            feeds = {x: Split.by_weights(0, length, weights) for x, length in lengths.items()}
            if self._microbatches == 1:
                return feeds
            return {x: split.in_microbatches(self._microbatches) for x, split in feeds.items()}

        def sharded(weights: Sequence[float]) -> Computation:
            return across_groups(in_lanes, mesh, splits(weights), confined, stored)

        given = [1.0] * count if isinstance(self._shares, str) else self._shares
        weights: Sequence[float] = [sum(given[d] for d in group) for group in mesh.groups]
        rows = next(iter(lengths.values()), 0)
        if self._adapts and rows and len(weights) > 1:
            shardings = Propagation(computation, splits(weights), confined)
            weights = balanced(shardings, topology, rows, sharded, mesh.lanes)
        placed = in_lanes
        if mesh.lanes < count or self._microbatches > 1 or in_lanes is computation:
            placed = sharded(weights)
        split = Split.by_weights(0, rows, weights)
        shares = tuple(split.length(d // mesh.lanes) for d in range(count)) if rows else ()
        return Distributed(
            placed,
            shares,
            sharding_reasons(computation, in_lanes, placed, topology),
            self._notes(topology, shares, placed),
            warning=None if lengths else self._no_batch(computation, len(weights)),
        )
