"""Checkpoints of a whole `fit`, and the Ctrl-C that asks for one."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from dataflow import stored
from dataflow.errors import DataLossError, InvalidArgumentError, NotFoundError
from dataflow.stored import Count
from dataflow.train import Saver, checkpoints
from workers.callbacks import Callback, EarlyStopping, History, ModelCheckpoint

if TYPE_CHECKING:
    from workers.model import Model
    from workers.session import Session

VERSION = 1
_PREFIX = "fit"
_KEPT = 2
# What each kind of callback stores.
_STATES: dict[type[Callback], Any] = {
    History: tuple[list[int], dict[str, list[Any]]],
    EarlyStopping: tuple[float | None, Count, Count, Count],
    ModelCheckpoint: float | None,
}


@dataclass
class Position:
    """How far a `fit` has come. Checkpoints hold its fields by name."""

    seed: Count
    epoch: Count = 0
    # Steps in this epoch, and since the model was compiled.
    batch: Count = 0
    steps: Count = 0
    # Whole passes over the data, and batches of the next. An epoch need not be a pass.
    passes: Count = 0
    taken: Count = 0
    has_stopped: bool = False
    totals: dict[str, Any] = field(default_factory=dict)
    # What `taken` counts in: arrays' rows and the batch size, or else the batches, if known.
    cut: list[int] = field(default_factory=list)
    # The entropy of the Datasets for training and validation, which may be parts of one shuffle.
    entropies: dict[str, Count] = field(default_factory=dict)
    # The shapes for which the step was traced, in order.
    traced: list[list[list[Count | None]]] = field(default_factory=list)


@dataclass(frozen=True)
class _CallbackState:
    state: Any
    arrays: Count


@dataclass(frozen=True)
class _Record:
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
        self.found: Position | None = None
        self._states: list[tuple[Callback, Any, list[np.ndarray]]] = []
        if self.latest:
            # All is checked now, so that nothing is restored from a file that cannot be resumed.
            with checkpoints.opened(Path(self.latest)) as checkpoint, stored.decoding(self.latest):
                self._read(checkpoint)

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
        if not self.latest:
            return
        try:
            self._saver().restore(session, self.latest)
        except (NotFoundError, InvalidArgumentError) as error:
            error.add_note(
                f"fit resumes from what is in {self._path}. If the model or its optimiser has "
                "changed, give it another `checkpoint_dir`."
            )
            raise

    def restore_callbacks(self) -> None:
        for callback, state, arrays in self._states:
            callback._restore(state, arrays)

    def _read(self, checkpoint: checkpoints.Checkpoint) -> None:
        metadata = checkpoint.metadata
        if not isinstance(metadata, dict) or _PREFIX not in metadata:
            raise DataLossError(f"{self.latest} was not written by Model.fit.")
        record = stored.convert(metadata[_PREFIX], _Record, VERSION, self.latest)
        sums = msgspec.convert(record.position.totals, dict[str, list[float | list[float]]])
        record.position.totals = {name: np.array(x, np.float64) for name, x in sums.items()}
        for name, saved in record.callbacks.items():
            if callback := self._callbacks.get(name):
                kind = next((x for base, x in _STATES.items() if isinstance(callback, base)), Any)
                names = _array_names(name, min(saved.arrays, len(checkpoint.names) + 1))
                if not checkpoint.names >= set(names):
                    raise ValueError(f"it lacks weights that {name} kept")
                arrays = list(map(checkpoint.tensor, names))
                self._states.append((callback, msgspec.convert(saved.state, kind), arrays))
        self.found = record.position

    def _saver(self) -> Saver:
        weights = self._model._variables_by_path()
        state = self._model._model_state.compiled.optimizer._state(
            {x: path for path, x in weights.items()}
        )
        saver = Saver(weights | {f"@optimizer/{name}": x for name, x in state.items()})
        saver._random_prefix = f"{self._model.name}/"
        return saver


def _array_names(callback: str, count: int) -> list[str]:
    return [f"@callbacks/{callback}/{number}" for number in range(count)]


@contextmanager
def deferring_interrupts(acknowledge: Callable[[], None]) -> Iterator[threading.Event]:
    """The first Ctrl-C only sets the event, so that a step can finish. A second acts at once."""
    asked = threading.Event()

    def note(number: int, frame: Any) -> None:
        if asked.is_set():
            raise KeyboardInterrupt
        asked.set()
        acknowledge()

    is_ours = threading.current_thread() is threading.main_thread()
    if not is_ours or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield asked
        return
    signal.signal(signal.SIGINT, note)
    try:
        yield asked
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
