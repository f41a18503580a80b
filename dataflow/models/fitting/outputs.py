"""Gives each of a model's outputs its own labels, weights, loss and metrics."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dataflow.core.tensor import Tensor
from dataflow.errors import BadValueError
from dataflow.losses import objectives
from dataflow.support import nest


@dataclass(frozen=True)
class Output:
    """One of a model's outputs, with what the batch holds for it."""

    prefix: str
    y_pred: Tensor
    y: Any
    sample_weight: Any
    loss: objectives.Loss | None
    loss_weight: Any
    metrics: Sequence[Any]
    weighted_metrics: Sequence[Any]

    @property
    def y_true(self) -> Tensor:
        if self.y is None:
            whose = f" for '{self.prefix[:-1]}'" if self.prefix else ""
            raise BadValueError(
                f"The loss and metrics need labels{whose}: give `y`, or batches of (x, y)."
            )
        return self.y


class Matcher:
    """`layers` names the layer that gives each of a list of outputs, if the names all differ."""

    def __init__(self, layers: Sequence[str], **compiled: Any) -> None:
        self._layers, self._compiled = list(layers), compiled
        # Once anything has been keyed by them, results are named after the layers.
        self._is_named = False

    def outputs(self, y: Any, y_pred: Any, sample_weight: Any) -> list[Output]:
        arguments = {"y": y, "sample_weight": sample_weight, **self._compiled}
        if isinstance(y_pred, Tensor):
            *single, metrics, weighted = arguments.values()
            return [_output("", y_pred, *map(_only, single), metrics, weighted)]
        keys: Sequence[Any] = list(y_pred) if isinstance(y_pred, Mapping) else range(len(y_pred))
        names = [] if isinstance(y_pred, Mapping) else self._layers
        self._is_named |= any(_is_keyed_by(names, value) for value in arguments.values())
        columns = [_for_each(name, value, keys, names) for name, value in arguments.items()]
        prefixes = [
            f"{key}_" if isinstance(key, str) else f"output_{key}_"
            for key in (names if self._is_named else keys)
        ]
        rows = zip(prefixes, (y_pred[key] for key in keys), *columns, strict=True)
        return [_output(*row) for row in rows]


def _output(
    prefix: str, y_pred: Any, y: Any, weight: Any, loss: Any, share: Any, *metrics: Any
) -> Output:
    listed = ([x for x in nest.flatten(given) if x is not None] for given in metrics)
    return Output(prefix, y_pred, y, weight, loss, 1 if share is None else share, *listed)


def _only(value: Any) -> Any:
    leaves = nest.flatten(value)
    if len(leaves) != 1:
        raise BadValueError(
            f"The model has one output, but there are {len(leaves)} of {value!r:.80}."
        )
    return leaves[0]


def _is_keyed_by(keys: Sequence[Any], value: Any) -> bool:
    return isinstance(value, Mapping) and bool(value) and value.keys() <= set(keys)


def _for_each(argument: str, value: Any, keys: Sequence[Any], names: Sequence[str]) -> list[Any]:
    """One value serves every output. A list follows their order, and a dict their keys or names."""
    if _is_keyed_by(names, value):
        return [value.get(name) for name in names]
    if isinstance(value, Mapping) and value.keys() <= set(keys):
        return [value.get(key) for key in keys]
    if isinstance(value, list | tuple) and isinstance(keys, range) and len(value) == len(keys):
        return list(value)
    if isinstance(value, Mapping | list | tuple):
        other = f", or be keyed by their layers' names, {list(names)}" if names else ""
        raise BadValueError(
            f"`{argument}` must be nested as the model's outputs are, whose keys are "
            f"{list(keys)}{other}."
        )
    return [value] * len(keys)
