"""A replica of the model on each device, each working on its share of the batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from dataflow.errors import BadValueError
from dataflow.ir.nodes import Computation
from dataflow.support import switches
from placement.placer.constraints import Colocation
from placement.sharding import ownership
from placement.sharding.layouts import Split
from placement.sharding.moments import with_merged_moments
from placement.sharding.propagation import Owner, Propagation, Stored
from placement.sharding.row_updates import as_assignments
from placement.sharding.shard import Replicas, shard
from placement.sharding.shares import balanced
from placement.strategies.base import Distributed, true_or_false
from placement.strategies.batch import batch_feeds, confined_ops
from placement.strategies.data_parallel import DataParallel
from placement.topology import Topology


class MirroredStrategy(DataParallel):
    """Keeps the weights on every device, and splits the batch between them.

    The result is that of one device, for any graph and any batch size, unless it is compressed.

    - `shares` is "even", "auto" (by measured speed, within each device's memory), or one weight
      for each device.
    - `microbatches` has each device work through its share in that many pieces.
    - `shard_optimizer` gives each device a part of the optimiser's state, and of its work.
    - `compression="bfloat16"` sends float32 gradients in half the bytes, rounded to 8 bits.
    """

    def __init__(
        self,
        *,
        shares: str | Sequence[float] = "even",
        microbatches: int = 1,
        shard_optimizer: bool = False,
        compression: str | None = None,
    ) -> None:
        if compression not in (None, "bfloat16"):
            raise BadValueError(f'`compression` is None or "bfloat16"; got {compression!r}.')
        super().__init__(shares, microbatches)
        self._shard_optimizer = true_or_false("shard_optimizer", shard_optimizer)
        self._compression = compression

    def __repr__(self) -> str:
        given = [f"shares={self._shares!r}"]
        given += [f"microbatches={self._microbatches}"] * (self._microbatches > 1)
        given += ["shard_optimizer=True"] * self._shard_optimizer
        given += [f"compression={self._compression!r}"] * bool(self._compression)
        return f"MirroredStrategy({', '.join(given)})"

    def _treats_layers_alike(self, topology: Topology) -> bool:
        """Owners would take turns."""
        return topology.are_alike and not self._shard_optimizer

    def _distribute(
        self, computation: Computation, topology: Topology, colocations: Mapping[str, Colocation]
    ) -> Distributed:
        count = len(topology.devices)
        self._require(count)
        confined = confined_ops(colocations, count)
        if not topology.are_alike:
            computation = as_assignments(computation)
        lengths = {
            x: computation.feed_types[x].shape[0] for x in batch_feeds(computation, confined)
        }
        warning = None if lengths else self._no_batch(computation, count)

        def splits(weights: Sequence[float]) -> dict[int, Split]:
            feeds = {x: Split.by_weights(0, length, weights) for x, length in lengths.items()}
            # Even one micro-batch keeps each gradient's slices apart from the wait for the others.
            if self._microbatches > 1 or self._shard_optimizer:
                return {x: split.in_microbatches(self._microbatches) for x, split in feeds.items()}
            return feeds

        def sharded(weights: Sequence[float]) -> Computation:
            feeds = splits(weights)
            shardings = Propagation(computation, feeds, confined)
            if (merged := with_merged_moments(computation, shardings)) is not computation:
                shardings = Propagation(merged, feeds, confined)
            stored, updated = self._owners(shardings, topology)
            if shardings.gradients and not updated and _divides_sums(topology):
                shardings.divide_sums(count)
            replicas = Replicas(topology, feeds, confined, stored, updated, bool(self._compression))
            return shard(merged, replicas, shardings)

        weights: Sequence[float] = [1] * count if isinstance(self._shares, str) else self._shares
        rows = next(iter(lengths.values()), 0)
        if self._adapts and rows:
            shardings = Propagation(computation, splits(weights), confined)
            weights = balanced(shardings, topology, rows, sharded)
        placed = sharded(weights)
        shares = tuple(map(Split.by_weights(0, rows, weights).length, range(count))) if rows else ()
        notes = self._notes(topology, shares, placed)
        return Distributed(placed, shares, notes=notes, warning=warning)

    def _owners(
        self, shardings: Propagation, topology: Topology
    ) -> tuple[dict[Stored, Owner], dict[Stored, Owner]]:
        """Where state is kept, and who computes new values for the others."""
        devices = topology.devices
        stored: dict[Stored, Owner] = {}
        updated: dict[Stored, Owner] = {}
        alike = topology.are_alike
        if len(devices) == 1 or (alike and not self._shard_optimizer):
            return stored, updated
        updates = ownership.updates(shardings)
        if self._shard_optimizer:
            kept = [update for update in updates if update.state and update.is_dense]
            updates = [update for update in updates if update not in kept]
            # By memory, which never changes, so that state stays put when speeds do.
            owners = ownership.owners(
                [x.holding for x in kept], [device.memory for device in devices]
            )
            for update, owner in zip(kept, owners, strict=True):
                stored |= dict.fromkeys(update.state, owner)
                updated |= dict.fromkeys(update.written, owner)
        if not alike:
            updates = [update for update in updates if update.inexact]
            speeds = [x.rates.bytes_per_second for x in devices]
            owners = ownership.owners([x.holding for x in updates], speeds)
            for update, owner in zip(updates, owners, strict=True):
                updated |= dict.fromkeys(update.inexact, owner)
        return stored, updated


def _divides_sums(topology: Topology) -> bool:
    """Elsewhere the added exchange takes longer than the pass over memory that it saves."""
    is_worthwhile = len(topology.devices) > 1 and topology.share_memory
    return is_worthwhile and switches.enabled("divided_sums")
