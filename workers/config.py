"""A Session's options, as ported scripts pass them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from numbers import Real

from dataflow.core.graph import Graph
from dataflow.errors import BadTypeError, BadValueError
from placement.strategies.base import Strategy
from placement.topology import Topology
from workers.calibration.links import calibrated
from workers.cluster.discovery import find_hosts
from workers.devices import selection
from workers.devices.selection import DeviceBinding, DevicesArgument, LogicalDevice
from workers.driver.hosting import Hosting
from workers.planning.topology import nominal


@dataclass(kw_only=True, slots=True)
class GPUOptions:
    """These change nothing, since a Session takes only the memory that its plans need.

    For a limit, use `LogicalDevice(memory_limit=...)`.
    """

    allow_growth: bool = False
    per_process_gpu_memory_fraction: float = 0.0


@dataclass(kw_only=True, slots=True)
class ConfigProto:
    """The two placement flags of a Session, and limits on its devices. The rest change nothing.

    Unless the Session is given `devices`, `device_count` is the most GPUs that it takes, as in
    `{"GPU": 0}`, and how many CPU devices it has if it takes none.
    """

    allow_soft_placement: bool = False
    log_device_placement: bool = False
    gpu_options: GPUOptions = field(default_factory=GPUOptions)
    intra_op_parallelism_threads: int = 0
    inter_op_parallelism_threads: int = 0
    device_count: dict[str, int] = field(default_factory=dict)

    def _devices(self, address: str | None) -> DevicesArgument:
        counts = self.device_count
        if not counts:
            return None
        least = {"CPU": 1, "GPU": 0}
        if any(
            not isinstance(n, int) or n < least.get(kind, math.inf) for kind, n in counts.items()
        ):
            raise BadValueError(f"device_count has a count for 'GPU' or 'CPU', not {counts!r}.")
        hosts = [] if counts.get("GPU") == 0 else find_hosts(address)
        if gpus := len(selection.default_gpus(hosts)):
            return min(gpus, counts.get("GPU", gpus))
        selection.warn_of_unusable_gpus(hosts, [])
        return [LogicalDevice("CPU")] * counts.get("CPU", 1)


def topology_of(
    hosting: Hosting, deterministic: bool
) -> Callable[[Sequence[DeviceBinding]], Topology]:
    if deterministic or not hosting.is_measured:
        return nominal
    return partial(calibrated, launch=hosting.launch, transport=hosting.transport)


def check_arguments(
    strategy: object, graph: object, config: object, transport: object, timeout: object
) -> None:
    if strategy is not None and not isinstance(strategy, Strategy):
        raise BadTypeError(
            f"strategy is one from df.distribute, like MirroredStrategy(), not {strategy!r}."
        )
    for name, value, kind in (("graph", graph, Graph), ("config", config, ConfigProto)):
        if value is not None and not isinstance(value, kind):
            raise BadTypeError(f"{name} is a df.{kind.__name__}, not {value!r}.")
    if transport not in ("auto", "ray"):
        raise BadValueError(f"transport is 'auto' or 'ray', not {transport!r}.")
    if timeout is not None and not (isinstance(timeout, Real) and 0 < float(timeout) < math.inf):
        raise BadValueError(f"timeout is a positive number of seconds, or None, not {timeout!r}.")
