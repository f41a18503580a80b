"""Checkpoints on disk: one safetensors file each, and an index of a folder's, oldest first.

A file appears under its name only once it is whole and synced, and only then enters the index. So
whenever a save is cut short, the index's last entry is still a whole checkpoint.
"""

from __future__ import annotations

import json
import math
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Struct
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from dataflow import limits, nest, stored
from dataflow.errors import (
    BadTypeError,
    BadValueError,
    DataLossError,
    NotFoundError,
    ResourceExhaustedError,
    UnavailableError,
)
from dataflow.stored import Count, Versioned

SUFFIX = ".safetensors"
INDEX = "checkpoints.json"
VERSION = 1
_KEY = "dataflow"
# Besides its name and shape, a tensor's entry in the header has three keys, a type and two offsets.
_ENTRY_BYTES = 96
# By the end of a type's name, such as "F32".
_ITEM_BYTES = {"16": 2, "32": 4, "64": 8}


class _Position(Struct, frozen=True):
    """An iterator's."""

    dataset: Count
    entropy: Count
    passes: Count
    taken: Count


class _Manifest(Versioned, frozen=True):
    """Kept as JSON in the safetensors header, which has no checksums of its own."""

    checksums: dict[str, int]
    random_runs: dict[str, Count]
    metadata: str  # the user's, as JSON
    iterators: dict[str, _Position] = msgspec.field(default_factory=dict)


class _Entry(Struct, frozen=True):
    # Expired entries are deleted, so none may lead out of the folder.
    name: Annotated[str, msgspec.Meta(pattern=r"\A(?!\.\Z)[^/\x00]{1,255}\Z")]
    prefix: str


class _Index(Versioned, frozen=True):
    checkpoints: list[_Entry]


@dataclass(frozen=True)
class Contents:
    tensors: Mapping[str, np.ndarray]
    random_runs: Mapping[str, int] = field(default_factory=dict)
    metadata: Any = None
    iterators: Mapping[str, Sequence[int]] = field(default_factory=dict)


def write(path: Path, prefix: str, contents: Contents, keep: int | None) -> None:
    """Store `path` + SUFFIX, and keep only the last `keep` that were saved with this prefix."""
    folder = path.parent
    entries = [entry for entry in _entries(folder) if entry.name != path.name]
    entries.append(_Entry(path.name, prefix))
    expired = [entry for entry in entries if entry.prefix == prefix][:-keep] if keep else []
    with _workspace(path, prefix) as workspace:
        index = msgspec.json.encode(_Index(VERSION, [x for x in entries if x not in expired]))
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
    except UnicodeError as error:
        raise BadValueError(f"Cannot save {str(path)!a}: a name is not Unicode: {error}") from None
    finally:
        shutil.rmtree(workspace, ignore_errors=True)


def _store(workspace: Path, file: Path, contents: Contents) -> None:
    tensors = {name: np.asarray(x, order="C") for name, x in contents.tensors.items()}
    manifest = _Manifest(
        VERSION,
        {name: _checksum(array) for name, array in tensors.items()},
        dict(contents.random_runs),
        _as_json(contents.metadata),
        {name: _Position(*numbers) for name, numbers in contents.iterators.items()},
    )
    encoded = msgspec.json.encode(manifest)
    header = {_KEY: encoded.decode(), f"{_KEY}.crc32": str(zlib.crc32(encoded))}
    listed = msgspec.json.encode([header, {name: x.shape for name, x in tensors.items()}])
    limits.CHECKPOINT_HEADER.check(len(listed) + _ENTRY_BYTES * len(tensors), file)
    needed, free = sum(x.nbytes for x in tensors.values()), shutil.disk_usage(workspace).free
    if needed > free:
        raise ResourceExhaustedError(
            f"Cannot save {file}: it takes {needed:,} bytes, and the disk has {free:,} free."
        )
    _publish(workspace, file, lambda draft: save_file(tensors, draft, header))


def _as_json(metadata: Any) -> str:
    try:
        return json.dumps(nest.map_leaves(_plain, metadata))
    except TypeError as error:
        raise BadTypeError(f"`metadata` must be JSON: {error}") from None


def _plain(value: Any) -> Any:
    """A fetched loss or accuracy is a NumPy value, which JSON does not know."""
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


class Checkpoint:
    """An open file. All that it gives has been checked, and comes from one save."""

    def __init__(self, file: Path, tensors: Any) -> None:
        self.file, self._tensors = file, tensors
        header = tensors.metadata() or {}
        encoded = header.get(_KEY, "").encode()
        if header.get(f"{_KEY}.crc32") != str(zlib.crc32(encoded)):
            raise DataLossError(f"{file} is damaged, or was not written by a Saver.")
        self._manifest = stored.decode(encoded, _Manifest, VERSION, file)
        self.names = self._manifest.checksums.keys()
        with stored.decoding(file):
            self.metadata = json.loads(self._manifest.metadata)

    def tensor(self, name: str) -> np.ndarray:
        # Short of memory, safetensors panics where NumPy raises MemoryError, so NumPy asks first.
        part = self._tensors.get_slice(name)
        np.empty(math.prod(part.get_shape()) * _ITEM_BYTES.get(part.get_dtype()[1:], 1), np.uint8)
        try:
            array: np.ndarray = self._tensors.get_tensor(name)
        # NumPy raises these for an element type that it lacks, or a shape that it cannot have.
        except (TypeError, AttributeError, ValueError) as error:
            raise DataLossError(f"{self.file} is damaged: {error}") from None
        if _checksum(array) != self._manifest.checksums[name]:
            raise DataLossError(f"{self.file} is damaged: '{name}' does not match its checksum.")
        return array

    def contents(self, names: Iterable[str]) -> Contents:
        """With those of the named tensors that it holds."""
        tensors = {name: self.tensor(name) for name in names if name in self.names}
        positions = {k: msgspec.structs.astuple(x) for k, x in self._manifest.iterators.items()}
        return Contents(tensors, self._manifest.random_runs, self.metadata, positions)


@contextmanager
def opened(path: Path) -> Iterator[Checkpoint]:
    """`path` is the file's, with or without SUFFIX."""
    with stored.reading(path):
        if path.is_dir() and not _file(path).is_file():
            raise NotFoundError(
                f"{path} is a folder. For its newest checkpoint, use df.train.latest_checkpoint."
            )
        is_named_in_full = path.is_file() and (path.suffix == SUFFIX or not _file(path).is_file())
        file = path if is_named_in_full else _file(path)
        if not file.is_file():
            raise NotFoundError(f"There is no checkpoint {file}.")
        # safetensors reports whatever stops it from opening a file as that file's absence.
        file.open("rb").close()
        try:
            with safe_open(file, "numpy") as tensors:
                yield Checkpoint(file, tensors)
        except SafetensorError as error:
            raise DataLossError(f"{file} is damaged: {error!s:.300}") from None


def read(path: Path, names: Iterable[str]) -> Contents:
    with opened(path) as checkpoint:
        return checkpoint.contents(names)


def latest_checkpoint(checkpoint_dir: str | os.PathLike[str]) -> str | None:
    """The path of the checkpoint last saved in a folder, or None if it holds none."""
    return latest(Path(checkpoint_dir))


def latest(folder: Path, prefix: str | None = None) -> str | None:
    return next(reversed(listed(folder, prefix)), None)


def listed(folder: Path, prefix: str | None = None) -> list[str]:
    """The folder's checkpoints, oldest first."""
    paths = (folder / x.name for x in _entries(folder) if prefix in (None, x.prefix))
    return [str(path) for path in paths if os.path.isfile(_file(path))]


def _file(path: Path) -> Path:
    return Path(f"{path}{SUFFIX}")


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(array.reshape(-1).data, zlib.crc32(f"{array.dtype}{array.shape}".encode()))


def _entries(folder: Path) -> list[_Entry]:
    file = folder / INDEX
    with stored.reading(file):
        if not file.is_file():
            return []
    try:
        return stored.decode(stored.json_bytes(file), _Index, VERSION, file).checkpoints
    except DataLossError as error:
        advice = "Delete it to save here again. Each checkpoint can still be restored by its path."
        raise DataLossError(f"{error}. {advice}") from None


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
