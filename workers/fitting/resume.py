"""Checkpoints of a whole `fit`, and the Ctrl-C that asks for one."""

from __future__ import annotations

import json
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from dataflow.errors import DataLossError, UnimplementedError
from dataflow.train import Saver, checkpoints
from workers.callbacks import Callback

if TYPE_CHECKING:
    from workers.model import Model
    from workers.session import Session

VERSION = 1
_PREFIX = "fit"
_KEPT = 2


@dataclass
class Position:
    """How far a `fit` has come."""

    seed: int
    epoch: int = 0
    # Steps in this epoch, and since the model was compiled.
    batch: int = 0
    steps: int = 0
    # Whole passes over the data, and batches of the next. An epoch need not be a pass.
    passes: int = 0
    taken: int = 0
    has_stopped: bool = False
    totals: dict[str, Any] = field(default_factory=dict)
    # Given arrays, their rows and the batch size, by which `taken` counts.
    cut: list[int] = field(default_factory=list)
    # The entropy of the Datasets for training and validation, which may be parts of one shuffle.
    entropies: dict[str, int] = field(default_factory=dict)
    # The shapes for which the step was traced, in order.
    traced: list[list[list[int | None]]] = field(default_factory=list)


@dataclass(frozen=True)
class _CallbackState:
    state: Any
    arrays: int


@dataclass(frozen=True)
class _Record:
    version: int
    position: Position
    callbacks: dict[str, _CallbackState]


class Folder:
    """A `checkpoint_dir`. `found` is where its latest checkpoint was made, if it has one."""

    def __init__(self, path: Path, model: Model, callbacks: Sequence[Callback]) -> None:
        self._path, self._model = path, model
        kinds = [type(callback).__name__ for callback in callbacks]
        names = [f"{kind}_{kinds[:number].count(kind)}" for number, kind in enumerate(kinds)]
        self._callbacks = dict(zip(names, callbacks, strict=True))
        self.latest = checkpoints.latest(path, _PREFIX)
        self._record = _read_record(self.latest) if self.latest else None
        self.found = self._record.position if self._record else None

    def save(self, session: Session, position: Position) -> str:
        states: dict[str, Any] = {}
        arrays: dict[str, Any] = {}
        for name, callback in self._callbacks.items():
            state, own = callback._saved()
            states[name] = vars(_CallbackState(state, len(own)))
            arrays |= dict(zip(_array_names(name, len(own)), own, strict=True))
        record = {"version": VERSION, "position": vars(position), "callbacks": states}
        contents = self._saver()._contents(session, {_PREFIX: record})
        path = self._path / f"{_PREFIX}-{position.steps}"
        checkpoints.write(
            path, _PREFIX, replace(contents, tensors=arrays | {**contents.tensors}), _KEPT
        )
        return str(path)

    def restore_variables(self, session: Session) -> None:
        if self.latest:
            self._saver().restore(session, self.latest)

    def restore_callbacks(self) -> None:
        for name, saved in self._record.callbacks.items() if self._record else ():
            if name in self._callbacks and self.latest:
                names = _array_names(name, saved.arrays)
                arrays = checkpoints.read(Path(self.latest), names).tensors
                self._callbacks[name]._restore(saved.state, list(arrays.values()))

    def _saver(self) -> Saver:
        weights = self._model._variables_by_path()
        state = self._model._compiled().optimizer._state({x: path for path, x in weights.items()})
        saver = Saver(weights | {f"@optimizer/{name}": x for name, x in state.items()})
        saver._random_prefix = f"{self._model.name}/"
        return saver


def _array_names(callback: str, count: int) -> list[str]:
    return [f"@callbacks/{callback}/{number}" for number in range(count)]


def _read_record(path: str) -> _Record:
    try:
        record = json.loads(checkpoints.read(Path(path), ()).metadata)[_PREFIX]
        if record["version"] > VERSION:
            raise UnimplementedError(f"{path} is from a later dataflow-cl. Upgrade to resume it.")
        return msgspec.convert(record, _Record)
    except (ValueError, KeyError, TypeError, msgspec.ValidationError) as error:
        raise DataLossError(f"{path} was not written by Model.fit: {error}") from None


@contextmanager
def deferring_interrupts() -> Iterator[threading.Event]:
    """The first Ctrl-C only sets the event, so that a step can finish. A second acts at once."""
    asked = threading.Event()

    def note(number: int, frame: Any) -> None:
        if asked.is_set():
            raise KeyboardInterrupt
        asked.set()

    is_ours = threading.current_thread() is threading.main_thread()
    if not is_ours or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield asked
        return
    signal.signal(signal.SIGINT, note)
    try:
        yield asked
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
