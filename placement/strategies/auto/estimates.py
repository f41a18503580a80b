"""A layout's step time and memory, in closed form.

    step = (micro-batches + stages - 1) x one micro-batch in one stage + the gradients' sum + update

Unlike devices count by their sums, since rows follow speed and stored variables follow memory.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from placement.strategies.auto.summary import InLanes, Summary, Tensors
from placement.strategies.combined import Layout
from placement.topology import Device, Topology
from placement.work import WRITE_WEIGHT, Work

# Recomputation keeps about this share of the activations, for a third more of the passes' work.
_RECOMPUTED_SHARE, _RECOMPUTING = 0.2, 1 / 3
# Beside the products' operands and results, other values are kept. Measured on a Llama.
_BESIDES = 1.2
# Of the time that weights and gradients spend between hosts, what other work does not fill.
_EXPOSED = 0.5
_ONE_LANE = InLanes(Tensors(), 1.0, 1.0)


class Loads(NamedTuple):
    """Memory, as shares of the fullest device's."""

    usual: float
    least: float  # with a lean schedule, and activations recomputed
    state: float  # the variables alone, which no plan can do without

    @property
    def penalty(self) -> float:
        """The factor in the passes' time, for recomputing as much as it must."""
        short = max(self.usual - 1, 0) / max(self.usual - self.least, 1e-9)
        return 1 + _RECOMPUTING * min(short, 1)


class Estimate(NamedTuple):
    seconds: float
    loads: Loads
    ideal_seconds: float  # with nothing to wait for, and no work repeated


class _Fabric(NamedTuple):
    """What collectives among some devices cost each of them."""

    size: int
    near: int  # how many of them share a host
    message_seconds: float
    seconds_per_byte: float  # for each that it sends or receives
    network_seconds_per_byte: float

    def gather(self, tensors: Tensors, exposed: float = _EXPOSED) -> float:
        # A piece is staged once, however many receive it.
        sent = 1 / self.size + (1 / self.near if 1 < self.near < self.size else 0)
        return self._seconds(tensors, sent + 1 - 1 / self.size, exposed)

    def scatter(self, tensors: Tensors, exposed: float = _EXPOSED) -> float:
        return self._seconds(tensors, 2 * (1 - 1 / self.size), exposed)

    def all_reduce(self, tensors: Tensors, exposed: float = _EXPOSED) -> float:
        return self.scatter(tensors, exposed) + self.gather(tensors, exposed)

    def _seconds(self, tensors: Tensors, moved: float, exposed: float) -> float:
        if self.size == 1:
            return 0.0
        messages = self.near - 1 + min(far := self.size / self.near - 1, 2 * math.sqrt(far + 8))
        crossing = (1 / self.near - 1 / self.size) * self.network_seconds_per_byte
        per_byte = moved * self.seconds_per_byte + exposed * crossing
        return tensors.count * messages * self.message_seconds + tensors.nbytes * per_byte


class Estimator:
    def __init__(self, summary: Summary, topology: Topology) -> None:
        self._summary, self._topology = summary, topology
        self._per_host = Counter(map(topology.task_of, range(len(topology.devices))))
        memories = [device.memory for device in topology.devices]
        self._least_memory, self._memory = max(min(memories), 1), max(sum(memories), 1)
        self._roomiest = max(topology.devices, key=lambda device: device.memory)
        self._sharing = [x * topology.contention for x in topology.time_sharing()]
        self._paces: dict[int, list[float]] = {}

    def one_device(self, device: Device) -> Estimate:
        summary, memory = self._summary, max(device.memory, 1)
        works = summary.batch, summary.repeated, summary.update
        seconds = sum(work.seconds(device.rates) for work in works)
        loads = self._unsplit(memory, device)
        return Estimate(self._topology.driver.run_seconds + seconds * loads.penalty, loads, seconds)

    def placement(self) -> Estimate:
        """At best: with no more than the longest path to wait for."""
        summary, devices = self._summary, self._topology.devices
        works = summary.batch, summary.repeated, summary.update
        alone = [sum(work.seconds(x.rates) for work in works) or 1e-9 for x in devices]
        seconds = max(min(alone) * summary.serial_share, 1 / sum(1 / x for x in alone))
        loads = self._unsplit(self._memory, self._roomiest)
        seconds += self._overhead()
        return Estimate(seconds * loads.penalty, loads, seconds)

    def layout(self, layout: Layout, *, shards_optimizer: bool = False) -> Estimate | None:
        """None if it has lanes, and no product can be split."""
        in_lanes = self._summary.in_lanes(layout.lanes) if layout.lanes > 1 else _ONE_LANE
        if in_lanes is None:
            return None
        loads = self._loads(layout, in_lanes, shards_optimizer)
        passes = self._passes(layout, in_lanes) * loads.penalty
        seconds = self._overhead() + passes + self._ending(layout, shards_optimizer)
        alone = self._pooled(self._summary.batch, 1) + self._pooled(self._summary.update, 1)
        return Estimate(seconds, loads, alone / len(self._topology.devices))

    def _passes(self, layout: Layout, in_lanes: InLanes) -> float:
        """Until the last micro-batch's backward pass has ended."""
        summary, stages, count = self._summary, layout.stages, layout.microbatches
        rates = self._topology.devices[0].rates
        share, part = self._share_of_rows(layout), 1 / (stages * layout.lanes)
        # Each micro-batch launches every kernel, reads every weight, and adds to every gradient.
        launches = summary.batch.launches * rates.launch_seconds
        traffic = (1 + summary.trains) * summary.gathered.nbytes
        traffic += WRITE_WEIGHT * summary.gradients.nbytes
        again = Work(launches=0, nbytes=traffic).seconds(rates) / layout.lanes
        whole = self._pooled(summary.batch, layout.lanes)
        divided = max(whole - launches - again * layout.lanes, 0.0) * share * in_lanes.work
        seconds = (divided + launches + again) / stages
        if stages > 1:
            # Stages are cut between products, and the slowest sets the pace.
            uneven = min(divided / max(summary.products.count, 1), seconds) / 2
            longest = summary.longest_product(rates) * share * in_lanes.work
            seconds += max(uneven, longest - seconds) * (count - 1) / (count + stages - 1)
            between = self._fabric([layout.device(0, x, 0) for x in (0, stages - 1)])
            passed = Tensors(1, summary.crossing * share).times(*[2 + 2 * summary.trains] * 2)
            seconds += between.scatter(passed, exposed=1) * (1 if stages > 2 else 0.5)
        exchanged = in_lanes.exchanged.times(1 / stages, share / stages)
        seconds += self._fabric(range(layout.lanes)).all_reduce(exchanged, exposed=1)
        groups = self._between_groups(layout)
        if layout.shards:
            seconds += (1 + summary.trains) * groups.gather(
                summary.gathered.times(1 / stages, part)
            )
            seconds += groups.scatter(summary.gradients.times(1 / stages, part))
        waiting = groups.gather(summary.statistics, exposed=1)
        repeated = self._pooled(summary.repeated, 1) * part
        return (count + stages - 1) * seconds + waiting + repeated

    def _ending(self, layout: Layout, shards_optimizer: bool) -> float:
        """Summing the gradients, where that waits for all the micro-batches, and the update."""
        summary, groups = self._summary, self._between_groups(layout)
        part = 1 / (layout.stages * layout.lanes)
        update = self._pooled(summary.update, 1) * part
        if layout.shards:
            return update / layout.groups
        # Stages are cut by their work, so one has an embedding on top of its share.
        nbytes = summary.gradients.nbytes * part
        nbytes += summary.gradients.largest * (1 / layout.lanes - part) / 2
        # Small gradients share their messages.
        count = min(summary.gradients.count / layout.stages, 1 + nbytes / (1 << 20))
        gradients = Tensors(count, nbytes)
        if shards_optimizer or self._topology.share_memory:
            update /= layout.groups
        if layout.groups == 2 and self._topology.share_memory and not shards_optimizer:
            return update + groups.gather(gradients)
        return update + groups.all_reduce(gradients, _EXPOSED if layout.microbatches == 1 else 1)

    def _unsplit(self, memory: int, roomiest: Device) -> Loads:
        """With the batch whole, a lean schedule makes one gradient at a time."""
        summary, room = self._summary, max(roomiest.memory, 1)
        state, activations = summary.state.nbytes / memory, summary.activations.nbytes / memory
        passing = summary.passing / room
        least = state + _RECOMPUTED_SHARE * activations + summary.gradients.largest / memory
        usual = state + _BESIDES * activations + summary.gradients.nbytes / memory
        return self._whole_on(roomiest, Loads(usual + passing, least + passing, state))

    def _whole_on(self, device: Device, loads: Loads) -> Loads:
        """At least what the largest variable takes there, with its gradient and its state."""
        summary, room = self._summary, max(device.memory, 1)
        largest, limit = summary.state.largest, max(min(room, device.largest_allocation), 1)
        copies = summary.state.nbytes / (summary.weights.nbytes or summary.state.nbytes or 1)
        family = max((copies * largest + summary.gradients.largest) / room, largest / limit)
        return Loads(*map(max, loads, (family, family, largest / limit)))

    def _loads(self, layout: Layout, in_lanes: InLanes, shards_optimizer: bool) -> Loads:
        summary, count, groups = self._summary, layout.microbatches, layout.groups
        state, gradients = summary.state.nbytes, summary.gradients.nbytes
        is_mirrored, room = groups > 1 and not layout.shards, float(self._memory)
        if is_mirrored:
            is_whole = layout.stages == layout.lanes == 1
            room = self._least_memory if is_whole else self._memory / groups
        own = summary.weights.nbytes if shards_optimizer else state
        state = own / room + (state - own) / self._memory
        in_flight = min(layout.stages, count) / count * in_lanes.activations * layout.lanes
        activations = summary.activations.nbytes * in_flight / self._memory
        passing = summary.passing * in_lanes.activations * layout.lanes * layout.stages
        passing /= count * self._memory
        if groups > 1:
            # A whole gradient, and what is gathered or received beside it.
            beside = summary.gathered.largest + summary.gradients.largest
            passing += beside / layout.lanes / self._least_memory
        elif count > 1:
            passing += summary.gradients.largest * layout.stages / self._memory
        held = summary.gradients.largest * layout.stages if groups == count == 1 else gradients
        least = state + held / room + _RECOMPUTED_SHARE * activations + passing
        usual = state + gradients / room * (1 + is_mirrored) + _BESIDES * activations + passing
        loads = Loads(max(usual, least), least, state)
        is_cut = layout.lanes > 1 or (groups > 1 and (layout.shards or shards_optimizer))
        return loads if is_cut else self._whole_on(self._roomiest, loads)

    def _share_of_rows(self, layout: Layout) -> float:
        """In the largest micro-batch."""
        rows, pieces = self._summary.rows, layout.groups * layout.microbatches
        return math.ceil(rows / pieces) / rows if rows and self._topology.are_alike else 1 / pieces

    def _pooled(self, work: Work, lanes: int) -> float:
        """On a device of the mean speed, while all are busy. Lanes go at their slowest's."""
        if id(work) not in self._paces:
            pairs = zip(self._topology.devices, self._sharing, strict=True)
            self._paces[id(work)] = [(work.seconds(x.rates) or 1e-12) * n for x, n in pairs]
        paces = self._paces[id(work)]
        slowest = [max(paces[at : at + lanes]) for at in range(0, len(paces), lanes)]
        return len(slowest) / sum(1 / seconds for seconds in slowest)

    def _overhead(self) -> float:
        """Starting, and agreeing to commit."""
        topology, count = self._topology, len(self._topology.devices)
        link, depth = topology.link(0, count - 1), math.log2(count)
        agreeing = 2 * (link.latency + depth * link.handling_seconds) * self._summary.writes
        starting = topology.driver.run_seconds + depth * topology.driver.device_seconds
        return starting + (agreeing if count > 1 else 0)

    def _between_groups(self, layout: Layout) -> _Fabric:
        return self._fabric([layout.device(group, 0, 0) for group in range(layout.groups)])

    def _fabric(self, devices: Sequence[int]) -> _Fabric:
        topology, device = self._topology, self._topology.devices[devices[0]]
        host, link = topology.task_of(devices[0]), topology.link(devices[0], devices[-1])
        near, rates = sum(topology.task_of(x) == host for x in devices), device.rates
        message = 2 * link.handling_seconds + rates.launch_seconds + rates.drain_seconds
        message += link.latency / max(len(devices) - 1, 1)
        per_byte = (1 + WRITE_WEIGHT) / 2 / rates.bytes_per_second
        if not device.uses_host_memory:
            message += 2 * rates.drain_seconds
            per_byte += 1 / rates.staging_bytes_per_second
        crowd = self._per_host[host] if link.medium else 1
        if near == len(devices):
            per_byte += (crowd if link.medium else _EXPOSED / near) / link.bytes_per_second
        return _Fabric(len(devices), near, message, per_byte, crowd / link.bytes_per_second)
