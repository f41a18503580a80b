"""Opening the backend for a piece of hardware, in the process that will use it."""

from __future__ import annotations

import warnings
from contextlib import nullcontext
from functools import partial

from dataflow.errors import UnavailableError, UnimplementedError
from dataflow.support import switches, system
from workers.backends import pocl_threads
from workers.backends.base import Backend
from workers.backends.numpy import NumpyBackend
from workers.devices import verdicts
from workers.devices.hardware import WRONG
from workers.devices.survey import Hardware
from workers.runtime.worker import Settings

# A CPU's work-item keeps up to 2 MiB there. This is what Linux usually gives.
_STACK_BYTES = 8 << 20


def open_backend(hardware: Hardware, settings: Settings) -> Backend:
    if hardware.driver == "numpy":
        return NumpyBackend()
    system.widen_stacks(_STACK_BYTES)
    # Drivers read their settings as they load, so OpenCL is imported no sooner than this.
    from workers.backends import autotuning
    from workers.backends.gpu import backend_for
    from workers.devices import probe

    usual = "gpu" if settings.simulated_gpu else None
    schedule = dict(settings.environment).get("DATAFLOW_SCHEDULE") or usual
    is_pocl = hardware.driver == "pocl"
    with pocl_threads.pinned() if is_pocl and schedule != "gpu" else nullcontext():
        device = probe.find(hardware.identity, hardware.version)
    if device is None:
        raise UnavailableError(
            f"The {hardware.driver} driver does not list {hardware.model} in this process. "
            "Run `dataflow devices` to probe the drivers again."
        )
    backend = backend_for(device, schedule, own_memory=settings.simulated_gpu)
    if switches.enabled("self_test"):
        backend.check_feature = partial(_feature_fault, hardware, backend.target.schedule)
    if settings.tunes and switches.enabled("tuning") and autotuning.is_worth_tuning(device):
        backend.tune = partial(autotuning.tuned, device)
    return backend


def _feature_fault(hardware: Hardware, schedule: str, feature: str) -> str:
    """Attention has no plainer kernel to fall back on: only another plan does without it."""
    from workers.codegen.attention.gpu import PLAIN

    fault = verdicts.feature_fault(hardware, schedule, feature)
    if feature != PLAIN or not fault:
        return fault
    advice = "With DATAFLOW_DISABLE=attention it runs as plain products, which take more memory."
    if fault.startswith(WRONG):
        raise UnimplementedError(
            f"{hardware.model} fails the check of attention ({fault}). {advice}"
        )
    # Such as a GPU that is too full for a second process.
    warnings.warn(
        f"{hardware.model}'s attention could not be checked: {fault} {advice}", stacklevel=2
    )
    return ""
