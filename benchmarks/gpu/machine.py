"""The machine's part of the report, and the environment in which its GPU is measured."""

from __future__ import annotations

import os
import platform
from collections.abc import Mapping
from ctypes.util import find_library
from importlib import metadata
from pathlib import Path
from typing import Any

import dataflow as df
from benchmarks.gpu.child import ROOT

# Where containers and NixOS are given NVIDIA's driver, perhaps unknown to the dynamic linker.
_NVIDIA_FOLDERS = ("/usr/local/nvidia/lib64", "/usr/local/nvidia/lib", "/run/opengl-driver/lib")


def describe() -> dict[str, Any]:
    return {
        "system": platform.platform(),
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "dataflow": df.__version__,
        **{name: metadata.version(name) for name in ("numpy", "pyopencl")},
    }


def environment(cache: str) -> dict[str, str]:
    """Unless the user names a cache, it starts empty, and the user's own tuning is left alone."""
    found = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    found["DATAFLOW_CACHE_DIR"] = os.path.abspath(found.get("DATAFLOW_CACHE_DIR") or cache)
    # The self-test is run once, by name. A GPU that fails it is measured too, to show what works.
    found["DATAFLOW_DISABLE"] = _with("ray,self_test", found.get("DATAFLOW_DISABLE"), ",")
    # Child processes start in the repository's root, and theirs may start elsewhere.
    paths = filter(None, found.get("PYTHONPATH", "").split(os.pathsep))
    found["PYTHONPATH"] = os.pathsep.join([str(ROOT), *map(os.path.abspath, paths)])
    if not find_library("nvidia-opencl"):
        found |= _nvidia_variables(found)
    return found


def _nvidia_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """The library loads its compiler from its own folder, so the linker is told of that too."""
    found = (
        x for folder in _NVIDIA_FOLDERS for x in sorted(Path(folder).glob("libnvidia-opencl.so*"))
    )
    library = next((x for x in found if x.exists()), None)
    added = {"OCL_ICD_FILENAMES": library, "LD_LIBRARY_PATH": library.parent} if library else {}
    return {name: _with(str(path), variables.get(name), ":") for name, path in added.items()}


def _with(item: str, others: str | None, separator: str) -> str:
    return f"{others}{separator}{item}" if others else item
