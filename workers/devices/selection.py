"""From what a user asks for to the devices of a Session."""

from __future__ import annotations

import os
import socket
import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from functools import cache
from itertools import count
from numbers import Integral, Real
from typing import TypeAlias

from dataflow.core.device_names import KINDS, DeviceName
from dataflow.core.origin import users_line
from dataflow.errors import BadTypeError, BadValueError, UnavailableError
from dataflow.support import limits
from placement.topology import Device
from workers.devices import cores as host_cores
from workers.devices import memory as host_memory
from workers.devices.hardware import Hardware
from workers.devices.hosts import Host, core_unit, gpu_unit
from workers.devices.survey import INSTALL_ADVICE, cpu_drivers, survey
from workers.devices.verdicts import failure, is_known, verdict_on


@dataclass(frozen=True)
class LogicalDevice:
    """A request for one device.

    `index` chooses a GPU, as `list_devices` numbers them, and several requests may name one GPU.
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
    """A device that exists. `pid` is its worker's, for the devices of a Session.

    A GPU is `integrated` if its memory is the host's.
    """

    name: str
    kind: str
    driver: str
    model: str
    host: str
    memory: int
    float64: bool
    pid: int | None = None
    integrated: bool = False

    @classmethod
    def _of(cls, binding: DeviceBinding, pid: int | None = None) -> DeviceInfo:
        device = binding.device
        facts = device.driver, device.model, device.host, device.memory, device.float64
        return cls(str(device.name), device.kind, *facts, pid, binding.hardware.integrated)


@dataclass(frozen=True)
class DeviceBinding:
    """A Session's device: what the placer sees, and what its worker needs to open it."""

    device: Device
    hardware: Hardware
    cores: tuple[int, ...]  # none for a GPU
    # Its host, as `Host` names it.
    node: str = ""
    address: str = ""


DevicesArgument: TypeAlias = int | Sequence[str | LogicalDevice] | None


def describe(host: Host) -> list[DeviceInfo]:
    return list(map(DeviceInfo._of, offered(host)))


def offered(host: Host) -> list[DeviceBinding]:
    """Each of a host's devices, whole."""
    return [
        DeviceBinding(_device(DeviceName(host.task, kind, index), x, host), x, ())
        for kind in ("GPU", "CPU")
        if not host.fault and (kind == "GPU" or host.cores)
        for index, x in enumerate(host.survey.of_kind(kind))
    ]


def wants_oclgrind(devices: DevicesArgument) -> bool:
    entries = devices if isinstance(devices, list | tuple) else ()
    return any(getattr(entry, "driver", None) == "oclgrind" for entry in entries)


def resolve(devices: DevicesArgument, hosts: Sequence[Host] | None = None) -> list[DeviceBinding]:
    """Binds each device that is asked for to hardware: on these hosts, or else on this one."""
    if hosts:
        return _resolve(devices, hosts)
    # Of the CPU's drivers, only one that is to be used need spend seconds on its self-test.
    if (bindings := _presumed(devices)) and pass_self_tests(bindings):
        return bindings
    return _resolve(devices, [this_host(oclgrind=wants_oclgrind(devices))])


def awaiting_self_test(devices: DevicesArgument) -> list[DeviceBinding]:
    """What a request gets if a CPU's driver passes a test that is still to run, or else nothing.

    It is also nothing if a failure would refuse the request, and not just change the driver.
    """
    entries = devices if isinstance(devices, list | tuple) else ()
    bindings = [] if any(getattr(x, "driver", None) for x in entries) else _presumed(devices)
    chosen = [binding.hardware for binding in bindings]
    is_cpu = all(hardware.kind == "CPU" for hardware in chosen)
    return bindings if is_cpu and not all(map(is_known, cpu_drivers(chosen))) else []


def pass_self_tests(bindings: Sequence[DeviceBinding]) -> bool:
    drivers = cpu_drivers(binding.hardware for binding in bindings)
    return not any(failure(verdict_on(driver, afresh=False)) for driver in drivers)


def _presumed(devices: DevicesArgument) -> list[DeviceBinding]:
    """Nothing if the request cannot be met, since the error must list only what really works."""
    with suppress(UnavailableError):
        return _resolve(devices, [this_host(oclgrind=wants_oclgrind(devices), test_cpus=False)])
    return []


def _resolve(devices: DevicesArgument, hosts: Sequence[Host]) -> list[DeviceBinding]:
    requests, indices = _requests(devices, hosts)
    chosen = choose(requests, indices, hosts)
    if not isinstance(devices, list | tuple):
        chosen.sort(key=lambda pair: pair[0].task)
    warn_of_faulty_hosts(hosts)
    if not isinstance(devices, list | tuple) or any(x.kind == "GPU" for x in requests):
        warn_of_unusable_gpus(hosts, [hardware for _, hardware in chosen])
    bindings: dict[int, DeviceBinding] = {}
    for host in hosts:
        own = [position for position, (where, _) in enumerate(chosen) if where is host]
        parts = [requests[x] for x in own], [indices[x] for x in own], [chosen[x][1] for x in own]
        bindings.update(zip(own, _bindings(host, *parts), strict=True))
    return [bindings[position] for position in range(len(requests))]


def this_host(**how: bool) -> Host:
    return Host(socket.gethostname(), survey(**how), tuple(host_cores.usable()))


def _bindings(
    host: Host, requests: list[LogicalDevice], indices: list[int | None], chosen: list[Hardware]
) -> list[DeviceBinding]:
    if any(x.driver == "numpy" and not y.driver for x, y in zip(chosen, requests, strict=True)):
        _warn_of_no_driver(host.name, host.survey.passed_over)
    wanted = [x.cores for x, y in zip(requests, chosen, strict=True) if y.identity == "cpu"]
    shares = iter(host_cores.divide(host.free_cores or host.cores, wanted))
    memories = host_memory.divide(host.survey.memory, chosen, [x.memory_limit for x in requests])
    names = _names(host.task, requests, indices)
    # The simulator has devices that name one processor take turns, whatever their hosts.
    prefix = f"task:{host.task}/" if host.task else ""

    bindings = []
    for name, hardware, memory in zip(names, chosen, memories, strict=True):
        cores = next(shares) if hardware.identity == "cpu" else ()
        processors = frozenset(prefix + x for x in [*map(core_unit, cores)] or [hardware.identity])
        device = replace(_device(name, hardware, host), memory=memory, processors=processors)
        bindings.append(DeviceBinding(device, hardware, cores, host.node, host.address))
    return bindings


def _device(name: DeviceName, hardware: Hardware, host: Host) -> Device:
    return Device(
        name,
        driver=hardware.driver,
        model=hardware.model,
        host=host.name,
        memory=hardware.memory,
        largest_allocation=hardware.largest_allocation,
        float64=hardware.float64,
        uses_host_memory=hardware.kind == "CPU",
        unusable_gpus=tuple(gpu.explanation for gpu in host.survey.unusable),
        forced_schedule=os.environ.get("DATAFLOW_SCHEDULE"),
    )


def default_gpus(hosts: Sequence[Host]) -> list[tuple[Host, Hardware]]:
    """An integrated GPU would only hold a discrete one back, so it serves only where none is."""
    gpus = [(host, gpu) for host in hosts for gpu in host.survey.of_kind("GPU")]
    return [(host, gpu) for host, gpu in gpus if not gpu.integrated] or gpus


def _requests(
    devices: DevicesArgument, hosts: Sequence[Host]
) -> tuple[list[LogicalDevice], list[int | None]]:
    """The requests, and the index that each one's name must have, if the user gave a name."""
    if devices is None or (isinstance(devices, Integral) and not isinstance(devices, bool)):
        free = [gpu_unit(gpu) not in host.taken for host, gpu in default_gpus(hosts)]
        number = max(sum(free), 1) if devices is None else int(devices)
        limits.DEVICES.check(number, f"A count of {number:,}")
        devices = [LogicalDevice("GPU" if free else "CPU")] * number
    if not isinstance(devices, list | tuple):
        raise BadTypeError(
            f"devices is a count, or a list of names and LogicalDevices, not {devices!r}."
        )
    if not devices:
        raise BadValueError("A Session needs at least one device.")
    limits.DEVICES.check(len(devices), f"A list of {len(devices):,}")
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


def _names(task: int, requests: list[LogicalDevice], indices: list[int | None]) -> list[DeviceName]:
    names = [DeviceName(task, x.kind, index) for x, index in zip(requests, indices, strict=True)]
    given = Counter(name for name in names if name.index is not None)
    for name in (name for name, times in given.items() if times > 1):
        raise BadValueError(
            f"{name} is listed twice. For two devices on one GPU, list "
            "LogicalDevice('GPU', index=...) twice."
        )
    numbers = {kind: count() for kind in KINDS}
    for position, request in enumerate(requests):
        if indices[position] is None:
            candidates = (DeviceName(task, request.kind, x) for x in numbers[request.kind])
            names[position] = next(x for x in candidates if x not in given)
    return names


def choose(
    requests: list[LogicalDevice], indices: list[int | None], hosts: Sequence[Host]
) -> list[tuple[Host, Hardware]]:
    """GPUs fill one host before the next, since its links are the fastest. CPU devices spread."""
    chosen: dict[int, tuple[Host, Hardware]] = {}
    load: Counter[int] = Counter()
    used: dict[int, set[Hardware]] = {host.task: set() for host in hosts}
    gpus = sum(request.kind == "GPU" for request in requests)
    # The more a request names, the sooner it is met, so that the others take what is left.
    order = sorted(enumerate(requests), key=lambda x: (x[1].index is None, x[1].host is None))
    for position, request in order:
        offers, refusals = [], []
        for host in hosts:
            if host.answers_to(request.host):
                offer = _offer(request, host, used[host.task], gpus)
                if isinstance(offer, str):
                    refusals.append(offer)
                else:
                    offers.append((host, offer))
        if not offers:
            why = " ".join(dict.fromkeys(refusals)) or f"There is no host {request.host!r}."
            raise UnavailableError(" ".join([why, *map(inventory, hosts)]))
        if request.kind == "CPU" and indices[position] is None:
            offers.sort(key=lambda offer: load[offer[0].task])
        elif indices[position] is None:
            offers.sort(key=lambda offer: offer[1].integrated)
        host, hardware = chosen[position] = offers[0]
        used[host.task].add(hardware)
        load[host.task] += request.kind == "CPU"
    return [chosen[position] for position in range(len(requests))]


def _offer(request: LogicalDevice, host: Host, used: set[Hardware], gpus: int) -> Hardware | str:
    """What a host has for a request, or why it has nothing."""
    options = [] if host.fault else host.survey.of_kind(request.kind, request.driver)
    what = request.kind + (f" with the driver {request.driver!r}" if request.driver else "")
    if not options or (options[0].identity == "cpu" and not host.cores):
        return f"There is no {what}."
    if request.kind == "CPU":
        if (request.cores or 1) > len(host.free_cores):
            return f"Too few cores are free for a device that needs {request.cores or 1}."
        return options[0]
    if request.driver == "oclgrind":
        return options[0]
    free = [x for x in options if gpu_unit(x) not in host.taken]
    if request.index is None:
        unused = (x for x in free if x not in used)
        return next(unused, f"Too few GPUs are free for the {gpus} asked for.")
    if request.index >= len(options):
        return f"There is no {what} of index {request.index}."
    gpu = options[request.index]
    return gpu if gpu in free else f"The {what} of index {request.index} is reserved."


def inventory(host: Host) -> str:
    if host.fault:
        return f"The host {host.name} cannot be used: {host.fault}."
    there = [f"{x.name} ({x.driver}, {x.model})" for x in describe(host)]
    there.append(f"{len(host.cores)} cores")
    taken = f" Other jobs hold {', '.join(sorted(host.taken))}." if host.taken else ""
    why = "".join(f" {x.explanation}" for x in host.survey.unusable)
    why += _why(host.survey.passed_over_otherwise())
    return f"The host {host.name} has: {'; '.join(there)}.{taken}{why}"


def _why(passed_over: tuple[tuple[str, str], ...]) -> str:
    return "".join(f" {name} was passed over: {why}." for name, why in passed_over)


def warn_of_faulty_hosts(hosts: Sequence[Host]) -> None:
    for host in hosts:
        if host.fault:
            warnings.warn(inventory(host), stacklevel=3)


def warn_of_unusable_gpus(hosts: Sequence[Host], chosen: Sequence[Hardware]) -> None:
    """For a Session that would have taken them, and has got `chosen`."""
    has_discrete = any(x.kind == "GPU" and not x.integrated for x in chosen)
    on_cpu = all(x.kind == "CPU" for x in chosen)
    for host in hosts:
        for gpu in host.survey.unusable:
            if on_cpu or gpu.is_discrete or not has_discrete:
                instead = "uses the CPU instead" if on_cpu else "goes without it"
                _warn_once(f"On {host.name}: {gpu.explanation} The Session {instead}.")


@cache
def _warn_once(text: str) -> None:
    warnings.warn_explicit(text, UserWarning, *users_line())


def _warn_of_no_driver(host: str, passed_over: tuple[tuple[str, str], ...]) -> None:
    _warn_once(
        f"No OpenCL driver for the CPU works on {host}, so its devices use NumPy, which is slower. "
        f"{INSTALL_ADVICE}{_why(passed_over)}"
    )
