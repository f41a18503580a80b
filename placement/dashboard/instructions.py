"""Which matrix instruction a kernel multiplies with. Its source says, even for a custom kernel."""

from __future__ import annotations

import re
from functools import lru_cache

_NATIVE = re.compile(
    r"mma\.sync|vdpbf16ps|(?<=__builtin_amdgcn_)(?:mfma|wmma)|(?<=_)matrix_mad(?=_k\d)"
)
_STAND_IN = re.compile(r"Does in plain C what (\w+) does")


@lru_cache(maxsize=4096)
def instruction_in(source: str) -> str | None:
    if stand_in := _STAND_IN.search(source):
        return f"{stand_in[1]}, emulated"
    native = _NATIVE.search(source)
    return native[0] if native else None
