"""Programs on disk, found by the name of any function in them.

    programs/<key>      one line of JSON (format, digest, names), then the program
    functions/<name>    the key of a program that holds it

A file appears whole or not at all. One that is damaged, or cannot be read or written, is a miss.
"""

from __future__ import annotations

import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import filelock
import platformdirs

_FORMAT = 1
_MOST_BYTES = 256 << 20
# A process that holds the lock for longer than any build takes has been stopped.
_LOCK_SECONDS = 120


def cache_folder() -> Path:
    chosen = os.environ.get("DATAFLOW_CACHE_DIR")
    return Path(chosen) if chosen else platformdirs.user_cache_path("dataflow-cl")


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
    most_bytes: int = _MOST_BYTES

    def find(self, name: str) -> Entry | None:
        with suppress(OSError, ValueError):
            key = (self.folder / "functions" / name).read_text()
            path = self.folder / "programs" / bytes.fromhex(key).hex()
            if (entry := _read(path)) and name in entry.names:
                with suppress(OSError):
                    os.utime(path)
                return entry
        return None

    def store(self, entry: Entry) -> None:
        key = entry.key
        header = json.dumps({"format": _FORMAT, "digest": key, "names": entry.names})
        with suppress(OSError):
            write_whole(self.folder / "programs" / key, header.encode() + b"\n" + entry.program)
            for name in entry.names:
                write_whole(self.folder / "functions" / name, key.encode())
            self._prune()

    @contextmanager
    def building(self, name: str) -> Iterator[None]:
        """Makes like devices take turns, so that the second finds what the first has built.

        The system frees the lock when its holder dies.
        """
        with ExitStack() as stack:
            with suppress(OSError):
                lock = filelock.FileLock(self.folder / "locks" / name[-2:], _LOCK_SECONDS)
                stack.enter_context(lock)
            yield

    def _prune(self) -> None:
        """Drop the programs that were used longest ago."""
        files = [(path.stat(), path) for path in (self.folder / "programs").iterdir()]
        total = sum(status.st_size for status, _ in files)
        for status, path in sorted(files, key=lambda file: file[0].st_mtime_ns):
            if total <= self.most_bytes:
                return
            entry = _read(path)
            for name in entry.names if entry else ():
                pointer = self.folder / "functions" / name
                if pointer.exists() and pointer.read_bytes() == path.name.encode():
                    pointer.unlink()
            path.unlink()
            total -= status.st_size


def _read(path: Path) -> Entry | None:
    line, _, program = path.read_bytes().partition(b"\n")
    try:
        header = json.loads(line)
        entry = Entry(tuple(header["names"]), program)
        intact = header["format"] == _FORMAT and header["digest"] == entry.key
    except (ValueError, KeyError, TypeError):
        return None
    return entry if intact and all(name.isidentifier() for name in entry.names) else None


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
