"""The devices of this host that work: each driver's list, less those that fail the self-test."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial

import psutil

from dataflow.errors import BadValueError
from dataflow.support import switches
from workers.devices import cores, gpus, libraries, memory
from workers.devices.gpus import Unusable
from workers.devices.hardware import Hardware
from workers.devices.listing import Listing, listed
from workers.devices.verdicts import Verdict, failure, verdict_on

INSTALL_ADVICE = (
    'Install one with `pip install "dataflow-cl[cpu]"` (x86-64, no root needed) or '
    "`sudo apt install pocl-opencl-icd`."
)
_SELF_TEST_ADVICE = (
    "If no other program is filling that GPU, update the driver or try another. "
    "`dataflow devices --check` tests it again, and prints what a bug report needs."
)


@dataclass(frozen=True)
class Survey:
    hardware: tuple[Hardware, ...]  # the preferred drivers first
    passed_over: tuple[tuple[str, str], ...]  # a library, and why
    unusable: tuple[Unusable, ...] = ()
    # Of every device that was tested, whether it passed or not.
    verdicts: Mapping[Hardware, Verdict] = field(default_factory=dict, hash=False)
    memory: int = 1 << 62  # the host's, in bytes

    def of_kind(self, kind: str, driver: str | None = None) -> list[Hardware]:
        """The GPUs, each once, or the ways to use the CPU, best first."""
        if driver == "numpy":
            return [numpy_hardware()] if kind == "CPU" else []
        if driver == "oclgrind":
            return [replace(x, kind=kind) for x in self.hardware if x.driver == driver][:1]
        allowed = [x for x in self.hardware if x.driver != "oclgrind"]
        allowed = [x for x in allowed if driver in (None, x.driver)]
        cpus = [x for x in allowed if x.kind == "CPU"]
        if kind == "CPU":
            return cpus if cpus or driver else [numpy_hardware()]
        if count := _simulated_gpus():
            return [replace(x, kind="GPU", simulated=n) for x in cpus[:1] for n in range(count)]
        return gpus.distinct(x for x in allowed if x.kind == "GPU")

    def verdict_on(self, device: Hardware) -> Verdict:
        """Empty if it was not tested. The first simulated GPU stands for them all."""
        return self.verdicts.get(replace(device, simulated=device.simulated and 0), {})

    def passed_over_otherwise(self) -> tuple[tuple[str, str], ...]:
        """Those that no unusable GPU's explanation covers."""
        told = " ".join(x.explanation for x in self.unusable)
        return tuple((name, why) for name, why in self.passed_over if f"{name}: {why}" not in told)


def numpy_hardware() -> Hardware:
    total = psutil.virtual_memory().total
    return Hardware("CPU", "numpy", "NumPy", total, total, True)


def _needs_self_test(device: Hardware) -> bool:
    """NumPy is the oracle, and a simulator would take hours."""
    return device.driver not in ("numpy", "oclgrind") and switches.enabled("self_test")


def cpu_drivers(devices: Iterable[Hardware]) -> set[Hardware]:
    """The drivers of the CPU that these use, and that must be tested. A simulated GPU uses one."""
    used = (x for x in devices if x.identity == "cpu" and _needs_self_test(x))
    return {replace(x, kind="CPU", simulated=None) for x in used}


def survey(
    *, oclgrind: bool = False, afresh: bool = False, retest: bool = False, test_cpus: bool = True
) -> Survey:
    """`afresh` asks each driver for its list again, and `retest` also repeats the self-tests.

    Without `test_cpus`, every driver of the CPU is presumed to work.
    """
    names = list(dict.fromkeys(libraries.candidates() + (libraries.oclgrind() if oclgrind else [])))
    # Each test has a time limit, which many at once on a job's few cores would pass.
    with ThreadPoolExecutor(len(cores.usable())) as pool:
        found = pool.map(partial(listed, afresh=afresh or retest), names)
        listings = dict(zip(names, found, strict=True))
        devices, passed_over = _candidates(listings)
        tested = [x for x in devices if _needs_self_test(x) or (retest and x.driver != "oclgrind")]
        tested = [x for x in tested if test_cpus or x.identity != "cpu"]
        if retest and _simulated_gpus():
            tested += Survey(tuple(devices), ()).of_kind("GPU")[:1]
        outcomes = pool.map(partial(verdict_on, afresh=retest), tested)
        verdicts = dict(zip(tested, outcomes, strict=True))
    faults = {x: f"failed the self-test {y}" for x in tested if (y := failure(verdicts[x]))}
    passed_over += [(x.library, f"{x} {fault}") for x, fault in faults.items()]
    working = tuple(x for x in devices if x not in faults)
    unusable = (*_failed_gpus(faults, working), *gpus.unlisted(listings, devices))
    return Survey(working, tuple(passed_over), unusable, verdicts, memory.of_host())


def _candidates(listings: Mapping[str, Listing]) -> tuple[list[Hardware], list[tuple[str, str]]]:
    """The listed devices that are worth testing, best first, and why any driver is left out."""
    devices, passed_over = {}, []
    for library, listing in listings.items():
        if listing.fault:
            passed_over.append((library, listing.fault))
            continue
        for position, device in enumerate(listing.devices):
            if device.kind not in ("CPU", "GPU"):
                # Such as Intel's emulator of FPGAs.
                passed_over.append((library, f"{device.model} is neither a CPU nor a GPU"))
            elif device.kind == "GPU" and (mask := gpus.hidden_by(device, position)):
                passed_over.append((library, f"it ignores {mask}, which may hide {device}"))
            else:
                # One library may be known by two names.
                devices[device.driver, device.version, device.identity] = device
            if device.driver == "oclgrind":
                passed_over.append((library, 'a simulator, used only with driver="oclgrind"'))
    return sorted(devices.values(), key=lambda x: x.rank), list(dict.fromkeys(passed_over))


def _failed_gpus(
    faults: Mapping[Hardware, str], working: tuple[Hardware, ...]
) -> Iterator[Unusable]:
    others = [x for x in working if x.kind == "GPU"]
    for gpu, fault in faults.items():
        if gpu.kind == "GPU" and not any(gpus.may_be_one(gpu, other) for other in others):
            text = f"A GPU cannot be used: {gpu.library}: {gpu} {fault}. {_SELF_TEST_ADVICE}"
            yield Unusable(text, is_discrete=not gpu.integrated)


def _simulated_gpus() -> int:
    text = os.environ.get("DATAFLOW_SIMULATED_GPUS", "").strip() or "0"
    if not text.isdecimal():
        raise BadValueError(f"DATAFLOW_SIMULATED_GPUS is a count, not {text!r}.")
    return int(text)
