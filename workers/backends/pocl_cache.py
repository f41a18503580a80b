"""Keeps PoCL's cache of machine code sound and bounded, which PoCL does not.

    AB/CDEF.../program.bc, last_accessed       a program
               <function>/<variant>/*.so       its functions, as they are first launched
               ... <file>.<digest>.sha256      an empty file of ours beside each

The folder is ours alone (`workers/devices/folders.py`). PoCL runs whatever it finds there, so
before a program is built, each of its files that lacks the right digest is removed, and PoCL makes
it again. PoCL's name for a program is not known beforehand, so it is found by its functions' names.
"""

from __future__ import annotations

import atexit
import hashlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from workers.backends.base import DiskFullError

# The file by which we know a folder for ours.
MARK = "dataflow-cl"
# About four thousand functions.
_MOST_BYTES = 128 << 20
# What a build needs for its temporary files, and each function for its machine code.
BUILD_BYTES, _FUNCTION_BYTES = 2 << 20, 64 << 10
_DIGEST = ".sha256"
_LAST_USE = "last_accessed"
# How the name of a generated function ends.
_FUNCTION = re.compile(r"_[0-9a-f]{16}\b")
# A file with no digest may be one that another process has just made, and is about to load.
_FRESH_SECONDS = 60
_ABANDONED_SECONDS = 3600


@cache
def of_this_process() -> PoclCache | None:
    """PoCL reads the variable once. Where it was not set for us, the folder is not ours to tend."""
    folder = Path(os.environ.get("POCL_CACHE_DIR", ""))
    if not (folder.is_absolute() and os.path.exists(folder / MARK)):
        return None
    found = PoclCache(folder)
    found.drop_abandoned()
    atexit.register(found.record)
    return found


class PoclCache:
    """One thread uses it at a time."""

    def __init__(self, folder: Path, most_bytes: int = _MOST_BYTES) -> None:
        self._folder, self._most_bytes = folder, most_bytes
        # For each program, one of its functions. It is "" if they are a user's, or there is none.
        self._function_of: dict[str, str] = {}
        self._wanted = {""}
        self._checked: set[tuple[str, str]] = set()
        self._recorded_at = 0
        self._is_pruned = False

    def check(self, source: str) -> None:
        """Remove whatever is damaged among the files that building this source may use."""
        self._wanted.update(_FUNCTION.findall(source))
        for program, function in self._wanted_programs() - self._checked:
            for file, digests in _files(program):
                with suppress(OSError):
                    if not _is_sound(file, digests):
                        for path in (*digests, file):
                            Path(path).unlink(missing_ok=True)
            self._checked.add((program, function))

    def record(self) -> None:
        """Give digests to what PoCL has written, which it does in builds and in first launches."""
        with suppress(OSError):
            # Each file starts as a temporary one at the top.
            changed_at = self._folder.stat().st_mtime_ns
            if changed_at == self._recorded_at:
                return
            self._recorded_at = changed_at
            programs = self._wanted_programs()
            new = [file for x, _ in programs for file, digests in _files(x) if not digests]
            for file in filter(_is_fresh, new):
                with suppress(OSError):
                    Path(_digest_path(file)).touch()
            if new and not self._is_pruned:
                self._is_pruned = True
                self.prune(self._most_bytes)

    def require_room(self, functions: int) -> None:
        """PoCL blames the source for a full disk, or aborts if a launch is what finds it full."""
        nbytes = BUILD_BYTES + functions * _FUNCTION_BYTES
        if refusal(self._folder, nbytes):
            self.prune(0)
            if error := refusal(self._folder, nbytes):
                raise DiskFullError(
                    f"Kernels cannot be compiled, since the disk does not take {nbytes:,} bytes in "
                    f"{self._folder}: {error.strerror}. Free some space there, or start again with "
                    "DATAFLOW_CACHE_DIR on another disk."
                ) from None

    def prune(self, most_bytes: int) -> None:
        """Drop the programs that were used longest ago, but none that may be in use now."""
        uses = []
        for program in self._programs():
            with suppress(OSError):
                paths = [program, *(entry.path for entry in _entries(program))]
                used = max(os.stat(path).st_mtime for path in paths)
                nbytes = sum(os.stat(file).st_size for file, _ in _files(program))
                uses.append((used, nbytes, program))
        total = 0
        for used, nbytes, program in sorted(uses, reverse=True):
            if (total := total + nbytes) > most_bytes and time.time() - used > _FRESH_SECONDS:
                shutil.rmtree(program, ignore_errors=True)

    def drop_abandoned(self) -> None:
        """Each process that loads PoCL leaves a temporary file."""
        for entry in _entries(self._folder):
            with suppress(OSError):
                is_temporary = entry.name.startswith("tempfile_")
                if is_temporary and time.time() - entry.stat().st_mtime > _ABANDONED_SECONDS:
                    os.unlink(entry)

    def _programs(self) -> list[str]:
        groups = [entry for entry in _entries(self._folder) if entry.is_dir()]
        return [program.path for group in groups for program in _entries(group)]

    def _wanted_programs(self) -> set[tuple[str, str]]:
        programs, known = self._programs(), self._function_of
        for program in (x for x in programs if not known.get(x)):
            found = _FUNCTION.search(" ".join(entry.name for entry in _entries(program)))
            known[program] = found[0] if found else ""
        return {(x, known[x]) for x in programs if known[x] in self._wanted}


def refusal(folder: Path, nbytes: int) -> OSError | None:
    """Why this much cannot be written there. Only a write finds a quota."""
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(nbytes))
    except OSError as error:
        return error
    return None


def _files(folder: str) -> Iterator[tuple[str, list[str]]]:
    """Each file under a folder, with its digests. A digest may have outlived its file."""
    found: dict[str, list[str]] = {}
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _files(entry.path)
        elif entry.name.endswith(_DIGEST):
            found.setdefault(entry.path.rsplit(".", 2)[0], []).append(entry.path)
        elif entry.name != _LAST_USE:
            found.setdefault(entry.path, [])
    yield from found.items()


def _is_sound(file: str, digests: list[str]) -> bool:
    try:
        return _digest_path(file) in digests if digests else _is_fresh(file)
    except OSError:
        return False


def _is_fresh(file: str) -> bool:
    with suppress(OSError):
        return abs(time.time() - os.stat(file).st_mtime) < _FRESH_SECONDS
    return False


def _digest_path(file: str) -> str:
    return f"{file}.{hashlib.sha256(Path(file).read_bytes()).hexdigest()[:32]}{_DIGEST}"


def _entries(folder: str | os.PathLike[str]) -> list[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(folder) as entries:
        return list(entries)
    return []
