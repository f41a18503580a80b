"""A compiled Model's training and test steps, and the totals of what they report."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

import numpy as np

from dataflow import dtypes, nest, summary, train
from dataflow.errors import BadTypeError, BadValueError
from dataflow.losses import objectives
from dataflow.metrics import measures
from dataflow.ops.creation import placeholder
from dataflow.ops.math import cast
from dataflow.primitives.movement import sizes_of
from dataflow.tensor import Tensor
from workers.fitting.batches import Batch
from workers.tracing import Shapes, Traces

if TYPE_CHECKING:
    from workers.model import Model
    from workers.session import Session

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

# For each result, the sums that it follows from.
Sums = dict[str, Any]


@dataclass(frozen=True)
class _Output:
    """One of a model's outputs, with what the batch holds for it."""

    prefix: str
    y_pred: Tensor
    y_true: Any
    sample_weight: Any
    loss: objectives.Loss | None
    loss_weight: Any
    metrics: Sequence[Any]
    weighted_metrics: Sequence[Any]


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
        self._loss_weights, self._metrics = loss_weights, (metrics, weighted)
        for metric in nest.flatten(self._metrics):
            if metric is not None:
                measures.resolved(metric, None)
        # Each result in the order reported, and whether more of it is better, where that is known.
        self._results: dict[str, measures.Metric] = {}
        self.rising: dict[str, bool | None] = {}
        self.steps_done = 0
        self._sum_shapes: dict[str, tuple[int | None, ...]] = {}
        self._traces: dict[tuple[str, bool], Traces] = {}
        self._scalars: dict[str, tuple[Tensor, Any]] = {}

    def run(self, kind: str, session: Session, batch: Batch) -> Sums:
        """Take a "train" or "test" step."""
        trace, arrays = self._traces_of(kind, session).find(self._builder(kind, session), batch)
        return trace.run(session, arrays)[0]

    def prepare(self, session: Session, batch: Batch, earlier: Sequence[Shapes] = ()) -> None:
        """Trace the training step, so that all of its variables exist."""
        traces, build = self._traces_of("train", session), self._builder("train", session)
        traces.repeat(build, batch, earlier)
        if not traces.count:
            traces.find(build, batch)

    def traced(self, session: Session) -> list[Shapes]:
        return self._traces_of("train", session).shapes()

    def continues(self, totals: Sums) -> bool:
        """Whether the traced training step gives sums that can be added to these."""
        return totals.keys() == self._sum_shapes.keys() and all(
            ours in (None, theirs)
            for name, shape in self._sum_shapes.items()
            for ours, theirs in zip_longest(shape, totals[name].shape, fillvalue=-1)
        )

    def results(self, totals: Sums) -> dict[str, float]:
        return {
            name: x._result(totals[name]) for name, x in self._results.items() if name in totals
        }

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
        key = kind, kind == "train" and session._recorder is not None
        if key not in self._traces:
            self._traces[key] = Traces(session.graph, f"{self._model.name}/{kind}")
        return self._traces[key]

    def _builder(self, kind: str, session: Session) -> Any:
        return functools.partial(self._step, kind == "train", session._recorder is not None)

    def _step(self, training: bool, is_logged: bool, batch: Batch) -> tuple[Any, ...]:
        model, (x, y, sample_weight) = self._model, batch
        y_pred = model._model_state.outputs(x, training)
        loss = model.compute_loss(x, y, y_pred, sample_weight)
        if not isinstance(loss, Tensor) or loss.shape.rank:
            raise BadValueError(f"The loss must be a scalar tensor, but it is {loss!r:.80}.")
        rows = cast(sizes_of(nest.flatten(x)[0])[0], dtypes.float32)
        sums = {"loss": self._per_row("loss", loss, rows)}
        if not isinstance(y_pred, Tensor) and self._loss is not None:
            for output, part in self._losses(y, y_pred, sample_weight):
                name = f"{output.prefix}loss"
                sums[name] = self._per_row(name, part, rows)
        for output in self._outputs(y, y_pred, sample_weight):
            self._measure(output, sums)
        if not training:
            return (sums,)
        self._sum_shapes = {name: (len(x), *(x[0]._type.shape or ())) for name, x in sums.items()}
        count = train.get_or_create_global_step()
        self.optimizer.minimize(loss, count, model.trainable_variables, name="step")
        with loss.graph.name_scope(None):
            return sums, summary.scalar("loss", loss, []) if is_logged else None

    def _per_row(self, name: str, loss: Tensor, rows: Tensor) -> list[Tensor]:
        self._results.setdefault(name, measures.Metric(name))
        return [cast(loss, dtypes.float32) * rows, rows]

    def _measure(self, output: _Output, sums: dict[str, list[Tensor]]) -> None:
        for listed, is_weighted in ((output.metrics, False), (output.weighted_metrics, True)):
            for metric in (measures.resolved(given, output.loss) for given in listed):
                name = output.prefix + metric.name
                if is_weighted and name in sums:
                    name = f"{output.prefix}weighted_{metric.name}"
                if name in sums:
                    raise BadValueError(f"Two results are named '{name}'. Give one a `name`.")
                weights = output.sample_weight if is_weighted else None
                with output.y_pred.graph.name_scope("metrics"):
                    sums[name] = list(metric._sums(_labels(output), output.y_pred, weights))
                self._results[name], self.rising[name] = metric, metric._rises

    def _losses(self, y: Any, y_pred: Any, sample_weight: Any) -> list[tuple[_Output, Tensor]]:
        outputs = self._outputs(y, y_pred, sample_weight)
        return [(x, x.loss(_labels(x), x.y_pred, x.sample_weight)) for x in outputs if x.loss]

    def _outputs(self, y: Any, y_pred: Any, sample_weight: Any) -> list[_Output]:
        if isinstance(y_pred, Tensor):
            given = y, sample_weight, self._loss, self._loss_weights
            return [_output("", y_pred, *map(_only, given), *self._metrics)]
        keys = list(y_pred) if isinstance(y_pred, Mapping) else range(len(y_pred))
        arguments = {"y": y, "sample_weight": sample_weight, "loss": self._loss}
        arguments |= {"loss_weights": self._loss_weights}
        arguments |= dict(zip(("metrics", "weighted_metrics"), self._metrics, strict=True))
        columns = [_for_each(name, value, keys) for name, value in arguments.items()]
        prefixes = [f"{key}_" if isinstance(key, str) else f"output_{key}_" for key in keys]
        rows = zip(prefixes, (y_pred[key] for key in keys), *columns, strict=True)
        return [_output(*row) for row in rows]


def add_to(totals: Sums, sums: Sums) -> None:
    for name, parts in sums.items():
        if name in totals:
            totals[name] += parts
        else:
            totals[name] = np.array(parts, np.float64)


def _output(
    prefix: str, y_pred: Any, y: Any, weight: Any, loss: Any, share: Any, *metrics: Any
) -> _Output:
    listed = ([x for x in nest.flatten(given) if x is not None] for given in metrics)
    return _Output(prefix, y_pred, y, weight, loss, 1 if share is None else share, *listed)


def _labels(output: _Output) -> Tensor:
    if output.y_true is None:
        raise BadValueError("The loss and metrics need labels: give `y`, or batches of (x, y).")
    return output.y_true


def _only(value: Any) -> Any:
    leaves = nest.flatten(value)
    if len(leaves) != 1:
        raise BadValueError(
            f"The model has one output, but there are {len(leaves)} of {value!r:.80}."
        )
    return leaves[0]


def _for_each(argument: str, value: Any, keys: Sequence[Any]) -> list[Any]:
    """One value serves every output. A list follows their order, and a dict their keys."""
    if isinstance(value, Mapping) and value.keys() <= set(keys):
        return [value.get(key) for key in keys]
    if isinstance(value, list | tuple) and isinstance(keys, range) and len(value) == len(keys):
        return list(value)
    if isinstance(value, Mapping | list | tuple):
        raise BadValueError(
            f"`{argument}` must be nested as the model's outputs are, whose keys are {list(keys)}."
        )
    return [value] * len(keys)


def _optimizer(given: Any) -> train.Optimizer:
    if isinstance(given, train.Optimizer):
        return given
    if not isinstance(given, str):
        raise BadTypeError(f"An optimiser is a name or one from df.train, not {given!r:.80}.")
    if given.lower() not in _OPTIMIZERS:
        raise BadValueError(f"No optimiser is named {given!r}. There are {', '.join(_OPTIMIZERS)}.")
    return _OPTIMIZERS[given.lower()]()  # type: ignore[operator]
