"""A replica of the model on each device, each working on its share of the batch."""

from __future__ import annotations

import copy
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import NamedTuple, cast

from dataflow.errors import BadValueError
from dataflow.ir.nodes import Computation
from dataflow.support import switches
from dataflow.support.symbolic.size import estimate
from placement.placer.constraints import Colocation
from placement.sharding import ownership
from placement.sharding.layouts import Split
from placement.sharding.moments import with_merged_moments
from placement.sharding.propagation import Owner, Propagation
from placement.sharding.row_updates import as_assignments
from placement.sharding.shard import Replicas, Sharder
from placement.sharding.shares import balanced
from placement.strategies.base import Distributed, Rewrite, true_or_false, whole_number
from placement.strategies.batch import batch_feeds, confined_ops, is_training
from placement.topology import Topology


class MirroredStrategy(Rewrite):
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
        self._shares = _checked(shares)
        self._adapts = self._shares == "auto"
        self._microbatches = whole_number("microbatches", microbatches, least=1)
        self._shard_optimizer = true_or_false("shard_optimizer", shard_optimizer)
        self._compression = compression

    def __repr__(self) -> str:
        given = [f"shares={self._shares!r}"]
        given += [f"microbatches={self._microbatches}"] * (self._microbatches > 1)
        given += ["shard_optimizer=True"] * self._shard_optimizer
        given += [f"compression={self._compression!r}"] * bool(self._compression)
        return f"MirroredStrategy({', '.join(given)})"

    def _among(self, kept: Sequence[int]) -> MirroredStrategy:
        if isinstance(self._shares, str) or max(kept) >= len(self._shares):
            return self
        weights = [self._shares[device] for device in kept]
        left = copy.copy(self)
        left._shares = weights if any(weights) else "even"
        return left

    def _require(self, count: int) -> None:
        if not isinstance(self._shares, str) and len(self._shares) != count:
            raise BadValueError(
                f"`shares` has {len(self._shares)} weights, but there are {count} devices."
            )

    def _needs_rates(self, topology: Topology) -> bool:
        return self._adapts or not topology.are_alike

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
        warning = None
        if not lengths and is_training(computation) and (count > 1 or self._microbatches > 1):
            warning = (
                "MirroredStrategy found no batch to split, so every device does all the work. "
                "Feed it through placeholders that are not pinned, with None as their first size."
            )

        def splits(weights: Sequence[float]) -> dict[int, Split]:
            feeds = {x: Split.by_weights(0, length, weights) for x, length in lengths.items()}
            # Even one micro-batch keeps each gradient's slices apart from the wait for the others.
            if self._microbatches > 1 or self._shard_optimizer:
                return {x: split.in_microbatches(self._microbatches) for x, split in feeds.items()}
            return feeds

        def sharder(weights: Sequence[float]) -> Sharder:
            feeds = splits(weights)
            shardings = Propagation(computation, feeds, confined)
            if (merged := with_merged_moments(computation, shardings)) is not computation:
                shardings = Propagation(merged, feeds, confined)
            stored, updated = self._owners(shardings, topology)
            if shardings.gradients and not updated and _divides_sums(topology):
                shardings.divide_sums(count)
            replicas = Replicas(topology, feeds, confined, stored, updated, bool(self._compression))
            return Sharder(merged, replicas, shardings)

        weights: Sequence[float] = [1] * count if isinstance(self._shares, str) else self._shares
        rows = next(iter(lengths.values()), 0)
        if self._adapts and rows:
            shardings = Propagation(computation, splits(weights), confined)
            weights = balanced(shardings, topology, rows, lambda shares: sharder(shares).sharded())
        chosen = sharder(weights)
        sharded = chosen.sharded()
        shares = tuple(map(Split.by_weights(0, rows, weights).length, range(count))) if rows else ()
        notes = self._notes(topology, shares, chosen.schemes)
        return Distributed(sharded, shares, notes=notes, warning=warning)

    def _owners(
        self, shardings: Propagation, topology: Topology
    ) -> tuple[dict[str, Owner], dict[str, Owner]]:
        """Where state is kept, and who computes new values for the others."""
        devices = topology.devices
        stored: dict[str, Owner] = {}
        updated: dict[str, Owner] = {}
        alike = topology.are_alike
        if len(devices) == 1 or (alike and not self._shard_optimizer):
            return stored, updated
        updates = ownership.updates(shardings)
        if self._shard_optimizer:
            kept = [update for update in updates if update.state and update.is_dense]
            updates = [update for update in updates if update not in kept]
            # By memory, which never changes, so that state stays put when speeds do.
            owners = ownership.owners(kept, [device.memory for device in devices])
            for update, owner in zip(kept, owners, strict=True):
                stored |= dict.fromkeys(update.state, owner)
                updated |= dict.fromkeys(update.written, owner)
        if not alike:
            updates = [update for update in updates if update.inexact]
            owners = ownership.owners(updates, [x.rates.bytes_per_second for x in devices])
            for update, owner in zip(updates, owners, strict=True):
                updated |= dict.fromkeys(update.inexact, owner)
        return stored, updated

    def _notes(
        self, topology: Topology, shares: Sequence[int], schemes: Sequence[str]
    ) -> tuple[object, ...]:
        notes: list[object] = []
        if self._adapts and len(set(map(estimate, shares))) > 1:
            notes.append(_SharesNote(tuple(shares), topology.basis))
        if schemes:
            notes.append(f"Sums over the batch are reduced by {', or by '.join(schemes)}.")
        return tuple(notes)


class _SharesNote(NamedTuple):
    """It is put into words only once its rows are ints."""

    rows: tuple[int, ...]
    basis: str

    def __str__(self) -> str:
        rows = ", ".join(map(str, self.rows))
        return f"The devices take {rows} rows, by their {self.basis} speeds and their memory."


def _divides_sums(topology: Topology) -> bool:
    """Elsewhere the added exchange takes longer than the pass over memory that it saves."""
    is_worthwhile = len(topology.devices) > 1 and topology.share_memory
    return is_worthwhile and switches.enabled("divided_sums")


def _checked(shares: object) -> str | list[float]:
    if isinstance(shares, str) and shares in ("even", "auto"):
        return shares
    is_ordered = isinstance(shares, Iterable) and not isinstance(shares, Mapping | Set | bytes)
    weights = list(cast(Iterable[object], shares)) if is_ordered else []
    numeric = [float(weight) for weight in weights if isinstance(weight, numbers.Real)]
    if (
        len(numeric) < len(weights)
        or not any(numeric)
        or not all(0 <= w < math.inf for w in numeric)
    ):
        raise BadValueError(
            '`shares` is "even", "auto", or a list of weights, none negative and not all zero; '
            f"got {shares!r}."
        )
    return numeric
