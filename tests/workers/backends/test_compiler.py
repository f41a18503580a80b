import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pyopencl as cl
import pytest

from tests.workers.codegen.harness import backend, cpu_device
from workers.backends.compiler import Compiler
from workers.codegen.source import Definition
from workers.support.disk_cache import DiskCache, Entry


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DATAFLOW_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def compiled(*names, **changes):
    """How many of these functions a new process would have to compile."""
    compiler = Compiler(cpu_device(), replace(backend("cpu").target, **changes))
    text = "kernel void {}(global int *out) {{ out[0] = 1; }}"
    programs = compiler.programs([Definition(name, text.format(name), (), (0,)) for name in names])
    assert all(cl.Kernel(programs[name], name).num_args == 1 for name in names)
    return compiler.compiled


@pytest.mark.parametrize("renamed", [False, True])
def test_each_function_is_compiled_once(renamed):
    # Under another name, PoCL too has its binaries kept.
    driver = "other" if renamed else backend("cpu").target.driver
    assert compiled("a", "b", "a", driver=driver) == 2
    assert compiled("b", "c", driver=driver) == 1
    assert compiled("c", "a", driver=driver) == 0


@pytest.mark.parametrize("part", ["programs", "functions"])
@pytest.mark.parametrize(
    "damage", [lambda data: data[:-5], lambda data: b"\xff" * 9, lambda data: b"[" * 9999]
)
def test_a_damaged_file_is_replaced(folder, part, damage):
    compiled("a")
    (path,) = folder.glob(f"kernels/*/{part}/*")
    path.write_bytes(damage(path.read_bytes()))
    assert [compiled("a"), compiled("a")] == [1, 0]


def test_a_binary_that_the_driver_refuses_is_replaced(folder):
    compiled("a", driver="other")
    (pointer,) = folder.glob("kernels/*/functions/*")
    DiskCache(pointer.parents[1], 1 << 20).store(Entry((pointer.name,), b"not a program" * 20))
    assert [compiled("a", driver="other"), compiled("a", driver="other")] == [1, 0]


def test_a_cache_that_cannot_be_written_is_done_without(folder):
    folder.write_text("Not even root can make a folder in a file.")
    assert [compiled("a"), compiled("a")] == [1, 1]


def test_the_cache_can_be_switched_off(folder, monkeypatch):
    monkeypatch.setenv("DATAFLOW_DISABLE", "kernel_cache")
    assert compiled("a") == 1
    assert not folder.exists()


def test_the_oldest_programs_make_way(folder):
    disk = DiskCache(folder, most_bytes=2500)
    for age, name in enumerate("abcd"):
        disk.store(entry := Entry((name,), bytes(1000)))
        os.utime(folder / "programs" / entry.key, (age, age))
    assert [name for name in "abcd" if disk.find(name)] == ["c", "d"]
    assert len(list(folder.glob("programs/*"))) == len(list(folder.glob("functions/*"))) == 2


def python(code):
    imports = "import workers.backends; from tests.workers.backends.test_compiler import *"
    command = [sys.executable, "-c", f"{imports}\n{code}"]
    return subprocess.Popen(
        command, cwd=Path(__file__).parents[3], stdout=subprocess.PIPE, text=True
    )


def test_two_processes_at_once_compile_once():
    both = [python("print(compiled('a', 'b'))") for _ in range(2)]
    assert sum(int(process.communicate(timeout=100)[0]) for process in both) == 2


def test_what_another_process_has_claimed_is_left_to_it(folder):
    disk = DiskCache(folder, 1 << 20)
    with disk.claimed("abcd", 2) as first, disk.claimed("abcd", 3) as second:
        assert (first, second) == ({"a", "b"}, {"c", "d"})
        with disk.claimed("a", wait=False) as third:
            assert third == set()
    assert not list(folder.glob("locks/*"))


def test_a_stopped_holder_is_waited_for_once(folder, monkeypatch):
    monkeypatch.setattr("workers.support.disk_cache._LOCK_SECONDS", 0.01)
    disk = DiskCache(folder, 1 << 20)
    with disk.claimed("abc", 3), disk.claimed("abc", 3) as second:
        assert second == {"a", "b", "c"}


def test_a_process_killed_while_it_writes_leaves_no_lock_and_no_entry():
    # Templates are cached too, so it has those first.
    stall = "import time; os.replace = lambda *_: (print(flush=True), time.sleep(60))"
    with python(f"compiled(); {stall}; compiled('a')") as holder:
        assert holder.stdout.readline() == "\n"
        holder.kill()
    with python("print(compiled('a'))") as second:
        assert second.communicate(timeout=100)[0].strip() == "1"


def test_kernels_run_with_no_writable_home(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.delenv("DATAFLOW_CACHE_DIR")
    monkeypatch.delenv("PYOPENCL_NO_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    monkeypatch.setenv("POCL_CACHE_DIR", str(tmp_path))
    with python("print(compiled('a'))") as process:
        assert process.communicate(timeout=100)[0].strip() == "1"
