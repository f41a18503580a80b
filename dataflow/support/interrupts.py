"""Lets a step finish after Ctrl-C."""

# `signal` adds to each call a failed search of an enum, which a small step would feel.
import _signal as signal  # type: ignore[import-not-found]
import threading
from collections.abc import Callable


class DeferredInterrupt:
    """In its block the first Ctrl-C is only noted. A second acts at once."""

    def __init__(self, acknowledge: Callable[[], object] = lambda: None) -> None:
        self._acknowledge = acknowledge
        self.is_asked = self._is_ours = False

    def __enter__(self) -> "DeferredInterrupt":
        is_main = threading.current_thread() is threading.main_thread()
        self._is_ours = is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if self._is_ours:
            signal.signal(signal.SIGINT, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_ours:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def _note(self, *_: object) -> None:
        if self.is_asked:
            raise KeyboardInterrupt
        self.is_asked = True
        self._acknowledge()
