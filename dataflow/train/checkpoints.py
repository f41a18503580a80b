"""Checkpoints on disk: one safetensors file each, and an index of a folder's, oldest first.

A file appears under its name only once it is whole and synced, and only then enters the index. So
whenever a save is cut short, the index's last entry is still a whole checkpoint.
"""

from __future__ import annotations

import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from dataflow.errors import (
    DataLossError,
    NotFoundError,
    ResourceExhaustedError,
    UnavailableError,
    UnimplementedError,
)

SUFFIX = ".safetensors"
INDEX = "checkpoints.json"
VERSION = 1
_KEY = "dataflow"

T = TypeVar("T")
_Position = Annotated[
    list[Annotated[int, msgspec.Meta(ge=0)]], msgspec.Meta(min_length=4, max_length=4)
]


@dataclass(frozen=True)
class _Versioned:
    version: int


@dataclass(frozen=True)
class _Manifest(_Versioned):
    """Kept as JSON in the safetensors header, which has no checksums of its own."""

    checksums: dict[str, int]
    random_runs: dict[str, int]
    metadata: str  # the user's, as JSON
    iterators: dict[str, _Position] = field(default_factory=dict)


@dataclass(frozen=True)
class _Entry:
    name: str
    prefix: str


@dataclass(frozen=True)
class _Index(_Versioned):
    checkpoints: list[_Entry]


@dataclass(frozen=True)
class Contents:
    tensors: Mapping[str, np.ndarray]
    random_runs: Mapping[str, int]
    metadata: str
    iterators: Mapping[str, list[int]] = field(default_factory=dict)


def write(path: Path, prefix: str, contents: Contents, keep: int | None) -> None:
    """Store `path` + SUFFIX, and keep only the last `keep` that were saved with this prefix."""
    folder = path.parent
    entries = [entry for entry in _entries(folder) if entry.name != path.name]
    entries.append(_Entry(path.name, prefix))
    expired = [entry for entry in entries if entry.prefix == prefix][:-keep] if keep else []
    index = msgspec.json.encode(_Index(VERSION, [x for x in entries if x not in expired]))
    with _workspace(path, prefix) as workspace:
        _store(workspace, _file(path), contents)
        _publish(workspace, folder / INDEX, lambda draft: draft.write_bytes(index))
        for entry in expired:
            _file(folder / entry.name).unlink(missing_ok=True)


def write_alone(file: Path, contents: Contents) -> None:
    """Store exactly this file, and leave its folder's index as it is."""
    with _workspace(file, file.name) as workspace:
        _store(workspace, file, contents)


@contextmanager
def _workspace(path: Path, prefix: str) -> Iterator[Path]:
    """One place for each prefix, so that the next save clears away what a killed one left."""
    workspace = path.parent / f".{prefix}.partial"
    try:
        shutil.rmtree(workspace, ignore_errors=True)
        workspace.mkdir(parents=True)
        yield workspace
    except (OSError, SafetensorError) as error:
        raise UnavailableError(f"Cannot save {path}: {error}") from None
    finally:
        shutil.rmtree(workspace, ignore_errors=True)


def _store(workspace: Path, file: Path, contents: Contents) -> None:
    tensors = dict(contents.tensors)
    checksums = {name: _checksum(array) for name, array in tensors.items()}
    manifest = _Manifest(
        VERSION, checksums, dict(contents.random_runs), contents.metadata, dict(contents.iterators)
    )
    encoded = msgspec.json.encode(manifest)
    header = {_KEY: encoded.decode(), f"{_KEY}.crc32": str(zlib.crc32(encoded))}
    needed, free = sum(x.nbytes for x in tensors.values()), shutil.disk_usage(workspace).free
    if needed > free:
        raise ResourceExhaustedError(
            f"Cannot save {file}: it takes {needed:,} bytes, and the disk has {free:,} free."
        )
    _publish(workspace, file, lambda draft: save_file(tensors, draft, header))


def read(path: Path, names: Iterable[str] | None) -> Contents:
    """Those of the named tensors that it holds, or all, each checked against its checksum."""
    is_named_in_full = path.is_file() and (path.suffix == SUFFIX or not _file(path).is_file())
    file = path if is_named_in_full else _file(path)
    if not file.is_file():
        advice = " For a folder's newest, use df.train.latest_checkpoint." if path.is_dir() else ""
        raise NotFoundError(f"There is no checkpoint {file}.{advice}")
    try:
        with safe_open(file, "numpy") as stored:
            header = stored.metadata() or {}
            encoded = header.get(_KEY, "").encode()
            if header.get(f"{_KEY}.crc32") != str(zlib.crc32(encoded)):
                raise DataLossError(f"{file} is damaged, or was not written by a Saver.")
            manifest = _decoded(encoded, _Manifest, file)
            names = manifest.checksums if names is None else names
            tensors = {x: stored.get_tensor(x) for x in names if x in manifest.checksums}
    # NumPy raises the last two for an element type that it lacks.
    except (SafetensorError, TypeError, AttributeError) as error:
        raise DataLossError(f"{file} is damaged: {error}") from None
    except OSError as error:
        raise UnavailableError(f"Cannot read {file}: {error}") from None
    for name, array in tensors.items():
        if _checksum(array) != manifest.checksums[name]:
            raise DataLossError(f"{file} is damaged: '{name}' does not match its checksum.")
    return Contents(tensors, manifest.random_runs, manifest.metadata, manifest.iterators)


def latest_checkpoint(checkpoint_dir: str | os.PathLike[str]) -> str | None:
    """The path of the checkpoint last saved in a folder, or None if it holds none."""
    return latest(Path(checkpoint_dir))


def latest(folder: Path, prefix: str | None = None) -> str | None:
    return next(reversed(listed(folder, prefix)), None)


def listed(folder: Path, prefix: str | None = None) -> list[str]:
    """The folder's checkpoints, oldest first."""
    paths = (folder / x.name for x in _entries(folder) if prefix in (None, x.prefix))
    return [str(path) for path in paths if _file(path).is_file()]


def _file(path: Path) -> Path:
    return path.with_name(path.name + SUFFIX)


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(array.reshape(-1).data, zlib.crc32(f"{array.dtype}{array.shape}".encode()))


def _entries(folder: Path) -> list[_Entry]:
    file = folder / INDEX
    entries = _decoded(file.read_bytes(), _Index, file).checkpoints if file.is_file() else []
    # Expired entries are deleted, so none may lead out of the folder.
    if any(not entry.name or Path(entry.name).name != entry.name for entry in entries):
        raise DataLossError(f"{file} is damaged: it names a file outside its folder.")
    return entries


def _decoded(encoded: bytes, kind: type[T], file: Path) -> T:
    try:
        version = msgspec.json.decode(encoded, type=_Versioned).version
        if version > VERSION:
            raise UnimplementedError(
                f"{file} has format version {version}. Upgrade dataflow-cl to read it."
            )
        return msgspec.json.decode(encoded, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DataLossError(f"{file} is damaged: {error}") from None


def _publish(workspace: Path, target: Path, fill: Callable[[Path], Any]) -> None:
    draft = workspace / target.name
    fill(draft)
    # The umask decides who may read it, as for any file; safetensors would make it private.
    draft.chmod(workspace.stat().st_mode & 0o666)
    _sync(draft)
    draft.replace(target)
    _sync(target.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
