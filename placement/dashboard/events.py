"""TensorBoard's event files."""

from __future__ import annotations

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from tensorboardX import RecordWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary

from dataflow.errors import BadValueError


def values_of(summary: bytes) -> Sequence[Any]:
    try:
        return Summary.FromString(summary).value
    except DecodeError:
        raise BadValueError(
            "These bytes are not a summary. Pass what `run` gave for one."
        ) from None


class EventFile:
    def __init__(self, folder: Path, suffix: str) -> None:
        # An absolute path is never taken for the address of a cloud bucket.
        path = folder.absolute() / f"events.out.tfevents.{int(time.time())}.{suffix}"
        self._file = RecordWriter(str(path))
        self._write(Event(wall_time=time.time(), file_version="brain.Event:2"))

    def add(self, values: Sequence[Any], step: int, when: float) -> None:
        self._write(Event(wall_time=when, step=step, summary=Summary(value=values)))

    def flush(self) -> None:
        self._file.flush()

    def close(self) -> None:
        self._file.close()

    def _write(self, event: Any) -> None:
        self._file.write(event.SerializeToString())
