"""Keeps PoCL's cache of machine code sound and bounded, which PoCL does not.

    AB/CDEF.../program.bc, last_accessed       a program
               <function>/<variant>/*.so       its functions, as they are first launched

PoCL aborts on a file that is cut short or overwritten, and never removes anything.
"""

from __future__ import annotations

import os
import re
import shutil
import struct
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

# About four thousand functions, which take a quarter of a second to check.
_MOST_BYTES = 128 << 20
# The folder is anyone's to choose, so nothing is touched that PoCL would not have named so.
_GROUP, _PROGRAM = re.compile("[A-P]{2}"), re.compile("[A-P]{30,}")
_TEMPORARY = re.compile(r"tempfile_\w{6}(\.\w+)*")
_OUR_FUNCTION = re.compile(r"\w+_[0-9a-f]{16}")
_ABANDONED_SECONDS = 3600


def folder_of(environment: Mapping[str, str]) -> Path:
    home = environment.get("XDG_CACHE_HOME") or Path(environment.get("HOME") or "/tmp", ".cache")
    return Path(environment.get("POCL_CACHE_DIR") or Path(home, "pocl", "kcache"))


@cache
def tidy(folder: Path, most_bytes: int = _MOST_BYTES) -> None:
    """Drop damaged files, abandoned ones, and those of our programs that were used longest ago."""
    ours: list[tuple[float, int, str]] = []
    for group in _entries(folder):
        with suppress(OSError):
            is_temporary = _TEMPORARY.fullmatch(group.name)
            if is_temporary and group.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                os.unlink(group)
        for program in _entries(group) if _GROUP.fullmatch(group.name) else ():
            if _PROGRAM.fullmatch(program.name):
                with suppress(OSError):
                    ours += _checked(program.path)
    total = 0
    for _, nbytes, path in sorted(ours, reverse=True):
        if (total := total + nbytes) > most_bytes:
            shutil.rmtree(path, ignore_errors=True)


def _checked(program: str) -> Iterator[tuple[float, int, str]]:
    """Drops its damaged files. If it is ours, it gives its last use, its size and its path."""
    nbytes, is_ours = _sound_bytes(f"{program}/program.bc"), False
    for function in _entries(program):
        if function.is_dir():
            is_ours |= bool(_OUR_FUNCTION.fullmatch(function.name))
            for variant in _entries(function):
                nbytes += _sound_bytes(f"{variant.path}/{function.name}.so")
    if is_ours:
        used = f"{program}/last_accessed"
        yield os.stat(used if os.path.exists(used) else program).st_mtime, nbytes, program


def _sound_bytes(path: str) -> int:
    """A file's size. One that is damaged is removed, and PoCL then makes it again."""
    with suppress(OSError):
        file = os.open(path, os.O_RDONLY)
        try:
            size = os.fstat(file).st_size
            if _is_whole(file, size):
                return size
        finally:
            os.close(file)
        os.unlink(path)
    return 0


def _is_whole(file: int, size: int) -> bool:
    """Whether it is as long as its own headers say."""
    head = os.pread(file, 64, 0)
    if len(head) < 64:
        return False
    if head.startswith(b"\x7fELF\x02\x01"):
        sections, each, count = struct.unpack_from("<Q10xHH", head, 40)
        return bool(size >= sections + each * count) and any(os.pread(file, each, size - each))
    if head.startswith(b"BC\xc0\xde"):
        # Blocks follow one another, each with its length in words. The last holds the names.
        end, kind = 4, 0
        while end + 8 <= size and kind != 23:
            header, words = struct.unpack("<II", os.pread(file, 8, end))
            if header & 3 != 1:
                return False
            end, kind = end + 8 + 4 * words, header >> 2 & 255
        return kind == 23 and end <= size
    # Other systems' libraries and wrapped bitcode.
    return head.startswith((b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\xde\xc0\x17\x0b"))


def _entries(folder: str | os.PathLike[str]) -> list[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(folder) as entries:
        return list(entries)
    return []
