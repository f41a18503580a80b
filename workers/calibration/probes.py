"""The small graphs that calibration times. They are planned and run as any user's graph is.

Each figure is what is left of a probe's time once the figures before it have explained their part.
Devices differ in speed by a factor of a million, so a probe is made only as large as a smaller one
has shown to be quick, and is repeated only while time remains.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import takewhile
from statistics import median
from time import perf_counter
from typing import Any, TypeAlias

import numpy as np

import dataflow as df
from dataflow.lowering.request import Request
from placement.cost.simulate import simulate
from placement.cost.steps import launch_work
from placement.schedule.program import Launch, Step
from placement.schedule.schedule import Schedule
from placement.topology import EVICTING_BYTES, DriverCosts, Link, Rates, Topology
from workers.devices.selection import DeviceBinding
from workers.driver.client import Client, Executable
from workers.driver.device_set import DeviceSet
from workers.driver.initialiser import Initialiser
from workers.driver.runner import Runner
from workers.driver.worker_group import WorkerGroup
from workers.planning.topology import rated
from workers.transport.base import DriverTransport

Launcher: TypeAlias = Callable[[Sequence[DeviceBinding]], tuple[WorkerGroup, DriverTransport]]

_ROUNDS = 9
_ROUND_SECONDS = 0.006
# After this long, a measurement begins no further round.
_MEASURING_SECONDS = 1.5
# The longest that one run of a probe should take.
_PROBE_SECONDS = 0.2
# The sides of a product, as parts of those that suit a CPU. The largest fills a GPU.
_SCALES = (1 / 8, 1 / 4, 1 / 2, 1, 2, 4)
_PRODUCT_FLOPS = 2 * 256 * 512 * 512  # at a scale of 1
_REPEATS = 24
_ARRAYS = 8
_LARGE = 1 << 20  # elements: more than a core's own caches hold
# Noise may leave nothing over for a figure, which then gets these.
_LEAST_SECONDS = 1e-7
_UNLIMITED = 1e15
_FASTEST_COPY = 100e9


@dataclass(frozen=True)
class TransferCosts:
    driver: DriverCosts
    link: Link
    contention: float


@dataclass(frozen=True)
class _Probe:
    fetches: Any
    feeds: Mapping[df.Tensor, np.ndarray]
    executable: Executable
    schedule: Schedule


class Bench:
    """A second Client on a Session's workers: it leaves nothing there, and has no memory limit."""

    def __init__(self, bindings: Sequence[DeviceBinding], launch: Launcher) -> None:
        whole = [replace(x, device=replace(x.device, memory=x.hardware.memory)) for x in bindings]
        self.graph, self.topology = df.Graph(), rated(whole)
        runner = Runner(*launch(whole), Initialiser(self.graph).first)
        self._client = Client(DeviceSet(runner, self.topology))

    def on(self, device: int) -> AbstractContextManager[None]:
        return self.graph.device(self.topology.name_of(device))

    def probe(self, fetches: Any, feeds: Mapping[df.Tensor, np.ndarray] | None = None) -> _Probe:
        computation = Request(self.graph, fetches, feeds).lower(simplified=False)
        executable = self._client.compile(computation)
        return _Probe(fetches, feeds or {}, executable, executable.plan()._schedule)

    def seconds(self, *probes: _Probe) -> list[float]:
        """Each one's whole run: the best median of several turns, so that noise falls on all."""
        for probe in probes:
            self._run(probe)
        rounds = [[self._median(probe) for probe in probes] for _ in _rounds(_ROUNDS)]
        return [min(column) for column in zip(*rounds, strict=True)]

    def step_seconds(self, probe: _Probe) -> list[tuple[Step, float]]:
        (program,) = probe.schedule.programs
        self._run(probe)
        samples = []
        for _ in _rounds(2 * _ROUNDS):
            # A core that has slept through a Ray call starts slowly.
            self._run(probe)
            times = probe.executable.profile(*probe.feeds.values())
            samples.append(np.diff(times[program.device])[:, 0])
        return list(zip(program.steps, np.quantile(samples, 0.2, axis=0).tolist(), strict=True))

    def rough_seconds(self, probe: _Probe) -> float:
        """Roughly its whole run. The first, which may compile it, is seldom the quickest."""
        return min(self._timed(probe) for _ in range(3))

    def cold_seconds(self, probe: _Probe) -> float:
        """Its whole run, when none of its code or data is in the host's caches."""
        filler, times = np.ones(EVICTING_BYTES, np.uint8), []
        for _ in _rounds(_ROUNDS):
            filler += 1
            times.append(self._timed(probe))
        return median(times)

    def close(self) -> None:
        self._client.close()

    def _median(self, probe: _Probe) -> float:
        self._run(probe)
        times: list[float] = []
        while sum(times) < _ROUND_SECONDS:
            times.append(self._timed(probe))
        return median(times)

    def _timed(self, probe: _Probe) -> float:
        start = perf_counter()
        self._run(probe)
        return perf_counter() - start

    def _run(self, probe: _Probe) -> None:
        """With the work that a Session does on its arguments, which is a part of the cost."""
        request = Request(self.graph, probe.fetches, probe.feeds)
        request.pack(probe.executable(*request.feeds))


def _rounds(most: int) -> Iterator[int]:
    deadline = perf_counter() + _MEASURING_SECONDS
    return takewhile(lambda done: not done or perf_counter() < deadline, range(most))


def _stored(*shape: float, dtype: df.DType = df.float32) -> df.Variable:
    return df.Variable(np.full([max(int(size), 1) for size in shape], 0.25, dtype.dtype))


def _kept(x: df.Tensor) -> df.Operation:
    """Puts a result in a variable, so that it need not leave the device."""
    return df.assign(_stored(*x._type.shape, dtype=x.dtype), x).op


def _product(scale: float, dtype: df.DType = df.float32) -> df.Tensor:
    a, b = (_stored(rows * scale, 512 * scale, dtype=dtype) for rows in (256, 512))
    return df.matmul(a, b)


def _repeated(change: Callable[[df.Tensor, int], df.Tensor], x: df.Tensor, count: int) -> df.Tensor:
    for turn in range(count):
        x = change(x, turn)
    return x


def _largest_scale(seconds: float, scale: float, most: float) -> float:
    """The largest at which a product is quick, given that it takes `seconds` at `scale`."""
    quick = (x for x in _SCALES if x <= most and seconds * (x / scale) ** 3 <= _PROBE_SECONDS)
    return max(quick, default=_SCALES[0])


def _pilot(bench: Bench, device: int, most: float) -> tuple[float, float]:
    """The scale that suits a device, and how long a run of one launch takes there.

    Latency hides a small product's own time, so a fast device may take a few tries to get there.
    """
    with bench.graph.as_default(), bench.on(device):
        latency = bench.rough_seconds(bench.probe(df.matmul(_stored(4, 4), _stored(4, 4))))
        scale = _SCALES[0]
        while True:
            seconds = bench.rough_seconds(bench.probe(_kept(_product(scale))))
            larger = _largest_scale(max(seconds - latency, seconds / 4), scale, most)
            if larger <= scale or larger == most:
                return max(larger, scale), latency
            scale = larger


def rates(bench: Bench, device: int, is_gpu: bool) -> Rates:
    scale, latency = _pilot(bench, device, _SCALES[-1] if is_gpu else 1)
    launches = min(max(int(_PROBE_SECONDS / latency), 8), 4 * _REPEATS)
    # All the work shrinks as a product's does. It grows as a GPU needs, to be kept busy.
    down, up = min(scale, 1), max(scale, 1)
    elements = _LARGE * down**3 * up**2
    with bench.graph.as_default(), bench.on(device):
        first, tiny, large = _stored(4, 4), _stored(4, 4), _stored(elements)
        counts = 1, 1 + launches
        chains = [_repeated(lambda x, _: df.matmul(x, tiny), first, count) for count in counts]
        x = _stored(elements / 16 * up**2)
        images = _stored(16 * down * up**2, 14, 14, 32 * down)
        filters = _stored(3, 3, 32 * down, 64 * down)
        results = {
            "bytes_per_second": large + _stored(elements),
            "elementwise_flops": df.sqrt(df.exp(x) / (x * x + 1.0)),
            "flops": _product(scale),
            "convolution_flops": df.nn.conv2d(images, filters, [1, 1, 1, 1], "SAME"),
            "bfloat16_speed": _product(scale, df.bfloat16),
        }
        kept = list(map(_kept, results.values()))
        fed = df.placeholder(df.float32, [staged := int(_LARGE * down**3)])
    steps = bench.step_seconds(bench.probe([kept, chains[1]]))
    timed = [(step, seconds) for step, seconds in steps if isinstance(step, Launch)]
    short, long = bench.seconds(*map(bench.probe, chains))
    launch = max((long - short) / launches, _LEAST_SECONDS)
    # Most of the timed kernels are the chain's, which take no time but to launch and to await.
    drain = max(median(seconds for _, seconds in timed) - launch, _LEAST_SECONDS)
    found = Rates(
        _UNLIMITED, _UNLIMITED, _UNLIMITED, _UNLIMITED, launch, drain, bfloat16_speed=_UNLIMITED
    )
    for name, result in results.items():
        own = [pair for pair in timed if result.op.name in pair[0].ops]
        step, seconds = max(own, key=lambda pair: pair[1])
        work = launch_work(step)
        # Reads hide behind elementwise arithmetic, and never explain all of a product's time.
        known = (
            replace(found, bytes_per_second=_UNLIMITED) if name == "elementwise_flops" else found
        )
        left = max(seconds - drain - work.seconds(known), seconds / 4)
        amount = work.seconds(replace(known, **{name: 1.0})) - work.seconds(known)
        found = replace(found, **{name: amount / left})
    if bench.topology.devices[device].uses_host_memory:
        return replace(found, uncached_speed=_uncached_speed(bench, device, found))
    # A GPU's probes are larger than its caches already.
    staging = bench.probe(fed, {fed: np.zeros(staged, np.float32)})
    there_and_back = sum(seconds for _, seconds in bench.step_seconds(staging))
    return replace(found, staging_bytes_per_second=2 * 4 * staged / there_and_back)


def _uncached_speed(bench: Bench, device: int, known: Rates) -> float:
    if EVICTING_BYTES / known.bytes_per_second > _PROBE_SECONDS / 10:
        return 1.0  # Something other than its memory holds such a device back.
    with bench.graph.as_default(), bench.on(device):
        one, other = (df.Variable(df.zeros([EVICTING_BYTES // 8])) for _ in range(2))
        update = df.assign(one, one + other).op
    steps = bench.step_seconds(bench.probe(update))
    timed = [(step, seconds) for step, seconds in steps if isinstance(step, Launch)]
    step, seconds = max(timed, key=lambda pair: pair[1])
    return min(launch_work(step).seconds(known) / seconds, 1.0)


def transfer_costs(bench: Bench, topology: Topology) -> TransferCosts:
    """What the driver costs, and how the first two devices reach and hinder each other."""
    pair = [device.rates for device in topology.devices[:2]]
    scale = _largest_scale(2 * _PRODUCT_FLOPS / min(x.flops for x in pair), 1, 1)
    hops = int(_PROBE_SECONDS / max(x.launch_seconds + x.drain_seconds for x in pair))
    hops, elements = min(max(hops // 2 * 2, 2), _REPEATS), int(_LARGE * scale**3)
    probes = _transfer_probes(bench, len(pair) - 1, scale, hops, elements)
    measured = dict(zip(probes, bench.seconds(*probes.values()), strict=True))
    driver = DriverCosts(0.0, _LEAST_SECONDS, 0.0, _UNLIMITED)
    link = Link(0.0, _UNLIMITED, 0.0)

    def left(name: str) -> float:
        known = replace(topology, driver=driver, default_link=link)
        return max(measured[name] - simulate(probes[name].schedule, known).seconds, _LEAST_SECONDS)

    each_array = (left("many arrays") - left("empty")) / (2 * _ARRAYS - 1)
    driver = replace(driver, array_seconds=max(each_array, _LEAST_SECONDS))
    if "two devices" in probes:
        second = min(max(left("two devices") - left("empty"), _LEAST_SECONDS), left("empty"))
        driver = replace(driver, device_seconds=second)
    driver = replace(driver, run_seconds=left("empty"))
    driver = replace(driver, bytes_per_second=_rate(2 * 4 * elements, left("large array")))
    refill = bench.cold_seconds(probes["empty"]) - measured["empty"]
    driver = replace(driver, refill_seconds=max(refill, _LEAST_SECONDS))
    if "two devices" not in probes:
        return TransferCosts(driver, Link(), 1.0)
    # How a hop divides between its sender, the way and its receiver is not measured.
    crossing = left("small hops") / hops
    link = Link(crossing / 2, _UNLIMITED, crossing / 4)
    link = replace(link, bytes_per_second=_rate(2 * 4 * elements, left("large hops")))
    one, other = topology.devices[:2]
    # Unlike devices would differ anyway, and the simulator has those of one core take turns.
    twins = one.rates == other.rates and one.processors.isdisjoint(other.processors)
    contention = measured["both busy"] / measured["one busy"] if twins else 1.0
    return TransferCosts(driver, link, min(max(contention, 1.0), 2.0))


def _rate(nbytes: int, seconds: float) -> float:
    return min(nbytes / seconds, _FASTEST_COPY)


def _transfer_probes(
    bench: Bench, other: int, scale: float, hops: int, elements: int
) -> dict[str, _Probe]:
    """They share kernels with each other and with `rates`, since compiling takes longest."""

    def hop(x: df.Tensor, turn: int) -> df.Tensor:
        with bench.on(0 if turn % 2 else other):
            return x + x

    def busy(device: int) -> list[df.Operation]:
        with bench.on(device):
            return [_kept(_product(scale)) for _ in range(2)]

    with bench.graph.as_default():
        with bench.on(other):
            far = _stored(1)
        with bench.on(0):
            near, large = _stored(1), _stored(elements)
            small = {df.placeholder(df.float32, [1]): np.ones(1, "f") for _ in range(_ARRAYS)}
            fed = df.placeholder(df.float32, [elements])
            # As in a training step, there is a kernel to await, and a write to commit and to log.
            update = _kept(near + near)
            probes = {
                "empty": bench.probe([update, near]),
                "many arrays": bench.probe([update, list(small)], small),
                "large array": bench.probe([update, fed], {fed: np.ones(elements, np.float32)}),
            }
            if other:
                probes["two devices"] = bench.probe([update, near, far])
                probes["small hops"] = bench.probe([update, _repeated(hop, near, hops)])
                probes["large hops"] = bench.probe(_kept(_repeated(hop, large, 2)))
                probes["one busy"] = bench.probe(work := busy(0))
                probes["both busy"] = bench.probe([work, busy(other)])
    return probes
