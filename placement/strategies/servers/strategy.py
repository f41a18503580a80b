"""Variables on some devices, and the work on the others."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Mapping, Sequence

from dataflow.errors import BadValueError, UnimplementedError
from dataflow.ir.nodes import Computation
from dataflow.ir.regions import has_blocks
from dataflow.primitives.boundary import Read, Write
from placement.placer.constraints import Colocation
from placement.placer.residence import Residence
from placement.schedule.schedule import Home, Overlap
from placement.sharding.communication import Join
from placement.sharding.layouts import Single, Split
from placement.strategies.base import Distributed, Rewrite, true_or_false, whole_number
from placement.strategies.batch import batch_feeds, confined_ops
from placement.strategies.servers.allotment import allot
from placement.strategies.servers.arrivals import Arrivals
from placement.strategies.servers.asynchronous import split_step
from placement.strategies.servers.roles import Roles, ancestors
from placement.strategies.servers.steps import Steps
from placement.topology import Topology


class ParameterServerStrategy(Rewrite):
    """Keeps the variables on the first `servers` devices, while the others compute.

    By default the workers share each batch, and the result is that of one device. With
    `backup_workers`, a training step goes on without that many of the slowest. If it is not
    `synchronous`, each batch goes to one worker, and `run` returns the fetches of the latest step
    to have finished. A gradient then comes from variables at most `max_staleness` updates old.
    """

    def __init__(
        self,
        *,
        servers: int = 1,
        synchronous: bool = True,
        backup_workers: int = 0,
        max_staleness: int = 4,
    ) -> None:
        self._servers = whole_number("servers", servers, least=1)
        self._backups = whole_number("backup_workers", backup_workers, least=0)
        self._max_staleness = whole_number("max_staleness", max_staleness, least=0)
        self._synchronous = true_or_false("synchronous", synchronous)
        if backup_workers and not synchronous:
            raise BadValueError(
                "`backup_workers` needs synchronous=True: an asynchronous step waits for no worker."
            )
        self._homes: Mapping[str, Home] = {}
        # Whether it is what deaths have left, so that one device may have to do everything.
        self._is_remnant = False

    def __repr__(self) -> str:
        return (
            f"ParameterServerStrategy(servers={self._servers}, synchronous={self._synchronous}, "
            f"backup_workers={self._backups}, max_staleness={self._max_staleness})"
        )

    def _among(self, kept: Sequence[int]) -> ParameterServerStrategy:
        left = copy.copy(self)
        servers = sum(device < self._servers for device in kept)
        left._servers = max(min(servers, len(kept) - 1), 1)
        left._backups = max(min(self._backups, len(kept) - left._servers - 1), 0)
        left._is_remnant = True
        return left

    def _beside(self, residence: Residence) -> ParameterServerStrategy:
        knowing = copy.copy(self)
        knowing._homes = residence.homes
        return knowing

    def _require(self, count: int) -> None:
        least = self._servers + self._backups + 1
        if count < least and not self._is_remnant:
            backups = f", {self._backups} for the backup workers" if self._backups else ""
            raise BadValueError(
                f"{self!r} needs at least {least} devices: {self._servers} for the servers"
                f"{backups} and one worker. There {'is' if count == 1 else 'are'} {count}."
            )

    def _distribute(
        self, computation: Computation, topology: Topology, colocations: Mapping[str, Colocation]
    ) -> Distributed:
        count = len(topology.devices)
        self._require(count)
        confined = confined_ops(colocations, count)
        stored = allot(computation, self._servers, colocations, confined, self._homes)
        steps = Steps(computation, topology, Roles(computation), stored, confined)
        planning = _Planning(steps, range(self._servers, count) or range(1))
        if count > 1 and steps.roles.trains and (self._backups or not self._synchronous):
            if computation.is_segment or has_blocks(computation.nodes):
                return planning.exact("it has control flow, or a size that depends on data")
            if self._backups:
                return planning.with_backups(self._backups)
            return planning.asynchronous(self._max_staleness)
        return planning.exact()


class _Planning:
    def __init__(self, steps: Steps, workers: Sequence[int]) -> None:
        self._steps, self._topology, self._workers = steps, steps.topology, workers
        types = steps.computation.feed_types
        self._feeds = {
            number: Split.by_weights(0, types[number].shape[0], [1] * len(workers), workers)
            for number in batch_feeds(steps.computation, steps.confined)
        }

    def exact(self, because: str = "") -> Distributed:
        notes = [f"This step is exact and waits for every worker, since {because}."] * bool(because)
        return self._distributed(self._steps.shared(self._feeds), self._rows(), notes)

    def with_backups(self, backups: int) -> Distributed:
        self._refuse_pins_to_workers("backup workers")
        rows = Counter[int]()
        for split in self._feeds.values():
            rows.update({place.device: split.length(x) for x, place in split.places.items()})
        needed = max(len(rows) - backups, 1)
        if needed >= len(rows):
            return self.exact("it has no batch for several workers to share")
        step = self._steps.shared(self._feeds, detached=True)
        writes = [node for node in step.nodes if isinstance(node.primitive, Write)]
        arrivals = Arrivals(dict(sorted(rows.items())), needed, writes[0].origin)
        if needy := arrivals.needing_every_row(step):
            if not (node := next(filter(ancestors(step.nodes, writes).__contains__, needy), None)):
                return self.exact(f"a fetch needs every row of {needy[0].origin}")
            raise UnimplementedError(
                f"The update needs {node.origin} over every row of the batch, as batch "
                "statistics do, so no worker can be dropped. Use backup_workers=0, or "
                "synchronous=False, which gives each worker a whole batch."
            )
        note = (
            f"The step commits with the first {needed} of {len(rows)} workers, and scales each "
            "sum over their rows up to the whole batch."
        )
        return self._distributed(arrivals.applied(step), self._rows(), [note])

    def asynchronous(self, max_staleness: int) -> Distributed:
        self._refuse_pins_to_workers("asynchronous steps")
        roles, topology = self._steps.roles, self._topology
        if update := roles.chained_update():
            return self.exact(f"a gradient depends on {update.origin} of the same run")
        steps = {worker: self._steps.alone(worker) for worker in self._workers}
        first, (step, _) = next(iter(steps.items()))
        counters = roles.counters()
        split = tuple(split_step(*x, worker, counters, topology) for worker, x in steps.items())
        if not split[0].compute.programs:
            return self.exact("it leaves a worker nothing to compute")
        batch = sum(self._rows())
        rows = tuple(batch * (x in steps) for x in range(len(topology.devices))) if batch else ()
        note = (
            f"Each step runs whole on whichever worker is free, at most {max_staleness} updates "
            f"behind the variables. The plan shows one on {topology.short_name(first)}."
        )
        return self._distributed(step, rows, [note], Overlap(split, max_staleness))

    def _refuse_pins_to_workers(self, what: str) -> None:
        for node in self._steps.computation.nodes:
            if (device := self._steps.confined.get(node.origin.name)) in self._workers:
                raise UnimplementedError(
                    f"{node.origin} must run on {self._topology.short_name(device or 0)}, but with "
                    f"{what} no step may rely on any one worker. Pin it to a server, or not at all."
                )

    def _rows(self) -> tuple[int, ...]:
        split = next(iter(self._feeds.values()), None)
        rows = {device: split.length(x) for x, device in enumerate(split.devices)} if split else {}
        return tuple(rows.get(x, 0) for x in range(len(self._topology.devices))) if rows else ()

    def _distributed(
        self,
        placed: Computation,
        rows: tuple[int, ...],
        notes: list[str],
        overlap: Overlap | None = None,
    ) -> Distributed:
        return Distributed(placed, rows, self._reasons(placed), tuple(notes), overlap)

    def _reasons(self, placed: Computation) -> dict[str, str]:
        steps, reasons = self._steps, dict[str, str]()
        computed = (node for node in placed.nodes if not isinstance(node.primitive, Join))
        working = {node.origin.name for node in computed if node.device in self._workers}
        for node in placed.nodes:
            name = node.origin.name
            if name in steps.confined:
                continue
            if not isinstance(node.primitive, Read | Write):
                reasons.setdefault(name, _ON_WORKERS if name in working else _ON_SERVERS)
            elif isinstance(steps.stored[node.primitive.variable], Single):
                reasons[name] = "Variables are balanced across the parameter servers by bytes."
            else:
                reasons[name] = "It is large, so the parameter servers each hold some of its rows."
        return reasons


_ON_WORKERS = "It is part of the work on the batch, which the workers do."
_ON_SERVERS = "It runs on a parameter server, beside the variables that it reads or updates."
