"""What is done for PoCL as a worker starts, each time in a process of its own."""

import json
import os
import pickle
import subprocess
import sys
import time

from workers.backends import pocl_cache
from workers.devices import folders, survey
from workers.support.disk_cache import cache_folder

OPEN = """
import json, os, pickle, sys
from types import SimpleNamespace
from workers.backends import pocl_threads
from workers.runtime.opening import open_backend
from workers.devices import libraries

hardware = pickle.load(sys.stdin.buffer)
libraries.select(hardware.library, os.environ)
backend = open_backend(hardware, SimpleNamespace(environment=(), simulated_gpu=False, tunes=False))
"""
PREPARE = """
import numpy as np
from dataflow import dtypes
from dataflow.core.shapes import TensorType
from placement.fusion.kernel import Kernel
from workers.backends.base import Call

x, y, result = backend.allocate(4), backend.allocate(4), np.zeros(1, np.int32)
(copy,) = backend.prepare([Call(Kernel.copying(TensorType(dtypes.int32, (1,))), (x,), (y,))])
"""
RUN = "backend.write(x, result + 7); copy(); backend.read(y, result); print(result[0])"


def worker(code, **environment):
    hardware = next(x for x in survey.survey().of_kind("CPU") if x.driver == "pocl")
    done = subprocess.run(
        [sys.executable, "-c", OPEN + code],
        input=pickle.dumps(hardware),
        env=os.environ | {name: str(value) for name, value in environment.items()},
        capture_output=True,
        timeout=100,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


SESSION = """
import numpy as np
import dataflow as df
from workers.session import LocalSession

x, total = df.placeholder(df.float32, [None]), df.Variable(1.0)
session = LocalSession(devices=[df.LogicalDevice("CPU", driver="pocl")])
values = np.linspace(-3, 3, 64, dtype=np.float32)
"""


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 0x10
    path.write_bytes(data)


def machine_code(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("pocl/*/*/*/*/*.so")}


def test_machine_code_is_made_before_the_first_launch_and_again_if_it_is_damaged(tmp_path):
    ours, theirs = tmp_path / "our cache", tmp_path / "theirs"
    places = {"DATAFLOW_CACHE_DIR": ours, "POCL_CACHE_DIR": theirs}
    worker(PREPARE, **places)
    (library,), (bitcode,) = (made := machine_code(ours)), ours.glob("pocl/*/*/program.bc")
    assert int(worker(PREPARE + RUN, **places)) == 7 and machine_code(ours) == made
    flip_a_bit(library)
    damaged = library.read_bytes()
    bitcode.write_bytes(bitcode.read_bytes()[:70])
    assert int(worker(PREPARE + RUN, **places)) == 7
    assert library.read_bytes() != damaged and not theirs.exists()


def test_what_a_first_launch_compiles_has_a_digest_though_the_worker_is_killed(tmp_path):
    code = """
source = "kernel void twice(global float *x, global float *y) { y[0] = 2 * x[0]; }"
session.run(df.custom_kernel(source, lambda x: x)(x), {x: [1]})
os._exit(0)
"""
    # PoCL has been given its folder, and the Session need not test the drivers again.
    usual = f"os.environ['DATAFLOW_CACHE_DIR'] = {str(cache_folder())!r}"
    worker(usual + SESSION + code, DATAFLOW_CACHE_DIR=tmp_path)
    (library,) = machine_code(tmp_path)
    flip_a_bit(library)
    pocl_cache.PoclCache(tmp_path / "pocl").check("kernel void twice")
    assert not library.exists()


def program_in(folder, letter, age=0):
    """A program as PoCL would leave it, with one function, last used that many seconds ago."""
    function = f"add_{letter.lower() * 16}"
    library = folder / "AB" / (letter * 37) / function / "1-1-1" / f"{function}.so"
    library.parent.mkdir(parents=True)
    library.write_bytes(letter.encode() * 100)
    for path in (library, *library.parents[:3]):
        os.utime(path, (time.time() - age,) * 2)
    return library


def test_a_file_without_a_digest_is_kept_only_while_its_maker_may_need_it(tmp_path):
    old, new, unused = (program_in(tmp_path, *x) for x in (("A", 600), ("B", 0), ("C", 600)))
    pocl_cache.PoclCache(tmp_path).check(f"void {old.stem}(); void {new.stem}();")
    assert [old.exists(), new.exists(), unused.exists()] == [False, True, True]


def test_the_oldest_programs_and_abandoned_files_make_way(tmp_path):
    for letter, age in zip("ABCD", (700, 900, 800, 0), strict=True):
        program_in(tmp_path, letter, age)
    for name in ("tempfile_abcdef", "tempfile_recent"):
        (tmp_path / name).touch()
    os.utime(tmp_path / "tempfile_abcdef", (0, 0))
    cache = pocl_cache.PoclCache(tmp_path, most_bytes=250)
    cache.drop_abandoned()
    cache.check("add_" + "d" * 16)
    cache.record()
    assert sorted(path.name[0] for path in tmp_path.glob("AB/*")) == ["A", "D"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["AB", "tempfile_recent"]


def test_a_disk_that_fills_is_named_and_costs_no_variable():
    code = """
import resource
session.run(total.assign_add(1.0))
new = df.exp(x * 0.37) * total
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, -1))
try:
    session.run(new, {x: values})
except df.errors.ResourceExhaustedError as error:
    print(error)
resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
np.testing.assert_allclose(session.run(new, {x: values}), 2 * np.exp(values * 0.37), rtol=1e-6)
"""
    said = worker(SESSION + code).decode()
    assert said.startswith("Kernels cannot be compiled, since the disk") and "pocl" in said


def test_a_disk_that_is_full_from_the_start_is_passed_over(tmp_path, monkeypatch):
    full, refusal = tmp_path / "full", pocl_cache.refusal
    monkeypatch.setenv("DATAFLOW_CACHE_DIR", str(full))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(
        pocl_cache, "refusal", lambda x, n: OSError() if full in x.parents else refusal(x, n)
    )
    folders.give_pocl_a_cache(environment := {})
    assert environment["POCL_CACHE_DIR"] == str(tmp_path / f"dataflow-pocl-{os.getuid()}")


def test_each_thread_keeps_to_one_core_unless_that_is_switched_off():
    cores = sorted(os.sched_getaffinity(0))
    masks = "[sorted(os.sched_getaffinity(int(x))) for x in os.listdir('/proc/self/task')]"
    threads = dict.fromkeys(("POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT"), len(cores))
    for switch, expected in (("", [[core] for core in cores]), ("pinned_threads", [])):
        code = f"with pocl_threads.unpinned(): free = {masks}\nprint([free, {masks}])"
        free, found = json.loads(worker(code, DATAFLOW_DISABLE=switch, **threads))
        assert all(mask == cores for mask in free)
        narrowed = sorted(mask for mask in found if mask != cores)
        assert narrowed == [mask for mask in expected if mask != cores]


def test_a_large_product_runs_however_small_the_limit_on_stacks():
    code = """
ones = df.placeholder(df.float32, [1500, 1500])
print(session.run(ones @ ones, {ones: np.ones(ones.shape)}).min())
"""
    command = ["sh", "-c", 'ulimit -s 512 && exec "$0" -c "$1"', sys.executable, SESSION + code]
    assert float(subprocess.run(command, capture_output=True, check=True).stdout) == 1500
