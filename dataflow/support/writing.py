"""Writes a user's file whole or not at all, and keeps what its owner set on the one before.

    folder/.model.onnx.lock               held by the one writer
    folder/.model.onnx.partial/draft  ->  folder/model.onnx

Both names are fixed, so that the next writer clears away what a killed one left.
"""

from __future__ import annotations

import errno
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from dataflow.errors import ResourceExhaustedError, UnavailableError
from dataflow.support import system

# Ample for another process to write tens of gigabytes to a slow disk.
_LONGEST_WAIT_SECONDS = 1800
_POLL_SECONDS = 0.01
# So many characters, of four bytes each, leave room for a suffix within a name's 255 bytes.
_LONGEST_STEM = 60
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextmanager
def saving(path: object) -> Iterator[None]:
    """Turns what the system may say, while something is saved, into errors that name it."""
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM)
        kind = ResourceExhaustedError if is_full else UnavailableError
        raise kind(f"Cannot save {path}: {error}") from None
    except MemoryError:
        raise ResourceExhaustedError(
            f"There is too little memory to save {path}. Nothing has changed."
        ) from None


@contextmanager
def replacing(path: Path, *, stem: str | None = None, durable: bool = True) -> Iterator[Path]:
    """A draft to fill, which takes the place of `path`, or of the file that `path` links to.

    Writers with one `stem`, by default the file's name, take turns in a folder. A `durable` file
    is on the disk when the block ends.
    """
    if path.exists() and not path.is_file():
        with _copied_into(path) as draft:
            yield draft
        return
    target, workspace = Path(os.path.realpath(path)), _hidden(path, stem, "partial")
    target.parent.mkdir(parents=True, exist_ok=True)
    with writer_lock(path, stem):
        old = _replaceable(target)
        try:
            shutil.rmtree(workspace, ignore_errors=True)
            workspace.mkdir()
            draft = workspace / "draft"
            draft.touch(0o666 if old is None else 0o600)
            mode = draft.stat().st_mode
            yield draft
            if durable:
                system.sync(draft)
            # A library may put a private file of its own in the draft's place.
            _set_access(draft, target, old, stat.S_IMODE(mode))
            draft.replace(target)
            if durable:
                system.sync(target.parent)
        finally:
            shutil.rmtree(workspace, ignore_errors=True)


@contextmanager
def _copied_into(path: Path) -> Iterator[Path]:
    """For a device or a pipe, which a rename would destroy."""
    with tempfile.TemporaryDirectory() as folder:
        draft = Path(folder, "draft")
        draft.touch()
        yield draft
        with draft.open("rb") as source, path.open("wb") as sink:
            shutil.copyfileobj(source, sink)


def _replaceable(target: Path) -> os.stat_result | None:
    try:
        old = target.stat()
    except FileNotFoundError:
        return None
    if not old.st_mode & 0o222 and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, "The file is read-only", str(target))
    return old


def _set_access(draft: Path, target: Path, old: os.stat_result | None, new_mode: int) -> None:
    """As far as the file system has owners and modes, and this process may set them."""
    mode = new_mode if old is None else stat.S_IMODE(old.st_mode)
    if old is not None:
        if system.user() is not None:
            with suppress(OSError):
                shutil.chown(draft, group=old.st_gid)
                shutil.chown(draft, user=old.st_uid)
        with suppress(OSError):
            # For access control lists, which are extended attributes.
            shutil.copystat(target, draft)
            os.utime(draft)
        if draft.stat().st_gid != old.st_gid:
            # Another group must not gain what the old one was allowed.
            mode &= ~0o070 | (mode & 0o007) << 3
    with suppress(PermissionError):
        draft.chmod(mode)


def _hidden(path: Path, stem: str | None, suffix: str) -> Path:
    target = Path(os.path.realpath(path))
    return target.with_name(f".{(stem or target.name)[-_LONGEST_STEM:]}.{suffix}")


@contextmanager
def writer_lock(file: Path, stem: str | None = None) -> Iterator[None]:
    """Keeps the file's other writers waiting."""
    # The holder removes the lock's file, so a lock counts only if its file still has that name.
    path, deadline = _hidden(file, stem, "lock"), time.monotonic() + _LONGEST_WAIT_SECONDS
    while time.monotonic() < deadline:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0), 0o666)
        try:
            if _acquired(descriptor) and _is_named(descriptor, path):
                # Whoever else may write to the folder must be able to wait for it.
                with suppress(OSError):
                    path.chmod(0o666)
                try:
                    yield
                finally:
                    with suppress(OSError):
                        path.unlink()
                return
        finally:
            os.close(descriptor)
        time.sleep(_POLL_SECONDS)
    raise TimeoutError(errno.ETIMEDOUT, "Another process is stuck in a save, and holds", str(path))


def _acquired(descriptor: int) -> bool:
    try:
        return filelock.lock_descriptor(descriptor, blocking=False)
    except OSError as error:
        if error.errno in _NO_LOCKS:
            return True
        raise


def _is_named(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False
