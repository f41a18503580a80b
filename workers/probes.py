"""The small graphs that calibration times. They are planned and run as any user's graph is.

Each figure is what is left of a probe's time once the figures before it have explained their part.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np

import dataflow as df
from dataflow.request import Request
from placement.cost import launch_work
from placement.pipeline import Options, make_plan
from placement.plan import Schedule
from placement.program import Launch, Step
from placement.simulate import simulate
from placement.topology import DriverCosts, Link, Rates, Topology
from workers.crew import Crew
from workers.initialiser import Initialiser
from workers.runner import Runner
from workers.transport.base import DriverTransport

_ROUNDS = 5
_ROUND_SECONDS = 0.01
_REPEATS = 24
_LARGE = 1 << 20  # elements: more than a core's own caches hold
# Noise may leave nothing over for a figure, which then gets these.
_LEAST_SECONDS = 1e-7
_UNLIMITED = 1e15


@dataclass(frozen=True)
class _Probe:
    fetches: Any
    feeds: Mapping[df.Tensor, np.ndarray]
    schedule: Schedule


class Bench:
    def __init__(self, crew: Crew, transport: DriverTransport, topology: Topology) -> None:
        self.graph, self.topology = df.Graph(), topology
        self._runner = Runner(crew, transport, Initialiser(self.graph).first)

    def on(self, device: int) -> AbstractContextManager[None]:
        return self.graph.device(self.topology.name_of(device))

    def probe(self, fetches: Any, feeds: Mapping[df.Tensor, np.ndarray] | None = None) -> _Probe:
        computation = Request(self.graph, fetches, feeds).lower()
        schedule = make_plan(computation, self.topology, Options(deterministic=True))._schedule
        return _Probe(fetches, feeds or {}, schedule)

    def seconds(self, *probes: _Probe) -> list[float]:
        """Each one's whole run: the best median of several turns, so that noise falls on all."""
        rounds = [[self._median(probe) for probe in probes] for _ in range(_ROUNDS)]
        return [min(column) for column in zip(*rounds, strict=True)]

    def step_seconds(self, probe: _Probe) -> list[tuple[Step, float]]:
        (program,) = probe.schedule.programs
        samples = []
        for _ in range(2 * _ROUNDS):
            self._runner.run(probe.schedule, list(probe.feeds.values()), timed=True)
            samples.append(np.diff(self._runner.times()[program.device])[:, 0])
        return list(zip(program.steps, np.median(samples, axis=0).tolist(), strict=True))

    def close(self) -> None:
        self._runner.crew.close()
        self._runner.close()

    def _median(self, probe: _Probe) -> float:
        self._run(probe)
        times: list[float] = []
        while sum(times) < _ROUND_SECONDS:
            start = perf_counter()
            self._run(probe)
            times.append(perf_counter() - start)
        return median(times)

    def _run(self, probe: _Probe) -> None:
        request = Request(self.graph, probe.fetches, probe.feeds)
        request.pack(self._runner.run(probe.schedule, request.feeds))


def _stored(*shape: int) -> df.Variable:
    return df.Variable(np.full(shape, 0.25, np.float32))


def _repeated(change: Callable[[df.Tensor, int], df.Tensor], x: df.Tensor, count: int) -> df.Tensor:
    for turn in range(count):
        x = change(x, turn)
    return x


def rates(bench: Bench, device: int, is_card: bool) -> Rates:
    scale = 4 if is_card else 1
    with bench.graph.as_default(), bench.on(device):
        tiny, large = _stored(4, 4), _stored(_LARGE * scale**2)
        counts = 1, 1 + 4 * _REPEATS
        chains = [_repeated(lambda x, _: df.matmul(x, tiny), tiny, count) for count in counts]
        x = _stored(_LARGE // 16 * scale**4)
        images, filters = _stored(16 * scale**2, 14, 14, 32), _stored(3, 3, 32, 64)
        results = {
            "bytes_per_second": large + _stored(_LARGE * scale**2),
            "elementwise_flops": df.sqrt(df.exp(x) / (x * x + 1.0)),
            "flops": df.matmul(
                _stored(256 * scale, 512 * scale), _stored(512 * scale, 512 * scale)
            ),
            "convolution_flops": df.nn.conv2d(images, filters, [1, 1, 1, 1], "SAME"),
        }
        # A variable takes each result, so that nothing large leaves the device.
        kept = [df.assign(_stored(*y.shape.as_list()), y).op for y in results.values()]
        fed = df.placeholder(df.float32, [_LARGE])
    steps = bench.step_seconds(bench.probe([kept, chains[1]]))
    timed = [(step, seconds) for step, seconds in steps if isinstance(step, Launch)]
    short, long = bench.seconds(*map(bench.probe, chains))
    launch = max((long - short) / (4 * _REPEATS), _LEAST_SECONDS)
    # Most of the timed kernels are the chain's, which take no time but to launch and to await.
    drain = max(median(seconds for _, seconds in timed) - launch, _LEAST_SECONDS)
    found = Rates(_UNLIMITED, _UNLIMITED, _UNLIMITED, _UNLIMITED, launch, drain)
    for name, result in results.items():
        step, seconds = next(pair for pair in timed if result.op.name in pair[0].ops)
        work = launch_work(step)
        # A kernel overlaps its arithmetic with its reads, so these never explain all its time.
        left = max(seconds - drain - work.seconds(found), seconds / 4)
        amount = work.seconds(replace(found, **{name: 1.0})) - work.seconds(found)
        found = replace(found, **{name: amount / left})
    if bench.topology.devices[device].uses_host_memory:
        return found
    staging = bench.probe(fed, {fed: np.zeros(_LARGE, np.float32)})
    there_and_back = sum(seconds for _, seconds in bench.step_seconds(staging))
    return replace(found, staging_bytes_per_second=2 * 4 * _LARGE / there_and_back)


def links(bench: Bench, topology: Topology) -> tuple[DriverCosts, Link]:
    """The costs of the driver, and of the link between the first two devices."""
    other = min(1, len(topology.devices) - 1)

    def hop(x: df.Tensor, turn: int) -> df.Tensor:
        with bench.on(0 if turn % 2 else other):
            return -x

    with bench.graph.as_default():
        with bench.on(other):
            far = _stored(1)
        with bench.on(0):
            near, large = _stored(1), _stored(_LARGE)
            small_feeds = {
                df.placeholder(df.float32, [1]): np.ones(1, np.float32) for _ in range(8)
            }
            large_feed = {df.placeholder(df.float32, [_LARGE]): np.ones(_LARGE, np.float32)}
            probes = [
                bench.probe(near),
                bench.probe(list(small_feeds), small_feeds),
                bench.probe(next(iter(large_feed))[:1], large_feed),
            ]
        if other:
            probes += map(bench.probe, ([near, far], _repeated(hop, near, _REPEATS)))
            probes.append(bench.probe(_repeated(hop, -large, 2)[:1]))
    measured = bench.seconds(*probes)
    driver, link = DriverCosts(0.0, _LEAST_SECONDS, 0.0, _UNLIMITED), Link(0.0, _UNLIMITED, 0.0)

    def left(index: int) -> float:
        known = replace(topology, driver=driver, default_link=link)
        expected = simulate(probes[index].schedule, known).seconds
        return max(measured[index] - expected, _LEAST_SECONDS)

    driver = replace(driver, array_seconds=max((left(1) - left(0)) / 15, _LEAST_SECONDS))
    if other:
        second = min(max(left(3) - left(0), _LEAST_SECONDS), left(0))
        driver = replace(driver, device_seconds=second)
    driver = replace(driver, run_seconds=left(0))
    driver = replace(driver, bytes_per_second=4 * _LARGE / left(2))
    if not other:
        return driver, Link()
    # How a hop divides between its sender, the way and its receiver is not measured.
    crossing = left(4) / _REPEATS
    link = Link(crossing / 2, _UNLIMITED, crossing / 4)
    return driver, replace(link, bytes_per_second=2 * 4 * _LARGE / left(5))
