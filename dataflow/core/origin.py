"""Where an op came from and where it asked to run. Every pass hands this on."""

from __future__ import annotations

import contextlib
import os
import sys
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from types import FrameType
from typing import Literal

from dataflow.core.device_names import DeviceRequest

_ROOT = Path(__file__).parents[2]
_OUR_FOLDERS = tuple(os.path.join(_ROOT, package, "") for package in ("dataflow", "workers"))
_NOT_THE_USERS = (*_OUR_FOLDERS, contextlib.__file__)
# It stands between a script and a df.torch.function, to keep Dynamo out.
_TORCH_WRAPPER = os.path.join("torch", "_dynamo", "eval_frame.py")

# The type in which products take operands that are float32.
Precision = Literal["float32", "bfloat16"]


class Phase(Enum):
    """The part of a training step that an op belongs to. Autodiff or an importer sets it."""

    FORWARD = auto()
    BACKWARD = auto()
    # The optimiser. Unmarked, it is still known by what it reads and is colocated with.
    UPDATE = auto()


@dataclass(frozen=True, eq=False, slots=True)
class Origin:
    """One op of the user's program. Several lowered nodes may share it."""

    name: str
    kind: str = ""
    file: str = ""
    line: int = 0
    request: DeviceRequest | None = None
    # These ops need not run in a given plan; their requests and links count all the same.
    colocated_with: tuple[Origin, ...] = field(default=(), repr=False)
    phase: Phase = Phase.FORWARD
    # The name of the op that a backward op differentiates, if that is known.
    gradient_of: str | None = None
    # Set on the second copy of a value that the backward pass computes again.
    recomputed: bool = False
    # With None, it is the Session's.
    precision: Precision | None = None

    @property
    def is_backward(self) -> bool:
        return self.phase is Phase.BACKWARD

    @property
    def is_constrained(self) -> bool:
        return bool(self.request or self.colocated_with)

    @property
    def constraints(self) -> tuple[object, ...]:
        """Equal for two ops that asked for the same."""
        return self.request, self.colocated_with

    @property
    def source(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"

    def __str__(self) -> str:
        return f"{self.kind} '{self.name}' ({self.source})"


def users_line() -> tuple[str, int]:
    """The file and line of the innermost caller outside our packages."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (
        frame.f_code.co_filename.startswith(_NOT_THE_USERS)
        or frame.f_code.co_filename.endswith(_TORCH_WRAPPER)
    ):
        frame = frame.f_back
    return ("", 0) if frame is None else (frame.f_code.co_filename, frame.f_lineno)
