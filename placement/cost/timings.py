"""Which of a plan's kernels are worth timing, and the topology that knows their times."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

from dataflow.primitives.custom import CustomKernel
from placement.cost.steps import LaunchTimes
from placement.fusion.kernel import Kernel
from placement.schedule.program import Launch, Program, repeats_of_steps, values_written
from placement.schedule.schedule import Schedule
from placement.topology import Topology

# A shorter program is mostly launches, whose cost calibration has measured.
_SHORTEST_PROGRAM = 100e-6
# What one round of the chosen kernels may take. Their stand-ins must fit beside the program too.
# No kernel gets over half of what is left, so the small ones are never crowded out.
_MOST_SECONDS = 1.0
_MOST_BYTES = 2 << 30
# A program this small is timed whole. It lives in the caches, so with each kernel launched only
# once, each would find more there than it does in a step.
_WHOLE_SECONDS, _WHOLE_BYTES = 0.05, 256 << 20


def dominant(program: Program, topology: Topology) -> list[int]:
    """The launches that are worth timing, by their places: at least each such kernel's first."""
    device = topology.devices[program.device]
    firsts: dict[Kernel, tuple[int, Launch, float]] = {}
    totals = Counter[Kernel]()
    # A user's own kernel may rely on anything about its operands.
    launches = [x for x in _launches(program, topology) if not x[1].kernel.find(CustomKernel)]
    for at, launch, count, seconds in launches:
        firsts.setdefault(launch.kernel, (at, launch, seconds))
        totals[launch.kernel] += count * (seconds - device.rates.launch_seconds)  # type: ignore[assignment]
    if totals.total() < _SHORTEST_PROGRAM:
        return []
    if totals.total() < _WHOLE_SECONDS and program.nbytes < min(_WHOLE_BYTES, device.memory / 4):
        return [at for at, *_ in launches]
    chosen, buffers = [], set[int]()
    time, room = _MOST_SECONDS, min(_MOST_BYTES, device.memory)
    for kernel, _ in totals.most_common():
        at, launch, seconds = firsts[kernel]
        new = {x.buffer for x in (*launch.inputs, *values_written(launch))} - buffers
        nbytes = sum(program.buffers[x].nbytes for x in new)
        if 2 * seconds <= time and 2 * nbytes <= room:
            chosen.append(at)
            time, room, buffers = time - seconds, room - nbytes, buffers | new
    return sorted(chosen)


def with_timings(
    topology: Topology, schedule: Schedule, seconds: Mapping[int, Mapping[int, float]]
) -> Topology:
    """`seconds` has, for each device, the whole time of one launch of some steps' kernels.

    They were taken with the other devices busy. Each op also keeps how far the rates were wrong
    about it, which serves for its kernels at other sizes.
    """
    timings: dict[tuple[int, Kernel], list[float]] = {}
    for program in schedule.programs:
        for at, each in seconds.get(program.device, {}).items():
            step = program.steps[at]
            assert isinstance(step, Launch)
            timings.setdefault((program.device, step.kernel), []).append(each)
    if not timings:
        return topology
    means = {key: sum(each) / len(each) for key, each in timings.items()}
    actual, expected = Counter[str](), Counter[str]()
    for program in schedule.programs:
        for _, launch, _, predicted in _launches(program, topology):
            if (timed := means.get((program.device, launch.kernel))) is not None:
                actual.update(dict.fromkeys(launch.ops, timed))
                expected.update(dict.fromkeys(launch.ops, predicted))
    factors = {**topology.op_factors} | {op: actual[op] / expected[op] for op in actual}
    return replace(topology, timings=means, op_factors=factors, contention=1.0, basis="measured")


def _launches(program: Program, topology: Topology) -> Iterator[tuple[int, Launch, int, float]]:
    """Each launch's place, how often it runs, and the seconds that the rates give it."""
    times, repeats = LaunchTimes([program], topology), repeats_of_steps(program.steps)
    for at, step in enumerate(program.steps):
        if isinstance(step, Launch):
            yield at, step, repeats[at][0], times(step, program.device)
