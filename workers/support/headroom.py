"""Keeps some of the process's address space free, where it has a limit.

Compilers, OpenCL drivers and Ray abort when one of their own allocations fails, and the variables
are lost with the process. So our allocations stop short of the limit, with an error.
"""

from __future__ import annotations

from dataflow.errors import ResourceExhaustedError
from dataflow.support import system

# PoCL 3.1's first build maps about 100 MB, and later ones a few.
TO_COMPILE = 160 << 20
# Ray copies a large array with six new threads, each of which has a stack of 8 MiB.
TO_SEND = 64 << 20


def require_headroom(nbytes: int = 0, spare: int = TO_COMPILE) -> None:
    """Raise unless the process could take this many more bytes, and have some to spare."""
    try:
        system.private_memory(nbytes + spare).close()
    except (OSError, OverflowError):
        wanted = f"allocate {nbytes:,} bytes and " if nbytes else ""
        limit = system.limit("AS") or system.limit("DATA")
        cause = f" The process may map {limit:,} bytes: see `ulimit -v` and `-d`." if limit else ""
        raise ResourceExhaustedError(
            f"The host cannot {wanted}keep {spare:,} bytes free for Ray and the compiler.{cause}"
        ) from None
