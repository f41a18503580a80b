import json
import math
import os
import time
from dataclasses import astuple

import pytest

import dataflow as df
from workers.devices import resolve
from workers.driver import launch
from workers.planning import calibrate


@pytest.fixture
def calibration(monkeypatch, tmp_path):
    """Calibrates as a new process would, on threads. It counts the crews that it needed."""
    monkeypatch.setenv("DATAFLOW_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("DATAFLOW_DISABLE", raising=False)
    monkeypatch.setattr("workers.planning.probes._ROUNDS", 1)
    seats = resolve([df.LogicalDevice("CPU", driver="numpy", cores=1, memory_limit=100)] * 2)

    def run():
        monkeypatch.setattr(calibrate, "_known", {})
        crews = []
        topology = calibrate.calibrated(
            seats, lambda x: crews.append(x) or launch.on_threads(x), ""
        )
        return topology, len(crews)

    return run


def test_figures_are_measured_once_and_kept(calibration):
    topology, crews = calibration()
    assert (topology.basis, crews) == ("calibrated", 1)
    figures = astuple(topology.devices[0].rates) + astuple(topology.driver)
    assert all(0 < x < math.inf for x in figures + astuple(topology.default_link)[:3])
    assert [device.memory for device in topology.devices] == [100, 100]
    assert calibration() == (topology, 0)


@pytest.mark.parametrize(
    "damage", [('"flops":', '"flops":-'), ('"version":1', '"version":9'), "{["]
)
def test_a_damaged_or_foreign_file_is_measured_again(calibration, tmp_path, damage):
    calibration()
    for path in (tmp_path / "calibration").iterdir():
        path.write_text(path.read_text().replace(*damage))
    assert calibration()[1] == 1
    assert calibration()[1] == 0


@pytest.mark.parametrize(
    ("busy", "hours", "crews"), [(True, 2, 1), (False, 2, 0), (False, 1000, 1)]
)
def test_figures_expire_and_sooner_if_the_machine_was_busy(
    calibration, monkeypatch, tmp_path, busy, hours, crews
):
    # A thread that never gets a core, or one that always has one.
    monkeypatch.setattr(time, "thread_time", (lambda: 0.0) if busy else time.perf_counter)
    monkeypatch.setattr(calibrate, "_IDLE_SHARE", 1e-9)
    calibration()
    for path in (tmp_path / "calibration").iterdir():
        os.utime(path, (time.time() - 3600 * hours,) * 2)
    assert calibration()[1] == crews


def test_a_cache_that_cannot_be_written_is_no_error(calibration, tmp_path):
    (tmp_path / "calibration").touch()
    assert calibration()[0].basis == "calibrated"


def test_nothing_is_measured_with_an_optimisation_switched_off(calibration, monkeypatch):
    monkeypatch.setenv("DATAFLOW_DISABLE", "fusion")
    topology, crews = calibration()
    assert (topology.basis, crews) == ("nominal", 0)


def test_a_session_is_calibrated_unless_it_is_deterministic():
    y = df.Variable(1.0) + 1.0
    for deterministic, basis in ((False, "calibrated"), (True, "nominal")):
        with df.Session(devices=2, deterministic=deterministic) as session:
            assert json.loads(session.plan(y).to_json())["costs"] == basis
            assert session._runner.peak_bytes() == [0, 0]
