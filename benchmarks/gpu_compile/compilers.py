"""Runs each vendor's back end on a function. They come from the folder that the Makefile fills."""

from __future__ import annotations

import math
import os
import re
import shutil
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
    target = "-target", "amdgcn-amd-amdhsa", f"-mcpu={build.architecture}"
    library = build.tools / _LIBRARIES / "amdgcn/bitcode"
    model = build.architecture.removeprefix("gfx")
    if not (library / (version := f"oclc_isa_version_{model}.bc")).exists():
        # Debian's libraries are older than RDNA 3. They learn of a GPU from this one constant.
        library = shutil.copytree(library, build.folder / "bitcode", copy_function=os.symlink)
        number = int(model[:-2]) * 1000 + int(model[-2]) * 100 + int(model[-1], 16)
        (build.folder / "v.cl").write_text(f"constant int __oclc_ISA_version = {number};")
        build.run(_CLANG, *target, "-nogpulib", "-c", "-emit-llvm", "v.cl", "-o", library / version)
    assembly = build.clang(*target, f"--rocm-device-lib-path={library}")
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
    # Of one multiprocessor: its 32-bit registers, its bytes of local memory, and the lanes of all
    # its partitions, each of which has its own share of the registers.
    registers: int
    local_memory: int
    lanes: int

    def resident(self, function: Function, usage: Usage) -> int:
        """How many of its work-groups a multiprocessor holds. Registers are given out in eights."""
        warps = self.registers // self.lanes // (-(-usage.registers // 8) * 8)
        groups = warps * self.lanes // math.prod(function.group)
        return min(groups, self.local_memory // max(usage.local_memory, 1))

    def compile(self, function: Function, tools: Path) -> Usage:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "k.cl").write_text(function.source)
            return self.back_end(_Build(tools, Path(folder), function, self.architecture))


def _target(vendor: str, units: int, items: int, kibibytes: int, feature: str) -> Target:
    facts = units, items, kibibytes << 10, vendor != "intel"
    return Target("gpu", 1, *facts, features=(feature, f"{vendor}_shuffle"), vendor=vendor)


# Each target is what `target_of` should make of that GPU's driver.
_A100, _H100 = (_target("nvidia", units, 1024, 48, "nvidia_mma_staged") for units in (108, 132))
_MI210, _RX7900 = _target("amd", 104, 256, 64, "amd_mfma"), _target("amd", 96, 256, 64, "amd_wmma")
_A770 = _target("intel", 32, 1024, 64, "intel_dpas8")
GPUS = {
    "sm_80": Gpu("A100", "sm_80", _A100, _nvidia, 64 << 10, 164 << 10, 4 * 32),
    "sm_90": Gpu("H100", "sm_90", _H100, _nvidia, 64 << 10, 228 << 10, 4 * 32),
    "gfx90a": Gpu("MI210", "gfx90a", _MI210, _amd, 128 << 10, 64 << 10, 4 * 64),
    "gfx1100": Gpu("RX 7900 XTX", "gfx1100", _RX7900, _amd, 96 << 10, 64 << 10, 2 * 32),
    "arc": Gpu("Arc A770", "acm-g10", _A770, _intel, 128 << 10, 128 << 10, 16 * 8),
}
