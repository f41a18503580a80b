"""A replica of the model on each device, each working on its share of the batch."""

from __future__ import annotations

import math
import numbers
import warnings
from collections.abc import Iterable, Mapping, Sequence

from dataflow.errors import BadValueError
from dataflow.ir import Computation
from dataflow.primitives.boundary import Feed, Write
from placement.constraints import Colocation
from placement.layouts import Split
from placement.sharding import Replicas, shard
from placement.strategies.base import Distributed, Strategy
from placement.topology import Topology


class MirroredStrategy(Strategy):
    """Keeps every variable on every device, and splits the batch between them.

    The result is that of one device, for any graph and any batch size. `shares` is "even", or one
    weight for each device.
    """

    def __init__(self, *, shares: str | Sequence[float] = "even") -> None:
        self._weights = None if isinstance(shares, str) and shares == "even" else _checked(shares)

    def __repr__(self) -> str:
        return f"MirroredStrategy(shares={list(self._weights) if self._weights else 'even'!r})"

    def _among(self, kept: Sequence[int]) -> MirroredStrategy:
        if self._weights is None or max(kept) >= len(self._weights):
            return self
        weights = [self._weights[device] for device in kept]
        return MirroredStrategy(shares=weights if any(weights) else "even")

    def _require(self, count: int) -> None:
        if self._weights and len(self._weights) != count:
            raise BadValueError(
                f"`shares` has {len(self._weights)} weights, but there are {count} devices."
            )

    def _distribute(
        self, computation: Computation, topology: Topology, colocations: Mapping[str, Colocation]
    ) -> Distributed:
        count = len(topology.devices)
        weights = self._weights or (1,) * count
        self._require(count)
        confined = {
            name: colocation.preferred[0]
            for name, colocation in colocations.items()
            if len(colocation.allowed) < count
        }
        feeds = {
            number: Split.by_weights(0, computation.feed_types[number].shape[0], weights)
            for number in _batch(computation, confined)
        }
        if count > 1 and not feeds and _is_training(computation):
            warnings.warn(
                "MirroredStrategy found no batch to split, so every device does all the work. "
                "Feed it through placeholders that are not pinned, with None as their first size.",
                stacklevel=1,
            )
        kinds = {(d.kind, d.driver, d.model, len(d.processors)) for d in topology.devices}
        hosts = tuple(device.name.task or 0 for device in topology.devices)
        sharded = shard(computation, Replicas(count, feeds, confined, len(kinds) == 1, hosts))
        first = next(iter(feeds.values()), None)
        return Distributed(sharded, tuple(map(first.length, range(count))) if first else ())


def _checked(shares: object) -> tuple[float, ...]:
    weights = list(shares) if isinstance(shares, Iterable) else []
    numeric = [float(weight) for weight in weights if isinstance(weight, numbers.Real)]
    if (
        len(numeric) < len(weights)
        or not any(numeric)
        or not all(0 <= w < math.inf for w in numeric)
    ):
        raise BadValueError(
            f'`shares` is "even", or weights, none negative and not all zero; got {shares!r}.'
        )
    return tuple(numeric)


def _batch(computation: Computation, confined: Mapping[str, int]) -> list[int]:
    """The feeds to split, largest first.

    They are those whose first size was None or, failing any, those as long as the largest feed.
    """
    free = [
        node.primitive
        for node in computation.nodes
        if isinstance(node.primitive, Feed) and node.type.rank and node.origin.name not in confined
    ]
    free.sort(key=lambda feed: -feed.type.nbytes)
    varying = [feed.index for feed in free if feed.index in computation.batched_feeds]
    return varying or [feed.index for feed in free if feed.type.shape[0] == free[0].type.shape[0]]


def _is_training(computation: Computation) -> bool:
    """Whether it writes weights, and does enough arithmetic for a split to have mattered."""
    nodes = computation.nodes
    trained = (x for x in nodes if isinstance(x.primitive, Write) and x.type.dtype.is_floating)
    return any(trained) and any(
        node.primitive.flops(node.type, *node.operand_types) > node.type.size for node in nodes
    )
