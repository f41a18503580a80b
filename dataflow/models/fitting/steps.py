"""A compiled Model's training and test steps, and the results that they report."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

from dataflow import dtypes, summary, train
from dataflow.core.tensor import Operation, Tensor, needed
from dataflow.errors import BadTypeError, BadValueError
from dataflow.layers.masks import mask_of, mask_through_activation
from dataflow.losses import objectives
from dataflow.losses.custom import paired
from dataflow.metrics import measures
from dataflow.models.fitting import random_keys
from dataflow.models.fitting.batches import Batch
from dataflow.models.fitting.outputs import Matcher, Output
from dataflow.models.fitting.totals import Accumulators, Sums, add_to
from dataflow.models.session import Session
from dataflow.models.tracing import Later, Shapes, Trace, Traces
from dataflow.ops.creation import placeholder
from dataflow.ops.math import cast
from dataflow.primitives.movement import sizes_of
from dataflow.support import nest

if TYPE_CHECKING:
    from dataflow.models.model import Model

# With the settings that Keras gives these names.
_OPTIMIZERS = {
    "adadelta": functools.partial(train.AdadeltaOptimizer, epsilon=1e-7),
    "adagrad": functools.partial(train.AdagradOptimizer, 0.001),
    "adam": functools.partial(train.AdamOptimizer, epsilon=1e-7),
    "adamw": train.AdamWOptimizer,
    "rmsprop": functools.partial(
        train.RMSPropOptimizer, 0.001, epsilon=1e-7, initial_mean_square=0.0
    ),
    "sgd": functools.partial(train.GradientDescentOptimizer, 0.01),
}

# It begins the names of sums that are no result's own.
_HIDDEN = "@"


@dataclass(frozen=True)
class StepParts:
    """The parts of a training step, which come last in its trace's result."""

    y_pred: Any
    loss: Tensor
    step: Operation


class Compiled:
    """What `compile` was given, and the steps traced from it."""

    def __init__(
        self,
        model: Model,
        optimizer: Any,
        loss: Any,
        loss_weights: Any,
        metrics: Any,
        weighted: Any,
    ) -> None:
        self._model, self.optimizer = model, _optimizer(optimizer)
        self._loss = nest.map_leaves(objectives.resolved, loss)
        for metric in nest.flatten([metrics, weighted]):
            if metric is not None:
                measures.resolved(metric)
        functional = model._model_state.functional
        self._matcher = Matcher(
            functional.output_names if functional else (),
            loss=self._loss,
            loss_weights=loss_weights,
            metrics=metrics,
            weighted_metrics=weighted,
        )
        # Each result in the order reported, and whether more of it is better, where that is known.
        self._results: dict[str, measures.Metric] = {}
        self.rising: dict[str, bool | None] = {}
        self.steps_done = 0
        self.accumulators = Accumulators()
        self._sum_shapes: dict[str, tuple[int | None, ...]] = {}
        self._traces: dict[tuple[str, bool, bool], Traces] = {}
        # The traces for the batches of the latest `fit`, and the keys that new ones are to take.
        self._in_use: dict[str, list[Trace]] = {}
        self._keys: dict[str, Sequence[Sequence[int] | None]] = {}
        self._scalars: dict[str, tuple[Tensor, Any]] = {}

    @property
    def result_names(self) -> list[str]:
        return [name for name in self._sum_shapes if not name.startswith(_HIDDEN)]

    @property
    def is_binary(self) -> bool:
        return all(isinstance(x, objectives.BinaryCrossentropy) for x in nest.flatten(self._loss))

    def run(self, kind: str, session: Session, batch: Batch, later: Later = None) -> Sums:
        """Take a "train" or "test" step."""
        trace, arrays = self._traces_of(kind, session).find(self._builder(kind, session), batch)
        return trace.run(session, arrays, later)[0]

    def train(self, session: Session, batch: Batch, totals: Sums, later: Later = None) -> Sums:
        """Take a step, and give the totals so far. They are whole once the accumulators collect."""
        sums = self.run("train", session, batch, later)
        if session._is_asynchronous:
            return self.accumulators.after_step(session, totals, sums)
        add_to(totals, sums)
        return totals

    def prepare(
        self,
        kind: str,
        session: Session,
        batch: Batch,
        earlier: Sequence[Shapes] = (),
        keys: Sequence[Sequence[int]] | None = None,
    ) -> None:
        """Trace a step, so that all of its variables exist; and as a checkpoint's `fit` did."""
        known = self._traces_of(kind, session).like(batch)
        wanted = list(zip(earlier, keys or (), strict=False))
        found = [([list(x) for x in trace.shapes], random_keys.keys_of(trace)) for trace in known]
        if found[: len(wanted)] != wanted[: len(found)]:
            del self._traces[_variant(kind, session)]
        traces, build = self._traces_of(kind, session), self._builder(kind, session)
        self._keys[kind] = keys or [None] * len(earlier)
        self._in_use[kind] = traces.like(batch)
        traces.repeat(build, batch, earlier)
        self._keys[kind] = ()
        if not self._in_use[kind]:
            traces.find(build, batch)

    def traces_in_use(self, session: Session) -> dict[str, list[Trace]]:
        tested = self._in_use.get("test") or self._traces_of("test", session).like()
        return {"train": self._in_use["train"], "test": tested}

    def keys(self, session: Session) -> dict[str, list[list[int]]]:
        traces = self.traces_in_use(session)
        return {kind: list(map(random_keys.keys_of, listed)) for kind, listed in traces.items()}

    def continues(self, totals: Sums) -> bool:
        """Whether the traced training step gives sums that can be added to these."""
        return set(self.result_names) <= totals.keys() <= self._sum_shapes.keys() and all(
            ours in (None, theirs)
            for name, sums in totals.items()
            for ours, theirs in zip_longest(self._sum_shapes[name], sums.shape, fillvalue=-1)
        )

    def results(self, totals: Sums) -> dict[str, float]:
        results = {
            name: x._result(totals[name]) for name, x in self._results.items() if name in totals
        }
        for name in totals.keys() - results.keys():
            by_steps, steps, by_rows, rows = totals[name]
            if steps and math.isfinite(by_steps):
                results["loss"] += float(by_steps / steps - by_rows / rows)
        return results

    def record(self, session: Session, logs: Mapping[str, float]) -> None:
        """Write an epoch's results to the Session's logdir."""
        graph = session.graph
        with graph.as_default(), graph._outside(), graph.name_scope(None):
            for name in logs.keys() - self._scalars.keys():
                value = placeholder(dtypes.float32, [], f"{self._model.name}/result")
                self._scalars[name] = value, summary.scalar(f"epoch_{name}", value, [])
        pairs = {self._scalars[name]: value for name, value in logs.items()}
        session.run([x for _, x in pairs], {x: value for (x, _), value in pairs.items()})

    def total_loss(self, y: Any, y_pred: Any, sample_weight: Any) -> Tensor:
        terms = [loss * x.loss_weight for x, loss in self._losses(y, y_pred, sample_weight)]
        terms += self._model.losses
        if not terms:
            raise BadValueError("There is no loss. Give compile one, or call add_loss in `call`.")
        return sum((cast(term, terms[0].dtype) for term in terms[1:]), terms[0])

    def _traces_of(self, kind: str, session: Session) -> Traces:
        key = _variant(kind, session)
        if key not in self._traces:
            finish = functools.partial(self._set_keys, kind)
            self._traces[key] = Traces(session.graph, f"{self._model.name}/{kind}", finish)
        return self._traces[key]

    def _set_keys(self, kind: str, trace: Trace, number: int) -> None:
        """Later traces follow from the first training step's, and so owe nothing more to names."""
        wanted, training = self._keys.get(kind, ()), self._in_use.get("train")
        if number < len(wanted):
            random_keys.set_keys(trace, wanted[number] or ())
        elif (
            training
            and (kind, number) != ("train", 0)
            and (first := random_keys.keys_of(training[0]))
        ):
            random_keys.set_keys(trace, random_keys.derived_keys(trace, first, kind, number))

    def _builder(self, kind: str, session: Session) -> Any:
        return functools.partial(self._step, *_variant(kind, session))

    def _step(self, kind: str, is_logged: bool, accumulates: bool, batch: Batch) -> tuple[Any, ...]:
        model, (x, y, sample_weight) = self._model, batch
        y_pred = model._model_state.outputs(x, kind == "train")
        nest.map_leaves(mask_through_activation, y_pred)
        is_ours = type(model).compute_loss.__qualname__ == "Model.compute_loss"

        def own_loss(labels: Any, predictions: Any) -> Any:
            return model.compute_loss(x, labels, predictions, sample_weight)

        loss = own_loss(y, y_pred) if is_ours else paired(own_loss, y, y_pred)
        if not isinstance(loss, Tensor) or loss.shape.rank:
            raise BadValueError(f"The loss must be a scalar tensor, but it is {loss!r:.80}.")
        sums = self._loss_sums(batch, y_pred, loss, is_ours)
        for output in self._matcher.outputs(y, y_pred, sample_weight):
            self._measure(output, loss, sums)
        if not is_ours:
            _require_use(sample_weight, sums)
        if kind != "train":
            return (sums,)
        self._sum_shapes = {name: (len(x), *(x[0]._type.shape or ())) for name, x in sums.items()}
        count = train.get_or_create_global_step()
        step = self.optimizer.minimize(loss, count, model.trainable_variables, name="step")
        fetched = self.accumulators.adding(sums) if accumulates else sums
        with loss.graph.name_scope(None):
            logged = summary.scalar("loss", loss, []) if is_logged else None
        return fetched, logged, StepParts(y_pred, loss, step)

    def _loss_sums(
        self, batch: Batch, y_pred: Any, loss: Tensor, is_ours: bool
    ) -> dict[str, list[Tensor]]:
        """A batch counts by its rows, but in a masked output's loss by its unmasked steps."""
        rows = cast(sizes_of(nest.flatten(batch.x)[0])[0], dtypes.float32)
        sums = {"loss": self._counted("loss", loss, rows)}
        is_plain = isinstance(y_pred, Tensor) and (mask_of(y_pred) is None or not is_ours)
        if is_plain or self._loss is None:
            return sums
        for output, part in self._losses(batch.y, y_pred, batch.sample_weight):
            steps = output.loss._count(output.y_pred) if output.loss else None
            if output.prefix:
                name = f"{output.prefix}loss"
                sums[name] = self._counted(name, part, rows if steps is None else steps)
            if steps is not None and is_ours:
                share = cast(part * output.loss_weight, dtypes.float32)
                sums[_HIDDEN + output.prefix] = [share * steps, steps, share * rows, rows]
        return sums

    def _counted(self, name: str, loss: Tensor, count: Tensor) -> list[Tensor]:
        self._results.setdefault(name, measures.Metric(name))
        return [cast(loss, dtypes.float32) * count, count]

    def _measure(self, output: Output, loss: Tensor, sums: dict[str, list[Tensor]]) -> None:
        for listed, is_weighted in ((output.metrics, False), (output.weighted_metrics, True)):
            for metric in (
                measures.for_output(x, output.loss, output.y_pred, loss) for x in listed
            ):
                name = output.prefix + metric.name
                if is_weighted and name in sums:
                    name = f"{output.prefix}weighted_{metric.name}"
                if name in sums:
                    raise BadValueError(f"Two results are named '{name}'. Give one a `name`.")
                weights = output.sample_weight if is_weighted else None
                with output.y_pred.graph.name_scope("metrics"):
                    sums[name] = list(metric._sums(output.y_true, output.y_pred, weights))
                self._results[name], self.rising[name] = metric, metric._rises

    def _losses(self, y: Any, y_pred: Any, sample_weight: Any) -> list[tuple[Output, Tensor]]:
        outputs = self._matcher.outputs(y, y_pred, sample_weight)
        return [(x, _loss_of(x, x.loss)) for x in outputs if x.loss]


def _variant(kind: str, session: Session) -> tuple[str, bool, bool]:
    """A training step differs if it is logged, and if it must add up its own results."""
    trains = kind == "train"
    return kind, trains and session._recorder is not None, trains and session._is_asynchronous


def _loss_of(output: Output, loss: objectives.Loss) -> Tensor:
    if type(loss).__call__ is objectives.Loss.__call__:
        return loss(output.y_true, output.y_pred, output.sample_weight)
    return paired(lambda a, b: loss(a, b, output.sample_weight), output.y_true, output.y_pred)


def _require_use(sample_weight: Any, sums: Mapping[str, Sequence[Tensor]]) -> None:
    weights = {x.op for x in nest.flatten(sample_weight) if x is not None}
    if weights and weights.isdisjoint(needed(x.op for x in nest.flatten(sums))):
        raise BadValueError(
            "There are sample or class weights, but this model's `compute_loss` does not use its "
            "`sample_weight`. Weigh the loss by it, or pass it to `super().compute_loss`."
        )


def _optimizer(given: Any) -> train.Optimizer:
    if isinstance(given, train.Optimizer):
        return given
    if not isinstance(given, str):
        raise BadTypeError(f"An optimiser is a name or one from df.train, not {given!r:.80}.")
    if given.lower() not in _OPTIMIZERS:
        raise BadValueError(f"No optimiser is named {given!r}. There are {', '.join(_OPTIMIZERS)}.")
    return _OPTIMIZERS[given.lower()]()  # type: ignore[operator]
