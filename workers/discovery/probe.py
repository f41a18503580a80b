"""Runs a kernel on each device that OpenCL lists, and prints what it found as one line of JSON.

A driver may list a device that it cannot compile for, or abort the process. So this file is run as
a script, in a process of its own, and imports nothing from the package.
"""

from __future__ import annotations

import ctypes
import json
import struct
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyopencl as cl

_SOURCE = "kernel void probe(global float *x) { x[get_global_id(0)] = exp2(x[get_global_id(0)]); }"
_UUID = 0x106A  # CL_DEVICE_UUID_KHR
_PCI_BUS_INFO = 0x410F  # CL_DEVICE_PCI_BUS_INFO_KHR


def find(identity: str, version: str) -> cl.Device | None:
    """The device that a probe, in another process, described so."""
    matches = (x for name, x in _devices() if (name, x.driver_version) == (identity, version))
    return next(matches, None)


def _devices() -> Iterator[tuple[str, cl.Device]]:
    with suppress(cl.Error):
        for platform in cl.get_platforms():
            seen: Counter[str] = Counter()
            with suppress(cl.Error):
                for device in platform.get_devices():
                    # Only cards that have no address at all can be alike.
                    identity = _identity(device)
                    yield identity + "+" * seen[identity], device
                    if identity != "cpu":
                        seen[identity] += 1


def _identity(device: cl.Device) -> str:
    if device.type & cl.device_type.CPU:
        return "cpu"
    extensions = device.extensions.split()
    if "cl_khr_pci_bus_info" in extensions and (address := query(device, _PCI_BUS_INFO, 16)):
        return _pci(*struct.unpack("4I", address))
    with suppress(cl.Error):
        if "cl_nv_device_attribute_query" in extensions:
            slot = device.pci_slot_id_nv
            return _pci(device.pci_domain_id_nv, device.pci_bus_id_nv, slot >> 3, slot & 7)
        if "cl_amd_device_attribute_query" in extensions:
            at = device.topology_amd
            return _pci(0, at.bus & 0xFF, at.device, at.function)
    if "cl_khr_device_uuid" in extensions and (uuid := query(device, _UUID, 16)):
        return f"uuid:{uuid.hex()}"
    return f"name:{device.name}"


def query(device: cl.Device, parameter: int, size: int) -> bytes | None:
    """clGetDeviceInfo, for the parameters that pyopencl does not know."""
    answer = ctypes.create_string_buffer(size)
    function = ctypes.CDLL(cl._cl.__file__).clGetDeviceInfo
    handle = ctypes.c_void_p(device.int_ptr)
    return None if function(handle, parameter, ctypes.c_size_t(size), answer, None) else answer.raw


def _pci(domain: int, bus: int, slot: int, function: int) -> str:
    return f"pci:{domain:04x}:{bus:02x}:{slot:02x}.{function}"


def _fault(device: cl.Device) -> str | None:
    # Such as Intel's emulator of FPGAs, which must not be taken for a card.
    if not device.type & (cl.device_type.CPU | cl.device_type.GPU):
        return f"{device.name.strip()} is neither a CPU nor a GPU"
    try:
        context = cl.Context([device])
        queue = cl.CommandQueue(context)
        values = np.arange(8, dtype=np.float32)
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        buffer = cl.Buffer(context, flags, hostbuf=values)
        program = cl.Program(context, _SOURCE).build(cache_dir=False)  # type: ignore[arg-type]
        program.probe(queue, (8,), None, buffer)
        cl.enqueue_copy(queue, values, buffer)
    except cl.Error as error:
        return "it cannot run a kernel: " + " ".join(str(error).split())[:300]
    return None if np.allclose(values, 2 ** np.arange(8)) else "a kernel gave a wrong result"


def _describe(identity: str, device: cl.Device) -> dict[str, Any]:
    return {
        "identity": identity,
        "platform": device.platform.name,
        "version": device.driver_version,
        "kind": "CPU" if device.type & cl.device_type.CPU else "GPU",
        "model": device.name.strip(),
        "memory": device.global_mem_size,
        "largest_allocation": device.max_mem_alloc_size,
        "float64": "cl_khr_fp64" in device.extensions.split(),
        "fault": _fault(device),
    }


if __name__ == "__main__":
    print("\n" + json.dumps([_describe(*pair) for pair in _devices()]), flush=True)
