"""Files and image formats. The files are those of the machine that runs the user's program."""

from __future__ import annotations

import os
from typing import Any

from dataflow import dtypes
from dataflow.api.namespaces import publish
from dataflow.core.tensor import Operation, Tensor
from dataflow.flow.effects import FileWriter, ReadFile, act, require_one_string
from dataflow.image.formats import decode_image, decode_jpeg, decode_png, encode_jpeg, encode_png
from dataflow.ops.composite import composite
from dataflow.ops.control import ensure_shape
from dataflow.ops.creation import convert_to_tensor

__all__ = [
    "decode_image",
    "decode_jpeg",
    "decode_png",
    "encode_jpeg",
    "encode_png",
    "read_file",
    "write_file",
]


@composite("ReadFile")
def read_file(filename: Any, name: str | None = None) -> Tensor:
    """A file's bytes, as one string. It is read again in each run."""
    return ReadFile()(_one_string(filename))


@composite("WriteFile")
def write_file(filename: Any, contents: Any, name: str | None = None) -> Operation:
    """An op that replaces a file by one string's bytes, and makes any folders that it needs."""
    return act(FileWriter(), [_one_string(filename), _one_string(contents)])


def _one_string(value: Any) -> Tensor:
    given = os.fsencode(value) if isinstance(value, os.PathLike) else value
    text = convert_to_tensor(given, dtypes.string)
    require_one_string(text._type)
    return ensure_shape(text, ())


publish(__name__)
