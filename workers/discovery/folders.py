"""Folders for drivers that cannot work in the places that they were given."""

from __future__ import annotations

import hashlib
import os
import shutil
import tempfile
from collections.abc import MutableMapping
from contextlib import suppress
from pathlib import Path

from workers.backends import pocl_cache
from workers.backends.cache import cache_folder


def give_pocl_a_cache(environment: MutableMapping[str, str]) -> None:
    """PoCL cannot compile without a folder to write in, and a container's home often has none."""
    if not _is_writable(pocl_cache.folder_of(environment)):
        environment["POCL_CACHE_DIR"] = str(_private("pocl"))


def loadable(library: str) -> str:
    """The library, or a stand-in for it if it cannot be used where it lies.

    Intel's driver looks for its other files beside the path that /proc/self/maps gives for it, but
    reads that path only as far as a space. The system shows a symbolic link's target there, so the
    stand-in is a hard link or a copy, among symbolic links to the other files.
    """
    real = Path(library).resolve()
    if not (real.name.startswith("libintelocl") and _has_spaces(real) and real.is_file()):
        return library
    try:
        version = os.fsencode(f"{real} {real.stat().st_mtime_ns}")
        folder = _private("intel") / hashlib.sha256(version).hexdigest()[:16]
        folder.mkdir(exist_ok=True)
        for file in set(real.parent.iterdir()) - {real}:
            with suppress(FileExistsError):
                (folder / file.name).symlink_to(file)
        if not (folder / real.name).exists():
            _duplicate(real, folder / real.name)
    except OSError:
        return library
    return str(folder / real.name)


def _duplicate(source: Path, target: Path) -> None:
    with tempfile.TemporaryDirectory(dir=target.parent) as drafts:
        draft = Path(drafts, target.name)
        try:
            os.link(source, draft)
        except OSError:
            shutil.copy(source, draft)
        draft.replace(target)


def _private(name: str) -> Path:
    """A folder with no space in its path. Code is loaded from it, so only we may write there."""
    temporary = (tempfile.gettempdir(), "/var/tmp", "/tmp")
    shared = [Path(place, f"dataflow-{name}-{os.getuid()}") for place in temporary]
    for folder in (cache_folder() / name, *shared):
        if not _has_spaces(folder.resolve()) and _is_writable(folder):
            status = folder.lstat()
            if status.st_uid == os.getuid() and not status.st_mode & 0o022:
                return folder
    return Path(tempfile.mkdtemp(prefix=f"dataflow-{name}-"))


def _has_spaces(path: Path) -> bool:
    return any(map(str.isspace, str(path)))


def _is_writable(folder: Path) -> bool:
    with suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
    return os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)
