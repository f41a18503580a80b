"""What we take from pyopencl's private names still holds in the installed version."""

import ctypes
import linecache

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
