"""The loops of `evaluate` and `predict`: one pass over the data, which changes nothing."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from dataflow.errors import BadValueError
from dataflow.models.fitting.batches import Batch, nothing_to
from dataflow.models.fitting.lookahead import Narrowing
from dataflow.models.fitting.sources import Source
from dataflow.models.fitting.totals import Sums, add_to
from dataflow.support import nest

if TYPE_CHECKING:
    from dataflow.models.model import Model

# Is told the number of batches done, and the results so far.
Report = Callable[[int, dict[str, float]], None]
# Passes the batches on.
Watch = Callable[[Iterator[Batch]], Iterator[Batch]]


def evaluate(
    model: Model, data: Source, steps: int | None, report: Report, watch: Watch = iter
) -> dict[str, float]:
    state, totals = model._model_state, Sums()
    narrowed = Narrowing(data.later, state.narrowed)
    data.begin_epoch()
    for number, batch in enumerate(itertools.islice(watch(data.open((0, 0), 0)), steps)):
        if batch.rows:
            add_to(
                totals, state.compiled.run("test", model.session, narrowed(batch), narrowed.later)
            )
        report(number + 1, state.compiled.results(totals))
    if not totals:
        raise nothing_to("evaluate")
    data.end_epoch()
    return state.compiled.results(totals)


def predict(model: Model, data: Source, steps: int | None, report: Report) -> Any:
    state, results = model._model_state, []
    narrowed = Narrowing(data.later, state.narrowed)
    data.begin_epoch()
    # With no rows, one empty batch still tells the outputs' shapes.
    batches = [data.first()] if data.length == 0 else data.open((0, 0), 0)
    for batch in itertools.islice(batches, steps):
        trace, arrays = state.predicting.find(state.inference, narrowed(batch).x)
        results.append(trace.run(model.session, arrays, narrowed.later))
        report(len(results), {})
    data.end_epoch()
    if not results:
        raise nothing_to("predict from")
    columns = zip(*map(nest.flatten, results), strict=True)
    try:
        return nest.pack_as(results[0], [np.concatenate(column) for column in columns])
    except ValueError as error:
        raise BadValueError(f"The batches' outputs cannot be joined: {error}") from None
