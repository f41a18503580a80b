"""Shortens a Fill that draws again and again, as a truncated normal does, to its first draws.

    select(ok1, draw1, select(ok2, draw2, select(...)))
    select(ok1, draw1, select(ok2, draw2, NaN))

The result is the Fill's own wherever it is not NaN, which is nearly everywhere.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dataflow.lowering.fills.fill import Fill, Step
from dataflow.lowering.fills.terms import POSITION, as_fill, element_of
from dataflow.primitives import elementwise as each
from dataflow.primitives.sources import Constant

# The Box-Muller transform gives two at the price of one.
_KEPT_DRAWS = 2
_SAMPLE, _MOST_REJECTED = 4096, 0.01
_KEEP_NAN = each.add, each.subtract, each.multiply, each.negative


def first_draws(fill: Fill) -> Fill | None:
    """None if the Fill is of another kind."""
    steps = dict(enumerate(fill.steps, 1 + len(fill.scalars)))
    selects = {x: step for x, step in steps.items() if isinstance(step.primitive, each.Select)}
    rest = max(selects, default=None)
    for _ in range(_KEPT_DRAWS):
        rest = selects[rest].operands[2] if rest in selects else None
    if rest not in selects or not (dtype := selects[rest].dtype).is_floating:
        return None
    affected = {rest}
    for number, step in steps.items():
        if not affected.isdisjoint(step.operands):
            # A select's condition is never affected, since it is no float.
            is_kept = step.primitive in _KEEP_NAN or isinstance(
                step.primitive, each.Cast | each.Select
            )
            if not (is_kept and step.dtype.is_floating):
                return None
            affected.add(number)
    steps[rest] = Step(Constant(np.array(np.nan, dtype.dtype)), (), dtype)
    return as_fill(element_of(replace(fill, steps=tuple(steps.values())), POSITION), fill.type)


def seldom_rejects(first: Fill) -> bool:
    return bool(np.isnan(first.elements(0, min(_SAMPLE, first.type.size))).mean() < _MOST_REJECTED)
