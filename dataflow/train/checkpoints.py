"""Checkpoints on disk: one safetensors file each, and an index of a folder's, oldest first.

A file appears under its name only once it is whole and synced, and only then enters the index. So
whenever a save is cut short, the index's last entry is still a whole checkpoint. Saves to a
folder take turns, by the lock on its index.
"""

from __future__ import annotations

import json
import math
import os
import shutil
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from dataflow.data.generators import Generators
from dataflow.errors import (
    BadTypeError,
    BadValueError,
    DataLossError,
    NotFoundError,
    ResourceExhaustedError,
    UnavailableError,
)
from dataflow.support import file_kinds, limits, nest, stored
from dataflow.support.stored import Count, Versioned
from dataflow.support.writing import replacing, saving, writer_lock
from dataflow.train.retention import Entry, Run

SUFFIX = ".safetensors"
INDEX = "checkpoints.json"
VERSION = 1
_KEY = "dataflow"
# Besides its name and shape, a tensor's entry in the header has three keys, a type and two offsets.
_ENTRY_BYTES = 96
# By the end of a type's name, such as "F32".
_ITEM_BYTES = {"16": 2, "32": 4, "64": 8}


class _Position(Struct, frozen=True, omit_defaults=True):
    """An iterator's."""

    dataset: Count
    entropy: Count
    passes: Count
    taken: Count
    generators: dict[str, Generators] = msgspec.field(default_factory=dict)


class _Manifest(Versioned, frozen=True):
    """Kept as JSON in the safetensors header, which has no checksums of its own."""

    checksums: dict[str, int]
    random_runs: dict[str, Count]
    metadata: str  # the user's, as JSON
    iterators: dict[str, _Position] = msgspec.field(default_factory=dict)
    later: list[str] | msgspec.UnsetType = msgspec.UNSET


class _Index(Versioned, frozen=True):
    checkpoints: list[Entry]


@dataclass(frozen=True)
class Contents:
    tensors: Mapping[str, np.ndarray]
    random_runs: Mapping[str, int] = field(default_factory=dict)
    metadata: Any = None
    iterators: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    # The tensors whose variables were built after the Saver.
    later: Sequence[str] = ()


def write(path: Path, prefix: str, contents: Contents, keep: int | None, run: Run) -> None:
    """Store `path` + SUFFIX, and keep only the last `keep` that `run` saved with this prefix."""
    folder, file = path.parent, file_of(path)
    layout = sorted((name, str(x.dtype), x.shape) for name, x in contents.tensors.items())
    new = Entry(path.name, prefix, model=zlib.crc32(ascii(layout).encode()), keep=keep or 0)
    with _saving(path):
        with replacing(folder / INDEX) as index:
            entries, expired = run.admit(_entries(folder), new, lambda x: file_of(folder / x.name))
            index.write_bytes(msgspec.json.encode(_Index(VERSION, entries)))
            with replacing(file, stem=prefix + SUFFIX) as draft:
                _store(draft, file, contents)
            run.note(file)
        if expired:
            _delete(folder, expired)


def _delete(folder: Path, expired: Sequence[Entry]) -> None:
    """Only once they are unlisted, and unless another save has taken their names meanwhile."""
    with writer_lock(folder / INDEX):
        for name in {x.name for x in expired} - {x.name for x in _entries(folder)}:
            file_of(folder / name).unlink(missing_ok=True)


def write_alone(file: Path, contents: Contents) -> None:
    """Store exactly this file, and leave its folder's index as it is."""
    with _saving(file), replacing(file) as draft:
        _store(draft, file, contents)


@contextmanager
def _saving(path: Path) -> Iterator[None]:
    try:
        with saving(path):
            yield
    except SafetensorError as error:
        raise UnavailableError(f"Cannot save {path}: {error}") from None
    except UnicodeError as error:
        raise BadValueError(f"Cannot save {str(path)!a}: a name is not Unicode: {error}") from None


def _store(draft: Path, file: Path, contents: Contents) -> None:
    tensors = {name: np.asarray(x, order="C") for name, x in contents.tensors.items()}
    manifest = _Manifest(
        VERSION,
        {name: _checksum(array) for name, array in tensors.items()},
        dict(contents.random_runs),
        _as_json(contents.metadata),
        {name: _Position(*numbers) for name, numbers in contents.iterators.items()},
        list(contents.later) or msgspec.UNSET,
    )
    encoded = msgspec.json.encode(manifest)
    header = {_KEY: encoded.decode(), f"{_KEY}.crc32": str(zlib.crc32(encoded))}
    listed = msgspec.json.encode([header, {name: x.shape for name, x in tensors.items()}])
    limits.CHECKPOINT_HEADER.check(len(listed) + _ENTRY_BYTES * len(tensors), file)
    needed, free = sum(x.nbytes for x in tensors.values()), shutil.disk_usage(draft).free
    if needed > free:
        raise ResourceExhaustedError(
            f"Cannot save {file}: it takes {needed:,} bytes, and the disk has {free:,} free."
        )
    save_file(tensors, draft, header)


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
        if header.keys().isdisjoint((_KEY, f"{_KEY}.crc32")):
            raise DataLossError(
                f"{file} is a safetensors file that another program wrote. Read its arrays with "
                "safetensors.numpy.load_file, and set them with Variable.load or set_weights."
            )
        encoded = header.get(_KEY, "").encode()
        if header.get(f"{_KEY}.crc32") != str(zlib.crc32(encoded)):
            raise DataLossError(f"{file} is damaged: its header does not match its checksum.")
        self._manifest = stored.decode(encoded, _Manifest, VERSION, file)
        self.names = self._manifest.checksums.keys()
        self.later = set(self._manifest.later or ())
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
def opened(path: Path, wanted: str = "one of our checkpoints") -> Iterator[Checkpoint]:
    """`path` is the file's, with or without SUFFIX. Errors call what it should be `wanted`."""
    with stored.reading(path):
        if path.is_dir() and not file_of(path).is_file():
            raise NotFoundError(
                f"{path} is a folder. For its newest checkpoint, use df.train.latest_checkpoint."
            )
        is_named_in_full = path.is_file() and (path.suffix == SUFFIX or not file_of(path).is_file())
        file = path if is_named_in_full else file_of(path)
        if not file.is_file():
            file_kinds.refuse_tensorflow_checkpoint(path, wanted)
            raise NotFoundError(f"There is no checkpoint {file}.")
        # safetensors reports whatever stops it from opening a file as that file's absence.
        file.open("rb").close()
        try:
            with safe_open(file, "numpy") as tensors:
                yield Checkpoint(file, tensors)
        except SafetensorError as error:
            file_kinds.refuse_other(file, file_kinds.SAFETENSORS, wanted)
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
    return [str(path) for path in paths if os.path.isfile(file_of(path))]


def file_of(path: Path) -> Path:
    return Path(f"{path}{SUFFIX}")


def _checksum(array: np.ndarray) -> int:
    data = array.reshape(-1).view(np.uint8).data
    return zlib.crc32(data, zlib.crc32(f"{array.dtype}{array.shape}".encode()))


def _entries(folder: Path) -> list[Entry]:
    file = folder / INDEX
    with stored.reading(file):
        if not file.is_file():
            return []
    try:
        return stored.decode(stored.json_bytes(file), _Index, VERSION, file).checkpoints
    except DataLossError as error:
        advice = "Delete it to save here again. Each checkpoint can still be restored by its path."
        raise DataLossError(f"{error}. {advice}") from None
