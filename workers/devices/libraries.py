"""Where OpenCL drivers may be, and how a process is made to load just one."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from workers.backends import pyopencl_internals
from workers.devices.folders import give_pocl_a_cache, loadable

# Stands for whatever OpenCL loads by itself, on systems that have no choice of drivers.
SYSTEM = "system"

_INTEL = "libintelocl.so"


def candidates() -> list[str]:
    """The environment's variables mean what they mean to ocl-icd, the loader in pyopencl."""
    if sys.platform != "linux":
        return [SYSTEM]
    named = [name for name in os.environ.get("OCL_ICD_FILENAMES", "").split(":") if name]
    chosen = os.environ.get("OCL_ICD_VENDORS")
    if not chosen:
        found = list(_installed())
    elif os.path.isdir(chosen):
        found = list(_listed_in(Path(chosen)))
    elif chosen.endswith(".icd"):
        registered = [] if "/" in chosen else [_vendors() / chosen]
        found = list(_read([*registered, Path(chosen)]))[:1]
    else:
        found = [chosen]
    return list(dict.fromkeys(named + found))


def oclgrind() -> list[str]:
    """It registers no .icd file, so that nothing uses it by accident."""
    places = ("lib", "lib64", "lib/oclgrind", "lib64/oclgrind")
    paths = (
        Path(prefix, place, "liboclgrind-rt-icd.so")
        for prefix in (sys.prefix, "/usr/local", "/usr")
        for place in places
    )
    return [str(path) for path in paths if path.exists()][:1]


def select(library: str, environment: MutableMapping[str, str]) -> None:
    give_pocl_a_cache(environment)
    if library != SYSTEM:
        environment["OCL_ICD_VENDORS"] = loadable(library)
        # Removed, never emptied: an empty list makes pyopencl's loader corrupt its heap.
        environment.pop("OCL_ICD_FILENAMES", None)


def expose() -> None:
    """Let this process's OpenCL loader, if it has not started, see the drivers it would miss."""
    give_pocl_a_cache(os.environ)
    if sys.platform == "linux" and not os.environ.get("OCL_ICD_VENDORS"):
        named = os.environ.get("OCL_ICD_FILENAMES", "").split(":")
        if names := dict.fromkeys(filter(None, [*named, *_unregistered()])):
            os.environ["OCL_ICD_FILENAMES"] = ":".join(map(loadable, names))


def _vendors() -> Path:
    return Path(os.environ.get("OPENCL_VENDOR_PATH") or "/etc/OpenCL/vendors")


def _installed() -> Iterator[str]:
    yield from _listed_in(_vendors())
    yield from _unregistered()
    if bundled := pyopencl_internals.bundled_icd_folder():
        yield from _listed_in(bundled)


def _unregistered() -> Iterator[str]:
    # The .icd files of Intel's wheels name a path that does not exist.
    in_prefix = _listed_in(Path(sys.prefix, "etc/OpenCL/vendors"))
    yield from (name for name in in_prefix if "libintelocl" not in name)
    yield from _intels()[:1]
    # Containers are given NVIDIA's library, but often not its .icd file.
    if os.path.exists("/dev/nvidiactl") and not any("nvidia" in x for x in _listed_in(_vendors())):
        yield "libnvidia-opencl.so.1"


def _intels() -> list[str]:
    """Its wheel's record is right even after `pip install --user`. Conda's has no record."""
    paths = [Path(sys.prefix, "lib", _INTEL)]
    if not paths[0].exists():
        with suppress(metadata.PackageNotFoundError):
            files = metadata.files("intel-opencl-rt") or ()
            paths += [Path(file.locate()).resolve() for file in files if file.name == _INTEL]
    return [str(path) for path in paths if path.exists()]


def _listed_in(folder: Path) -> Iterator[str]:
    return _read(sorted(folder.glob("*.icd")))


def _read(files: Iterable[Path]) -> Iterator[str]:
    for file in files:
        with suppress(OSError, UnicodeError):
            if name := file.read_text().strip():
                beside = file.parent / name
                yield str(beside) if beside.exists() else name
