"""What every reader of a file shares: the system's errors, versions, and JSON within the limits."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from dataflow.errors import (
    DataLossError,
    NotFoundError,
    ResourceExhaustedError,
    UnavailableError,
    UnimplementedError,
)
from dataflow.support import limits

T = TypeVar("T")

# JSON's integers have no bound, and NumPy's have.
Int = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Version = Annotated[int, msgspec.Meta(ge=1, le=2**63 - 1)]

_CHUNK = 1 << 20


class Versioned(msgspec.Struct, frozen=True):
    """All that every version of a format has in common."""

    version: Version


def require_version(found: int, newest: int, subject: object) -> None:
    if found > newest:
        raise UnimplementedError(
            f"{subject} has format version {found}, and this release reads up to version {newest}. "
            "Upgrade dataflow-cl."
        )


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns what the system may say, while a file is read, into errors that name it."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise NotFoundError(f"There is no file {path}.") from None
    except OSError as error:
        raise UnavailableError(f"Cannot read {path}: {error.strerror or error}.") from None
    except MemoryError:
        raise ResourceExhaustedError(f"There is too little memory to read {path}.") from None


def json_bytes(path: Path) -> bytearray:
    with reading(path), path.open("rb") as file:
        limits.JSON_BYTES.check(path.stat().st_size, path)
        # A pipe has no size to go by.
        data = bytearray()
        while chunk := file.read(_CHUNK):
            data += chunk
            limits.JSON_BYTES.check(len(data), path)
        return data


@contextmanager
def decoding(subject: object) -> Iterator[None]:
    """Turns what a parser may say of stored JSON into errors that name it."""
    try:
        yield
    except RecursionError:
        raise limits.NESTING.passed_by(subject) from None
    except limits.LimitError:
        raise
    except (msgspec.DecodeError, ValueError) as error:
        raise DataLossError(f"{subject} is damaged or half written: {error!s:.300}") from None


def decode(data: bytes | bytearray, kind: type[T], newest: int, subject: object) -> T:
    """A JSON object with a `version`, which is looked at first: a later one may have any fields."""
    with decoding(subject):
        require_version(msgspec.json.decode(data, type=Versioned).version, newest, subject)
        return msgspec.json.decode(data, type=kind)


def convert(value: Any, kind: type[T], newest: int, subject: object) -> T:
    """The same, for what `json` has parsed: it alone reads NaN, and any `str` that Python has."""
    with decoding(subject):
        require_version(msgspec.convert(value, Versioned).version, newest, subject)
        return msgspec.convert(value, kind, str_keys=True)
