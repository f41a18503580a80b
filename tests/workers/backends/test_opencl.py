import linecache

import numpy as np
import pytest

from dataflow import errors
from dataflow.primitives import elementwise as each
from tests.workers.kernels.harness import backend, case, check, cpu_device, given, node
from workers.backends.base import Call
from workers.backends.opencl import OpenCLBackend


def negation(size, dtype=np.float32):
    return case(node(each.negative, given(np.arange(size, dtype=dtype))))


def test_the_schedule_follows_the_device_unless_it_is_chosen(monkeypatch):
    monkeypatch.delenv("DATAFLOW_SCHEDULE", raising=False)
    assert OpenCLBackend(cpu_device()).target.schedule == "cpu"
    monkeypatch.setenv("DATAFLOW_SCHEDULE", "gpu")
    assert OpenCLBackend(cpu_device()).target.schedule == "gpu"
    assert OpenCLBackend(cpu_device(), schedule="cpu").target.schedule == "cpu"
    with pytest.raises(errors.InvalidArgumentError, match="'tpu'"):
        OpenCLBackend(cpu_device(), schedule="tpu")


def test_binding_a_kernel_again_leaves_no_source_text_behind():
    cpu = backend("cpu")
    memory = cpu.allocate(400)
    calls = [Call(negation(100).kernel, (memory,), (memory,))]
    cpu.prepare(calls)
    before = len(linecache.cache)
    cpu.prepare(calls * 20)
    assert len(linecache.cache) == before


def test_a_cpu_computes_in_the_hosts_own_memory():
    cpu = backend("cpu")
    assert (
        cpu.uses_host_memory and not OpenCLBackend(cpu_device(), own_memory=True).uses_host_memory
    )
    raw = np.zeros(1024, np.uint8)
    host = raw[-raw.ctypes.data % 128 :][:400]
    memory = cpu.wrap(host)
    (launch,) = cpu.prepare([Call(negation(100).kernel, (memory,), (memory,))])
    for value in (3, 5):
        host.view(np.float32)[:] = value
        launch()
        cpu.finish()
        assert (host.view(np.float32) == -value).all()


def test_a_new_size_compiles_nothing():
    cpu = backend("cpu")
    check(cpu, [negation(100)])
    before = cpu.compiler.compiled
    check(cpu, [negation(3), negation(100_001)])
    assert cpu.compiler.compiled == before


def test_too_large_a_block_is_resource_exhausted():
    with pytest.raises(errors.ResourceExhaustedError, match="1,152,921,504,606,846,976 bytes"):
        backend("cpu").allocate(1 << 60)


def test_float64_is_refused_by_name_where_there_is_none():
    with pytest.raises(errors.UnimplementedError, match="float64"):
        check(backend("cpu", float64=False), [negation(5, np.float64)])


def test_the_debug_switch_prints_the_source(monkeypatch, capsys):
    monkeypatch.setenv("DATAFLOW_DEBUG", "source")
    check(backend("cpu"), [negation(100)])
    assert backend("cpu").source(negation(100).kernel) in capsys.readouterr().err
