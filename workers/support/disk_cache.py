"""Programs on disk, found by the name of any function in them.

    programs/<key>      one line of JSON (format, digest, names), then the program
    functions/<name>    the key of a program that holds it
    locks/<name>        there while a process builds it

A file appears whole or not at all. One that is damaged, or cannot be read or written, is a miss.
What is found is run, so the folder is closed to other users, and one that is another's is not used.
"""

from __future__ import annotations

import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TypeVar

import filelock
import msgspec
import platformdirs

from dataflow.support import system

T = TypeVar("T")
_FORMAT = 1
# A process that holds the lock for longer than any build takes has been stopped.
_LOCK_SECONDS = 120


def cache_folder() -> Path:
    chosen = os.environ.get("DATAFLOW_CACHE_DIR")
    return Path(chosen) if chosen else platformdirs.user_cache_path("dataflow-cl")


def fingerprint(facts: object, digits: int = 16) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:digits]


def cached_record(
    file: Path, kind: type[T], find: Callable[[], T], is_lasting: Callable[[T], bool], afresh: bool
) -> T:
    """The record in a JSON file, or else what `find` gives, which is stored if it `is_lasting`."""
    with suppress(OSError, msgspec.DecodeError):
        if not afresh and (stored := msgspec.json.decode(file.read_bytes(), type=kind)):
            return stored
    found = find()
    with suppress(OSError):
        if is_lasting(found):
            write_whole(file, msgspec.json.encode(found))
        else:
            file.unlink()
    return found


@dataclass(frozen=True)
class Entry:
    names: tuple[str, ...]
    program: bytes

    @property
    def key(self) -> str:
        return hashlib.sha256(" ".join(self.names).encode() + b"\n" + self.program).hexdigest()


@dataclass(frozen=True)
class DiskCache:
    folder: Path
    most_bytes: int
    most_entries: int = 4096

    @cached_property
    def _is_private(self) -> bool:
        with suppress(OSError):
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            status = self.folder.stat()
            if system.user() in (None, status.st_uid) and status.st_mode & 0o077:
                self.folder.chmod(0o700)
            return system.is_private(self.folder.resolve())
        return False

    def find(self, name: str) -> Entry | None:
        if not self._is_private:
            return None
        with suppress(OSError, ValueError):
            key = (self.folder / "functions" / name).read_text()
            path = self.folder / "programs" / bytes.fromhex(key).hex()
            if (entry := _read(path)) and name in entry.names:
                with suppress(OSError):
                    os.utime(path)
                return entry
        return None

    def store(self, entry: Entry) -> None:
        if not self._is_private or len(entry.program) > self.most_bytes // 2:
            return
        key = entry.key
        header = json.dumps({"format": _FORMAT, "digest": key, "names": entry.names})
        with suppress(OSError):
            write_whole(self.folder / "programs" / key, header.encode() + b"\n" + entry.program)
            for name in entry.names:
                write_whole(self.folder / "functions" / name, key.encode())
            self._prune()

    def obtain(
        self,
        names: Sequence[str],
        most: int,
        restore: Callable[[Entry], Mapping[str, T]],
        make: Callable[[list[str]], Mapping[str, T]],
    ) -> Iterator[dict[str, T]]:
        """What each name stands for: first all that is stored, and then the rest, in batches.

        Processes that lack the same names each `make` some, `most` at a time, and find the others
        on disk. `make` stores what it makes, and `restore` gives nothing for an unusable entry.
        """

        def stored(wanted: Sequence[str]) -> dict[str, T]:
            found: dict[str, T] = {}
            for name in wanted:
                if name not in found and (entry := self.find(name)):
                    found |= restore(entry)
            return found

        yield (found := stored(names))
        while names := [name for name in names if name not in found]:
            with self.claimed(names, most) as mine:
                found = stored(batch := [name for name in names if name in mine])
                if batch := [name for name in batch if name not in found]:
                    found |= make(batch)
            yield found

    @contextmanager
    def claimed(self, names: Sequence[str], most: int = 1, wait: bool = True) -> Iterator[set[str]]:
        """Up to `most` of the names that no other process is working on, so that they share work.

        If there are none, it may wait for the first. The system frees a dead holder's claims.
        """
        with ExitStack() as stack:
            free = (name for name in names if self._claim(name, 0, stack))
            mine = set(islice(free, most))
            if wait and not mine:
                # A holder that is stopped has the others too, and is not waited for again.
                is_freed = self._claim(names[0], _LOCK_SECONDS, stack)
                mine = set(names[: 1 if is_freed else most])
            yield mine

    def _claim(self, name: str, seconds: float, stack: ExitStack) -> bool:
        """Claims only save work, so where none can be made, each process does all of it."""
        if not self._is_private:
            return True
        path = self.folder / "locks" / name
        try:
            stack.enter_context(filelock.FileLock(path).acquire(seconds, poll_interval=0.01))
        except filelock.Timeout:
            return False
        except (OSError, NotImplementedError):
            return True
        stack.callback(_remove, path)
        return True

    def _prune(self) -> None:
        """Once it is full, drop the programs that were used longest ago, to make room for many."""
        files = [(entry.stat(), entry) for entry in _listed(self.folder / "programs")]
        nbytes = sum(status.st_size for status, _ in files)
        if nbytes <= self.most_bytes and len(files) <= self.most_entries:
            return
        room, kept = self.most_bytes * 3 // 4, set[bytes]()
        for status, program in sorted(files, key=lambda file: -file[0].st_mtime_ns):
            if (room := room - status.st_size) >= 0 and len(kept) < self.most_entries * 3 // 4:
                kept.add(program.name.encode())
            else:
                _remove(program)
        for pointer in _listed(self.folder / "functions"):
            with suppress(OSError):
                if Path(pointer).read_bytes() not in kept:
                    _remove(pointer)


def _listed(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return list(entries)


def _remove(path: os.PathLike[str]) -> None:
    with suppress(OSError):
        os.unlink(path)


def _read(path: Path) -> Entry | None:
    line, _, program = path.read_bytes().partition(b"\n")
    try:
        header = json.loads(line)
        entry = Entry(tuple(header["names"]), program)
        intact = header["format"] == _FORMAT and header["digest"] == entry.key
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    return entry if intact else None


def write_whole(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
        os.replace(temporary, path)
    except OSError:
        os.unlink(temporary)
        raise
