"""The limits that Linux's control groups, and so containers and Slurm, put on this process."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path


def limits(
    controller: str, unified: Sequence[str], legacy: Sequence[str], root: Path = Path("/")
) -> Iterator[list[int]]:
    """The numbers in these files, for the process's group and each above it that has a limit.

    `unified` names the files in version 2 of the hierarchy, and `legacy` those in version 1.
    """
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers:
                mount, files = root / "sys/fs/cgroup", unified
            elif controller in controllers.split(","):
                mount, files = root / "sys/fs/cgroup" / controller, legacy
            else:
                continue
            own = Path(group.lstrip("/"))
            for folder in (own, *own.parents):
                # No limit reads as "max" or as -1.
                with suppress(OSError, ValueError):
                    words = " ".join((mount / folder / x).read_text() for x in files).split()
                    if (numbers := list(map(int, words))) and min(numbers) > 0:
                        yield numbers
