"""Finds stretches of ops, in building order, that look like one layer again and again.

They are only guesses, made from the ops' kinds and types. `matching` proves or rejects them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dataflow.core.tensor import Operation

# A layer has some run of this many ops that occurs in it only once.
_WINDOW = 12
_MOST_PERIODS = 12


class Stretch(NamedTuple):
    start: int
    period: int
    repeats: int


def stretches(ops: Sequence[Operation], fewest_repeats: int) -> list[Stretch]:
    """Those in which each period reads the one before. The forward pass's longest comes first."""
    if len(ops) < 2 * _WINDOW:
        return []
    labels = np.array([hash((x._origin.kind, x.outputs and x.outputs[0]._type)) for x in ops])
    found = [
        stretch
        for period in _likely_periods(labels, fewest_repeats)
        for stretch in _with_period(labels, period, fewest_repeats)
        if _is_chain(ops, stretch)
    ]
    backward = next((at for at, op in enumerate(ops) if op._origin.is_backward), len(ops))
    return sorted(found, key=lambda x: (x.start + x.period > backward, -x.period * x.repeats))


def _likely_periods(labels: np.ndarray, fewest_repeats: int) -> list[int]:
    """The commonest distances from a window of labels to the next equal window."""
    windows = np.zeros(len(labels) - _WINDOW + 1, np.int64)
    for at in range(_WINDOW):
        windows = windows * 1_000_003 + labels[at : at + len(windows)]
    order = np.argsort(windows, kind="stable")
    distances = np.diff(order)[np.diff(windows[order]) == 0]
    periods, counts = np.unique(distances, return_counts=True)
    fitting = periods * fewest_repeats <= len(labels)
    return periods[fitting][np.argsort(-counts[fitting], kind="stable")][:_MOST_PERIODS].tolist()


def _with_period(labels: np.ndarray, period: int, fewest_repeats: int) -> Iterator[Stretch]:
    breaks = np.flatnonzero(np.concatenate(([True], labels[period:] != labels[:-period], [True])))
    repeats = (np.diff(breaks) - 1) // period + 1
    for at in np.flatnonzero(repeats >= fewest_repeats).tolist():
        yield Stretch(int(breaks[at]), period, int(repeats[at]))


def _is_chain(ops: Sequence[Operation], stretch: Stretch) -> bool:
    """The updates of a model's variables repeat too, but in an order that means nothing."""
    middle = stretch.start + stretch.repeats // 2 * stretch.period
    before = set(ops[middle - stretch.period : middle])
    return any(x.op in before for op in ops[middle : middle + stretch.period] for x in op.inputs)
