"""What is done for PoCL as a worker starts, each time in a process of its own."""

import json
import os
import pickle
import struct
import subprocess
import sys

from workers.backends import pocl_cache
from workers.discovery import survey

OPEN = """
import json, os, pickle, sys
from types import SimpleNamespace
from workers.backends import pocl_threads
from workers.backends.opening import open_backend
from workers.discovery import libraries

hardware = pickle.load(sys.stdin.buffer)
libraries.select(hardware.library, os.environ)
backend = open_backend(hardware, SimpleNamespace(environment=(), simulated_gpu=False))
"""
PREPARE = """
import numpy as np
from dataflow import dtypes
from dataflow.shapes import TensorType
from placement.kernel import Kernel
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


def test_machine_code_is_made_before_the_first_launch_and_again_if_it_is_damaged(tmp_path):
    folders = {"POCL_CACHE_DIR": tmp_path / "pocl", "DATAFLOW_CACHE_DIR": tmp_path / "ours"}
    worker(PREPARE, **folders)
    (library,), (bitcode,) = tmp_path.glob("pocl/**/*.so"), tmp_path.glob("pocl/**/program.bc")
    for path in (library, bitcode):
        whole = path.read_bytes()
        for data in (whole[:-40], whole[:70], bytes(len(whole)), b"", whole):
            path.write_bytes(data)
            pocl_cache.tidy.__wrapped__(tmp_path / "pocl")
            assert path.exists() == (data is whole)
        path.write_bytes(whole[: len(whole) // 2])
    assert int(worker(PREPARE + RUN, **folders)) == 7


def test_only_our_oldest_programs_make_way(tmp_path):
    library = struct.pack("<6s34xQ10xHH2x", b"\x7fELF\x02\x01", 64, 36, 1) + b"x" * 36
    ours = "add_" + "0" * 16
    for age, (letter, function) in enumerate(zip("ABCD", ("theirs", *[ours] * 3), strict=True)):
        program = tmp_path / "AB" / (letter * 37)
        (program / function / "1-1-1").mkdir(parents=True)
        (program / function / "1-1-1" / f"{function}.so").write_bytes(library)
        os.utime(program, (age, age))
    for name in ("tempfile_abcdef", "tempfile_recent", "notes"):
        (tmp_path / name).touch()
        if "recent" not in name:
            os.utime(tmp_path / name, (0, 0))
    pocl_cache.tidy(tmp_path, most_bytes=250)
    assert sorted(path.name[0] for path in tmp_path.glob("AB/*")) == ["A", "C", "D"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["AB", "notes", "tempfile_recent"]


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
