"""Finds and describes the devices that OpenCL lists in this process."""

from __future__ import annotations

import re
import struct
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import pyopencl as cl

from workers.backends.vendors import query
from workers.devices.hardware import DRIVERS, Hardware

_UUID = 0x106A  # CL_DEVICE_UUID_KHR
_PCI_BUS_INFO = 0x410F  # CL_DEVICE_PCI_BUS_INFO_KHR
# Older ROCm does not say that these share the host's memory.
_AMD_APUS = re.compile(r"gfx(902|909|90c|1013|103[3567]|1103|115\d)\b")


def find(identity: str, version: str) -> cl.Device | None:
    """The device that another process described so."""
    matches = (x for name, x in _devices() if (name, x.driver_version) == (identity, version))
    return next(matches, None)


def _devices() -> Iterator[tuple[str, cl.Device]]:
    with suppress(cl.Error):
        for platform in cl.get_platforms():
            seen: Counter[str] = Counter()
            with suppress(cl.Error):
                for device in platform.get_devices():
                    # Partitions of one GPU are alike, and so are GPUs that have no address.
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


def _pci(domain: int, bus: int, slot: int, function: int) -> str:
    return f"pci:{domain:04x}:{bus:02x}:{slot:02x}.{function}"


def describe_all() -> Iterator[dict[str, Any]]:
    """The fields of each device's `Hardware`."""
    return (asdict(_described(*pair)) for pair in _devices())


def _described(identity: str, device: cl.Device) -> Hardware:
    platform = device.platform.name.lower()
    driver = next((name for word, name in DRIVERS.items() if word in platform), platform)
    kinds = (("CPU", cl.device_type.CPU), ("GPU", cl.device_type.GPU))
    kind = next((name for name, flag in kinds if device.type & flag), "accelerator")
    model, inline_device = device.name.strip(), ""
    if driver == "pocl" and kind == "CPU":
        # Named like "pthread-haswell-AMD EPYC", or with "cpu" for "pthread" from version 4.
        inline_device = "cpu-minimal" if model.startswith("cpu") else "basic"
        model = model.removeprefix("cpu-minimal").split("-", 2)[-1]
    return Hardware(
        kind,
        driver,
        model,
        device.global_mem_size,
        device.max_mem_alloc_size,
        "cl_khr_fp64" in device.extensions.split(),
        identity,
        version=device.driver_version,
        inline_device=inline_device,
        vendor=device.vendor_id,
        integrated=kind == "GPU" and _is_integrated(device),
    )


def _is_integrated(device: cl.Device) -> bool:
    # OpenCL 2.0 deprecated the question, so a driver may refuse it.
    with suppress(cl.Error):
        if device.host_unified_memory:
            return True
    return bool(_AMD_APUS.match(device.name))
