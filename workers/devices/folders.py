"""Folders of our own from which drivers load code."""

from __future__ import annotations

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import suppress
from pathlib import Path

from dataflow.support import system
from workers.backends import pocl_cache
from workers.support.disk_cache import cache_folder


def give_pocl_a_cache(environment: MutableMapping[str, str]) -> None:
    """Call this before PoCL loads. It cannot compile without a folder that it can write in."""
    # Other drivers need no such folder, and PoCL's failure is reported as it is tested.
    with suppress(OSError):
        folder = _private("pocl", lambda x: not pocl_cache.refusal(x, pocl_cache.BUILD_BYTES))
        environment["POCL_CACHE_DIR"] = str(folder)
        (folder / pocl_cache.MARK).touch()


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
        folder = (
            _private("intel", lambda x: not _has_spaces(x.resolve()))
            / hashlib.sha256(version).hexdigest()[:16]
        )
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


def _private(name: str, is_suitable: Callable[[Path], bool]) -> Path:
    """A suitable folder, if there is one. Code is loaded from it, so only we may write there."""
    safe = []
    for folder in _places(name):
        if _is_writable(folder) and system.is_private(folder) and system.may_hold_code(folder):
            if is_suitable(folder):
                return folder
            safe.append(folder)
    return safe[0] if safe else Path(tempfile.mkdtemp(prefix=f"dataflow-{name}-"))


def _places(name: str) -> Iterator[Path]:
    yield cache_folder().absolute() / name
    with suppress(OSError):
        for place in (tempfile.gettempdir(), "/var/tmp", "/tmp"):
            yield Path(place, f"dataflow-{name}-{system.user()}")


def _has_spaces(path: Path) -> bool:
    return any(map(str.isspace, str(path)))


def _is_writable(folder: Path) -> bool:
    with suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
    return os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)
