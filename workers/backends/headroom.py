"""Keeps some of the process's address space free, where it has a limit.

Compilers, OpenCL drivers and Ray abort when one of their own allocations fails, and the variables
are lost with the process. So our allocations stop short of the limit, with an error.
"""

from __future__ import annotations

from dataflow import system
from dataflow.errors import ResourceExhaustedError

# PoCL 3.1's first build maps about 100 MB, and later ones a few.
_HEADROOM = 160 << 20


def require_headroom(nbytes: int = 0) -> None:
    """Raise unless the process could take this many more bytes, and still compile."""
    try:
        system.private_memory(nbytes + _HEADROOM).close()
    except (OSError, OverflowError):
        limit = system.limit("AS") or system.limit("DATA")
        cause = f" The process may map {limit:,} bytes: see `ulimit -v` and `-d`." if limit else ""
        raise ResourceExhaustedError(
            f"The host cannot allocate {nbytes:,} bytes and leave {_HEADROOM:,} for the driver "
            f"and its compiler.{cause}"
        ) from None
