"""The devices that a plan may use and the links between them, as plain data."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from dataflow.core.device_names import DeviceName

# Stands for the user's process wherever a device's index may.
DRIVER = -1
# Touching this much memory leaves nothing else in a host's caches. Less leaves a part.
EVICTING_BYTES = 64 << 20


@dataclass(frozen=True)
class Rates:
    """How fast a device works. The defaults describe one recent CPU core."""

    flops: float = 100e9  # in matrix products
    convolution_flops: float = 80e9  # with 3 x 3 filters, counted as the plain sum's
    elementwise_flops: float = 30e9
    bytes_per_second: float = 25e9
    launch_seconds: float = 5e-6
    # Waiting for the queue, as before a send or a host op.
    drain_seconds: float = 5e-6
    # Copying between the host's memory and the device's, where they differ.
    staging_bytes_per_second: float = 10e9
    # How many times as fast products are on bfloat16 operands.
    bfloat16_speed: float = 1.0
    # What share of `bytes_per_second` is left for tensors that are in none of the caches.
    uncached_speed: float = 1.0

    def times(self, speed: float) -> Rates:
        """The rates at which every kernel runs `speed` times as fast."""
        return replace(
            self,
            flops=self.flops * speed,
            convolution_flops=self.convolution_flops * speed,
            elementwise_flops=self.elementwise_flops * speed,
            bytes_per_second=self.bytes_per_second * speed,
            launch_seconds=self.launch_seconds / speed,
        )


@dataclass(frozen=True)
class Device:
    name: DeviceName  # with every part given
    driver: str = "numpy"
    model: str = ""
    host: str = "localhost"
    memory: int = 1 << 40  # bytes, after any memory_limit
    largest_allocation: int = 1 << 40
    float64: bool = True
    # Its kernels can work directly in the host's shared memory, so an edge needs no copy.
    uses_host_memory: bool = True
    # The host's cores, or the GPU, that it computes on. Devices that share one slow each other.
    processors: frozenset[str] = frozenset()
    rates: Rates = Rates()
    # Why GPUs of its host cannot be used, for an op that asks for one.
    unusable_gpus: tuple[str, ...] = ()
    # What DATAFLOW_SCHEDULE asks of its kernels.
    forced_schedule: str | None = None

    @property
    def kind(self) -> str:
        return str(self.name.kind)

    @property
    def schedule(self) -> str:
        """How its kernels are written: "cpu" or "gpu"."""
        return self.forced_schedule or self.kind.lower()


@dataclass(frozen=True)
class Link:
    latency: float = 30e-6
    bytes_per_second: float = 20e9
    # How long a message occupies its sender, and again its receiver.
    handling_seconds: float = 5e-6
    # Links that name the same medium carry one message at a time between them.
    medium: str | None = None


_TO_DRIVER = Link(0.0, math.inf, 0.0)


@dataclass(frozen=True)
class DriverCosts:
    """The time that the user's own process spends on a run, and on its messages to devices."""

    run_seconds: float = 80e-6
    device_seconds: float = 10e-6  # for each device that takes part
    array_seconds: float = 5e-6  # for each feed and each fetch
    bytes_per_second: float = 10e9
    # What a run takes besides, once kernels have pushed all of the interpreters out of the caches.
    refill_seconds: float = 0.0


@dataclass(frozen=True)
class Topology:
    devices: tuple[Device, ...]
    default_link: Link = Link()
    # By source and destination, either of which may be DRIVER.
    links: Mapping[tuple[int, int], Link] = field(default_factory=dict, hash=False)
    driver: DriverCosts = DriverCosts()
    # How much longer a kernel takes on one of a host's CPU devices while all the others are busy.
    contention: float = 1.0
    # How much slower than its device's rates each op's kernel has run in real steps, by op name.
    op_factors: Mapping[str, float] = field(default_factory=dict, hash=False)
    # How long a launch of a Kernel has been seen to take on a device, by the device's index.
    timings: Mapping[tuple[int, Any], float] = field(default_factory=dict, hash=False)
    # Where the figures come from: "nominal", "calibrated", or "measured" in real steps.
    basis: str = "nominal"
    # The real devices, if these are only one of their like groups, and stand-ins for the others.
    stands_for: Topology | None = None
    # What a stand-in echoes really comes from the group that its opposite stands for.
    opposites: Mapping[int, int] = field(default_factory=dict, hash=False)

    @property
    def are_alike(self) -> bool:
        """Whether all the devices compute the same bits."""
        return len({(x.kind, x.driver, x.model, len(x.processors)) for x in self.devices}) == 1

    @property
    def share_memory(self) -> bool:
        """Whether all the devices compute in the memory of one host."""
        host = self.devices[0].name.task
        return all(x.uses_host_memory and x.name.task == host for x in self.devices)

    def among(self, devices: Sequence[int]) -> Topology:
        """Only these devices, numbered in this order."""
        if list(devices) == list(range(len(self.devices))):
            return self
        number = {DRIVER: DRIVER} | {device: at for at, device in enumerate(devices)}
        pairs = ((a, b) for a in number for b in number if (a, b) in self.links)
        links = {(number[a], number[b]): self.links[a, b] for a, b in pairs}
        return replace(self, devices=tuple(self.devices[d] for d in devices), links=links)

    def link(self, source: int, destination: int) -> Link:
        usual = _TO_DRIVER if DRIVER in (source, destination) else self.default_link
        return self.links.get((source, destination), usual)

    def task_of(self, party: int) -> int:
        """The number of its host. The driver's is 0."""
        return 0 if party == DRIVER else self.devices[party].name.task or 0

    def time_sharing(self) -> list[float]:
        """How much longer each device takes, when all are busy, for sharing its processors."""
        users = Counter(processor for device in self.devices for processor in device.processors)
        own = (sum(1 / users[x] for x in device.processors) for device in self.devices)
        return [len(x.processors) / n if n else 1 for x, n in zip(self.devices, own, strict=True)]

    def name_of(self, device: int) -> str:
        return "driver" if device == DRIVER else str(self.devices[device].name)

    def short_name(self, device: int) -> str:
        """The least that tells it from the others, such as 'GPU:1'."""
        name = self.devices[device].name
        one_host = all(other.name.task == name.task for other in self.devices)
        return ("" if one_host else f"task:{name.task}/") + f"{name.kind}:{name.index}"
