"""What we take from pyopencl's private names still holds in the installed version."""

import ctypes
import linecache

import numpy as np
import pyopencl as cl
from pyopencl import invoker

from tests.workers.codegen.harness import cpu_device
from workers.backends import opencl, pyopencl_internals


def test_kernels_of_one_function_share_an_invoker_whose_text_is_dropped(monkeypatch):
    made, make = [], invoker._generate_enqueue_and_set_args_module
    monkeypatch.setattr(
        invoker, "_generate_enqueue_and_set_args_module", lambda *x: made.append(x) or make(*x)
    )
    compiler = opencl.OpenCLBackend(cpu_device()).compiler
    program = compiler.alone("kernel void invoked_thrice(global int *x) { x[0] = 1; }")
    before = set(linecache.cache)
    for _ in range(3):
        cl.Kernel(program, "invoked_thrice")
    assert len(made) == 1 and set(linecache.cache) <= before


def test_the_icd_loader_knows_pyopencls_handles():
    device, vendor = cpu_device(), ctypes.c_uint32()
    status = pyopencl_internals.icd_loader().clGetDeviceInfo(
        ctypes.c_void_p(device.int_ptr),
        cl.device_info.VENDOR_ID,
        ctypes.c_size_t(4),
        ctypes.byref(vendor),
        None,
    )
    assert (status, vendor.value) == (0, device.vendor_id)


def test_a_scalar_is_set_from_any_buffer():
    backend, found = opencl.OpenCLBackend(cpu_device()), np.zeros(1, np.int64)
    source = "kernel void adds(global long *x, long a, int b) { x[0] = a + b; }"
    function, memory = cl.Kernel(backend.compiler.alone(source), "adds"), backend.allocate(8)
    function.set_arg(0, memory)
    pyopencl_internals.scalar_setter(function)(1, np.int64(1 << 40))
    pyopencl_internals.scalar_setter(function)(2, np.int32([5, -7]).data[1:])
    cl.enqueue_nd_range_kernel(backend.queue, function, (1,), None)
    backend.read(memory, found)
    assert found == (1 << 40) - 7
