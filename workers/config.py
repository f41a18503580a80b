"""Users' options for devices and strategies, and the Client that they open."""

from __future__ import annotations

import math
import os
import sys
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from typing import get_args

from dataflow.core.origin import Precision
from dataflow.errors import BadTypeError, BadValueError
from dataflow.support import switches
from dataflow.support.progress import stage
from placement.dashboard.writer import checked_folder
from placement.pipeline import Options
from placement.plan import Plan
from placement.strategies.base import Strategy
from workers.calibration.links import calibrated
from workers.cluster.discovery import find_hosts
from workers.devices import selection
from workers.devices.selection import DevicesArgument, LogicalDevice
from workers.driver.client import Client
from workers.driver.device_set import ElasticDeviceSet
from workers.driver.hosting import Hosting
from workers.driver.variables import Initial, unwritten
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


@dataclass(kw_only=True)
class ClientOptions:
    """Each means what it does to `Session`. They are checked before anything starts."""

    devices: DevicesArgument = None
    strategy: Strategy | None = None
    address: str | None = None
    logdir: str | os.PathLike[str] | None = None
    allow_soft_placement: bool = False
    log_device_placement: bool = False
    config: ConfigProto | None = None
    transport: str = "auto"
    timeout: float | None = None
    deterministic: bool = False
    precision: Precision = "float32"

    def __post_init__(self) -> None:
        strategy, config, timeout = self.strategy, self.config, self.timeout
        if strategy is not None and not isinstance(strategy, Strategy):
            raise BadTypeError(
                f"strategy is one from df.distribute, like MirroredStrategy(), not {strategy!r}."
            )
        if config is not None and not isinstance(config, ConfigProto):
            raise BadTypeError(f"config is a df.ConfigProto, not {config!r}.")
        if self.transport not in ("auto", "ray"):
            raise BadValueError(f"transport is 'auto' or 'ray', not {self.transport!r}.")
        if not (isinstance(self.precision, str) and self.precision in get_args(Precision)):
            raise BadValueError(
                f"precision is the string 'float32' or 'bfloat16', not {self.precision!r}."
            )
        if not (timeout is None or (isinstance(timeout, Real) and 0 < float(timeout) < math.inf)):
            raise BadValueError(
                f"timeout is a positive number of seconds, or None, not {timeout!r}."
            )
        self._folder = None if self.logdir is None else checked_folder(self.logdir)

    @stage("starting")
    def open(self, hosting: type[Hosting] = Hosting, initial: Initial = unwritten) -> Client:
        """`initial` gives the value of a variable that is needed before it has been written."""
        config = self.config or ConfigProto()
        host = hosting(self.address, self.transport, tunes=not self.deterministic)
        soft = self.allow_soft_placement or config.allow_soft_placement
        measured = partial(calibrated, launch=host.launch, transport=self.transport)
        device_set = ElasticDeviceSet(
            config._devices(self.address) if self.devices is None else self.devices,
            host,
            measured
            if host.is_measured and not self.deterministic
            else lambda bindings, _: nominal(bindings),
            Options(self.strategy, soft, self.deterministic, self.precision),
            initial,
            timeout=None if self.timeout is None else float(self.timeout),
            on_plan=partial(_log, self.log_device_placement or config.log_device_placement),
        )
        return Client(device_set, self._folder)


def _log(is_asked_for: bool, plan: Plan) -> None:
    if is_asked_for or switches.debugging("plan"):
        print(plan._placement_log(), file=sys.stderr)
