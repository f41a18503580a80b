"""As much of the wire format of protocol buffers as TensorBoard's messages need.

tensorboardX has classes for them, but it imports PyTorch, which would stall a step for seconds.
A message is its fields, joined. Each function that makes a field takes its number first.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator

VARINT, FIXED64, DELIMITED, FIXED32 = 0, 1, 2, 5
_WIDTHS = {FIXED64: 8, FIXED32: 4}
_LONGEST_VARINT = 10


def integer(number: int, value: int) -> bytes:
    return _varint(number << 3 | VARINT) + _varint(value % 2**64)


def float32(number: int, value: float) -> bytes:
    try:
        return _varint(number << 3 | FIXED32) + struct.pack("<f", value)
    except OverflowError:
        return float32(number, math.copysign(math.inf, value))


def float64(number: int, value: float) -> bytes:
    return _varint(number << 3 | FIXED64) + struct.pack("<d", value)


def delimited(number: int, *parts: bytes) -> bytes:
    """A string, a packed array, or a message of these fields."""
    content = b"".join(parts)
    return _varint(number << 3 | DELIMITED) + _varint(len(content)) + content


def fields(message: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Each field's number, wire type and content. It raises ValueError if this is no message."""
    end = 0
    while end < len(message):
        key, start = _read_varint(message, end)
        number, kind = divmod(key, 8)
        if not number or kind not in (VARINT, DELIMITED, *_WIDTHS):
            raise ValueError("It has a field of no known type.")
        if kind == VARINT:
            _, end = _read_varint(message, start)
        elif kind == DELIMITED:
            length, start = _read_varint(message, start)
            end = start + length
        else:
            end = start + _WIDTHS[kind]
        if end > len(message):
            raise ValueError("It is cut short.")
        yield number, kind, message[start:end]


def _varint(value: int) -> bytes:
    digits = bytearray()
    while value > 0x7F:
        digits.append(value & 0x7F | 0x80)
        value >>= 7
    digits.append(value)
    return bytes(digits)


def _read_varint(message: bytes, start: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for place, digit in enumerate(message[start : start + _LONGEST_VARINT]):
        value |= (digit & 0x7F) << 7 * place
        if digit < 0x80:
            return value, start + place + 1
    raise ValueError("It is cut short.")
