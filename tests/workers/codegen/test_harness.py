from unittest import mock

import pyopencl as cl
import pytest

from tests.workers.codegen.harness import cpu_device, named_device


def gpu(platform, name):
    device = mock.Mock(type=cl.device_type.GPU)
    device.name, device.platform.name = name, platform
    return device


def test_any_device_may_be_named_and_a_name_that_fits_none_is_an_error():
    cpu = cpu_device()
    arc, h100 = gpu("Intel(R) OpenCL Graphics", "Arc A770"), gpu("NVIDIA CUDA", "H100 80GB")
    names = ("gpu", "nvidia", "h100", "Arc", cpu.platform.name)
    assert [named_device(x, [cpu, arc, h100]) for x in names] == [arc, h100, h100, arc, cpu]
    with pytest.raises(LookupError, match=r"=nvida is none of .*NVIDIA CUDA: H100"):
        named_device("nvida", [cpu, arc, h100])
    with pytest.raises(LookupError):
        named_device("gpu", [cpu])
