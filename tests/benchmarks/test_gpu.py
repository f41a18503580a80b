import json
import os
import subprocess
import sysconfig
import venv
from contextlib import closing, suppress
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from benchmarks.gpu import machine, stages, targets
from benchmarks.gpu.child import ROOT, Child, Fault
from benchmarks.gpu.report import SIMULATED, Report, Result, Status
from benchmarks.gpu.suites import SUITES
from tests.benchmarks import drivers
from workers.devices import libraries
from workers.devices.survey import survey
from workers.support.disk_cache import cache_folder

# All that docs/gpus.md says is needed.
PACKAGES = (
    *("cachetools", "cloudpickle", "filelock", "jinja2", "markupsafe", "msgspec", "numpy"),
    *("platformdirs", "psutil", "pyopencl", "pytools", "siphash24", "typing_extensions"),
    *("lazy_loader", "ml_dtypes", "packaging"),
)
SMALL = SUITES["small"]


@pytest.fixture
def bare_python(tmp_path):
    """An environment with only those packages. It lacks Ray, PyTorch, and our own metadata."""
    folder = tmp_path / "bare"
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for package in map(metadata.distribution, PACKAGES):
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            (site / name).symlink_to(package.locate_file(name))
    return folder / "bin/python"


@pytest.fixture
def one_driver(simulated_gpus, monkeypatch):
    """It stands in for the GPU. Testing the others would only take time."""
    monkeypatch.setenv("OCL_ICD_VENDORS", survey().of_kind("CPU")[0].library)
    monkeypatch.delenv("OCL_ICD_FILENAMES", raising=False)
    simulated_gpus(1)


def test_it_runs_through_on_a_simulated_gpu_with_few_packages(
    bare_python, one_driver, tmp_path, monkeypatch
):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    # Joining it would need Ray.
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    command = [bare_python, "-m", "benchmarks.gpu", "--seconds", "3000", "--output", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    report, printed = json.loads((tmp_path / "gpu.json").read_text()), done.stdout
    assert report["finished"] and report["simulated"] and printed.count(SIMULATED) == 2
    assert report["pytorch"] is None
    assert {x["status"] for x in report["results"]} == {"passed"}
    assert {"GPU"} < {x["kind"] for x in report["devices"] if x["checks"]}
    found = {name: [x for x in report["results"] if x["stage"] == name] for name in stages.SHARES}
    assert [x["figures"]["gflops"] > 0 for x in found["tuning"][:-1]] == [True, True]
    assert [(x["subject"], x["system"]) for x in found["kernels"]] == [
        (x.label, system)
        for x in SMALL.problems
        for system in ("ours", "ours bfloat16")[: 1 + x.is_tiled]
    ]
    assert all(x["figures"]["error"] < 1e-6 < x["figures"]["seconds"] for x in found["kernels"])
    ours, rounded, reference = (x["figures"]["losses"] for x in found["steps"])
    assert [x["system"] for x in found["steps"]] == ["ours", "ours bfloat16", "numpy"]
    assert rounded != ours and not report["targets"]
    assert ours == pytest.approx(reference, 1e-5) and ours[-1] < ours[0]


@pytest.mark.long
def test_pytorch_computes_the_same_problems_and_steps_in_each_mode(
    one_driver, tmp_path, monkeypatch
):
    monkeypatch.setattr(stages.Run, "_self_test", lambda self: None)
    run = stages.Run(0, None, 3000, tmp_path / "gpu.json", machine.environment(str(cache_folder())))
    run.all(["kernels", "steps"])
    assert {x.status for x in run.report.results} == {"passed"}
    errors = {(x.subject, x.system): x.figures.get("error") for x in run.report.results}
    assert all((x.label, "pytorch float32") in errors for x in SMALL.problems)
    for subject in (SMALL.problems[0].label, "mlp"):
        assert errors[subject, "ours"] < 1e-4 and errors[subject, "pytorch tf32"] < 1e-4
        assert errors[subject, "pytorch bfloat16"] > 1e-4


def test_pytorch_is_given_the_gpu_that_we_measure(monkeypatch):
    import torch

    from benchmarks.gpu import on_pytorch

    place = {"pci_domain_id": 0, "pci_device_id": 0, "name": "H100"}
    gpus = [SimpleNamespace(pci_bus_id=bus, **place) for bus in (0x1A, 0x3B)]
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", gpus.__len__)
    monkeypatch.setattr(torch.cuda, "get_device_properties", gpus.__getitem__)

    def chosen(model, identity):
        ours = {"simulated": False, "model": model, "identity": identity}
        return on_pytorch.describe(ours)["device"]

    assert chosen("H100", "pci:0000:3b:00.0") == "cuda:1"
    assert chosen("H100", "uuid:00ff") == "cuda:0"
    assert chosen("Iris Xe", "pci:0000:00:02.0") is None


@pytest.fixture
def faulty(tmp_path, monkeypatch):
    """Makes runs on tests/benchmarks/drivers.py, and keeps what was on disk before each call."""
    output, on_disk = tmp_path / "gpu.json", []

    class Redirected(Child):
        def call(self, seconds, function, *arguments):
            on_disk.append(json.loads(output.read_text()))
            name = f"tests.benchmarks.drivers:{function.partition(':')[2]}"
            return super().call(seconds, name, *arguments)

    monkeypatch.setattr(stages, "Child", Redirected)
    monkeypatch.setattr(stages, "find_spec", lambda name: None)
    run = stages.Run(0, "small", 3000, output, machine.environment(str(tmp_path)))
    return run, on_disk


def statuses(report, stage):
    return [x.status for x in report.results if x.stage == stage and x.system != "ours bfloat16"]


def test_each_fault_costs_one_result_and_fails_the_run(faulty):
    run, on_disk = faulty
    run.all(stages.SHARES)
    report, table = run.report, "\n".join(run.report.lines())
    assert report.finished and not report.passed and SIMULATED not in table
    assert "GPU (made-up), copies: 3 of 8 values differ" in table
    assert statuses(report, "tuning") == ["wrong", "passed", "passed"]
    assert report.results[4].figures == {"rates": [["product_nn", "c", 7.0]]}
    assert statuses(report, "kernels") == ["crashed", "failed", "wrong", "wrong", *["passed"] * 4]
    assert "ended with status -" in table and "MemoryError: no room" in table
    assert report.results[-4].figures["label"] == report.results[-4].subject
    assert statuses(report, "steps") == ["wrong", "passed"]
    assert [len(x["results"]) for x in on_disk] == list(range(len(report.results)))
    assert on_disk[-1]["results"][-1]["status"] == "unchecked" and not on_disk[-1]["finished"]


@pytest.mark.parametrize(
    ("hanging", "hung"),
    [("self_test", "set-up"), ("block_rate", "tuning"), ("kernel", "kernels"), ("steps", "steps")],
)
def test_it_keeps_to_its_time_whatever_hangs(hanging, hung, tmp_path, monkeypatch):
    """The clock is made up: a call takes a second, or all that it is allowed."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)

    def call(self, seconds, function, *arguments):
        name = function.partition(":")[2]
        if name == hanging or seconds < 1:
            clock.now += seconds
            raise Fault(Status.HUNG, "no answer")
        clock.now += 1
        if name in ("self_test", "describe", "save_rates"):
            return getattr(drivers, name)(*arguments)
        return {"gflops": 1, "seconds": 1, "error": 0, "losses": [2, 1]}

    monkeypatch.setattr(Child, "call", call)
    monkeypatch.setattr(stages, "time", clock)
    monkeypatch.setattr(stages, "find_spec", lambda name: None)
    run = stages.Run(0, "full", 450, tmp_path / "gpu.json", {})
    run.all(stages.SHARES)
    assert clock.now <= 450 and not run.report.passed
    hung = {"block_rate": "tuning", "kernel": "kernels", "self_test": "set-up"}.get(
        hanging, hanging
    )
    assert "hung" in statuses(run.report, hung)
    for stage in set(stages.SHARES) - {hung}:
        assert set(statuses(run.report, stage)) == {"passed"}


@pytest.mark.parametrize(("is_hopper", "said"), [(True, "0.60×, met"), (False, "0.60×, MISSED")])
def test_each_precision_is_held_to_pytorchs_own(is_hopper, said):
    times = {"ours": 10, "ours bfloat16": 5, "pytorch float32": 9.5, "pytorch bfloat16": 3}
    report = Report("full", device={"model": "GPU", "driver": "made-up", "is_hopper": is_hopper})
    for subject in ("4096×4096×4096 NN", "4095×4095×4095 NN"):
        for system, seconds in times.items():
            figures = {"seconds": seconds}
            report.results.append(Result("kernels", subject, system, Status.PASSED, "", figures))
    report.results[-3].status = Status.WRONG
    report.targets = list(targets.judged(report))
    table = "\n".join(report.lines())
    assert "4096 NN in float32: 0.95×, met" in table and f"4096 NN in bfloat16: {said}" in table
    assert "4095 NN in bfloat16: not measured" in table and "3000.000 (0.60×)" in table


def test_a_hung_call_is_ended_with_all_that_it_started(tmp_path):
    file = tmp_path / "pid"
    with closing(Child(machine.environment(str(tmp_path)))) as child:
        while not (file.exists() and file.read_text()):
            first = child.call(600, "os:getpid")
            child.call(600, "tests.benchmarks.drivers:describe", 0)
            with pytest.raises(Fault) as raised:
                child.call(1, "tests.benchmarks.drivers:hang", str(file))
        assert raised.value.status == "hung" and child.call(600, "os:getpid") != first
    assert not psutil.pid_exists(first)
    with suppress(psutil.NoSuchProcess):
        sleeper = psutil.Process(int(file.read_text()))
        with suppress(psutil.TimeoutExpired):
            sleeper.wait(0 if sleeper.status() == psutil.STATUS_ZOMBIE else 10)
        assert sleeper.status() == psutil.STATUS_ZOMBIE


def test_nvidias_library_is_found_though_no_icd_file_or_linker_knows_it(tmp_path, monkeypatch):
    (tmp_path / "libnvidia-opencl.so.1").symlink_to("gone")
    library = tmp_path / "libnvidia-opencl.so.580.1"
    library.touch()
    monkeypatch.setattr(machine, "find_library", lambda name: None)
    monkeypatch.setattr(machine, "_NVIDIA_FOLDERS", [tmp_path / "absent", tmp_path])
    monkeypatch.setenv("LD_LIBRARY_PATH", "/opt/lib")
    variables = machine.environment(str(tmp_path))
    assert variables["LD_LIBRARY_PATH"] == f"/opt/lib:{tmp_path}"
    monkeypatch.setattr(os, "environ", variables)
    assert str(library) in libraries.candidates()
