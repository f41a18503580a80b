"""Discovery, the choice of devices, and `dataflow devices`. No Ray starts here."""

import json
import math
import os
import struct
import subprocess
from types import SimpleNamespace

import pyopencl as cl
import pytest

import dataflow as df
from workers.cli import main
from workers.devices import cores, listing, probe, selection, survey, verdicts
from workers.devices.hardware import Hardware
from workers.devices.hosts import Host
from workers.devices.survey import Survey


@pytest.fixture
def no_memory(monkeypatch, tmp_path):
    # The self-tests take seconds, and stay remembered.
    survey.survey()
    monkeypatch.setattr(listing, "_remembered", {})
    monkeypatch.setenv("DATAFLOW_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def broken_driver(no_memory, monkeypatch, tmp_path):
    (tmp_path / "broken.icd").write_text("libnothing.so\n")
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path))
    monkeypatch.delenv("OCL_ICD_FILENAMES", raising=False)


def host_with(monkeypatch, *hardware):
    monkeypatch.setattr(selection, "survey", lambda **_: Survey(hardware, ()))


def gpu(address, driver="nvidia"):
    return Hardware("GPU", driver, "A GPU", 8 << 30, 2 << 30, False, address)


def names(bindings):
    return [f"{binding.device.kind}:{binding.device.name.index}" for binding in bindings]


def test_the_command_lists_a_working_driver(capsys):
    assert main(["devices", "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)
    assert [x["name"] for x in listed] == [x.name for x in df.list_devices()]
    cpu = next(x for x in listed if x["kind"] == "CPU")
    assert cpu["driver"] in ("pocl", "intel", "apple") and cpu["memory"] > 0


def test_a_driver_that_fails_is_named_and_numpy_stands_in(broken_driver, capsys, local_session):
    assert main(["devices"]) == 0
    said = capsys.readouterr().out
    assert "Passed over libnothing.so" in said and "numpy" in said and "pip install" in said
    with pytest.warns(UserWarning, match="pip install") as warned:
        sessions = [local_session(devices=2), local_session()]
    assert len(warned) == 1
    assert sessions[0].run(df.Variable(2.0) * 3) == 6
    assert {device.driver for device in sessions[1].devices} == {"numpy"}


def test_a_driver_that_aborts_the_probe_is_passed_over(broken_driver, monkeypatch, tmp_path):
    (tmp_path / "pyopencl.py").write_text("import os\nos.kill(os.getpid(), 9)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert survey.survey().passed_over == (
        ("libnothing.so", "it ended the process with status -9"),
    )


def test_a_working_driver_is_remembered_and_a_damaged_record_is_not(
    no_memory, monkeypatch, tmp_path
):
    library = survey.survey().of_kind("CPU")[0].library
    monkeypatch.setattr(survey.libraries, "candidates", lambda: [library])
    found, probes, run = survey.survey(), [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: probes.append(a) or run(*a, **k))
    listing._remembered.clear()
    assert survey.survey() == found and not probes
    for file in (tmp_path / "cache").rglob("*.json"):
        file.write_text('{"format": 1, "devices": [{}]}')
    listing._remembered.clear()
    assert survey.survey().of_kind("CPU")[0].library == library and len(probes) == 1


def test_intels_wheel_is_found_in_the_environment(monkeypatch, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libintelocl.so").touch()
    monkeypatch.setattr("sys.prefix", str(tmp_path))
    monkeypatch.delenv("OCL_ICD_VENDORS", raising=False)
    monkeypatch.setenv("OCL_ICD_FILENAMES", "first.so")
    library = str(tmp_path / "lib/libintelocl.so")
    assert library in survey.libraries.candidates()
    survey.libraries.expose()
    assert os.environ["OCL_ICD_FILENAMES"].split(":")[:2] == ["first.so", library]


def test_oclgrind_is_offered_only_by_name(monkeypatch):
    slow = Hardware("CPU", "oclgrind", "Oclgrind", 1 << 27, 1 << 27, True)
    host_with(monkeypatch, slow, Hardware("CPU", "pocl", "A CPU", 1 << 30, 1 << 30, True))
    assert [device.driver for device in df.list_devices()] == ["pocl"]
    (binding,) = selection.resolve([df.LogicalDevice("GPU", driver="oclgrind")])
    assert (binding.device.kind, binding.device.driver) == ("GPU", "oclgrind")


@pytest.mark.parametrize("asked", [2, ["GPU:0", "GPU:1"], [df.LogicalDevice("GPU")] * 2])
def test_more_gpus_than_there_are_is_an_error_that_lists_them(asked, simulated_gpus):
    simulated_gpus(1)
    with pytest.raises(df.errors.UnavailableError, match=r"has: \S+GPU:0 \(.*CPU:0 \("):
        df.Session(devices=asked)


def test_gpus_are_told_apart_by_address(monkeypatch):
    host_with(monkeypatch, gpu("pci:2"), gpu("pci:1"), gpu("pci:1", "rusticl"))
    chosen = [(x.hardware.identity, x.hardware.driver) for x in selection.resolve(None)]
    assert chosen == [("pci:1", "nvidia"), ("pci:2", "nvidia")]
    bindings = selection.resolve([df.LogicalDevice("GPU"), "/gpu:0"])
    assert names(bindings) == ["GPU:1", "GPU:0"]
    assert [binding.hardware.identity for binding in bindings] == ["pci:2", "pci:1"]


def test_a_gpu_is_known_by_its_pci_address_or_else_its_uuid(monkeypatch):
    real = cl.get_platforms()[0].get_devices()[0]
    assert probe.query(real, cl.device_info.VENDOR_ID, 4) == struct.pack("I", real.vendor_id)
    assert probe.query(real, 0x7FFF, 4) is None
    monkeypatch.setattr(probe, "query", lambda *_: struct.pack("4I", 0, 0x3B, 0, 1))
    gpu = SimpleNamespace(type=cl.device_type.GPU, extensions="cl_khr_device_uuid")
    assert probe._identity(gpu).startswith("uuid:000000003b")
    gpu.extensions += " cl_khr_pci_bus_info"
    assert probe._identity(gpu) == "pci:0000:3b:00.1"


def test_logical_gpus_may_share_a_gpu(monkeypatch):
    host_with(monkeypatch, gpu("pci:1"))
    limited = df.LogicalDevice("gpu", index=0, memory_limit=1e9)
    bindings = selection.resolve([df.LogicalDevice("GPU", index=0), limited])
    assert names(bindings) == ["GPU:0", "GPU:1"]
    assert [binding.device.memory for binding in bindings] == [(7 << 30) - 10**9, 10**9]
    assert bindings[0].device.processors == bindings[1].device.processors


@pytest.mark.parametrize(
    ("count", "wanted", "shares"),
    [
        (4, [None], [(0, 1, 2, 3)]),
        (5, [None, None], [(0, 1), (2, 3)]),
        (2, [None] * 3, [(0,), (1,), (0,)]),
        (4, [1, None], [(0,), (1, 2, 3)]),
        (2, [2, None], [(0, 1), (0,)]),
    ],
)
def test_cores_are_divided(count, wanted, shares):
    assert cores.divide(range(count), wanted) == shares


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (list, "at least one"),
        (lambda: -1, "at least one"),
        (lambda: ["CPU:0", "/cpu:0"], "twice"),
        (lambda: ["/task:0"], "CPU or a GPU"),
        (lambda: ["/task:1/cpu:0"], "no host 1"),
        (lambda: [df.LogicalDevice("TPU")], "TPU"),
        (lambda: [df.LogicalDevice("CPU", cores=0)], "cores"),
        (lambda: [df.LogicalDevice("CPU", cores=10**6)], "cores"),
        (lambda: [df.LogicalDevice("CPU", memory_limit="1GB")], "memory_limit"),
        (lambda: [df.LogicalDevice("CPU", driver="cuda")], "cuda"),
    ],
)
def test_a_bad_request_names_its_fault(make, said):
    with pytest.raises(df.errors.DataflowError, match=said):
        df.Session(devices=make())


def test_the_command_prints_an_error_as_one_line(monkeypatch, capsys):
    monkeypatch.setenv("DATAFLOW_SIMULATED_GPUS", "many")
    assert main(["devices"]) == 1
    assert capsys.readouterr().err == "dataflow: DATAFLOW_SIMULATED_GPUS is a count, not 'many'.\n"


@pytest.mark.parametrize(
    ("groups", "files", "allowed"),
    [
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "400000 100000"}, 2.5),
        ("1:cpu,cpuacct:/x", {"cpu/cpu.cfs_quota_us": "50", "cpu/cpu.cfs_period_us": "100"}, 0.5),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, math.inf),
    ],
)
def test_a_cpu_quota_is_read_from_either_kind_of_control_group(groups, files, allowed, tmp_path):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {**files, "proc/self/cgroup": groups}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cores.quota(tmp_path) == allowed


def test_devices_divide_only_the_cores_that_a_quota_pays_for(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setattr(cores, "quota", lambda: 4.0)
    first, second = (set(binding.cores) for binding in selection.resolve(["CPU:0", "CPU:1"]))
    assert len(first) == len(second) == 2 and not first & second


def test_drivers_work_where_no_home_can_be_written(no_memory, monkeypatch, tmp_path):
    expected = [device.driver for device in df.list_devices()]
    listing._remembered.clear()
    monkeypatch.setattr(verdicts, "_remembered", {})
    (tmp_path / "file").touch()
    monkeypatch.setenv("HOME", str(tmp_path / "file"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    for name in ("XDG_CACHE_HOME", "POCL_CACHE_DIR", "DATAFLOW_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    assert [device.driver for device in df.list_devices()] == expected


def test_gpus_fill_a_host_and_cpu_devices_spread():
    cpu = Hardware("CPU", "pocl", "A CPU", 1 << 30, 1 << 30, True)
    found = Survey((gpu("pci:1"), gpu("pci:2"), cpu), ())
    taken = frozenset(["card:pci:1", "core:0"])
    hosts = [Host("a", found, (0, 1, 2), 0, taken=taken), Host("b", found, (0, 1), 1)]

    def bindings(asked):
        return [
            (x.device.host, x.cores or x.hardware.identity) for x in selection.resolve(asked, hosts)
        ]

    assert bindings(None) == [("a", "pci:2"), ("b", "pci:1"), ("b", "pci:2")]
    assert bindings([df.LogicalDevice("CPU")] * 3) == [("a", (1,)), ("b", (0, 1)), ("a", (2,))]
    assert bindings(["GPU:0", "GPU:1"]) == [("b", "pci:1"), ("a", "pci:2")]
    with pytest.raises(df.errors.UnavailableError, match=r"reserved.*Other jobs hold card:pci:1"):
        bindings(["/task:0/gpu:0"])
