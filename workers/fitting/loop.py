"""The loop of `fit`."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from dataflow.errors import BadValueError
from dataflow.train import get_or_create_global_step
from workers.callbacks import Callback
from workers.fitting.batches import Arrays, Batch, Batches, Piped, nothing_to, weighed_by_class
from workers.fitting.passes import evaluate
from workers.fitting.progress import Display
from workers.fitting.resume import Folder, Position, deferring_interrupts
from workers.fitting.steps import add_to

if TYPE_CHECKING:
    from workers.model import Model


@dataclass(frozen=True)
class Course:
    """What one `fit` was asked to do."""

    data: Batches
    epochs: int
    steps_per_epoch: int | None
    class_weight: Mapping[int, float] | None
    validation: Batches | None
    validation_steps: int | None
    validation_freq: int
    checkpoint_dir: Path | None
    checkpoint_steps: int | None


class Fit:
    """One call of `fit`. Between steps, `position` and the variables agree, and can be saved."""

    def __init__(
        self,
        model: Model,
        course: Course,
        position: Position,
        callbacks: Sequence[Callback],
        display: Display,
    ) -> None:
        self._model, self._course, self._compiled = model, course, model._model_state.compiled
        self._callbacks, self._display = callbacks, display
        data, path = course.data, course.checkpoint_dir
        self._folder = Folder(path, model, callbacks) if path else None
        self._length = course.steps_per_epoch or data.length
        cut = [data.rows, data.size] if isinstance(data, Arrays) else [*filter(None, [data.length])]
        found = self._folder.found if self._folder else None
        if found and found.taken and found.cut != cut:
            raise BadValueError(
                f"The checkpoint in {path} was made partway through other data, or with another "
                "batch size. Resume with those, or start again in another folder."
            )
        self.position = replace(found or position, cut=cut)
        for role, source in (("training", data), ("validation", course.validation)):
            if isinstance(source, Piped):
                source.entropy = self.position.entropies.setdefault(role, source.entropy)
        totals, self.position.totals = self.position.totals, {}
        add_to(self.position.totals, totals)
        self._batches: Iterator[Batch] | None = None
        self._interrupted = threading.Event()
        # Results are worked out after each step only if someone looks at them.
        self._is_watched = display.shows_bar or any(map(_watches_steps, callbacks))

    def run(self) -> None:
        model, position, folder = self._model, self.position, self._folder
        self._begin()
        logs: dict[str, float] = {}
        deferring = deferring_interrupts(self._display.acknowledge_interrupt)
        with deferring if folder else nullcontext(self._interrupted) as asked:
            self._interrupted = asked
            while position.epoch < self._course.epochs and not model.stop_training:
                logs = self._epoch()
                self._save()
                self._obey_interrupt()
        self._tell("on_train_end", logs)

    def _begin(self) -> None:
        model, position, folder = self._model, self.position, self._folder
        session = model.session
        self._compiled.prepare(session, self._ready(self._course.data.first()), position.traced)
        if folder and folder.found:
            if position.totals and not self._compiled.continues(position.totals):
                raise BadValueError(
                    f"{folder.latest} was made partway through an epoch with other metrics. Resume "
                    "with those, or start again in another folder."
                )
            folder.restore_variables(session)
            self._display.say(self._resuming(folder))
        # Schedules read the graph's one count, which another model may have moved since.
        get_or_create_global_step(session.graph).load(position.steps, session)
        self._compiled.steps_done, model.stop_training = position.steps, position.has_stopped
        params = {"epochs": self._course.epochs, "steps": self._length}
        for callback in self._callbacks:
            callback.model, callback.params = model, params
            callback._fit_validates = self._course.validation is not None
        self._tell("on_train_begin", {})
        if folder:
            folder.restore_callbacks()

    def _resuming(self, folder: Folder) -> str:
        position = self.position
        if position.epoch < self._course.epochs and not position.has_stopped:
            where = f"epoch {position.epoch + 1}, after {position.batch} of its steps"
            return f"Resuming from {folder.latest} in {where}."
        why = "was stopped by a callback" if position.has_stopped else "has done all its epochs"
        return (
            f"Restored {folder.latest}, which {why}, so there is nothing to train. To start "
            "afresh, give another `checkpoint_dir`."
        )

    def _epoch(self) -> dict[str, float]:
        position, course, model = self.position, self._course, self._model
        title = f"Epoch {position.epoch + 1}/{course.epochs}"
        self._tell("on_epoch_begin", position.epoch, {})
        with self._display.bar(title, self._length, position.batch) as show:
            while not model.stop_training and (batch := self._next()) is not None:
                logs = self._step(batch)
                show(position.batch, logs)
            if not position.totals:
                raise nothing_to(f"train on in epoch {position.epoch + 1}")
            logs = self._compiled.results(position.totals)
            if course.validation and (position.epoch + 1) % course.validation_freq == 0:
                found = evaluate(
                    model,
                    course.validation,
                    course.validation_steps,
                    lambda *_: self._obey_interrupt(),
                )
                logs |= {f"val_{name}": value for name, value in found.items()}
        self._display.finish(title, logs)
        if model.session._recorder:
            self._compiled.record(model.session, logs)
        self._tell("on_epoch_end", position.epoch, logs)
        if course.steps_per_epoch is None:
            self._length = self._length or position.batch
            self._end_pass()
        position.epoch, position.batch, position.totals = position.epoch + 1, 0, {}
        return logs

    def _next(self) -> Batch | None:
        """The epoch's next batch. With `steps_per_epoch`, the data begins again when it ends."""
        position, steps = self.position, self._course.steps_per_epoch
        if steps is not None and position.batch >= steps:
            return None
        if self._batches is None:
            self._batches = self._course.data.open((position.seed, position.passes), position.taken)
        try:
            batch = next(self._batches, None)
        except Exception:
            # A terminal's Ctrl-C also reaches a loader's own processes, and may have ended them.
            self._obey_interrupt()
            raise
        if batch is not None or steps is None:
            return batch
        if not position.taken:
            raise nothing_to(f"train on in epoch {position.epoch + 1}")
        self._end_pass()
        return self._next()

    def _end_pass(self) -> None:
        self.position.passes, self.position.taken, self._batches = self.position.passes + 1, 0, None

    def _step(self, batch: Batch) -> dict[str, float]:
        position, compiled, every = self.position, self._compiled, self._course.checkpoint_steps
        self._tell("on_train_batch_begin", position.batch, {})
        if batch.rows:
            add_to(position.totals, compiled.run("train", self._model.session, self._ready(batch)))
            position.steps = compiled.steps_done = position.steps + 1
        position.batch, position.taken = position.batch + 1, position.taken + 1
        logs = compiled.results(position.totals) if self._is_watched else {}
        self._tell("on_train_batch_end", position.batch - 1, logs)
        if every and position.steps % every == 0:
            self._save()
        self._obey_interrupt()
        return logs

    def _ready(self, batch: Batch) -> Batch:
        weights = self._course.class_weight
        return self._model._model_state.narrowed(
            weighed_by_class(batch, weights) if weights else batch
        )

    def _tell(self, event: str, *arguments: object) -> None:
        for callback in self._callbacks:
            getattr(callback, event)(*arguments)

    def _save(self) -> str | None:
        if self._folder is None:
            return None
        session, position = self._model.session, self.position
        position.has_stopped = self._model.stop_training
        position.traced = [[list(x) for x in shapes] for shapes in self._compiled.traced(session)]
        return self._folder.save(session, position)

    def _obey_interrupt(self) -> None:
        if self._interrupted.is_set():
            saved = f"Saved {self._save()}. The same call to fit will resume from there."
            raise KeyboardInterrupt(saved) from None


def _watches_steps(callback: Callback) -> bool:
    hooks = (getattr(callback, name) for name in ("on_train_batch_end", "on_batch_end"))
    ours = Callback.on_train_batch_end, Callback.on_batch_end
    return any(getattr(hook, "__func__", None) not in ours for hook in hooks)
