"""Which of the GPUs that drivers list are distinct, and which of the host's no driver lists."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from workers.devices.hardware import AMD, INTEL, MASKS, NVIDIA, Hardware
from workers.devices.listing import NOTHING_LISTED, Listing

_ROOT = Path("/")
# Display controllers, and the processing accelerators that AMD's largest GPUs say they are.
_PCI_CLASSES = ("0x03", "0x12")


@dataclass(frozen=True)
class _Vendor:
    name: str
    driver: str
    # Parts of the file names of the drivers for its GPUs.
    libraries: tuple[str, ...]
    device_files: str
    fix: str


_VENDORS = {
    NVIDIA: _Vendor(
        "NVIDIA",
        "nvidia",
        ("nvidia", "nvopencl"),
        "dev/nvidiactl",
        "Install NVIDIA's driver with its OpenCL library (libnvidia-opencl.so.1), and give a "
        "container `--gpus all` and the `compute` capability",
    ),
    AMD: _Vendor(
        "AMD",
        "amd",
        ("amdocl",),
        "dev/kfd",
        "Install ROCm's OpenCL runtime (rocm-opencl-runtime), and give a container /dev/kfd and "
        "/dev/dri",
    ),
    INTEL: _Vendor(
        "Intel",
        "intel",
        ("igdrcl",),
        "dev/dri/renderD*",
        "Install Intel's GPU runtime (intel-opencl-icd), and give a container /dev/dri",
    ),
}
_HIP = "HIP_VISIBLE_DEVICES"
_MASK_FIX = "Correct or unset the mask, or install the maker's own driver"
_WSL_CUDA = "usr/lib/wsl/lib/libcuda.so.1"
_WSL = (
    "The NVIDIA GPU cannot be used: NVIDIA has no OpenCL driver for WSL2. Run on Linux itself, or "
    "install a PoCL that was built with its CUDA driver."
)


@dataclass(frozen=True)
class Unusable:
    """A GPU that the host has and we cannot use."""

    explanation: str  # the cause and the fix
    # If not, it may be a desktop's idle integrated GPU, which nobody with a better one misses.
    is_discrete: bool = False


def distinct(gpus: Iterable[Hardware]) -> list[Hardware]:
    """Each GPU once, under its best driver, and the preferred GPUs first."""
    kept: list[Hardware] = []
    for gpu in sorted(gpus, key=lambda x: x.rank[1:]):
        if not any(may_be_one(gpu, other) for other in kept):
            kept.append(gpu)
    return sorted(kept, key=lambda x: x.rank)


def may_be_one(gpu: Hardware, other: Hardware) -> bool:
    """Only their addresses can show that two drivers' GPUs of one maker differ."""
    if (gpu.driver, gpu.library) == (other.driver, other.library):
        return gpu.identity == other.identity
    if gpu.vendor != other.vendor:
        return False
    if not (gpu.identity.startswith("pci:") and other.identity.startswith("pci:")):
        return True
    # AMD's driver does not give the domain.
    return gpu.identity.rstrip("+").split(":")[-2:] == other.identity.rstrip("+").split(":")[-2:]


def hidden_by(gpu: Hardware, position: int) -> str:
    """The variable that may hide a GPU from this job, though its driver lists it there."""
    masks = [name for name in MASKS.get(gpu.vendor, ()) if name in os.environ]
    if gpu.driver == "amd":
        return _HIP if _HIP in masks and not _is_shown_to_hip(position) else ""
    # Only a maker's own driver heeds its variables. PoCL reaches GPUs through that.
    return masks[0] if masks and gpu.driver not in (_VENDORS[gpu.vendor].driver, "pocl") else ""


def _is_shown_to_hip(position: int) -> bool:
    """ROCm's OpenCL ignores HIP's mask. That one and its own both count within ROCR's."""
    rocr, own, hip = (os.environ.get(name, "").replace(" ", "").split(",") for name in MASKS[AMD])
    # A copy of ROCR's mask is meant to hide no more than that does. UUIDs cannot be matched.
    if (hip == rocr and any(hip)) or hip[0].startswith("GPU-"):
        return True
    return (own[position] if any(own) and position < len(own) else str(position)) in hip


def unlisted(listings: Mapping[str, Listing], offered: Sequence[Hardware]) -> Iterator[Unusable]:
    """The GPUs of each maker that has none on offer, or only integrated ones."""
    present = _on_the_bus()
    for id, vendor in _VENDORS.items():
        masks = {os.environ[name] for name in MASKS[id] if name in os.environ}
        if on_offer := _made_by(id, offered):
            yield from () if masks else _beside_integrated(vendor, on_offer, present.get(id, ()))
            continue
        if masks & {"", "-1"}:
            continue
        listed = [x for each in listings.values() for x in _made_by(id, each.devices)]
        own = {
            name: each.fault or "it lists only GPUs that a mask may hide"
            for name, each in listings.items()
            if any(x in name.lower() for x in vendor.libraries) or _made_by(id, each.devices)
        }
        crashed = any(listings[name].fault not in ("", NOTHING_LISTED) for name in own)
        if id == NVIDIA and all((_ROOT / x).exists() for x in ("dev/dxg", _WSL_CUDA)):
            yield Unusable(_WSL, is_discrete=True)
        elif id in present or crashed or listed:
            where = f" at {', '.join(present[id])}" if id in present else ""
            cause = "; ".join(_causes(id, own))
            fix = _MASK_FIX if listed and not crashed else vendor.fix
            text = f"The {vendor.name} GPU{where} cannot be used: {cause}. {fix}."
            yield Unusable(text, id == NVIDIA or crashed or any(not x.integrated for x in listed))


def _made_by(id: int, devices: Iterable[Hardware]) -> list[Hardware]:
    return [x for x in devices if x.kind == "GPU" and x.vendor == id]


def _beside_integrated(
    vendor: _Vendor, offered: Sequence[Hardware], addresses: Sequence[str]
) -> Iterator[Unusable]:
    """A driver that is older than a discrete GPU may still list the processor's own."""
    if all(x.integrated for x in offered) and len(addresses) > len(distinct(offered)):
        missing = [x for x in addresses if not any(y.identity.endswith(x[4:]) for y in offered)]
        text = (
            f"The {vendor.name} GPU at {' or '.join(missing)} cannot be used: the driver lists "
            f"only the integrated one, and may be too old. {vendor.fix}."
        )
        yield Unusable(text, is_discrete=True)


def _causes(id: int, faults: Mapping[str, str]) -> Iterator[str]:
    yield from (f"{library}: {fault}" for library, fault in faults.items())
    if not faults:
        yield "no OpenCL driver for it is installed"
    yield from (f"{name} is {os.environ[name]!r}" for name in MASKS[id] if name in os.environ)
    files = sorted(_ROOT.glob(_VENDORS[id].device_files))
    if not files:
        yield f"there is no /{_VENDORS[id].device_files}"
    elif not any(os.access(file, os.R_OK | os.W_OK) for file in files):
        yield f"this user may not open {files[0]}, so must join the group that owns it"


def _on_the_bus() -> Mapping[int, Sequence[str]]:
    """The PCI addresses of each maker's GPUs, where the system is Linux."""
    found: dict[int, list[str]] = {}
    for device in sorted(_ROOT.glob("sys/bus/pci/devices/*")):
        with suppress(OSError, ValueError):
            kind = (device / "class").read_text()[:4]
            if kind in _PCI_CLASSES:
                vendor = int((device / "vendor").read_text(), 16)
                # Intel's accelerators are NPUs.
                if kind == _PCI_CLASSES[0] or vendor == AMD:
                    found.setdefault(vendor, []).append(device.name)
    return found
