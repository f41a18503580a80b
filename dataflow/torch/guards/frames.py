"""Reads the operands of a running Python frame.

Python shows a tracer each instruction but not its operands, and guessing those from the names in
the code would both miss reads and invent them. So they are read from the frame's memory, and never
written. The layout is measured on a probe, and a Python newer than those checked is refused.
"""

import ctypes
import functools
import sys
from types import FrameType
from typing import Any

from dataflow.errors import UnimplementedError
from dataflow.torch.guards.bytecode import NEWEST_PYTHON

_WORD = ctypes.sizeof(ctypes.c_size_t)
# Word `i` of the address space is `_MEMORY[i - 1]`, since ctypes refuses a null pointer.
_MEMORY = ctypes.cast(_WORD, ctypes.POINTER(ctypes.c_size_t))
# From Python 3.14 on, a reference on the stack has flags in its low bits.
_ADDRESS = ~3
_MOST_HEADER_WORDS = 16


def addresses(values: tuple[Any, ...]) -> bytes:
    """Equal for two tuples of the very same objects, whatever their `__eq__` would say."""
    return ctypes.string_at(id(values) + tuple.__basicsize__, len(values) * _WORD)


def _data(frame: FrameType) -> int:
    """The index of the frame's data in `_MEMORY`. Its address follows `f_back` in the object."""
    return _MEMORY[(id(frame) + object.__basicsize__) // _WORD] // _WORD - 1


@functools.cache
def _header_words() -> int:
    def probe(first: object, second: object) -> int | None:
        data = _data(sys._getframe())
        for words in range(_MOST_HEADER_WORDS):
            if [word & _ADDRESS for word in _MEMORY[data + words : data + words + 2]] == wanted:
                return words
        return None

    markers = object(), object()
    wanted = [id(marker) for marker in markers]
    known = sys.implementation.name == "cpython" and sys.version_info[:2] <= NEWEST_PYTHON
    if not known or (words := probe(*markers)) is None:
        raise UnimplementedError(
            "df.torch.function cannot see what a function reads on this Python. "
            "Use CPython 3.11 to {}.{}.".format(*NEWEST_PYTHON)
        )
    return words


class FrameReader:
    """For one thread."""

    def __init__(self) -> None:
        self._header = _header_words()
        self._address = ctypes.c_size_t()
        self._object: Any = ctypes.py_object.from_buffer(self._address)

    def slots(self, frame: FrameType, first: int, end: int) -> list[Any]:
        """The objects in those slots, leaving out empty ones, as beside a call's function."""
        start = _data(frame) + self._header
        found = []
        for word in _MEMORY[start + first : start + end]:
            if word := word & _ADDRESS:
                self._address.value = word
                found.append(self._object.value)
        return found
