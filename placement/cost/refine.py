"""Corrects a topology by the kernel times of real steps.

A kernel's error has two parts: one that all the kernels on its device share, and one of its own.
The first changes the device's rates. The second stays with its ops, wherever they go next.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import geometric_mean

from placement.cost.simulate import simulate
from placement.cost.steps import LaunchTimes
from placement.schedule.program import Launch, repeats_of_steps
from placement.schedule.schedule import Schedule
from placement.topology import Device, Topology
from placement.work import op_factor

# A shorter kernel's time is mostly the noise of timing it.
_SHORTEST_KERNEL = 50e-6
# Times differ by this much from one minute to the next on a busy machine.
_NOISE = 0.2
# Whole steps are steadier than their kernels.
_PACE_NOISE = 1.07


def corrected(
    topology: Topology, schedule: Schedule, seconds: Mapping[int, Sequence[float]]
) -> Topology | None:
    """The topology that predicts these times for each device's steps. None if this one does."""
    factors, slowdowns = dict(topology.op_factors), {}
    error = whole = 0.0
    times = LaunchTimes(schedule.programs, topology)
    for program in schedule.programs:
        rates, kernels = topology.devices[program.device].rates, []
        repeats = repeats_of_steps(program.steps)
        for step, total, (count, is_exact) in zip(
            program.steps, seconds[program.device], repeats, strict=True
        ):
            if isinstance(step, Launch) and is_exact and count:
                timed = total / count
                expected = times(step, program.device) * op_factor(step.ops, topology)
                actual = max(timed - rates.drain_seconds, rates.launch_seconds)
                whole += actual
                if max(expected, actual) > _SHORTEST_KERNEL:
                    kernels.append((step.ops, expected, actual))
                    error += abs(actual - expected)
        if kernels:
            slowdown = sum(x[2] for x in kernels) / sum(x[1] for x in kernels)
            slowdowns[program.device] = slowdown
            for ops, expected, actual in kernels:
                factor = op_factor(ops, topology) * actual / expected / slowdown
                factors.update(dict.fromkeys(ops, factor))
    if error <= _NOISE * whole:
        return None

    def slowdown_of(index: int, device: Device) -> float:
        """An idle device is taken to be like its twins, unless it has been seen to differ."""
        twins = [s for d, s in slowdowns.items() if _alike(topology.devices[d], device)]
        return slowdowns.get(index) or geometric_mean(twins or [1.0])

    devices = tuple(_slowed(x, slowdown_of(index, x)) for index, x in enumerate(topology.devices))
    return replace(topology, devices=devices, op_factors=factors, basis="measured")


def paced(
    topology: Topology, schedule: Schedule, samples: Sequence[Mapping[int, Sequence[float]]]
) -> Topology | None:
    """The topology in which each device is as quick as it usually was. None if this one is.

    Unlike `corrected`, it counts the time that other programs took, since a batch is to be shared
    by what each device really gets done.
    """
    spans, sharing = simulate(schedule, topology).steps, topology.time_sharing()
    slowdowns = {}
    for program in schedule.programs:
        device = program.device
        repeats = repeats_of_steps(program.steps)
        kernels = [
            n for n, x in enumerate(program.steps) if isinstance(x, Launch) and repeats[n][1]
        ]
        draining = (
            sum(repeats[n][0] for n in kernels) * topology.devices[device].rates.drain_seconds
        )
        expected = sum(spans[device][n].seconds for n in kernels) * sharing[device] + draining
        totals = sorted(sum(sample[device][n] for n in kernels) for sample in samples)
        # A change counts only as far as most of the samples show it.
        actual = min(max(expected, totals[(len(totals) - 1) // 2]), totals[len(totals) // 2])
        if max(expected, actual) > _SHORTEST_KERNEL and actual > 0:
            slowdowns[device] = actual / expected
    if all(1 / _PACE_NOISE < slowdown < _PACE_NOISE for slowdown in slowdowns.values()):
        return None
    # An error that all share is the model's, and must not make like devices unlike.
    usual = geometric_mean(slowdowns.values())
    if max(slowdowns.values()) < _PACE_NOISE * min(slowdowns.values()):
        slowdowns = {}
    devices = (_slowed(x, slowdowns.get(index, usual)) for index, x in enumerate(topology.devices))
    return replace(topology, devices=tuple(devices), basis="measured")


def _alike(one: Device, other: Device) -> bool:
    return (one.driver, one.model, one.rates) == (other.driver, other.model, other.rates)


def _slowed(device: Device, factor: float) -> Device:
    return replace(device, rates=device.rates.times(1 / factor))
