"""The error for what a trace cannot do."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Sequence
from types import FrameType

from dataflow.errors import UnimplementedError
from dataflow.torch.guards.code import Role, is_installed, role


class Refusal(UnimplementedError):
    """One that no other way of tracing would avoid."""

    def __init__(self, message: str) -> None:
        """A DataLoader raises a worker's error again with this keyword."""
        super().__init__(message)


def refusal(problem: str, unwound: Sequence[tuple[FrameType, int]] = ()) -> Refusal:
    """With the user's line, and any library's below it. `unwound` are frames that have ended."""
    frames = (
        x for x in (*unwound, *traceback.walk_stack(sys._getframe())) if role(x[0]) is Role.WATCHED
    )
    lines = [(frame.f_code.co_filename, line) for frame, line in frames] or [("", 0)]
    own = next((x for x in lines if not is_installed(x[0])), lines[0])
    inside = "" if own == lines[0] else " That is in {}:{}.".format(*lines[0])
    return Refusal(f"{own[0]}:{own[1]}: {problem}{inside}")
