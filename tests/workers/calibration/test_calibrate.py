import json
import math
import os
import time
from dataclasses import astuple, replace
from functools import partial

import pytest

import dataflow as df
from placement.fusion.kernel import CONTRACTIONS
from workers.backends.numpy import NumpyBackend
from workers.calibration import calibrate, probes
from workers.devices.selection import resolve
from workers.driver import launch
from workers.planning.topology import rated
from workers.support import idleness


@pytest.fixture
def calibration(monkeypatch, tmp_path):
    """Calibrates as a new process would, on threads. It counts the worker groups that it needed."""
    monkeypatch.setenv("DATAFLOW_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("DATAFLOW_DISABLE", raising=False)
    monkeypatch.setattr("workers.calibration.probes._ROUNDS", 1)
    bindings = resolve([df.LogicalDevice("CPU", driver="numpy", cores=1, memory_limit=100)] * 2)

    def run():
        monkeypatch.setattr(calibrate, "_known", {})
        worker_groups = []
        topology = calibrate.calibrated(
            bindings, lambda x: worker_groups.append(x) or launch.on_threads(x), ""
        )
        return topology, len(worker_groups)

    return run


def test_figures_are_measured_once_and_kept(calibration):
    topology, worker_groups = calibration()
    assert (topology.basis, worker_groups) == ("calibrated", 1)
    figures = astuple(topology.devices[0].rates) + astuple(topology.driver)
    assert all(0 < x < math.inf for x in figures + astuple(topology.default_link)[:3])
    assert [device.memory for device in topology.devices] == [100, 100]
    assert calibration() == (topology, 0)


@pytest.mark.parametrize(
    "damage", [('"flops":', '"flops":-'), ('"version":3', '"version":9'), "{["]
)
def test_a_damaged_or_foreign_file_is_measured_again(calibration, tmp_path, damage):
    calibration()
    for path in (tmp_path / "calibration").iterdir():
        path.write_text(path.read_text().replace(*damage))
    assert calibration()[1] == 1
    assert calibration()[1] == 0


@pytest.mark.parametrize(
    ("busy", "hours", "worker_groups"), [(True, 2, 1), (False, 2, 0), (False, 1000, 1)]
)
def test_figures_expire_and_sooner_if_the_machine_was_busy(
    calibration, monkeypatch, tmp_path, busy, hours, worker_groups
):
    # A thread that never gets a core, or one that always has one.
    monkeypatch.setattr(time, "thread_time", (lambda: 0.0) if busy else time.perf_counter)
    monkeypatch.setattr(idleness, "_IDLE_SHARE", 1e-9)
    calibration()
    for path in (tmp_path / "calibration").iterdir():
        os.utime(path, (time.time() - 3600 * hours,) * 2)
    assert calibration()[1] == worker_groups


def test_a_cache_that_cannot_be_written_is_no_error(calibration, tmp_path):
    (tmp_path / "calibration").touch()
    assert calibration()[0].basis == "calibrated"


def test_nothing_is_measured_with_an_optimisation_switched_off(calibration, monkeypatch):
    monkeypatch.setenv("DATAFLOW_DISABLE", "fusion")
    topology, worker_groups = calibration()
    assert (topology.basis, worker_groups) == ("nominal", 0)


def test_a_session_is_calibrated_unless_it_is_deterministic():
    y = df.Variable(1.0) + 1.0
    for deterministic, basis in ((False, "calibrated"), (True, "nominal")):
        with df.Session(devices=2, deterministic=deterministic) as session:
            assert json.loads(session.plan(y).to_json())["costs"] == basis
            assert session._runner.peak_bytes() == [0, 0]


@pytest.mark.parametrize(
    ("devices", "shares", "waits"), [(1, None, 0), (2, "even", 0), (2, "auto", 1), (2, None, 1)]
)
def test_a_first_run_waits_for_calibration_only_if_rates_decide(
    monkeypatch, devices, shares, waits
):
    measured = []

    def pretend(bindings, launch, transport):
        measured.extend([launch] if launch else [])
        return replace(rated(bindings), basis="calibrated" if launch else "nominal")

    monkeypatch.setattr(calibrate, "calibrated", pretend)
    monkeypatch.setenv("DATAFLOW_DISABLE", "ray")
    strategy = shares and df.distribute.MirroredStrategy(shares=shares)
    counter = df.Variable(1.0).assign_add(1.0)
    numpy = df.LogicalDevice("CPU", driver="numpy", cores=1)
    with df.Session(devices=[numpy] * devices, strategy=strategy) as session:
        assert (session.run(counter), len(measured)) == (2, waits)
        for _ in range(2):
            assert json.loads(session.plan(counter).to_json())["costs"] == "calibrated"
        assert (session.run(counter), len(measured)) == (3, 1)


class Slowed(NumpyBackend):
    """Its work moves a made-up clock on, and takes no longer than NumPy does."""

    def __init__(self, clock, flops, launch_seconds):
        self.clock, self.flops, self.launch_seconds = clock, flops, launch_seconds
        self.largest = 0

    def prepare(self, calls):
        def slowed(kernel, run):
            work = sum(
                x.primitive.flops(x.type, *map(kernel.type_of, x.operands)) for x in kernel.body
            )
            self.clock[0] += self.launch_seconds + work / self.flops
            self.largest = max(self.largest, work if kernel.find(*CONTRACTIONS) else 0)
            run()

        runs = super().prepare(calls)
        return [partial(slowed, call.kernel, run) for call, run in zip(calls, runs, strict=True)]


@pytest.mark.parametrize(
    ("flops", "launch_seconds"), [(2e6, 1e-3), (1e8, 1e-4), (2e9, 0.03), (1e11, 1e-3)]
)
def test_the_work_is_scaled_to_the_device(monkeypatch, tmp_path, flops, launch_seconds):
    clock = [0.0]

    def now():
        clock[0] += 1e-3
        return clock[0]

    monkeypatch.setenv("DATAFLOW_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("DATAFLOW_DISABLE", raising=False)
    monkeypatch.setattr(probes, "perf_counter", now)
    monkeypatch.setattr("workers.runtime.executor.monotonic", lambda: clock[0])
    backends = [Slowed(clock, flops, launch_seconds) for _ in range(2)]
    bindings = resolve([df.LogicalDevice("CPU", driver="numpy", cores=1)] * 2)
    topology = calibrate.calibrated(bindings, lambda _: launch.on_backends(backends), "")
    # At the usual sizes, the first of these devices would take over three hours.
    assert clock[0] < 20
    assert topology.devices[0].rates.flops == pytest.approx(flops, rel=0.3)
    assert (backends[0].largest == 2 * 256 * 512 * 512) == (flops >= 1e9)
