"""How long each step of a program occupies its device."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

from dataflow.primitives.standalone import Standalone
from dataflow.support.symbolic.example import estimating
from dataflow.support.symbolic.size import estimate
from placement.fusion.kernel import Kernel
from placement.schedule.program import (
    Edge,
    HostCall,
    Launch,
    Program,
    Recv,
    Repeat,
    Select,
    Send,
    Step,
    values_read,
)
from placement.topology import EVICTING_BYTES, Device, Rates, Topology
from placement.work import WRITE_WEIGHT, Work, bytes_read, host_seconds, op_factor, staging_seconds


@estimating()
def launch_work(launch: Launch) -> Work:
    return _work(launch.kernel, _fresh_bytes(launch))


class Works:
    """`launch_work`, worked out once for each of a Schedule's Kernel objects."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, int], Work] = {}

    def __call__(self, launch: Launch) -> Work:
        key = id(launch.kernel), _fresh_bytes(launch)
        if key not in self._known:
            self._known[key] = _work(launch.kernel, key[1])
        return self._known[key]


class LaunchTimes:
    """What the rates give the launches of these programs, whose bytes may miss the caches."""

    def __init__(self, programs: Iterable[Program], topology: Topology) -> None:
        self._works = Works()
        self._rates = {x.device: _rates_for(x, topology.devices[x.device].rates) for x in programs}

    def __call__(self, launch: Launch, device: int) -> float:
        return self._works(launch).seconds(self._rates[device])


def evicted_share(programs: Iterable[Program]) -> float:
    """How much of what is in the caches a run of these programs pushes out."""
    return min(sum(estimate(program.nbytes) for program in programs) / EVICTING_BYTES, 1.0)


def _rates_for(program: Program, rates: Rates) -> Rates:
    slowdown = 1 + evicted_share([program]) * (1 / rates.uncached_speed - 1)
    return replace(rates, bytes_per_second=rates.bytes_per_second / slowdown)


def _fresh_bytes(launch: Launch) -> int:
    inputs = {value.buffer for value in launch.inputs}
    return sum([value.type.nbytes for value in launch.outputs if value.buffer not in inputs])


def _work(kernel: Kernel, fresh: int) -> Work:
    work, read = Work(), [0] * len(kernel.inputs)
    for step in kernel.body:
        work.add(step.primitive, step.type, *map(kernel.type_of, step.operands))
        for value in step.operands:
            if value < len(read):
                nbytes = bytes_read(step.primitive, step.type, kernel.inputs[value])
                read[value] = max(read[value], nbytes)
    last = kernel.body[-1]
    if (
        isinstance(last.primitive, Standalone)
        and last.primitive.overwrites is not None
        and not fresh
    ):
        table = kernel.behind_reshapes(last.operands[last.primitive.overwrites])
        read[table] = last.primitive.bytes_in_place(last.type, *map(kernel.type_of, last.operands))
    work.nbytes = sum(read) + WRITE_WEIGHT * fresh
    return work


def step_seconds(
    step: Step, program: Program, edges: Mapping[int, Edge], topology: Topology, times: LaunchTimes
) -> float:
    """How long a step occupies its device, any waiting aside."""
    index, device = program.device, topology.devices[program.device]
    match step:
        case Launch():
            parts = step.division.parts if step.division else 1
            if topology.timings and (key := (index, step.kernel)) in topology.timings:
                return topology.timings[key] / parts
            return times(step, index) * op_factor(step.ops, topology) / parts
        case HostCall():
            return host_seconds(device, sum(x.type.nbytes for x in step.inputs + step.outputs))
        case Repeat() | Select():
            return host_seconds(device, values_read(step)[0].type.nbytes)
        case Send():
            links = (topology.link(index, to) for to in edges[step.edge].destinations)
            handling = sum(link.handling_seconds for link in links)
            return (
                device.rates.drain_seconds + _copy_seconds(step, program, edges, device) + handling
            )
        case Recv():
            link = topology.link(edges[step.edge].source, index)
            return _copy_seconds(step, program, edges, device) + link.handling_seconds
    return 0.0


def _copy_seconds(
    step: Send | Recv, program: Program, edges: Mapping[int, Edge], device: Device
) -> float:
    """Between the transport's memory and a buffer, unless the buffer is that memory."""
    if step.value is None or program.buffers[step.value.buffer].edge == edges[step.edge].slot:
        return 0.0
    nbytes = step.value.type.nbytes
    return staging_seconds(device, nbytes) or 2 * nbytes / device.rates.bytes_per_second
