"""`fit`'s `class_weight`, as a sample weight for each label."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from dataflow.errors import BadTypeError, BadValueError
from dataflow.models.fitting.batches import Batch
from dataflow.support import nest

# One-hot rows that were smoothed in float16 add up to 1 within this.
_ROUNDING = 1e-2


def by_number(given: Any) -> dict[int, float]:
    """From a mapping, whose keys may be text as JSON's are, or a list in the classes' order."""
    if given is None:
        return {}
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise BadTypeError(f"`class_weight` maps class numbers to weights, not {given!r:.80}.")
    weights: dict[int, float] = {}
    for key, weight in given.items() if hasattr(given, "items") else enumerate(given):
        number, factor = _as_float(key), _as_float(weight)
        if not number.is_integer() or number in weights:
            raise BadValueError(
                f"The keys of `class_weight` are class numbers, each once, but one is {key!r:.80}."
            )
        if not 0 <= factor < math.inf:
            raise BadValueError(
                f"`class_weight` gives class {key!r} {weight!r:.80}. Weights are numbers from 0."
            )
        weights[int(number)] = factor
    return weights


def weighed(
    batch: Batch, weights: dict[int, float], outputs: Sequence[int | None], is_binary: bool
) -> Batch:
    """`outputs` is the shape of the model's. It tells class numbers from one-hot rows."""
    y, *others = nest.flatten(batch.y)
    if batch.sample_weight is not None or y is None or others:
        raise BadValueError(
            "`class_weight` needs one array of labels, and no `sample_weight`. For several "
            "outputs, give each its `sample_weight`."
        )
    width = max((outputs[-1] or 1) if len(outputs) > 1 else 1, 2 if is_binary else 1)
    if width > 1 and (strays := [x for x in weights if not 0 <= x < width]):
        raise BadValueError(
            f"`class_weight` names class {strays[0]}, but the model's classes are 0 to {width - 1}."
        )
    if y.ndim > 1 and y.shape[-1] == 1 and y.ndim >= len(outputs):
        classes = np.rint(y[..., 0].astype(np.float64))
    elif y.ndim > 1 and y.ndim >= len(outputs):
        classes = _one_hot_classes(y)
    else:
        classes = np.rint(y.astype(np.float64))
    factors = np.ones(classes.shape, np.float32)
    for number, weight in weights.items():
        factors[classes == number] = weight
    return batch._replace(sample_weight=factors)


def _one_hot_classes(y: np.ndarray) -> np.ndarray:
    totals = y.sum(-1, dtype=np.float64)
    # A sequence's padding is rows of zeros.
    if not ((abs(totals - 1) < _ROUNDING) | ((totals == 0) & (y.ndim > 2))).all():
        raise BadValueError(
            "`class_weight` needs one class for each row, but these labels are not one-hot. For "
            "several labels in a row, give `sample_weight`, or weigh them in a loss of your own."
        )
    return np.where(totals == 0, np.nan, y.argmax(-1))


def _as_float(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        return math.nan
