"""Runs each vendor's back end on a function. They come from the folder that the Makefile fills."""

from __future__ import annotations

import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.gpu_compile import listings
from benchmarks.gpu_compile.kernels import Function
from benchmarks.gpu_compile.listings import Usage
from workers.codegen.source import Target

_OPTIONS = ("-cl-std=CL1.2", "-w", "-cl-fp32-correctly-rounded-divide-sqrt")
_CLANG = "usr/lib/llvm-19/bin/clang"
_LIBRARIES = "usr/lib/x86_64-linux-gnu"
_NVIDIA = "nvidia/cu13/bin"
_SECONDS = 600


class BuildError(Exception):
    pass


@dataclass(frozen=True)
class _Build:
    """One function's, in a folder that has its source as k.cl."""

    tools: Path
    folder: Path
    function: Function
    architecture: str

    def run(self, tool: str, *arguments: object, **environment: str) -> str:
        libraries = f"{self.tools / _LIBRARIES}:{self.tools / 'usr/lib'}"
        try:
            done = subprocess.run(
                [self.tools / tool, *map(str, arguments)],
                cwd=self.folder,
                env=os.environ | {"LD_LIBRARY_PATH": libraries} | environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                timeout=_SECONDS,
            )
        except subprocess.TimeoutExpired:
            raise BuildError(f"{Path(tool).name} had not ended after {_SECONDS} s") from None
        if done.returncode:
            raise BuildError(f"{Path(tool).name} gave {done.returncode}: {done.stdout[:1000]}")
        return done.stdout

    def clang(self, *arguments: object) -> str:
        self.run(_CLANG, "-x", "cl", *_OPTIONS, "-O3", "-S", *arguments, "k.cl", "-o", "k.s")
        return (self.folder / "k.s").read_text()


def _nvidia(build: _Build) -> Usage:
    library = build.tools / "usr/lib/clc/nvptx64--nvidiacl.bc"
    link = "-Xclang", "-mlink-builtin-bitcode", "-Xclang", library
    ptx = build.clang("-target", "nvptx64--nvidiacl", f"-march={build.architecture}", *link)
    # Clang drops the work-group's size, by which ptxas limits the registers.
    sizes = ", ".join(map(str, build.function.group))
    sized = re.sub(r"\.entry [^)]*\)", rf"\g<0>\n.reqntid {sizes}", ptx)
    (build.folder / "k.ptx").write_text(sized)
    log = build.run(f"{_NVIDIA}/ptxas", "-v", f"-arch={build.architecture}", "k.ptx", "-o", "k.bin")
    return listings.nvidia(log, build.run(f"{_NVIDIA}/nvdisasm", "-c", "k.bin"))


def _amd(build: _Build) -> Usage:
    library = f"--rocm-device-lib-path={build.tools / _LIBRARIES}/amdgcn/bitcode"
    processor = f"-mcpu={build.architecture}"
    assembly = build.clang("-target", "amdgcn-amd-amdhsa", processor, library)
    # Nothing is linked, so a function that the library lacks would pass unseen.
    for name in re.findall(r"([\w.$]+)@(?:gotpc)?rel32@lo", assembly):
        if f"\n{name}:" not in assembly:
            raise BuildError(f"{name} is not defined")
    return listings.amd(assembly)


def _intel(build: _Build) -> Usage:
    dump = {"IGC_ShaderDumpEnable": "1", "IGC_DumpToCustomDir": str(build.folder)}
    arguments = "-device", build.architecture, "-file", "k.cl", "-options", " ".join(_OPTIONS)
    build.run("usr/bin/ocloc", "compile", *arguments, **dump)
    # It tries several widths, and again with less unrolling. Only its choice has a patch list.
    (chosen,) = build.folder.glob("*.cos")
    return listings.intel(chosen.read_text(), chosen.with_suffix(".asm").read_text())


@dataclass(frozen=True)
class Gpu:
    model: str
    architecture: str
    target: Target
    back_end: Callable[[_Build], Usage]

    def compile(self, function: Function, tools: Path) -> Usage:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "k.cl").write_text(function.source)
            return self.back_end(_Build(tools, Path(folder), function, self.architecture))


# Each target is what that GPU's driver is known to report.
GPUS = {
    "nvidia": Gpu("H100", "sm_90", Target("gpu", 1, 132, 1024, 48 << 10), _nvidia),
    "amd-cdna": Gpu("MI210", "gfx90a", Target("gpu", 1, 104, 256, 64 << 10), _amd),
    "amd-rdna": Gpu("RX 6900 XT", "gfx1030", Target("gpu", 1, 40, 256, 64 << 10), _amd),
    "intel": Gpu("Arc A770", "acm-g10", Target("gpu", 1, 512, 1024, 64 << 10, False), _intel),
}
