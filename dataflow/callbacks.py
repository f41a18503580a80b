"""Objects that `Model.fit` tells of its progress. This is `df.callbacks`."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dataflow.api.namespaces import publish
from dataflow.errors import BadValueError

if TYPE_CHECKING:
    from dataflow.models.model import Model

__all__ = ["Callback", "EarlyStopping", "History", "ModelCheckpoint", "TerminateOnNaN"]

Logs = dict[str, float]


class Callback:
    """The base of the callbacks. Override any of its methods; epochs and batches count from 0.

    `logs` holds the epoch's loss and metrics so far. To stop, set `self.model.stop_training`.
    """

    model: Model
    #: `epochs`, and `steps`: the batches in an epoch, or None if that is unknown.
    params: dict[str, Any]
    _fit_validates = False

    def on_train_begin(self, logs: Logs | None = None) -> None:
        """Called once in each `fit`, also one that resumes."""

    def on_train_end(self, logs: Logs | None = None) -> None:
        """Called when `fit` is about to return, with the last epoch's logs."""

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        """Called before an epoch, and again if it is resumed."""

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        """Called after validation, whose results have names that begin with "val_"."""

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        """Called before each training step."""
        self.on_batch_begin(batch, logs)

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        """Called after each training step."""
        self.on_batch_end(batch, logs)

    def on_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        """Another name for `on_train_batch_begin`."""

    def on_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        """Another name for `on_train_batch_end`."""

    def _saved(self) -> tuple[Any, Sequence[np.ndarray]]:
        """What a checkpoint must hold for it to resume: JSON, and arrays."""
        return None, ()

    def _restore(self, state: Any, arrays: Sequence[np.ndarray]) -> None:
        pass


class History(Callback):
    """What `fit` returns: `history` has each result's values, for the epochs listed in `epoch`."""

    def __init__(self) -> None:
        self.epoch: list[int] = []
        self.history: dict[str, list[float]] = {}

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        self.epoch.append(epoch)
        for name, value in (logs or {}).items():
            self.history.setdefault(name, []).append(value)

    def _saved(self) -> tuple[Any, Sequence[np.ndarray]]:
        return [self.epoch, self.history], ()

    def _restore(self, state: Any, arrays: Sequence[np.ndarray]) -> None:
        self.epoch, self.history = state


class TerminateOnNaN(Callback):
    """Stops training once the loss is NaN or infinite."""

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        if logs and not math.isfinite(logs["loss"]):
            self.model.stop_training = True


class _Monitoring(Callback):
    def __init__(self, monitor: str, mode: str, best: float | None = None) -> None:
        if mode not in ("auto", "min", "max"):
            raise BadValueError(f"`mode` is 'auto', 'min' or 'max', not {mode!r}.")
        self.monitor, self.mode, self.best = monitor, mode, best

    def _current(self, logs: Mapping[str, float] | None) -> float | None:
        """The result that it watches, unless this epoch had no validation."""
        logs = logs or {}
        if self.monitor in logs:
            return logs[self.monitor]
        if self._fit_validates and self.monitor.removeprefix("val_") in logs:
            return None
        advice = " Give fit validation data." if self.monitor.removeprefix("val_") in logs else ""
        raise BadValueError(
            f"{type(self).__name__} monitors '{self.monitor}', but there are only "
            f"{', '.join(logs)}.{advice}"
        )

    def _beats(self, value: float, other: float | None, margin: float = 0) -> bool:
        if other is None:
            return not math.isnan(value)
        return value > other + margin if self._rises() else value < other - margin

    def _rises(self) -> bool:
        if self.mode != "auto":
            return self.mode == "max"
        name = self.monitor.removeprefix("val_")
        rising = self.model._model_state.compiled.rising
        rises = False if name.endswith("loss") else rising.get(name)
        if rises is None:
            raise BadValueError(
                f"{type(self).__name__} cannot tell if '{self.monitor}' should rise or fall. "
                "Give it mode='max' or mode='min'."
            )
        return rises


class EarlyStopping(_Monitoring):
    """Stops training after `patience` epochs that did not improve on the best by `min_delta`.

    Until an epoch beats `baseline`, none counts as better. With `restore_best_weights`, `fit` ends
    with the best epoch's weights, whether or not it stopped early.
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        min_delta: float = 0,
        patience: int = 0,
        verbose: int = 0,
        mode: str = "auto",
        baseline: float | None = None,
        restore_best_weights: bool = False,
        start_from_epoch: int = 0,
    ) -> None:
        super().__init__(monitor, mode)
        self.min_delta, self.patience, self.verbose = abs(min_delta), patience, verbose
        self.baseline, self.start_from_epoch = baseline, start_from_epoch
        self.restore_best_weights = restore_best_weights
        self.on_train_begin()

    def on_train_begin(self, logs: Logs | None = None) -> None:
        self.best, self.best_epoch, self.wait, self.stopped_epoch = None, 0, 0, 0
        self.best_weights: Sequence[np.ndarray] = ()

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        current = self._current(logs)
        if current is None or epoch < self.start_from_epoch:
            return
        self.wait += 1
        if self._beats(current, self.best, self.min_delta):
            self.best, self.best_epoch = current, epoch
            if self.restore_best_weights:
                self.best_weights = self.model.get_weights()
            if self._beats(current, self.baseline, self.min_delta):
                self.wait = 0
        elif self.wait >= self.patience and epoch > 0:
            self.stopped_epoch, self.model.stop_training = epoch, True
            if self.verbose:
                print(f"Stopping early: epoch {self.best_epoch + 1} had the best {self.monitor}.")

    def on_train_end(self, logs: Logs | None = None) -> None:
        if self.best_weights:
            self.model.set_weights(self.best_weights)

    def _saved(self) -> tuple[Any, Sequence[np.ndarray]]:
        return [self.best, self.best_epoch, self.wait, self.stopped_epoch], self.best_weights

    def _restore(self, state: Any, arrays: Sequence[np.ndarray]) -> None:
        self.best, self.best_epoch, self.wait, self.stopped_epoch = state
        self.best_weights = arrays


class ModelCheckpoint(_Monitoring):
    """Saves the weights after each epoch or, with `save_best_only`, after each best one so far.

    `filepath` may hold fields such as `{epoch:02d}` and `{val_loss:.3f}`; there, epochs count from
    1. `Model.load_weights` reads the file. To resume training, give `fit` a `checkpoint_dir`.
    """

    def __init__(
        self,
        filepath: str | os.PathLike[str],
        monitor: str = "val_loss",
        verbose: int = 0,
        save_best_only: bool = False,
        save_weights_only: bool = True,
        mode: str = "auto",
        *,
        initial_value_threshold: float | None = None,
    ) -> None:
        if not save_weights_only:
            raise BadValueError("It saves only weights. For all of training, use `checkpoint_dir`.")
        super().__init__(monitor, mode, initial_value_threshold)
        self.filepath, self.verbose, self.save_best_only = filepath, verbose, save_best_only

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        if self.save_best_only:
            current = self._current(logs)
            if current is None or not self._beats(current, self.best):
                return
            self.best = current
        try:
            path = Path(os.fspath(self.filepath).format(epoch=epoch + 1, **logs or {}))
        except (KeyError, IndexError, ValueError) as error:
            fields = ", ".join(["epoch", *(logs or {})])
            raise BadValueError(
                f"Cannot fill in {error} in '{self.filepath}'. The fields are {fields}."
            ) from None
        self.model.save_weights(path)
        if self.verbose:
            print(f"Saved epoch {epoch + 1} to {path}.")

    def _saved(self) -> tuple[Any, Sequence[np.ndarray]]:
        return self.best, ()

    def _restore(self, state: Any, arrays: Sequence[np.ndarray]) -> None:
        self.best = state


publish(__name__)
