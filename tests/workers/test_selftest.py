"""The self-test, on real drivers into which faults have been planted."""

import json
import os
from dataclasses import asdict, replace

import jinja2
import pytest

import dataflow as df
from workers import selftest
from workers.backends import gpu
from workers.backends.gpu import GpuBackend
from workers.codegen.gpu import tiled, tiles
from workers.codegen.source import Target
from workers.devices import isolation, selection, survey, verdicts
from workers.devices.hardware import PASSED, WRONG


@pytest.fixture
def device():
    return survey.survey().of_kind("CPU")[0]


@pytest.fixture
def plant(device, monkeypatch, tmp_path):
    """Runs some code in each process of the self-test, which then makes only the named checks."""
    monkeypatch.setattr(survey.libraries, "candidates", lambda: [device.library])
    monkeypatch.setattr(verdicts, "_remembered", {})
    monkeypatch.setenv("DATAFLOW_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    survey.listed(device.library, afresh=False)

    def planted(code, *names):
        (tmp_path / "sitecustomize.py").write_text(
            f"import sys; sys.path.insert(0, {os.getcwd()!r})\n"
            "import ctypes, os, pyopencl as cl\n"
            "from workers import selftest\n"
            "checks, program = selftest._checks, cl.Program\n"
            f"selftest._checks = lambda *x: (c for c in checks(*x) if c[0] in {names})\n{code}"
        )

    return planted


def test_a_miscompile_keeps_the_driver_out(plant, device):
    miscompile = "cl.Program = lambda c, source: program(c, source.replace('sqrt(', 'rsqrt('))"
    plant(miscompile, "elementwise", "scatters")
    found = survey.survey()
    assert not found.hardware and "failed the self-test 'elementwise'" in found.passed_over[0][1]
    assert found.verdicts[device]["elementwise"].startswith(f"{WRONG}result 1 has")
    assert found.verdicts[device]["scatters"] == PASSED
    with pytest.raises(df.errors.UnavailableError, match="where NumPy has"):
        df.Session(devices=[df.LogicalDevice("CPU", driver=device.driver)])


def test_a_session_opens_during_the_self_test_and_does_not_use_a_driver_that_fails(plant, device):
    plant("cl.Program = lambda *_: os.kill(os.getpid(), 9)", "products")
    selection._warn_once.cache_clear()
    with df.Session(deterministic=True) as session:
        assert not session._device_set.reservations.is_proven
        with pytest.warns(UserWarning, match="use NumPy.*failed the self-test 'products'"):
            assert session.run(df.Variable(1.0) + 1) == 2
        assert session.devices[0].driver == "numpy"


def test_only_the_cpu_driver_that_is_used_is_tested(monkeypatch, tmp_path):
    tested = []
    monkeypatch.setattr(verdicts, "_remembered", {})
    monkeypatch.setattr(verdicts, "_file", lambda key: tmp_path / key)
    monkeypatch.setattr(verdicts, "_test", lambda x, _: tested.append(x) or {"all": PASSED})
    (first, second) = selection.resolve(2)
    assert [x for x in tested if x.kind == "CPU"] == [first.hardware] == [second.hardware]


def test_ctrl_c_during_the_self_test_is_not_held_against_the_driver(plant, device):
    plant("import signal; signal.signal(signal.SIGINT, signal.SIG_DFL); signal.raise_signal(2)")
    with pytest.raises(KeyboardInterrupt):
        verdicts.verdict_on(device, afresh=False)
    assert not verdicts.is_known(device)


def test_a_driver_that_mishandles_its_stored_programs_is_caught(plant, device):
    plant(
        "from workers.backends.compiler import Compiler\n"
        "Compiler._restored = lambda *_: os.kill(os.getpid(), 9)",
        "reductions",
        "stored programs",
    )
    verdict = verdicts.verdict_on(device, afresh=True)
    assert verdict["reductions"] == PASSED and "status -9" in verdict["stored programs"]


@pytest.mark.parametrize(
    ("code", "fault"),
    [
        ("cl.Program = lambda *_: os.kill(os.getpid(), 9)", "it ended the process with status -9"),
        ("cl.Program = lambda c, source: program(c, source + '?')", "could not compile"),
    ],
)
def test_a_crash_or_a_failed_build_names_its_check(plant, device, code, fault):
    plant(code, "products")
    verdict = verdicts.verdict_on(device, afresh=True)
    assert list(verdict) == ["products"] and fault in verdict["products"]


def test_a_driver_that_hangs_with_pythons_lock_is_given_up(device, monkeypatch, tmp_path):
    hang = "import ctypes\ndef run():\n    yield 'begun'\n    ctypes.PyDLL(None).sleep(1000)\n"
    (tmp_path / "hang.py").write_text(hang)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(isolation, "ITEM_SECONDS", 2.0)
    outcome = isolation.iterate(device.library, "hang:run")
    assert outcome == isolation.Transcript(["begun"], "it gave no answer in 2 seconds")


def outcomes(device):
    return dict(selftest.run(json.dumps(asdict(device))))


def test_a_read_that_overtakes_its_kernel_is_caught(device, monkeypatch):
    """The kernels are held back until the next upload."""
    launch, write, held = GpuBackend._launch, GpuBackend.write, []

    def write_after_them(*arguments):
        while held:
            launch(*held.pop(0))
        write(*arguments)

    monkeypatch.setattr(GpuBackend, "_launch", lambda *call: held.append(call))
    monkeypatch.setattr(GpuBackend, "write", write_after_them)
    checks = selftest._checks
    monkeypatch.setattr(selftest, "_checks", lambda *x: list(checks(*x))[:2])
    found = outcomes(replace(device, kind="GPU", simulated=0))
    assert found["overlapped transfers"].startswith(f"{WRONG}a download")
    assert found["updates in place"].startswith(f"{WRONG}a variable")


def test_a_large_gpu_is_tested_on_the_tiles_that_large_layers_get(device, monkeypatch):
    chosen, ranked, checks = [], tiles.ranked_tiles, selftest._checks

    def noted(target, method, *others):
        found = ranked(target, method, *others)
        chosen.append((found[0].height, found[0].width, method.runs))
        return found

    monkeypatch.setattr(tiles, "ranked_tiles", noted)
    monkeypatch.setenv("DATAFLOW_DISABLE", "kernel_cache")
    h100 = Target("gpu", 1, 132, 1024, 48 << 10, True, "pocl")
    monkeypatch.setattr(gpu, "target_of", lambda *_: h100)
    monkeypatch.setattr(selftest, "_checks", lambda *x: (c for c in checks(*x) if "tiles" in c[0]))
    assert outcomes(replace(device, kind="GPU", simulated=0)) == {"full tiles": PASSED}
    assert set(chosen) == {(128, 128, (4, 4))}


@pytest.mark.parametrize(
    ("kind", "own"),
    [
        ("CPU", "cpu_product cpu_matvec cpu_sparse_product cpu_winograd_convolution rows_cpu"),
        ("GPU", "gpu_product gpu_convolution gpu_filter_gradient rows_gpu transpose_gpu"),
    ],
)
def test_it_reaches_each_family_of_kernels(device, monkeypatch, kind, own):
    reached, render = set(), jinja2.Template.render
    monkeypatch.setattr(
        jinja2.Template, "render", lambda x, *a, **k: reached.add(x.name) or render(x, *a, **k)
    )
    stages = tiled._stages
    monkeypatch.setattr(tiled, "_stages", lambda w, x: reached.add(f"{x.label}.cl") or stages(w, x))
    found = outcomes(replace(device, kind=kind, simulated=0 if kind == "GPU" else None))
    assert set(found.values()) == {PASSED}
    families = {*own.split(), "concat", "depthwise_convolution", "scan", "scatter", "search"}
    assert {f"{name}.cl" for name in families} <= reached, reached
