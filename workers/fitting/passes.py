"""The loops of `evaluate` and `predict`: one pass over the data, which changes nothing."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from dataflow import nest
from dataflow.errors import BadValueError
from workers.fitting.batches import Batches, nothing_to
from workers.fitting.steps import Sums, add_to

if TYPE_CHECKING:
    from workers.model import Model

# Is told the number of batches done, and the results so far.
Tell = Callable[[int, dict[str, float]], None]


def evaluate(model: Model, data: Batches, steps: int | None, tell: Tell) -> dict[str, float]:
    state, totals = model._model_state, Sums()
    for number, batch in enumerate(itertools.islice(data.open((0, 0), 0), steps)):
        if batch.rows:
            add_to(totals, state.compiled.run("test", model.session, state.narrowed(batch)))
        tell(number + 1, state.compiled.results(totals))
    if not totals:
        raise nothing_to("evaluate")
    return state.compiled.results(totals)


def predict(model: Model, data: Batches, steps: int | None, tell: Tell) -> Any:
    state, results = model._model_state, []
    build = partial(state.outputs, training=False)
    # With no rows, one empty batch still tells the outputs' shapes.
    batches = [data.first()] if data.length == 0 else data.open((0, 0), 0)
    for batch in itertools.islice(batches, steps):
        trace, arrays = state.predicting.find(build, state.narrowed(batch).x)
        results.append(trace.run(model.session, arrays))
        tell(len(results), {})
    if not results:
        raise nothing_to("predict from")
    columns = zip(*map(nest.flatten, results), strict=True)
    try:
        return nest.pack_as(results[0], [np.concatenate(column) for column in columns])
    except ValueError as error:
        raise BadValueError(f"The batches' outputs cannot be joined: {error}") from None
