"""TensorBoard's event files: `Event` messages, each framed by its length and two checksums."""

from __future__ import annotations

import struct
import time
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from dataflow.summary import wire
from dataflow.summary.encoding import Value

_WALL_TIME, _STEP, _FILE_VERSION, _SUMMARY = 1, 2, 3, 5
_CASTAGNOLI = 0x82F63B78
_CHECKSUM_OFFSET = 0xA282EAD8


class EventFile:
    """What is added reaches the disk only at `flush`."""

    def __init__(self, folder: Path, suffix: str) -> None:
        self._path = folder / f"events.out.tfevents.{int(time.time())}.{suffix}"
        self._pending: list[bytes] = []
        self._add(time.time(), wire.delimited(_FILE_VERSION, b"brain.Event:2"))

    def add(self, values: Sequence[Value], step: int, when: float) -> None:
        summary = wire.delimited(_SUMMARY, *(x.encoded for x in values))
        self._add(when, wire.integer(_STEP, step) + summary)

    def flush(self) -> None:
        pending, self._pending = self._pending, []
        if pending:
            with open(self._path, "ab") as file:
                file.writelines(pending)

    def _add(self, when: float, fields: bytes) -> None:
        event = wire.float64(_WALL_TIME, when) + fields
        length = struct.pack("<Q", len(event))
        self._pending += length, _checksum(length), event, _checksum(event)


def _checksum(content: bytes) -> bytes:
    """CRC-32C, rotated and offset as TFRecord files have it."""
    table, crc = _crc_table(), 0xFFFFFFFF
    for byte in content:
        crc = table[crc & 0xFF ^ byte] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + _CHECKSUM_OFFSET) % 2**32)


@cache
def _crc_table() -> list[int]:
    table = list(range(256))
    for _ in range(8):
        table = [x >> 1 ^ _CASTAGNOLI * (x & 1) for x in table]
    return table
