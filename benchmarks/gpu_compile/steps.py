"""What whole steps ask of the host and the memory, counted on GPUs that only keep count."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks.gpu_compile.compilers import GPUS
from benchmarks.gpu_compile.models import training_step
from dataflow.core.device_names import DeviceName
from placement.pipeline import Options, make_plan
from placement.schedule.schedule import Schedule
from placement.strategies.mirrored import MirroredStrategy
from placement.topology import DRIVER, Device, Rates, Topology
from workers.backends.base import Call, Reading
from workers.backends.numpy import NumpyBackend
from workers.codegen.functions import Functions
from workers.codegen.generate import generate
from workers.driver import launch
from workers.driver.runner import Runner

# About what its data sheet gives. Rates decide which gradients share a message.
_H100 = Rates(50e12, 40e12, 25e12, 3e12, launch_seconds=10e-6, drain_seconds=20e-6)


class Count(NamedTuple):
    measure: str
    value: float
    target: float


class _Counting(NumpyBackend):
    """The host waits if it blocks on work that it has queued since it last did."""

    uses_host_memory = False

    def __init__(self) -> None:
        self.enqueues = self.waits = self._awaited = 0

    def allocate(self, nbytes: int) -> np.ndarray:
        return np.empty(0)

    def write(self, memory: np.ndarray, array: np.ndarray, offset: int = 0) -> None:
        """An upload is staged, and not waited for."""

    start_write = write

    def read(self, memory: np.ndarray, into: np.ndarray, offset: int = 0) -> None:
        self.start_read(memory, into).wait()

    def start_read(self, memory: np.ndarray, into: np.ndarray) -> Reading:
        into[...] = 0
        return Reading(lambda: False, self.finish)

    def prepare(self, calls: Sequence[Call]) -> list[Callable[[], object]]:
        stages = Functions(GPUS["sm_90"].target, generate).for_plan([x.kernel for x in calls])
        return [partial(self._enqueue, len(each)) for each in stages]

    def finish(self) -> None:
        self.waits += self._awaited < self.enqueues
        self._awaited = self.enqueues

    def working_bytes(self, kernel: object) -> int:
        return 0

    def pin(self, *hosts: np.ndarray) -> Callable[[], None]:
        return lambda: None

    def flush(self) -> None:
        """It does not wait."""

    def _enqueue(self, count: int) -> None:
        self.enqueues += count


def counts() -> Iterator[Count]:
    schedule = _scheduled("gpt2", 1, Options(precision="bfloat16"))
    nbytes = sum(buffer.nbytes for buffer in schedule.programs[0].buffers)
    yield Count("GPT-2 in bfloat16: GiB of memory", round(nbytes / (1 << 30), 2), 7)
    enqueues, waits = _second_step(schedule)
    yield Count("GPT-2 in bfloat16: host waits", waits, 2)
    yield Count("GPT-2 in bfloat16: enqueues", enqueues, 400)
    edges = _scheduled("resnet50", 2, Options(MirroredStrategy())).edges
    sends = max(sum(x.source == gpu and 1 - gpu in x.destinations for x in edges) for gpu in (0, 1))
    yield Count("ResNet-50 on two GPUs: sends", sends, 115)


def _scheduled(model: str, gpus: int, options: Options) -> Schedule:
    names = (DeviceName(0, "GPU", index) for index in range(gpus))
    devices = tuple(
        Device(name, driver="opencl", uses_host_memory=False, rates=_H100) for name in names
    )
    return make_plan(training_step(model).lower(), Topology(devices), options)._schedule


def _second_step(schedule: Schedule) -> tuple[int, int]:
    gpu, homes = _Counting(), schedule.homes
    fed = sorted(
        (x for x in schedule.edges if x.source == DRIVER), key=lambda edge: edge.argument or 0
    )
    feeds = [np.zeros(x.type.shape, x.type.dtype.dtype) for x in fed if x.type]

    def initial(name: str, *_: object) -> np.ndarray:
        return np.zeros(homes[name].type.shape, homes[name].type.dtype.dtype)

    with closing(Runner(*launch.on_backends([gpu]), initial)) as runner:
        runner.run(schedule, feeds)
        runner.settle()
        enqueues, waits = gpu.enqueues, gpu.waits
        runner.run(schedule, feeds)
        runner.settle()
        return gpu.enqueues - enqueues, gpu.waits - waits
