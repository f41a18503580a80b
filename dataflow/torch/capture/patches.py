"""Attributes of PyTorch's that a trace replaces for as long as it runs."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_ABSENT = object()


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


def on_this_thread(original: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    """A function that gives `ours` the original and the arguments. Other threads go around it."""
    thread = threading.get_ident()

    @functools.wraps(original, assigned=("__name__", "__doc__"), updated=())
    def replacement(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return original(*args, **kwargs)
        return ours(original, *args, **kwargs)

    return replacement
