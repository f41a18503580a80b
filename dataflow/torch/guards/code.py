"""Whose code a frame runs, and so whether what it reads and changes is the step's business."""

import functools
import os
import sys
import sysconfig
from collections.abc import Iterator
from enum import Enum, auto
from types import FrameType

import torch


class Role(Enum):
    # The user's code, and libraries that hold a model's state, such as `torch.nn`.
    WATCHED = auto()
    # The standard library, which works for whoever called it.
    AS_CALLER = auto()
    # The tracer's own machinery. It calls back into watched code.
    SKIPPED = auto()
    # Code that only fills its own caches. Nothing that it calls is watched either.
    MUTED = auto()


_MUTED = frozenset(
    {
        *("_frozen_importlib", "_frozen_importlib_external", "importlib", "zipimport"),
        *("_py_warnings", "warnings", "logging", "linecache", "traceback", "bdb", "pdb"),
        *("abc", "annotationlib", "copyreg", "enum", "inspect", "re", "typing"),
        *("mpmath", "sympy", "typing_extensions"),
    }
)
_MACHINERY = (
    *("dataflow.", "workers.", "placement."),
    *("torch._", "torch.fx.", "torch.library.", "torch.overrides.", "torch.storage."),
    *("torch.utils._", "torch.utils.hooks.", "torch.utils.weak.", "torch.autograd.profiler."),
    *("torch.compiler.", "torch.cuda.", "torch.accelerator.", "torch.jit._builtins."),
)
# PyTorch may lie anywhere: in a source tree, or in a folder that `pip --target` filled.
_FOLDERS = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), *torch.__path__)
_INSTALLED = tuple(os.path.join(folder, "") for folder in _FOLDERS)


@functools.cache
def module_role(name: str | None) -> Role:
    package = str(name).partition(".")[0]
    if package in _MUTED:
        return Role.MUTED
    if name == "torch" or f"{name}.".startswith(_MACHINERY):
        return Role.SKIPPED
    return Role.AS_CALLER if package in sys.stdlib_module_names else Role.WATCHED


def role(frame: FrameType) -> Role:
    return module_role(frame.f_globals.get("__name__"))


def works_for_the_step(frame: FrameType | None) -> bool:
    """Whether the frame is watched code, or the standard library called by such code."""
    while frame is not None and role(frame) is Role.AS_CALLER:
        frame = frame.f_back
    return frame is not None and role(frame) is Role.WATCHED


@functools.cache
def is_installed(file: str) -> bool:
    """Whether the file belongs to Python or to an installed package."""
    packaged = f"{os.sep}site-packages{os.sep}" in file or f"{os.sep}dist-packages{os.sep}" in file
    return packaged or file.startswith((*_INSTALLED, "<frozen "))


def users_line() -> tuple[str, int]:
    """The innermost line of the user's own files, or else of a library that holds their model."""
    return next((line for line in _lines() if not is_installed(line[0])), None) or innermost_line()


def innermost_line() -> tuple[str, int]:
    return next(_lines(), ("", 0))


def _lines() -> Iterator[tuple[str, int]]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if role(frame) is Role.WATCHED:
            yield frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
