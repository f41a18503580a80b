"""From what a user asks for to the devices of a Session."""

from __future__ import annotations

import socket
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cache
from itertools import count
from numbers import Integral, Real
from typing import TypeAlias

from dataflow.devices import KINDS, DeviceName
from dataflow.errors import BadTypeError, BadValueError, UnavailableError
from placement.topology import Device
from workers import cluster
from workers.discovery import cores as host_cores
from workers.discovery.survey import INSTALL_ADVICE, Hardware, Survey, survey


@dataclass(frozen=True)
class LogicalDevice:
    """A request for one device.

    `index` chooses a card, as `list_devices` numbers them, and several requests may name one card.
    `cores` is how many cores a CPU device gets. `memory_limit` is in bytes.
    """

    kind: str
    _: KW_ONLY
    host: str | int | None = None
    index: int | None = None
    driver: str | None = None
    cores: int | None = None
    memory_limit: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.kind, str) or self.kind.upper() not in KINDS:
            raise BadValueError(f"A device's kind is 'CPU' or 'GPU', not {self.kind!r}.")
        object.__setattr__(self, "kind", self.kind.upper())
        for name, least in (("index", 0), ("cores", 1), ("memory_limit", 1)):
            value = getattr(self, name)
            if value is None:
                continue
            number = isinstance(value, Real) and not isinstance(value, bool)
            if not number or not least <= value < 2**63 or (value % 1 and name != "memory_limit"):
                raise BadValueError(f"{name} is a whole number from {least} up, not {value!r}.")
            object.__setattr__(self, name, int(value))


@dataclass(frozen=True)
class DeviceInfo:
    """A device that exists. `pid` is its worker's, for the devices of a Session."""

    name: str
    kind: str
    driver: str
    model: str
    host: str
    memory: int
    float64: bool
    pid: int | None = None

    @classmethod
    def of(cls, device: Device, pid: int | None = None) -> DeviceInfo:
        facts = device.driver, device.model, device.host, device.memory, device.float64
        return cls(str(device.name), device.kind, *facts, pid)


@dataclass(frozen=True)
class Seat:
    """A Session's device: what the placer sees, and what its worker needs to open it."""

    device: Device
    hardware: Hardware
    cores: tuple[int, ...]  # none for a card


DevicesArgument: TypeAlias = int | Sequence[str | LogicalDevice] | None


def list_devices(address: str | None = None) -> list[DeviceInfo]:
    """The GPUs, then the CPU once for each driver that works, the default first."""
    if address is not None:
        cluster.join(address)
    return describe(survey())


def describe(found: Survey) -> list[DeviceInfo]:
    return [
        DeviceInfo.of(_device(DeviceName(0, kind, index), hardware))
        for kind in ("GPU", "CPU")
        for index, hardware in enumerate(found.of_kind(kind))
    ]


def resolve(devices: DevicesArgument) -> list[Seat]:
    requests, indices = _requests(devices)
    found = survey(oclgrind=any(request.driver == "oclgrind" for request in requests))
    chosen = _choose(requests, found)
    if any(x.driver == "numpy" and not y.driver for x, y in zip(chosen, requests, strict=True)):
        _say_no_driver(found.passed_over)

    usable = host_cores.usable()
    wanted = [x.cores for x, y in zip(requests, chosen, strict=True) if y.identity == "cpu"]
    if any(cores and cores > len(usable) for cores in wanted):
        raise UnavailableError(
            f"A device asks for {max(filter(None, wanted))} cores, and there are {len(usable)}."
        )
    shares = iter(host_cores.divide(usable, wanted))
    sharers = Counter(chosen)

    seats = []
    for request, name, hardware in zip(requests, _names(requests, indices), chosen, strict=True):
        cores = next(shares) if hardware.identity == "cpu" else ()
        memory = hardware.memory // (sharers[hardware] if hardware.kind == "GPU" else 1)
        if request.memory_limit is not None:
            memory = min(request.memory_limit, hardware.memory)
        processors = frozenset([f"core:{core}" for core in cores] or [hardware.identity])
        device = replace(_device(name, hardware), memory=memory, processors=processors)
        seats.append(Seat(device, hardware, cores))
    return seats


def _device(name: DeviceName, hardware: Hardware) -> Device:
    return Device(
        name,
        driver=hardware.driver,
        model=hardware.model,
        host=socket.gethostname(),
        memory=hardware.memory,
        largest_allocation=hardware.largest_allocation,
        float64=hardware.float64,
        uses_host_memory=hardware.kind == "CPU",
    )


def _requests(devices: DevicesArgument) -> tuple[list[LogicalDevice], list[int | None]]:
    """The requests, and the index that each one's name must have, if the user gave a name."""
    if devices is None or (isinstance(devices, Integral) and not isinstance(devices, bool)):
        cards = len(survey().of_kind("GPU"))
        number = max(cards, 1) if devices is None else int(devices)
        devices = [LogicalDevice("GPU" if cards else "CPU")] * number
    if not isinstance(devices, list | tuple):
        raise BadTypeError(
            f"devices is a count, or a list of names and LogicalDevices, not {devices!r}."
        )
    if not devices:
        raise BadValueError("A Session needs at least one device.")
    requests: list[LogicalDevice] = []
    indices: list[int | None] = []
    for entry in devices:
        if isinstance(entry, LogicalDevice):
            requests.append(entry)
            indices.append(None)
            continue
        name = DeviceName.parse(entry)
        if name.kind is None:
            raise BadValueError(f"{entry!r} does not say whether the device is a CPU or a GPU.")
        requests.append(LogicalDevice(name.kind, host=name.task, index=name.index))
        indices.append(name.index)
    return requests, indices


def _names(requests: list[LogicalDevice], indices: list[int | None]) -> list[DeviceName]:
    names = [DeviceName(0, x.kind, index) for x, index in zip(requests, indices, strict=True)]
    for position, name in enumerate(names):
        if name.index is None:
            unused = (replace(name, index=index) for index in count())
            names[position] = next(x for x in unused if x not in names)
        elif names.count(name) > 1:
            raise BadValueError(
                f"{name} is listed twice. For two devices on one card, list "
                "LogicalDevice('GPU', index=...) twice."
            )
    return names


def _choose(requests: list[LogicalDevice], found: Survey) -> list[Hardware]:
    def unavailable(what: str) -> UnavailableError:
        there = "; ".join(f"{x.name} ({x.driver}, {x.model})" for x in describe(found))
        why = "".join(f" {name} was passed over: {why}." for name, why in found.passed_over)
        return UnavailableError(f"{what} This host, {socket.gethostname()}, has: {there}.{why}")

    chosen: dict[int, Hardware] = {}
    # Those that name a card go first, so that the others take the cards that are left.
    for position, request in sorted(enumerate(requests), key=lambda x: x[1].index is None):
        if request.host not in (None, 0, "localhost", "127.0.0.1", socket.gethostname()):
            raise unavailable(f"A Session uses only its own host, not {request.host!r}.")
        options = found.of_kind(request.kind, request.driver)
        what = request.kind + (f" with the driver {request.driver!r}" if request.driver else "")
        if not options:
            raise unavailable(f"There is no {what}.")
        if request.kind == "CPU" or request.driver == "oclgrind":
            chosen[position] = options[0]
        elif request.index is not None:
            if request.index >= len(options):
                raise unavailable(f"There is no {what} of index {request.index}.")
            chosen[position] = options[request.index]
        elif unused := [x for x in options if x not in chosen.values()]:
            chosen[position] = unused[0]
        else:
            asked = sum(x.kind == "GPU" for x in requests)
            raise unavailable(f"{asked} GPUs were asked for, and only {len(options)} found.")
    return [chosen[position] for position in range(len(requests))]


@cache
def _say_no_driver(passed_over: tuple[tuple[str, str], ...]) -> None:
    why = "".join(f" {name} was passed over: {why}." for name, why in passed_over)
    warnings.warn(
        f"No OpenCL driver for the CPU works, so its devices use NumPy, which is slower. "
        f"{INSTALL_ADVICE}{why}",
        stacklevel=4,
    )
