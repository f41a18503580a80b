"""The loop of `fit`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from dataflow.callbacks import Callback
from dataflow.lowering.foresight import DISTANCE
from dataflow.models.fitting.batches import Batch, nothing_to
from dataflow.models.fitting.checkpoint import Position
from dataflow.models.fitting.evaluation import evaluate
from dataflow.models.fitting.lookahead import Narrowing
from dataflow.models.fitting.progress import Display
from dataflow.models.fitting.resuming import Resumable
from dataflow.models.fitting.sources import Source
from dataflow.models.sharing import uses_of
from dataflow.support.interrupts import DeferredInterrupt
from dataflow.support.progress import charged
from dataflow.train import get_or_create_global_step

if TYPE_CHECKING:
    from dataflow.models.model import Model


@dataclass(frozen=True)
class FitSettings:
    """What one `fit` was asked to do."""

    data: Source
    epochs: int
    steps_per_epoch: int | None
    class_weight: dict[int, float]
    validation: Source | None
    validation_steps: int | None
    validation_freq: int
    checkpoint_dir: Path | None
    checkpoint_steps: int | None
    #: Only one that the user chose.
    seed: int | None


class Fit:
    """One call of `fit`. Between steps, `position` and the variables agree, and can be saved."""

    def __init__(
        self,
        model: Model,
        settings: FitSettings,
        position: Position,
        callbacks: Sequence[Callback],
        display: Display,
    ) -> None:
        self._model, self._settings, self._compiled = model, settings, model._model_state.compiled
        self._callbacks, self._display = callbacks, display
        self.position, self._length = position, settings.steps_per_epoch or settings.data.length
        self._resumable = None
        if settings.checkpoint_dir:
            self._resumable = Resumable(model, settings, position, callbacks)
        self._batches: Iterator[Batch] | None = None
        self._interrupt = DeferredInterrupt()
        # Results are worked out after each step only if someone looks at them.
        self._is_watched = display.shows_bar or any(_has_hook(x, "end") for x in callbacks)
        self._has_step_hooks = any(_has_hook(x, y) for x in callbacks for y in ("begin", "end"))
        self._narrowed = Narrowing(self._later, model._model_state.narrowed)

    def run(self) -> None:
        model = self._model
        self._begin()
        try:
            logs: dict[str, float] = {}
            self._interrupt = DeferredInterrupt(self._display.acknowledge_interrupt)
            with self._interrupt if self._resumable else nullcontext():
                while self.position.epoch < self._settings.epochs and not model.stop_training:
                    logs = self._epoch()
                    self._save()
                    self._check_interrupt()
            self._notify("on_train_end", logs)
        finally:
            self._publish()

    def _begin(self) -> None:
        model, settings, resumable = self._model, self._settings, self._resumable
        self._session = session = model.session
        if resumable:
            self._batches = resumable.begin()
            self.position = resumable.position
            if resumable.saved:
                self._display.say(self._resuming(resumable, resumable.saved.path))
        else:
            first = model._model_state.ready(settings.data.first(), settings.class_weight)
            self._compiled.prepare("train", session, first)
        position = self.position
        self._compiled.accumulators.clear(session)
        # Schedules read the graph's one count, which another model may have moved since.
        get_or_create_global_step(session.graph).load(position.steps, session)
        self._compiled.steps_done, model.stop_training = position.steps, position.has_stopped
        params = {"epochs": settings.epochs, "steps": self._length}
        for callback in self._callbacks:
            callback.model, callback.params = model, params
            callback._fit_validates = settings.validation is not None
        self._notify("on_train_begin", {})
        if resumable and resumable.saved:
            resumable.saved.restore_callbacks()
            resumable.restore_others()
        elif resumable:
            resumable.save_start()

    def _publish(self) -> None:
        """Whichever Session it ran in, the graph's others must not take these for untrained."""
        if not self._model._model_state.session_provider.is_at_default_session:
            _, written = uses_of(self._compiled.traces_in_use(self._session)["train"][0].ops)
            self._session._sync.publish(written & {x.op.name for x in self._model.variables})

    def _resuming(self, resumable: Resumable, path: str) -> str:
        position = self.position
        if resumable.has_rewound:
            return f"The data comes in another order, so epoch {position.epoch + 1} starts over."
        if not resumable.is_done:
            where = f"epoch {position.epoch + 1}, after {position.batch} of its steps"
            return f"Resuming from {path} in {where}."
        why = "was stopped by a callback" if position.has_stopped else "has done all its epochs"
        return (
            f"Restored {path}, which {why}, so there is nothing to train. To start "
            "afresh, give another `checkpoint_dir`."
        )

    def _epoch(self) -> dict[str, float]:
        position, settings, model = self.position, self._settings, self._model
        title, resumable = f"Epoch {position.epoch + 1}/{settings.epochs}", self._resumable
        self._notify("on_epoch_begin", position.epoch, {})
        if resumable and position.batch:
            resumable.restore_others()
        elif not (resumable and resumable.has_begun(position.epoch)):
            settings.data.begin_epoch()
        self._length = settings.steps_per_epoch or settings.data.length or self._length
        with self._display.bar(title, self._length, position.batch) as show:
            while not model.stop_training and (batch := self._next()) is not None:
                logs = self._step(batch)
                show(position.batch, logs)
            self._compiled.accumulators.collect(model.session, position.totals)
            if not position.totals:
                raise nothing_to(f"train on in epoch {position.epoch + 1}")
            logs = self._compiled.results(position.totals)
            if settings.validation and (position.epoch + 1) % settings.validation_freq == 0:
                found = evaluate(
                    model,
                    settings.validation,
                    settings.validation_steps,
                    lambda *_: self._check_interrupt(),
                    resumable.validating if resumable else iter,
                )
                logs |= {f"val_{name}": value for name, value in found.items()}
        self._display.finish(title, logs)
        if model.session._recorder:
            self._compiled.record(model.session, logs)
        settings.data.end_epoch()
        self._notify("on_epoch_end", position.epoch, logs)
        # A pass that is known to be over must not run on into the next epoch.
        if settings.steps_per_epoch is None or position.taken == settings.data.length:
            self._length = self._length or position.batch
            self._end_pass()
        position.epoch, position.batch, position.totals = position.epoch + 1, 0, {}
        return logs

    @charged("input")
    def _next(self) -> Batch | None:
        """The epoch's next batch. With `steps_per_epoch`, the data begins again when it ends."""
        position, steps = self.position, self._settings.steps_per_epoch
        if steps is not None and position.batch >= steps:
            return None
        if self._batches is None:
            order = position.seed, position.passes
            opener = self._resumable or self._settings.data
            self._batches = opener.open(order, position.taken)
        try:
            batch = next(self._batches, None)
        except Exception:
            # A terminal's Ctrl-C also reaches a loader's own processes, and may have ended them.
            self._check_interrupt()
            raise
        if batch is not None or steps is None:
            return batch
        if not position.taken:
            raise nothing_to(f"train on in epoch {position.epoch + 1}")
        self._end_pass()
        return self._next()

    def _later(self) -> Batch | None:
        """No batch is taken before a callback that comes earlier, which might change the data."""
        steps = self._settings.steps_per_epoch
        is_in_epoch = steps is None or self.position.batch + DISTANCE < steps
        return self._settings.data.later() if is_in_epoch and not self._has_step_hooks else None

    def _end_pass(self) -> None:
        self.position.passes, self.position.taken, self._batches = self.position.passes + 1, 0, None

    def _step(self, batch: Batch) -> dict[str, float]:
        position, compiled, every = self.position, self._compiled, self._settings.checkpoint_steps
        self._notify("on_train_batch_begin", position.batch, {})
        model, totals = self._model, position.totals
        if batch.rows:
            ready = model._model_state.ready(self._narrowed(batch), self._settings.class_weight)
            totals = compiled.train(model.session, ready, position.totals, self._narrowed.later)
            position.steps = compiled.steps_done = position.steps + 1
        position.batch, position.taken = position.batch + 1, position.taken + 1
        if self._resumable:
            self._resumable.took(batch)
        logs = compiled.results(totals) if self._is_watched else {}
        self._notify("on_train_batch_end", position.batch - 1, logs)
        if every and position.steps % every == 0:
            self._save()
        self._check_interrupt()
        return logs

    def _notify(self, event: str, *arguments: object) -> None:
        for callback in self._callbacks:
            getattr(callback, event)(*arguments)

    def _save(self) -> str | None:
        if self._resumable is None:
            return None
        self._compiled.accumulators.collect(self._model.session, self.position.totals)
        return self._resumable.save()

    def _check_interrupt(self) -> None:
        if self._interrupt.is_asked:
            saved = f"Saved {self._save()}. The same call to fit will resume from there."
            raise KeyboardInterrupt(saved) from None


def _has_hook(callback: Callback, moment: str) -> bool:
    """Whether it acts at the "begin" or the "end" of each step."""
    names = f"on_train_batch_{moment}", f"on_batch_{moment}"
    ours = [getattr(Callback, name) for name in names]
    return any(getattr(getattr(callback, name), "__func__", None) not in ours for name in names)
