"""The devices that a plan may use and the links between them, as plain data."""

from __future__ import annotations

from dataclasses import dataclass

from dataflow.devices import DeviceName

# Stands for the user's process wherever a device's index may.
DRIVER = -1


@dataclass(frozen=True)
class Rates:
    """How fast a device works. The defaults describe one recent CPU core."""

    flops: float = 60e9
    bytes_per_second: float = 15e9
    launch_seconds: float = 5e-6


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
    # The host's cores, or the card, that it computes on. Devices that share one slow each other.
    processors: frozenset[str] = frozenset()
    rates: Rates = Rates()  # noqa: RUF009

    @property
    def kind(self) -> str:
        return str(self.name.kind)


@dataclass(frozen=True)
class Link:
    latency: float = 50e-6
    bytes_per_second: float = 10e9


@dataclass(frozen=True)
class Topology:
    devices: tuple[Device, ...]

    def link(self, source: int, destination: int) -> Link:
        return Link()

    def name_of(self, device: int) -> str:
        return "driver" if device == DRIVER else str(self.devices[device].name)
