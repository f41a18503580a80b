import ctypes
import linecache
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest

from dataflow import errors
from dataflow.primitives import elementwise as each
from dataflow.primitives.matmul import MatMul
from tests.workers.codegen.harness import backend, case, check, cpu_device, given, node
from workers.backends.base import Call
from workers.backends.opencl import OpenCLBackend, can_run_in_caller, target_of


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


def test_work_groups_shrink_until_every_function_is_allowed_them(monkeypatch):
    monkeypatch.setattr(cl.Kernel, "get_work_group_info", lambda *_: 100)
    gpu = OpenCLBackend(cpu_device(), target=backend("gpu").target)
    check(gpu, [negation(300)])
    assert gpu.target.max_work_group_size == 64


def test_a_gpu_that_is_full_says_so_as_it_allocates(monkeypatch):
    def first_use(*_):
        code = cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE
        raise cl.MemoryError(cl._cl._ErrorRecord("clEnqueueWriteBuffer", code, ""))

    monkeypatch.setattr(cl, "enqueue_copy", first_use)
    with pytest.raises(errors.ResourceExhaustedError, match="allocate 4,000 bytes"):
        OpenCLBackend(cpu_device(), own_memory=True).allocate(4000)


def test_a_gpu_gets_plain_opencl_c_whoever_makes_its_driver():
    gpu = SimpleNamespace(
        type=cl.device_type.GPU,
        platform=SimpleNamespace(name="Intel(R) OpenCL Graphics"),
        native_vector_width_float=4,
        max_compute_units=96,
        vendor_id=0x8086,
        max_work_group_size=512,
        max_work_item_sizes=[512] * 3,
        single_fp_config=cl.device_fp_config.FMA,
        local_mem_size=64 << 10,
        extensions="",
    )
    source = OpenCLBackend(cpu_device(), target=target_of(gpu, "gpu")).source(negation(9).kernel)
    assert not any(word in source for word in ("__builtin", "clang", "cl_khr_fp64"))


@pytest.mark.parametrize("schedule", ["cpu", "gpu"])
def test_a_product_may_be_added_to_a_tensor_in_place(schedule):
    cpu, x = backend(schedule), np.arange(35 * 35, dtype=np.float32).reshape(35, 35) % 5
    factor = given(x)
    kernel = case(node(each.add, node(MatMul(), factor, factor), given(x))).kernel
    a, total, found = cpu.allocate(x.nbytes), cpu.allocate(x.nbytes), np.empty_like(x)
    cpu.write(a, x), cpu.write(total, x)
    cpu.prepare([Call(kernel, (a, total), (total,))])[0]()
    cpu.read(total, found)
    np.testing.assert_array_equal(found, x @ x + x)
    assert "restrict" not in cpu.source(kernel)


@pytest.mark.parametrize(
    ("extensions", "cores", "disabled", "direct"),
    [
        ("cl_khr_fp64 cl_intel_exec_by_local_thread", 1, "", True),
        ("cl_khr_fp64 cl_intel_exec_by_local_thread", 2, "", False),
        ("cl_khr_fp64 cl_intel_exec_by_local_thread", 1, "direct_launches", False),
        ("cl_khr_fp64", 1, "", False),
    ],
)
def test_one_core_runs_kernels_in_the_caller(extensions, cores, disabled, direct, monkeypatch):
    monkeypatch.setenv("DATAFLOW_DISABLE", disabled)
    device = SimpleNamespace(extensions=extensions, max_compute_units=cores)
    assert can_run_in_caller(device) is direct


@pytest.mark.parametrize("disabled", ["", "huge_pages"])
def test_a_large_buffer_on_a_cpu_asks_for_huge_pages(disabled, monkeypatch):
    asked = []
    monkeypatch.setenv("DATAFLOW_DISABLE", disabled)
    monkeypatch.setattr("dataflow.support.system.prefer_huge_pages", lambda *x: asked.append(x))
    backend = OpenCLBackend(cl.get_platforms()[0].get_devices(cl.device_type.CPU)[0])
    _, large = backend.allocate(1 << 20), backend.allocate(4 << 20)
    backend.write(large, np.full(1, 7, np.uint8), 5)
    assert [nbytes for _, nbytes in asked] == ([] if disabled else [4 << 20])
    assert all(ctypes.string_at(address + 5, 1) == b"\7" for address, _ in asked)
