"""Which GPUs a Session takes, and what it says of the others, on made-up drivers and hosts."""

import json
import threading
import warnings
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

import pyopencl as cl
import pytest

import dataflow as df
from workers.cli import main
from workers.devices import gpus, listing, memory, probe, selection, survey, verdicts
from workers.devices.hardware import AMD, INTEL, MASKS, NVIDIA, PASSED, WRONG, Hardware
from workers.devices.hosts import Host

GIB = 1 << 30
CPU = Hardware("CPU", "pocl", "A CPU", 20 * GIB, 8 * GIB, True)
VENDORS = {"nvidia": NVIDIA, "amd": AMD, "intel": INTEL, "rusticl": AMD}


def gpu(identity, driver="nvidia", **facts):
    if identity[0].isdigit():
        identity = f"pci:{identity}:00.0"
    usual = Hardware("GPU", driver, "A GPU", 8 * GIB, 2 * GIB, True, identity, version="1")
    return replace(usual, **{"vendor": VENDORS[driver], **facts})


class Machine:
    """Its drivers list `libraries`' devices, or fail as that says. `faults` are by identity."""

    def __init__(self, root):
        self.root, self.libraries, self.faults, self.tested = root, {}, {}, []

    def file(self, path, text=""):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text)

    def on_the_bus(self, address, vendor, kind=0x030000):
        self.file(f"sys/bus/pci/devices/{address}/class", f"0x{kind:06x}\n")
        self.file(f"sys/bus/pci/devices/{address}/vendor", f"0x{vendor:04x}\n")

    def new_process(self):
        listing._remembered.clear()
        verdicts._remembered.clear()
        selection._warn_once.cache_clear()

    def ask(self, library):
        found = self.libraries.get(library, [CPU])
        if isinstance(found, str):
            return listing.Listing((), found)
        return listing.Listing(tuple(replace(x, library=library) for x in found))

    def test(self, device, function):
        self.tested.append(device.identity)
        fault = self.faults.get(device.identity) or self.faults.get(device.driver)
        return {"elementwise": PASSED, "products": fault or PASSED}


@pytest.fixture
def machine(monkeypatch, tmp_path):
    made = Machine(tmp_path / "root")
    monkeypatch.setenv("DATAFLOW_CACHE_DIR", str(tmp_path / "cache"))
    for name in (name for names in MASKS.values() for name in names):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(survey.libraries, "candidates", lambda: [*made.libraries, "libpocl.so"])
    for module in listing, verdicts:
        monkeypatch.setattr(module, "_remembered", {})
    monkeypatch.setattr(listing, "_ask", made.ask)
    monkeypatch.setattr(verdicts, "_test", made.test)
    monkeypatch.setattr(gpus, "_ROOT", made.root)
    monkeypatch.setattr(memory, "of_host", lambda: 24 * GIB)
    made.new_process()
    return made


def taken(asked=None):
    """The identities of a Session's devices, and all that it says."""
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        bindings = selection.resolve(asked)
    identities = [x.hardware.identity.removeprefix("pci:").removesuffix(":00.0") for x in bindings]
    return identities, " ".join(str(each.message) for each in said)


def test_a_gpu_that_fails_its_test_is_named_once_with_the_cause_and_the_fix(machine, capsys):
    machine.libraries = {"libnvidia-opencl.so.1": [gpu("0000:01")]}
    machine.faults = {"nvidia": f"{WRONG}result 1 has 3 at [0]"}
    story = r"A GPU at 0000:01:00.0 \(driver nvidia 1\) failed .*'products' \(wrong .*update"
    assert taken(["CPU:0"]) == (["cpu"], "")
    with pytest.warns(UserWarning, match=f"{story}.*uses the CPU instead") as said:
        assert [x.device.kind for x in selection.resolve(2)] == ["CPU", "CPU"]
    assert [each.filename for each in said] == [__file__]
    assert taken() == (["cpu"], "")
    for asked in ["GPU:0"], [df.LogicalDevice("GPU", driver="nvidia")]:
        with pytest.raises(df.errors.UnavailableError, match=story) as error:
            df.Session(devices=asked)
        assert str(error.value).count("failed the self-test") == 1
    assert main(["devices"]) == 0
    assert capsys.readouterr().out.count("failed the self-test") == 1


def test_a_session_that_goes_without_one_gpu_says_so(machine):
    machine.libraries = {"libnvidia-opencl.so.1": [gpu("0000:01"), gpu("0000:02")]}
    machine.faults = {"pci:0000:01:00.0": "it gave no answer in 60 seconds"}
    identities, said = taken()
    assert identities == ["0000:02"] and "no answer" in said and "goes without it" in said


def test_a_gpu_that_works_under_its_second_driver_is_not_missed(machine):
    machine.libraries = {"a": [gpu("0000:01", "amd")], "b": [gpu("0000:01", "rusticl")]}
    machine.faults = {"amd": "it ended the process with status -11"}
    assert taken() == (["0000:01"], "")
    assert df.list_devices()[0].driver == "rusticl"


@pytest.mark.parametrize(
    ("vendor", "kind", "libraries", "words"),
    [
        (NVIDIA, 0x030200, {}, ["NVIDIA GPU at 0000:3b:00.0", "no OpenCL driver", "--gpus all"]),
        (AMD, 0x120000, {}, ["AMD GPU", "there is no /dev/kfd", "rocm-opencl-runtime"]),
        (INTEL, 0x030000, {"libigdrcl.so": listing.NOTHING_LISTED}, ["libigdrcl.so: it does not"]),
        (0, 0, {"libamdocl64.so": "it ended the process with status -6"}, ["AMD", "status -6"]),
    ],
)
def test_a_gpu_that_no_driver_lists_is_named(machine, vendor, kind, libraries, words):
    machine.on_the_bus("0000:3b:00.0", vendor, kind)
    machine.libraries = libraries
    identities, said = taken()
    with pytest.raises(df.errors.UnavailableError) as error:
        df.Session(devices=["/gpu:0"])
    assert identities == ["cpu"]
    assert all(word in text for word in words for text in (said, str(error.value)))


def test_nvidia_under_wsl_is_named(machine):
    machine.file("dev/dxg")
    machine.file("usr/lib/wsl/lib/libcuda.so.1")
    assert "no OpenCL driver for WSL2" in taken()[1]
    machine.new_process()
    assert df.ConfigProto(device_count={"GPU": 0})._devices(None) == [df.LogicalDevice("CPU")]
    with pytest.warns(UserWarning, match="WSL2"):
        df.ConfigProto(device_count={"GPU": 1})._devices(None)


def test_an_op_that_is_pinned_to_such_a_gpu_is_told_why(machine, local_session):
    machine.on_the_bus("0000:01:00.0", NVIDIA)
    with df.device("/gpu:0"):
        doubled = df.Variable(1.0) * 2
    session = local_session(devices=[df.LogicalDevice("CPU", driver="numpy")])
    with pytest.raises(df.errors.InvalidArgumentError, match=r"pinned.*no OpenCL driver for it"):
        session.run(doubled)


def test_nothing_is_said_of_what_nobody_would_miss(machine, monkeypatch):
    # A server's console, a network card, an NPU, and a driver whose GPU has gone.
    machine.on_the_bus("0000:02:00.0", 0x1A03)
    machine.on_the_bus("0000:03:00.0", INTEL, 0x020000)
    machine.on_the_bus("0000:00:0b.0", INTEL, 0x120000)
    machine.libraries = {"libamdocl64.so": listing.NOTHING_LISTED}
    assert taken() == (["cpu"], "")
    machine.on_the_bus("0000:01:00.0", NVIDIA)
    for mask in "", "-1":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
        assert taken() == (["cpu"], "")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    machine.on_the_bus("0000:00:02.0", INTEL)
    machine.on_the_bus("0000:05:00.0", NVIDIA)
    machine.libraries = {"libnvidia-opencl.so.1": [gpu("0000:01")]}
    assert taken() == (["0000:01"], "")


def test_falling_to_an_integrated_gpu_is_no_more_silent(machine):
    machine.on_the_bus("0000:01:00.0", NVIDIA)
    machine.libraries = {"libigdrcl.so": [gpu("0000:00", "intel", integrated=True)]}
    identities, said = taken()
    assert identities == ["0000:00"] and "NVIDIA GPU at 0000:01:00.0" in said


def test_a_driver_that_lists_only_its_makers_integrated_gpu_is_named(machine, monkeypatch):
    machine.on_the_bus("0000:00:00.0", INTEL)
    machine.libraries = {"libigdrcl.so": [gpu("0000:00", "intel", integrated=True)]}
    assert taken() == (["0000:00"], "")
    machine.on_the_bus("0000:03:00.0", INTEL)
    assert "Intel GPU at 0000:03:00.0 cannot be used" in taken()[1]
    machine.new_process()
    monkeypatch.setenv("ZE_AFFINITY_MASK", "1")
    assert taken() == (["0000:00"], "")


def test_jobs_with_equal_environments_each_get_their_own_gpu(machine, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    for address in "0000:01", "0000:02", "0000:01":
        machine.new_process()
        machine.libraries = {"libnvidia-opencl.so.1": [gpu(address)]}
        assert taken() == ([address], "")
    assert sorted(machine.tested) == ["pci:0000:01:00.0", "pci:0000:02:00.0"]


def test_a_new_driver_or_new_kernels_are_tested_again(machine, monkeypatch):
    for version, ours, tests in ("1", "a", 1), ("1", "a", 1), ("2", "a", 2), ("2", "b", 3):
        machine.new_process()
        machine.libraries = {"libnvidia-opencl.so.1": [gpu("0000:01", version=version)]}
        monkeypatch.setattr(verdicts, "_our_version", lambda ours=ours: ours)
        taken()
        assert machine.tested.count("pci:0000:01:00.0") == tests


@pytest.mark.parametrize(("fault", "later"), [(f"{WRONG}stale", "cpu"), ("no memory", "0000:01")])
def test_a_wrong_result_stands_until_the_check_is_run_again(machine, capsys, fault, later):
    machine.libraries = {"libnvidia-opencl.so.1": [gpu("0000:01")]}
    assert taken()[0] == ["0000:01"]
    machine.faults = {"nvidia": fault}
    assert main(["devices", "--check", "--json"]) == 1
    printed = capsys.readouterr()
    (failed,) = (x for x in json.loads(printed.out) if x["kind"] == "GPU")
    assert (failed["name"], failed["checks"]) == ("", {"elementwise": PASSED, "products": fault})
    assert "The self-test failed on A GPU at 0000:01:00.0" in printed.err
    machine.faults = {}
    machine.new_process()
    assert taken()[0] == [later]
    assert main(["devices", "--check"]) == 0
    assert "(driver nvidia 1)" in capsys.readouterr().out
    machine.new_process()
    assert taken()[0] == ["0000:01"]


def test_the_self_test_has_an_off_switch(machine, monkeypatch):
    machine.libraries = {"libnvidia-opencl.so.1": [gpu("0000:01")]}
    monkeypatch.setenv("DATAFLOW_DISABLE", "self_test")
    assert taken() == (["0000:01"], "") and not machine.tested


def test_an_integrated_gpu_never_comes_first_and_is_no_default_beside_a_discrete_one(machine):
    # It has the preferred driver, and the lower address.
    machine.libraries = {"a": [gpu("0000:00", "amd", integrated=True)]}
    assert taken()[0] == ["0000:00"]
    machine.libraries["b"] = [gpu("0000:03", "intel")]
    assert taken()[0] == taken(1)[0] == taken(["GPU:0"])[0] == ["0000:03"]
    assert taken(2)[0] == ["0000:03", "0000:00"]
    assert [x.integrated for x in df.list_devices()] == [False, True, False]
    assert df.ConfigProto(device_count={"GPU": 4})._devices(None) == 1
    hosts = [Host(name, survey.survey(), (0,), task) for task, name in enumerate("ab")]
    for asked in None, 2:
        bindings = selection.resolve(asked, hosts)
        assert [(x.device.host, x.device.driver) for x in bindings] == [
            ("a", "intel"),
            ("b", "intel"),
        ]


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        (["0000:03", "0000:04"], ["amd", "amd"]),
        (["0002:03", "0002:04"], ["amd", "amd"]),
        (["name:A GPU", "name:A GPU+"], ["amd", "amd"]),
        (["uuid:ab"], ["amd", "amd"]),
        (["0000:03", "0000:09"], ["amd", "amd", "rusticl"]),
    ],
)
def test_one_gpu_that_two_drivers_list_counts_once(machine, second, expected):
    machine.libraries = {
        "libRusticlOpenCL.so.1": [gpu(x, "rusticl") for x in second],
        "libamdocl64.so": [gpu("0000:03", "amd"), gpu("0000:04", "amd")],
    }
    assert [binding.device.driver for binding in selection.resolve(None)] == expected


def test_gpus_of_two_makers_are_two_though_one_has_no_address(machine):
    machine.libraries = {"a": [gpu("0000:01")], "b": [gpu("name:A GPU", "rusticl")]}
    assert len(selection.resolve(None)) == 2


def test_a_second_driver_does_not_undo_a_mask(machine, monkeypatch):
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "1")
    machine.libraries = {
        "libamdocl64.so": [gpu("0000:04", "amd")],
        "libRusticlOpenCL.so.1": [gpu("0000:03", "rusticl"), gpu("0000:04", "rusticl")],
    }
    assert taken() == (["0000:04"], "")
    assert "pci:0000:03:00.0" not in machine.tested


@pytest.mark.parametrize(
    ("rocr", "ordinal", "hip", "expected"),
    [
        (None, None, "0, 2", "45"),
        ("4,5,6", None, "1", "3"),
        ("0,1,2", "0,1,2", "2", "4"),
        (None, "1,2,3", "1", "5"),
        ("4,5,6", None, "4,5,6", "345"),
    ],
)
def test_hips_mask_holds_though_rocms_opencl_ignores_it(
    machine, monkeypatch, rocr, ordinal, hip, expected
):
    machine.libraries = {"libamdocl64.so": [gpu(f"0000:0{n}", "amd") for n in (5, 3, 4)]}
    for name, mask in zip(MASKS[AMD], (rocr, ordinal, hip), strict=True):
        if mask:
            monkeypatch.setenv(name, mask)
    assert taken() == ([f"0000:0{n}" for n in expected], "")


@pytest.mark.parametrize(
    ("driver", "name", "mask"),
    [("rusticl", "ROCR_VISIBLE_DEVICES", "0"), ("amd", "HIP_VISIBLE_DEVICES", "3")],
)
def test_a_mask_that_leaves_no_gpu_is_named(machine, monkeypatch, driver, name, mask):
    machine.libraries = {"any": [gpu("0000:03", driver)]}
    monkeypatch.setenv(name, mask)
    identities, said = taken()
    assert identities == ["cpu"] and f"{name} is '{mask}'" in said
    monkeypatch.setenv(name, "")
    assert taken() == (["cpu"], "")


def test_a_driver_that_crashes_partway_through_its_list_is_named(machine, monkeypatch):
    crashed = listing.Listing((gpu("0000:03", "rusticl"),), "it ended the process with status -11")
    machine.libraries = {"any": []}
    monkeypatch.setattr(listing, "_ask", lambda x: crashed if x == "any" else machine.ask(x))
    identities, said = taken()
    assert identities == ["cpu"] and "any: it ended the process" in said


@pytest.mark.parametrize("fact", ["node", "release"])
def test_a_verdict_holds_for_one_host_and_one_system(machine, monkeypatch, fact):
    machine.libraries = {"libnvidia-opencl.so.1": [gpu("0000:01")]}
    for value, fault, expected in ("a", "", "0000:01"), ("b", WRONG, "cpu"), ("c", "", "0000:01"):
        machine.new_process()
        machine.faults = {"nvidia": fault}
        monkeypatch.setattr(verdicts.platform, fact, lambda value=value: value)
        assert taken()[0] == [expected]


def test_a_job_with_one_core_tests_one_gpu_at_a_time(machine, monkeypatch):
    machine.libraries = {"libnvidia-opencl.so.1": [gpu(f"0000:0{n}") for n in range(8)]}
    two, overlaps = threading.Barrier(2), []

    def test(device, function):
        with suppress(threading.BrokenBarrierError):
            overlaps.append(two.wait(0.2))
        return machine.test(device, function)

    monkeypatch.setattr(verdicts, "_test", test)
    monkeypatch.setattr(survey.cores, "usable", lambda: [0])
    assert len(survey.survey().of_kind("GPU")) == 8 and not overlaps


@pytest.mark.parametrize(
    ("name", "kind", "unified", "expected"),
    [
        ("gfx1100", cl.device_type.GPU, False, ("GPU", False)),
        ("gfx1036", cl.device_type.GPU, False, ("GPU", True)),
        ("gfx90c:xnack-", cl.device_type.GPU, False, ("GPU", True)),
        ("Intel(R) UHD Graphics", cl.device_type.GPU, True, ("GPU", True)),
        ("A CPU", cl.device_type.CPU, True, ("CPU", False)),
        ("FPGA Emulation Device", cl.device_type.ACCELERATOR, True, ("accelerator", False)),
    ],
)
def test_a_drivers_answers_tell_the_kind_of_device(machine, name, kind, unified, expected):
    numbers = dict.fromkeys(("global_mem_size", "max_mem_alloc_size", "vendor_id"), 1)
    facts = {"platform": SimpleNamespace(name="Any"), "driver_version": "1", "extensions": ""}
    device = SimpleNamespace(name=name, type=kind, host_unified_memory=unified, **numbers, **facts)
    described = probe._described("name:it", device)
    assert (described.kind, described.integrated) == expected
    machine.libraries = {"any": [described]}
    assert (name in [x.model for x in df.list_devices()]) == (described.kind != "accelerator")


def memories(*asked):
    return [binding.device.memory / GIB for binding in selection.resolve(list(asked))]


def test_plans_leave_room_for_the_driver_and_a_display(machine):
    machine.libraries = {"a": [gpu("0000:01"), gpu("0000:02", memory=GIB)]}
    first = df.LogicalDevice("GPU", index=0)
    assert memories("GPU:0", "GPU:1") == [7, 0.75]
    assert memories(first, first) == [3.5, 3.5]
    assert memories(replace(first, memory_limit=7.5 * GIB)) == [7.5]
    assert memories(replace(first, memory_limit=5 * GIB), first) == [5, 2]
    assert memories(*[replace(first, memory_limit=6 * GIB)] * 2) == [3.5, 3.5]


def test_plans_count_the_hosts_memory_once(machine):
    machine.libraries = {"a": [gpu("0000:00", "intel", integrated=True, memory=24 * GIB)]}
    cpu = df.LogicalDevice("CPU")
    assert memories(cpu) == [20]
    assert memories(*[cpu] * 16) == [1.5] * 16
    assert memories(cpu, replace(cpu, driver="numpy"), "GPU:0") == [8, 8, 8]
    assert memories(replace(cpu, memory_limit=18 * GIB), cpu, cpu) == [18, 3, 3]
    assert memories(*[replace(cpu, memory_limit=x * GIB) for x in (2, 20, 20)]) == [2, 11, 11]


@pytest.mark.parametrize(
    ("groups", "file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")],
)
def test_a_containers_memory_is_its_control_groups(tmp_path, groups, file):
    host = Machine(tmp_path)
    host.file("proc/self/cgroup", groups)
    host.file("sys/fs/cgroup/memory.max", "max")
    assert memory.of_host(tmp_path) == survey.numpy_hardware().memory
    host.file(f"sys/fs/cgroup/{file}", "1000000\n")
    assert memory.of_host(tmp_path) == 1_000_000
