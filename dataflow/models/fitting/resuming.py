"""Ties one `fit` to its `checkpoint_dir`: whether it may resume, from where, and what it saves."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from dataflow.callbacks import Callback
from dataflow.core.variables import Variable
from dataflow.data.generators import Generators
from dataflow.errors import BadValueError, DataflowError, NotFoundError
from dataflow.models.fitting import job as jobs
from dataflow.models.fitting import replay
from dataflow.models.fitting.batches import Batch
from dataflow.models.fitting.checkpoint import CheckpointFolder, FitCheckpoint, Position
from dataflow.models.fitting.fingerprints import Fingerprint
from dataflow.models.fitting.job import Job
from dataflow.models.fitting.sources import (
    ArraySource,
    DatasetSource,
    IndexedSource,
    PassSeed,
    Source,
)
from dataflow.support.progress import charged
from dataflow.train import checkpoints

if TYPE_CHECKING:
    from dataflow.models.fitting.loop import FitSettings
    from dataflow.models.model import Model

# So much of a one-shot iterator is kept while it is read past, in case its epoch must start over.
_HELD_BYTES = 1 << 28


class Resumable:
    """`saved` is the checkpoint that it goes on from, if there is one."""

    def __init__(
        self, model: Model, settings: FitSettings, start: Position, callbacks: Sequence[Callback]
    ) -> None:
        assert settings.checkpoint_dir is not None
        self._model, self._settings, self._compiled = model, settings, model._model_state.compiled
        self._folder = CheckpointFolder(settings.checkpoint_dir, callbacks)
        self._first_epoch = start.epoch
        self.saved, data = self._folder.latest, settings.data
        self._is_iterable = not isinstance(data, ArraySource)
        self.position = position = self.saved.position if self.saved else start
        sizes = [data.rows, data.size] if isinstance(data, ArraySource) else None
        cut = sizes or [*filter(None, [data.length])]
        # An epoch's hook may change the number of batches.
        if position.taken and position.cut != cut and not isinstance(data, IndexedSource):
            raise BadValueError(
                f"The checkpoint in {self._folder.path} was made partway through other data, or "
                "with another batch size. Resume with those, or start again in another folder."
            )
        self._cut, self.has_rewound, self._begun_epoch = cut, False, -1
        self.is_done = position.epoch >= settings.epochs or position.has_stopped
        for role, source in (("training", data), ("validation", settings.validation)):
            if isinstance(source, DatasetSource):
                source.entropy = position.entropies.setdefault(role, source.entropy)
        validation = Fingerprint.of(settings.validation) if settings.validation else None
        self.job = Job(jobs.release(), {}, {}, Fingerprint.of(data), validation)
        # A checkpoint with no job has no start of its epoch to go back to.
        self._follows_order = not (self.saved and not self.saved.job and position.batch)

    def begin(self) -> Iterator[Batch] | None:
        """Trace the steps and restore the variables. It gives the rest of a pass, if any."""
        settings, saved, position = self._settings, self.saved, self.position
        if self._is_iterable and not saved:
            position.generators = Generators.now(settings.data.data)
        elif settings.data.is_one_shot and position.generators:
            position.generators.restore(settings.data.data)
        if saved:
            self._require_same_data(saved)
        self._trace()
        rest = None
        if saved:
            self._require_same_job(saved)
            rest = None if self.is_done else self._reopened()
            assert self.saved
            self.saved.restore_variables(self._model.session, jobs.own_variables(self._model))
            self.restore_others()
            self._inherit(self.saved.job)
        self.position.cut = self._cut
        return rest and self._watching(rest)

    def restore_others(self) -> None:
        """A callback that is told again of a beginning may have changed them a second time."""
        if self.saved:
            self.saved.restore_others(self._model.session, self._others())

    def has_begun(self, epoch: int) -> bool:
        """Whether the data was told of this epoch while its position was being found."""
        return epoch == self._begun_epoch

    def open(self, order: PassSeed, skip: int) -> Iterator[Batch]:
        """A training pass, of which it notes what a later `fit` must recognise."""
        self._note_generators()
        return self._watching(self._settings.data.open(order, skip))

    def took(self, batch: Batch) -> None:
        if self._is_iterable and self._follows_order:
            recent = self.position.recent
            recent[:] = [*recent[1 - replay.RECENT :], replay.checksums(batch)]

    def validating(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        source, fingerprint = self._settings.validation, self.job.validation
        if source and fingerprint and not isinstance(source, ArraySource):
            length, steps = source.length, self._settings.validation_steps
            is_cut_short = length is None or (steps or length) < length
            return fingerprint.sketch.recording(batches, None if is_cut_short else length)
        return batches

    @charged("saving")
    def save_start(self) -> None:
        if self._is_iterable and not self.saved and not self.is_done:
            self._folder.save_start(self._contents())

    @charged("saving")
    def save(self) -> str:
        self._note_generators()
        return self._folder.save(self._contents(), self.position)

    def _note_generators(self) -> None:
        data = self._settings.data
        if self._is_iterable and not data.has_begun and not self.position.taken:
            self.position.generators, self.position.recent = Generators.now(data.data), []

    def _watching(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        sketch, position = self.job.training.sketch, self.position
        self._follows_order |= not position.batch
        if self._is_iterable and (sketch.rows or not position.taken):
            data, steps = self._settings.data, self._settings.steps_per_epoch
            # An epoch that ends partway through a pass may reshuffle what is left of it.
            is_mixed = data.has_hooks and steps is not None and steps < (data.length or steps + 1)
            left = None if is_mixed else data.length and data.length - position.taken
            return sketch.recording(batches, left, has_every_row=not is_mixed)
        return batches

    def _contents(self) -> checkpoints.Contents:
        model, position = self._model, self.position
        traces = self._compiled.traces_in_use(model.session)
        position.traced, position.tested = (
            [[list(shape) for shape in trace.shapes] for trace in traces[kind]]
            for kind in ("train", "test")
        )
        position.keys = self._compiled.keys(model.session)
        position.has_stopped = model.stop_training
        variables = jobs.own_variables(model) | self._others()
        return self._folder.contents(model.session, variables, position, self.job)

    def _others(self) -> dict[str, Variable]:
        traces = self._compiled.traces_in_use(self._model.session)
        # Validation may not have been traced yet, and must not change the names of the rest.
        return jobs.others_used(self._model, traces["train"]) | jobs.counters(self._model, traces)

    def _trace(self) -> None:
        model, settings, position = self._model, self._settings, self.position
        state, session, keys = model._model_state, model.session, position.keys
        first = state.ready(settings.data.first(), settings.class_weight)
        self._compiled.prepare("train", session, first, position.traced, keys.get("train"))
        if settings.validation and any(keys.get("test", ())):
            first = state.narrowed(settings.validation.first())
            self._compiled.prepare("test", session, first, position.tested, keys["test"])
        trace = self._compiled.traces_in_use(session)["train"][0]
        self.job.facts, self.job.settings = jobs.described(model, settings, trace)

    def _require_same_data(self, saved: FitCheckpoint) -> None:
        settings, theirs = self._settings, saved.job
        if theirs is None:
            if len(cut := saved.position.cut) == len(self._cut) == 2 and cut[0] != self._cut[0]:
                raise self._refusal(saved, ["the number of rows"])
            return
        if part := theirs.training.difference(self.job.training, settings.data, self.is_done):
            raise self._refusal(saved, [f"the training data's {part}"])
        is_reordered = theirs.training.order != self.job.training.order
        if is_reordered and saved.position.taken and not self.is_done:
            raise self._refusal(saved, ["the order of the rows, partway through which it was made"])
        if self.is_done and settings.validation and self.job.validation and theirs.validation:
            part = theirs.validation.difference(
                self.job.validation, settings.validation, is_done=True
            )
            if part:
                raise self._refusal(saved, [f"the validation data's {part}"])

    def _require_same_job(self, saved: FitCheckpoint) -> None:
        totals = saved.position.totals
        if totals and not self._compiled.continues(totals):
            raise BadValueError(
                f"{saved.path} was made partway through an epoch with other metrics. Resume "
                "with those, or start again in another folder."
            )
        if saved.job and (found := saved.job.differences(self.job, self.is_done)):
            lacks_some = not saved.names >= jobs.own_variables(self._model).keys()
            raise self._refusal(saved, found, NotFoundError if lacks_some else BadValueError)

    def _refusal(
        self,
        saved: FitCheckpoint,
        differences: list[str],
        kind: type[DataflowError] = BadValueError,
    ) -> DataflowError:
        return kind(
            f"{saved.path} is a checkpoint of another fit, which differs in "
            f"{' and in '.join(differences)}. Nothing has changed. Give this one another "
            f"`checkpoint_dir`; to start it from those weights, call load_weights({saved.path!r})."
        )

    def _inherit(self, earlier: Job | None) -> None:
        """What was seen of an iterable still stands for it. Validation data may have changed."""
        if earlier and self._is_iterable:
            self.job.training = Fingerprint(sketch=earlier.training.sketch)

    def _reopened(self) -> Iterator[Batch] | None:
        data, position = self._settings.data, self.position
        if not self._is_iterable:
            return None
        data.skip_to(position.epoch - self._first_epoch)
        if position.batch:
            data.begin_epoch()
            self._begun_epoch = position.epoch
        assert self.saved
        if isinstance(data, IndexedSource) and position.taken and not self.saved.job:
            # The first release read it in order.
            return IndexedSource(data.data, shuffle=False).open((0, 0), position.taken)
        if data.is_one_shot:
            return self._read_past(data)
        if (rest := self._replayed(data)) is not None or not position.taken:
            return rest
        if position.batch:
            self._rewind()
            if (rest := self._replayed(data)) is not None or not self.position.taken:
                return rest
        # No epoch may see a row twice, so what is left of a pass in another order is dropped.
        self.position.passes, self.position.taken = self.position.passes + 1, 0
        return None

    def _replayed(self, data: Source) -> Iterator[Batch] | None:
        """A loader shuffles by some random generator, so those are put back as they were."""
        position = self.position
        data.restart()
        if position.generators:
            position.generators.restore(data.data)
        if not position.taken:
            return None
        skip = max(0, position.taken - len(position.recent))
        rest = data.open((position.seed, position.passes), skip)
        return rest if replay.repeats(rest, position.recent) else None

    def _read_past(self, data: Source) -> Iterator[Batch]:
        """A running generator cannot go back, but an endless one can go on to its next epoch."""
        position, steps = self.position, self._settings.steps_per_epoch
        batches = data.open((position.seed, position.passes), 0)
        held: list[Batch] | None = [] if steps is None else None

        def holding() -> Iterator[Batch]:
            nonlocal held
            size = 0
            for batch in itertools.islice(batches, position.taken):
                size += batch.nbytes
                held = held if size <= _HELD_BYTES else None
                if held is not None:
                    held.append(batch)
                yield batch

        skip = max(0, position.taken - len(position.recent))
        passed = holding()
        is_same = replay.repeats(itertools.islice(passed, skip, None), position.recent)
        collections.deque(passed, 0)
        if is_same or not position.batch:
            return batches
        if steps is None and held is None:
            raise BadValueError(
                "The checkpoint was made partway through an epoch, but this generator's order is "
                "another, and it cannot begin again. Give fit something that can be iterated "
                "again, such as Dataset.from_generator, and the epoch will start over."
            )
        self._rewind()
        if steps is None:
            return itertools.chain(held or (), batches)
        self.position.taken = position.taken + steps - position.batch
        return itertools.islice(batches, max(0, steps - position.batch), None)

    def _rewind(self) -> None:
        """The rows that the epoch has seen cannot be told from the rest, so it begins again."""
        assert self.saved
        start, position = self._folder.epoch_start(), self.position
        if (
            not start
            or start.position.steps > position.steps
            or start.position.epoch != position.epoch
        ):
            raise BadValueError(
                f"{self.saved.path} was made partway through an epoch, but the data comes in "
                "another order, and the folder lacks that epoch's start. Make the data repeat its "
                "order, or call load_weights and fit in another `checkpoint_dir`."
            )
        self.saved, self.has_rewound = start, True
        self.position = replace(start.position, entropies=position.entropies)
