"""Where OpenCL drivers may be, and how a process is made to load just one."""

from __future__ import annotations

import importlib.util
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import suppress
from pathlib import Path

from workers.backends.cache import cache_folder

# Stands for whatever OpenCL loads by itself, on systems that have no choice of drivers.
SYSTEM = "system"

_VENDORS = Path("/etc/OpenCL/vendors")


def candidates() -> list[str]:
    if sys.platform != "linux":
        return [SYSTEM]
    named = [name for name in os.environ.get("OCL_ICD_FILENAMES", "").split(":") if name]
    chosen = os.environ.get("OCL_ICD_VENDORS")
    if not chosen:
        found = list(_installed())
    elif chosen.endswith(".icd"):
        found = list(_read([_VENDORS / chosen]))
    else:
        found = list(_listed_in(Path(chosen))) if os.path.isdir(chosen) else [chosen]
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
    _give_pocl_a_cache(environment)
    if library != SYSTEM:
        environment["OCL_ICD_VENDORS"] = library
        # Removed, never emptied: an empty list makes pyopencl's loader corrupt its heap.
        environment.pop("OCL_ICD_FILENAMES", None)


def expose() -> None:
    """Let this process's OpenCL loader, if it has not started, see the drivers it would miss."""
    _give_pocl_a_cache(os.environ)
    if sys.platform == "linux" and not os.environ.get("OCL_ICD_VENDORS"):
        named = os.environ.get("OCL_ICD_FILENAMES", "").split(":")
        if names := dict.fromkeys(filter(None, [*named, *_unregistered()])):
            os.environ["OCL_ICD_FILENAMES"] = ":".join(names)


def unmask_cards() -> None:
    """Ray hides every card from an actor that has reserved none."""
    for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):
        if os.environ.get(name) == "":
            del os.environ[name]


def _give_pocl_a_cache(environment: MutableMapping[str, str]) -> None:
    """PoCL cannot compile without a folder to write in, and a container's home often has none."""
    if environment.get("POCL_CACHE_DIR"):
        return
    home = environment.get("XDG_CACHE_HOME") or Path(environment.get("HOME") or "/tmp", ".cache")
    if _is_writable(Path(home, "pocl")):
        return
    # Others can write in the temporary folder, and PoCL loads code from its cache.
    shared = Path(tempfile.gettempdir(), f"dataflow-pocl-{os.getuid()}")
    for folder in (cache_folder() / "pocl", shared):
        status = folder.lstat() if _is_writable(folder) else None
        if status and status.st_uid == os.getuid() and not status.st_mode & 0o022:
            environment["POCL_CACHE_DIR"] = str(folder)
            return
    environment["POCL_CACHE_DIR"] = tempfile.mkdtemp(prefix="dataflow-pocl-")


def _is_writable(folder: Path) -> bool:
    with suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
    return os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)


def _installed() -> Iterator[str]:
    yield from _listed_in(_VENDORS)
    yield from _unregistered()
    if (pyopencl := importlib.util.find_spec("pyopencl")) and pyopencl.origin:
        yield from _listed_in(Path(pyopencl.origin).parent / ".libs")


def _unregistered() -> Iterator[str]:
    # The .icd files of Intel's wheels name a path that does not exist.
    in_prefix = _listed_in(Path(sys.prefix, "etc/OpenCL/vendors"))
    yield from (name for name in in_prefix if "libintelocl" not in name)
    if (intel := Path(sys.prefix, "lib/libintelocl.so")).exists():
        yield str(intel)
    # Containers are given NVIDIA's library, but often not its .icd file.
    if os.path.exists("/dev/nvidiactl") and not any("nvidia" in x for x in _listed_in(_VENDORS)):
        yield "libnvidia-opencl.so.1"


def _listed_in(folder: Path) -> Iterator[str]:
    return _read(sorted(folder.glob("*.icd")))


def _read(files: Iterable[Path]) -> Iterator[str]:
    for file in files:
        with suppress(OSError, UnicodeError):
            if name := file.read_text().strip():
                beside = file.parent / name
                yield str(beside) if beside.exists() else name
