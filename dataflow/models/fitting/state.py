"""A Model's own bookkeeping, kept where a subclass's attributes cannot meet it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from dataflow import dtypes
from dataflow.core.graph import Graph, get_default_graph
from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.layers.functional import FunctionalGraph
from dataflow.models.default_session import SessionOptions, SessionProvider
from dataflow.models.fitting.batches import Batch
from dataflow.models.fitting.class_weights import weighed
from dataflow.models.tracing import Traces, making_variables_once
from dataflow.support import nest
from dataflow.train import Saver

if TYPE_CHECKING:
    from dataflow.models.fitting.steps import Compiled
    from dataflow.models.model import Model


class ModelState:
    def __init__(self, model: Model, options: SessionOptions) -> None:
        self._model, self.session_provider = model, SessionProvider(options)
        self.functional: FunctionalGraph | None = None
        self.wraps = False
        # Passes over the data in earlier fits, so that the next one shuffles afresh.
        self.passes = 0
        self.forget_traces()

    def forget_traces(self) -> None:
        self._compiled: Compiled | None = None
        self._predicting: Traces | None = None
        self._is_wide: bool | None = None

    @property
    def graph(self) -> Graph:
        model = self._model
        return model._layer_state.graph or next(
            (x.graph for x in model.variables), get_default_graph()
        )

    @property
    def compiled(self) -> Compiled:
        if self._compiled is None:
            raise BadValueError(f"Call compile on '{self._model.name}' first, to give it a loss.")
        return self._compiled

    @compiled.setter
    def compiled(self, compiled: Compiled) -> None:
        self._compiled = compiled

    @property
    def predicting(self) -> Traces:
        if self._predicting is None:
            self._predicting = Traces(self.graph, f"{self._model.name}/predict")
        return self._predicting

    def move(self, options: SessionOptions) -> None:
        """Open the Session that `options` ask for. If it cannot open, the earlier options stand."""
        provider, before = self.session_provider, self.session_provider.options
        provider.options = options.over(before)
        try:
            provider.session(self.graph)
        except Exception:
            provider.options = before
            raise

    def saver(self) -> Saver:
        if not self._model.variables:
            raise BadValueError(
                f"'{self._model.name}' has no weights yet. Begin it with an Input, or call its "
                "`build` or `predict` first."
            )
        return Saver(self._model._variables_by_path())

    def outputs(self, x: Any, training: bool) -> Any:
        """Call the model in a trace."""
        model = self._model
        if model._layer_state.first_call is None:
            return model(x, training=training)
        return making_variables_once(self.graph, model.name, lambda: model(x, training=training))

    def ready(self, batch: Batch, class_weight: dict[int, float]) -> Batch:
        """A batch to train on."""
        batch = self.narrowed(batch)
        if not class_weight:
            return batch
        trace, _ = self.predicting.find(self.inference, batch.x)
        shape = next(x for x in nest.flatten(trace.result) if isinstance(x, Tensor))._type.shape
        return weighed(batch, class_weight, shape or (), self.compiled.is_binary)

    def inference(self, x: Any) -> Any:
        return self.outputs(x, training=False)

    def narrowed(self, batch: Batch) -> Batch:
        """NumPy's floats are doubles. They become float32, unless the model has float64 weights."""
        if not any(x is not None and x.dtype == np.float64 for x in nest.flatten(batch)):
            return batch
        if self._is_wide is None:
            holders: list[Any] = [*self._model._all_layers(), *self._model.variables]
            self._is_wide = dtypes.float64 in [x.dtype for x in holders]
        dtype = np.float64 if self._is_wide else np.float32
        return nest.map_leaves(
            lambda x: x if x is None or x.dtype != np.float64 else np.asarray(x, dtype), batch
        )
