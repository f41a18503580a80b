"""The sizes of one run, by which work on symbolic sizes decides, and the guards that it takes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple, Self


class Condition(NamedTuple):
    """A guard: how a size compares with zero."""

    size: Any
    relation: Literal[">=", "==", "!="]


class SpecialisationError(Exception):
    """The work cannot go on with this size symbolic. Whoever made the symbols tries with fewer."""

    def __init__(self, size: Any) -> None:
        super().__init__(f"{size!r} is needed as an int")
        self.size = size


class CoincidenceError(SpecialisationError):
    """It matters that this size is zero, as it is in the example. Other examples would do."""


class Example:
    """A context. What is decided in it holds for all sizes that meet its `conditions`."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = sizes
        self.conditions: dict[Condition, None] = {}
        # The last difference that was taken to be nonzero, as it is in general, but is zero here.
        # If an error follows, the likely cause is that the two sizes must be equal.
        self.coincidence: Any = None
        self.is_estimating = False
        self.values: dict[Any, Any] = {}  # of atoms

    def __enter__(self) -> Self:
        self._outer = _CURRENT.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _CURRENT.reset(self._outer)


_CURRENT: ContextVar[Example | None] = ContextVar("example", default=None)
current_example = _CURRENT.get


@contextmanager
def estimating(is_on: bool = True) -> Iterator[None]:
    """For choices that affect only speed: sizes compare and convert as in the example, unguarded.

    Arithmetic stays symbolic.
    """
    example = current_example() or Example(())
    before, example.is_estimating = example.is_estimating, is_on
    try:
        yield
    finally:
        example.is_estimating = before
