"""Probes each driver in a process of its own, and remembers those that work."""

from __future__ import annotations

import glob
import hashlib
import json
import os
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from dataflow.errors import BadValueError
from workers.backends import pocl_cache
from workers.backends.cache import cache_folder
from workers.discovery import libraries

INSTALL_ADVICE = (
    'Install one with `pip install "dataflow-cl[cpu]"` (x86-64, no root needed) or '
    "`sudo apt install pocl-opencl-icd`."
)

_FORMAT = 1
_PROBE_SECONDS = 60
# By a word of the platform's name. Where two drive one device, the earlier is preferred.
_DRIVERS = {
    "nvidia": "nvidia",
    "amd": "amd",
    "apple": "apple",
    "portable": "pocl",
    "intel": "intel",
    "oclgrind": "oclgrind",
}
_VISIBILITY = (
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
    "ZE_AFFINITY_MASK",
    "RUSTICL_ENABLE",
    "POCL_DEVICES",
    "POCL_MEMORY_LIMIT",
    "LD_LIBRARY_PATH",
)


@dataclass(frozen=True)
class Hardware:
    """A card, or the host's CPU, as one driver presents it."""

    kind: str
    driver: str
    model: str
    memory: int
    largest_allocation: int
    float64: bool
    identity: str = "cpu"  # a PCI address or UUID, for a card
    library: str = ""
    version: str = ""
    # PoCL's name for its device that runs kernels in the calling thread.
    inline_device: str = ""
    simulated: int | None = None  # which of DATAFLOW_SIMULATED_GPUS it is


@dataclass(frozen=True)
class Survey:
    hardware: tuple[Hardware, ...]  # the preferred drivers first
    passed_over: tuple[tuple[str, str], ...]  # a library, and why

    def of_kind(self, kind: str, driver: str | None = None) -> list[Hardware]:
        """The cards, each once, or the ways to use the CPU, best first."""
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
        cards = {x.identity: x for x in reversed(allowed) if x.kind == "GPU"}
        return sorted(cards.values(), key=lambda x: (_preference(x), x.identity))


def numpy_hardware() -> Hardware:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return Hardware("CPU", "numpy", "NumPy", memory, memory, True)


def survey(*, oclgrind: bool = False, afresh: bool = False) -> Survey:
    names = list(dict.fromkeys(libraries.candidates() + (libraries.oclgrind() if oclgrind else [])))
    with ThreadPoolExecutor() as pool:
        findings = list(pool.map(partial(_findings, afresh=afresh), names))
    hardware, passed_over = [], []
    for library, entries in zip(names, findings, strict=True):
        for entry in entries:
            if entry["fault"]:
                passed_over.append((library, entry["fault"]))
                continue
            hardware.append(_hardware(library, entry))
            if hardware[-1].driver == "oclgrind":
                passed_over.append((library, 'a simulator, used only with driver="oclgrind"'))
    # One library may be known by two names.
    distinct = {(x.driver, x.version, x.identity): x for x in hardware}
    return Survey(tuple(sorted(distinct.values(), key=_preference)), tuple(passed_over))


def _simulated_gpus() -> int:
    text = os.environ.get("DATAFLOW_SIMULATED_GPUS", "").strip() or "0"
    if not text.isdecimal():
        raise BadValueError(f"DATAFLOW_SIMULATED_GPUS is a count, not {text!r}.")
    return int(text)


def _preference(hardware: Hardware) -> int:
    order = [*_DRIVERS.values(), hardware.driver]
    # PoCL can drive cards too, but their makers' drivers do it better.
    last = hardware.driver == "pocl" and hardware.kind == "GPU"
    return len(order) if last else order.index(hardware.driver)


def _hardware(library: str, entry: dict[str, Any]) -> Hardware:
    platform = entry["platform"].lower()
    driver = next((name for word, name in _DRIVERS.items() if word in platform), platform)
    model, inline_device = entry["model"], ""
    if driver == "pocl" and entry["kind"] == "CPU":
        # Named like "pthread-haswell-AMD EPYC", or with "cpu" for "pthread" from version 4.
        inline_device = "cpu-minimal" if model.startswith("cpu") else "basic"
        model = model.removeprefix("cpu-minimal").split("-", 2)[-1]
    copied = "kind", "memory", "largest_allocation", "float64", "identity", "version"
    facts = {name: entry[name] for name in copied}
    return Hardware(
        driver=driver, model=model, library=library, inline_device=inline_device, **facts
    )


_remembered: dict[str, list[dict[str, Any]]] = {}


def _findings(library: str, *, afresh: bool) -> list[dict[str, Any]]:
    key = _fingerprint(library)
    if afresh or key not in _remembered:
        file = cache_folder() / "drivers" / f"{key}.json"
        entries = None if afresh else _load(file)
        if entries is None:
            entries = _probe(library)
            _store(file, entries)
        _remembered[key] = entries
    return _remembered[key]


def _fingerprint(library: str) -> str:
    """Changes with whatever could change the probe's answer, as far as that can be seen."""
    facts: list[object] = [library, sys.prefix, socket.gethostname()]
    facts += [os.environ.get(name) for name in _VISIBILITY]
    facts += sorted(glob.glob("/dev/nvidia[0-9]*") + glob.glob("/dev/dri/*"))
    for path in (library, "/etc/ld.so.cache"):
        with suppress(OSError):
            facts.append(os.stat(path).st_mtime_ns)
    with suppress(OSError):
        facts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def _load(file: Path) -> list[dict[str, Any]] | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(file.read_text())
        if stored["format"] == _FORMAT and all(_hardware("", x) for x in stored["devices"]):
            return stored["devices"]
    return None


def _store(file: Path, entries: list[dict[str, Any]]) -> None:
    """A fault is never stored, since the user may mend it in a way that we cannot see."""
    with suppress(OSError):
        if any(entry["fault"] for entry in entries):
            file.unlink()
            return
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=file.parent, delete=False) as draft:
            json.dump({"format": _FORMAT, "devices": entries}, draft)
        os.replace(draft.name, file)


def _probe(library: str) -> list[dict[str, Any]]:
    environment = dict(os.environ)
    libraries.select(library, environment)
    pocl_cache.tidy(pocl_cache.folder_of(environment))
    try:
        done = subprocess.run(
            [sys.executable, "-P", str(Path(__file__).with_name("probe.py"))],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PROBE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return [{"fault": f"it gave no answer in {_PROBE_SECONDS} seconds"}]
    # A driver may print lines of its own.
    for line in reversed(done.stdout.splitlines()):
        if line == "[]" or line.startswith('[{"identity"'):
            return json.loads(line) or [{"fault": "it does not load, or lists no device"}]
    said = "".join(f": {line}" for line in done.stderr.strip().splitlines()[-1:])
    return [{"fault": f"it ended the probe with status {done.returncode}{said}"}]
