"""Checkpoints of a whole `fit`, and the Ctrl-C that asks for one."""

from __future__ import annotations

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from dataflow.callbacks import Callback, EarlyStopping, History, ModelCheckpoint
from dataflow.core.variables import Variable
from dataflow.data.generators import Generators
from dataflow.errors import DataLossError, InvalidArgumentError, NotFoundError
from dataflow.models.fitting.job import Job
from dataflow.models.fitting.replay import Checksums
from dataflow.models.session import Session
from dataflow.support import stored
from dataflow.support.file_arrays import Array
from dataflow.support.stored import Count, Int
from dataflow.support.writing import replacing, saving
from dataflow.train import Saver, checkpoints
from dataflow.train.retention import Run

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
    # The shapes for which the training step was traced, in order, and those of the test step.
    traced: list[list[list[Count | None]]] = field(default_factory=list)
    tested: list[list[list[Count | None]]] = field(default_factory=list)
    # For "train" and "test", the keys of each trace's random ops.
    keys: dict[str, list[list[Int]]] = field(default_factory=dict)
    # Of an iterable: the last batches taken, and the generators' states as the pass began.
    recent: list[Checksums] = field(default_factory=list)
    generators: Generators | None = None


@dataclass(frozen=True)
class _CallbackState:
    state: Any
    arrays: Count


@dataclass(frozen=True)
class _Record:
    position: Position
    callbacks: dict[str, _CallbackState]
    job: Job | None = None


class FitCheckpoint:
    """One checkpoint. All is checked at once, so that nothing is restored from a damaged file."""

    def __init__(self, path: str, callbacks: Mapping[str, Callback]) -> None:
        self.path = path
        self._states: list[tuple[Callback, Any, list[np.ndarray]]] = []
        with checkpoints.opened(Path(path)) as checkpoint, stored.decoding(path):
            self.file, self.names = checkpoint.file, set(checkpoint.names)
            self._read(checkpoint, callbacks)

    def restore_variables(self, session: Session, own: Mapping[str, Variable]) -> None:
        try:
            Saver(own).restore(session, self.path)
        except (NotFoundError, InvalidArgumentError) as error:
            error.add_note(
                f"fit resumes from what is in {self.file.parent}. If the model or its optimiser "
                "has changed, give it another `checkpoint_dir`."
            )
            raise

    def restore_others(self, session: Session, others: Mapping[str, Variable]) -> None:
        """Those of these variables that it has. The first release named counts after their ops."""
        with checkpoints.opened(Path(self.path)) as checkpoint:
            tensors, runs = checkpoint.values(others), checkpoint.random_runs
        values: dict[str, Array] = {
            x.op.name: np.array(runs[op], np.int64)
            for x in others.values()
            if x._counts_runs and (op := x.op.name.rpartition("/")[0]) in runs
        }
        for name, value in tensors.items():
            if (others[name].dtype, others[name].shape) == (value.dtype, value.shape):
                values[others[name].op.name] = value
        session._assign_variables(values)

    def restore_callbacks(self) -> None:
        for callback, state, arrays in self._states:
            callback._restore(state, arrays)

    def _read(self, checkpoint: checkpoints.Checkpoint, callbacks: Mapping[str, Callback]) -> None:
        metadata = checkpoint.metadata
        if not isinstance(metadata, dict) or _PREFIX not in metadata:
            raise DataLossError(f"{self.path} was not written by Model.fit.")
        record = stored.convert(metadata[_PREFIX], _Record, VERSION, self.path)
        sums = msgspec.convert(record.position.totals, dict[str, list[float | list[float]]])
        record.position.totals = {name: np.array(x, np.float64) for name, x in sums.items()}
        for name, saved in record.callbacks.items():
            if callback := callbacks.get(name):
                kind = next((x for base, x in _STATES.items() if isinstance(callback, base)), Any)
                names = _array_names(name, min(saved.arrays, len(checkpoint.names) + 1))
                if not checkpoint.names >= set(names):
                    raise ValueError(f"it lacks weights that {name} kept")
                arrays = list(map(checkpoint.tensor, names))
                self._states.append((callback, msgspec.convert(saved.state, kind), arrays))
        self.position, self.job = record.position, record.job


class CheckpointFolder:
    """A `checkpoint_dir`.

    Partway through an epoch of an iterable it also holds the state as that epoch began, unlisted.
    """

    def __init__(self, path: Path, callbacks: Sequence[Callback]) -> None:
        self.path, self._run = path, Run(owns_prefix=True)
        kinds = [type(callback).__name__ for callback in callbacks]
        names = [f"{kind}_{kinds[:number].count(kind)}" for number, kind in enumerate(kinds)]
        self._callbacks = dict(zip(names, callbacks, strict=True))
        self._start = checkpoints.file_of(path / "epoch-start")
        latest = checkpoints.latest(path, _PREFIX)
        self.latest = FitCheckpoint(latest, self._callbacks) if latest else None
        # The newest checkpoint, if it was made between epochs.
        self._between: Path | None = None
        if self.latest:
            self._run.note(self.latest.file)
            self._between = None if self.latest.position.batch else self.latest.file

    def epoch_start(self) -> FitCheckpoint | None:
        return FitCheckpoint(str(self._start), self._callbacks) if self._start.is_file() else None

    def contents(
        self, session: Session, variables: Mapping[str, Variable], position: Position, job: Job
    ) -> checkpoints.Contents:
        states: dict[str, Any] = {}
        arrays: dict[str, Any] = {}
        for name, callback in self._callbacks.items():
            state, own = callback._saved()
            states[name] = vars(_CallbackState(state, len(own)))
            arrays |= dict(zip(_array_names(name, len(own)), own, strict=True))
        fields = vars(position) | {"generators": msgspec.to_builtins(position.generators)}
        record = {"version": VERSION, "position": fields, "callbacks": states}
        record["job"] = msgspec.to_builtins(job)
        contents = Saver(variables)._contents(session, {_PREFIX: record})
        return replace(contents, tensors=arrays | {**contents.tensors})

    def save_start(self, contents: checkpoints.Contents) -> None:
        """For the first epoch, before which there is no checkpoint."""
        checkpoints.write_alone(self._start, contents)

    def save(self, contents: checkpoints.Contents, position: Position) -> str:
        path = self.path / f"{_PREFIX}-{position.steps}"
        if position.batch and position.recent and self._between:
            with saving(self._start), replacing(self._start) as draft:
                shutil.copyfile(self._between, draft)
        checkpoints.write(path, _PREFIX, contents, _KEPT, self._run)
        self._between = None if position.batch else checkpoints.file_of(path)
        if self._between:
            with saving(path):
                self._start.unlink(missing_ok=True)
        return str(path)


def _array_names(callback: str, count: int) -> list[str]:
    return [f"@callbacks/{callback}/{number}" for number in range(count)]
