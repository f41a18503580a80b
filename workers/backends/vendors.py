"""What each maker's driver tells of its GPUs, beyond what OpenCL's own queries do."""

from __future__ import annotations

import ctypes
import re
import sys
from collections.abc import Iterator

import numpy as np
import pyopencl as cl

from dataflow.support import switches
from workers.backends import pyopencl_internals
from workers.codegen.source import Target

_MAKERS = {0x10DE: "nvidia", 0x1002: "amd", 0x8086: "intel"}
_AMD_MODEL = re.compile(r"gfx(\w+)")
_INTEL_MATRICES = "cl_intel_subgroup_matrix_multiply_accumulate"
_INTEL_SUBGROUPS = {"cl_intel_subgroups", "cl_intel_required_subgroup_size"}
_SUBGROUP_SIZES = 0x4108  # CL_DEVICE_SUB_GROUP_SIZES_INTEL
_ENGINES_A_CORE = 0x4254  # CL_DEVICE_NUM_EUS_PER_SUB_SLICE_INTEL
# CDNA 2 and later. The first CDNA's instructions for bfloat16 have other shapes.
_HAS_MFMA = re.compile(r"90a|9[45]\w")
_HAS_WMMA = re.compile(r"11\w\w")


def vendor_of(device: cl.Device) -> str:
    return _MAKERS.get(device.vendor_id, "") if device.type & cl.device_type.GPU else ""


def multiprocessors(device: cl.Device) -> int:
    """Intel counts vector engines, and AMD's own driver pairs of RDNA's compute units."""
    units, extensions = device.max_compute_units, device.extensions.split()
    if vendor_of(device) == "intel":
        is_told = "cl_intel_device_attribute_query" in extensions
        answer = query(device, _ENGINES_A_CORE, 4) if is_told else None
        return max(units // (int.from_bytes(answer or b"", sys.byteorder) or 8), 1)
    is_rdna = "cl_amd_device_attribute_query" in extensions and len(_amd_model(device)) == 4
    return 2 * units if is_rdna else units


def matrix_instructions(device: cl.Device, target: Target) -> Iterator[str]:
    """Mesa's drivers for these GPUs have none of the extensions that are asked for here."""
    if target.schedule != "gpu" or not switches.enabled("matrix_instructions"):
        return
    extensions = device.extensions.split()
    if "cl_nv_device_attribute_query" in extensions and device.compute_capability_major_nv >= 8:
        yield from ("nvidia_mma_staged", "nvidia_mma")
    if "cl_amd_device_attribute_query" in extensions:
        if _HAS_MFMA.fullmatch(_amd_model(device)):
            yield "amd_mfma"
        if _HAS_WMMA.fullmatch(_amd_model(device)) and device.wavefront_width_amd == 32:
            yield "amd_wmma"
    if target.vendor == "intel" and _INTEL_MATRICES in extensions:
        yield f"intel_dpas{_intel_lanes(device)}"


def shuffles(device: cl.Device, target: Target) -> Iterator[str]:
    if target.schedule != "gpu" or not switches.enabled("subgroups"):
        return
    extensions = set(device.extensions.split())
    if "cl_nv_device_attribute_query" in extensions:
        yield "nvidia_shuffle"
    if "cl_amd_device_attribute_query" in extensions and _amd_model(device):
        yield "amd_shuffle"
    if target.vendor == "intel" and extensions >= _INTEL_SUBGROUPS:
        yield "intel_shuffle"


def _amd_model(device: cl.Device) -> str:
    return found[1] if (found := _AMD_MODEL.match(device.name)) else ""


def _intel_lanes(device: cl.Device) -> int:
    """The smallest subgroup, which is the only size that its matrix instruction takes."""
    sizes = np.frombuffer(query(device, _SUBGROUP_SIZES, 64) or b"", np.uintp)
    return 8 if 8 in sizes else 16


def query(device: cl.Device, parameter: int, size: int) -> bytes | None:
    """clGetDeviceInfo, for the parameters that pyopencl does not know."""
    answer = ctypes.create_string_buffer(size)
    function = pyopencl_internals.icd_loader().clGetDeviceInfo
    handle = ctypes.c_void_p(device.int_ptr)
    return None if function(handle, parameter, ctypes.c_size_t(size), answer, None) else answer.raw
