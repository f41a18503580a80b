"""Runs a device's self-test in a process of its own, and remembers how it went.

A pass holds for one device, one version of its driver and one version of our kernels. So does a
wrong result, since a driver that has a race would pass on some later try. Any other failure may be
a passing one, such as a GPU whose memory is full, so the next process tests again.
"""

from __future__ import annotations

import hashlib
import json
import os
import platform
import tempfile
from collections.abc import Callable
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from typing import TypeAlias

from dataflow.primitives import elementwise
from workers.devices import isolation, listing
from workers.devices.hardware import PASSED, WRONG, Hardware
from workers.support.disk_cache import cache_folder, cached_record, fingerprint

# Each check's outcome, by its name.
Verdict: TypeAlias = dict[str, str]

_remembered: dict[str, Verdict] = {}


def verdict_on(device: Hardware, *, afresh: bool) -> Verdict:
    return _verdict(_fingerprint(device), partial(_test, device, "run"), afresh)


def feature_fault(device: Hardware, schedule: str, feature: str) -> str:
    """How a vendor-specific path fails on the device, or an empty text."""
    key = fingerprint((_fingerprint(device), schedule, feature), 32)
    verdict = _verdict(key, partial(_test, device, "run_feature", schedule, feature), False)
    return next((outcome for outcome in verdict.values() if outcome != PASSED), "")


def _verdict(key: str, test: Callable[[], Verdict], afresh: bool) -> Verdict:
    if afresh or key not in _remembered:
        _remembered[key] = cached_record(_file(key), Verdict, test, _is_lasting, afresh)
    return _remembered[key]


def is_known(device: Hardware) -> bool:
    """Whether `verdict_on` is likely to answer at once."""
    return (key := _fingerprint(device)) in _remembered or os.path.exists(_file(key))


def _file(key: str) -> Path:
    return cache_folder() / "self-tests" / f"{key}.json"


def _is_lasting(verdict: Verdict) -> bool:
    return not failure(verdict) or any(x.startswith(WRONG) for x in verdict.values())


def failure(verdict: Verdict) -> str:
    """The first check that failed and how, or an empty text."""
    failed = (f"{name!r} ({outcome})" for name, outcome in verdict.items() if outcome != PASSED)
    return next(failed, "")


def _test(device: Hardware, function: str, *arguments: str) -> Verdict:
    # With no cache, everything is built anew, and nothing that a faulty driver built is kept.
    with tempfile.TemporaryDirectory(prefix="dataflow-", ignore_cleanup_errors=True) as folder:
        outcome = isolation.iterate(
            device.library,
            f"workers.selftest:{function}",
            json.dumps(asdict(device)),
            *arguments,
            settings={"DATAFLOW_CACHE_DIR": folder},
        )
    # A check that began and has no outcome is the one that ended the process.
    verdict = {name: result or outcome.fault for name, result in outcome.items}
    return verdict | {"start": outcome.fault} if outcome.fault and not failure(verdict) else verdict


def _fingerprint(device: Hardware) -> str:
    facts = device.kind, device.driver, device.version, device.model, device.identity
    versions = device.library, listing.changed_at(device.library), _our_version()
    # Like hosts that share a home folder have their GPUs at like addresses. Part of a GPU's driver
    # comes with the system, and on macOS all of it does, under a version that never changes.
    host = (platform.node(), platform.release()) if device.kind == "GPU" else ()
    return fingerprint((facts, versions, host), 32)


@cache
def _our_version() -> str:
    """A digest of the code under test, which in a clone changes while its version does not."""
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    files = [x for name in ("codegen", "backends") for x in (package / name).rglob("*.*")]
    for file in [*sorted(files), package / "selftest.py", Path(elementwise.__file__)]:
        if file.suffix in (".py", ".cl"):
            digest.update(file.read_bytes())
    return digest.hexdigest()
