"""Which of a folder's checkpoints a save may overwrite or delete.

Each entry of the index says which run saved it. A run deletes only its own, and a run that
restores another's newest checkpoint of some prefix, and saves where it did, is that run, resumed.
"""

from __future__ import annotations

import math
import os
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import psutil
from msgspec import Meta, Struct
from msgspec.structs import replace

from dataflow.errors import InvalidArgumentError
from dataflow.support.stored import Count

# Tells one save from another to the same path: the file's inode, size and time of change.
Stamp = tuple[int, int, int]


class Process(Struct, frozen=True):
    pid: Annotated[int, Meta(ge=0, le=2**31 - 1)]
    started: float

    @classmethod
    def of(cls, process: psutil.Process) -> Process:
        return cls(process.pid, process.create_time())

    def is_running_beside_us(self) -> bool:
        """A process that started this one has handed its work over, and does not count."""
        try:
            found = psutil.Process(self.pid)
            is_alive = Process.of(found) == self and found.status() != psutil.STATUS_ZOMBIE
            return is_alive and found not in psutil.Process().parents()
        except psutil.Error:
            return False


class Entry(Struct, frozen=True, omit_defaults=True):
    # Expired entries are deleted, so none may lead out of the folder.
    name: Annotated[str, Meta(pattern=r"\A(?!\.\Z)[^/\x00]{1,255}\Z")]
    prefix: str
    run: str = ""
    # A checksum of the tensors' names, types and shapes.
    model: int | None = None
    # How many its run keeps, where 0 is all.
    keep: Count | None = None
    process: Process | None = None
    time: float = 0.0

    @property
    def series(self) -> tuple[object, ...]:
        return self.prefix, self.run, self.model, self.keep


@dataclass
class Run:
    """A Session's saves and restores. A `fit` has a prefix to itself, and so `owns_prefix`."""

    owns_prefix: bool = False
    began: float = field(default_factory=time.time)
    _name: str = field(default_factory=lambda: secrets.token_hex(8))
    _known: set[Stamp | None] = field(default_factory=set)

    def note(self, file: str | Path) -> None:
        """It has restored this file, or written it."""
        self._known.add(_stamp(Path(file)))

    def follow(self, earlier: Run) -> None:
        """Their Saver is the same, so what that run knew as its own is this one's too."""
        self._known |= earlier._known

    def admit(
        self, entries: Sequence[Entry], new: Entry, file_of: Callable[[Entry], Path]
    ) -> tuple[list[Entry], list[Entry]]:
        """The index once `new` is saved, and the entries whose files are then to be deleted."""
        present = [x for x in entries if os.path.lexists(file_of(x))]
        alike = [x for x in present if x.prefix == new.prefix]
        if self.owns_prefix:
            if alike and not self._knows(file_of(alike[-1])):
                raise _refusal(file_of(new), f"another run has since saved {alike[-1].name} there")
            return _rotated(present, Entry(new.name, new.prefix), new.keep)
        runs = {x.run for x in alike if x.run}
        newest = {(x.run, x.prefix): x for x in present if x.run in runs}
        resumed = {x.run for x in newest.values() if self._knows(file_of(x))}
        present = [replace(x, run=self._name) if x.run in resumed else x for x in present]
        new = replace(new, run=self._name, process=Process.of(psutil.Process()), time=time.time())
        for old in (x for x in present if x.name == new.name):
            if old.run != self._name:
                self._require_replaceable(old, new, file_of(old), alike)
            elif old.keep == 0:
                new = replace(new, keep=0)
        return _rotated(present, new, new.keep)

    def _knows(self, file: Path) -> bool:
        return _stamp(file) in self._known

    def _require_replaceable(
        self, old: Entry, new: Entry, file: Path, alike: Sequence[Entry]
    ) -> None:
        """A script that is run again replaces its files, and so does any save with no step."""
        if old.name != old.prefix:
            if old.keep == 0 and (old.model, 0) != (new.model, new.keep):
                raise _refusal(file, "another run saved it, and chose to keep every checkpoint")
            # Counted, since release 0.1 did not record its `max_to_keep`.
            kept = sum(x.series == old.series for x in alike)
            if max(kept, old.keep or 0) > (new.keep or math.inf) and not self._knows(file):
                raise _refusal(file, f"another run saved it, and chose to keep over {new.keep}")
        if old.process is None or old.process == new.process or self._knows(file):
            return
        if old.time > self.began or old.process.is_running_beside_us():
            raise _refusal(file, f"process {old.process.pid} saved it, and ran beside this one")


def _rotated(
    entries: Sequence[Entry], new: Entry, keep: int | None
) -> tuple[list[Entry], list[Entry]]:
    entries = [*(x for x in entries if x.name != new.name), new]
    expired = [x for x in entries if x.series == new.series][:-keep] if keep else []
    return [x for x in entries if x not in expired], expired


def _refusal(file: Path, why: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"Cannot save {file}: {why}. Give each run a folder or a prefix of its own, or delete "
        "the other's checkpoint. Nothing has changed."
    )


def _stamp(file: Path) -> Stamp | None:
    try:
        status = file.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
