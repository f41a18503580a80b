"""Checkpoints on disk: one safetensors file each, and an index of a folder's, oldest first.

A file appears under its name only once it is whole and synced, and only then enters the index. So
whenever a save is cut short, the index's last entry is still a whole checkpoint. Saves to a
folder take turns, by the lock on its index. Tensors go in and come out a block at a time.
"""

from __future__ import annotations

import json
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from dataflow.data.generators import Generators
from dataflow.errors import (
    BadTypeError,
    BadValueError,
    DataLossError,
    NotFoundError,
    ResourceExhaustedError,
)
from dataflow.support import file_kinds, limits, nest, stored, system
from dataflow.support.file_arrays import Array, File, FileArray, blocks, bytes_of, copy
from dataflow.support.spool import Spool
from dataflow.support.stored import Count, Versioned
from dataflow.support.writing import replacing, saving, writer_lock
from dataflow.train.retention import Entry, Run
from dataflow.train.tensor_files import Draft, Layout, Reader

SUFFIX = ".safetensors"
INDEX = "checkpoints.json"
VERSION = 1
_KEY = "dataflow"
_LARGEST_CHECKSUM, _LARGEST_COUNT = 2**32 - 1, -(2**63)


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
    """What to save. `fill` writes those tensors of which there is only a Layout.

    It may also change the `random_runs`, which are arrays, so that they are of the same moment.
    """

    tensors: Mapping[str, Array | Layout]
    random_runs: Mapping[str, np.ndarray] = field(default_factory=dict)
    metadata: Any = None
    iterators: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    # The tensors whose variables were built after the Saver.
    later: Sequence[str] = ()
    fill: Callable[[Mapping[str, FileArray]], None] = lambda _: None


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
    except UnicodeError as error:
        raise BadValueError(f"Cannot save {str(path)!a}: a name is not Unicode: {error}") from None


def _store(path: Path, file: Path, contents: Contents) -> None:
    tensors, metadata = contents.tensors, _as_json(contents.metadata)
    positions = {name: _Position(*numbers) for name, numbers in contents.iterators.items()}

    def encoded(checksums: dict[str, int], runs: dict[str, int]) -> bytes:
        later = list(contents.later) or msgspec.UNSET
        return msgspec.json.encode(_Manifest(VERSION, checksums, runs, metadata, positions, later))

    runs = dict.fromkeys(contents.random_runs, _LARGEST_COUNT)
    longest = _header(encoded(dict.fromkeys(tensors, _LARGEST_CHECKSUM), runs), _LARGEST_CHECKSUM)
    draft = Draft({name: Layout(x.shape, x.dtype) for name, x in tensors.items()}, longest)
    limits.CHECKPOINT_HEADER.check(draft.header_bytes, file)
    if draft.nbytes > (free := shutil.disk_usage(path).free):
        raise ResourceExhaustedError(
            f"Cannot save {file}: it takes {draft.nbytes:,} bytes, and the disk has {free:,} free."
        )
    with closing(File.open(path, writable=True)) as target:
        system.allocate(target.descriptor, 0, draft.nbytes)
        arrays = draft.arrays(target)
        contents.fill({name: arrays[name] for name, x in tensors.items() if isinstance(x, Layout)})
        # Devices give their pieces in no order, so those are read back for their checksums.
        checksums = {
            name: _checksum(arrays[name]) if isinstance(x, Layout) else _checksum(x, arrays[name])
            for name, x in tensors.items()
        }
        manifest = encoded(checksums, {name: int(x) for name, x in contents.random_runs.items()})
        draft.finish(target, _header(manifest, zlib.crc32(manifest)))


def _header(manifest: bytes, checksum: int) -> dict[str, str]:
    return {_KEY: manifest.decode(), f"{_KEY}.crc32": str(checksum)}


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

    def __init__(self, file: Path, reader: Reader) -> None:
        self.file, self._reader, header = file, reader, reader.metadata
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
        self.random_runs = self._manifest.random_runs
        self.iterators = {
            k: msgspec.structs.astuple(x) for k, x in self._manifest.iterators.items()
        }
        with stored.decoding(file):
            self.metadata = json.loads(self._manifest.metadata)

    def shape(self, name: str) -> tuple[int, ...]:
        self._verify(name, source := self._array(name), None)
        return source.shape

    def tensor(self, name: str) -> np.ndarray:
        source = self._array(name)
        self._verify(name, source, array := np.empty(source.shape, source.dtype))
        return array

    def values(self, names: Iterable[str]) -> dict[str, Array]:
        """Those of the named tensors that it holds. They are copies, which outlive the file."""
        spool, values = Spool(), {}
        for name in filter(self.names.__contains__, names):
            source = self._array(name)
            values[name] = spool.empty(source.shape, source.dtype)
            self._verify(name, source, values[name])
        return values

    def _array(self, name: str) -> FileArray:
        with stored.decoding(self.file):
            return self._reader.array(name)

    def _verify(self, name: str, source: FileArray, into: Array | None) -> None:
        if _checksum(source, into) != self._manifest.checksums[name]:
            raise DataLossError(f"{self.file} is damaged: '{name}' does not match its checksum.")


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
        with closing(File.open(file)) as source:
            try:
                reader = Reader(source)
            except (ValueError, msgspec.DecodeError, RecursionError) as error:
                file_kinds.refuse_other(file, file_kinds.SAFETENSORS, wanted)
                raise DataLossError(f"{file} is damaged: {error!s:.300}") from None
            yield Checkpoint(file, reader)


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


def _checksum(array: Array, copy_to: Array | None = None) -> int:
    checksum = zlib.crc32(f"{array.dtype}{array.shape}".encode())
    for index in blocks(array.shape, array.dtype.itemsize):
        block = np.asarray(array[index], order="C")
        checksum = zlib.crc32(bytes_of(block), checksum)
        if copy_to is not None:
            copy(block, copy_to[index])
    return checksum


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
