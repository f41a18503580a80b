"""Which devices each node may run on: pins, colocation, and what a device can compute."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from dataflow.core.device_names import DeviceName
from dataflow.core.origin import Origin
from dataflow.errors import InvalidArgumentError
from dataflow.ir.nodes import Computation, Node
from dataflow.primitives.standalone import needs_opencl
from placement.targets.float64 import needing_float64
from placement.topology import Device, Topology


@dataclass(frozen=True)
class Need:
    """Something that an op needs of its device, and that not every device has."""

    origin: Origin
    what: str
    devices: frozenset[int]  # those that have it


@dataclass(frozen=True, eq=False)
class Colocation:
    """Ops that must share a device. Most ops are alone in theirs."""

    allowed: tuple[int, ...]
    # The allowed devices that the hints ask for; all of them, if there is no hint to keep.
    preferred: tuple[int, ...]
    pinned: Origin | None = None
    hinted: Origin | None = None  # the first whose hint is kept
    needs: tuple[Need, ...] = ()
    members: tuple[Origin, ...] = ()

    def unmet(self, devices: Iterable[int]) -> Need | None:
        """A need that none of these devices meets."""
        return next((need for need in self.needs if need.devices.isdisjoint(devices)), None)


def resolve(
    computation: Computation, topology: Topology, *, soft: bool = False
) -> Mapping[str, Colocation]:
    """Each op's colocation, by name. With `soft`, pins count as hints."""
    origins, links = _linked(computation)
    needs = _needs(computation, topology)
    resolved: dict[str, Colocation] = {}
    anywhere = tuple(range(len(topology.devices)))
    for name, origin in origins.items():
        if not (origin.request or name in links or name in needs):
            resolved[name] = Colocation(anywhere, anywhere, members=(origin,))
        elif name not in resolved:
            members = [origins[member] for member in _spread(name, links)]
            colocation = _settle(members, needs, links, topology, soft)
            resolved.update((member.name, colocation) for member in members)
    return resolved


def _needing_opencl(computation: Computation) -> set[Node]:
    return {node for node in computation.nodes if needs_opencl(node.primitive)}


# For each, the nodes that need it and whether a device has it.
_CAPABILITIES: dict[str, tuple[Callable[[Computation], set[Node]], Callable[[Device], bool]]] = {
    "float64": (needing_float64, lambda device: device.float64),
    "an OpenCL driver": (_needing_opencl, lambda device: device.driver != "numpy"),
}
_REMEDIES = {"needs float64": " Make it float32, or give the Session a CPU device too."}


def _needs(computation: Computation, topology: Topology) -> dict[str, list[Need]]:
    needs: dict[str, list[Need]] = defaultdict(list)
    for what, (needing, is_met) in _CAPABILITIES.items():
        able = frozenset(index for index, device in enumerate(topology.devices) if is_met(device))
        if len(able) < len(topology.devices):
            nodes = needing(computation)
            for origin in dict.fromkeys(x.origin for x in computation.nodes if x in nodes):
                needs[origin.name].append(Need(origin, what, able))
    return needs


def _linked(computation: Computation) -> tuple[dict[str, Origin], dict[str, list[str]]]:
    origins = {node.origin.name: node.origin for node in computation.nodes}
    links: dict[str, list[str]] = defaultdict(list)
    pending = list(origins.values())
    while pending:
        origin = pending.pop()
        targets = list(origin.colocated_with)
        if origin.name in computation.aliases:
            targets.append(computation.ops[computation.aliases[origin.name]].origin)
        for target in targets:
            links[origin.name].append(target.name)
            links[target.name].append(origin.name)
            if target.name not in origins:
                origins[target.name] = target
                pending.append(target)
    return origins, links


def _spread(start: str, links: Mapping[str, list[str]]) -> dict[str, str | None]:
    """Every op linked to `start`, with the op before it on the shortest chain from there."""
    before: dict[str, str | None] = {start: None}
    pending = deque([start])
    while pending:
        name = pending.popleft()
        for other in links.get(name, ()):
            if other not in before:
                before[other] = name
                pending.append(other)
    return before


def _chain(first: str, last: str, links: Mapping[str, list[str]]) -> Iterator[str]:
    toward_last = _spread(last, links)
    name: str | None = first
    while name is not None:
        yield f"'{name}'"
        name = toward_last[name]


def matching(name: DeviceName, topology: Topology, soft: bool) -> set[int]:
    """The devices that a name allows. With `soft`, a missing GPU stands for the like CPU."""
    found = {index for index, device in enumerate(topology.devices) if name.matches(device.name)}
    if not found and soft and name.kind == "GPU":
        return matching(replace(name, kind="CPU"), topology, soft)
    return found


def _why_no_gpu(origin: Origin, topology: Topology) -> str:
    wants_gpu = origin.request and origin.request.name.kind == "GPU"
    causes = (why for device in topology.devices for why in device.unusable_gpus if wants_gpu)
    return "".join(f" {why}" for why in dict.fromkeys(causes))


def _settle(
    members: list[Origin],
    needs: Mapping[str, list[Need]],
    links: Mapping[str, list[str]],
    topology: Topology,
    soft: bool,
) -> Colocation:
    allowed = set(range(len(topology.devices)))
    narrowest: tuple[Origin, str] | None = None
    pinned = hinted = None
    own = tuple(need for origin in members for need in needs.get(origin.name, ()))
    for origin in members:
        demands = [(set(x.devices), f"needs {x.what}") for x in needs.get(origin.name, ())]
        if origin.request and not (soft or origin.request.soft):
            name = origin.request.name
            demands.append((matching(name, topology, False), f"is pinned to {name}"))
            pinned = pinned or origin
        for devices, demand in demands:
            if not devices:
                names = ", ".join(str(device.name) for device in topology.devices)
                advice = _REMEDIES.get(demand) or _why_no_gpu(origin, topology)
                raise InvalidArgumentError(
                    f"{origin} {demand}, but the devices are {names}.{advice}"
                )
            if narrowest and not devices & allowed:
                other, its_demand = narrowest
                chain = " - ".join(_chain(origin.name, other.name, links))
                raise InvalidArgumentError(
                    f"{origin} {demand}, and {other} {its_demand}, but they are colocated: {chain}."
                )
            if not allowed <= devices:
                allowed, narrowest = allowed & devices, (origin, demand)
    preferred = allowed
    for origin in members:
        hint = origin.request if origin.request and (soft or origin.request.soft) else None
        if hint and (kept := preferred & matching(hint.name, topology, soft)):
            preferred, hinted = kept, hinted or origin
    devices_allowed, devices_preferred = tuple(sorted(allowed)), tuple(sorted(preferred))
    return Colocation(devices_allowed, devices_preferred, pinned, hinted, own, tuple(members))
