"""`df.Model`: a layer that can train, evaluate and predict by itself."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from dataflow import saved_model
from dataflow.callbacks import Callback, History
from dataflow.core.graph import Graph
from dataflow.core.tensor import Tensor
from dataflow.data.arguments import PathLike
from dataflow.errors import BadTypeError, BadValueError, UnimplementedError
from dataflow.layers.base import Layer, positive
from dataflow.layers.core import Input, Lambda
from dataflow.layers.functional import FunctionalGraph, fitted
from dataflow.models.default_session import SessionOptions, default_session_of
from dataflow.models.fitting import batches, class_weights, evaluation, loop
from dataflow.models.fitting.batches import Batch
from dataflow.models.fitting.checkpoint import Position
from dataflow.models.fitting.export import signature
from dataflow.models.fitting.progress import Display, summarise
from dataflow.models.fitting.sources import source_of
from dataflow.models.fitting.state import ModelState
from dataflow.models.fitting.steps import Compiled
from dataflow.models.session import Session
from dataflow.ops.creation import placeholder
from dataflow.support import nest
from dataflow.support.progress import charged
from dataflow.train import Optimizer, checkpoints
from dataflow.train.saver import HoldsVariables


class Model(Layer):
    """A layer with `fit`, `evaluate` and `predict`.

    Make one as `Model(inputs, outputs)` from tensors, as `Model(layer)` or `Model([layers])`, or by
    a subclass that defines `call`. `devices`, `strategy`, `logdir` and `precision` are a Session's.
    Each of the three methods takes them too, and they hold from then on; the weights move along.
    """

    _casts = False

    def __init__(
        self,
        inputs: Any = None,
        outputs: Any = None,
        *,
        devices: Any = None,
        strategy: Any = None,
        logdir: PathLike | None = None,
        precision: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.stop_training = False
        self.history: History | None = None
        self.optimizer: Optimizer | None = None
        self._model_state = ModelState(self, SessionOptions(devices, strategy, logdir, precision))
        if outputs is not None:
            self._model_state.functional = functional = FunctionalGraph(inputs, outputs)
            self.inputs, self.outputs = nest.flatten(inputs), nest.flatten(outputs)
            self.layers, self._loose_variables = functional.layers, functional.variables
            self._settle_in(self.inputs[0].graph)
            self.built = True
        elif inputs is not None:
            is_listed = isinstance(inputs, list | tuple)
            self.layers = [Sequential(inputs) if is_listed else _checked_layer(inputs)]
            self._model_state.wraps, self.built = True, self.layers[0].built

    def call(self, inputs: Any) -> Any:
        """Build the model's ops. A subclass defines it, and may take `training` too."""
        if self._model_state.functional:
            return self._model_state.functional(inputs)
        return self.layers[0](inputs) if self._model_state.wraps else super().call(inputs)

    def build(self, input_shape: Any) -> None:
        """Make the weights now, for a float input of this shape, which counts the batch."""
        if type(self).build is Model.build and not self.built:
            self(placeholder(self.dtype, input_shape, "input"))

    @property
    def layers(self) -> list[Any]:
        """The layers that it holds directly."""
        if "layers" in vars(self):
            return vars(self)["layers"]
        return list(dict.fromkeys(x for _, x in self._members() if isinstance(x, Layer)))

    @layers.setter
    def layers(self, layers: list[Any]) -> None:
        vars(self)["layers"] = layers

    @property
    def input(self) -> Any:
        """The tensor, or the list of tensors, that it was made from."""
        return self.inputs[0] if len(self.inputs) == 1 else self.inputs

    @property
    def output(self) -> Any:
        """What it gives for `input`; failing that, what it gave when it was first called."""
        outputs = getattr(self, "outputs", None) or nest.flatten(super().output)
        return outputs[0] if len(outputs) == 1 else outputs

    def get_layer(self, name: str | None = None, index: int | None = None) -> Layer:
        """Its layer of this name, at any depth, or the one at this index of `layers`."""
        if (name is None) == (index is None):
            raise BadValueError("Give get_layer either a `name` or an `index`.")
        if index is not None:
            if not -len(self.layers) <= index < len(self.layers):
                raise BadValueError(f"There are {len(self.layers)} layers, so none is at {index}.")
            return self.layers[index]
        found = {layer.name: layer for layer in reversed(self._all_layers()[1:])}
        if name not in found:
            raise BadValueError(f"No layer is named {name!r}. There are {', '.join(found)}.")
        return found[name]

    @property
    def session(self) -> Session:
        """The Session that holds its weights, opened on first use. They outlast its closing."""
        return self._model_state.session_provider.session(self._model_state.graph)

    def compile(
        self,
        optimizer: Any = "rmsprop",
        loss: Any = None,
        loss_weights: Any = None,
        metrics: Any = None,
        weighted_metrics: Any = None,
    ) -> None:
        """Say how to train. Call it again after freezing or thawing a layer.

        Each is a name, or an object from `df.train`, `df.losses` or `df.metrics`. A loss or a
        metric may also be a function of `(y_true, y_pred)`. For several outputs, nest them as the
        outputs are. Only `weighted_metrics` and the loss see sample weights.
        """
        if hasattr(self, "train_step") or hasattr(self, "test_step"):
            raise UnimplementedError(
                "A Model would never call `train_step` or `test_step`. Override `compute_loss`, or "
                "write the step as a df.function."
            )
        compiled = Compiled(self, optimizer, loss, loss_weights, metrics, weighted_metrics)
        self._model_state.compiled, self.optimizer = compiled, compiled.optimizer

    def compute_loss(
        self, x: Any = None, y: Any = None, y_pred: Any = None, sample_weight: Any = None
    ) -> Tensor:
        """The scalar to minimise: the compiled loss plus `losses`. A subclass may replace it."""
        return self._model_state.compiled.total_loss(y, y_pred, sample_weight)

    def fit(
        self,
        x: Any,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: int | str = "auto",
        callbacks: Iterable[Callback] | None = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: bool = True,
        class_weight: Mapping[int, float] | None = None,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: int = 1,
        *,
        seed: int | None = None,
        checkpoint_dir: PathLike | None = None,
        checkpoint_steps: int | None = None,
        devices: Any = None,
        strategy: Any = None,
        logdir: PathLike | None = None,
        precision: str | None = None,
    ) -> History:
        """Train until `epochs` epochs are done, and give each one's results.

        The data is arrays, which are shuffled by `seed` or else by the graph's, or an iterable of
        `(x, y)` or `(x, y, sample_weight)` batches. The global step counts this model's steps.

        With `checkpoint_dir`, all of training is saved there after each epoch, after each
        `checkpoint_steps` steps and on Ctrl-C, and training resumes from what it finds there.
        """
        state = self._model_state
        compiled, display, listeners = state.compiled, Display(verbose), _listed(callbacks)
        data = Batch(x, y, sample_weight)
        held_out = None if validation_data is None else batches.validation_set(validation_data)
        if validation_split and held_out is None:
            data, held_out = batches.split(data, validation_split)
        validation = None
        if held_out is not None:
            size = validation_batch_size or (batch_size if batches.holds_arrays(held_out) else None)
            validation = source_of(held_out, size, validation_steps)
        if checkpoint_steps is not None and checkpoint_dir is None:
            raise BadValueError("`checkpoint_steps` needs a `checkpoint_dir`.")
        graph = state.graph
        seed = graph.seed if seed is None else seed
        settings = loop.FitSettings(
            source_of(data, batch_size, steps_per_epoch, shuffle),
            epochs and positive("epochs", epochs),
            _count("steps_per_epoch", steps_per_epoch),
            class_weights.by_number(class_weight),
            validation,
            _count("validation_steps", validation_steps),
            positive("validation_freq", validation_freq),
            None if checkpoint_dir is None else Path(checkpoint_dir),
            _count("checkpoint_steps", checkpoint_steps),
            seed,
        )
        state.move(SessionOptions(devices, strategy, logdir, precision))
        seed = (graph._entropy if seed is None else seed) % 2**63
        first = initial_epoch and positive("initial_epoch", initial_epoch)
        start = Position(int(seed), first, steps=compiled.steps_done, passes=state.passes)
        self.history = history = History()
        fit = loop.Fit(self, settings, start, [*listeners, history], display)
        try:
            fit.run()
        finally:
            state.passes = fit.position.passes + bool(fit.position.taken)
        return history

    def evaluate(
        self,
        x: Any,
        y: Any = None,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        sample_weight: Any = None,
        steps: int | None = None,
        *,
        return_dict: bool = False,
        devices: Any = None,
        strategy: Any = None,
        logdir: PathLike | None = None,
        precision: str | None = None,
    ) -> Any:
        """The loss over all the rows; with metrics, a list of it and them, or a dict by name."""
        data = source_of(Batch(x, y, sample_weight), batch_size, steps)
        display, steps = Display(verbose), _count("steps", steps)
        self._model_state.move(SessionOptions(devices, strategy, logdir, precision))
        with display.bar("Evaluating", steps or data.length) as show:
            results = evaluation.evaluate(self, data, steps, show)
        display.finish("Evaluated", results)
        if return_dict:
            return results
        return list(results.values()) if len(results) > 1 else results["loss"]

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: int | str = "auto",
        steps: int | None = None,
        *,
        devices: Any = None,
        strategy: Any = None,
        logdir: PathLike | None = None,
        precision: str | None = None,
    ) -> Any:
        """The outputs for every row, in order, as arrays that are nested as the outputs are."""
        data = source_of(Batch(x), batch_size, steps)
        display, steps = Display(verbose), _count("steps", steps)
        self._model_state.move(SessionOptions(devices, strategy, logdir, precision))
        with display.bar("Predicting", steps or data.length) as show:
            return evaluation.predict(self, data, steps, show)

    @charged("saving")
    def save_weights(self, filepath: PathLike, *, session: Session | None = None) -> None:
        """Write the weights as a safetensors file, each named by its path of attributes."""
        state = self._model_state
        contents = state.saver()._contents(self._variable_store(state.graph, session), None)
        checkpoints.write_alone(Path(filepath), contents)

    def load_weights(self, filepath: PathLike, *, session: Session | None = None) -> None:
        """Set the weights, all or none, from a saved file or a checkpoint of `fit`'s."""
        state = self._model_state
        state.saver().restore(self._variable_store(state.graph, session), filepath)

    def export(
        self, filepath: PathLike, *, input_signature: Any = None, frozen: bool = False
    ) -> None:
        """Write a saved model that predicts, for `df.saved_model.load` to read without this code.

        Its inputs and outputs take the names of its Inputs or their keys in a dict. Otherwise they
        are "input" and "output", numbered from 0 if there are several.
        """
        inputs, outputs = signature(self, input_signature)
        saved_model.save(self.session, filepath, inputs, outputs, frozen=frozen)

    def summary(self, *, print_fn: Callable[[str], Any] | None = None) -> None:
        """Print each layer's output shape and number of parameters."""
        summarise(self, [x for x in self.layers if isinstance(x, Layer)], print_fn)

    def close(self) -> None:
        """Free the devices of the Session that it shares. The weights stay, for any later use."""
        if self._model_state.session_provider.is_at_default_session:
            default_session_of(self._model_state.graph).free_devices()

    def _variable_store(self, graph: Graph, session: Any) -> HoldsVariables:
        if session is None and self._model_state.session_provider.is_at_default_session:
            return default_session_of(graph)
        return super()._variable_store(graph, session)

    def _build_for(self, bound: Any) -> None:
        if type(self).build is Model.build:
            self.built = True
        else:
            super()._build_for(bound)


class Sequential(Model):
    """Layers, or any functions of a tensor, applied in turn.

    If the first is a `df.Input`, or has an `input_shape`, the weights are made at once.
    """

    def __init__(self, layers: Iterable[Any] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.layers, self.inputs, self.outputs = [], [], []
        for layer in layers or ():
            self.add(layer)

    def add(self, layer: Any) -> None:
        """Put a layer at the end."""
        is_first = not self.layers and not self.inputs
        if is_first and isinstance(layer, Tensor):
            self.inputs = self.outputs = [layer]
            return
        self.layers.append(layer := _checked_layer(layer))
        if is_first and layer._input_shape is not None:
            self.inputs = self.outputs = [Input(layer._input_shape, dtype=layer.dtype)]
        if self.inputs:
            graph = self._settle_in(self.inputs[0].graph)
            with graph.name_scope(f"{self.name}/"), self._running(None):
                outputs = layer(self.outputs[0] if len(self.outputs) == 1 else self.outputs)
            self.outputs, self.built = nest.flatten(outputs), True
        self._model_state.forget_traces()

    def call(self, inputs: Any) -> Any:
        x = fitted(inputs, self.inputs)[0] if self.inputs else inputs
        for layer in self.layers:
            x = layer(x)
        return x


def _checked_layer(layer: Any) -> Layer:
    if isinstance(layer, Layer):
        return layer
    if isinstance(layer, type) or not callable(layer):
        raise BadTypeError(f"Expected a layer, or a function of a tensor, but got {layer!r:.80}.")
    return Lambda(layer)


def _listed(given: Any) -> list[Callback]:
    listed = [given] if isinstance(given, Callback) else list(given or ())
    for callback in listed:
        if not isinstance(callback, Callback):
            raise BadTypeError(f"A callback is a df.callbacks.Callback, not {callback!r:.80}.")
    return listed


def _count(argument: str, value: int | None) -> int | None:
    return None if value is None else positive(argument, value)
